"""A space's constraints, asked about points and with the answers remembered."""

import functools
import operator
from collections.abc import Callable, Sequence
from random import Random

from aiotune.space.constraint import Constraint
from aiotune.space.solver import Group
from aiotune.space.space import Space

KnobPoint = tuple[int, ...]
"""The position of each knob's value."""

_REMEMBERED = 2**17
_PROBES = 200


class KnobRules:
    def __init__(self, space: Space, groups: Sequence[Group]) -> None:
        self._space = space
        self._groups = groups
        self._index = {name: at for at, name in enumerate(space.knobs)}
        self._group_of = {self._index[name]: group for group in groups for name in group.names}
        self._readers: list[list[Callable[[KnobPoint], bool]]] = [[] for _ in space.knobs]
        self._tests = []
        for constraint in space.constraints:
            if constraint.names:
                self._tests.append(test := self._remembering(constraint))
                for name in constraint.names:
                    self._readers[self._index[name]].append(test)

    def hold(self, point: KnobPoint) -> bool:
        return all(test(point) for test in self._tests)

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
        for group in self._groups:
            members = [self._index[name] for name in group.names]
            if not all(test(point) for at in members for test in self._readers[at]):
                if (repaired := self._repair(point, rng.choice(members), rng)) is None:
                    return None
                point = repaired
        return point

    @functools.cached_property
    def guesses_per_draw(self) -> float:
        """What a random valid point costs. Unlike a time, this is the same in every run."""
        rng, point = Random(0), [0] * len(self._index)
        sizes = [knob.size for knob in self._space.knobs.values()]
        guesses = 1.0
        for group in self._groups:
            members = [self._index[name] for name in group.names]
            if tests := dict.fromkeys(test for at in members for test in self._readers[at]):
                hits = 0
                for _ in range(_PROBES):
                    for at in members:
                        point[at] = rng.randrange(sizes[at])
                    guess = tuple(point)
                    hits += all(test(guess) for test in tests)
                guesses += _PROBES / max(hits, 0.25) - 1
        return guesses

    def _repair(self, point: KnobPoint, keep: int, rng: Random) -> KnobPoint | None:
        positions = dict(zip(self._index, point, strict=True))
        repaired = self._group_of[keep].repair(positions, list(positions)[keep], rng)
        return None if repaired is None else tuple((positions | repaired).values())

    def _remembering(self, constraint: Constraint) -> Callable[[KnobPoint], bool]:
        knobs = {name: self._space.knobs[name] for name in constraint.names}
        pick = operator.itemgetter(*(self._index[name] for name in knobs))

        @functools.lru_cache(maxsize=_REMEMBERED // len(self._space.constraints))
        def holds(picked: int | KnobPoint) -> bool:
            pairs = zip(knobs, (picked,) if isinstance(picked, int) else picked, strict=True)
            return constraint.holds({name: knobs[name].value(at) for name, at in pairs})

        return lambda point: holds(pick(point))


def _with(point: KnobPoint, at: int, position: int) -> KnobPoint:
    return (*point[:at], position, *point[at + 1 :])
