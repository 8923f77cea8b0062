"""The bookkeeping and the moves that the adaptive strategies share."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from random import Random
from typing import Any, Protocol

from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import Observation, Point, SearchSpace, WarmStart
from aiotune.search.strategies.random_grid import shuffled
from aiotune.search.warm_start import best_hints

_INITIAL_HINTS = 5  # The best hints are measured before anything else.
_SPACE_FILLING_DRAWS = 8  # A space-filling point is the most isolated of this many,
_SPACE_FILLING_LIMIT = 24  # until more than this many points are known.
_AFFORDABLE_TRIES = 10  # Samples shrink where a valid point takes more random tries than this.
_OPAQUE_AXES, _OPAQUE_LINE_LENGTH = 6, 4  # So descent tries 24 mutations of an opaque point.


class BaseStrategy(ABC):
    """Starts with the best hints, never repeats a point, and falls back on random points."""

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        self._space = space
        self._rng = rng
        self._moves: Moves = space.moves if isinstance(space, KnobSpace) else OpaqueMoves(space)
        self._known: set[Point] = set()  # Measured or pending.
        self._pending: dict[Point, None] = {}  # An ordered set, oldest first.
        self._losses: dict[Point, float] = {}  # A failure's is infinite.
        self._initial = deque(best_hints(hints, _INITIAL_HINTS))
        self._fallback = shuffled(space, rng)

    @abstractmethod
    def _propose(self) -> Point | None:
        """A point that is not yet known, or None to take a random one."""

    @abstractmethod
    def _learn(self, point: Point, loss: float) -> None: ...

    def ask(self, n: int) -> list[Point]:
        points: list[Point] = []
        while len(points) < n and (point := self._next()) is not None:
            self.exclude([point])
            points.append(point)
        return points

    def tell(self, observations: Sequence[Observation]) -> None:
        for point, loss in observations:
            self._known.add(point)
            self._pending.pop(point, None)
            self._losses[point] = loss if loss is not None and math.isfinite(loss) else math.inf
            self._learn(point, self._losses[point])

    def exclude(self, points: Sequence[Point]) -> None:
        self._pending |= dict.fromkeys(point for point in points if point not in self._known)
        self._known.update(points)

    def _next(self) -> Point | None:
        while self._initial:
            if (hint := self._initial.popleft()) not in self._known:
                return hint
        if (point := self._propose()) is not None:
            return point
        return next((point for point in self._fallback if point not in self._known), None)

    def _step_or_stay(self, point: Point) -> Point:
        step = self._moves.step(point, self._rng)
        return point if step is None else step

    def _space_filling_point(self) -> Point | None:
        """While few points are known, a random one far from them (best-candidate sampling)."""
        if not 0 < len(self._known) <= _SPACE_FILLING_LIMIT:
            return None
        known = [*self._losses, *self._pending]

        def crowding(point: Point) -> float:
            return sum(math.exp(-self._moves.distance(point, other)) for other in known)

        drawn = affordable_sample(self._space, _SPACE_FILLING_DRAWS, self._rng)
        unknown = (point for point in drawn if point not in self._known)
        return min(unknown, key=crowding, default=None)


class Moves(Protocol):
    """The operators of local search. Each gives valid points, or None if it found none."""

    axes: Sequence[int]

    def line(self, point: Any, axis: int, rng: Random) -> Sequence[Point]:
        """Points that differ along one axis, the nearest first."""

    def step(self, point: Any, rng: Random) -> Point | None: ...

    def crossover(self, first: Any, second: Any, rng: Random) -> Point | None: ...

    def distance(self, first: Any, second: Any) -> float: ...


class OpaqueMoves:
    """The `Moves` of a space without knobs: every move is one of the space's own mutations."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self.axes: Sequence[int] = range(_OPAQUE_AXES)

    def line(self, point: Point, axis: int, rng: Random) -> list[Point]:
        steps = (self.step(point, rng) for _ in range(_OPAQUE_LINE_LENGTH))
        return [step for step in steps if step is not None]

    def step(self, point: Point, rng: Random) -> Point | None:
        children = self._space.mutate([point], rng)
        return rng.choice(children) if children else None

    def crossover(self, first: Point, second: Point, rng: Random) -> Point | None:
        return first

    def distance(self, first: Point, second: Point) -> float:
        return float(first != second)


def affordable_sample(space: SearchSpace, n: int, rng: Random) -> Sequence[Point]:
    """`n` random points, or as few as two where valid points are hard to find."""
    if isinstance(space, KnobSpace):
        n = min(n, max(2, int(n * _AFFORDABLE_TRIES / space.constraints.tries_per_sample)))
    return space.sample(n, rng)
