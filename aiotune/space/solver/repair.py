"""Mends a point that one move has made invalid, by changing few other knobs."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random

from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Conditional, Knob

_TESTS = 160
_TESTS_PER_CONSTRAINT = 8
_CANDIDATES = 24


class Mender:
    """Takes a broken constraint, moves one of its knobs so that it holds, and goes on.

    Each knob moves at most once, so a later step cannot undo an earlier one.
    """

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self._knobs, self._constraints = knobs, constraints
        self._readers = {name: [one for one in constraints if name in one.names] for name in knobs}

    def mend(self, given: Mapping[str, int], keep: str, rng: Random) -> dict[str, int] | None:
        positions = {name: given[name] for name in self._knobs}
        values = {name: knob.value(positions[name]) for name, knob in self._knobs.items()}
        broken = [one for one in self._constraints if not one.holds(values)]
        settled = {keep}
        tests = _TESTS + _TESTS_PER_CONSTRAINT * len(self._constraints)
        while broken:
            target = broken[0]
            movable = [name for name in target.names if name not in settled]
            rng.shuffle(movable)
            best: tuple[str, int, list[Constraint]] | None = None
            for name, position in self._moves(movable, positions, rng):
                if (tests := tests - 1) < 0:
                    break
                moved = values | {name: self._knobs[name].value(position)}
                if not target.holds(moved):
                    continue
                readers = self._readers[name]
                tests -= len(readers) - 1
                left = [one for one in broken if name not in one.names]
                left += [one for one in readers if one is not target and not one.holds(moved)]
                if best is None or len(left) < len(best[2]):
                    best = name, position, left
                if len(left) < len(broken):
                    break
            if best is None:
                return None
            name, position, broken = best
            positions[name], values[name] = position, self._knobs[name].value(position)
            settled.add(name)
        return positions

    def _moves(
        self, names: Sequence[str], positions: Mapping[str, int], rng: Random
    ) -> Iterator[tuple[str, int]]:
        for name in names:
            for position in _candidates(self._knobs[name], positions[name], rng):
                yield name, position


def _candidates(knob: Knob, current: int, rng: Random) -> list[int]:
    """Other positions, the most alike first."""
    conditional = isinstance(knob, Conditional)
    if conditional and not current:
        # A knob that has just become active has no value to stay close to.
        if knob.size <= _CANDIDATES:
            return rng.sample(range(1, knob.size), knob.size - 1)
        return [rng.randrange(1, knob.size) for _ in range(_CANDIDATES)]
    if knob.size <= _CANDIDATES:
        lean = rng.choice((-0.25, 0.25))
        return sorted(range(knob.size), key=lambda other: abs(other - current + lean))[1:]
    far = [rng.randrange(knob.size) for _ in range(_CANDIDATES // 3)]
    return [0] * conditional + knob.near(current)[:_CANDIDATES] + far
