"""The strategy `descent`: coordinate descent, with restarts."""

import heapq
import math
from random import Random

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.star import Star
from aiotune.search.strategies.base import BaseStrategy

_SCOUTS = 8
_KICKS, _KICK_STEPS, _KICKED_FROM = 6, 3, 4


class DescentSearch(BaseStrategy):
    """Changes one knob at a time, and takes any gain.

    Where no one knob can improve, it starts again a few steps from one of the best points.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._star = Star(self._moves, rng)
        self._leaders: list[Point] = []
        self._centre: Point | None = None
        self._awaited = _SCOUTS
        """Results to come before the best of them starts a descent."""

    def _learn(self, point: Point, loss: float) -> None:
        self._awaited -= 1
        if loss < math.inf:
            leaders = [*self._leaders, point]
            self._leaders = heapq.nsmallest(_KICKED_FROM, leaders, key=self._losses.__getitem__)
            if self._centre is None or loss < self._losses[self._centre]:
                self._centre = point

    def _propose(self) -> Point | None:
        if not self._leaders or len(self._losses) < _SCOUTS:
            return self._spread_out()
        if self._centre is not None and self._awaited <= 0:
            if (point := self._star.probe(self._centre, self._known)) is not None:
                return point
            self._centre, self._awaited = None, _KICKS
        return self._kick()

    def _kick(self) -> Point | None:
        point = self._rng.choice(self._leaders)
        for steps in range(1, 4 * _KICK_STEPS):
            point = self._moves.step(point, self._rng) or point
            if steps >= _KICK_STEPS and point not in self._known:
                return point
        return None
