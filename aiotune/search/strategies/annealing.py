"""The strategy `sa`: simulated annealing on measured losses."""

import bisect
import math
from random import Random

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy

_INITIAL_POINTS = 8  # The chain starts from the best of these.
_FIRST_CYCLE, _CYCLE_GROWTH = 40, 1.5  # The trials of the first cooling; the factor for each next.
_HOTTEST, _COLDEST = 0.4, 0.08  # The temperature falls geometrically between these in a cycle.
_TRIES, _TRIES_IN_PLACE = 24, 12  # Steps to find an unknown point. The later ones walk away.


class AnnealingSearch(BaseStrategy):
    """One chain, whose energy is the log of a loss's rank, so the losses' scale is irrelevant.

    The budget is unknown, so it cools in ever longer cycles, each from the best point so far.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._sorted_losses: list[float] = []
        self._best: Point | None = None
        self._current: Point | None = None
        self._cycle, self._cycle_step = float(_FIRST_CYCLE), -_INITIAL_POINTS

    def _learn(self, point: Point, loss: float) -> None:
        self._cycle_step += 1
        if loss < math.inf:
            if not self._sorted_losses or loss < self._sorted_losses[0]:
                self._best = point
            bisect.insort(self._sorted_losses, loss)
            self._consider(point)
        if self._cycle_step >= self._cycle:
            self._cycle, self._cycle_step = self._cycle * _CYCLE_GROWTH, 0
        if self._cycle_step <= 0:
            self._current = self._best

    def _propose(self) -> Point | None:
        if self._cycle_step < 0 or self._current is None:
            return self._space_filling_point()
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
        """Move the chain to a measured point, if the Metropolis criterion accepts it."""
        if self._losses.get(point, math.inf) == math.inf:
            return
        rise = 0 if self._current is None else self._energy(point) - self._energy(self._current)
        temperature = _HOTTEST * (_COLDEST / _HOTTEST) ** (self._cycle_step / self._cycle)
        if rise <= temperature * self._rng.expovariate(1):
            self._current = point

    def _energy(self, point: Point) -> float:
        return math.log1p(bisect.bisect_left(self._sorted_losses, self._losses[point]))
