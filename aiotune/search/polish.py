"""Coordinate descent from the best point, given as many trials as it earns against the models."""

from random import Random

from aiotune.search.moves import Moves
from aiotune.search.protocols import Point
from aiotune.search.star import Star

_MEMORY = 0.95
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.6
_MODEL_CREDIT = 0.05


class Polish:
    """The models smooth over the last small gains, which one knob at a time will find."""

    def __init__(self, moves: Moves, rng: Random) -> None:
        self._star = Star(moves, rng)
        self._mine: set[Point] = set()
        self._own_rate, self._model_rate = _MODEL_CREDIT / 4, 0.0
        """The shares of recent trials that gave a new best."""
        self._owed = 0.0

    def learn(self, point: Point, *, gained: bool) -> None:
        if point in self._mine:
            self._mine.remove(point)
            self._own_rate += (1 - _MEMORY) * (gained - self._own_rate)
        else:
            self._model_rate += (1 - _MEMORY) * (gained - self._model_rate)

    def propose(self, best: Point, known: set[Point]) -> Point | None:
        """None when it is the models' turn."""
        share = self._own_rate / (self._own_rate + self._model_rate / 2 + _MODEL_CREDIT)
        self._owed += min(max(share, _LEAST_SHARE), _MOST_SHARE)
        if self._owed < 1:
            return None
        self._owed -= 1
        if (point := self._star.probe(best, known)) is not None:
            self._mine.add(point)
        return point
