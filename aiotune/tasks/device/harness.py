"""Checks and times an OpenCL or CUDA candidate, in the run worker of one device."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aiotune.core import machine
from aiotune.core.advice import advice
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Status
from aiotune.measure.buffers import GUARD_BYTE
from aiotune.measure.harness import Corrupted
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.tasks.device.backend import Artifact, Bytes, Driver, Launcher, Memory
from aiotune.tasks.device.device import DEVICE_VARIABLE, Device
from aiotune.tasks.device.launch import Launch, LaunchGeometry
from aiotune.tasks.device.parameters import Argument, bind, describe

_GUARD = 16 << 10  # Bytes: enough for a block of 1,024 threads, and aligned for every device.


class DeviceBuffer:
    """An array's copy on the device, between two guard zones."""

    def __init__(self, driver: Driver, array: Any, *, inout: bool) -> None:
        self._driver = driver
        self._host = _bytes_of(array)
        self._memory = driver.allocate(self._host.size + 2 * _GUARD)
        self.view = driver.view(self._memory, _GUARD, self._host.size)
        self._guards = {"before the start": 0, "past the end": _GUARD + self._host.size}
        self.fill_guards(GUARD_BYTE)
        self._original = driver.allocate(self._host.size) if inout and self._host.size else None

    def upload(self) -> None:
        if self._host.size:
            self._driver.write(self._memory, _GUARD, self._host)
        if self._original is not None:
            self._driver.write(self._original, 0, self._host)

    def download(self) -> None:
        if self._host.size:
            self._driver.read(self._memory, _GUARD, self._host)

    def refresh(self) -> None:
        """Restore an `inout` array from its second copy on the device."""
        if self._original is not None:
            self._driver.copy(self._memory, _GUARD, self._original, self._host.size)

    def fill_guards(self, byte: int) -> None:
        self._guard_byte = byte
        for offset in self._guards.values():
            self._driver.write(self._memory, offset, np.full(_GUARD, byte, np.uint8))

    def overwritten_guard(self) -> str | None:
        found = np.empty(_GUARD, np.uint8)
        for where, offset in self._guards.items():
            self._driver.read(self._memory, offset, found)
            if (found != self._guard_byte).any():
                return where
        return None


class _LoadedKernel:
    def __init__(self, driver: Driver, launch: Launcher) -> None:
        self.time = functools.partial(driver.time, launch)

    def __call__(self, calls: int) -> None:
        self.time(calls, None)


class DeviceHarness(KernelHarness):
    compiled = True

    def __init__(
        self,
        spec: CheckSpec,
        devices: Sequence[Device],
        constants: Mapping[str, Any],
        flush: bool,
        geometries: Mapping[str | None, LaunchGeometry] | None = None,
    ) -> None:
        """With `geometries`, by implementation, it launches artifacts built for other arguments."""
        super().__init__(spec)
        self._geometries = geometries
        self._devices = devices
        self._constants = constants
        self._flush = flush
        self.fixed_arguments = [given for given in constants.values() if isinstance(given, int)]

    def open(self) -> list[Argument]:
        assigned = os.environ.get(DEVICE_VARIABLE)
        named = (device for device in self._devices if str(device.index) == assigned)
        self._device = next(named, self._devices[0])
        self.undisturbed = self._device.kind == "cpu"
        super().open()
        values, inouts = self.arguments.values, self.arguments.inout_indices
        self._described = [describe(value, f"args[{index}]") for index, value in enumerate(values)]
        try:
            self._driver = _open_driver(self._device)
            self._buffers = {
                index: DeviceBuffer(self._driver, value, inout=index in inouts)
                for index, value in enumerate(values)
                if isinstance(value, np.ndarray)
            }
        except Failure as failure:
            raise InputError(f"Cannot put args on {self._device.name}: {failure}") from None
        self._symbols = {name: self._constant(name, data) for name, data in self._constants.items()}
        return self._described

    @functools.cached_property
    def cpu_cores(self) -> int | None:
        return machine.usable_cores() if self._device.kind == "cpu" else None

    def load(self, config: Config, artifact: str | None) -> Candidate:
        assert artifact is not None
        arrays = {index: buffer.view for index, buffer in self._buffers.items()}
        kernel = Artifact.read(artifact)
        if geometries := self._geometries:
            geometry = geometries.get(None) or geometries[config[IMPLEMENTATION]]
            kernel = self._rebound(kernel, geometry.launch(config))
        return _LoadedKernel(self._driver, self._driver.load(kernel, arrays, self._symbols))

    def _rebound(self, kernel: Artifact, launch: Launch) -> Artifact:
        launch.require_fit(self._device, kernel.max_threads, kernel.shared)
        local = launch.shared if self._device.api == "opencl" else ()
        arguments = kernel.parameters, self._described, local, self.fixed_arguments
        return kernel.bound(launch, bind(kernel.entry, *arguments))

    def fill_guards(self, byte: int) -> None:
        for buffer in self._buffers.values():
            buffer.fill_guards(byte)

    def upload(self) -> None:
        for buffer in self._buffers.values():
            buffer.upload()

    def download(self) -> None:
        for buffer in self._buffers.values():
            buffer.download()

    def check_writes(self) -> None:
        for index, buffer in self._buffers.items():
            if where := buffer.overwritten_guard():
                raise Corrupted(Status.WRONG_ANSWER, f"wrote {where} of args[{index}]")
        super().check_writes()

    def flushes(self, timing: Timing) -> bool:
        return self._flush or timing.flush_cache

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        assert isinstance(candidate, _LoadedKernel)
        return candidate.time(calls, None), None

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        def prepare() -> None:
            for buffer in self._buffers.values():
                buffer.refresh()
            if flush_cache:
                self._driver.clear(self._flush_buffer, self._device.flush_bytes)

        assert isinstance(candidate, _LoadedKernel)
        needed = flush_cache or self.arguments.inout_indices
        return candidate.time(calls, prepare if needed else None)

    @functools.cached_property
    def _flush_buffer(self) -> Memory:
        try:
            return self._driver.allocate(self._device.flush_bytes)
        except Failure as failure:
            remedy = advice(", so set flush_l2=False", ", so set flush_l2 = false", "")
            cause = f"no room to flush the device's cache{remedy}: {failure}"
            raise Failure(Status.RUN_ERROR, cause) from None

    def _constant(self, name: str, given: Any) -> Bytes:
        if isinstance(given, int):
            values = self.arguments.values
            if given >= len(values) or not isinstance(values[given], np.ndarray | np.generic):
                raise InputError(f"constant_memory[{name!r}] is args[{given}], which is no array.")
            self.arguments.reset(None)
            given = values[given]
        return _bytes_of(np.array(given, order="C"))


def _open_driver(device: Device) -> Driver:
    if device.api == "cuda":
        from aiotune.tasks.device.cuda_driver import CudaDriver

        return CudaDriver(device)
    from aiotune.tasks.device.opencl import OpenCLDriver

    return OpenCLDriver(device)


def _bytes_of(array: Any) -> Bytes:
    flat: Bytes = array.reshape(-1).view(np.uint8)
    return flat
