"""The moves that strategies make, in any kind of space."""

from collections.abc import Sequence
from random import Random
from typing import Any, Protocol

from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import Point, SearchSpace

_LINE_LENGTH = 4
_OPAQUE_AXES = 6
_CHEAP_GUESSES = 10


class Moves(Protocol):
    """Each move gives valid points, or None if it found none."""

    axes: Sequence[int]

    def line(self, point: Any, axis: int, rng: Random) -> Sequence[Point]:
        """Points that differ along one axis, the nearest first."""

    def step(self, point: Any, rng: Random) -> Point | None: ...

    def cross(self, mother: Any, father: Any, rng: Random) -> Point | None: ...

    def distance(self, one: Any, other: Any) -> float: ...


class OpaqueMoves:
    """For points whose parts are hidden: every move is one of the space's own mutations."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self.axes: Sequence[int] = range(_OPAQUE_AXES)

    def line(self, point: Point, axis: int, rng: Random) -> list[Point]:
        steps = (self.step(point, rng) for _ in range(_LINE_LENGTH))
        return [step for step in steps if step is not None]

    def step(self, point: Point, rng: Random) -> Point | None:
        children = self._space.mutate([point], rng)
        return rng.choice(children) if children else None

    def cross(self, mother: Point, father: Point, rng: Random) -> Point | None:
        return mother

    def distance(self, one: Point, other: Point) -> float:
        return float(one != other)


def moves_of(space: SearchSpace) -> Moves:
    return space.moves if isinstance(space, KnobSpace) else OpaqueMoves(space)


def affordable_sample(space: SearchSpace, n: int, rng: Random) -> Sequence[Point]:
    """`n` random points, or as few as two where valid points are hard to find."""
    guesses = space.rules.guesses_per_draw if isinstance(space, KnobSpace) else _CHEAP_GUESSES
    return space.sample(min(n, max(2, int(n * _CHEAP_GUESSES / guesses))), rng)
