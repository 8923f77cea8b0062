"""The run worker's object: one task, ready to measure its candidates."""

import os
import statistics
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiotune.core.errors import InvalidConfig
from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.measure import threads
from aiotune.measure.sampling import SamplingBudget

Reply = dict[str, Any]

_MAX_ERROR = 2000
# On Windows, ctypes turns a fault in C into an OSError, and the process lives on in any state.
_WINDOWS_FAULTS = ("exception: ", "[WinError -")
_PACKAGE = str(Path(__file__).parents[1]) + os.sep


@dataclass(frozen=True)
class Measurement:
    samples: list[float]
    metrics: Metrics = field(default_factory=dict)


def median_metrics(calls: Sequence[Measurement]) -> Metrics:
    return {
        name: statistics.median(one.metrics[name] for one in calls if name in one.metrics)
        for name in calls[0].metrics
    }


class Harness(ABC):
    """The host calls `open` once in each worker, then `measure` for each candidate."""

    @property
    def checks(self) -> bool:
        """Whether there is an expected result to hold candidates against."""
        return False

    @property
    def note(self) -> str | None:
        """Something that the user should be told, once."""
        return None

    def open(self) -> Any:
        """Make what all candidates share. Returns what the task's builder needs to know."""
        return None

    def calibrate(self, config: Config, artifact: str | None) -> Reply:
        """Take this config's outputs as the right ones."""
        return _reply(lambda: self.take_as_reference(config, artifact))

    def measure(self, config: Config, artifact: str | None, allowance: SamplingBudget) -> Reply:
        reply = _reply(lambda: self.sample(config, artifact, allowance))
        return reply | {"checked": self.checks, "note": self.note}

    def resample(self, config: Config, artifact: str | None, timing: Timing) -> Reply:
        return _reply(lambda: self.sample_again(config, artifact, timing))

    def verify_repeatedly(
        self, config: Config, artifact: str | None, allowance: SamplingBudget, suspect: bool
    ) -> Reply:
        return _reply(lambda: self.check_often(config, artifact, allowance, suspect))

    def check_often(
        self, config: Config, artifact: str | None, allowance: SamplingBudget, suspect: bool
    ) -> Measurement:
        """Look for a fault that shows only now and then; the harder if it has shown once."""
        return Measurement([])

    @abstractmethod
    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        """One sample of a finalist; or none, if this call had to load and check it."""

    @abstractmethod
    def sample(
        self, config: Config, artifact: str | None, allowance: SamplingBudget
    ) -> Measurement:
        """Check the candidate and return its samples, or raise."""

    def take_as_reference(self, config: Config, artifact: str | None) -> Measurement:
        raise TypeError(f"{type(self).__name__} has no outputs to check")


class Corrupted(Failure):
    """The candidate wrote where it should not, so its worker can no longer be trusted."""


class DeviceFault(Corrupted):
    """An error sticks to a device's context, so its worker is never used again."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.CRASHED, f"the device reported {message}")


def describe(error: BaseException) -> str:
    """The exception on the first line, then the user's part of its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    headline = f"{type(error).__name__}: {error}".removesuffix(": ")[: _MAX_ERROR // 2]
    return f"{headline}\n{''.join(traceback.format_list(theirs[-4:]))}".rstrip()[:_MAX_ERROR]


def _reply(work: Callable[[], Measurement]) -> Reply:
    before = threads.count()
    reply = _outcome(work)
    reply["restless"] = threads.count() > before and threads.stay_busy()
    return reply


def _outcome(work: Callable[[], Measurement]) -> Reply:
    try:
        return {"status": Status.OK, **vars(work())}
    except Failure as failure:
        return {"error": str(failure), "corrupted": isinstance(failure, Corrupted), **vars(failure)}
    except InvalidConfig as refusal:
        return {"status": Status.INVALID, "error": str(refusal)[:_MAX_ERROR] or "InvalidConfig"}
    except BaseException as error:  # A candidate's `sys.exit()` is its failure, not our end.
        if isinstance(error, OSError) and str(error).startswith(_WINDOWS_FAULTS):
            return {"status": Status.CRASHED, "error": str(error), "corrupted": True}
        return {"status": Status.RUN_ERROR, "error": describe(error)}
