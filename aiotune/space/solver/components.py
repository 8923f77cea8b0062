"""Finds valid points without listing the space.

Knobs that constraints tie together form a connected component, and components are independent. So
ten constraints that each pass one point in ten cost ten small searches, not one among 10^10.

A component tries the cheapest method first: rejection sampling, then a list of all its points,
then sampling by conditions. Only when those fail does it import and set up propagation.
"""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING

from aiotune.core.errors import InputError
from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob
from aiotune.space.solver import backtracking
from aiotune.space.solver.backtracking import Positions as Positions
from aiotune.space.solver.repair import Repairer

if TYPE_CHECKING:
    from aiotune.space.solver.propagation import PropagationSolver

_FIRST_TRIES = 2000  # Rejection sampling ends when its tries run out.
_TRIES_PER_POINT = 500  # Each hit earns this many, so it lasts while 1 point in 500 is valid.
_MAX_SAVED_TRIES = 10_000
_DEAD_ENDS_PER_POINT = 50  # Likewise, each point earns enumeration this much more backtracking.
_SMALL = 4096  # Up to this size, neither a repair nor a walk needs propagation.
_MAX_SIZE_TO_LIST = 10**9  # Up to this size, one brief attempt is made to list every valid point.
_LISTING_STEPS = 40_000
_MAX_SIZE_TO_EXHAUST = 2_000_000  # Up to this size, every point is tried if search finds none.
_CORE_SECONDS, _SECONDS_PER_CHECK = 0.5, 0.12  # For finding which constraints to name.
_MAX_NAMED = 12


class TooSparse(InputError):
    """No valid point was found in time, though one may exist."""


class Component:
    """A connected component of the constraint graph: some knobs, and all their constraints."""

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self.names = tuple(knobs)
        self._knobs = knobs
        self._constraints = constraints
        self._levels = backtracking.order_knobs(knobs, constraints)
        self._size = math.prod(knob.size for knob in knobs.values())
        self._tries_left = _FIRST_TRIES
        self._all_points: list[Positions] | None = None
        self._may_list = self._size <= _MAX_SIZE_TO_LIST
        self._has_points = False

    def walk(self, patience: float) -> Iterator[Positions]:
        """Every valid point, in a fixed order. `patience` bounds the seconds between two points."""
        deadline = time.monotonic() + patience
        for found in self._enumerate():
            if found is not None:
                self._has_points = True
                if found:
                    yield found
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise self.too_sparse(patience)

    def draw(self, rng: Random, patience: float) -> Positions:
        """A random valid point: uniform, unless valid points are too rare to hit by chance."""
        if (found := self.try_draw(rng, patience)) is None:
            raise self.too_sparse(patience)
        return found

    def try_draw(self, rng: Random, patience: float) -> Positions | None:
        """As `draw`, but None if `patience` seconds pass first."""
        if self._all_points:
            return dict(rng.choice(self._all_points))
        deadline = time.monotonic() + patience
        while self._tries_left > 0:
            if (found := backtracking.rejection_sample(self._levels, rng)) is not None:
                self._tries_left = min(self._tries_left + _TRIES_PER_POINT, _MAX_SAVED_TRIES)
                self._has_points = True
                return found
            self._tries_left -= 1
            if self._tries_left % 16 == 0 and time.monotonic() > deadline:
                return None
        if self._may_list:
            self._may_list = False
            self._all_points = backtracking.list_points(self._levels, _LISTING_STEPS, patience / 2)
        if self._all_points is None:
            sampled = backtracking.sample_by_conditions(self._knobs, self._constraints, rng)
            for found in [sampled] if sampled else self._propagation.attempts(rng):
                if found is not None:
                    self._has_points = True
                    return found
                if (left := deadline - time.monotonic()) < 0:
                    return None
                if self._size <= _MAX_SIZE_TO_EXHAUST and self._search_has_failed:
                    self._all_points = backtracking.list_points(self._levels, self._size, left)
                    if self._all_points is None:
                        return None
                    break
        if not self._all_points:
            core = self._unsat_core(lambda satisfiable: satisfiable is False)
            what = "satisfies" if len(core) == 1 else "satisfies, all at once,"
            raise InputError(f"The space is unsatisfiable: no config {what} {_labels(core)}.")
        self._has_points = True
        return dict(rng.choice(self._all_points))

    def repair(self, positions: Mapping[str, int], keep: str, rng: Random) -> Positions | None:
        """A valid point near `positions` with the knob `keep` unchanged, if one is soon found."""
        found = self._repairer.repair(positions, keep, rng)
        if found is None and self._size > _SMALL:
            return self._propagation.nearby(positions, keep, rng)
        return found

    @property
    def looks_unsatisfiable(self) -> bool:
        """Whether a long search has found nothing, and there are too many points to try all."""
        return self._size > _MAX_SIZE_TO_EXHAUST and self._search_has_failed

    def too_sparse(self, seconds: float) -> TooSparse:
        if self._has_points:
            state, config, named = "exhausted", "new config", self._constraints
        else:
            named = self._unsat_core(lambda satisfiable: not satisfiable)
            state, config = "unsatisfiable", "config"
        return TooSparse(
            f"The space looks {state}: a search of {seconds:.2g} s found no {config} that "
            f"satisfies {_labels(named)}. If there is one, narrow the knobs, write the constraint "
            "as an expression, or use split() or divisors(), whose values are valid by "
            "construction."
        )

    @property
    def _search_has_failed(self) -> bool:
        return (
            not self._has_points and self._tries_left <= 0 and self._propagation.has_searched_hard
        )

    @functools.cached_property
    def _repairer(self) -> Repairer:
        return Repairer(self._knobs, self._constraints)

    @functools.cached_property
    def _propagation(self) -> "PropagationSolver":
        from aiotune.space.solver.propagation import PropagationSolver

        return PropagationSolver(self._knobs, self._constraints)

    def _enumerate(self) -> Iterator[Positions | None]:
        """Backtracking, then propagation. None is a dead end, and {} a point given before."""
        dead_ends_left, last = _SMALL, []
        for found in backtracking.backtrack(self._levels):
            if found is not None:
                dead_ends_left, last = dead_ends_left + _DEAD_ENDS_PER_POINT, list(found.values())
            elif (dead_ends_left := dead_ends_left - 1) < 0:
                break
            yield found
        else:
            return
        for found in self._propagation.walk():
            is_old = found and [found[level.name] for level in self._levels] <= last
            yield {} if is_old else found

    def _unsat_core(self, still_empty: Callable[[bool | None], bool]) -> list[Constraint]:
        """The constraints that clash, by deletion-based minimisation: drop chunks, halves first."""
        deadline = time.monotonic() + _CORE_SECONDS
        core = list(self._constraints)
        chunks = [core[: len(core) // 2], core[len(core) // 2 :]]
        while chunks and time.monotonic() < deadline:
            chunk = chunks.pop()
            rest = [constraint for constraint in core if constraint not in chunk]
            if chunk and rest and still_empty(self._satisfiable(rest)):
                core = rest
            elif len(chunk) > 1:
                chunks += [chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]]
        return core

    def _satisfiable(self, constraints: Sequence[Constraint]) -> bool | None:
        """Whether some of the constraints can all hold. None if a brief search does not tell."""
        parts = [(knobs, own) for knobs, own in _partition(self._knobs, constraints) if own]
        return self._propagation.satisfiable(parts, _SECONDS_PER_CHECK)


def components(knobs: Mapping[str, Knob], constraints: Iterable[Constraint]) -> list[Component]:
    """The independent parts of a space, in the order of their first knobs."""
    return [Component(*part) for part in _partition(knobs, list(constraints))]


def walk(parts: Sequence[Component], patience: float) -> Iterator[Positions]:
    """Every valid point of a whole space: the product of the parts, the last varying fastest."""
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


def _labels(constraints: Sequence[Constraint]) -> str:
    labels = [constraint.label for constraint in constraints[:_MAX_NAMED]]
    if len(constraints) > _MAX_NAMED:
        labels.append(f"{len(constraints) - _MAX_NAMED} more")
    return " and ".join(labels)
