"""Adaptive sampling: few samples for a candidate that is clearly behind, more if it may win.

Sampling stops when the candidate is behind the best, its median is precise enough, or its timeout
is near. That need only find the finalists, as the race decides among them. `Timing.repeat` replaces
all three rules by a fixed count. The thresholds here were chosen by hand.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aiotune.core.timing import Timing
from aiotune.core.trial import Trial
from aiotune.measure.hopeless import is_far_behind

_MIN_SAMPLES, _MAX_SAMPLES = 5, 7
_MIN_FOR_SPREAD = 3
_PRECISION = 0.015  # The standard error of the median, relative to it, that is precise enough.
_ENOUGH_SECONDS = 0.25  # Once a candidate has taken this long, 3 samples will do.
_MIN_SAMPLE_MS = 0.5  # Calls are batched to take this long, which hides the cost of the clock.
# How many times slower than the best a candidate's fastest sample may be, by samples so far. Noise
# only ever adds time, so the fastest sample is the fair one to judge by.
_MAX_SLOWDOWN = {1: 2.5, 2: 1.4, 3: 1.2, 4: 1.1}
_FINAL_MAX_SLOWDOWN = 1.02
_INTERRUPTION_SECONDS = 0.001  # A lone sample gets this on top, in case the system interrupted it.


@dataclass(frozen=True)
class SamplingBudget:
    timing: Timing
    best: float | None
    """The task's best cost so far."""
    seconds: float
    """The candidate is killed after this long, so adaptive sampling stops before."""
    leaders: Sequence[Trial] = ()
    """The best few trials that have a `curve` or a `spread`."""


class TimingSampler:
    """Samples one candidate. Its clock starts when it is made."""

    def __init__(self, budget: SamplingBudget) -> None:
        self._timing = budget.timing
        self._best = budget.best
        self._spreads = [trial.spread for trial in budget.leaders if trial.spread is not None]
        self._deadline = time.perf_counter() + 0.8 * budget.seconds  # With a margin of safety.
        self._number = budget.timing.number or 1

    def has_time_for(self, seconds: float) -> bool:
        return time.perf_counter() + 1.25 * seconds < self._deadline

    def is_behind(self, times: list[float]) -> bool:
        """Whether these times already show that the candidate cannot win."""
        if self._best is None or self._timing.repeat is not None:
            return False
        slack = _INTERRUPTION_SECONDS if len(times) == 1 else 0.0
        return min(times) > self._best * _MAX_SLOWDOWN.get(len(times), _FINAL_MAX_SLOWDOWN) + slack

    def timings(
        self,
        run: Callable[[int], float],
        earlier: list[float],
        is_hopeless: Callable[[list[float]], bool] | None = None,
    ) -> list[float]:
        """Sample seconds per call. `run(n)` times n calls. `earlier` counts only to stop early."""
        is_behind = is_hopeless or (lambda times: self.is_behind(earlier + times))
        return self._collect(lambda: self.time(run), is_behind)

    def values(
        self, call: Callable[[], float], sign: int, is_far_outside: Callable[[], bool] = bool
    ) -> list[float]:
        """Sample a noisy value, which may be negative. Less of `sign * value` is better."""

        def is_behind(values: list[float]) -> bool:
            if is_far_outside():
                return True
            if self._best is None:
                return False
            loss, best = min(sign * value for value in values), sign * self._best
            if len(values) < _MIN_FOR_SPREAD:
                return bool(self._spreads) and is_far_behind(loss, best, max(self._spreads))
            return loss - best > 3 * statistics.stdev(values) / len(values)

        return self._collect(call, is_behind)

    def _collect(
        self, take: Callable[[], float], is_behind: Callable[[list[float]], bool]
    ) -> list[float]:
        samples: list[float] = []
        start = time.perf_counter()
        while True:
            cool_down(self._timing)
            samples.append(take())
            if self._timing.repeat is not None:
                if len(samples) == self._timing.repeat:
                    return samples
                continue
            spent = time.perf_counter() - start
            if (
                is_behind(samples)
                or _are_enough(samples, spent)
                or not self.has_time_for(spent / len(samples))
            ):
                return samples

    def time(self, run: Callable[[int], float]) -> float:
        """Take one sample of the seconds per call, growing the batch until it is long enough."""
        min_ms = self._timing.min_repeat_ms
        if min_ms is None:
            min_ms = 0.0 if self._timing.number else _MIN_SAMPLE_MS
        while True:
            start = time.perf_counter()
            seconds = run(self._number)
            # Wall time, so that untimed work between short calls cannot make a sample endless.
            took_ms = (time.perf_counter() - start) * 1e3
            if took_ms >= min_ms:
                return max(seconds, 1e-9) / self._number
            # Aim 30% too high, so that a slightly faster batch is still long enough.
            self._number = math.ceil(self._number * 1.3 * min_ms / max(took_ms, 1e-4))


def spread_of(values: list[float]) -> float | None:
    return statistics.stdev(values) if len(values) >= _MIN_FOR_SPREAD else None


def cool_down(timing: Timing) -> None:
    if timing.cooldown_ms:
        time.sleep(timing.cooldown_ms / 1e3)


def _are_enough(samples: list[float], spent: float) -> bool:
    if len(samples) >= _MAX_SAMPLES or (len(samples) >= 3 and spent > _ENOUGH_SECONDS):
        return True
    if len(samples) < _MIN_SAMPLES:
        return False
    median = statistics.median(samples)
    deviation = statistics.median(abs(sample - median) for sample in samples)
    # 1.86 turns a median absolute deviation into the standard error of a median.
    return 1.86 * deviation / math.sqrt(len(samples)) <= _PRECISION * abs(median)
