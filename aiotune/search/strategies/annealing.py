"""The strategy `sa`: simulated annealing on measured losses."""

import bisect
import math
from random import Random

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy

_SCOUTS = 8
_FIRST_CYCLE, _CYCLE_GROWTH = 40, 1.5
_HOTTEST, _COLDEST = 0.4, 0.08
_TRIES, _TRIES_IN_PLACE = 24, 12


class AnnealingSearch(BaseStrategy):
    """One chain, whose energy is the log of a loss's rank, so that the losses' scale is no matter.

    The budget is unknown, so it cools in ever longer cycles, each from the best point so far.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._ordered: list[float] = []
        self._best: Point | None = None
        self._current: Point | None = None
        self._cycle, self._age = float(_FIRST_CYCLE), -_SCOUTS

    def _learn(self, point: Point, loss: float) -> None:
        self._age += 1
        if loss < math.inf:
            if not self._ordered or loss < self._ordered[0]:
                self._best = point
            bisect.insort(self._ordered, loss)
            self._consider(point)
        if self._age >= self._cycle:
            self._cycle, self._age = self._cycle * _CYCLE_GROWTH, 0
        if self._age <= 0:
            self._current = self._best

    def _propose(self) -> Point | None:
        if self._age < 0 or self._current is None:
            return self._spread_out()
        origin = self._current
        for attempt in range(_TRIES):
            if (step := self._moves.step(origin, self._rng)) is None:
                continue
            if step not in self._known:
                return step
            self._consider(step)  # A move to a measured point costs no trial.
            origin = self._current if attempt < _TRIES_IN_PLACE else step
        return None

    def _consider(self, point: Point) -> None:
        if self._losses.get(point, math.inf) == math.inf:
            return
        rise = 0 if self._current is None else self._energy(point) - self._energy(self._current)
        temperature = _HOTTEST * (_COLDEST / _HOTTEST) ** (self._age / self._cycle)
        if rise <= temperature * self._rng.expovariate(1):
            self._current = point

    def _energy(self, point: Point) -> float:
        return math.log1p(bisect.bisect_left(self._ordered, self._losses[point]))
