"""The places where candidates run: the CPU or one device, each with its workers and locks."""

import hashlib
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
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
    """A pool of run workers, and the locks to hold while a candidate runs in it."""

    pool: Pool
    cpu: FileRWLock
    alone: bool  # Whether its timings need the CPU to themselves.
    device: FileRWLock | None = None
    load: int = 0  # How many candidates hold the slot or wait for it.

    @asynccontextmanager
    async def hold(
        self, notify: Callable[[str], None], *, timing: bool = True
    ) -> AsyncIterator[None]:
        """Lock the device, then the CPU. Calling this with the CPU lock held could deadlock."""
        device = self.device.hold(notify, exclusive=True) if self.device else nullcontext()
        self.load += 1
        try:
            async with device, self.cpu.hold(notify, exclusive=self.alone and timing):
                yield
        finally:
            self.load -= 1


class DeviceSlots:
    """Makes a slot for each device, when a task first needs it."""

    def __init__(
        self, new_pool: Callable[[Mapping[str, str]], Pool], cpu: FileRWLock, locks: Path
    ) -> None:
        self._new_pool = new_pool
        self._cpu = cpu
        self._folder = locks
        self._locks: dict[str, FileRWLock] = {}
        self._slots: dict[tuple[object, ...], DeviceSlot] = {}
        self.environment: WorkerEnvironment | None = None

    @property
    def pools(self) -> list[Pool]:
        return [slot.pool for slot in self._slots.values()]

    def slots(self, plan: Plan) -> list[DeviceSlot]:
        if not plan.devices:
            return [] if plan.device is None else [self._slot(plan.device, {})]
        slots = []
        for device in plan.devices:
            location = None if device.kind == "cpu" else device.location
            slots.append(slot := self._slot(location, self._variables(device)))
            slot.pool.single_process = device.exclusive
        return slots

    def _slot(self, location: str | None, variables: Mapping[str, str]) -> DeviceSlot:
        """A device without a `location` is the CPU."""
        if (key := (location, *variables.items())) not in self._slots:
            pool = self._new_pool(variables)
            if self.environment is not None:
                pool.set_environment(self.environment)
            lock = None if location is None else self._lock(location)
            self._slots[key] = DeviceSlot(pool, self._cpu, lock is None, lock)
        return self._slots[key]

    def _lock(self, location: str) -> FileRWLock:
        name = f"device-{hashlib.sha256(location.encode()).hexdigest()[:12]}"
        return self._locks.setdefault(location, FileRWLock(self._folder, name, "device lock"))

    def _variables(self, device: Device) -> dict[str, str]:
        variables = {DEVICE_VARIABLE: str(device.index)}
        if device.api == "cuda":  # Any library, and any program, then takes it for its first GPU.
            visible = (self.environment.variables if self.environment else os.environ).get(_VISIBLE)
            listed = visible.split(",")[device.index :] if visible else []
            variables[_VISIBLE] = listed[0].strip() if listed else str(device.index)
        return variables
