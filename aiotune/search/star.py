"""Coordinate descent's order of probes around one point."""

from collections import deque
from random import Random

from aiotune.search.moves import Moves
from aiotune.search.protocols import Point

_PROBES_IN_A_ROW = 2


class Star:
    """Takes turns among the axes, near values first, and stays on an axis that has just paid."""

    def __init__(self, moves: Moves, rng: Random) -> None:
        self._moves = moves
        self._rng = rng
        self._axes = deque(rng.sample(moves.axes, len(moves.axes)))
        self._centre: Point | None = None
        self._lines: dict[int, deque[Point]] = {}
        """What is left to try along each axis."""
        self._probes = 0

    def probe(self, centre: Point, known: set[Point]) -> Point | None:
        """An unknown point along one axis from `centre`, or None if all have been tried."""
        if centre != self._centre:
            self._centre, self._lines, self._probes = centre, {}, 0
        if self._probes >= _PROBES_IN_A_ROW:
            self._turn()
        for _ in range(len(self._axes)):
            if (axis := self._axes[0]) not in self._lines:
                self._lines[axis] = deque(self._moves.line(centre, axis, self._rng))
            while self._lines[axis]:
                if (point := self._lines[axis].popleft()) not in known:
                    self._probes += 1
                    return point
            self._turn()
        return None

    def _turn(self) -> None:
        self._axes.rotate(-1)
        self._probes = 0
