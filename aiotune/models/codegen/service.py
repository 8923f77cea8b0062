"""The object in the worker that reads and compiles one model."""

import dataclasses
import functools
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from aiotune.errors import AiotuneError
from aiotune.jsonvalue import Config
from aiotune.models.codegen import graph, targets
from aiotune.models.codegen.kernels import index_bound
from aiotune.models.codegen.space import ScheduleSpace
from aiotune.models.codegen.stack import on_large_stack
from aiotune.models.facts import REAL_INPUTS_HINT, Kernel, Target
from aiotune.models.inputs import in_order, make_model_inputs
from aiotune.models.runtime import LABEL_VERSION, Library
from aiotune.search.kindred import KindredSearch, SharedModel

Inputs = Mapping[str, Any] | None

_TOLERANCE = {"float16": 2e-2, "other": 1e-3}
_INTEGERS_THAT_MAY_DIFFER = 0.01  # An argmax between near equals may go either way.


class ModelService:
    def __init__(
        self,
        path: str,
        shapes: Mapping[str, list[int]],
        target: str | Mapping[str, Any] | None,
        threads: int,
        layout: str | None,
    ) -> None:
        self._path, self._shapes, self._layout = path, shapes, layout
        self._wanted = target, threads

    @on_large_stack
    def extract(self) -> dict[str, Any]:
        self._target = targets.resolve(*self._wanted)
        if self._path.endswith(".pt2"):
            from aiotune.models.codegen.torch_import import import_torch as read
        else:
            from aiotune.models.codegen.onnx_import import import_onnx as read
        self._imported, self._inputs, self._outputs = read(self._path, self._shapes)
        self._fused = self._fuse(self._target)
        self._kernels = {kernel.digest: kernel for kernel in graph.kernels_of(self._fused)}
        return {
            "kernels": [dataclasses.asdict(kernel) for kernel in self._kernels.values()],
            "target": dataclasses.asdict(self._target),
        }

    @on_large_stack
    def compile(
        self, configs: Mapping[str, Config], linker: Sequence[str], output: str, inputs: Inputs
    ) -> float | None:
        """Returns the distance from the untuned model's outputs, if they can be compared."""

        @functools.cache
        def scheduled(digest: str) -> Any:
            kernel = self._kernels.get(digest)
            return kernel and self._schedule(kernel, configs.get(digest))

        # Beside the output, so that one rename puts it in place.
        draft = Path(output).with_name(f".{secrets.token_hex(4)}-{Path(output).name}")
        with tempfile.TemporaryDirectory() as folder:
            tuned = Path(folder, "tuned.so")
            self._export(graph.with_schedules(self._fused, scheduled), self._target, linker, tuned)
            error = None if self._target.obstacle else self._check(tuned, linker, inputs)
            try:
                shutil.move(tuned, draft)
                os.replace(draft, output)
            except OSError as failure:
                draft.unlink(missing_ok=True)
                raise AiotuneError(f"cannot write {output}: {failure.strerror}.") from None
        return error

    def _fuse(self, target: Target) -> Any:
        return graph.fuse(self._imported, tvm.target.Target(target.spec), self._layout)

    def _schedule(self, kernel: Kernel, config: Config | None) -> Any:
        space = ScheduleSpace(kernel.ir, self._target.spec)
        if config is None:
            guesses: list[Any] = KindredSearch(space, Random(0), SharedModel(0)).ask(1)
            return space.sketches.build(space.to_config(guesses[0])) if guesses else None
        if (module := space.sketches.build(config)) is None:
            raise AiotuneError(f"the recorded schedule of {kernel.operators} is invalid: {config}")
        return module

    def _export(self, module: Any, target: Target, linker: Sequence[str], path: Path) -> None:
        functions = [one for one in self._fused.functions.values() if hasattr(one, "specialize")]
        label = {
            "version": LABEL_VERSION,
            "target": {"spec": target.spec, "label": target.label, "threads": target.threads},
            "inputs": [dataclasses.asdict(tensor) for tensor in self._inputs],
            "outputs": self._outputs,
            "index_bound": min(filter(None, map(index_bound, functions)), default=None),
        }
        host = {"host": targets.host_spec()} if target.is_gpu else {}
        graph.export(module, tvm.target.Target(target.spec | host), label, linker, str(path))

    def _check(self, tuned: Path, linker: Sequence[str], inputs: Inputs) -> float | None:
        plain = targets.resolve(None, 1) if self._target.is_gpu else self._target
        fused = self._fuse(plain) if self._target.is_gpu else self._fused
        self._export(fused, plain, linker, tuned.with_name("untuned.so"))
        untuned = Library(tuned.with_name("untuned.so"))
        wanted, bound = {one.name: one for one in self._inputs}, untuned.label["index_bound"]
        for positive in (False, True):
            made = inputs or make_model_inputs(self._inputs, bound, positive=positive)
            arrays = in_order(wanted, made)
            expected = untuned.run(arrays, 1)
            if inputs or all(np.isfinite(output).all() for output in expected):
                break
        if not any(np.isfinite(output).any() for output in expected):
            return None
        pairs = zip(Library(tuned).run(arrays, self._target.threads), expected, strict=True)
        return max(_distance(at, got, wanted) for at, (got, wanted) in enumerate(pairs))


def _distance(at: int, got: NDArray[Any], wanted: NDArray[Any]) -> float:
    differs = (got != wanted) & ~((got != got) & (wanted != wanted))
    if not differs.any():
        return 0.0
    distance, limit = float(differs.mean()), _INTEGERS_THAT_MAY_DIFFER
    if wanted.dtype.kind == "f":
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-30))
        distance = float(np.abs(got[differs].astype(float) - wanted[differs]).max()) / largest
        limit = _TOLERANCE.get(wanted.dtype.name, _TOLERANCE["other"])
    if not distance <= limit:
        raise AiotuneError(
            f"output {at} differs from the untuned model's by {distance:.2g} of its largest value, "
            f"above the limit of {limit:g}. No library was written. {REAL_INPUTS_HINT}"
        )
    return distance
