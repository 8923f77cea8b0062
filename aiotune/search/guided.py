"""The default strategy, `xgb`: measure next what a cost model likes best."""

import heapq
import math
import time
from collections import deque
from collections.abc import Sequence
from random import Random

from aiotune.search.ordered import shuffled
from aiotune.search.seams import Outcome, Point, SearchSpace

_FIRST_BATCH = 10
_PARENTS = 10
_POOL = 1500
_FRESH_PER_FIT = 300
_SAMPLING_SECONDS = 1.0
_MAX_TRAINING = 1000
_MIN_INTERVAL, _MAX_INTERVAL = 5, 500


class GuidedSearch:
    """Ranks a pool of random points, and the neighbours of the best so far, with XGBoost.

    The training set and the interval between fits are both bounded, so a trial costs as much search
    at the end of a long run as near its start.
    """

    def __init__(self, space: SearchSpace, rng: Random) -> None:
        self._space = space
        self._rng = rng
        self._known: set[Point] = set()
        self._random = shuffled(space, rng)
        self._pool: deque[Point] = deque()
        self._spare: deque[Point] = deque()
        """Points dropped from the pool, which `_random` will not bring again."""
        self._losses: dict[Point, float] = {}
        self._ranked: list[Point] = []
        """Best last."""
        self._told = 0
        self._next_fit = _FIRST_BATCH

    def ask(self, n: int) -> list[Point]:
        points: list[Point] = []
        while len(points) < n:
            if self._told >= self._next_fit:
                self._rank()
            point = self._ranked.pop() if self._ranked else self._draw()
            if point is None:
                if not self._pool:
                    break
                point = self._pool.pop()
            if point not in self._known:
                self._known.add(point)
                points.append(point)
        return points

    def tell(self, outcomes: Sequence[Outcome]) -> None:
        for point, loss in outcomes:
            self._known.add(point)
            self._losses[point] = math.inf if loss is None else loss
        self._told += len(outcomes)

    def exclude(self, points: Sequence[Point]) -> None:
        self._known.update(points)

    def _draw(self) -> Point | None:
        point = next(self._random, None)
        return self._spare.popleft() if point is None and self._spare else point

    def _rank(self) -> None:
        self._next_fit = self._told + min(max(_MIN_INTERVAL, self._told // 25), _MAX_INTERVAL)
        if len(set(self._losses.values())) < 2:
            return  # Nothing to learn from yet.
        self._thin_training_set()
        candidates = self._candidates()
        if not candidates:
            return
        from aiotune.search.cost_model import CostModel  # After the first results, not before.

        rows = self._space.features(list(self._losses)).rows
        model = CostModel.of_ranks(rows, list(self._losses.values()), self._rng.getrandbits(31))
        scores = model.predict(self._space.features(candidates).rows)
        self._ranked = [candidates[at] for at in (-scores).argsort(kind="stable")]

    def _candidates(self) -> list[Point]:
        self._refresh_pool()
        best = heapq.nsmallest(_PARENTS, self._losses, key=self._losses.__getitem__)
        parents = [point for point in best if self._losses[point] < math.inf]
        distinct = dict.fromkeys([*self._pool, *self._space.mutate(parents, self._rng)])
        candidates = [point for point in distinct if point not in self._known]
        self._rng.shuffle(candidates)  # Trees give many ties; none should favour an order.
        return candidates

    def _refresh_pool(self) -> None:
        self._pool = deque(point for point in self._pool if point not in self._known)
        deadline = time.monotonic() + _SAMPLING_SECONDS  # Sparse spaces sample slowly.
        for _ in range(max(_FRESH_PER_FIT, _POOL - len(self._pool))):
            if time.monotonic() > deadline or (point := self._draw()) is None:
                break
            self._pool.append(point)
        while len(self._pool) > _POOL:
            self._spare.append(self._pool.popleft())

    def _thin_training_set(self) -> None:
        """Keep the best, where accuracy matters, and a sample of the rest."""
        if len(self._losses) > _MAX_TRAINING:
            ordered = sorted(self._losses.items(), key=lambda item: item[1])
            half = _MAX_TRAINING // 2
            self._losses = dict(ordered[:half] + self._rng.sample(ordered[half:], half))
