"""One line of a records file."""

import dataclasses
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aiotune.jsonvalue import Config, canonical
from aiotune.trial import Status, Trial
from aiotune.verdict import Verdict

FORMAT_VERSION = 1
TRIAL, WINNER, RETRACTED = "trial", "winner", "retracted"

REPLAY_OF = "replay of "
"""Starts the device of a replay's records, so that they never pass for measurements."""

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class NewerFormat(Exception):
    pass


@dataclass(frozen=True)
class Subject:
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
    """These two are for reports, and do not bear on reuse either."""

    @cached_property
    def task(self) -> tuple[str, str]:
        return self.name, canonical(self.workload)

    @cached_property
    def variant(self) -> tuple[str, str]:
        """Within a task, trials of one variant can be compared and reused."""
        return self.device, canonical(self.fingerprint)

    @cached_property
    def encoded(self) -> str:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        for name, usual in (("weight", 1.0), ("default", None)):
            if fields[name] == usual:
                del fields[name]
        return _encode(fields)

    def prefers(self, trial: Trial, other: Trial | None) -> bool:
        """Whether `trial` works and beats `other`."""
        if trial.cost is None or other is None or other.cost is None:
            return trial.cost is not None
        return trial.cost > other.cost if self.maximize else trial.cost < other.cost


@dataclass(frozen=True, slots=True)
class Record:
    subject: Subject
    trial: Trial
    kind: str = TRIAL
    limits: tuple[float, ...] | None = None
    """If it passed one: the build, run and memory limits, as higher ones may let it finish."""
    time: float = field(default_factory=time.time)
    verdict: Verdict | None = None
    """For a winner that won a race."""

    def to_line(self) -> str:
        trial = self.trial
        fields: dict[str, Any] = {
            "config": trial.config,
            "status": trial.status,
            "cost": trial.cost,
            "error": trial.error,
            "samples": trial.samples,
            "checked": trial.checked,
            "seconds": trial.seconds,
            "limits": self.limits,
            "time": round(self.time, 3),
        }
        if trial.metrics:
            fields["metrics"] = trial.metrics
        if self.verdict is not None:
            fields["race"] = dataclasses.asdict(self.verdict)
        start = f'{{"version":{FORMAT_VERSION},"kind":"{self.kind}","task":{self.subject.encoded},'
        return f"{start}{_encode(fields)[1:]}\n"


def parse(line: str | bytes, previous: Subject | None = None) -> Record:
    """Raises ValueError if the line is damaged. `previous` is shared if it is the same subject."""
    try:
        fields = json.loads(line)
        if _typed(fields, "version", int) > FORMAT_VERSION:
            raise NewerFormat(fields["version"])
        limits = fields.get("limits")
        return Record(
            _subject(_typed(fields, "task", dict), previous),
            _trial(fields),
            _typed(fields, "kind", str),
            None if limits is None else (*_pair(limits[:2]), *map(float, limits[2:3])),
            _typed(fields, "time", int | float),
            _verdict(fields["race"]) if fields.get("race") else None,
        )
    except json.JSONDecodeError:
        raise ValueError("it is not JSON") from None
    except (LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("it is not an aiotune record") from None


def _subject(fields: dict[str, Any], previous: Subject | None) -> Subject:
    values = (
        _typed(fields, "name", str),
        _typed(fields, "workload", dict),
        _typed(fields, "device", str),
        _typed(fields, "fingerprint", dict),
        _typed(fields, "maximize", bool),
        _typed(fields, "timed", bool),
        _typed(fields, "flops", int | float | None),
        _typed(fields, "space", str),
        _typed(fields, "weight", int | float | None) or 1.0,
        _typed(fields, "default", dict | None),
    )
    subject = Subject(*values)
    # `==` takes 1 for 1.0 and for True, which are other workloads.
    same = subject == previous and repr(subject.workload) == repr(previous.workload)
    return previous if same and previous is not None else subject


def _trial(fields: dict[str, Any]) -> Trial:
    status = Status(fields["status"])
    cost = _typed(fields, "cost", int | float if status is Status.OK else type(None))
    if cost is not None and not math.isfinite(cost):
        raise ValueError("its cost is not finite")
    metrics = _typed(fields, "metrics", dict | None) or {}
    return Trial(
        _typed(fields, "config", dict),
        status,
        cost,
        _typed(fields, "error", str | None),
        _typed(fields, "samples", int),
        _typed(fields, "checked", bool),
        _typed(fields, "seconds", int | float),
        {name: _typed(metrics, name, int | float) for name in metrics},
    )


def _verdict(fields: dict[str, Any]) -> Verdict:
    speedups = _typed(fields, "speedup_interval", list | None)
    return Verdict(
        _pair(fields["interval"]),
        [dict(config) for config in _typed(fields, "tied", list)],
        _typed(fields, "default_cost", int | float | None),
        None if speedups is None else _pair(speedups),
        _typed(fields, "drift", int | float | None),
        _typed(fields, "among", str),
        _typed(fields, "led", dict),
    )


def _pair(numbers: Any) -> tuple[float, float]:
    return float(numbers[0]), float(numbers[1])


def _typed(fields: dict[str, Any], name: str, kind: Any) -> Any:
    value = fields.get(name)
    if not isinstance(value, kind):
        raise ValueError(f"its {name!r} is {'wrong' if name in fields else 'missing'}")
    return value
