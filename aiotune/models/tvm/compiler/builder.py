"""The build worker's object for a generated space. It compiles one config of one kernel."""

from collections.abc import Sequence
from typing import Any

import tvm

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Status
from aiotune.models.backend.host_support import host_spec
from aiotune.models.tuning.build_reply import build_reply
from aiotune.models.tuning.large_stack import on_large_stack
from aiotune.models.tvm.compiler.passes import build_kernel, link
from aiotune.models.tvm.compiler.sketches import Sketches
from aiotune.models.types import UNSCHEDULED
from aiotune.tasks.c import toolchain


class ScheduleBuilder:
    def __init__(
        self, linker: Sequence[str], elsewhere: bool, ir: str, spec: dict[str, Any], *rules: Any
    ) -> None:
        """If candidates run `elsewhere`, the unscheduled kernel is still built for this CPU."""
        self._linker, self._elsewhere = linker, elsewhere
        self._recipe: tuple[Any, ...] = (ir, spec, *rules)
        self._on_gpu = spec["kind"] != "llvm"

    @on_large_stack
    def open(self) -> None:
        self._sketches = Sketches(*self._recipe)

    @on_large_stack
    def build(self, config: Config, kinds: Any, folder: str) -> dict[str, Any]:
        module, target = self._sketches.module, self._sketches.target
        if config != UNSCHEDULED:
            module = self._sketches.build(config)
        linker = self._linker
        if config == UNSCHEDULED and self._elsewhere:
            target = tvm.target.Target(host_spec())
            linker = toolchain.find(None, cplusplus=False).command
        elif self._on_gpu:
            target = target.with_host(tvm.target.Target(host_spec()))
        if module is None:
            return {"status": Status.INVALID, "error": "TVM rejects this schedule"}
        return build_reply(folder, lambda path: link(build_kernel(module, target), linker, path))
