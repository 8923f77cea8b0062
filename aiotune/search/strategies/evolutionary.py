"""`xgb` for spaces that share one cost model across a run's tasks."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiotune.search.protocols import Features, MultiTaskSpace, Observation, Point, WarmStart
from aiotune.search.strategies.ordered import shuffled
from aiotune.search.warm_start import best_hinted

if TYPE_CHECKING:
    from aiotune.search.surrogate.cost_model import CostModel

_FIRST_FIT, _MIN_INTERVAL = 4, 8
_MAX_TRAINING = 3000
_DRAFTS, _CHILDREN, _ELITE, _GENERATIONS, _PARENTS = 120, 120, 16, 3, 4
_NOISE = 0.15
"""Added to each log2 speed, so that the search does not try only what the model believes."""
_SETTLED_PER_POINT = 12
_TRIALS_PER_EVOLUTION = 3
_OPENING_HINTS = 2


@dataclass(frozen=True)
class _Lesson:
    task: int
    row: NDArray[np.float32]
    prior: float
    speed: float
    """In log2. NaN for a failure."""


class SharedModel:
    """Learns by how much the prior is wrong, from the results of every task."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**31
        self._lessons: deque[_Lesson] = deque(maxlen=_MAX_TRAINING)
        self._tasks = 0
        self._told = 0
        self._next_fit = _FIRST_FIT
        self._model: CostModel | None = None

    def enrol(self) -> int:
        self._tasks += 1
        return self._tasks - 1

    def learn(self, task: int, features: Features, speeds: Sequence[float]) -> None:
        priors = np.zeros(len(speeds)) if features.prior is None else features.prior
        self._lessons += map(_Lesson, [task] * len(speeds), features.rows, priors, speeds)
        self._told += len(speeds)

    def predict(self, features: Features) -> NDArray[Any]:
        """The log2 of each point's speed, up to a constant for its task."""
        if self._told >= self._next_fit:
            self._next_fit = self._told + max(_MIN_INTERVAL, self._told // 25)
            self._fit()
        prior = np.zeros(len(features.rows)) if features.prior is None else features.prior
        return prior if self._model is None else prior + self._model.predict(features.rows)

    def _fit(self) -> None:
        from aiotune.search.surrogate.cost_model import (
            CostModel,  # After the first results, not before.
        )

        tasks, priors, speeds = (
            np.array([getattr(lesson, name) for lesson in self._lessons])
            for name in ("task", "prior", "speed")
        )
        best, worst = np.full((2, self._tasks), np.nan)
        np.fmax.at(best, tasks, speeds)
        np.fmin.at(worst, tasks, speeds)
        speeds = np.where(np.isnan(speeds), worst[tasks] - 1, speeds)
        known = ~np.isnan(speeds)
        if not known.any():
            return
        tasks, speeds = tasks[known], speeds[known]
        target = speeds - priors[known]
        target -= target.mean()
        # Only the order within a task matters, so take off the offset that each has shown.
        target -= (np.bincount(tasks, target) / (np.bincount(tasks) + 4))[tasks]
        weights = np.maximum(2 ** (speeds - best[tasks]), 0.2)  # Accuracy matters at the top.
        rows = np.array([lesson.row for lesson in self._lessons])[known]
        shape = {"rounds": 40, "eta": 0.2, "min_child_weight": 1}
        self._model = CostModel(rows, target, self._seed, weights, **shape)


class EvolutionarySearch:
    """Evolves drafts under the shared model, starting from the best measured so far."""

    def __init__(
        self, space: MultiTaskSpace, rng: Random, model: SharedModel, hints: WarmStart = ()
    ) -> None:
        self._space = space
        self._rng = rng
        self._noise = np.random.default_rng(rng.getrandbits(64))
        self._model = model
        self._task = model.enrol()
        self._known: set[Point] = set()
        self._spent: set[Point] = set()
        """Drafts that have been settled."""
        self._best: list[tuple[float, Point]] = []
        self._ranked: deque[Point] = deque()
        self._served = 0
        self._rest = shuffled(space, rng)
        self._opening = iter([*best_hinted(hints, _OPENING_HINTS), *space.initial_points])

    def ask(self, n: int) -> list[Point]:
        points = (
            self._claim(point) for point in chain(self._opening, self._promising(n), self._rest)
        )
        return list(islice(filter(None, points), n))

    def tell(self, outcomes: Sequence[Observation]) -> None:
        if not outcomes:
            return
        points = [point for point, _ in outcomes]
        self._known.update(points)
        speeds = [math.log2(self._space.work / loss) if loss else math.nan for _, loss in outcomes]
        self._model.learn(self._task, self._space.features(points), speeds)
        worked = [(loss, point) for point, loss in outcomes if loss]
        self._best = heapq.nsmallest(_PARENTS, self._best + worked, key=lambda pair: pair[0])

    def exclude(self, points: Sequence[Point]) -> None:
        self._known.update(points)

    def _promising(self, n: int) -> Iterator[Point | None]:
        """The best drafts, settled. A few trials share one evolution, to keep the search cheap."""
        if self._served >= _TRIALS_PER_EVOLUTION or not self._ranked:
            self._ranked, self._served = deque(self._evolve()), 0
        self._served += n
        for _ in range(min(len(self._ranked), n * _SETTLED_PER_POINT)):
            self._spent.add(draft := self._ranked.popleft())
            yield self._space.settle(draft)

    def _claim(self, point: Point | None) -> Point | None:
        if point is None or point in self._known:
            return None
        self._known.add(point)
        return point

    def _evolve(self) -> list[Point]:
        """Unknown drafts, the most promising first."""
        space, rng = self._space, self._rng
        elite = list(islice(self._ranked, _ELITE))
        drafts = [*elite, *space.draft(_DRAFTS // 3 if elite else _DRAFTS, rng)]
        if self._best:
            drafts += space.mutate_unchecked([point for _, point in self._best], _CHILDREN, rng)
        scores: dict[Point, float] = {}
        ranked: list[Point] = []
        for generation in range(_GENERATIONS + 1):
            if generation and ranked:
                drafts = list(space.mutate_unchecked(ranked[:_ELITE], _CHILDREN, rng))
            new = [
                draft
                for draft in dict.fromkeys(drafts)
                if not (draft in scores or draft in self._known or draft in self._spent)
            ]
            if new:
                predicted = self._model.predict(space.features(new))
                noisy = predicted + self._noise.normal(0, _NOISE, len(new))
                scores.update(zip(new, noisy.tolist(), strict=True))
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return ranked
