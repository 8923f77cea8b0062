"""Checks and times a candidate that is called with arguments, be it C or Python."""

import dataclasses
import functools
import inspect
import math
import statistics
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.measure import meters
from aiotune.measure.arguments import Arguments
from aiotune.measure.check import Tolerance, float_width
from aiotune.measure.harness import Harness, Measurement, describe
from aiotune.measure.reference_outputs import ReferenceOutputs
from aiotune.measure.sampling import SamplingBudget, TimingSampler, cool_down
from aiotune.measure.scoring import OUTPUT, Scoring

Candidate = Callable[[int], Any]
"""Calls the kernel that many times, and returns what the last call did."""

_MAX_LOADED = 32
_CHECKS, _CHECK_SECONDS = 20, 0.15
"""For a winner, since a data race may give the right answer most of the time."""


@dataclasses.dataclass(frozen=True)
class CheckSpec:
    """What a kernel is called with, and how its results are judged."""

    args: Sequence[Any] | Callable[["np.random.Generator"], Sequence[Any]]
    reference: Callable[..., Any] | None
    tolerance: Tolerance
    scoring: Scoring = dataclasses.field(default_factory=Scoring)
    energy_meter: meters.Meter | None = None


@dataclasses.dataclass
class _Finalist:
    candidate: Candidate
    sampler: TimingSampler
    spent: list[int]
    metrics: Metrics = dataclasses.field(default_factory=dict)


class KernelHarness(Harness):
    compiled: ClassVar[bool]
    """Whether candidates arrive as machine code. If not, a first call may be a JIT compiling."""
    undisturbed = True
    """Whether nothing else runs beside a timing, so that a single slow call is to be believed."""

    def __init__(self, checking: CheckSpec) -> None:
        self._checking = checking
        self._scoring = checking.scoring
        self._produced: Any = None
        """What the latest checked call returned or wrote, if a metric reads that."""
        self.expectation: ReferenceOutputs | None = None
        self._cold_costs: deque[float] = deque(maxlen=8)
        self._finalists: dict[str, _Finalist] = {}

    @abstractmethod
    def load(self, config: Config, artifact: str | None) -> Candidate: ...

    def upload(self) -> None:
        """Copy the arguments to the device, if candidates run on one."""

    def download(self) -> None:
        """Copy them back, to be checked."""

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        """The seconds that so many calls take, and what the last returned."""
        start = time.perf_counter()
        returned = candidate(calls)
        return time.perf_counter() - start, returned

    def to_host(self, returned: Any) -> Any:
        """What a call returned, in a form that can be compared."""
        return returned

    def flushes(self, timing: Timing) -> bool:
        return timing.flush_cache

    def audit(self) -> None:
        """Raise if the calls so far wrote where they should not."""
        self.arguments.audit()

    def open(self) -> Any:
        given, reference = self._checking.args, self._checking.reference
        if callable(given):
            given = _call_users("args", given, np.random.default_rng(0))
            if not isinstance(given, tuple | list):
                raise InputError(f"args must return a tuple, not {type(given).__name__}.")
        self.arguments = Arguments(given, row_major=self.compiled)
        arrays = [one for one in self.arguments.values if isinstance(one, np.ndarray | np.generic)]
        width = min(filter(None, (float_width(array.dtype) for array in arrays)), default=None)
        self.tolerance = dataclasses.replace(self._checking.tolerance, argument_width=width)
        if self._scoring.reads("energy"):
            self._meter = self._checking.energy_meter or meters.RaplMeter()
        if reference is not None:
            self._expect(lambda: self._ask(reference))

    def _ask(self, reference: Callable[..., Any]) -> Any:
        self.arguments.reset(None)
        return self.to_host(_call_users("reference", reference, *self.arguments.inputs()))

    def take_as_reference(self, config: Config, artifact: str | None) -> Measurement:
        candidate = self.load(config, artifact)

        def compute() -> Any:
            self.arguments.reset(None)
            self.upload()
            returned = candidate(1)
            self.download()
            self.audit()
            return self.arguments.outputs() or self.to_host(returned)

        if self.arguments.output_places or compute() is not None:
            self._expect(compute)
        try:
            # An element that it left unwritten, or a race, would pass for the truth otherwise.
            return Measurement([self._verify(candidate)])
        except Failure as failure:
            raise Failure(failure.status, f"two calls disagree: {failure}") from None

    @property
    def checks(self) -> bool:
        return self.expectation is not None

    def sample(
        self, config: Config, artifact: str | None, allowance: SamplingBudget
    ) -> Measurement:
        # The best cost may be no time, and every candidate needs all its metrics.
        if self._scoring:
            allowance = dataclasses.replace(allowance, best=None)
        candidate = self.load(config, artifact)
        times = self._timings(candidate, allowance)
        if not self._scoring:
            return Measurement(times)
        metrics = self._gauge(config, candidate, statistics.median(times))
        self._scoring.enforce(config, metrics)
        return Measurement([self._cost(config, metrics | {"time": one}) for one in times], metrics)

    def _timings(self, candidate: Candidate, allowance: SamplingBudget) -> list[float]:
        sampler = TimingSampler(allowance)
        first = self._verify(candidate)
        if self.compiled and self._first_call_decides(first, sampler, allowance):
            return [first]
        run = functools.partial(self.time_calls, candidate, self.flushes(allowance.timing))
        samples = sampler.timings(run, earlier=[first] if self.compiled else [])
        cost = statistics.median(samples)
        self._cold_costs.append(max(first - cost, 0.0))
        if (allowance.best is None or cost < allowance.best) and sampler.has_time_for(cost):
            self._verify(candidate)  # A new leader may be fast because it works only once.
        else:
            self.audit()
        return samples

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        key = canonical(config)
        if (finalist := self._finalists.pop(key, None)) is None:
            candidate = self.load(config, artifact)
            seconds = self._verify(candidate)
            sampler = TimingSampler(SamplingBudget(timing, None, math.inf))
            finalist = _Finalist(candidate, sampler, self.arguments.spent)
            if self._scoring.objective is not None:
                finalist.metrics = self._gauge(config, candidate, seconds)
            self._finalists = dict([*self._finalists.items()][1 - _MAX_LOADED :]) | {key: finalist}
            return Measurement([])
        self._finalists[key] = finalist
        self.arguments.refresh()  # What the one before changed.
        self.arguments.spent = finalist.spent
        cool_down(timing)
        run = functools.partial(self.time_calls, finalist.candidate, self.flushes(timing))
        seconds = finalist.sampler.time(run)
        if self._scoring.objective is None:
            return Measurement([seconds])
        metrics = finalist.metrics | self._varying(finalist.candidate, seconds)
        return Measurement([self._cost(config, metrics)])

    def check_often(
        self, config: Config, artifact: str | None, allowance: SamplingBudget, suspect: bool
    ) -> Measurement:
        candidate, sampler = self.load(config, artifact), TimingSampler(allowance)
        end = time.perf_counter() + _CHECK_SECONDS * (10 if suspect else 1)
        for _ in range(_CHECKS * (2 if suspect else self.checks)):
            seconds = self._verify(candidate)
            if time.perf_counter() + seconds > end or not sampler.has_time_for(3 * seconds):
                break
            if suspect:  # It may go wrong only after as many calls as a timing makes.
                sampler.time(functools.partial(self.time_calls, candidate, False))
        return Measurement([])

    def _gauge(self, config: Config, candidate: Candidate, seconds: float) -> Metrics:
        metrics = self._varying(candidate, seconds)
        if self._scoring.reads("memory"):
            metrics["memory"] = meters.memory_of(self.arguments.refresh, lambda: candidate(1))
        return self._scoring.derive(config, metrics, self._produced)

    def _varying(self, candidate: Candidate, seconds: float) -> Metrics:
        if not self._scoring.reads("energy"):
            return {"time": seconds}
        run = functools.partial(self.time_calls, candidate, False)
        return {"time": seconds, "energy": meters.energy_of(run, self._meter)}

    def _cost(self, config: Config, metrics: Metrics) -> float:
        return self._scoring.cost(config, self._scoring.derive(config, metrics, None), "time")

    def _first_call_decides(
        self, first: float, sampler: TimingSampler, allowance: SamplingBudget
    ) -> bool:
        if allowance.timing.repeat is None and not sampler.has_time_for(first):
            return True
        # Page faults and tables filled on first use slow a first call. Earlier ones show how much.
        cold = statistics.median_high(self._cold_costs) if self._cold_costs else first
        return self.undisturbed and sampler.is_behind([first - cold])

    def _verify(self, candidate: Candidate) -> float:
        """Call once on fresh arguments, check all that it did, and return the seconds it took."""
        self.arguments.reset(self.expectation.poisons if self.expectation else None)
        self.upload()
        seconds, returned = self.clock(candidate, 1)
        self.download()
        if inspect.isawaitable(returned) or inspect.isgenerator(returned):
            kind = type(returned).__name__
            raise Failure(Status.RUN_ERROR, f"it returned a {kind}, so its work was not done")
        self.audit()
        returned = self.to_host(returned)
        if self.expectation is not None:
            self.expectation.check(returned)
        if self._scoring.reads(OUTPUT):
            written = [array.copy() for array in self.arguments.outputs()]
            self._produced = written[0] if len(written) == 1 else tuple(written) or returned
        return seconds

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        one_by_one = flush_cache or self.arguments.need_refreshing
        seconds = 0.0
        for _ in range(calls if one_by_one else 1):
            self.arguments.refresh()
            if flush_cache:
                meters.evict_caches()
            seconds += self.clock(candidate, 1 if one_by_one else calls)[0]
        return seconds

    def _expect(self, compute: Callable[[], Any]) -> None:
        if self.compiled and not self.arguments.output_places:
            raise InputError("There is nothing to check: mark an argument with out() or inout().")
        self.expectation = ReferenceOutputs.of(compute, self.arguments, self.tolerance)


def _call_users(role: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(f"{role} raised {describe(error)}") from None
