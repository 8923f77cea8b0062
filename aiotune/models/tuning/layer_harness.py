"""Checks and times one layer's candidates, in the run worker, as they will run in the model."""

import dataclasses
import functools
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from aiotune.core.jsonvalue import Config
from aiotune.measure.arg_roles import out
from aiotune.measure.check import Tolerance
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.models.layers import reference
from aiotune.models.layers.layer import Layer
from aiotune.models.runtime.arena import aligned, padded_size
from aiotune.models.runtime.tvm_runtime import pinned_threads, runtime, use_threads
from aiotune.models.templates.catalogue import Catalogue

_RTOL = 3e-4  # Leaves room for Winograd's rounding of values near 0, and little more.
_NEED_POSITIVE = {"sqrt", "log", "divide"}
_PACKINGS_KEPT = 2  # Layouts of the weights that are cached.


class LayerHarness(KernelHarness):
    compiled = True
    can_keep_state = False

    def __init__(self, catalogue: Catalogue, footprint: int) -> None:
        self.catalogue, self._footprint = catalogue, footprint
        self._packed: dict[object, NDArray[Any]] = {}
        arguments = functools.partial(_arguments, catalogue.layer)
        super().__init__(CheckSpec(arguments, None, Tolerance(_RTOL)))

    def open(self) -> list[str]:
        layer, self._weights = self.catalogue.layer, None
        if layer.weights is not None:
            self._weights = _values(layer, layer.weights, np.random.default_rng(1))
            # Sums stay near 1, where a sigmoid after them hides no error.
            self._weights *= layer.terms ** (-1 if _is_positive(layer) else -0.5)
        self._check_spec = dataclasses.replace(
            self._check_spec,
            reference=lambda *given: reference.compute(layer, given, self._weights),
        )
        with _one_blas_thread():
            super().open()
        return []

    def packed(self, config: Config) -> NDArray[Any] | None:
        if self._weights is None:
            return None
        if (key := self.catalogue.packing(config)) not in self._packed:
            with _one_blas_thread():
                weights = self.catalogue.pack(config, self._weights)
            self._packed = dict([*self._packed.items()][1 - _PACKINGS_KEPT :])
            self._packed[key] = aligned([weights.size])
            self._packed[key][:] = weights.ravel()
        return self._packed[key]

    def load(self, config: Config, artifact: str | None) -> Candidate:
        use_threads(self.catalogue.cpu.threads)
        module = runtime().load_module(artifact, keep_module_alive=False)
        tensors = [runtime().from_dlpack(array) for array in self.arguments.values]
        inputs = len(self.catalogue.layer.inputs)
        return _Call(module, tensors[:inputs], self.packed(config), tensors[inputs:])

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        with pinned_threads(self.catalogue.cpu.threads):
            return super().clock(candidate, calls)

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        """Time calls on cold weights, as in a model, which reads all its other weights between two
        uses of these. Each call gets the next slice of a ring buffer of the model's size."""
        assert isinstance(candidate, _Call)
        if flush_cache:
            return super().time_calls(candidate, flush_cache, calls)
        argument_lists = [candidate.tensors] * (calls + 1)
        if candidate.weights is not None and candidate.weights.nbytes < self._footprint:
            buffer, size = _cold_weights(self._footprint), candidate.weights.size
            argument_lists = [
                (*candidate.before, buffer.take(size), *candidate.after) for _ in argument_lists
            ]
        with pinned_threads(self.catalogue.cpu.threads):
            candidate.function(*argument_lists.pop(0))  # In a model, the threads are awake already.
            start = time.perf_counter()
            for tensors in argument_lists:
                candidate.function(*tensors)
            return time.perf_counter() - start


@dataclasses.dataclass
class _Call:
    """A loaded candidate. `before` and `after` are the arguments around its weights."""

    module: Any  # The library is unloaded when this is dropped.
    before: list[Any]
    weights: NDArray[Any] | None
    after: list[Any]

    def __post_init__(self) -> None:
        self.function = self.module["main"]
        weights = [] if self.weights is None else [runtime().from_dlpack(self.weights)]
        self.tensors = *self.before, *weights, *self.after

    def __call__(self, times: int) -> None:
        for _ in range(times):
            self.function(*self.tensors)


class ColdWeightBuffer:
    """A ring buffer of stand-in weights, so large that a slice is evicted before its next use."""

    def __init__(self, size: int) -> None:
        self._floats, self._next = aligned([size // 4]), 0
        self._floats.reshape(-1, 1024)[:] = np.random.default_rng(0).uniform(0.001, 0.002, 1024)

    def take(self, count: int) -> Any:
        start = self._next if self._next + count <= self._floats.size else 0
        self._next = start + padded_size(count)
        return runtime().from_dlpack(self._floats[start : start + count])


_cold_weights = functools.lru_cache(maxsize=1)(ColdWeightBuffer)
_thread_pools = functools.cache(ThreadpoolController)


def _one_blas_thread() -> Any:
    """BLAS's other threads would go on spinning through the timing that follows."""
    return _thread_pools().limit(limits=1)


def _is_positive(layer: Layer) -> bool:
    return any(step.op in _NEED_POSITIVE for step in layer.epilogue)


def _values(layer: Layer, shape: Any, rng: np.random.Generator) -> NDArray[Any]:
    values: NDArray[Any] = rng.random(shape, np.float32)
    return np.asarray(values + 0.5 if _is_positive(layer) else 4 * values - 2)


def _arguments(layer: Layer, rng: np.random.Generator) -> list[Any]:
    given = [_values(layer, view.span, rng) for view in layer.inputs + layer.extras]
    if layer.kind == "matmul":
        given[1] *= layer.terms ** (-1 if _is_positive(layer) else -0.5)
    return [*given, out((layer.output.span,), np.float32)]
