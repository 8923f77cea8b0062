"""How many samples a candidate gets: few if it is clearly behind, more if it may win."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiotune.core.timing import Timing

MAX_SAMPLES = 7
"""Enough to find the finalists. The race decides among them."""
_MIN_SAMPLES = 5
_PRECISION = 0.015
_ENOUGH_SECONDS = 0.25
_DEFAULT_SAMPLE_MS = 0.5
# How many times slower than the best a candidate's fastest sample may be, by samples so far. Noise
# only ever adds time, so the fastest sample is the fair one to judge by.
_LEEWAY = {1: 2.5, 2: 1.4, 3: 1.2, 4: 1.1}
_FINAL_LEEWAY = 1.02
_HICCUP_SECONDS = 0.001


@dataclass(frozen=True)
class SamplingBudget:
    """What one candidate is measured under."""

    timing: Timing
    best: float | None
    """The task's best cost so far."""
    seconds: float
    """The candidate is killed after this long, so adaptive sampling stops before."""


class TimingSampler:
    """Samples one candidate. Its clock starts when it is made."""

    def __init__(self, allowance: SamplingBudget) -> None:
        self._timing = allowance.timing
        self._best = allowance.best
        self._deadline = time.perf_counter() + 0.8 * allowance.seconds
        self._number = allowance.timing.number or 1

    def has_time_for(self, seconds: float) -> bool:
        return time.perf_counter() + 1.25 * seconds < self._deadline

    def is_behind(self, times: list[float]) -> bool:
        """Whether these times already show that the candidate cannot win."""
        if self._best is None or self._timing.repeat is not None:
            return False
        slack = _HICCUP_SECONDS if len(times) == 1 else 0.0
        return min(times) > self._best * _LEEWAY.get(len(times), _FINAL_LEEWAY) + slack

    def timings(self, run: Callable[[int], float], earlier: list[float]) -> list[float]:
        """Seconds per call. `run(n)` times n calls; `earlier` times count only towards dropping."""
        return self._collect(lambda: self.time(run), lambda times: self.is_behind(earlier + times))

    def values(self, call: Callable[[], float], sign: int) -> list[float]:
        """Noisy values, of any sign, where less of `sign * value` is better."""

        def is_behind(values: list[float]) -> bool:
            if self._best is None or len(values) < 3:
                return False
            gap = min(sign * value for value in values) - sign * self._best
            return gap > 3 * statistics.stdev(values) / len(values)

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
                or _is_settled(samples, spent)
                or not self.has_time_for(spent / len(samples))
            ):
                return samples

    def time(self, run: Callable[[int], float]) -> float:
        """One sample."""
        least_ms = self._timing.min_repeat_ms
        if least_ms is None:
            least_ms = 0.0 if self._timing.number else _DEFAULT_SAMPLE_MS
        while True:
            start = time.perf_counter()
            seconds = run(self._number)
            # By the wall, so that untimed work between short calls cannot make a sample endless.
            took_ms = (time.perf_counter() - start) * 1e3
            if took_ms >= least_ms:
                return max(seconds, 1e-9) / self._number
            self._number = math.ceil(self._number * 1.3 * least_ms / max(took_ms, 1e-4))


def cool_down(timing: Timing) -> None:
    if timing.cooldown_ms:
        time.sleep(timing.cooldown_ms / 1e3)


def _is_settled(samples: list[float], spent: float) -> bool:
    if len(samples) >= MAX_SAMPLES or (len(samples) >= 3 and spent > _ENOUGH_SECONDS):
        return True
    if len(samples) < _MIN_SAMPLES:
        return False
    middle = statistics.median(samples)
    deviation = statistics.median(abs(sample - middle) for sample in samples)
    # 1.86 turns a median absolute deviation into the standard error of a median.
    return 1.86 * deviation / math.sqrt(len(samples)) <= _PRECISION * abs(middle)
