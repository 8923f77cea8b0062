"""Stops a generator once its learning curve cannot reach the best cost.

A loss is a cost, negated for a maximised task. A trial goes on while either of two optimistic
forecasts of its last loss beats the best:

- Its own trend, continued to the end. The slope is taken to fade as a power of the step, and more
  slowly than it has so far. That keeps a slow but steady curve alive.
- The most that any leader gained from this step on. That keeps curves alive until a late drop which
  they share, as from a schedule of learning rates.

The constants were chosen by hand, and tried on the curves of benchmarks/early_stopping.py.
"""

import math
import statistics
from collections.abc import Sequence

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial

_DENSE_STEPS, _GROWTH = 20, 1.1  # Steps are looked at one by one, and then each 10% further.
_MIN_STEPS = 3  # A slope and its change need three.
_WARM_UP = 0.1  # The share of its steps that every trial gets.
_LATE_START = 1 / 3  # The share that a curve gets which has yet to fall, or falls ever faster.
_UNSURE_LENGTH = 4  # A curve may be so many times the longest, unless the leaders' lengths agree.
_FADING = 0.75  # The share of the exponent seen so far that a slope is expected to fade with.
_MAX_EXPONENT = 4.0
_NOISE_STEPS = 64
_NOISE_PER_CURVATURE = 1 / (0.6745 * math.sqrt(6))  # From a median second difference, if normal.
_STEP_ERRORS, _RUN_ERRORS = 1.5, 3.0  # Margins, for the noise of a step and of a whole run.


class Curve:
    """The losses of one call of a generator. `leaders` are the best finished trials."""

    def __init__(
        self, config: Config, sign: int, best: float | None = None, leaders: Sequence[Trial] = ()
    ) -> None:
        self._sign = sign
        self._losses: list[float] = []
        self._points: list[list[float]] = []
        self._next_look = 1
        self._leaders = [] if best is None else [trial for trial in leaders if trial.curve]
        noise = max((trial.spread or 0.0 for trial in self._leaders), default=0.0)
        self._to_beat = sign * (best or 0.0) + _RUN_ERRORS * noise
        self._length, self._is_sure = _expected_length(config, self._leaders)

    @property
    def points(self) -> list[list[float]]:
        """The curve as `Trial.curve` holds it."""
        last = [len(self._losses), self._sign * self._losses[-1]]
        return self._points if self._points[-1] == last else [*self._points, last]

    def add(self, cost: float) -> float | None:
        """If the trial should stop here, returns the cost that it is heading for."""
        self._losses.append(self._sign * cost)
        if (step := len(self._losses)) < self._next_look:
            return None
        self._next_look = step + 1 if step < _DENSE_STEPS else math.ceil(step * _GROWTH)
        self._points.append([step, cost])
        if not self._leaders or step < max(_MIN_STEPS, _WARM_UP * self._length):
            return None
        if step == self._length:  # It has most likely ended.
            return None
        is_sure = self._is_sure and step < self._length
        end = self._length if is_sure else _UNSURE_LENGTH * max(self._length, step)
        lowest = _forecast(self._losses, end, may_start_late=step < _LATE_START * self._length)
        lowest = min(lowest, self._losses[-1] - self._leaders_gain(step))
        if lowest <= self._to_beat:
            return None
        return self._sign * (lowest + self._losses[-1]) / 2

    def _leaders_gain(self, step: int) -> float:
        gains = [0.0]
        for leader in self._leaders:
            then = next((cost for at, cost in leader.curve if at >= step), leader.curve[-1][1])
            gains.append(self._sign * (then - leader.curve[-1][1]))
        return max(gains)


def _expected_length(config: Config, leaders: Sequence[Trial]) -> tuple[int, bool]:
    """How many steps a config's curve will have, and whether that is sure."""
    lengths = [int(leader.curve[-1][0]) for leader in leaders]
    counts = [  # The values of knobs such as `epochs`, which the leaders' lengths follow.
        value
        for name, value in config.items()
        if type(value) is int
        and all(
            leader.config.get(name) in (length - 1, length, length + 1)
            for leader, length in zip(leaders, lengths, strict=True)
        )
    ]
    if counts and len(set(lengths)) > 1:
        return max(counts), True
    return max([0, *lengths, *counts]), len(lengths) > 1 and len(set(lengths)) == 1


def _forecast(losses: Sequence[float], end: int, *, may_start_late: bool) -> float:
    """The lowest loss at step `end` that the trend allows, from the means of the curve's thirds."""
    step, width = len(losses), len(losses) // 3
    first, second, third = (
        statistics.fmean(losses[step - (back + 1) * width : step - back * width])
        for back in (2, 1, 0)
    )
    noise = _step_noise(losses[-min(max(2 * width, _MIN_STEPS), _NOISE_STEPS) :])
    error = noise * math.sqrt(2 / width)
    earlier, later = first - second, second - third
    has_fallen = losses[0] - third > error
    if may_start_late and (not has_fallen or later > max(earlier, 0) + error):
        return -math.inf
    gain = 0.0
    if later + error > 0:
        # Each slope belongs to the border between its two thirds.
        earlier_at, later_at = step - 2 * width + 0.5, step - width + 0.5
        fading = math.log(max(earlier / (later + error), 1)) / math.log(later_at / earlier_at)
        power = 1 - min(_FADING * fading, _MAX_EXPONENT)
        since, until = (step - width / 2 + 0.5) / later_at, end / later_at
        area = (until**power - since**power) / power if power else math.log(until / since)
        gain = (later + error) / width * later_at * area
    return min(third - gain, losses[-1]) - _STEP_ERRORS * noise


def _step_noise(losses: Sequence[float]) -> float:
    """The standard deviation of a loss about its trend."""
    triples = zip(losses, losses[1:], losses[2:], strict=False)
    curvatures = [abs(before - 2 * loss + after) for before, loss, after in triples]
    return _NOISE_PER_CURVATURE * statistics.median(curvatures)
