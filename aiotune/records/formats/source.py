"""A file that is being imported, and the helpers that the readers of all formats share."""

import dataclasses
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import canonical, to_json
from aiotune.core.trial import Metrics, Status, Trial
from aiotune.records.record import IMPORTED, UNKNOWN_DEVICE, Record, TaskKey

T = TypeVar("T")
R = TypeVar("R")

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
"""What a reader raises when an entry is not laid out as it expects."""

_FAULTS_SHOWN = 5
_BUILD_SECONDS = 1.0  # Assumed for a trial whose file gives no build time.
_FAILED_SECONDS = 1e9  # Tools that have no other way to say so give a failure this time, or more.
_FAILED_VALUE = 1e20  # Early Kernel Tuner caches give a failure this result.

FAILURES = {  # The words that Kernel Tuner writes in place of a failed trial's result.
    "InvalidConfig": Status.INVALID,
    "CompilationFailedConfig": Status.BUILD_ERROR,
    "RuntimeFailedConfig": Status.RUN_ERROR,
    "ErrorConfig": Status.RUN_ERROR,
}

_TIME = re.compile(r"(run|kernel_?|total_?)?(time|duration)", re.IGNORECASE)
_HIGHER = re.compile(r"flop|/[swj]\b|throughput|bandwidth|fitness|accuracy", re.IGNORECASE)
_LOWER = re.compile(r"time|latency|energy|power|cost|loss|error", re.IGNORECASE)


@dataclass
class ImportSource:
    """A file's text, and what its reader has found out about it so far."""

    path: Path
    text: str
    maximize: bool | None = None  # Which way is better, if the user has said so.
    modified: float = 0.0  # Stands in for the time of a trial that has none.
    warnings: list[str] = field(default_factory=list)
    skipped: int = 0
    format: str = ""  # The name of its format, unless the file is aiotune's own.
    nameless: bool = False  # Whether its task had to be named after the file.
    _keys: dict[str, TaskKey] = field(default_factory=dict)

    def skip(self, line: int, why: str) -> None:
        self.skipped += 1
        if self.skipped <= _FAULTS_SHOWN:
            end = "?" if why.endswith("?") else "."
            self.warnings.append(f"{self.path}, line {line}: {shorten(why, 300).rstrip('.?')}{end}")

    def convert(self, entries: Iterable[tuple[int, T]], read: Callable[[T], R]) -> Iterator[R]:
        """What `read` makes of each entry. One that it cannot read is skipped, by its line."""
        for line, entry in entries:
            try:
                yield read(entry)
            except RecursionError:
                self.skip(line, "it is nested too deep")
            except MALFORMED as error:
                # The readers' own messages start with "it". Python's would only confuse.
                ours = type(error) in (ValueError, InputError) and str(error).startswith("it")
                self.skip(line, str(error) if ours else "it is not laid out as this format's are")

    def conclude(self, count: int) -> None:
        """Damage is a warning while something is left, and otherwise an error."""
        if (more := self.skipped - _FAULTS_SHOWN) > 0:
            self.warnings.append(f"{self.path} has {more:,} more damaged entries.")
        if not count:
            raise InputError("\n".join(self.warnings) or f"{self.path} holds no trials.")

    def task_key(self, origin: str, name: Any, workload: Any, device: Any, **more: Any) -> TaskKey:
        """The key of a task in the format named `origin`. Its records share one object."""
        self.format = origin
        if not name:
            self.nameless, name = True, Path(self.path.name.removesuffix(".gz")).stem
        device = device or UNKNOWN_DEVICE
        if not (isinstance(name, str) and isinstance(device, str) and isinstance(workload, dict)):
            raise ValueError("its task's name, workload or device is of the wrong type")
        if (text := canonical([name, workload, device, more])) not in self._keys:
            workload = to_json(workload, "its workload")
            self._keys[text] = TaskKey(name, workload, device, {IMPORTED: origin}, **more)
        return self._keys[text]

    def record(self, key: TaskKey, trial: Trial, time: Any = None) -> Record:
        if not isinstance(trial.config, dict):
            raise ValueError("its config is not an object")
        # A replay's clock needs each trial to have taken some time.
        seconds = trial.seconds if 0 < trial.seconds < _FAILED_SECONDS else None
        trial = dataclasses.replace(
            trial,
            config=to_json(trial.config, "its config"),
            seconds=seconds or _BUILD_SECONDS + ((trial.cost or 0) if key.timed else 0),
        )
        known = is_number(time) and time > 0
        return Record(key, trial, time=time if known else self.modified)


@dataclass(frozen=True)
class ImportedObjective:
    """The quantity that Kernel Tuner's or T4's results were ranked by."""

    name: str
    timed: bool
    maximize: bool

    @classmethod
    def named(cls, name: str, source: ImportSource, maximize: object = None) -> "ImportedObjective":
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
        """The trial whose result is `value`. If that is a time, `unit` is its unit in seconds."""
        seconds = more["seconds"]
        if isinstance(value, str) and value in FAILURES:
            return failure(config, FAILURES[value], value, seconds)
        if type(value) is float and abs(value) >= _FAILED_VALUE:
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


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def numbers_in(values: dict[Any, Any]) -> Metrics:
    return {str(name): float(value) for name, value in values.items() if is_number(value)}


def require(entry: Any, key: str) -> Any:
    if not isinstance(entry, dict):
        raise ValueError("it is not an object")
    if key not in entry:
        hint = did_you_mean(key, entry).replace("Did you mean", "Is that")
        raise ValueError(f"it has no {key!r}.{hint}")
    return entry[key]


def failure(config: Any, status: Status, word: object, seconds: float = 0.0) -> Trial:
    return Trial(config, status, error=f"recorded as {shorten(str(word), 200)}", seconds=seconds)


def timing(config: Any, times: Any, seconds: float = 0.0) -> Trial:
    """A trial from the seconds of each repeat. Its cost is their mean, as the tools rank by."""
    if not (isinstance(times, list) and times and all(map(is_number, times))):
        raise ValueError("its times are not a list of numbers")
    if max(times) >= _FAILED_SECONDS:
        return failure(config, Status.RUN_ERROR, "a failure", seconds)
    if min(times) < 0 or not 0 < (cost := statistics.fmean(times)) < math.inf:
        raise ValueError("its time is not above zero")
    return Trial(config, Status.OK, cost, samples=len(times), seconds=seconds)


def tensor_text(tensor: Any) -> Any:
    """TVM's `["TENSOR", ...]` as in `float32[1,64]`. Anything else stays as it is."""
    if isinstance(tensor, list) and len(tensor) == 3 and tensor[0] == "TENSOR":
        shape, dtype = tensor[1:] if isinstance(tensor[1], list) else tensor[:0:-1]
        return f"{dtype}[{','.join(map(str, shape))}]"
    return tensor
