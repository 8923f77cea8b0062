"""All that a group asks of propagation."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count
from random import Random

from aiotune.core.errors import InputError
from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob
from aiotune.space.solver import search
from aiotune.space.solver.backtracking import Positions
from aiotune.space.solver.drawing import Drawing
from aiotune.space.solver.lowering import Translation
from aiotune.space.solver.network import Network

_HARD_WORK = 40_000
_HARD_DIVES = 10
_STUCK = 200


class Propagator:
    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self._translation = Translation(knobs)
        self._network = Network(knobs, constraints, self._translation)
        self._setup_work = self._network.work
        self._new_drawing = partial(Drawing, knobs, constraints, self._translation, self._network)
        self._drawing = self._new_drawing()

    @property
    def has_searched_hard(self) -> bool:
        """Whether the effort so far would pay for many dives, even in a large network."""
        one_dive = len(self._network.readers) * self._network.size
        return self._network.work - self._setup_work >= _HARD_WORK + _HARD_DIVES * one_dive

    def attempts(self, rng: Random) -> Iterator[Positions | None]:
        return self._drawing.attempts(rng)

    def walk(self) -> Iterator[Positions | None]:
        """Every valid point once. While the search is stuck in a corner, draws fill in."""
        drawing, rng = self._new_drawing(), Random(0)
        draws = chain.from_iterable(chain(drawing.attempts(rng), [None]) for _ in count())
        given: set[tuple[int, ...]] = set()
        dead_ends = 0
        for found in search.walk(self._network):
            dead_ends = 0 if found else dead_ends + 1
            if dead_ends > _STUCK:
                found = next(draws, None)
            if found is None or (point := tuple(found.values())) in given:
                yield None
            else:
                given.add(point)
                yield found

    def nearby(self, positions: Mapping[str, int], keep: str, rng: Random) -> Positions | None:
        return search.nearby(self._network, positions, keep, rng)

    def satisfiable(
        self, parts: Iterable[tuple[Iterable[str], Sequence[Constraint]]], seconds: float
    ) -> bool | None:
        """Whether each independent part, with only some of the constraints, has a valid point."""
        networks = [Network(*part, self._translation) for part in parts]
        if any(network.root is None for network in networks):
            return False
        deadline = time.monotonic() + seconds
        searches = deque(search.dives(network, Random(0)) for network in networks)
        while searches:
            try:
                found = next(searches[0])
            except StopIteration:
                return False
            except InputError:  # A constraint that relies on a dropped one to shield it.
                return True
            if found:
                searches.popleft()
            elif time.monotonic() > deadline:
                return None
            searches.rotate()
        return True
