"""Checks and times an OpenCL or CUDA candidate, in the run worker of one device."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Status
from aiotune.measure.arguments import GUARD_BYTE
from aiotune.measure.harness import Corrupted
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.tasks.device.artifact import Artifact
from aiotune.tasks.device.device import DEVICE_VARIABLE, Device, part_of
from aiotune.tasks.device.driver import Bytes, Driver, Launcher, Memory
from aiotune.tasks.device.parameters import Argument, describe

_GUARD = 16 << 10
"""A block of 1,024 threads that overshoots lands in it. Every device can align a view to it."""
_INTACT = np.full(_GUARD, GUARD_BYTE, np.uint8)


class DeviceBuffer:
    """An array's copy on the device, between two guard zones."""

    def __init__(self, driver: Driver, array: Any, *, changing: bool) -> None:
        self._driver = driver
        self._host = _bytes_of(array)
        self._memory = driver.allocate(self._host.size + 2 * _GUARD)
        self.view = driver.view(self._memory, _GUARD, self._host.size)
        self._guards = {"before the start": 0, "past the end": _GUARD + self._host.size}
        for offset in self._guards.values():
            driver.write(self._memory, offset, _INTACT)
        self._original = None
        if changing and self._host.size:
            self._original = driver.allocate(self._host.size)

    def upload(self) -> None:
        if self._host.size:
            self._driver.write(self._memory, _GUARD, self._host)
        if self._original is not None:
            self._driver.write(self._original, 0, self._host)

    def download(self) -> None:
        if self._host.size:
            self._driver.read(self._memory, _GUARD, self._host)

    def refresh(self) -> None:
        if self._original is not None:
            self._driver.copy(self._memory, _GUARD, self._original, self._host.size)

    def trespass(self) -> str | None:
        found = np.empty_like(_INTACT)
        for where, offset in self._guards.items():
            self._driver.read(self._memory, offset, found)
            if not np.array_equal(found, _INTACT):
                return where
        return None


class _Loaded:
    def __init__(self, driver: Driver, launch: Launcher) -> None:
        self.time = functools.partial(driver.time, launch)

    def __call__(self, calls: int) -> None:
        self.time(calls, None)


class DeviceHarness(KernelHarness):
    compiled = True

    def __init__(
        self,
        checking: CheckSpec,
        devices: Sequence[Device],
        constants: Mapping[str, Any],
        flush: bool,
    ) -> None:
        super().__init__(checking)
        self._devices = devices
        self._constants = constants
        self._flush = flush

    def open(self) -> list[Argument]:
        index = os.environ.get(DEVICE_VARIABLE)
        named = (device for device in self._devices if str(device.index) == index)
        self._device = next(named, self._devices[0])
        self.undisturbed = self._device.kind == "cpu"
        super().open()
        values, changing = self.arguments.values, self.arguments.changing
        arguments = [describe(value, f"args[{at}]") for at, value in enumerate(values)]
        try:
            self._driver: Driver = part_of(self._device.api, "driver").Driver(self._device)
            self._mirrors = {
                at: DeviceBuffer(self._driver, value, changing=at in changing)
                for at, value in enumerate(values)
                if isinstance(value, np.ndarray)
            }
        except Failure as failure:
            raise InputError(f"Cannot put args on {self._device.name}: {failure}") from None
        self._symbols = {name: self._constant(name, one) for name, one in self._constants.items()}
        return arguments

    def load(self, config: Config, artifact: str | None) -> Candidate:
        assert artifact is not None
        arrays = {at: mirror.view for at, mirror in self._mirrors.items()}
        launch = self._driver.load(Artifact.read(artifact), arrays, self._symbols)
        return _Loaded(self._driver, launch)

    def upload(self) -> None:
        for mirror in self._mirrors.values():
            mirror.upload()

    def download(self) -> None:
        for mirror in self._mirrors.values():
            mirror.download()

    def audit(self) -> None:
        for at, mirror in self._mirrors.items():
            if where := mirror.trespass():
                raise Corrupted(Status.WRONG_ANSWER, f"wrote {where} of args[{at}]")
        super().audit()

    def flushes(self, timing: Timing) -> bool:
        return self._flush or timing.flush_cache

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        assert isinstance(candidate, _Loaded)
        return candidate.time(calls, None), None

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        def prepare() -> None:
            for mirror in self._mirrors.values():
                mirror.refresh()
            if flush_cache:
                self._driver.clear(self._ballast, self._device.flush_bytes)

        assert isinstance(candidate, _Loaded)
        return candidate.time(calls, prepare if flush_cache or self.arguments.changing else None)

    @functools.cached_property
    def _ballast(self) -> Memory:
        try:
            return self._driver.allocate(self._device.flush_bytes)
        except Failure as failure:
            cause = f"no room to flush the device's cache, so set flush_l2=False: {failure}"
            raise Failure(Status.RUN_ERROR, cause) from None

    def _constant(self, name: str, given: Any) -> Bytes:
        if isinstance(given, int):
            values = self.arguments.values
            if given >= len(values) or not isinstance(values[given], np.ndarray | np.generic):
                raise InputError(f"constant_memory[{name!r}] is args[{given}], which is no array.")
            self.arguments.reset(None)
            given = values[given]
        return _bytes_of(np.array(given, order="C"))


def _bytes_of(array: Any) -> Bytes:
    flat: Bytes = array.reshape(-1).view(np.uint8)
    return flat
