"""What Kernel Tuner's and T4's results were ranked by."""

import dataclasses
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.trial import Status, Trial
from aiotune.records.formats.source import Source, failure, is_number, timing

FAILURES = {
    "InvalidConfig": Status.INVALID,
    "CompilationFailedConfig": Status.BUILD_ERROR,
    "RuntimeFailedConfig": Status.RUN_ERROR,
    "ErrorConfig": Status.RUN_ERROR,
}

_TIME = re.compile(r"(run|kernel_?|total_?)?(time|duration)", re.IGNORECASE)
_HIGHER = re.compile(r"flop|/[swj]\b|throughput|bandwidth|fitness|accuracy", re.IGNORECASE)
_LOWER = re.compile(r"time|latency|energy|power|cost|loss|error", re.IGNORECASE)
_FAILED = 1e20  # In early caches.


@dataclass(frozen=True)
class Objective:
    name: str
    timed: bool
    maximize: bool

    @classmethod
    def named(cls, name: str, source: Source, maximize: object = None) -> "Objective":
        """Neither format says which way is better, so only the user or the name can."""
        if _TIME.fullmatch(name):
            return cls(name, True, False)
        maximize = maximize if source.maximize is None else source.maximize
        if not isinstance(maximize, bool):
            maximize = bool(_HIGHER.search(name))
            if maximize == bool(_LOWER.search(name)):
                raise InputError(
                    f"{source.path} was tuned for {name[:80]!r}, and does not say which way is "
                    "better. Import it with --better higher or --better lower."
                )
        return cls(name, False, maximize)

    def trial(self, config: Any, value: Any, unit: float, **more: Any) -> Trial:
        """`unit` is in seconds, for a time."""
        seconds = more["seconds"]
        if isinstance(value, str) and value in FAILURES:
            return failure(config, FAILURES[value], value, seconds)
        if type(value) is float and abs(value) >= _FAILED:
            return failure(config, Status.RUN_ERROR, "a failure", seconds)
        if not is_number(value):
            raise ValueError(f"its {self.name} is {value!r}, not a number")
        trial = timing(config, [value * unit]) if self.timed else Trial(config, Status.OK, value)
        return dataclasses.replace(trial, **more) if trial.cost is not None else trial


def unix_time(stamp: Any) -> float | None:
    try:
        moment = datetime.fromisoformat(stamp)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError):
        return None
