"""A `Space` of knobs, as the search sees it."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, cast

from aiotune.jsonvalue import Config
from aiotune.search.seams import Features
from aiotune.space.solver import Positions, TooSparse, groups, walk
from aiotune.space.space import PATIENCE, Space

if TYPE_CHECKING:
    from aiotune.search.features import KnobFeatures

KnobPoint = tuple[int, ...]

_ALL_NEIGHBOURS = 32
_MAX_MOVES = 256


class KnobSpace:
    """A point holds the position of each knob's value."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._knobs = space.knobs
        self._groups = groups(space.knobs, space.constraints)
        self._features: KnobFeatures | None = None

    def sample(self, n: int, rng: Random) -> list[KnobPoint]:
        points: list[KnobPoint] = []
        try:
            for _ in range(n):
                positions: Positions = {}
                for group in self._groups:
                    positions |= group.draw(rng, PATIENCE)
                points.append(self._point(positions))
        except TooSparse:
            if not points:
                raise
        return points

    def mutate(self, parents: Sequence[KnobPoint], rng: Random) -> list[KnobPoint]:
        return [child for parent in parents for child in self._neighbours(parent, rng)]

    def features(self, points: Sequence[KnobPoint]) -> Features:
        if self._features is None:
            from aiotune.search.features import KnobFeatures  # Only model-guided search pays NumPy.

            self._features = KnobFeatures(list(self._knobs.values()))
        return Features(self._features.rows(points))

    def walk(self) -> Iterator[KnobPoint]:
        return map(self._point, walk(self._groups, PATIENCE))

    def to_config(self, point: KnobPoint) -> Config:
        pairs = zip(self._knobs.items(), point, strict=True)
        return {name: knob.value(position) for (name, knob), position in pairs}

    def to_point(self, config: Config) -> KnobPoint | None:
        point = tuple(knob.position(config[name]) for name, knob in self._knobs.items())
        return None if None in point else cast(KnobPoint, point)

    def _point(self, positions: Positions) -> KnobPoint:
        return tuple(map(positions.__getitem__, self._knobs))

    def _neighbours(self, parent: KnobPoint, rng: Random) -> Iterator[KnobPoint]:
        """The valid points that differ in one knob."""
        moves = []
        for at, (name, knob) in enumerate(self._knobs.items()):
            positions: Sequence[int] = range(knob.size)
            if knob.size > _ALL_NEIGHBOURS:
                far = [rng.randrange(knob.size) for _ in range(_ALL_NEIGHBOURS // 2)]
                positions = knob.near(parent[at]) + far
            moves += [(at, name, position) for position in positions if position != parent[at]]
        if len(moves) > _MAX_MOVES:
            moves = rng.sample(moves, _MAX_MOVES)
        config = self.to_config(parent)
        for at, name, position in moves:
            child = config | {name: self._knobs[name].value(position)}
            if all(rule.holds(child) for rule in self._space.constraints if name in rule.names):
                yield (*parent[:at], position, *parent[at + 1 :])
