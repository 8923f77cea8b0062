"""Rejection sampling and plain backtracking: the quickest methods for an ordinary space."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from aiotune.space.constraint import Activation, Constraint
from aiotune.space.knobs import Conditional, Knob

Positions = dict[str, int]
"""A point: the position of each knob's value, by the knob's name."""

_TRIES_PER_BRANCH = 40


@dataclass
class SearchLevel:
    name: str
    knob: Knob
    checks: list[Constraint]
    """The constraints that can be tested as soon as this knob has a value."""


def rejection_sample(levels: Sequence[SearchLevel], rng: Random) -> Positions | None:
    """A uniformly random point, if it happens to be valid."""
    positions: Positions = {}
    values: dict[str, Any] = {}
    constrained = levels[-1].checks
    for level in levels:
        positions[level.name] = position = level.knob.draw(rng)
        if constrained:
            values[level.name] = level.knob.value(position)
            for constraint in level.checks:
                if not constraint.holds(values):
                    return None
    return positions


def backtrack(
    levels: Sequence[SearchLevel], rng: Random | None = None
) -> Iterator[Positions | None]:
    """Valid points depth first, in order or (with `rng`) at random, and None at each dead end."""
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
        if not all(constraint.holds(values) for constraint in level.checks):
            yield None
        elif len(stack) == len(levels):
            yield dict(positions)
        else:
            stack.append(_choices(levels[len(stack)].knob.size, rng))


def list_points(
    levels: Sequence[SearchLevel], max_steps: int, seconds: float
) -> list[Positions] | None:
    """Every valid point, or None past either limit. Draws from a list are uniform and free."""
    deadline = time.monotonic() + seconds
    points = []
    for steps, found in enumerate(backtrack(levels)):
        if steps >= max_steps or time.monotonic() > deadline:
            return None
        if found is not None:
            points.append(found)
    return points


def order_knobs(knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> list[SearchLevel]:
    """A static ordering: next come the knobs of whichever constraint can be tested soonest."""
    levels: dict[str, SearchLevel] = {}
    rank = {name: at for at, name in enumerate(knobs)}
    waiting = {test: sorted(test.names, key=rank.__getitem__) for test in constraints}
    while waiting:
        constraint = min(waiting, key=lambda test: math.prod(knobs[n].size for n in waiting[test]))
        if unbound := waiting.pop(constraint):
            levels |= {name: SearchLevel(name, knobs[name], []) for name in unbound}
            waiting = {test: [n for n in waiting[test] if n not in levels] for test in waiting}
        last = next(level for level in reversed(levels.values()) if level.name in constraint.names)
        last.checks.append(constraint)
    free = [SearchLevel(name, knob, []) for name, knob in knobs.items() if name not in levels]
    return [*free, *levels.values()]


def sample_by_conditions(
    knobs: Mapping[str, Knob], constraints: Sequence[Constraint], rng: Random
) -> Positions | None:
    """Samples conditional knobs, where rejection sampling seldom gets every None right.

    It picks a branch (values for the knobs that conditions read), then retries only the others.
    Were it to leave the branch, one whose valid points are rare would never be drawn.
    """
    if not (activations := [test for test in constraints if isinstance(test, Activation)]):
        return None
    others = [test for test in constraints if not isinstance(test, Activation)]
    parents = {name for activation in activations for name in activation.parents}
    positions = {name: _active_position(knob, rng) for name, knob in knobs.items()}
    values = {name: knob.value(positions[name]) for name, knob in knobs.items()}
    free = [name for name in knobs if name not in parents]
    for activation in activations:
        if not activation.holds(values):
            positions[activation.knob], values[activation.knob] = 0, None
            free = [name for name in free if name != activation.knob]
    for _ in range(_TRIES_PER_BRANCH):
        if all(constraint.holds(values) for constraint in others):
            return positions
        for name in free:
            positions[name] = _active_position(knobs[name], rng)
            values[name] = knobs[name].value(positions[name])
    return None


def _active_position(knob: Knob, rng: Random) -> int:
    return 1 + knob.inner.draw(rng) if isinstance(knob, Conditional) else knob.draw(rng)


def _choices(size: int, rng: Random | None) -> Iterator[int]:
    """Each position once. A stride coprime to the size shuffles them without a list."""
    if rng is None:
        return iter(range(size))
    start, stride = rng.randrange(size), rng.randrange(size)
    while math.gcd(stride, size) != 1:
        stride += 1
    return ((start + step * stride) % size for step in range(size))
