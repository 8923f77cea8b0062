"""`ga`, `sa` and `descent` for several objectives, by random Chebyshev scalarisation, as in ParEGO.

Each round draws a direction, scores every result by it, and lets a fresh strategy of one loss go on
from the best. Unlike a weighted sum, a Chebyshev distance reaches the hollow parts of a front too.
"""

from collections.abc import Callable, Sequence
from random import Random

from aiotune.core.pareto import non_dominated
from aiotune.search.protocols import (
    Observation,
    Outcome,
    Point,
    SearchSpace,
    SearchStrategy,
    WarmStart,
)

_FIRST_ROUND = 12  # Results before the first direction is drawn.
_MIN_ROUND, _RESULTS_PER_TRIAL = 5, 25  # Rounds grow, since each one scores every result.
_SUM_SHARE = 0.05  # The augmentation, by which a dominated point never ties with its better.


class ScalarisedSearch:
    """With one objective it is the strategy itself, to which a broken limit is a failure."""

    def __init__(
        self,
        make: Callable[[SearchSpace, Random, WarmStart], SearchStrategy],
        space: SearchSpace,
        rng: Random,
        hints: WarmStart = (),
    ) -> None:
        self._make, self._space, self._rng = make, space, rng
        self._search = make(space, rng, hints)
        self._outcomes: dict[Point, Outcome] = {}
        self._pending: dict[Point, None] = {}
        self._front: list[tuple[float, ...]] = []  # Reduced to the front when a round begins.
        self._scales: list[tuple[float, float]] = []  # Each objective's ideal, and its weight.
        self._next_round = _FIRST_ROUND

    def ask(self, n: int) -> list[Point]:
        if self._front and len(self._outcomes) >= self._next_round:
            self._begin_round()
        points = self._search.ask(n)
        self._pending |= dict.fromkeys(points)
        return points

    def tell(self, observations: Sequence[Observation]) -> None:
        self.tell_outcomes([(point, Outcome.of(loss)) for point, loss in observations])

    def tell_outcomes(self, outcomes: Sequence[tuple[Point, Outcome]]) -> None:
        for point, outcome in outcomes:
            self._outcomes[point] = outcome
            self._pending.pop(point, None)
            if outcome.loss is not None and len(outcome.losses) > 1:
                self._front.append(outcome.losses)
        self._search.tell([(point, self._scalar(outcome)) for point, outcome in outcomes])

    def exclude(self, points: Sequence[Point]) -> None:
        self._pending |= dict.fromkeys(points)
        self._search.exclude(points)

    def _begin_round(self) -> None:
        told = len(self._outcomes)
        self._next_round = told + max(_MIN_ROUND, told // _RESULTS_PER_TRIAL)
        self._front = [self._front[index] for index in non_dominated(self._front)]
        self._scales = []
        for losses in zip(*self._front, strict=True):
            ideal = min(losses)
            extent = max(losses) - ideal or abs(ideal) or 1.0
            self._scales.append((ideal, self._rng.expovariate(1) / extent))
        scored = [(point, self._scalar(outcome)) for point, outcome in self._outcomes.items()]
        # With the best told last, a strategy stands on it, and has not stalled.
        scored.sort(key=lambda pair: (pair[1] is not None, -(pair[1] or 0)))
        self._search = self._make(self._space, self._rng, ())
        self._search.tell(scored)
        self._search.exclude(list(self._pending))

    def _scalar(self, outcome: Outcome) -> float | None:
        if outcome.loss is None or not self._scales:
            return outcome.loss
        pairs = zip(outcome.losses, self._scales, strict=True)
        gaps = [(loss - ideal) * weight for loss, (ideal, weight) in pairs]
        return max(gaps) + _SUM_SHARE * sum(gaps)
