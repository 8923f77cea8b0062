"""A `Space` of knobs, as the search sees it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, cast

from aiotune.core.jsonvalue import Config
from aiotune.search.knob_moves import KnobMoves
from aiotune.search.knob_rules import KnobPoint, KnobRules
from aiotune.search.protocols import Features
from aiotune.space.solver.components import Positions, TooSparse, components, walk
from aiotune.space.space import PATIENCE, Space

if TYPE_CHECKING:
    from aiotune.search.features import KnobFeatures


class KnobSpace:
    """A point holds the position of each knob's value.

    `features` is the user's function from a config to numbers that the model should see too.
    """

    def __init__(self, space: Space, features: Callable[[Config], Any] | None = None) -> None:
        self.knobs = space.knobs
        self._groups = components(space.knobs, space.constraints)
        self._user_features = features
        self.rules = KnobRules(space, self._groups)
        self.moves = KnobMoves(list(space.knobs.values()), self.rules)

    @functools.cached_property
    def encoder(self) -> "KnobFeatures":
        from aiotune.search.features import KnobFeatures  # Only model-guided search pays NumPy.
        from aiotune.search.user_features import UserFeatures

        function = self._user_features
        extra = None if function is None else UserFeatures(function, self.to_config)
        return KnobFeatures(list(self.knobs.values()), extra)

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
        return [child for parent in parents for child in self.moves.neighbours(parent, rng)]

    def features(self, points: Sequence[KnobPoint]) -> Features:
        return self.encoder.of_points(points)

    def walk(self) -> Iterator[KnobPoint]:
        return map(self._point, walk(self._groups, PATIENCE))

    def to_config(self, point: KnobPoint) -> Config:
        pairs = zip(self.knobs.items(), point, strict=True)
        return {name: knob.value(position) for (name, knob), position in pairs}

    def to_point(self, config: Config) -> KnobPoint | None:
        point = tuple(knob.position(config[name]) for name, knob in self.knobs.items())
        return None if None in point else cast(KnobPoint, point)

    def _point(self, positions: Positions) -> KnobPoint:
        return tuple(map(positions.__getitem__, self.knobs))
