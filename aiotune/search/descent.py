"""The strategy `descent`: coordinate descent, with restarts."""

import heapq
import itertools
import math
from collections import deque
from random import Random

from aiotune.search.explorer import Explorer
from aiotune.search.seams import Hints, Point, SearchSpace

_SCOUTS = 8
_NEAREST = 2
_KICKS, _KICK_STEPS, _KICKED_FROM = 6, 3, 4


class DescentSearch(Explorer):
    """Tries the nearest values of each knob in turn, then the farther ones, and takes any gain.

    Where no one knob can improve, it starts again a few steps from one of the best points.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: Hints = ()) -> None:
        super().__init__(space, rng, hints)
        self._leaders: list[Point] = []
        self._centre: Point | None = None
        self._scouts = _SCOUTS
        self._axes = deque(rng.sample(self._moves.axes, len(self._moves.axes)))
        self._lines: dict[int, deque[Point]] = {}
        """What is left to try along each axis through the centre."""
        self._tries = 0

    def _learn(self, point: Point, loss: float) -> None:
        self._scouts -= 1
        if loss == math.inf:
            return
        leaders = [*self._leaders, point]
        self._leaders = heapq.nsmallest(_KICKED_FROM, leaders, key=self._losses.__getitem__)
        if self._centre is None or loss < self._losses[self._centre]:
            self._centre, self._lines, self._tries = point, {}, 0

    def _propose(self) -> Point | None:
        if not self._leaders or (self._scouts > 0 and len(self._losses) < _SCOUTS):
            return self._spread_out()
        if self._centre is not None and self._scouts <= 0:
            if (point := self._along_axes(self._centre)) is not None:
                return point
            self._centre, self._scouts = None, _KICKS
        return self._kick()

    def _along_axes(self, centre: Point) -> Point | None:
        for _ in range(len(self._axes) + 1):
            if self._tries >= _NEAREST:
                self._axes.rotate(-1)
                self._tries = 0
            for axis in itertools.islice(self._axes, 1):
                if axis not in self._lines:
                    self._lines[axis] = deque(self._moves.line(centre, axis, self._rng))
                while self._lines[axis]:
                    if (point := self._lines[axis].popleft()) not in self._known:
                        self._tries += 1
                        return point
            self._tries = _NEAREST
        return None

    def _kick(self) -> Point | None:
        point = self._rng.choice(self._leaders)
        for steps in range(1, 4 * _KICK_STEPS):
            point = self._moves.step(point, self._rng) or point
            if steps >= _KICK_STEPS and point not in self._known:
                return point
        return None
