"""Checks and times a scheduled kernel's candidates on a CPU or a GPU, in the run worker."""

import dataclasses
import functools
from itertools import repeat
from typing import Any

import numpy as np

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Status
from aiotune.measure.arg_roles import inout, out
from aiotune.measure.check import ReferenceOutputs, Tolerance
from aiotune.measure.harness import Corrupted, Measurement
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.models.runtime.inputs import make_input
from aiotune.models.tvm.tvm_runtime import pinned_threads, runtime, use_threads
from aiotune.models.types import Kernel, Target


class TensorHarness(KernelHarness):
    compiled = True
    can_keep_state = False

    def __init__(
        self, kernel: Kernel, target: Target, rtol: float | None, atol: float | None
    ) -> None:
        self._make = functools.partial(_arguments, kernel.tensors, kernel.terms, kernel.index_bound)
        super().__init__(CheckSpec(self._make, None, Tolerance(rtol, atol)))
        self.target = target

    def open(self) -> list[str]:
        super().open()
        self._tensors = [runtime().from_dlpack(array) for array in self.arguments.values]
        return []

    def load(self, config: Config, artifact: str | None) -> Candidate:
        return self._load_on_cpu(artifact)

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        with pinned_threads(self.target.threads):
            return super().clock(candidate, calls)

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        """Run the unscheduled kernel just once: it is slow, and has no threads that could race."""
        self._call_unscheduled(artifact)
        if not all(np.isfinite(output).all() for output in self.arguments.outputs()):
            positive = functools.partial(self._make, positive=True)
            self._check_spec = dataclasses.replace(self._check_spec, args=positive)
            self.open()
            self._call_unscheduled(artifact)
        self.expected = ReferenceOutputs(self.arguments.outputs(), self.arguments, self.tolerance)
        return Measurement([])

    def _call_unscheduled(self, artifact: str | None) -> None:
        self.arguments.reset(None)
        self._load_on_cpu(artifact)(1)

    def _load_on_cpu(self, artifact: str | None) -> Candidate:
        use_threads(self.target.threads)
        return _as_candidate(
            runtime().load_module(artifact, keep_module_alive=False), self._tensors
        )


class GpuHarness(TensorHarness):
    """Runs candidates on a GPU. The unscheduled kernel still runs on the CPU."""

    undisturbed = False  # Builds go on meanwhile.

    def open(self) -> list[str]:
        from aiotune.models.backend import cuda_runtime
        from aiotune.models.backend.tvm_import import tvm

        if self.target.is_gpu and (why_not := cuda_runtime.why_no_gpu()):
            raise InputError(f"Cannot use the GPU: {why_not}.")
        arg_types = super().open()
        self._load_module = tvm.runtime.load_module
        self._device = tvm.device(self.target.spec["kind"] if self.target.is_gpu else "cpu")
        self._copies = [tvm.runtime.tensor(array, self._device) for array in self.arguments.values]
        return arg_types

    def upload(self) -> None:
        for copy, array in zip(self._copies, self.arguments.values, strict=True):
            copy.copyfrom(array)

    def download(self) -> None:
        for copy, array in zip(self._copies, self.arguments.values, strict=True):
            array[...] = copy.numpy()

    def load(self, config: Config, artifact: str | None) -> Candidate:
        launch = _as_candidate(self._load_module(artifact), self._copies)

        def call(times: int) -> None:
            try:
                launch(times)
                self._device.sync()
            except Exception as error:  # A device error sticks to its process.
                raise Corrupted(Status.RUN_ERROR, shorten(str(error))) from None

        return call


def _as_candidate(module: Any, tensors: list[Any]) -> Candidate:
    """A candidate that calls the module's `main`. Dropping it unloads the library."""
    function = module["main"]

    def call(times: int, _keep_loaded: Any = module) -> None:
        for _ in repeat(None, times):
            function(*tensors)

    return call


def _arguments(
    tensors: Any, terms: int, bound: int | None, rng: np.random.Generator, positive: bool = False
) -> list[Any]:
    values: list[Any] = []
    for index, tensor in enumerate(tensors):
        if tensor.role == "out":
            values.append(out(tensor.shape, tensor.dtype))
            continue
        array: Any = make_input(tensor, rng, bound, positive=positive)
        if index == 1 and array.dtype.kind == "f":
            array *= terms**-0.5  # Sums stay near 1, where a sigmoid after them hides no error.
        values.append(inout(array) if tensor.role == "inout" else array)
    return values
