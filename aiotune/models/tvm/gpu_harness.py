"""Loads a scheduled kernel as a candidate on a GPU. The unscheduled one still runs on the CPU."""

from aiotune.core.imports import hidden
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Status
from aiotune.measure.harness import Corrupted
from aiotune.measure.kernel_harness import Candidate
from aiotune.models.tvm.tensor_harness import TensorHarness, calling


class GpuHarness(TensorHarness):
    undisturbed = False  # Builds go on meanwhile.

    def open(self) -> list[str]:
        with hidden("torch"):
            import tvm

        kinds = super().open()
        self._load_module = tvm.runtime.load_module
        self._device = tvm.device(self.target.spec["kind"] if self.target.is_gpu else "cpu")
        self._copies = [tvm.runtime.tensor(array, self._device) for array in self.arguments.values]
        return kinds

    def upload(self) -> None:
        for copy, array in zip(self._copies, self.arguments.values, strict=True):
            copy.copyfrom(array)

    def download(self) -> None:
        for copy, array in zip(self._copies, self.arguments.values, strict=True):
            array[...] = copy.numpy()

    def load(self, config: Config, artifact: str | None) -> Candidate:
        launch = calling(self._load_module(artifact), self._copies)

        def call(times: int) -> None:
            try:
                launch(times)
                self._device.sync()
            except Exception as error:  # A device error sticks to its process.
                raise Corrupted(Status.RUN_ERROR, str(error)[-1000:]) from None

        return call
