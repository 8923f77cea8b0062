"""The build worker's object: compiles one schedule of one kernel."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from aiotune.jsonvalue import Config
from aiotune.models.codegen.graph import link
from aiotune.models.codegen.sketches import Sketches
from aiotune.models.codegen.stack import on_large_stack
from aiotune.models.codegen.targets import host_spec
from aiotune.models.facts import UNSCHEDULED
from aiotune.trial import Status


class ScheduleBuilder:
    def __init__(self, linker: Sequence[str], ir: str, spec: dict[str, Any], *rules: Any) -> None:
        self._linker = linker
        self._recipe: tuple[Any, ...] = (ir, spec, *rules)
        self._on_gpu = spec["kind"] != "llvm"

    @on_large_stack
    def open(self) -> None:
        self._sketches = Sketches(*self._recipe)

    @on_large_stack
    def build(self, config: Config, kinds: Any, folder: str) -> dict[str, Any]:
        os.makedirs(folder, exist_ok=True)
        module, target = self._sketches.module, self._sketches.target
        if config != UNSCHEDULED:
            module = self._sketches.build(config)
        if self._on_gpu:
            host = tvm.target.Target(host_spec())
            target = host if config == UNSCHEDULED else target.with_host(host)
        if module is None:
            return {"status": Status.INVALID, "error": "TVM rejects this schedule"}
        library = Path(folder, "kernel.so")
        try:
            link(tirx.build(module, target), self._linker, str(library))
        except Exception as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            return {"status": Status.BUILD_ERROR, "error": "\n".join(lines[-8:])[-2000:]}
        digest = hashlib.sha256(library.read_bytes()).hexdigest()
        return {"status": Status.OK, "artifact": str(library), "digest": digest}
