"""The strategy `ga`: a steady-state genetic algorithm."""

import bisect
import math
from random import Random

from aiotune.search.protocols import Point, SearchSpace, WarmStart
from aiotune.search.strategies.base import BaseStrategy

_INITIAL_POINTS = 10  # Measured before a population breeds.
_POPULATION, _TOURNAMENT = 8, 3  # A parent is the best of 3 drawn from the 8 best points.
_CROSSOVER, _MUTATION = 0.7, 0.3  # The probability of each.
_TRIES, _MAX_STEPS = 8, 4  # Children bred, and mutations of each, to find an unknown point.
_PATIENCE, _PATIENCE_PER_AXIS = 30, 4  # Results without a new best before a restart.


class GeneticSearch(BaseStrategy):
    """Breeds each child from the best results so far, so no generation waits for its slowest.

    A population that has stopped improving has lost its diversity, so the search restarts.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._population: list[Point] = []  # Best first.
        self._evaluated = 0
        self._stalled = 0

    def _learn(self, point: Point, loss: float) -> None:
        self._evaluated += 1
        self._stalled += 1
        if loss < math.inf:
            rank = bisect.bisect(self._population, loss, key=self._losses.__getitem__)
            self._population.insert(rank, point)
            del self._population[_POPULATION:]
            if rank == 0:
                self._stalled = 0

    def _propose(self) -> Point | None:
        patience = _PATIENCE + _PATIENCE_PER_AXIS * len(self._moves.axes)
        if self._stalled > patience and self._population:
            self._population, self._evaluated, self._stalled = [], 0, 0
        if self._evaluated < _INITIAL_POINTS or not self._population:
            return self._space_filling_point()
        children = (self._child() for _ in range(_TRIES))
        return next((child for child in children if child is not None), None)

    def _child(self) -> Point | None:
        rng, child = self._rng, self._parent()
        if rng.random() < _CROSSOVER:
            crossed = self._moves.crossover(child, self._parent(), rng)
            child = child if crossed is None else crossed
        if rng.random() < _MUTATION:
            child = self._step_or_stay(child)
        for _ in range(_MAX_STEPS):
            if child not in self._known:
                return child
            child = self._step_or_stay(child)
        return None

    def _parent(self) -> Point:
        ranks = (self._rng.randrange(len(self._population)) for _ in range(_TOURNAMENT))
        return self._population[min(ranks)]
