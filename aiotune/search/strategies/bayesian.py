"""The default strategy, `xgb`: measure next what the models expect most of."""

import heapq
import math
from random import Random
from typing import TYPE_CHECKING

from aiotune.search.polish import Polish
from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy
from aiotune.search.warm_start import best_hinted

if TYPE_CHECKING:
    from aiotune.search.shortlist import CandidatePool
    from aiotune.search.surrogate.ensemble import Surrogate

_FIRST_BATCH, _FIRST_BATCH_WITH_HINTS = 8, 5
_FEWEST_RESULTS = 4
_MIN_INTERVAL, _GROWTH, _MAX_INTERVAL = 6, 4, 96
_PARENTS, _FAVOURITES = 5, 100
_POLISH_FROM = 50
_MAX_TRAINING = 1000
_BEST_ANCHORS, _LATEST_ANCHORS, _OTHER_ANCHORS = 100, 100, 56
_PENDING_ANCHORS = 96


class BayesianSearch(BaseStrategy):
    """Works in rounds: fit the models, shortlist candidates, then pick from those one by one.

    The training set and the length of a round are both bounded, so a trial costs as much search
    at the end of a long run as near its start.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._hints = hints
        self._model: Surrogate | None = None
        self._shortlist: CandidatePool | None = None
        self._told = self._observed = 0
        self._first_batch = _FIRST_BATCH_WITH_HINTS if hints else _FIRST_BATCH
        self._next_round = _FEWEST_RESULTS
        self._polish = Polish(self._moves, rng)
        self._least = math.inf
        self._best: Point | None = None
        self._surrounded: Point | None = None
        """The best point whose neighbours are on the shortlist."""

    def _learn(self, point: Point, loss: float) -> None:
        self._told += 1
        self._polish.learn(point, gained=loss < self._least)
        if loss < self._least:
            self._least, self._best = loss, point

    def _propose(self) -> Point | None:
        if len(self._known) < self._first_batch:
            return self._spread_out()
        if self._told >= self._next_round or (self._shortlist and self._shortlist.is_full):
            self._begin_round()
        if self._shortlist is None:
            return self._spread_out()
        if self._told >= _POLISH_FROM:
            point = self._polish.propose(self._best, self._known)
            if point is not None:
                self._shortlist.adopt(point)
                return point
        if self._observed < self._told:
            self._shortlist.observe(self._losses)
            self._observed = self._told
        if self._best != self._surrounded:
            around = self._space.mutate([self._best], self._rng)
            self._shortlist.extend([point for point in around if point not in self._known])
            self._surrounded = self._best
        return self._shortlist.pick(self._known)

    def _begin_round(self) -> None:
        interval = min(max(_MIN_INTERVAL, self._told // _GROWTH), _MAX_INTERVAL)
        self._next_round = self._told + interval
        self._thin_training_set()
        if len(set(self._losses.values())) < 2:
            self._shortlist = None  # There is nothing to learn from.
            return
        # NumPy and XGBoost come after the first results, not before.
        from aiotune.search.candidates import gather
        from aiotune.search.shortlist import CandidatePool
        from aiotune.search.surrogate.ensemble import Surrogate

        self._model = model = self._model or Surrogate(self._space, self._hints, self._rng)
        model.fit(self._losses, self._told)
        favourites = best_hinted(model.hindsight.hints, _FAVOURITES)
        favourites += self._shortlist.leaders(_FAVOURITES) if self._shortlist else []
        shortlist = CandidatePool(model, self._anchors(), self._losses)
        parents = [point for point in self._leaders(_PARENTS) if self._losses[point] < math.inf]
        points = gather(self._space, shortlist.promise, parents, favourites, self._known, self._rng)
        shortlist.extend(points)
        self._shortlist = shortlist
        self._observed, self._surrounded = self._told, self._best

    def _leaders(self, n: int) -> list[Point]:
        return heapq.nsmallest(n, self._losses, key=self._losses.__getitem__)

    def _anchors(self) -> list[Point]:
        """The points that the Gaussian process is given, whose cost is cubic in their number."""
        measured = list(self._losses)
        chosen = dict.fromkeys(self._leaders(_BEST_ANCHORS) + measured[-_LATEST_ANCHORS:])
        others = [point for point in measured if point not in chosen]
        room = _BEST_ANCHORS + _LATEST_ANCHORS + _OTHER_ANCHORS - len(chosen)
        others = self._rng.sample(others, min(len(others), room))
        return [*chosen, *others, *list(self._pending)[-_PENDING_ANCHORS:]]

    def _thin_training_set(self) -> None:
        """Keep the best, where accuracy matters, and a sample of the rest."""
        if len(self._losses) > _MAX_TRAINING:
            kept = set(self._leaders(_MAX_TRAINING // 2))
            rest = [point for point in self._losses if point not in kept]
            kept.update(self._rng.sample(rest, _MAX_TRAINING // 2))
            self._losses = {point: loss for point, loss in self._losses.items() if point in kept}
