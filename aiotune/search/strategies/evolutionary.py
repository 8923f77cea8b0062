"""`xgb` for a `MultiTaskSpace`: evolutionary search under a learnt cost model, as in Ansor.

One model serves all of a run's tasks. It learns the residual of the space's analytic estimate of
log2 speed. The recorded GPU spaces do not exercise it.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiotune.search.protocols import Features, MultiTaskSpace, Observation, Point, WarmStart
from aiotune.search.strategies.random_grid import RandomSearch
from aiotune.search.warm_start import best_hints

if TYPE_CHECKING:
    from aiotune.search.surrogate.cost_model import MultiTaskTrees

_FIRST_FIT, _MIN_INTERVAL = 4, 8  # Results before the first fit; between fits, or 4% if more.
_MAX_TRAINING = 3000  # The latest results are kept.
_MIN_WEIGHT = 0.2  # Accuracy matters at the top, so samples weigh by speed, down to this share.
_RANDOM_POINTS, _CHILDREN, _GENERATIONS = 120, 120, 3  # The size of one evolution.
_PARENTS, _ELITE = 4, 16  # The best measured points, then the best predicted ones, are mutated.
_NOISE = 0.15  # The std added to each log2 speed, to explore beyond what the model believes.
_VALIDATIONS_PER_POINT = 12  # After this many in vain, a random point is taken.
_TRIALS_PER_EVOLUTION = 3  # Sharing an evolution keeps the search cheap.
_INITIAL_HINTS = 2  # The best hints are measured before anything else.


class _TrainingSample(NamedTuple):
    task: int
    row: NDArray[np.float32]
    prior: float
    speed: (
        float  # In log2, like the prior. A failure's is NaN, and that of a loss of 0 is infinite.
    )


class SharedModel:
    """Learns the error of the prior, from the results of every task."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**31
        self._samples: deque[_TrainingSample] = deque(maxlen=_MAX_TRAINING)
        self._tasks = 0
        self._told = 0
        self._next_fit = _FIRST_FIT
        self._model: MultiTaskTrees | None = None

    def add_task(self) -> int:
        self._tasks += 1
        return self._tasks - 1

    def learn(self, task: int, features: Features, speeds: Sequence[float]) -> None:
        priors = np.zeros(len(speeds)) if features.prior is None else features.prior
        self._samples += map(_TrainingSample, [task] * len(speeds), features.rows, priors, speeds)
        self._told += len(speeds)

    def predict(self, features: Features) -> NDArray[Any]:
        """The log2 of each point's speed, up to a constant for its task."""
        if self._told >= self._next_fit:
            self._next_fit = self._told + max(_MIN_INTERVAL, self._told // 25)
            self._fit()
        prior = np.zeros(len(features.rows)) if features.prior is None else features.prior
        return prior if self._model is None else prior + self._model.predict(features.rows)

    def _fit(self) -> None:
        from aiotune.search.surrogate.cost_model import MultiTaskTrees  # Slow to import.

        tasks, rows, priors, speeds = map(np.array, zip(*self._samples, strict=True))
        finite = np.where(np.isinf(speeds), np.nan, speeds)
        best, worst = np.full((2, self._tasks), np.nan)
        np.fmax.at(best, tasks, finite)
        np.fmin.at(worst, tasks, finite)
        speeds = np.where(np.isnan(speeds), worst[tasks] - 1, speeds)  # Half the worst speed.
        speeds = np.where(np.isinf(speeds), best[tasks] + 1, speeds)  # Twice the best.
        known = ~np.isnan(speeds)
        if not known.any():
            return
        tasks, speeds = tasks[known], speeds[known]
        weights = np.maximum(2 ** (speeds - best[tasks]), _MIN_WEIGHT)
        target = speeds - priors[known]
        self._model = MultiTaskTrees(tasks, rows[known], target, self._seed, weights)


class EvolutionarySearch(RandomSearch):
    """Evolves unchecked points under the shared model, starting from the best measured so far."""

    def __init__(
        self, space: MultiTaskSpace, rng: Random, model: SharedModel, hints: WarmStart = ()
    ) -> None:
        super().__init__(space, rng)
        self._space, self._rng = space, rng
        self._noise = np.random.default_rng(rng.getrandbits(64))
        self._model = model
        self._task = model.add_task()
        self._validated: set[Point] = set()  # Unchecked points that were given to `validate`.
        self._best: list[tuple[float, Point]] = []
        self._ranked: deque[Point] = deque()
        self._asked_since_evolution = 0
        self._initial = iter([*best_hints(hints, _INITIAL_HINTS), *space.initial_points])

    def ask(self, n: int) -> list[Point]:
        points = chain(self._initial, self._best_predicted(n), self._shuffled)
        return list(islice(self._unknown(points), n))

    def tell(self, observations: Sequence[Observation]) -> None:
        if not observations:
            return
        points = [point for point, _ in observations]
        self._known.update(points)
        speeds = [self._log_speed(loss) for _, loss in observations]
        self._model.learn(self._task, self._space.features(points), speeds)
        worked = [(loss, point) for point, loss in observations if loss is not None]
        self._best = heapq.nsmallest(_PARENTS, self._best + worked, key=lambda pair: pair[0])

    def _log_speed(self, loss: float | None) -> float:
        if loss is None:
            return math.nan
        return math.inf if loss <= 0 else math.log2(self._space.work / loss)

    def _best_predicted(self, n: int) -> Iterator[Point | None]:
        """The best points of the latest evolution, validated. An invalid one gives None."""
        if self._asked_since_evolution >= _TRIALS_PER_EVOLUTION or not self._ranked:
            self._ranked, self._asked_since_evolution = deque(self._evolve()), 0
        self._asked_since_evolution += n
        for _ in range(min(len(self._ranked), n * _VALIDATIONS_PER_POINT)):
            unchecked = self._ranked.popleft()
            self._validated.add(unchecked)
            yield self._space.validate(unchecked)

    def _evolve(self) -> list[Point]:
        """New unchecked points, the best predicted first."""
        space, rng = self._space, self._rng
        elite = list(islice(self._ranked, _ELITE))
        count = _RANDOM_POINTS // 3 if elite else _RANDOM_POINTS
        population = [*elite, *space.sample_unchecked(count, rng)]
        if self._best:
            parents = [point for _, point in self._best]
            population += space.mutate_unchecked(parents, _CHILDREN, rng)
        scores: dict[Point, float] = {}
        ranked: list[Point] = []
        for generation in range(_GENERATIONS + 1):
            if generation and ranked:
                population = list(space.mutate_unchecked(ranked[:_ELITE], _CHILDREN, rng))
            new = [
                point
                for point in dict.fromkeys(population)
                if not (point in scores or point in self._known or point in self._validated)
            ]
            if new:
                predicted = self._model.predict(space.features(new))
                noisy = predicted + self._noise.normal(0, _NOISE, len(new))
                scores.update(zip(new, noisy.tolist(), strict=True))
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return ranked
