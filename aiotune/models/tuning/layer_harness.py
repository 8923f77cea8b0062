"""Checks and times one layer's candidates, in the run worker, as they will run in the model."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from aiotune.core.jsonvalue import Config
from aiotune.measure.arg_roles import out
from aiotune.measure.check import ReferenceOutputs, Tolerance
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.models.backend.link import runtime_library
from aiotune.models.graph.strides import POSITION
from aiotune.models.kernels import reference
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.kernels.random_arrays import make_arrays
from aiotune.models.runtime.kernel_call import KernelCall
from aiotune.models.runtime.memory import aligned
from aiotune.tasks.c import toolchain

SYMBOL_SUFFIX = ".symbol"
"""Of the file beside a candidate's library that holds the name of its kernel."""

_RTOL = 3e-4  # Leaves room for Winograd's rounding of values near 0, and little more.
_PACKINGS_KEPT = 2  # Layouts of the weights that are cached.
_ALIGNMENT = 64


class LayerHarness(KernelHarness):
    """Its arguments are the inputs, the extras that have arrays, and the output."""

    compiled = True
    can_keep_state = False

    def __init__(self, algorithms: LayerAlgorithms, footprint: int) -> None:
        self.algorithms, self._footprint = algorithms, footprint
        self._packed: dict[object, NDArray[Any]] = {}
        rtol = _RTOL if algorithms.layer.output.dtype.startswith("float") else 0.0
        super().__init__(CheckSpec((), None, Tolerance(rtol)))

    def open(self) -> list[str]:
        layer = self.algorithms.layer.at(self.algorithms.sizes)
        arrays, self._weights = make_arrays(layer, np.random.default_rng(0))
        given = [array for array in arrays if array is not None]
        self._check_spec = dataclasses.replace(
            self._check_spec,
            args=[*given, out((layer.output.span,), layer.output.dtype)],
            reference=lambda *read: reference.compute(layer, self._spread(read), self._weights),
        )
        with _one_blas_thread():
            super().open()
            self._ties = reference.bounds_at_ties(layer, arrays, self._weights)
        return []

    def call_and_check(
        self, candidate: Candidate, expected: ReferenceOutputs | None
    ) -> tuple[float, Any]:
        """A value at a tie may be rounded either way."""
        seconds, returned = super().call_and_check(candidate, None)
        if expected is not None:
            if self._ties is not None:
                output, at = self.arguments.values[-1], np.flatnonzero(np.less(*self._ties))
                nearest = np.clip(output[at], *(bound[at] for bound in self._ties))
                output[at] += expected.values[0][at] - nearest
            expected.check(returned)
        return seconds, returned

    def packed(self, config: Config) -> NDArray[Any] | None:
        if self._weights is None:
            return None
        if (key := self.algorithms.packing(config)) not in self._packed:
            with _one_blas_thread():
                weights = self.algorithms.pack(config, self._weights)
            self._packed = dict([*self._packed.items()][1 - _PACKINGS_KEPT :])
            self._packed[key] = aligned([weights.size], weights.dtype)
            self._packed[key][:] = weights.ravel()
        return self._packed[key]

    def load(self, config: Config, artifact: str | None) -> Candidate:
        assert artifact is not None
        layer, library = self.algorithms.layer, Path(artifact)
        *read, output = self.arguments.values
        arrays = [*self._spread(read), output]
        if (weights := self.packed(config)) is not None:
            arrays.insert(len(layer.inputs), weights)
        symbol = library.with_suffix(SYMBOL_SUFFIX).read_text()
        sizes = [self.algorithms.sizes[name] for name in layer.symbols]
        call = KernelCall(_runtime(), library, symbol, arrays, sizes, self.algorithms.cpu.threads)
        return _LoadedKernel(call, weights)

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        assert isinstance(candidate, _LoadedKernel)
        return candidate.call.time(calls), None

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        """Time calls on cold weights, as in a model, which reads all its other weights between two
        uses of these. Each call gets the next slice of a ring buffer of the model's size."""
        assert isinstance(candidate, _LoadedKernel)
        if flush_cache:
            return super().time_calls(candidate, flush_cache, calls)

        def time(count: int) -> float:
            if (weights := candidate.weights) is None or weights.nbytes >= self._footprint:
                return candidate.call.time(count)
            copies = _cold_weights(self._footprint).take(weights, count)
            return candidate.call.time(count, (len(self.algorithms.layer.inputs), copies))

        if self.algorithms.cpu.threads > 1:
            time(1)  # In a model, the threads are awake already.
        return time(calls)

    def _spread(self, read: Any) -> list[NDArray[Any] | None]:
        """The inputs and the extras, with None for each that needs no memory."""
        layer, arrays = self.algorithms.layer, iter(read)
        return [None if v.dtype == POSITION else next(arrays) for v in layer.inputs + layer.extras]


@dataclasses.dataclass
class _LoadedKernel:
    call: KernelCall
    weights: NDArray[Any] | None

    def __call__(self, times: int) -> None:
        for _ in range(times):
            self.call.run()


class ColdWeightBuffer:
    """A ring buffer of stand-in weights, so large that a slice is evicted before its next use."""

    def __init__(self, size: int) -> None:
        floats = aligned([size // 4], np.float32)
        floats.reshape(-1, 1024)[:] = np.random.default_rng(0).uniform(0.001, 0.002, 1024)
        self._bytes, self._next = floats.view(np.uint8), 0

    def take(self, like: NDArray[Any], count: int) -> list[NDArray[Any]]:
        """The next `count` slices; or, if the ring holds fewer, one turn of it."""
        step = like.nbytes + -like.nbytes % _ALIGNMENT
        slices = []
        for _ in range(min(count, self._bytes.size // step)):
            start = self._next if self._next + step <= self._bytes.size else 0
            slices.append(self._bytes[start : start + like.nbytes].view(like.dtype))
            self._next = start + step
        return slices


_cold_weights = functools.lru_cache(maxsize=1)(ColdWeightBuffer)
_thread_pools = functools.cache(ThreadpoolController)


@functools.cache
def _runtime() -> Path:
    return runtime_library(toolchain.find(None, cplusplus=False).command)


def _one_blas_thread() -> Any:
    """BLAS's other threads would go on spinning through the timing that follows."""
    return _thread_pools().limit(limits=1)
