"""The build phase of a `Function` that uses a JIT: a call that ends once its kernel is compiled.

No compiled code runs in `build`, so a kernel that crashes or hangs is no build error. Later kernels
of the function may need the results of its first, so `precompile` reaches those by a whole call,
whose outcome does not count. Whatever is missed here is compiled by the run worker.
"""

import contextlib
import faulthandler
import functools
import hashlib
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Status
from aiotune.measure.harness import Reply, describe
from aiotune.tasks.python import jit

if TYPE_CHECKING:
    from aiotune.tasks.python.function_harness import FunctionHarness

_LAUNCH_SECONDS = 2.0  # What the kernels of a whole call may take in all, since one may never end.
_MAX_FOLDERS = 1000  # Of Numba's code for configs. A service's engine may live for months.


class _CallEnded(BaseException):
    """Ends a call. It is no `Exception`, so that the function's own handlers let it pass."""


@dataclass
class FunctionBuilder:
    harness: bytes
    """The harness is unpickled at the first build, once the worker is set up as a run worker."""
    jits: list[str]
    source: str
    """The digest of the function."""

    def open(self) -> None:
        self._loaded: FunctionHarness | None = None
        self._has_several_kernels = True
        """True until a whole call has shown otherwise."""

    def build(self, config: Config, run_worker: dict[str, Any], folder: str) -> Reply:
        self._config, self._folder = config, self._numba_folder(config)
        error = self._call(run_worker, seconds=0)
        if error is not None and self._compile_error is error:
            return {"status": Status.BUILD_ERROR, "error": describe(error)}
        artifact = Path(folder, "jit")
        artifact.parent.mkdir(parents=True, exist_ok=True)
        artifact.write_text(str(self._folder) if jit.NUMBA in self.jits else "", "utf-8")
        # A GPU is timed while builds go on, so they launch nothing on it.
        goes_on = self._has_several_kernels and self._kernels and not run_worker["has_device"]
        built = {"status": Status.OK, "artifact": str(artifact), "digest": folder}
        return built | {"precompile": bool(goes_on)}

    def precompile(self, run_worker: dict[str, Any]) -> Reply:
        if self._call(run_worker, _LAUNCH_SECONDS) is None:
            self._has_several_kernels = len(self._kernels) > 1
        return {"status": Status.OK}

    def _call(self, run_worker: dict[str, Any], seconds: float) -> BaseException | None:
        """Call the function until its kernels have run for so long. Returns what it raised."""
        self._kernels: set[int] = set()
        self._compile_error: BaseException | None = None
        self._seconds_left = seconds
        own_temporary, tempfile.tempdir = tempfile.tempdir, run_worker["temporary"]
        try:
            harness = self._loaded = self._loaded or self._load(run_worker)
            harness.arguments.reset(None)
            with jit.intercepted(self.jits, self._intercept, self._folder):
                harness.load(self._config, None)(1)
        except _CallEnded:
            pass
        except BaseException as error:  # The run worker will meet it too, and report it.
            return error
        finally:
            tempfile.tempdir = own_temporary
        return None

    def _load(self, run_worker: dict[str, Any]) -> "FunctionHarness":
        """The disk caches are found, and keyed, by the run worker's settings."""
        os.environ.update(run_worker["variables"])
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # There is a build on each core already.
        jit.prepare(self.jits)
        harness: FunctionHarness = pickle.loads(self.harness)
        harness.open_for_builds(run_worker["torch_threads"])
        return harness

    def _intercept(
        self, kernel: object, compile_: Callable[[], object], launch: Callable[[], Any]
    ) -> Any:
        try:
            compile_()
        except Exception as error:
            self._compile_error = error
            raise
        self._kernels.add(id(kernel))
        if self._seconds_left <= 0:
            raise _CallEnded
        start = time.monotonic()
        faulthandler.dump_traceback_later(_LAUNCH_SECONDS, exit=True)  # This needs no GIL.
        try:
            return launch()
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._seconds_left -= time.monotonic() - start

    def _numba_folder(self, config: Config) -> Path:
        """One for each function and config, which all workloads share. The oldest are removed."""
        name = hashlib.sha256(canonical([self.source, config]).encode()).hexdigest()[:32]
        folder = _numba_folders() / name
        if jit.NUMBA in self.jits:
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            if len(folders := [*folder.parent.iterdir()]) > _MAX_FOLDERS:
                with contextlib.suppress(OSError):  # Another worker may be removing one.
                    shutil.rmtree(min(folders, key=os.path.getmtime))
        return folder


@functools.cache
def _numba_folders() -> Path:
    """A build worker's temporary folder is its engine's, and so is removed with that."""
    return machine.user_folder() / "numba"
