"""A reference that is another task's kernel, which the run worker builds and calls."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core.atomic import atomic_write
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Failure, Status
from aiotune.measure.check import Tolerance
from aiotune.measure.harness import Corrupted, failure_of
from aiotune.measure.kernel_harness import CheckSpec, KernelHarness
from aiotune.process.scratch import SCRATCH_VARIABLE


@dataclass(frozen=True)
class KernelReference:
    """The kernel may be of any kind, so it gets a harness of its own for each call."""

    name: str
    config: Config
    make_harness: Callable[[CheckSpec], KernelHarness]
    builder: Any
    """None if there is nothing to build."""
    key: str
    """For fingerprints, a digest of all that its answers depend on."""
    build_key: str
    """Equal for references that have the same artifact, as most workloads' do."""

    def __call__(self, args: Sequence[Any]) -> Any:
        """`args` are all the arguments, with their marks. Returns the outputs, or the result."""
        harness = self.make_harness(CheckSpec(args, None, Tolerance()))
        try:
            arg_types = harness.open()
            artifact = None if self.builder is None else self._artifact(arg_types)
            answer = harness.answer_of(harness.load(self.config, artifact))
            return [array.copy() for array in answer] if harness.arguments.outputs() else answer
        except Exception as error:
            cause = error if isinstance(error, InputError) else failure_of(error)
            message = f"the reference, {self.name} with {show(self.config)}, failed: {cause}"
            if isinstance(cause, Corrupted):  # The worker must not be used again.
                raise Corrupted(cause.status, message) from None
            raise InputError(message) from None
        finally:
            harness.discard()

    def _artifact(self, arg_types: Any) -> str:
        """The workers of one engine share the build, since a crash replaces one."""
        name = hashlib.sha256(canonical([self.build_key, arg_types]).encode()).hexdigest()[:24]
        parent = os.environ.get(SCRATCH_VARIABLE) or _own_folder().name
        if not (pointer := Path(parent, f"reference-{name}")).exists():
            self.builder.open()
            folder = os.path.join(tempfile.mkdtemp(dir=parent), "reference")
            built = self.builder.build(self.config, arg_types, folder)
            if built["status"] != Status.OK:
                raise Failure(built["status"], built["error"])
            with atomic_write(pointer) as temporary:
                temporary.write_bytes(os.fsencode(built["artifact"]))
        return os.fsdecode(pointer.read_bytes())


@functools.cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="aiotune-", ignore_cleanup_errors=True)
