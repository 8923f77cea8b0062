"""The harness of tasks whose candidates are called with arguments: kernels and `Function`.

A candidate is loaded, checked in one call on fresh arguments, and timed. If it takes the lead it is
checked again. A subclass implements `load` and, for a device, the transfers and the clock.
"""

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
from aiotune.measure.check import ReferenceOutputs, Tolerance, float_width
from aiotune.measure.harness import Harness, Measurement, describe
from aiotune.measure.sampling import SamplingBudget, TimingSampler, cool_down
from aiotune.measure.scoring import OUTPUT, Scoring

Candidate = Callable[[int], Any]
"""Calls the kernel that many times, and returns what the last call returned."""

_MAX_LOADED = 32  # Finalists that stay loaded between the rounds of a race.
# A winner is checked this often or this long, since a data race may usually give the right answer.
# A suspect gets twice the checks and ten times the time.
_CHECKS, _CHECK_SECONDS = 20, 0.15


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
    mutated: list[int]
    metrics: Metrics = dataclasses.field(default_factory=dict)


class KernelHarness(Harness):
    compiled: ClassVar[bool]
    """Whether candidates arrive as machine code. If not, a first call may be a JIT compiling."""
    undisturbed = True
    """Whether nothing else runs beside a timing, so that a single slow call can be trusted."""

    def __init__(self, spec: CheckSpec) -> None:
        self._check_spec = spec
        self._scoring = spec.scoring
        self._output: Any = None
        """What the latest checked call returned or wrote, if a metric reads that."""
        self.expected: ReferenceOutputs | None = None
        self._first_call_overheads: deque[float] = deque(maxlen=8)
        self._finalists: dict[str, _Finalist] = {}

    @abstractmethod
    def load(self, config: Config, artifact: str | None) -> Candidate: ...

    def upload(self) -> None:
        """Copy the arguments to the device, if candidates run on one."""

    def download(self) -> None:
        """Copy the arguments back from the device, to be checked."""

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        """Make the calls back to back. Returns the seconds they took, and the last one's result."""
        start = time.perf_counter()
        returned = candidate(calls)
        return time.perf_counter() - start, returned

    def to_host(self, returned: Any) -> Any:
        """Convert what a call returned into a form that can be compared."""
        return returned

    def flushes(self, timing: Timing) -> bool:
        return timing.flush_cache

    def check_writes(self) -> None:
        self.arguments.check_writes()

    def open(self) -> Any:
        given, reference = self._check_spec.args, self._check_spec.reference
        if callable(given):
            given = _call_user("args", given, np.random.default_rng(0))
            if not isinstance(given, tuple | list):
                raise InputError(f"args must return a tuple, not {type(given).__name__}.")
        self.arguments = Arguments(given, row_major=self.compiled)
        arrays = [arg for arg in self.arguments.values if isinstance(arg, np.ndarray | np.generic)]
        width = min(filter(None, (float_width(array.dtype) for array in arrays)), default=None)
        self.tolerance = dataclasses.replace(self._check_spec.tolerance, argument_width=width)
        if self._scoring.reads("energy"):
            self._meter = self._check_spec.energy_meter or meters.RaplMeter()
        if reference is not None:
            self._set_reference(lambda: self._call_reference(reference))

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        candidate = self.load(config, artifact)

        def compute() -> Any:
            self.arguments.reset(None)
            self.upload()
            returned = candidate(1)
            self.download()
            self.check_writes()
            return self.arguments.outputs() or self.to_host(returned)

        if self.arguments.output_indices or compute() is not None:
            self._set_reference(compute)
        try:
            # Otherwise an element that it left unwritten, or a data race, would be taken as right.
            return Measurement([self._verify(candidate)])
        except Failure as failure:
            raise Failure(failure.status, f"two calls disagree: {failure}") from None

    @property
    def checks(self) -> bool:
        return self.expected is not None

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        if self._scoring:  # The best cost may not be a time, and every candidate needs metrics.
            budget = dataclasses.replace(budget, best=None)
        candidate = self.load(config, artifact)
        times = self._timings(candidate, budget)
        if not self._scoring:
            return Measurement(times)
        metrics = self._all_metrics(config, candidate, statistics.median(times))
        self._scoring.enforce(config, metrics)
        costs = [self._cost(config, metrics | {"time": seconds}) for seconds in times]
        return Measurement(costs, metrics)

    def _timings(self, candidate: Candidate, budget: SamplingBudget) -> list[float]:
        sampler = TimingSampler(budget)
        first = self._verify(candidate)
        if self.compiled and self._first_call_decides(first, sampler, budget.timing):
            return [first]
        run = functools.partial(self.time_calls, candidate, self.flushes(budget.timing))
        samples = sampler.timings(run, earlier=[first] if self.compiled else [])
        cost = statistics.median(samples)
        self._first_call_overheads.append(max(first - cost, 0.0))
        if (budget.best is None or cost < budget.best) and sampler.has_time_for(cost):
            self._verify(candidate)  # A new leader may be fast because it works only once.
        else:
            self.check_writes()
        return samples

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        key = canonical(config)
        if (finalist := self._finalists.pop(key, None)) is None:
            candidate = self.load(config, artifact)
            seconds = self._verify(candidate)
            sampler = TimingSampler(SamplingBudget(timing, None, math.inf))
            finalist = _Finalist(candidate, sampler, self.arguments.mutated)
            if self._scoring.objective is not None:
                finalist.metrics = self._all_metrics(config, candidate, seconds)
            if len(self._finalists) >= _MAX_LOADED:
                del self._finalists[next(iter(self._finalists))]  # The least recently used.
            self._finalists[key] = finalist
            return Measurement([])
        self._finalists[key] = finalist
        self.arguments.refresh()  # Undo what the previous finalist changed.
        self.arguments.mutated = finalist.mutated
        cool_down(timing)
        run = functools.partial(self.time_calls, finalist.candidate, self.flushes(timing))
        seconds = finalist.sampler.time(run)
        if self._scoring.objective is None:
            return Measurement([seconds])
        metrics = finalist.metrics | self._noisy_metrics(finalist.candidate, seconds)
        return Measurement([self._cost(config, metrics)])

    def check_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Measurement:
        candidate, sampler = self.load(config, artifact), TimingSampler(budget)
        if not suspect and not self.checks:
            return Measurement([])
        end = time.perf_counter() + _CHECK_SECONDS * (10 if suspect else 1)
        for _ in range(2 * _CHECKS if suspect else _CHECKS):
            seconds = self._verify(candidate)
            if time.perf_counter() + seconds > end or not sampler.has_time_for(3 * seconds):
                break
            if suspect:  # It may go wrong only after as many calls as a timing makes.
                sampler.time(functools.partial(self.time_calls, candidate, False))
        return Measurement([])

    def _all_metrics(self, config: Config, candidate: Candidate, seconds: float) -> Metrics:
        metrics = self._noisy_metrics(candidate, seconds)
        if self._scoring.reads("memory"):
            metrics["memory"] = meters.peak_memory(self.arguments.refresh, lambda: candidate(1))
        return self._scoring.derive(config, metrics, self._output)

    def _noisy_metrics(self, candidate: Candidate, seconds: float) -> Metrics:
        if not self._scoring.reads("energy"):
            return {"time": seconds}
        run = functools.partial(self.time_calls, candidate, False)
        return {"time": seconds, "energy": meters.energy_per_call(run, self._meter)}

    def _cost(self, config: Config, metrics: Metrics) -> float:
        return self._scoring.cost(config, self._scoring.derive(config, metrics, None), "time")

    def _first_call_decides(self, first: float, sampler: TimingSampler, timing: Timing) -> bool:
        """Whether the checked call is the only sample: no time is left, or it was far too slow."""
        if timing.repeat is None and not sampler.has_time_for(first):
            return True
        # Page faults and tables filled on first use slow a first call. Earlier ones show how much.
        overhead = statistics.median_high(self._first_call_overheads or [first])
        return self.undisturbed and sampler.is_behind([first - overhead])

    def _verify(self, candidate: Candidate) -> float:
        """Call once on fresh arguments, check all that it did, and return the seconds it took."""
        self.arguments.reset(self.expected.poisons if self.expected else None)
        self.upload()
        seconds, returned = self.clock(candidate, 1)
        self.download()
        if inspect.isawaitable(returned) or inspect.isgenerator(returned):
            kind = type(returned).__name__
            raise Failure(Status.RUN_ERROR, f"it returned a {kind}, so its work was not done")
        self.check_writes()
        returned = self.to_host(returned)
        if self.expected is not None:
            self.expected.check(returned)
        if self._scoring.reads(OUTPUT):
            written = [array.copy() for array in self.arguments.outputs()]
            self._output = written[0] if len(written) == 1 else tuple(written) or returned
        return seconds

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        """The seconds that the calls take, less any refreshing and flushing between them."""
        one_by_one = flush_cache or self.arguments.inout_indices or self.arguments.mutated
        seconds = 0.0
        for _ in range(calls if one_by_one else 1):
            self.arguments.refresh()
            if flush_cache:
                meters.evict_caches()
            seconds += self.clock(candidate, 1 if one_by_one else calls)[0]
        return seconds

    def _call_reference(self, reference: Callable[..., Any]) -> Any:
        self.arguments.reset(None)
        return self.to_host(_call_user("reference", reference, *self.arguments.inputs()))

    def _set_reference(self, compute: Callable[[], Any]) -> None:
        if self.compiled and not self.arguments.output_indices:
            raise InputError("There is nothing to check: mark an argument with out() or inout().")
        self.expected = ReferenceOutputs.of(compute, self.arguments, self.tolerance)


def _call_user(role: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(f"{role} raised {describe(error)}") from None
