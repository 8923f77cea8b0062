"""The default strategy, `xgb`: Bayesian optimisation by expected improvement.

After a space-filling start it works in rounds: fit the `Surrogate`, search it for candidates, then
pick from the `CandidatePool` one by one. The training set and the length of a round are both
bounded, so a trial costs as much search at the end of a long run as near its start.
"""

import heapq
import math
from random import Random
from typing import TYPE_CHECKING

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy, Moves
from aiotune.search.strategies.descent import CoordinateProbes
from aiotune.search.warm_start import best_hints

if TYPE_CHECKING:
    from aiotune.search.surrogate.acquisition import CandidatePool
    from aiotune.search.surrogate.ensemble import Surrogate

# Points before any model. In a study of trees alone, 10 seemed better than 32.
_INITIAL_POINTS, _INITIAL_POINTS_WITH_HINTS = 8, 5
_MIN_RESULTS = 4  # Needed for the first fit.
_MIN_ROUND, _MAX_ROUND = 6, 96  # Between these, a round lasts a quarter of the results so far.
_PARENTS = 5  # The best measured points, whose neighbours become candidates.
_SEEDS = 100  # So do this many of the best hints, and of the last round's candidates.
_MAX_TRAINING = 1000  # Results that the trees learn from.
# Results that the process learns from: the best, the latest, and others at random to fill up.
_GP_BEST, _GP_LATEST, _GP_TOTAL = 100, 100, 256
_GP_PENDING = 96  # It is also given the latest pending points.

_REFINE_AFTER = 50  # Results before local refinement begins.
_MIN_SHARE, _MAX_SHARE = 0.1, 0.6  # Its share of the trials.
_RATE_DECAY = 0.95  # A success rate is a moving average over about 20 trials.
_MODEL_CREDIT = 0.05  # Added to the surrogate's rate, so that it leads when neither gains.


class BayesianSearch(BaseStrategy):
    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._hints = hints
        self._model: Surrogate | None = None
        self._pool: CandidatePool | None = None
        self._told = self._told_to_pool = 0
        self._initial_points = _INITIAL_POINTS_WITH_HINTS if hints else _INITIAL_POINTS
        self._next_round = _MIN_RESULTS
        self._refinement = LocalRefinement(self._moves, rng)
        self._best_loss = math.inf
        self._best: Point | None = None
        self._expanded: Point | None = None  # The best point whose neighbours are in the pool.

    def _learn(self, point: Point, loss: float) -> None:
        self._told += 1
        self._refinement.learn(point, improved=loss < self._best_loss)
        if loss < self._best_loss:
            self._best_loss, self._best = loss, point

    def _propose(self) -> Point | None:
        if len(self._known) < self._initial_points:
            return self._space_filling_point()
        if self._told >= self._next_round or (self._pool and self._pool.is_full):
            self._begin_round()
        if self._pool is None:
            return self._space_filling_point()
        if self._told >= _REFINE_AFTER:
            point = self._refinement.propose(self._best, self._known)
            if point is not None:
                self._pool.add_pending(point)
                return point
        if self._told_to_pool < self._told:
            self._pool.observe(self._losses)
            self._told_to_pool = self._told
        if self._best != self._expanded:
            neighbours = self._space.mutate([self._best], self._rng)
            self._pool.extend([point for point in neighbours if point not in self._known])
            self._expanded = self._best
        return self._pool.pick(self._known)

    def _begin_round(self) -> None:
        self._next_round = self._told + min(max(_MIN_ROUND, self._told // 4), _MAX_ROUND)
        self._thin_training_set()
        if len(set(self._losses.values())) < 2:
            self._pool = None  # There is nothing to learn from.
            return
        # NumPy and XGBoost are imported after the first results, so as not to delay those.
        from aiotune.search.surrogate.acquisition import CandidatePool, find_candidates
        from aiotune.search.surrogate.ensemble import Surrogate

        self._model = model = self._model or Surrogate(self._space, self._hints, self._rng)
        model.fit(self._losses, self._told)
        seeds = best_hints(model.transfer.sources, _SEEDS)
        seeds += self._pool.best_remaining(_SEEDS) if self._pool else []
        pool = CandidatePool(model, self._gp_training_subset(), self._losses)
        parents = [point for point in self._top(_PARENTS) if self._losses[point] < math.inf]
        points = find_candidates(self._space, pool.score, parents, seeds, self._known, self._rng)
        pool.extend(points)
        self._pool = pool
        self._told_to_pool, self._expanded = self._told, self._best

    def _top(self, n: int) -> list[Point]:
        return heapq.nsmallest(n, self._losses, key=self._losses.__getitem__)

    def _gp_training_subset(self) -> list[Point]:
        """The points that the Gaussian process is given, whose cost is cubic in their number."""
        measured = list(self._losses)
        chosen = dict.fromkeys(self._top(_GP_BEST) + measured[-_GP_LATEST:])
        others = [point for point in measured if point not in chosen]
        others = self._rng.sample(others, min(len(others), _GP_TOTAL - len(chosen)))
        return [*chosen, *others, *list(self._pending)[-_GP_PENDING:]]

    def _thin_training_set(self) -> None:
        """Keep the best, where accuracy matters, and a sample of the rest."""
        if len(self._losses) > _MAX_TRAINING:
            kept = set(self._top(_MAX_TRAINING // 2))
            rest = [point for point in self._losses if point not in kept]
            kept.update(self._rng.sample(rest, _MAX_TRAINING // 2))
            self._losses = {point: loss for point, loss in self._losses.items() if point in kept}


class LocalRefinement:
    """Coordinate descent from the best point, for the last small gains that a model smooths over.

    Its share of the trials follows how often it finds a new best, against how often the model does.
    """

    def __init__(self, moves: Moves, rng: Random) -> None:
        self._probes = CoordinateProbes(moves, rng)
        self._proposed: set[Point] = set()
        self._own_rate, self._model_rate = _MODEL_CREDIT / 4, 0.0
        self._trials_owed = 0.0

    def learn(self, point: Point, *, improved: bool) -> None:
        if point in self._proposed:
            self._proposed.remove(point)
            self._own_rate += (1 - _RATE_DECAY) * (improved - self._own_rate)
        else:
            self._model_rate += (1 - _RATE_DECAY) * (improved - self._model_rate)

    def propose(self, best: Point, known: set[Point]) -> Point | None:
        """The next probe, or None when it is the model's turn."""
        share = self._own_rate / (self._own_rate + self._model_rate / 2 + _MODEL_CREDIT)
        self._trials_owed += min(max(share, _MIN_SHARE), _MAX_SHARE)
        if self._trials_owed < 1:
            return None
        self._trials_owed -= 1
        if (point := self._probes.next(best, known)) is not None:
            self._proposed.add(point)
        return point
