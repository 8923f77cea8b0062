"""Repairs a point that one move has made invalid, by changing few other knobs."""

from collections.abc import Mapping, Sequence
from random import Random

from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Conditional, Knob

_BASE_TESTS = 160  # With the next, how many constraint evaluations one repair may take.
_TESTS_PER_CONSTRAINT = 8
_CANDIDATES = 24  # About how many values are tried for one knob.


class Repairer:
    """Min-conflicts search: satisfies a violated constraint by moving one of its knobs, and so on.

    Each knob moves at most once, so a later step cannot undo an earlier one.
    """

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self._knobs, self._constraints = knobs, constraints
        self._readers = {key: [test for test in constraints if key in test.names] for key in knobs}

    def repair(self, given: Mapping[str, int], keep: str, rng: Random) -> dict[str, int] | None:
        knobs = self._knobs
        positions = {name: given[name] for name in knobs}
        values = {name: knob.value(positions[name]) for name, knob in knobs.items()}
        violated = [test for test in self._constraints if not test.holds(values)]
        fixed = {keep}
        budget = _BASE_TESTS + _TESTS_PER_CONSTRAINT * len(self._constraints)
        while violated:
            target = violated[0]
            movable = [name for name in target.names if name not in fixed]
            rng.shuffle(movable)
            best: tuple[str, int, list[Constraint]] | None = None
            moves = ((n, to) for n in movable for to in _candidates(knobs[n], positions[n], rng))
            for name, position in moves:
                if (budget := budget - 1) < 0:
                    break
                moved = values | {name: knobs[name].value(position)}
                if not target.holds(moved):
                    continue
                readers = self._readers[name]
                budget -= len(readers) - 1
                left = [test for test in violated if name not in test.names]
                left += [test for test in readers if test is not target and not test.holds(moved)]
                if best is None or len(left) < len(best[2]):
                    best = name, position, left
                if len(left) < len(violated):
                    break
            if best is None:
                return None
            name, position, violated = best
            positions[name], values[name] = position, knobs[name].value(position)
            fixed.add(name)
        return positions


def _candidates(knob: Knob, current: int, rng: Random) -> list[int]:
    """Other positions of a knob to try, the most like `current` first."""
    if isinstance(knob, Conditional) and not current:
        # A knob that has just become active has no value to stay close to.
        if knob.size <= _CANDIDATES:
            return rng.sample(range(1, knob.size), knob.size - 1)
        return [1 + knob.inner.draw(rng) for _ in range(_CANDIDATES)]
    if knob.size <= _CANDIDATES:
        tie_break = rng.choice((-0.25, 0.25))
        return sorted(range(knob.size), key=lambda other: abs(other - current + tie_break))[1:]
    far = [knob.draw(rng) for _ in range(_CANDIDATES // 3)]
    return [0] * isinstance(knob, Conditional) + knob.near(current)[:_CANDIDATES] + far
