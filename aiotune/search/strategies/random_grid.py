"""The strategies that need no model: `random` and `grid`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random

from aiotune.search.protocols import Observation, Point, SearchSpace, WarmStart

_REPEATS_BEFORE_WALK = 64  # Samples in a row that bring nothing new.
_SHUFFLED_AT_ONCE = 4096  # The walk is shuffled in chunks, since it may be too long to list.
_FAILURES_IN_A_CORNER = 4  # With this many failures and no success, `grid` goes at random.


def shuffled(space: SearchSpace, rng: Random) -> Iterator[Point]:
    """Each point once, in an order that depends on the seed alone.

    When sampling brings only repeats, few points are left; a walk finds them, and proves the end.
    """
    drawn: set[Point] = set()
    repeats = 0
    while repeats < _REPEATS_BEFORE_WALK:
        repeats += 1
        for point in space.sample(1, rng):
            if point not in drawn:
                repeats = 0
                drawn.add(point)
                yield point
    rest = (point for point in space.walk() if point not in drawn)
    while chunk := list(islice(rest, _SHUFFLED_AT_ONCE)):
        rng.shuffle(chunk)
        yield from chunk


class RandomSearch:
    """Never repeats a point. A subclass tries an order of its own before the random one."""

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        self._known: set[Point] = set()
        self._shuffled = shuffled(space, rng)

    def ask(self, n: int) -> list[Point]:
        return list(islice(self._unknown(self._shuffled), n))

    def tell(self, observations: Sequence[Observation]) -> None:
        self._known.update(point for point, _ in observations)

    def exclude(self, points: Sequence[Point]) -> None:
        self._known.update(points)

    def _unknown(self, points: Iterable[Point | None]) -> Iterator[Point]:
        """The points that are not known. Each becomes known as it is taken."""
        for point in points:
            if point is not None and point not in self._known:
                self._known.add(point)
                yield point


class GridSearch(RandomSearch):
    """Every point in order, but at random for as long as nothing has worked.

    A grid starts in one corner. If that corner fails, the engine must not conclude that all fail.
    """

    def __init__(self, space: SearchSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng)
        self._grid = space.walk()
        self._failures = 0
        self._something_works = False

    def ask(self, n: int) -> list[Point]:
        stuck = self._failures >= _FAILURES_IN_A_CORNER and not self._something_works
        return list(islice(self._unknown(self._shuffled if stuck else self._grid), n))

    def tell(self, observations: Sequence[Observation]) -> None:
        super().tell(observations)
        self._failures += sum(loss is None for _, loss in observations)
        self._something_works |= any(loss is not None for _, loss in observations)
