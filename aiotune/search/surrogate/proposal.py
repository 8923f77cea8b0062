"""Searches a knob space for the points that an `OutcomeModel` scores best.

Discrete knobs move between neighbours, and continuous ones up the score's gradient. The effort is
counted in steps, never in seconds, so that a search can be repeated exactly.
"""

import heapq
from collections.abc import Iterable, Sequence
from random import Random

import numpy as np

from aiotune.search.knob_space import KnobPoint, KnobSpace
from aiotune.search.protocols import Point
from aiotune.search.strategies.base import affordable_sample
from aiotune.search.surrogate.ascent import ascend
from aiotune.search.surrogate.gp import Array
from aiotune.search.surrogate.outcome_model import OutcomeModel
from aiotune.space.continuous import Continuous
from aiotune.space.knobs import Conditional

_RANDOM_POINTS, _RANDOM_STARTS = 128, 3
_ROUNDS = 2  # Of discrete moves from the best point, each followed by an ascent.
_MAX_AXES = 32  # Of more continuous knobs, a random few ascend at once.
_MIN_LEVELS = 33  # A range of fewer whole numbers moves only between neighbours.


class ProposalSearch:
    def __init__(
        self, space: KnobSpace, model: OutcomeModel, known: set[Point], rng: Random
    ) -> None:
        self._space, self._model, self._known, self._rng = space, model, known, rng
        self._scores: dict[KnobPoint, float] = {}
        knobs = list(space.knobs.values())
        axes = [axis for axis in space.encoder.fraction_columns if knobs[axis].size >= _MIN_LEVELS]
        self._ranges: dict[int, tuple[Continuous, int]] = {}
        """For each knob that ascends, its range and the position of that range's first value."""
        for axis in rng.sample(axes, min(len(axes), _MAX_AXES)):
            knob = knobs[axis]
            inner = knob.inner if isinstance(knob, Conditional) else knob
            assert isinstance(inner, Continuous)
            self._ranges[axis] = inner, knob.size - inner.size

    def search(self, parents: Sequence[KnobPoint], seeds: Sequence[KnobPoint]) -> None:
        """Start from the neighbours of `parents`, from `seeds` and from random points."""
        space, rng = self._space, self._rng
        starts = self.best(1, seeds)
        starts += self.best(_RANDOM_STARTS, affordable_sample(space, _RANDOM_POINTS, rng))
        for parent in parents:
            starts += self.best(1, space.moves.neighbours(parent, rng))
        self._ascend(starts)
        for _ in range(_ROUNDS):
            leaders = self.best(1 if self._ranges else 3)
            if self.best(1, space.mutate(leaders, rng)) != self.best(1):
                break
            self._ascend(self.best(1))

    def best(self, n: int, among: Iterable[Point] | None = None) -> list[KnobPoint]:
        """The best points that are not known: of `among`, or else of all that were scored."""
        given = self._scores if among is None else dict.fromkeys(among)
        points = [point for point in given if isinstance(point, tuple) and point not in self._known]
        if new := [point for point in points if point not in self._scores]:
            scores = self._model.score(self._model.encoder.rows(new))
            self._scores.update(zip(new, scores.tolist(), strict=True))
        return heapq.nlargest(n, points, key=self._scores.__getitem__)

    def _ascend(self, starts: Sequence[KnobPoint]) -> None:
        if not starts or not self._ranges:
            return
        rows, constraints = self._model.encoder.rows(starts), self._space.constraints
        columns = [self._space.encoder.fraction_columns[axis] for axis in self._ranges]
        ranges = self._ranges.items()
        active = [[start[axis] >= first for axis, (_, first) in ranges] for start in starts]

        def score(fractions: Array) -> Array:
            moved = np.repeat(rows, fractions.shape[1], axis=0)
            moved[:, columns] = fractions.reshape(len(moved), -1)
            return self._model.score(moved).reshape(fractions.shape[:2])

        def point_at(chain: int, fractions: Array) -> KnobPoint:
            point = list(starts[chain])
            for (axis, (knob, first)), fraction in zip(ranges, fractions.tolist(), strict=True):
                if point[axis] >= first:
                    point[axis] = first + knob.position_at(fraction)
            return tuple(point)

        def allows(chain: int, fractions: Array) -> bool:
            return constraints.hold(point_at(chain, fractions))

        bound = any(map(constraints.restricts, self._ranges))
        random = np.random.default_rng(self._rng.getrandbits(64))
        ends = ascend(score, rows[:, columns], np.array(active), allows if bound else None, random)
        points = map(point_at, range(len(ends)), ends)
        self.best(1, [point for point in points if constraints.hold(point)])
