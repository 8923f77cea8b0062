"""A `Space` of knobs as a `SearchSpace`, with its neighbourhood moves and constraint checks."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, cast

from aiotune.core.jsonvalue import Config
from aiotune.search.protocols import Features
from aiotune.space.constraint import Activation, Constraint
from aiotune.space.continuous import Continuous
from aiotune.space.knobs import Conditional, Knob
from aiotune.space.solver.components import Component, Positions, TooSparse, components
from aiotune.space.space import PATIENCE, Space, walk_space

if TYPE_CHECKING:
    from aiotune.search.encoding import FeatureEncoder, UserFeatures

KnobPoint = tuple[int, ...]
"""For each knob, the position of its value among that knob's values."""
_Check = Callable[[KnobPoint], bool]

_MAX_LISTED = 32  # A larger knob offers this many near values, and `_FAR_VALUES` random ones.
_FAR_VALUES = 8
_MAX_NEIGHBOURS = 256  # No further knob is varied once a point has this many neighbours.
_REPAIRS_PER_KNOB, _MAX_REPAIRS = 2, 16  # Invalid neighbours that are repaired, which is slow.
_NEAR_PROBABILITY = 0.5  # That a random step goes to a near value, and not to any value.
_CACHE_SIZE = 2**17  # Cached answers, shared out among the constraints.
_DENSITY_SAMPLES = 200  # Random points that estimate the valid share of each component.


class KnobSpace:
    """`features` is the user's function from a config to numbers that the models should see too."""

    def __init__(self, space: Space, features: Callable[[Config], Any] | None = None) -> None:
        self._space = space
        self.knobs, self.continuous = space.knobs, space.continuous
        self._components = components(space.knobs, space.constraints)
        self._user_features = features
        self.constraints = ConstraintCache(space, self._components)
        self.moves = KnobMoves(list(space.knobs.values()), self.constraints)

    @functools.cached_property
    def encoder(self) -> "FeatureEncoder":
        from aiotune.search.encoding import FeatureEncoder  # Brings in NumPy.

        return FeatureEncoder(list(self.knobs.values()), self.user_features)

    @functools.cached_property
    def user_features(self) -> "UserFeatures | None":
        from aiotune.search.encoding import UserFeatures  # Brings in NumPy.

        function = self._user_features
        return None if function is None else UserFeatures(function, self.to_config)

    def sample(self, n: int, rng: Random) -> list[KnobPoint]:
        points: list[KnobPoint] = []
        try:
            for _ in range(n):
                positions: Positions = {}
                for component in self._components:
                    positions |= component.draw(rng, PATIENCE)
                points.append(self._point(positions))
        except TooSparse:
            if not points:
                raise
        return points

    def mutate(self, parents: Sequence[KnobPoint], rng: Random) -> list[KnobPoint]:
        return [child for parent in parents for child in self.moves.neighbours(parent, rng)]

    def features(self, points: Sequence[KnobPoint]) -> Features:
        return self.encoder.encode(points)

    def walk(self) -> Iterator[KnobPoint]:
        return map(self._point, walk_space(self._space))

    def to_config(self, point: KnobPoint) -> Config:
        pairs = zip(self.knobs.items(), point, strict=True)
        return {name: knob.value(position) for (name, knob), position in pairs}

    def to_point(self, config: Config) -> KnobPoint | None:
        positions = tuple(knob.position(config[name]) for name, knob in self.knobs.items())
        if None in positions:
            return None
        point = cast(KnobPoint, positions)
        # A float that lies between two steps, as a default may, can be rounded across a constraint.
        rounded = self.continuous and self.to_config(point) != config
        if rounded and config in self._space:
            return self.constraints.repair(point, Random(0))
        return point

    def _point(self, positions: Positions) -> KnobPoint:
        return tuple(map(positions.__getitem__, self.knobs))


class KnobMoves:
    """The `Moves` of a knob space, from valid points to valid points. An axis is a knob's index."""

    def __init__(self, knobs: Sequence[Knob], constraints: "ConstraintCache") -> None:
        self._knobs = knobs
        self._constraints = constraints
        self._near = [functools.lru_cache(maxsize=256)(knob.near) for knob in knobs]
        self.axes: Sequence[int] = [axis for axis, knob in enumerate(knobs) if knob.size > 1]

    def alternatives(self, axis: int, position: int, rng: Random) -> list[int]:
        """A knob's other positions: all of a small knob, or the near and a few far ones."""
        knob = self._knobs[axis]
        others: Sequence[int] = range(knob.size)
        if knob.size > _MAX_LISTED:
            near = self._near[axis](position)
            near = rng.sample(near, _MAX_LISTED) if len(near) > _MAX_LISTED else near
            others = [*near, *(knob.draw(rng) for _ in range(_FAR_VALUES))]
        return [other for other in dict.fromkeys(others) if other != position]

    def neighbours(self, point: KnobPoint, rng: Random) -> list[KnobPoint]:
        """The points that differ in one knob, and a few that the constraints change in more."""
        children: list[KnobPoint | None] = []
        blocked = []
        for axis in rng.sample(self.axes, len(self.axes)):
            others = self.alternatives(axis, point[axis], rng)
            moved = {other: self._constraints.try_move(point, axis, other) for other in others}
            children += filter(None, moved.values())
            refused = [(axis, other) for other, child in moved.items() if child is None]
            blocked += rng.sample(refused, min(len(refused), _REPAIRS_PER_KNOB))
            if len(children) >= _MAX_NEIGHBOURS:
                break
        children += (self._constraints.move(point, *move, rng) for move in blocked[:_MAX_REPAIRS])
        return list(filter(None, children))

    def line(self, point: KnobPoint, axis: int, rng: Random) -> list[KnobPoint]:
        others = self.alternatives(axis, point[axis], rng)
        rng.shuffle(others)
        near = self._near[axis](point[axis])
        others.sort(key=lambda other: other not in near)
        return list(filter(None, (self._constraints.move(point, axis, to, rng) for to in others)))

    def step(self, point: KnobPoint, rng: Random, *, repair: bool = True) -> KnobPoint | None:
        if not self.axes:
            return None
        axis = rng.choice(self.axes)
        size = self._knobs[axis].size
        if rng.random() < _NEAR_PROBABILITY and (near := self._near[axis](point[axis])):
            position = rng.choice(near)
        elif self._knobs[axis].continuous:
            position = self._knobs[axis].draw(rng)
        else:
            position = (point[axis] + rng.randrange(1, size)) % size
        if not repair:
            return self._constraints.try_move(point, axis, position)
        return self._constraints.move(point, axis, position, rng)

    def crossover(self, first: KnobPoint, second: KnobPoint, rng: Random) -> KnobPoint | None:
        """Uniform crossover, then repair."""
        child = tuple(map(rng.choice, zip(first, second, strict=True)))
        return self._constraints.repair(child, rng)

    def distance(self, first: KnobPoint, second: KnobPoint) -> float:
        """Hamming distance, in which a knob counts for more if its values are far apart."""
        return sum(
            _knob_distance(self._knobs[axis], first[axis], second[axis])
            for axis in self.axes
            if first[axis] != second[axis]
        )


def _knob_distance(knob: Knob, first: int, second: int) -> float:
    """Two draws from a range always differ, so there only their gap counts."""
    if isinstance(knob, Conditional) and knob.continuous:
        return _knob_distance(knob.inner, first - 1, second - 1) if first and second else 1
    if isinstance(knob, Continuous):
        return 3 * abs(knob.fraction(first) - knob.fraction(second))
    return 1 + abs(first - second) / knob.size


class ConstraintCache:
    """Checks points against a space's constraints, caching the answers, and repairs them."""

    def __init__(self, space: Space, components: Sequence[Component]) -> None:
        self._space = space
        self._axis = {name: axis for axis, name in enumerate(space.knobs)}
        self._component = {self._axis[name]: part for part in components for name in part.names}
        self._by_axis: list[list[_Check]] = [[] for _ in space.knobs]
        self._by_component: defaultdict[Component, list[_Check]] = defaultdict(list)
        for constraint in space.constraints:
            if constraint.names:
                check = self._cached(constraint)
                for name in constraint.names:
                    self._by_axis[self._axis[name]].append(check)
                self._by_component[self._component[self._axis[constraint.names[0]]]].append(check)

    def hold(self, point: KnobPoint) -> bool:
        return all(check(point) for checks in self._by_component.values() for check in checks)

    def restricts(self, axis: int) -> bool:
        """Whether a knob's value counts in any constraint, and not only whether it has one."""
        name = list(self._axis)[axis]
        rules = self._space.constraints
        return any(name in (r.parents if isinstance(r, Activation) else r.names) for r in rules)

    def try_move(self, point: KnobPoint, axis: int, position: int) -> KnobPoint | None:
        """Change one knob of a valid point. Returns None if that breaks a constraint."""
        child = _replaced(point, axis, position)
        for check in self._by_axis[axis]:
            if not check(child):
                return None
        return child

    def move(self, point: KnobPoint, axis: int, position: int, rng: Random) -> KnobPoint | None:
        """Change one knob of a valid point, and others too where the constraints demand it."""
        child = self.try_move(point, axis, position)
        return child or self._repair_around(_replaced(point, axis, position), axis, rng)

    def repair(self, point: KnobPoint, rng: Random) -> KnobPoint | None:
        """A valid point near any point, if one is easily found."""
        for component, checks in self._by_component.items():
            if not all(check(point) for check in checks):
                fixed_axis = self._axis[rng.choice(component.names)]
                if (repaired := self._repair_around(point, fixed_axis, rng)) is None:
                    return None
                point = repaired
        return point

    @functools.cached_property
    def tries_per_sample(self) -> float:
        """What rejection sampling pays for a valid point. Unlike a time, it is reproducible."""
        rng, point = Random(0), [0] * len(self._axis)
        tries = 1.0
        for component, checks in self._by_component.items():
            hits = 0
            for _ in range(_DENSITY_SAMPLES):
                for name in component.names:
                    point[self._axis[name]] = self._space.knobs[name].draw(rng)
                guess = tuple(point)
                hits += all(check(guess) for check in checks)
            tries += _DENSITY_SAMPLES / max(hits, 0.25) - 1
        return tries

    def _repair_around(self, point: KnobPoint, axis: int, rng: Random) -> KnobPoint | None:
        positions = dict(zip(self._axis, point, strict=True))
        repaired = self._component[axis].repair(positions, list(positions)[axis], rng)
        return None if repaired is None else tuple((positions | repaired).values())

    def _cached(self, constraint: Constraint) -> _Check:
        knobs = {name: self._space.knobs[name] for name in constraint.names}
        pick = operator.itemgetter(*(self._axis[name] for name in knobs))

        @functools.lru_cache(maxsize=_CACHE_SIZE // len(self._space.constraints))
        def holds(picked: int | KnobPoint) -> bool:
            pairs = zip(knobs, (picked,) if isinstance(picked, int) else picked, strict=True)
            return constraint.holds({name: knobs[name].value(position) for name, position in pairs})

        return lambda point: holds(pick(point))


def _replaced(point: KnobPoint, axis: int, position: int) -> KnobPoint:
    changed = list(point)
    changed[axis] = position
    return tuple(changed)


class TableSpace(KnobSpace):
    """Only the listed configs, as in a replay. They may be very few of the knobs' product."""

    def __init__(self, space: Space, configs: Sequence[Config]) -> None:
        super().__init__(space)
        self._points = sorted(filter(None, map(self.to_point, configs)))

    def sample(self, n: int, rng: Random) -> list[KnobPoint]:
        return rng.choices(self._points, k=n)

    def walk(self) -> Iterator[KnobPoint]:
        return iter(self._points)
