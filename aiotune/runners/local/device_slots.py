"""The places where candidates run: the CPU, or one device, each with its workers and locks."""

import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from aiotune.process.environment import WorkerEnvironment
from aiotune.process.pool import Pool
from aiotune.process.rwlock import FileRWLock
from aiotune.tasks.device.device import DEVICE_VARIABLE, Device
from aiotune.tasks.task import Plan

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(eq=False)
class DeviceSlot:
    pool: Pool
    cpu: FileRWLock
    alone: bool
    """Whether its timings need the CPU to themselves."""
    device: FileRWLock | None = None
    load: int = 0
    """How many hold it or wait for it."""

    @contextlib.asynccontextmanager
    async def hold(
        self, notify: Callable[[str], None], *, timing: bool = True
    ) -> AsyncIterator[None]:
        """The device comes first, so never ask for this while holding the CPU."""
        self.load += 1
        try:
            async with (
                self.device.hold(notify, alone=True) if self.device else contextlib.nullcontext(),
                self.cpu.hold(notify, alone=self.alone and timing),
            ):
                yield
        finally:
            self.load -= 1


class Devices:
    """A station for each device, made when a task first needs it."""

    def __init__(
        self, new_pool: Callable[[Mapping[str, str]], Pool], cpu: FileRWLock, locks: Path
    ) -> None:
        self._new_pool = new_pool
        self._cpu = cpu
        self._folder = locks
        self._locks: dict[str, FileRWLock] = {}
        self._stations: dict[tuple[object, ...], DeviceSlot] = {}
        self.setting: WorkerEnvironment | None = None

    @property
    def pools(self) -> list[Pool]:
        return [station.pool for station in self._stations.values()]

    def stations(self, plan: Plan) -> list[DeviceSlot]:
        if plan.devices:
            return [
                self._station(None if one.kind == "cpu" else one.place, self._variables(one))
                for one in plan.devices
            ]
        return [] if plan.device is None else [self._station(plan.device, {})]

    def _station(self, place: str | None, variables: Mapping[str, str]) -> DeviceSlot:
        """A device without a `place` is the CPU."""
        if (key := (place, *variables.items())) not in self._stations:
            pool = self._new_pool(variables)
            if self.setting is not None:
                pool.set_environment(self.setting)
            lock = None if place is None else self._lock(place)
            self._stations[key] = DeviceSlot(pool, self._cpu, lock is None, lock)
        return self._stations[key]

    def _lock(self, place: str) -> FileRWLock:
        name = f"device-{hashlib.sha256(place.encode()).hexdigest()[:12]}"
        return self._locks.setdefault(place, FileRWLock(self._folder, name, "device lock"))

    def _variables(self, device: Device) -> dict[str, str]:
        variables = {DEVICE_VARIABLE: str(device.index)}
        if device.api == "cuda":  # Any library, and any program, then takes it for its first GPU.
            shown = (self.setting.environment if self.setting else os.environ).get(_VISIBLE)
            listed = shown.split(",")[device.index :] if shown else []
            variables[_VISIBLE] = listed[0].strip() if listed else str(device.index)
        return variables
