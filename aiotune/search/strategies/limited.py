"""`xgb` for discrete knobs with limits or several objectives: two searches that share all results.

On rough discrete costs `bayesian` finds better configs than `gaussian`, but to it a broken limit is
only a failure. So `gaussian` gets picks as far as limits stand in the way, and all for a front.
"""

import copy
import math
from collections.abc import Sequence
from random import Random

from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import Observation, Outcome, Point, WarmStart
from aiotune.search.strategies.bayesian import BayesianSearch
from aiotune.search.strategies.gaussian import GaussianSearch


class LimitedSearch:
    def __init__(self, space: KnobSpace, rng: Random, hints: WarmStart = ()) -> None:
        # With a generator of its own, the second leaves the first's picks as they are alone.
        self._by_value = GaussianSearch(space, copy.copy(rng), hints)
        self._by_rank = BayesianSearch(space, rng, hints)
        self._has_front = False
        self._best = self._best_over_limit = math.inf
        self._picks = 0

    def ask(self, n: int) -> list[Point]:
        points: list[Point] = []
        while len(points) < n:
            self._picks += 1
            limit_binds = self._best_over_limit < self._best
            is_its_turn = self._best == math.inf or self._picks % 2
            by_value = self._has_front or (limit_binds and is_its_turn)
            if not (picked := (self._by_value if by_value else self._by_rank).ask(1)):
                break
            self.exclude(picked)
            points += picked
        return points

    def tell(self, observations: Sequence[Observation]) -> None:
        self.tell_outcomes([(point, Outcome.of(loss)) for point, loss in observations])

    def tell_outcomes(self, outcomes: Sequence[tuple[Point, Outcome]]) -> None:
        self._by_value.tell_outcomes(outcomes)
        self._by_rank.tell([(point, outcome.loss) for point, outcome in outcomes])
        for _, outcome in outcomes:
            self._has_front |= len(outcome.losses) > 1
            if outcome.is_over_limit:  # A loss that is not known may have been the best.
                loss = min(outcome.losses, default=-math.inf)
                self._best_over_limit = min(self._best_over_limit, loss)
            elif outcome.loss is not None:
                self._best = min(self._best, outcome.loss)

    def exclude(self, points: Sequence[Point]) -> None:
        self._by_value.exclude(points)
        self._by_rank.exclude(points)
