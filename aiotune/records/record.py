"""A record, which is one line of a records file: its fields, and how it is written and parsed."""

import dataclasses
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Lead, RaceStats, Status, Trial

FORMAT_VERSION = 1
TRIAL, WINNER, RETRACTED, FRONT = "trial", "winner", "retracted", "front"

UNKNOWN_DEVICE = "an unknown device"
REPLAY_OF = "replay of "
"""Starts the device of a replay's records, so that they never pass for measurements."""

IMPORTED = "imported"  # The part of a fingerprint that names another tuner's format.

TaskId = tuple[str, str]  # A task's name, and its workload as canonical JSON.
VersionId = tuple[str, str, str, str]  # A `TaskId`, a device, and a fingerprint as canonical JSON.

Intervals = dict[str, tuple[float, float]]  # A 95% confidence interval of each objective.

_EPOCH, _YEAR_3000 = datetime(1970, 1, 1, tzinfo=UTC), 32_503_680_000
_HEAD_END = '},"config":'
_MAX_HEADS = 10_000
_LEFT_OUT: dict[str, Any] = {  # The fields of a task that are not written while at these values.
    "weight": 1.0,
    "default": None,
    "constraints": (),
    "objectives": {},
    "definitions": None,
}
_STATUSES = {status.value: status for status in Status}
_NUMBER = int, float
_NUMBER_OR_NONE = int, float, type(None)
_TEXT_OR_NONE = str, type(None)
_decode = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class NewerFormat(Exception):
    """A line is in a later format than this code reads. The argument is its version."""


def newer_format(where: str, version: object) -> InputError:
    return InputError(
        f"{where} is in record format {version}, but this aiotune reads up to format "
        f"{FORMAT_VERSION}. Upgrade aiotune."
    )


@dataclass(frozen=True)
class TaskKey:
    """What was tuned, and where. Every line repeats it, so that each stands alone."""

    name: str
    workload: dict[str, Any]
    device: str
    fingerprint: Mapping[str, str]
    maximize: bool = False
    timed: bool = True
    flops: float | None = None
    space: str = ""
    """A digest of the space. It does not bear on reuse, but a new space restarts early stopping."""
    weight: float = 1.0
    default: Config | None = None
    """`weight` and `default` are for reports, and do not bear on reuse either."""
    constraints: tuple[str, ...] | None = ()
    """For dispatch: those that name a workload's entries, or None if one has no expression."""
    objectives: Mapping[str, str] = field(default_factory=dict)
    """If there are several, "min" or "max" for each. The first is the cost."""
    definitions: Mapping[str, str] | None = None
    """A digest of each metric that the user defined. None without scoring, and in version 0.1."""

    @cached_property
    def task(self) -> TaskId:
        return self.name, canonical(self.workload)

    @cached_property
    def version(self) -> VersionId:
        """Only trials of one version can be compared and reused."""
        return *self.task, self.device, canonical(self.fingerprint)

    @cached_property
    def is_replay(self) -> bool:
        return self.device.startswith(REPLAY_OF)

    @property
    def label(self) -> str:
        return f"{self.name} ({show(self.workload)})" if self.workload else self.name

    @cached_property
    def encoded(self) -> str:
        """The JSON of a line's `task` field."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        for name, usual in _LEFT_OUT.items():
            if fields[name] == usual:
                del fields[name]
        return _encode(fields)

    def prefers(self, trial: Trial, other: Trial | None) -> bool:
        """Whether `trial` works and beats `other`. Later objectives break a tie in the cost."""
        if trial.cost is None or other is None or other.cost is None:
            return trial.cost is not None
        if self.objectives and trial.cost == other.cost:
            return self.losses(trial) < self.losses(other)
        return trial.cost > other.cost if self.maximize else trial.cost < other.cost

    def losses(self, trial: Trial) -> list[float]:
        """A trial's value of each objective, negated where more is better. Inf if it lacks one."""
        losses = []
        for name, direction in self.objectives.items():
            value = trial.metrics.get(name, trial.config.get(name))
            sign = -1.0 if direction == "max" else 1.0
            losses.append(sign * value if isinstance(value, _NUMBER) else math.inf)
        return losses


@dataclass(frozen=True, slots=True)
class Record:
    task_key: TaskKey
    trial: Trial
    kind: str = TRIAL
    limits: tuple[float, ...] | None = None
    """The build, run and memory limits, if it exceeded one: higher ones may let it finish."""
    time: float = field(default_factory=time.time)
    race_stats: RaceStats | None = None  # Only for the winner of a race.
    points: tuple[Trial, ...] = ()
    """Only for a front: the trials that may be on it."""
    confirmed: int = 0
    """How many of the first of those have a race's metrics."""
    intervals: tuple[Intervals, ...] = ()
    """The intervals of each confirmed point, in order."""
    copied: bool = False
    """Whether the trial was measured for another version of the task, and only judged anew."""

    @property
    def moment(self) -> datetime:
        """`time` as a date, or the epoch if it is out of range."""
        return _EPOCH + timedelta(seconds=self.time if 0 <= self.time < _YEAR_3000 else 0)

    def to_line(self) -> str:
        fields = _trial_fields(self.trial, limits=self.limits, time=round(self.time, 3))
        if self.copied:
            fields["copied"] = True
        if self.points:
            fields |= {"points": [*map(_trial_fields, self.points)], "confirmed": self.confirmed}
            fields["intervals"] = self.intervals
        if self.race_stats is not None:
            fields["race"] = dataclasses.asdict(self.race_stats)
            if self.race_stats.lead is None:
                del fields["race"]["lead"]
        kind, task = _encode(self.kind), self.task_key.encoded
        start = f'{{"version":{FORMAT_VERSION},"kind":{kind},"task":{task},'
        return f"{start}{_encode(fields)[1:]}\n"


def _trial_fields(trial: Trial, **more: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "config": trial.config,
        "status": trial.status,
        "cost": trial.cost,
        "error": trial.error,
        "samples": trial.samples,
        "checked": trial.checked,
        "seconds": trial.seconds,
        **more,
    }
    if trial.metrics:
        fields["metrics"] = trial.metrics
    if trial.warning:
        fields["warning"] = trial.warning
    if trial.curve:
        fields["curve"] = trial.curve
    if trial.estimate is not None:
        fields["estimate"] = trial.estimate
    if trial.spread is not None:
        fields["spread"] = trial.spread
    if trial.around_seconds:
        fields["around_seconds"] = trial.around_seconds
    return fields


def loss_of(trial: Trial, *, maximize: bool) -> float | None:
    """A trial's cost, or a stopped one's estimate, negated if more is better. None if it failed."""
    cost = trial.estimate if trial.cost is None else trial.cost
    return -cost if cost is not None and maximize else cost


def without_replays(records: Iterable[Record], keep: str | None = None) -> Iterator[Record]:
    """The measured records, and those of the replay whose device is `keep`."""
    return (r for r in records if not r.task_key.is_replay or r.task_key.device == keep)


HeadCache = dict[str, tuple[str, TaskKey]]
"""A line's head is all that comes before its config. This maps heads to their kind and task key."""


def parse(line: str, heads: HeadCache | None = None) -> Record:
    """Raises ValueError if the line is damaged. With `heads`, each task key is parsed once."""
    try:
        cut = line.find(_HEAD_END) + 1
        head = None
        if heads is not None and cut:
            head = heads.get(line[:cut]) or _cache_head(line[:cut], heads)
        if head:
            fields, end = _decode("{" + line[cut + 1 :])
            if cut + end == len(line):
                return _record(fields, *head)
        fields = json.loads(line)
        return _record(fields, *_head(fields))
    except json.JSONDecodeError:
        raise ValueError("it is not JSON") from None
    except (LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("it is not an aiotune record") from None


def _cache_head(start: str, heads: HeadCache) -> tuple[str, TaskKey] | None:
    try:
        fields = json.loads(start + "}")
    except ValueError:  # `_HEAD_END` was inside the workload.
        return None
    if fields.keys() != {"version", "kind", "task"}:
        return None
    if len(heads) >= _MAX_HEADS:
        heads.clear()
    heads[start] = _head(fields)
    return heads[start]


def _head(fields: dict[str, Any]) -> tuple[str, TaskKey]:
    if _typed(fields, "version", int) > FORMAT_VERSION:
        raise NewerFormat(fields["version"])
    task = _typed(fields, "task", dict)
    return _typed(fields, "kind", str), TaskKey(
        _typed(task, "name", str),
        _typed(task, "workload", dict),
        _typed(task, "device", str),
        _typed(task, "fingerprint", dict),
        _typed(task, "maximize", bool),
        _typed(task, "timed", bool),
        _typed(task, "flops", int | float | None),
        _typed(task, "space", str),
        _typed(task, "weight", int | float | None) or 1.0,
        _typed(task, "default", dict | None),
        _constraints(task) if "constraints" in task else (),
        _objectives(task),
        _typed(task, "definitions", dict | None),
    )


def _objectives(task: dict[str, Any]) -> dict[str, str]:
    objectives = _typed(task, "objectives", dict | None) or {}
    if not all(direction in ("min", "max") for direction in objectives.values()):
        raise ValueError("its 'objectives' is wrong")
    return objectives


def _constraints(task: dict[str, Any]) -> tuple[str, ...] | None:
    texts = _typed(task, "constraints", list | None)
    if not all(isinstance(text, str) for text in texts or ()):
        raise ValueError("its 'constraints' is wrong")
    return None if texts is None else tuple(texts)


def _record(fields: dict[str, Any], kind: str, key: TaskKey) -> Record:
    limits = fields.get("limits")
    return Record(
        key,
        _trial(fields),
        kind,
        None if limits is None else (*_pair(limits[:2]), *map(float, limits[2:3])),
        _typed(fields, "time", _NUMBER),
        _race_stats(fields["race"]) if fields.get("race") else None,
        *(_points(fields) if kind == FRONT else ((), 0, ())),
        copied=_typed(fields, "copied", bool) if "copied" in fields else False,
    )


def _points(fields: dict[str, Any]) -> tuple[tuple[Trial, ...], int, tuple[Intervals, ...]]:
    points = tuple(map(_trial, _typed(fields, "points", list)))
    if any(point.cost is None for point in points):
        raise ValueError("its 'points' is wrong")
    listed = _typed(fields, "intervals", list | None) or ()
    intervals = ({name: _pair(ends) for name, ends in dict(each).items()} for each in listed)
    return points, _typed(fields, "confirmed", int), tuple(intervals)


def _trial(fields: dict[str, Any]) -> Trial:
    status = _STATUSES.get(fields["status"]) or Status(fields["status"])
    cost = _typed(fields, "cost", _NUMBER if status == "ok" else type(None))
    if cost is not None and not math.isfinite(cost):
        raise ValueError("its cost is not finite")
    metrics = {} if fields.get("metrics") is None else _typed(fields, "metrics", dict)
    for name in metrics:
        _typed(metrics, name, _NUMBER)
    return Trial(
        _typed(fields, "config", dict),
        status,
        cost,
        _typed(fields, "error", _TEXT_OR_NONE),
        _typed(fields, "samples", int),
        _typed(fields, "checked", bool),
        _typed(fields, "seconds", _NUMBER),
        metrics,
        _typed(fields, "warning", _TEXT_OR_NONE),
        _curve(fields["curve"]) if "curve" in fields else [],
        _typed(fields, "estimate", _NUMBER_OR_NONE if status == "stopped" else type(None)),
        _typed(fields, "spread", _NUMBER) if "spread" in fields else None,
        _typed(fields, "around_seconds", _NUMBER) if "around_seconds" in fields else 0.0,
    )


def _curve(points: Any) -> list[list[float]]:
    curve = [[int(step), float(cost)] for step, cost in points]
    if not all(step > 0 and math.isfinite(cost) for step, cost in curve):
        raise ValueError("its 'curve' is wrong")
    return curve


def _race_stats(fields: dict[str, Any]) -> RaceStats:
    speedups = _typed(fields, "speedup_interval", list | None)
    return RaceStats(
        _pair(fields["interval"]),
        [dict(config) for config in _typed(fields, "tied", list)],
        _typed(fields, "default_cost", int | float | None),
        None if speedups is None else _pair(speedups),
        _typed(fields, "drift", int | float | None),
        _typed(fields, "among", str),
        _typed(fields, "led", dict),
        Lead.of(fields["lead"]) if fields.get("lead") else None,
    )


def _pair(numbers: Any) -> tuple[float, float]:
    return float(numbers[0]), float(numbers[1])


def _typed(fields: dict[str, Any], name: str, kind: Any) -> Any:
    value = fields.get(name)
    if not isinstance(value, kind):
        raise ValueError(f"its {name!r} is {'wrong' if name in fields else 'missing'}")
    return value
