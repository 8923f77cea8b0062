"""Plain guessing and backtracking, which are the quickest way through an ordinary space."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob

Positions = dict[str, int]


@dataclass
class Level:
    name: str
    knob: Knob
    due: list[Constraint]
    """The constraints whose last knob this is."""


def guess(levels: Sequence[Level], rng: Random) -> Positions | None:
    """A uniformly random point, if it happens to be valid."""
    positions: Positions = {}
    values: dict[str, Any] = {}
    constrained = levels[-1].due
    for level in levels:
        positions[level.name] = position = rng.randrange(level.knob.size)
        if constrained:
            values[level.name] = level.knob.value(position)
            for constraint in level.due:
                if not constraint.holds(values):
                    return None
    return positions


def descend(levels: Sequence[Level], rng: Random | None = None) -> Iterator[Positions | None]:
    """Valid points, in order or at random, and None at each dead end, to bound the work by."""
    positions: Positions = {}
    values: dict[str, Any] = {}
    stack = [_choices(levels[0].knob.size, rng)]
    while stack:
        position = next(stack[-1], None)
        if position is None:
            stack.pop()
            continue
        level = levels[len(stack) - 1]
        positions[level.name], values[level.name] = position, level.knob.value(position)
        if not all(constraint.holds(values) for constraint in level.due):
            yield None
        elif len(stack) == len(levels):
            yield dict(positions)
        else:
            stack.append(_choices(levels[len(stack)].knob.size, rng))


def list_points(levels: Sequence[Level], most: int, seconds: float) -> list[Positions] | None:
    """Every valid point, if `most` steps find them all. Draws from a list are uniform and free."""
    deadline = time.monotonic() + seconds
    points = []
    for steps, found in enumerate(descend(levels)):
        if steps >= most or time.monotonic() > deadline:
            return None
        if found is not None:
            points.append(found)
    return points


def order(knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> list[Level]:
    """Bind first the knobs of whichever constraint can be tested soonest."""
    levels: dict[str, Level] = {}
    rank = {name: at for at, name in enumerate(knobs)}
    waiting = {one: sorted(one.names, key=rank.__getitem__) for one in constraints}
    while waiting:
        constraint = min(waiting, key=lambda one: math.prod(knobs[n].size for n in waiting[one]))
        if unbound := waiting.pop(constraint):
            levels |= {name: Level(name, knobs[name], []) for name in unbound}
            waiting = {one: [n for n in names if n not in levels] for one, names in waiting.items()}
        last = next(level for level in reversed(levels.values()) if level.name in constraint.names)
        last.due.append(constraint)
    free = [Level(name, knob, []) for name, knob in knobs.items() if name not in levels]
    return [*free, *levels.values()]


def _choices(size: int, rng: Random | None) -> Iterator[int]:
    """Each position once. A stride coprime to the size shuffles them without a list."""
    if rng is None:
        return iter(range(size))
    start, stride = rng.randrange(size), rng.randrange(size)
    while math.gcd(stride, size) != 1:
        stride += 1
    return ((start + step * stride) % size for step in range(size))
