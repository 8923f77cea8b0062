"""The bookkeeping that strategies share, so that each need only say what it would like next."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from random import Random

from aiotune.search.moves import affordable_sample, moves_of
from aiotune.search.protocols import Observation, Point, SearchSpace, WarmStart
from aiotune.search.strategies.ordered import shuffled
from aiotune.search.warm_start import best_hinted

_OPENING_HINTS = 5
_SPREAD_CHOICES, _SPREAD_FROM = 8, 24


class BaseStrategy(ABC):
    """Opens with the best hints, never repeats a point, and falls back on random ones."""

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        self._space = space
        self._rng = rng
        self._moves = moves_of(space)
        self._known: set[Point] = set()
        self._pending: dict[Point, None] = {}
        """Oldest first."""
        self._losses: dict[Point, float] = {}
        """Infinite for a failure."""
        self._opening = deque(best_hinted(hints, _OPENING_HINTS))
        self._rest = shuffled(space, rng)

    @abstractmethod
    def _propose(self) -> Point | None:
        """A point that is not yet known, or None to leave the choice to chance."""

    @abstractmethod
    def _learn(self, point: Point, loss: float) -> None: ...

    def ask(self, n: int) -> list[Point]:
        points: list[Point] = []
        while len(points) < n and (point := self._next()) is not None:
            self.exclude([point])
            points.append(point)
        return points

    def tell(self, outcomes: Sequence[Observation]) -> None:
        for point, loss in outcomes:
            self._known.add(point)
            self._pending.pop(point, None)
            self._losses[point] = loss if loss is not None and math.isfinite(loss) else math.inf
            self._learn(point, self._losses[point])

    def exclude(self, points: Sequence[Point]) -> None:
        self._pending |= dict.fromkeys(point for point in points if point not in self._known)
        self._known.update(points)

    def _next(self) -> Point | None:
        while self._opening:
            if (hinted := self._opening.popleft()) not in self._known:
                return hinted
        if (point := self._propose()) is not None:
            return point
        return next((point for point in self._rest if point not in self._known), None)

    def _spread_out(self) -> Point | None:
        """While few points are known, one of several at random that lies far from them."""
        if not 0 < len(self._known) <= _SPREAD_FROM:
            return None
        known = [*self._losses, *self._pending]

        def crowding(point: Point) -> float:
            return sum(math.exp(-self._moves.distance(point, other)) for other in known)

        choices = affordable_sample(self._space, _SPREAD_CHOICES, self._rng)
        return min((one for one in choices if one not in self._known), key=crowding, default=None)
