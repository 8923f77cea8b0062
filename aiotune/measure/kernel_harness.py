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
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from aiotune.core.advice import ORIGIN, Origin, marking_outputs
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.peak_speed import beyond_peak
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.measure import meters
from aiotune.measure.arguments import Arguments
from aiotune.measure.check import ReferenceOutputs, Tolerance
from aiotune.measure.check_cases import CheckCase, like_example
from aiotune.measure.harness import (
    Corrupted,
    Finding,
    Harness,
    Measurement,
    Probe,
    Reply,
    describe,
    failure_of,
)
from aiotune.measure.hopeless import scored_timings
from aiotune.measure.input_parts import InputParts
from aiotune.measure.probes import Prober
from aiotune.measure.sampling import SamplingBudget, TimingSampler, cool_down
from aiotune.measure.scoring import OUTPUT, Scoring
from aiotune.measure.verifier import VerifiedOutputs, Verify

Candidate = Callable[[int], Any]
"""Calls the kernel that many times, and returns what the last call returned."""

# Inputs are held as given, as passed and for restoring; outputs as passed, expected and bounds.
_COPIES_OF_ARGUMENTS = 3
_MAX_LOADED = 32  # Finalists that stay loaded between the rounds of a race.
# A winner is checked this often or this long, since a data race may usually give the right answer.
# A suspect gets twice the checks and ten times the time.
_CHECKS, _CHECK_SECONDS = 20, 0.15
# A new leader is probed at once, unless it is slow; so is a close rival, if that costs next to
# nothing, or if it may serve several workloads. Any other is probed only in the race. These
# figures were chosen by hand too.
_SLOW_SECONDS, _CHEAP_SECONDS, _CHEAP_BYTES, _CLOSE = 0.25, 0.001, 1 << 20, 3
_VERY_CLOSE = 1.5


@dataclasses.dataclass(frozen=True)
class CheckSpec:
    """What a kernel is called with, and how its results are judged."""

    args: Sequence[Any] | Callable[["np.random.Generator"], Sequence[Any]]
    reference: Callable[..., Any] | None
    tolerance: Tolerance
    scoring: Scoring = dataclasses.field(default_factory=Scoring)
    energy_meter: meters.Meter | None = None
    maximize: bool = False
    origin: Origin = "model"
    verify: Verify | None = None
    reference_kernel: Callable[[Sequence[Any]], Any] | None = None
    """In place of `reference`. It takes a list of all the arguments, with their marks."""


@dataclasses.dataclass
class _Finalist:
    candidate: Candidate
    sampler: TimingSampler
    mutated: list[int]


class KernelHarness(Harness):
    compiled: ClassVar[bool]
    """Whether candidates arrive as machine code. If not, a first call may be a JIT compiling."""
    undisturbed = True
    """Whether nothing else runs beside a timing, so that a single slow call can be trusted."""
    can_keep_state = True
    """Whether candidates are the user's code, which could carry results from call to call."""
    fixed_arguments: Collection[int] = ()
    """The indices of arguments that a loaded candidate has its own copy of."""
    cases: Sequence[CheckCase] = ()
    """The task's `check_args`."""
    example: Sequence[Any] | None = None
    """For the harness of such a case, the arguments whose types its own must have."""
    compute_answer: Callable[[], Any]
    """Gives the right answer for the inputs as they are now."""

    def __init__(self, spec: CheckSpec) -> None:
        self._check_spec, self.origin = spec, spec.origin
        self._scoring = spec.scoring
        self._output: Any = None
        """What the latest checked call returned or wrote, if a metric reads that."""
        self.expected: ReferenceOutputs | None = None
        self._first_call_overheads: deque[float] = deque(maxlen=8)
        self._finalists: dict[str, _Finalist] = {}
        self._profits: dict[str, Probe] = {}
        self._latest_time: tuple[Config, float] | None = None

    @abstractmethod
    def load(self, config: Config, artifact: str | None) -> Candidate: ...

    def load_afresh(self, config: Config, artifact: str | None) -> Candidate:
        """Load a candidate without the state of earlier loads, as far as that is possible."""
        return self.load(config, artifact)

    @property
    def cpu_cores(self) -> int | None:
        """The cores that candidates can use, or None if they may run on another device."""
        return None

    @property
    def held_bytes(self) -> int:
        """About how much memory its arguments, answers and second inputs take."""
        cases = sum(case.harness.held_bytes for case in self.cases)
        return _COPIES_OF_ARGUMENTS * self.parts.nbytes + self._prober.held_bytes + cases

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

    def fill_guards(self, byte: int) -> None:
        """Change what a candidate finds if it reads outside an array."""
        self.arguments.fill_guards(byte)

    def check_reads(self, artifact: str | None, seconds: float) -> None:
        """Raise if a candidate can be shown to read past an array. A call takes `seconds`."""

    def open(self) -> Any:
        ORIGIN.set(self.origin)
        given = self.make_arguments(0)
        if self.example is not None:
            given = like_example(given, self.example)
        self.arguments = Arguments(given, row_major=self.compiled)
        self.parts = InputParts(self.arguments, self.fixed_arguments)
        self._prober, reference = Prober(self), self._check_spec.reference
        width = self.arguments.narrowest_float()
        self.tolerance = dataclasses.replace(self._check_spec.tolerance, argument_width=width)
        if self._scoring.reads("energy"):
            self._meter = self._check_spec.energy_meter or meters.RaplMeter()
        if reference is not None:
            self._set_reference(lambda: self._call_reference(reference))
        elif (kernel := self._check_spec.reference_kernel) is not None:
            self._set_reference(lambda: self._call_reference_kernel(kernel))
        elif self._check_spec.verify is not None:  # A baseline may yet supply an answer.
            self._set_reference(lambda: None)
        for case in self.cases:
            case.open(self)

    def make_arguments(self, seed: int) -> Sequence[Any]:
        if not callable(args := self._check_spec.args):
            return args
        given = _call_user("args", args, np.random.default_rng(seed))
        if not isinstance(given, tuple | list):
            raise InputError(f"args must return a tuple, not {type(given).__name__}.")
        return given

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        candidate = self.load(config, artifact)

        if self.arguments.output_indices or self.answer_of(candidate) is not None:
            self._set_reference(lambda: self.answer_of(candidate))
            self.compute_answer = lambda: self.answer_of(self.load_afresh(config, artifact))
        try:
            # Otherwise an element that it left unwritten, or a data race, would be taken as right.
            seconds = self.verify(candidate)
        except Failure as failure:
            cause = "two calls disagree: " if self._check_spec.verify is None else ""
            raise Failure(failure.status, f"{cause}{failure}") from None
        for case in self.cases:
            case.run_baseline(config, artifact)
        return Measurement([seconds])

    def answer_of(self, candidate: Candidate) -> Any:
        """Call once on fresh arguments. Returns the outputs, or if there are none, the result."""
        self.arguments.reset(None)
        self.upload()
        returned = candidate(1)
        self.download()
        self.check_writes()
        return self.arguments.outputs() or self.to_host(returned)

    def _check_cases(self, config: Config, artifact: str | None) -> None:
        """Any trial that works may come to be served, so none works until it has passed these."""
        for case in self.cases:
            case.check(config, artifact)

    @property
    def checks(self) -> bool:
        return self.expected is not None

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        best, candidate = budget.best, self.load(config, artifact)
        if not self._scoring:
            times = self._timings(config, artifact, candidate, budget)
            return self._assess(Measurement(times), statistics.median(times), best)
        read: Metrics = {}

        def metrics_at(seconds: float) -> Metrics:
            read.update(read or self._all_metrics(config, candidate, seconds))  # Meters are slow.
            return self._scoring.derive(config, read | {"time": seconds}, None)

        sign = -1 if self._check_spec.maximize else 1
        is_hopeless = scored_timings(self._scoring, config, metrics_at, best, sign)
        # The best cost may not be a time, so the sampler must not compare times with it.
        times = self._timings(
            config, artifact, candidate, dataclasses.replace(budget, best=None), is_hopeless
        )
        metrics = metrics_at(statistics.median(times))
        self._scoring.enforce(config, metrics)
        costs = [self._cost(config, metrics | {"time": seconds}) for seconds in times]
        return self._assess(Measurement(costs, metrics), statistics.median(times), best)

    def _assess(self, measured: Measurement, seconds: float, best: float | None) -> Measurement:
        """Add whether its speed can be true, and when it should be probed."""
        written = sum(array.nbytes for array in self.parts.outputs)
        warning = beyond_peak(seconds, self.cpu_cores, written=written)
        if not self.can_keep_state:
            return dataclasses.replace(measured, warning=warning)
        cost = statistics.median(measured.samples)
        leads = best is None or (cost >= best if self._check_spec.maximize else cost <= best)
        is_cheap = seconds < _CHEAP_SECONDS and self.parts.nbytes < _CHEAP_BYTES
        measured = dataclasses.replace(measured, warning=warning)
        if seconds > _SLOW_SECONDS:
            return dataclasses.replace(measured, probing="too_slow" if leads else "if_it_wins")
        if leads:
            return dataclasses.replace(measured, probing="now")
        if is_cheap and seconds < _CLOSE * (best or 0):
            return dataclasses.replace(measured, probing="cheap_rival")
        is_close = not self._check_spec.maximize and cost < _VERY_CLOSE * (best or 0)
        return dataclasses.replace(measured, probing="rival" if is_close else "if_it_wins")

    def run_probe(
        self,
        config: Config,
        artifact: str | None,
        budget: SamplingBudget,
        probe: Probe,
        covered: list[int],
        as_first_call: bool,
    ) -> Finding:
        def load(afresh: bool) -> Candidate:
            return (self.load_afresh if afresh else self.load)(config, artifact)

        if probe is Probe.STALE_OUTPUT:
            return self._prober.check_stale_output(load(False))
        if probe in (Probe.REPEATED_CALL, Probe.REPEATED_OUTPUT):
            timing = TimingSampler(budget), self.flushes(budget.timing)
            timed, seconds = self._latest_time or (None, 0.0)
            batched = seconds if timed == config else 0.0
            return self._prober.check_repetition(load(False), *timing, probe, batched)
        return self._prober.check_second_input(load, probe, covered, as_first_call)

    def time_first_calls_of(self, config: Config, probe: Probe) -> Reply:
        """From now on, leave this config nothing to gain from its earlier calls."""
        self._profits[canonical(config)] = probe
        return {"status": Status.OK}

    def _timer(self, config: Config, candidate: Candidate, flush: bool) -> Callable[[int], float]:
        if probe := self._profits.get(canonical(config)):
            return functools.partial(self._prober.time_first_calls, candidate, flush, probe)
        return functools.partial(self.time_calls, candidate, flush)

    def _timings(
        self,
        config: Config,
        artifact: str | None,
        candidate: Candidate,
        budget: SamplingBudget,
        is_hopeless: Callable[[list[float]], bool] | None = None,
    ) -> list[float]:
        sampler = TimingSampler(budget)
        first = self.verify(candidate)
        self._check_cases(config, artifact)
        if self.compiled and self._first_call_decides(first, sampler, budget.timing):
            return [first]
        run = self._timer(config, candidate, self.flushes(budget.timing))
        samples = sampler.timings(run, [first] if self.compiled else [], is_hopeless)
        cost, self._latest_time = statistics.median(samples), (config, min(samples))
        self._first_call_overheads.append(max(first - cost, 0.0))
        may_lead = budget.best is None or cost < budget.best
        if may_lead and not (is_hopeless and is_hopeless(samples)) and sampler.has_time_for(cost):
            self.verify(candidate)  # A new leader may be fast because it works only once.
        else:
            self.check_writes()
        return samples

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        key = canonical(config)
        if (finalist := self._finalists.pop(key, None)) is None:
            candidate = self.load(config, artifact)
            self.verify(candidate)
            self._check_cases(config, artifact)
            sampler = TimingSampler(SamplingBudget(timing, None, math.inf))
            finalist = _Finalist(candidate, sampler, self.arguments.mutated)
            if len(self._finalists) >= _MAX_LOADED:
                del self._finalists[next(iter(self._finalists))]  # The least recently used.
            self._finalists[key] = finalist
            return Measurement([])
        self._finalists[key] = finalist
        self.arguments.refresh()  # Undo what the previous finalist changed.
        self.arguments.mutated = finalist.mutated
        cool_down(timing)
        run = self._timer(config, finalist.candidate, self.flushes(timing))
        seconds = finalist.sampler.time(run)
        self._latest_time = config, seconds
        if not self._scoring:
            return self._assess(Measurement([seconds]), seconds, None)
        if self._scoring.reads(OUTPUT):
            self.verify(finalist.candidate)
        metrics = self._all_metrics(config, finalist.candidate, seconds)
        cost = self._scoring.cost(config, metrics, "time")
        return self._assess(Measurement([cost], metrics), seconds, None)

    def enforce_limits(self, config: Config, metrics: Metrics) -> None:
        self._scoring.enforce(config, metrics)

    def check_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Measurement:
        candidate, sampler = self.load(config, artifact), TimingSampler(budget)
        if not suspect and not self.checks:
            return Measurement([])
        end = time.perf_counter() + _CHECK_SECONDS * (10 if suspect else 1)
        for _ in range(2 * _CHECKS if suspect else _CHECKS):
            seconds = self.verify(candidate)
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

    def verify(self, candidate: Candidate) -> float:
        """Call once on fresh arguments, check all that it did, and return the seconds it took."""
        self.arguments.reset(self.expected.poisons if self.expected else None)
        seconds, returned = self.call_and_check(candidate, self.expected)
        if self._scoring.reads(OUTPUT):
            written = [array.copy() for array in self.arguments.outputs()]
            self._output = written[0] if len(written) == 1 else tuple(written) or returned
        return seconds

    def call_and_check(
        self, candidate: Candidate, expected: ReferenceOutputs | None
    ) -> tuple[float, Any]:
        """Call once on the arguments as they are. Returns the seconds, and what it returned."""
        self.upload()
        seconds, returned = self.clock(candidate, 1)
        self.download()
        if inspect.isawaitable(returned) or inspect.isgenerator(returned):
            kind = type(returned).__name__
            raise Failure(Status.RUN_ERROR, f"it returned a {kind}, so its work was not done")
        self.check_writes()
        returned = self.to_host(returned)
        if expected is not None:
            expected.check(returned)
        return seconds, returned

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

    def _call_reference_kernel(self, kernel: Callable[[Sequence[Any]], Any]) -> Any:
        self.arguments.reset(None)
        return kernel(self.arguments.with_marks())

    def _set_reference(self, compute: Callable[[], Any]) -> None:
        if self.compiled and not self.arguments.output_indices:
            raise InputError(f"There is nothing to check: mark an argument {marking_outputs()}.")
        self.compute_answer = compute
        if (verify := self._check_spec.verify) is not None:
            self.expected = VerifiedOutputs(compute(), self.arguments, verify)
        else:
            self.expected = ReferenceOutputs.of(compute, self.arguments, self.tolerance)


def _call_user(role: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        if isinstance(failure := failure_of(error), Corrupted):
            raise Corrupted(failure.status, f"{role} failed: {failure}") from None
        raise InputError(f"{role} raised {describe(error)}") from None
