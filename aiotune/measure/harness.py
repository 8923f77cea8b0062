"""`Harness`, the object in a run worker that measures the candidates of one task.

The host calls `open` once in each worker, and then, by name, the methods that return a `Reply`.
Each wraps one that subclasses implement, and turns its exceptions into a status.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from aiotune.core.advice import ORIGIN, Origin
from aiotune.core.errors import InvalidConfig
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Metrics, Status, median_metrics
from aiotune.measure.hopeless import is_far_outside
from aiotune.measure.sampling import SamplingBudget, TimingSampler, cool_down, spread_of
from aiotune.process import triton_kernels
from aiotune.process.variables import Changes, changed_variables

if TYPE_CHECKING:
    from aiotune.measure.scoring import Scoring

Reply = dict[str, Any]

_MAX_ERROR = 2000  # Characters.
# On Windows, ctypes turns a fault in C into an OSError, and the process lives on in any state.
_WINDOWS_FAULTS = ("exception: ", "[WinError -")
_NOT_USERS = str(Path(__file__).parents[1]) + os.sep, contextlib.__file__
_POLL_SECONDS = 0.01
_SPIN_SECONDS = 0.35  # The idle threads of OpenMP and BLAS spin for up to 0.2 s before they sleep.


@dataclass(frozen=True)
class Measurement:
    samples: list[float]
    metrics: Metrics = field(default_factory=dict)
    probing: Literal["now", "cheap_rival", "rival", "if_it_wins", "too_slow"] | None = None
    """When it should be probed. None if its kind of candidate cannot keep state."""
    warning: str | None = None
    # These are as in `Trial`. With an `estimate` it was stopped, and has no samples.
    curve: list[list[float]] = field(default_factory=list)
    estimate: float | None = None
    spread: float | None = None


class Probe(StrEnum):
    """The probes of `probes.py`. Most are named for how their second input is made."""

    STALE_OUTPUT = auto()
    SEED = auto()
    SCALED = auto()
    SHUFFLED = auto()
    RESAMPLED = auto()
    PART_OF_LARGEST = auto()
    PART_OF_SECOND = auto()
    PART_OF_THIRD = auto()
    REPEATED_CALL = auto()
    REPEATED_OUTPUT = auto()
    """As `REPEATED_CALL`, but the input stays as it is."""

    @classmethod
    def parts(cls) -> "list[Probe]":
        return [cls.PART_OF_LARGEST, cls.PART_OF_SECOND, cls.PART_OF_THIRD]


@dataclass(frozen=True)
class Finding:
    """What a probe showed. `ignored` is a mismatch in which the first input's answer came again."""

    verdict: Literal["passed", "skipped", "mismatch", "ignored", "profits"]
    detail: str = ""
    covered: list[int] = field(default_factory=list)
    """The parts of the arguments that were changed, if that changed the answer."""
    seconds: float = 0.0
    """What one call took."""
    ratio: float = 1.0
    """The time of a first call over that of a repeated one."""


class Harness(ABC):
    origin: Origin = "python"

    @property
    def checks(self) -> bool:
        """Whether there is an expected result to compare candidates with."""
        return False

    @property
    def note(self) -> str | None:
        """Something that the user should be told, once."""
        return None

    def open(self) -> Any:
        """Make what all candidates share. Returns what the task's builder needs to know."""
        return None

    def discard(self) -> None:
        """Free the arguments now. A harness is in reference cycles, and collections are rare."""
        vars(self).clear()

    def load_own_copies(self) -> Reply:
        """From now on, share no loaded artifact's state with the other harnesses in this worker."""
        return {"status": Status.OK}

    def call_with_variables(self, call: tuple[str, Changes], *arguments: Any) -> Any:
        """Call the named method with the environment variables that a set-up has changed."""
        method, changes = call
        with changed_variables(changes):
            return getattr(self, method)(*arguments)

    def record_baseline(self, config: Config, artifact: str | None) -> Reply:
        return self._reply(lambda: self.run_baseline(config, artifact))

    def measure(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Reply:
        reply = self._reply(lambda: self.sample(config, artifact, budget))
        return reply | {"checked": self.checks, "note": self.note}

    def resample(self, config: Config, artifact: str | None, timing: Timing) -> Reply:
        return self._reply(lambda: self.sample_again(config, artifact, timing))

    def verify_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Reply:
        reply = self._reply(lambda: self.check_repeatedly(config, artifact, budget, suspect))
        return reply | {"checked": self.checks}

    def probe(self, *arguments: Any) -> Reply:
        return self._reply(lambda: self.run_probe(*arguments))

    def run_probe(
        self,
        config: Config,
        artifact: str | None,
        budget: SamplingBudget,
        probe: Probe,
        covered: list[int],
        as_first_call: bool,
    ) -> Finding:
        return Finding("skipped")

    def judge(self, config: Config, metrics: Metrics) -> Reply:
        def work() -> Measurement:
            self.enforce_limits(config, metrics)
            return Measurement([], metrics)

        return self._reply(work)

    def _reply(self, work: Callable[[], Measurement | Finding]) -> Reply:
        ORIGIN.set(self.origin)  # A worker serves several tasks.
        threads_before = _thread_count()
        reply = outcome_of(work)
        # A thread that the candidate has left busy would slow all that is timed after it.
        reply["replace_worker"] = _thread_count() > threads_before and _threads_stay_busy()
        return reply

    @abstractmethod
    def enforce_limits(self, config: Config, metrics: Metrics) -> None:
        """Raise if the metrics are outside one of the task's limits."""

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        """Run this config, and keep its outputs as the right ones."""
        raise TypeError(f"{type(self).__name__} has no outputs to check")

    @abstractmethod
    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        """Check the candidate and return its samples, or raise."""

    @abstractmethod
    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        """Take one sample of a finalist; or none, if this call had to load and check it."""

    def check_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Measurement:
        """Look for an intermittent fault. A `suspect` has failed once, and gets more checks."""
        return Measurement([])


@dataclass
class ValueHarness(Harness):
    """The harness of tasks whose every call reports its own cost: `Objective` and `Command`."""

    scoring: "Scoring"
    maximize: bool
    noisy: bool

    @property
    def sign(self) -> int:
        """The factor that turns a cost into a loss."""
        return -1 if self.maximize else 1

    @abstractmethod
    def call(self, config: Config, artifact: str | None, flush_cache: bool) -> Measurement:
        """Run the candidate once, and return its cost as the only sample."""

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        calls: list[Measurement] = []

        def cost() -> float:
            calls.append(self.call(config, artifact, budget.timing.flush_cache))
            return calls[-1].samples[0]

        def is_hopeless() -> bool:
            return all(is_far_outside(self.scoring, config, call.metrics) for call in calls)

        sampler = TimingSampler(budget)
        samples = sampler.values(cost, self.sign, is_hopeless) if self.noisy else [cost()]
        self.scoring.enforce(config, medians := median_metrics([call.metrics for call in calls]))
        return Measurement(samples, medians, curve=calls[0].curve, spread=spread_of(samples))

    def enforce_limits(self, config: Config, metrics: Metrics) -> None:
        self.scoring.enforce(config, metrics)

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        cool_down(timing)
        return self.call(config, artifact, timing.flush_cache)


class Corrupted(Failure):
    """The candidate wrote where it should not, so its worker can no longer be trusted."""


class DeviceFault(Corrupted):
    """An error sticks to a device's context, so its worker is never used again."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.CRASHED, f"the device reported {message}")


def describe(error: BaseException) -> str:
    """Format an exception as one headline, followed by the user's part of its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_NOT_USERS)]
    headline = shorten(f"{type(error).__name__}: {error}".removesuffix(": "), _MAX_ERROR)
    trace = shorten("".join(traceback.format_list(users[-4:])), _MAX_ERROR)
    return f"{headline}\n{trace}".rstrip()


def outcome_of(work: Callable[[], Measurement | Finding]) -> Reply:
    try:
        return {"status": Status.OK, **vars(work())}
    except Failure as failure:
        return _reply_to(failure)
    except InvalidConfig as refusal:
        return {"status": Status.INVALID, "error": shorten(str(refusal)) or "InvalidConfig"}
    except BaseException as error:  # A candidate's `sys.exit()` must not end the worker.
        if cause := triton_kernels.refusal(error):  # An `Objective` may launch kernels too.
            return {"status": Status.INVALID, "error": shorten(cause)}
        return _reply_to(failure_of(error))


def failure_of(error: BaseException) -> Failure:
    """What it means that a candidate has raised `error`."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and str(error).startswith(_WINDOWS_FAULTS):
        return Corrupted(Status.CRASHED, str(error))
    return Failure(Status.RUN_ERROR, describe(error))


def _reply_to(failure: Failure) -> Reply:
    return {"error": str(failure), "corrupted": isinstance(failure, Corrupted), **vars(failure)}


def _thread_count() -> int:
    if sys.platform == "linux":
        return os.stat("/proc/self/task").st_nlink
    return threading.active_count()  # This sees only Python's own threads.


def _threads_stay_busy() -> bool:
    deadline = time.monotonic() + _SPIN_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(4 * _POLL_SECONDS if sys.platform == "win32" else _POLL_SECONDS)
        if time.process_time() - before < _POLL_SECONDS / 10:
            return False
    return True
