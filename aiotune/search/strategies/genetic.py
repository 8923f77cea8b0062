"""The strategy `ga`: a steady-state genetic algorithm."""

import bisect
import math
from random import Random

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy

_FOUNDERS = 10
_POPULATION = 8
_TOURNAMENT = 3
_CROSSOVER, _MUTATION = 0.7, 0.3
_TRIES, _MAX_STEPS = 8, 4
_PATIENCE = 30


class GeneticSearch(BaseStrategy):
    """Breeds each child from the best results so far, so no generation waits for its slowest.

    A population that has stopped improving has lost its variety, and a new one is founded.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._population: list[Point] = []
        """Best first."""
        self._births = 0
        self._stalled = 0

    def _learn(self, point: Point, loss: float) -> None:
        self._births += 1
        self._stalled += 1
        if loss < math.inf:
            rank = bisect.bisect(self._population, loss, key=self._losses.__getitem__)
            self._population.insert(rank, point)
            del self._population[_POPULATION:]
            self._stalled *= rank > 0

    def _propose(self) -> Point | None:
        if self._stalled > _PATIENCE + 4 * len(self._moves.axes) and self._population:
            self._population, self._births, self._stalled = [], 0, 0
        if self._births < _FOUNDERS or not self._population:
            return self._spread_out()
        return next(filter(None, (self._child() for _ in range(_TRIES))), None)

    def _child(self) -> Point | None:
        rng, child = self._rng, self._parent()
        if rng.random() < _CROSSOVER:
            child = self._moves.cross(child, self._parent(), rng) or child
        if rng.random() < _MUTATION:
            child = self._moves.step(child, rng) or child
        for _ in range(_MAX_STEPS):
            if child not in self._known:
                return child
            child = self._moves.step(child, rng) or child
        return None

    def _parent(self) -> Point:
        ranks = (self._rng.randrange(len(self._population)) for _ in range(_TOURNAMENT))
        return self._population[min(ranks)]
