"""`RelaxModel`: a whole model in Relax, from its file to a library for TVM's virtual machine."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

import tvm

from aiotune.core import machine
from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config
from aiotune.models.backend.host_support import host_spec
from aiotune.models.tvm import artifact
from aiotune.models.tvm.compiler import passes, prim_func
from aiotune.models.types import Kernel, Target


class RelaxModel:
    """TVM recurses over the graph, so use this on a large stack."""

    def __init__(
        self, path: str, shapes: Mapping[str, list[int]], target: Target, layout: str | None
    ) -> None:
        if path.endswith(".pt2"):
            from aiotune.models.tvm.compiler.torch_import import import_torch as read
        else:
            from aiotune.models.tvm.compiler.onnx_import import import_onnx as read
        module, self.inputs, self.outputs = read(path, shapes)
        self.target = target
        tvm_target = tvm.target.Target(target.spec)
        self.fused = passes.fuse(passes.simplify(module, tvm_target), tvm_target, layout)
        self.kernels = {kernel.digest: kernel for kernel in passes.kernels_of(self.fused)}

    @property
    def index_bound(self) -> int | None:
        """If integer inputs serve as indices: the shortest axis that they index."""
        bounds = map(prim_func.index_bound, self._functions().values())
        return min(filter(None, bounds), default=None)

    def digests(self) -> dict[str, str]:
        """The digest of each TIR function, by its name."""
        return {name: prim_func.digest_of(body) for name, body in self._functions().items()}

    def write(
        self,
        library: Path,
        choice: Mapping[str, Config],
        linker: Sequence[str],
        names: Mapping[str, str],
        source: str | None,
    ) -> None:
        """`choice` and `names` hold a config and a task's name by digest. A kernel with no config
        gets a guessed schedule."""
        schedules = {
            digest: self._schedule(kernel, choice.get(digest))
            for digest, kernel in self.kernels.items()
        }
        module = passes.with_schedules(self.fused, schedules)
        self.write_module(library, module, linker, names, source)

    def write_module(
        self,
        library: Path,
        module: Any,
        linker: Sequence[str],
        names: Mapping[str, str],
        source: str | None,
    ) -> None:
        """`module` is `fused` with its kernels scheduled."""
        target = self.target
        host = {"host": host_spec()} if target.is_gpu else {}
        passes.link(passes.build(module, tvm.target.Target(target.spec | host)), linker, library)
        manifest: dict[str, Any] = {
            "target": {"spec": target.spec, "label": target.label, "threads": target.threads},
            "runs_on": None if target.unsupported_reason else machine.cpu_name(),
            "inputs": [dataclasses.asdict(tensor) for tensor in self.inputs],
            "outputs": self.outputs,
            "index_bound": self.index_bound,
            "tasks": {name: names[key] for name, key in self.digests().items() if key in names},
            "source": source,
        }
        if target.is_gpu:  # Without TVM's runtime, the library has the source, for any GPU.
            has_source = b"__global__" in library.read_bytes()
            manifest["gpu_binary"] = None if has_source else target.spec["arch"]
        artifact.append(library, manifest)

    def _functions(self) -> dict[str, Any]:
        return {
            str(name.name_hint): function
            for name, function in self.fused.functions_items()
            if isinstance(function, tvm.tirx.PrimFunc)
        }

    def _schedule(self, kernel: Kernel, config: Config | None) -> Any:
        from aiotune.models.tvm.compiler.space import ScheduleSpace  # MetaSchedule imports slowly.
        from aiotune.search.strategies.evolutionary import EvolutionarySearch, SharedModel

        space = ScheduleSpace(kernel.ir, self.target.spec)
        if config is None:
            guesses: list[Any] = EvolutionarySearch(space, Random(0), SharedModel(0)).ask(1)
            return space.sketches.build(space.to_config(guesses[0])) if guesses else None
        if (module := space.sketches.build(config)) is None:
            raise AiotuneError(f"the recorded schedule of {kernel.operators} is invalid: {config}")
        return module
