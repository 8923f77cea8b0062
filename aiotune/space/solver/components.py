"""Finds valid points without listing the space.

Knobs that constraints tie together form a group, and groups are independent. So ten constraints
that each pass one point in ten cost ten small searches, not one among 10^10.

A group starts with plain guessing and backtracking. Only when those keep failing does it import
and set up propagation.
"""

import functools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING

from aiotune.core.errors import InputError
from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob
from aiotune.space.solver import unsat_core
from aiotune.space.solver.backtracking import Positions as Positions
from aiotune.space.solver.backtracking import descend, guess, list_points, order
from aiotune.space.solver.conditional_sampler import BranchGuesser
from aiotune.space.solver.repair import Mender

if TYPE_CHECKING:
    from aiotune.space.solver.propagator import Propagator

_FIRST_GUESSES = 2000
_GUESSES_PER_POINT = 500
_MAX_SAVED_GUESSES = 10_000
_DEAD_ENDS_PER_POINT = 50
_SMALL = 4096
_LARGEST_LISTED = 10**9
_LISTING_STEPS = 40_000
_EXHAUSTIBLE = 2_000_000


class TooSparse(InputError):
    """No valid point was found in time, though one may exist."""


class Component:
    """Some knobs, and all the constraints that read them."""

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self.names = tuple(knobs)
        self._knobs = knobs
        self._constraints = constraints
        self._levels = order(knobs, constraints)
        self._size = math.prod(knob.size for knob in knobs.values())
        self._guesses = _FIRST_GUESSES
        self._kept: list[Positions] | None = None
        self._may_list = self._size <= _LARGEST_LISTED
        self._has_points = False

    def walk(self, patience: float) -> Iterator[Positions]:
        """Every valid point, in a fixed order. `patience` bounds the seconds between two points."""
        deadline = time.monotonic() + patience
        for found in self._every_point():
            if found is not None:
                self._has_points = True
                if found:
                    yield found
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise self.too_sparse(patience)

    def draw(self, rng: Random, patience: float) -> Positions:
        """A random valid point: uniform, unless valid points are too rare to hit by chance."""
        if (found := self.seek(rng, patience)) is None:
            raise self.too_sparse(patience)
        return found

    def seek(self, rng: Random, patience: float) -> Positions | None:
        """As `draw`, but None if time runs out."""
        if self._kept:
            return dict(rng.choice(self._kept))
        deadline = time.monotonic() + patience
        while self._guesses > 0:
            if (found := guess(self._levels, rng)) is not None:
                self._guesses = min(self._guesses + _GUESSES_PER_POINT, _MAX_SAVED_GUESSES)
                self._has_points = True
                return found
            self._guesses -= 1
            if self._guesses % 16 == 0 and time.monotonic() > deadline:
                return None
        if self._may_list:
            self._may_list = False
            self._kept = list_points(self._levels, _LISTING_STEPS, patience / 2)
        if self._kept is None:
            branch = [found] if (found := self._branches.guess(rng)) else None
            for found in branch or self._propagator.attempts(rng):
                if found is not None:
                    self._has_points = True
                    return found
                if (left := deadline - time.monotonic()) < 0:
                    return None
                if self._size <= _EXHAUSTIBLE and self._is_fruitless:
                    self._kept = list_points(self._levels, self._size, left)
                    if self._kept is None:
                        return None
                    break
        if not self._kept:
            raise InputError(unsat_core.proven_empty(self._constraints, self._probe))
        self._has_points = True
        return dict(rng.choice(self._kept))

    def repair(self, positions: Mapping[str, int], keep: str, rng: Random) -> Positions | None:
        """A valid point like `positions`, with the same `keep`, if a few steps find one."""
        found = self._mender.mend(positions, keep, rng)
        if found is None and self._size > _SMALL:
            return self._propagator.nearby(positions, keep, rng)
        return found

    @property
    def looks_hopeless(self) -> bool:
        """Whether much search has found nothing, and more could not try every point either."""
        return self._size > _EXHAUSTIBLE and self._is_fruitless

    def too_sparse(self, seconds: float) -> TooSparse:
        if self._has_points:
            return TooSparse(unsat_core.no_more_found(self._constraints, seconds))
        return TooSparse(unsat_core.seemingly_empty(self._constraints, self._probe, seconds))

    @property
    def _is_fruitless(self) -> bool:
        return not self._has_points and self._guesses <= 0 and self._propagator.has_searched_hard

    @functools.cached_property
    def _branches(self) -> BranchGuesser:
        return BranchGuesser(self._knobs, self._constraints)

    @functools.cached_property
    def _mender(self) -> Mender:
        return Mender(self._knobs, self._constraints)

    @functools.cached_property
    def _propagator(self) -> "Propagator":
        from aiotune.space.solver.propagator import Propagator

        return Propagator(self._knobs, self._constraints)

    def _every_point(self) -> Iterator[Positions | None]:
        """None is a dead end, and an empty dict a point that was given before."""
        credit, last = _SMALL, []
        for found in descend(self._levels):
            if found is not None:
                credit, last = credit + _DEAD_ENDS_PER_POINT, list(found.values())
            elif (credit := credit - 1) < 0:
                break
            yield found
        else:
            return
        for found in self._propagator.walk():
            is_old = found and [found[level.name] for level in self._levels] <= last
            yield {} if is_old else found

    def _probe(self, constraints: Sequence[Constraint], seconds: float) -> bool | None:
        parts = [part for part in _partition(self._knobs, constraints) if part[1]]
        return self._propagator.satisfiable(parts, seconds)


def components(knobs: Mapping[str, Knob], constraints: Iterable[Constraint]) -> list[Component]:
    """The independent parts of a space, in the order of their first knobs."""
    return [Component(*part) for part in _partition(knobs, list(constraints))]


def walk(parts: Sequence[Component], patience: float) -> Iterator[Positions]:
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


def _partition(
    knobs: Mapping[str, Knob], constraints: Sequence[Constraint]
) -> Iterator[tuple[dict[str, Knob], list[Constraint]]]:
    tied = {name: {name} for name in knobs}
    for constraint in constraints:
        merged = set().union(*(tied[name] for name in constraint.names))
        tied.update(dict.fromkeys(merged, merged))
    for names in {id(names): names for names in tied.values()}.values():
        own = [constraint for constraint in constraints if names.intersection(constraint.names)]
        yield {name: knob for name, knob in knobs.items() if name in names}, own
