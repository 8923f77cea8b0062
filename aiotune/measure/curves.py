"""Stops a generator once its learning curve cannot reach the best cost.

A loss is a cost, negated for a maximised task. A trial goes on while an optimistic forecast of its
last loss beats the best. The forecast has two parts:

- Its own trend, continued to the end. The slope is taken to fade as a power of the step, and more
  slowly than it has so far. That keeps a slow but steady curve alive.
- The largest late drop of any leader, as from a schedule of learning rates, which it may share.

The constants were chosen on synthetic curves, and on those of benchmarks/early_stopping.py with
other seeds than the benchmark's.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial

_DENSE_STEPS, _GROWTH = 20, 1.1  # Steps are looked at one by one, and then each 10% further.
_MIN_STEPS = 3  # A slope and its change need three.
_WARM_UP = 0.1  # The share of its steps that every trial gets.
_LATE_START = 1 / 3  # The share that a curve gets which has yet to fall.
_UNSURE_LENGTH = 4  # A curve may be so many times the longest, unless the leaders' lengths agree.
_STRAIGHT = 0.25  # Up to this share of the steps, a slope is not expected to fade at all.
_FADING, _MAX_EXPONENT = 0.9, 4.0  # After that: the share of the exponent seen, and the most.
_WINDOWS = (10, 5, 3)  # Each window is such a part of the curve.
_CLEAR_ERRORS = 50  # A fall between windows of so many standard errors needs no wider ones.
_FALL_ERRORS = 2.5  # A curve is looked at many times, so a fall may seem off by so many.
_START_ERRORS = 15  # Until it has fallen by so many, noise may hide that it is speeding up.
_NOISE_STEPS, _NOISE_ORDER = 64, 4
_FEW_STEPS = 12  # Fewer may be smooth by chance, so they count as no less noisy than the leaders'.
_STEP_ERRORS, _RUN_ERRORS = 2.5, 3.0  # Margins, for the noise of a step and of a whole run.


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
        self._leaders_noise = min(map(_final_noise, self._leaders), default=0.0)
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
        latest = self._losses[-min(max(step - step // 2, 2 * _NOISE_ORDER), _NOISE_STEPS) :]
        noise = max(_step_noise(latest), self._leaders_noise if step < _FEW_STEPS else 0.0)
        lowest = _forecast(self._losses, noise, end, step / self._length, careful=True)
        gains, drops = zip(*(self._gains_of(leader, step) for leader in self._leaders), strict=True)
        lowest = min(lowest, max(lowest - max(drops), self._losses[-1] - max(gains)))
        if lowest <= self._to_beat:
            return None
        likeliest = _forecast(self._losses, noise, max(self._length, step), 1.0, careful=False)
        return self._sign * max(likeliest, lowest)

    def _gains_of(self, leader: Trial, step: int) -> tuple[float, float]:
        """What a leader gained after this step, and how much of it by speeding up."""
        gain, drop, flattest = 0.0, 0.0, math.inf
        for (start, before), (end, after) in itertools.pairwise(leader.curve):
            fall = self._sign * (before - after)
            if end > step:
                gain, drop = gain + fall, drop + max(fall - flattest * (end - start), 0)
            if end >= step:
                flattest = min(flattest, max(fall, 0) / max(end - start, 1))
        return gain, drop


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


def _forecast(
    losses: Sequence[float], noise: float, end: int, progress: float, *, careful: bool
) -> float:
    """The loss at step `end`: if `careful`, the lowest that the trend allows, else the likeliest.

    `progress` is the share of steps done. The trend comes from the means of the last three windows,
    the narrowest that noise allows. A curve that falls ever faster has no careful forecast.
    """
    step, recent = len(losses), losses[len(losses) // 2 :]
    for parts in _WINDOWS:
        width = max(step // parts, 1)
        first, second, third = (
            statistics.fmean(losses[step - (back + 1) * width : step - back * width])
            for back in (2, 1, 0)
        )
        earlier, later, error = first - second, second - third, noise * math.sqrt(2 / width)
        if later > _CLEAR_ERRORS * error:
            break
    margin = careful * _FALL_ERRORS * error
    may_start_late = progress < _LATE_START and losses[0] - third <= _START_ERRORS * error
    if careful and (may_start_late or later > max(earlier, 0) + error):
        return -math.inf
    gain = 0.0
    if (later := later + margin) > 0:
        # Each slope belongs to the border between its two windows.
        earlier_at, later_at = step - 2 * width + 0.5, step - width + 0.5
        fading = math.log(max((earlier - margin) / later, 1)) / math.log(later_at / earlier_at)
        power = 1 - min(fading, _MAX_EXPONENT) * (
            0 if careful and progress < _STRAIGHT else _FADING
        )
        since, until = (step - width / 2 + 0.5) / later_at, end / later_at
        area = (until**power - since**power) / power if power else math.log(until / since)
        gain = later / width * later_at * area
    return min(third - gain, *recent) - _STEP_ERRORS * noise if careful else third - gain


def _final_noise(leader: Trial) -> float:
    """The noise of a leader's steps, from the later half of its points."""
    costs = [cost for _, cost in leader.curve[len(leader.curve) // 2 :]]
    return _step_noise(costs) if len(costs) > _NOISE_ORDER else 0.0


def _step_noise(losses: Sequence[float]) -> float:
    """The standard deviation of a loss about its trend, which repeated differences remove."""
    order = min(_NOISE_ORDER, len(losses) - 1)
    for _ in range(order):
        losses = [after - before for before, after in itertools.pairwise(losses)]
    return statistics.fmean(map(abs, losses)) / math.sqrt(2 / math.pi * math.comb(2 * order, order))
