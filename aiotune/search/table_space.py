"""A knob space that is sampled from a list."""

from collections.abc import Iterator, Sequence
from random import Random

from aiotune.core.jsonvalue import Config
from aiotune.search.knob_space import KnobPoint, KnobSpace
from aiotune.space.space import Space


class TableSpace(KnobSpace):
    """Only the listed configs, as in a replay. They may be very few of the knobs' product."""

    def __init__(self, space: Space, configs: Sequence[Config]) -> None:
        super().__init__(space)
        self._points = sorted(filter(None, map(self.to_point, configs)))

    def sample(self, n: int, rng: Random) -> list[KnobPoint]:
        return rng.choices(self._points, k=n)

    def walk(self) -> Iterator[KnobPoint]:
        return iter(self._points)
