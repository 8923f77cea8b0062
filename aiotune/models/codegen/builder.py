"""The build worker's objects: each compiles one config of one kernel."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from aiotune.core.errors import InvalidConfig
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Status
from aiotune.models.codegen.graph import link
from aiotune.models.codegen.layer_code import build_layer
from aiotune.models.codegen.sketches import Sketches
from aiotune.models.codegen.stack import on_large_stack
from aiotune.models.codegen.targets import host_spec
from aiotune.models.templates.catalogue import Catalogue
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
        return _library(lambda: tirx.build(module, target), linker, folder)


class LayerBuilder:
    def __init__(self, linker: Sequence[str], catalogue: Catalogue, spec: dict[str, Any]) -> None:
        self._linker, self._catalogue, self._spec = linker, catalogue, spec

    def open(self) -> None:
        pass

    @on_large_stack
    def build(self, config: Config, kinds: Any, folder: str) -> dict[str, Any]:
        make = functools.partial(build_layer, self._catalogue, config, self._spec, "main")
        return _library(make, self._linker, folder, str(self._catalogue.packing(config)))


def _library(
    make: Callable[[], Any], linker: Sequence[str], folder: str, packing: str = ""
) -> dict[str, Any]:
    """The same code on weights that are packed otherwise is another candidate."""
    os.makedirs(folder, exist_ok=True)
    library = Path(folder, "kernel.so")
    try:
        link(make(), linker, str(library))
    except InvalidConfig as refusal:
        return {"status": Status.INVALID, "error": shorten(str(refusal)) or "InvalidConfig"}
    except Exception as error:
        message = f"{type(error).__name__}: {error}".strip()
        return {"status": Status.BUILD_ERROR, "error": shorten(message, lines=16)}
    digest = hashlib.sha256(library.read_bytes() + packing.encode()).hexdigest()
    return {"status": Status.OK, "artifact": str(library), "digest": digest}
