"""What happens in a run, as a numbered list that any number of readers follow."""

import dataclasses
import functools
import math
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import anyio

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial

UNFINISHED = ("cancelled", "disk_full", "no_workers", "teardown_failed")
"""The reasons for which a run ends with its job not done."""

_EVENTS_PER_YIELD = 256


@dataclass(frozen=True, slots=True)
class Event:
    number: int
    """From 1, with no gaps."""
    elapsed: float
    """Seconds since the run was started."""

    def to_json(self) -> dict[str, Any]:
        """Its fields as JSON values, and its `type`: the class's name, as in `trial_finished`."""
        return {"type": _type_name(type(self).__name__), **to_plain_json(self)}


@dataclass(frozen=True, slots=True)
class RunStarted(Event):
    """The tasks are ready and the records read."""

    resumed: dict[str, int]
    """For each task, how many trials the records supplied."""
    best: dict[str, float | None]
    """For each task, the best cost among those."""
    guides: dict[str, int]
    """For each task, how many records of like tasks guide its search."""
    devices: dict[str, str] = field(default_factory=dict)
    """For each task, the device that the counts above are for."""
    workloads: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The workloads of each task that has several. Its counts are sums, and its `best` is None."""
    workload_best: dict[str, list[float | None]] = field(default_factory=dict)
    """For each of those workloads, the best cost in the records."""


@dataclass(frozen=True, slots=True)
class TrialFinished(Event):
    """A config was measured, and its record written."""

    task: str
    trial: Trial
    best: float | None
    """The task's best cost on this workload, this trial included."""
    device: str = ""
    """The model of device that it was measured on."""
    workload: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RaceStarted(Event):
    """A task's search is over, and its finalists are being timed again."""

    task: str
    finalists: list[Config]
    device: str = ""
    workload: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RaceFinished(Event):
    """A task's winner is confirmed, and its record written."""

    task: str
    winner: Trial
    """With the cost that it had in the race."""
    interval: tuple[float, float]
    tie: bool
    device: str = ""
    workload: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Notice(Event):
    """Something that a person should read. It is also logged, by the logger `aiotune`."""

    message: str


@dataclass(frozen=True, slots=True)
class RunFinished(Event):
    """Every run's last event."""

    reason: str
    """`trials`, `seconds`, `exhausted` or `early_stopping`; `disk_full`, `no_workers` or
    `teardown_failed`;
    `cancelled` or `failed`."""
    error: str | None


def to_plain_json(value: Any) -> Any:
    """A copy that strict JSON can hold: a dataclass becomes a dict, and NaN or infinity None."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: to_plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: to_plain_json(getattr(value, name)) for name in value.__dataclass_fields__}
    return value


@functools.cache
def _type_name(class_name: str) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", class_name).lower()


class EventLog:
    """Keeps all of a run's events, so that a slow or late reader holds up nothing."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._start = time.monotonic()
        self._grown: anyio.Event | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def finished(self) -> bool:
        return bool(self._events) and isinstance(self._events[-1], RunFinished)

    def emit(self, kind: type[Event], *fields: Any) -> None:
        self._events.append(kind(len(self._events) + 1, self.elapsed, *fields))
        if self._grown is not None:
            self._grown.set()
            self._grown = None

    def between(self, after: int, through: int) -> list[Event]:
        return self._events[after:through]

    async def after(self, number: int) -> Event | None:
        """The event that follows `number`, once there is one. None after the last."""
        if number % _EVENTS_PER_YIELD == 0:
            await anyio.lowlevel.checkpoint()  # A reader far behind must not hog the loop.
        while number >= len(self._events):
            if self.finished:
                return None
            self._grown = self._grown or anyio.Event()
            await self._grown.wait()
        return self._events[number]


class EventCursor(AsyncIterator[Event]):
    """A reader's position in the log. Unlike an async generator, it needs no closing."""

    def __init__(self, log: EventLog, after: int) -> None:
        self._log = log
        self._number = after

    async def __anext__(self) -> Event:
        event = await self._log.after(self._number)
        if event is None:
            raise StopAsyncIteration
        self._number = event.number
        return event
