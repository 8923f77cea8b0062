"""Ways from one valid point of a knob space to others."""

import functools
from collections.abc import Sequence
from random import Random

from aiotune.search.knob_rules import KnobPoint, KnobRules
from aiotune.space.knobs import Knob

_FEW_VALUES = 32
_FAR_VALUES = 8
_MAX_MOVES = 256
_REPAIRS_PER_KNOB, _MAX_REPAIRS = 2, 16
_NEAR_SHARE = 0.5


class KnobMoves:
    def __init__(self, knobs: Sequence[Knob], rules: KnobRules) -> None:
        self._knobs = knobs
        self._rules = rules
        self._near = [functools.lru_cache(maxsize=256)(knob.near) for knob in knobs]
        self.axes: Sequence[int] = [at for at, knob in enumerate(knobs) if knob.size > 1]

    def alternatives(self, at: int, position: int, rng: Random) -> list[int]:
        """A knob's other positions: all, or of many the near ones and a few far ones."""
        size = self._knobs[at].size
        others: Sequence[int] = range(size)
        if size > _FEW_VALUES:
            near = self._near[at](position)
            near = rng.sample(near, _FEW_VALUES) if len(near) > _FEW_VALUES else near
            others = [*near, *(rng.randrange(size) for _ in range(_FAR_VALUES))]
        return [other for other in dict.fromkeys(others) if other != position]

    def neighbours(self, point: KnobPoint, rng: Random) -> list[KnobPoint]:
        """The points that differ in one knob, and a few that had to differ in more."""
        children: list[KnobPoint | None] = []
        blocked = []
        for at in rng.sample(self.axes, len(self.axes)):
            others = self.alternatives(at, point[at], rng)
            moved = {other: self._rules.moved(point, at, other) for other in others}
            children += filter(None, moved.values())
            refused = [(at, other) for other, child in moved.items() if child is None]
            blocked += rng.sample(refused, min(len(refused), _REPAIRS_PER_KNOB))
            if len(children) >= _MAX_MOVES:
                break
        children += (self._rules.forced(point, *move, rng) for move in blocked[:_MAX_REPAIRS])
        return list(filter(None, children))

    def line(self, point: KnobPoint, axis: int, rng: Random) -> list[KnobPoint]:
        others = self.alternatives(axis, point[axis], rng)
        rng.shuffle(others)
        near = self._near[axis](point[axis])
        others.sort(key=lambda other: other not in near)
        return list(filter(None, (self._rules.forced(point, axis, one, rng) for one in others)))

    def step(self, point: KnobPoint, rng: Random) -> KnobPoint | None:
        if not self.axes:
            return None
        at = rng.choice(self.axes)
        size = self._knobs[at].size
        if rng.random() < _NEAR_SHARE and (near := self._near[at](point[at])):
            return self._rules.forced(point, at, rng.choice(near), rng)
        return self._rules.forced(point, at, (point[at] + rng.randrange(1, size)) % size, rng)

    def cross(self, mother: KnobPoint, father: KnobPoint, rng: Random) -> KnobPoint | None:
        return self._rules.mended(tuple(map(rng.choice, zip(mother, father, strict=True))), rng)

    def distance(self, one: KnobPoint, other: KnobPoint) -> float:
        """A knob counts for one if it differs, and for up to two if its values are far apart."""
        return sum(
            1 + abs(one[at] - other[at]) / self._knobs[at].size
            for at in self.axes
            if one[at] != other[at]
        )
