"""The strategy `descent`: coordinate descent, with the restarts of iterated local search."""

import heapq
import math
from collections import deque
from random import Random

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy, Moves

_INITIAL_POINTS = 8  # The first descent starts from the best of these.
_PERTURBATIONS = 6  # A restart takes the best of this many points,
_PERTURBATION_STEPS, _ELITE = 3, 4  # each this many random steps from one of this many best.
_PROBES_PER_AXIS = 2  # Probes without a gain before the next axis has its turn.


class DescentSearch(BaseStrategy):
    """Changes one knob at a time, and takes any gain. At a local optimum, it restarts nearby."""

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._probes = CoordinateProbes(self._moves, rng)
        self._elite: list[Point] = []
        self._centre: Point | None = None
        self._awaited = _INITIAL_POINTS  # Results to come before their best starts a descent.

    def _learn(self, point: Point, loss: float) -> None:
        self._awaited -= 1
        if loss < math.inf:
            points = [*self._elite, point]
            self._elite = heapq.nsmallest(_ELITE, points, key=self._losses.__getitem__)
            if self._centre is None or loss < self._losses[self._centre]:
                self._centre = point

    def _propose(self) -> Point | None:
        if not self._elite or len(self._losses) < _INITIAL_POINTS:
            return self._space_filling_point()
        if self._centre is not None and self._awaited <= 0:
            if (point := self._probes.next(self._centre, self._known)) is not None:
                return point
            self._centre, self._awaited = None, _PERTURBATIONS
        return self._perturb()

    def _perturb(self) -> Point | None:
        point = self._rng.choice(self._elite)
        for steps in range(1, 4 * _PERTURBATION_STEPS):
            point = self._step_or_stay(point)
            if steps >= _PERTURBATION_STEPS and point not in self._known:
                return point
        return None


class CoordinateProbes:
    """Probes the axes in turn, near values first, and stays on an axis that has just gained."""

    def __init__(self, moves: Moves, rng: Random) -> None:
        self._moves = moves
        self._rng = rng
        self._axes = deque(rng.sample(moves.axes, len(moves.axes)))
        self._centre: Point | None = None
        self._untried: dict[int, deque[Point]] = {}  # By axis.
        self._count = 0  # Probes along the current axis.

    def next(self, centre: Point, known: set[Point]) -> Point | None:
        """An unknown point along one axis from `centre`, or None if all have been tried."""
        if centre != self._centre:
            self._centre, self._untried, self._count = centre, {}, 0
        if self._count >= _PROBES_PER_AXIS:
            self._next_axis()
        for _ in range(len(self._axes)):
            if (axis := self._axes[0]) not in self._untried:
                self._untried[axis] = deque(self._moves.line(centre, axis, self._rng))
            while self._untried[axis]:
                if (point := self._untried[axis].popleft()) not in known:
                    self._count += 1
                    return point
            self._next_axis()
        return None

    def _next_axis(self) -> None:
        self._axes.rotate(-1)
        self._count = 0
