"""A space's constraints, asked about points and with the answers remembered."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from random import Random

from aiotune.space.constraint import Constraint
from aiotune.space.solver.components import Component
from aiotune.space.space import Space

KnobPoint = tuple[int, ...]
"""The position of each knob's value."""

_Test = Callable[[KnobPoint], bool]

_REMEMBERED = 2**17
_PROBES = 200


class KnobRules:
    def __init__(self, space: Space, groups: Sequence[Component]) -> None:
        self._space = space
        self._index = {name: at for at, name in enumerate(space.knobs)}
        self._group_of = {self._index[name]: group for group in groups for name in group.names}
        self._readers: list[list[_Test]] = [[] for _ in space.knobs]
        self._tests_of: defaultdict[Component, list[_Test]] = defaultdict(list)
        for constraint in space.constraints:
            if constraint.names:
                test = self._remembering(constraint)
                for name in constraint.names:
                    self._readers[self._index[name]].append(test)
                self._tests_of[self._group_of[self._index[constraint.names[0]]]].append(test)

    def hold(self, point: KnobPoint) -> bool:
        return all(test(point) for tests in self._tests_of.values() for test in tests)

    def moved(self, point: KnobPoint, at: int, position: int) -> KnobPoint | None:
        """A valid point with one knob changed, if it is still valid."""
        child = _with(point, at, position)
        for test in self._readers[at]:
            if not test(child):
                return None
        return child

    def forced(self, point: KnobPoint, at: int, position: int, rng: Random) -> KnobPoint | None:
        """A valid point with one knob changed, and others too where the constraints demand it."""
        return self.moved(point, at, position) or self._repair(_with(point, at, position), at, rng)

    def mended(self, point: KnobPoint, rng: Random) -> KnobPoint | None:
        """A valid point near any point, if one is easily found."""
        for group, tests in self._tests_of.items():
            if not all(test(point) for test in tests):
                keep = self._index[rng.choice(group.names)]
                if (repaired := self._repair(point, keep, rng)) is None:
                    return None
                point = repaired
        return point

    @functools.cached_property
    def guesses_per_draw(self) -> float:
        """What a random valid point costs. Unlike a time, this is the same in every run."""
        rng, point = Random(0), [0] * len(self._index)
        guesses = 1.0
        for group, tests in self._tests_of.items():
            hits = 0
            for _ in range(_PROBES):
                for name in group.names:
                    point[self._index[name]] = rng.randrange(self._space.knobs[name].size)
                guess = tuple(point)
                hits += all(test(guess) for test in tests)
            guesses += _PROBES / max(hits, 0.25) - 1
        return guesses

    def _repair(self, point: KnobPoint, keep: int, rng: Random) -> KnobPoint | None:
        positions = dict(zip(self._index, point, strict=True))
        repaired = self._group_of[keep].repair(positions, list(positions)[keep], rng)
        return None if repaired is None else tuple((positions | repaired).values())

    def _remembering(self, constraint: Constraint) -> _Test:
        knobs = {name: self._space.knobs[name] for name in constraint.names}
        pick = operator.itemgetter(*(self._index[name] for name in knobs))

        @functools.lru_cache(maxsize=_REMEMBERED // len(self._space.constraints))
        def holds(picked: int | KnobPoint) -> bool:
            pairs = zip(knobs, (picked,) if isinstance(picked, int) else picked, strict=True)
            return constraint.holds({name: knobs[name].value(at) for name, at in pairs})

        return lambda point: holds(pick(point))


def _with(point: KnobPoint, at: int, position: int) -> KnobPoint:
    changed = list(point)
    changed[at] = position
    return tuple(changed)
