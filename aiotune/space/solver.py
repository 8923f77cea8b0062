"""Finds valid points without listing the space.

Knobs that constraints tie together form a group, and groups are independent. So ten constraints
that each pass one point in ten cost ten small searches, not one among 10^10.
"""

import functools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from aiotune.errors import InputError
from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob
from aiotune.space.repair import Mender

Positions = dict[str, int]

_REJECTION_TRIES = 200
_FIRST_DIVE_STEPS = 64
_LARGEST_KEPT = 4096


class TooSparse(InputError):
    """No valid point was found in time, though one may exist."""


@dataclass
class _Level:
    name: str
    knob: Knob
    due: list[Constraint]
    """The constraints whose last knob this is."""


class Group:
    """Some knobs, and all the constraints that read them."""

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self.names = tuple(knobs)
        self._knobs = knobs
        self._constraints = constraints
        self._levels = _order(knobs, constraints)
        self._size = math.prod(knob.size for knob in knobs.values())
        self._rejection_credit = _REJECTION_TRIES * 5
        self._kept: list[Positions] | None = None

    def walk(self, patience: float) -> Iterator[Positions]:
        """Every valid point, in order. `patience` bounds the seconds between two points."""
        deadline = time.monotonic() + patience
        for found in self._descend(None):
            if found is not None:
                yield found
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise self._too_sparse(patience)

    def draw(self, rng: Random, patience: float) -> Positions:
        """A random valid point: uniform, unless valid points are too rare to hit by chance."""
        if self._kept:
            return rng.choice(self._kept)
        while self._rejection_credit > 0:
            if (found := self._guess(rng)) is not None:
                self._rejection_credit = min(self._rejection_credit + _REJECTION_TRIES, 2000)
                return found
            self._rejection_credit -= 1
        found = self.dive(rng, patience)
        if self._size <= _LARGEST_KEPT:
            self._kept = list(self.walk(patience))
        return found

    def dive(self, rng: Random, patience: float) -> Positions:
        """Backtrack in random order, restarting so that one bad early choice costs little."""
        deadline = time.monotonic() + patience
        allowance = float(_FIRST_DIVE_STEPS)
        while True:
            for steps, found in enumerate(self._descend(rng)):
                if found is not None:
                    return found
                if time.monotonic() > deadline:
                    raise self._too_sparse(patience)
                if steps > allowance:
                    break
            else:
                raise InputError(self._blame(patience))
            allowance *= 1.5

    def repair(self, positions: Mapping[str, int], keep: str, rng: Random) -> Positions | None:
        """A valid point like `positions`, with the same `keep`, if a few steps find one."""
        return self._mender.mend(positions, keep, rng)

    @functools.cached_property
    def _mender(self) -> Mender:
        return Mender(self._knobs, self._constraints)

    def _guess(self, rng: Random) -> Positions | None:
        positions: Positions = {}
        values: dict[str, Any] = {}
        for level in self._levels:
            positions[level.name] = position = rng.randrange(level.knob.size)
            if self._constraints:
                values[level.name] = level.knob.value(position)
                for constraint in level.due:
                    if not constraint.holds(values):
                        return None
        return positions

    def _descend(self, rng: Random | None) -> Iterator[Positions | None]:
        """Depth-first search. Yields None at each dead end, so that callers can bound the work."""
        positions: Positions = {}
        values: dict[str, Any] = {}
        stack = [_choices(self._levels[0].knob.size, rng)]
        while stack:
            position = next(stack[-1], None)
            if position is None:
                stack.pop()
                continue
            level = self._levels[len(stack) - 1]
            positions[level.name], values[level.name] = position, level.knob.value(position)
            if not all(constraint.holds(values) for constraint in level.due):
                yield None
            elif len(stack) == len(self._levels):
                yield dict(positions)
            else:
                stack.append(_choices(self._levels[len(stack)].knob.size, rng))

    def _blame(self, patience: float) -> str:
        """Drop each constraint that the contradiction survives without; name the rest."""
        culprits = list(self._constraints)
        for constraint in self._constraints:
            rest = [other for other in culprits if other is not constraint]
            share = patience / len(self._constraints)
            if any(group._is_empty(share) for group in groups(self._knobs, rest)):
                culprits = rest
        what = "satisfies" if len(culprits) == 1 else "satisfies, all at once,"
        return f"The space is unsatisfiable: no config {what} {_labels(culprits)}."

    def _is_empty(self, patience: float) -> bool:
        try:
            return next(self.walk(patience), None) is None
        except TooSparse:
            return False

    def _too_sparse(self, patience: float) -> TooSparse:
        return TooSparse(
            f"The space looks unsatisfiable: a search of {patience:g} s found no new config that "
            f"satisfies {_labels(self._constraints)}. Narrow the knobs, or use split() or "
            "divisors(), whose values are valid by construction."
        )


def groups(knobs: Mapping[str, Knob], constraints: Iterable[Constraint]) -> list[Group]:
    """The independent parts of a space, in the order of their first knobs."""
    constraints = list(constraints)
    tied = {name: {name} for name in knobs}
    for constraint in constraints:
        merged = set().union(*(tied[name] for name in constraint.names))
        tied.update(dict.fromkeys(merged, merged))
    distinct = {id(names): names for names in tied.values()}.values()
    return [
        Group(
            {name: knob for name, knob in knobs.items() if name in names},
            [constraint for constraint in constraints if names.intersection(constraint.names)],
        )
        for names in distinct
    ]


def walk(parts: Sequence[Group], patience: float) -> Iterator[Positions]:
    """Every valid point of a whole space, like an odometer: the last group turns fastest."""
    walks = [part.walk(patience) for part in parts]
    positions: Positions = {}
    for points in walks:
        if (first := next(points, None)) is None:
            return
        positions |= first
    while True:
        yield dict(positions)
        for at in reversed(range(len(parts))):
            if (following := next(walks[at], None)) is not None:
                positions |= following
                break
            walks[at] = parts[at].walk(patience)
            positions |= next(walks[at])
        else:
            return


def _order(knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> list[_Level]:
    """Bind first the knobs of whichever constraint can be tested soonest."""
    levels: dict[str, _Level] = {}
    waiting = list(constraints)

    def unbound(constraint: Constraint) -> list[str]:
        return [name for name in knobs if name in constraint.names and name not in levels]

    while waiting:
        constraint = min(waiting, key=lambda one: math.prod(knobs[n].size for n in unbound(one)))
        levels |= {name: _Level(name, knobs[name], []) for name in unbound(constraint)}
        last = next(level for level in reversed(levels.values()) if level.name in constraint.names)
        last.due.append(constraint)
        waiting.remove(constraint)
    free = [_Level(name, knob, []) for name, knob in knobs.items() if name not in levels]
    return [*levels.values(), *free]


def _choices(size: int, rng: Random | None) -> Iterator[int]:
    """Each position once. A stride coprime to the size shuffles them without a list."""
    if rng is None:
        return iter(range(size))
    start, stride = rng.randrange(size), rng.randrange(size)
    while math.gcd(stride, size) != 1:
        stride += 1
    return ((start + step * stride) % size for step in range(size))


def _labels(constraints: Iterable[Constraint]) -> str:
    return " and ".join(constraint.label for constraint in constraints)
