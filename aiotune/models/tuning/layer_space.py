"""The configs of one layer, as the search sees them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from aiotune.core.jsonvalue import Config, canonical
from aiotune.models.templates.catalogue import BUILT_IN, Catalogue
from aiotune.search.protocols import Features

_KNOBS = ("rows", "vectors", "blocks", "parts", "passes", "prefetch", "pixels", "parallel")
_ALGORITHMS = sorted(BUILT_IN)
_USER_KNOBS = 8  # How many knobs of a user's template the model sees.
_HOPELESS = 2.0  # An algorithm estimated at this many times the best's cycles is not tried early.
_NO_ESTIMATE = 1.2  # A config without an estimate is assumed to take this many times the best's.
_NEAR_TRIES = 30  # A mutation is the most similar of this many random configs.


class LayerSpace:
    """A `MultiTaskSpace` whose points index a list of all configs. Its prior is their cycles."""

    def __init__(self, catalogue: Catalogue) -> None:
        estimates = catalogue.estimates()
        least = min(cycles for cycles, _ in estimates if cycles is not None)
        self._cycles = np.array([cycles or _NO_ESTIMATE * least for cycles, _ in estimates])
        self._configs = [config for _, config in estimates]
        self._points = {canonical(config): i for i, config in enumerate(self._configs)}
        layer = catalogue.layer
        self.work = max(layer.flops, float(layer.output.span))
        self._shape = [math.prod(layer.shape[:-1]), layer.shape[-1], layer.terms, least]
        best_of: dict[str, int] = {}
        for point in np.argsort(self._cycles, kind="stable").tolist():
            best_of.setdefault(self._configs[point]["algorithm"], point)
        self.initial_points = [p for p in best_of.values() if self._cycles[p] < _HOPELESS * least]

    def sample(self, n: int, rng: Random) -> list[int]:
        return [rng.randrange(len(self._configs)) for _ in range(n)]

    sample_unchecked = sample

    def mutate(self, parents: Sequence[int], rng: Random) -> list[int]:
        return [self._near(parent, rng) for parent in parents]

    def mutate_unchecked(self, parents: Sequence[int], n: int, rng: Random) -> list[int]:
        """Step along the list, which is nested by knob, so that neighbours differ in few knobs."""
        steps = (round(rng.gauss(0, rng.choice((2, 8, 30)))) for _ in range(n))
        return [(rng.choice(parents) + step) % len(self._configs) for step in steps]

    def validate(self, unchecked: int) -> int:
        return unchecked

    def walk(self) -> Iterator[int]:
        return iter(range(len(self._configs)))

    def features(self, points: Sequence[int]) -> Features:
        rows = np.array([self._row(point) for point in points], np.float32)
        return Features(rows, np.log2(self.work / self._cycles[list(points)]).astype(np.float32))

    def to_config(self, point: int) -> Config:
        return dict(self._configs[point])

    def to_point(self, config: Config) -> int | None:
        return self._points.get(canonical(config))

    def _near(self, parent: int, rng: Random) -> int:
        def changes(point: int) -> int:
            there = self._configs[point]
            return sum(there.get(name) != value for name, value in self._configs[parent].items())

        others = [point for point in self.sample(_NEAR_TRIES, rng) if point != parent]
        return min(others, key=changes, default=parent)

    def _row(self, point: int) -> list[float]:
        config = self._configs[point]
        name, *values = config.values()
        if name in BUILT_IN:
            kind, user = _ALGORITHMS.index(name), []
            knobs = [config.get(knob, math.nan) for knob in _KNOBS]
        else:
            kind, knobs = -1 - zlib.crc32(name.encode()) % 1000, [math.nan] * len(_KNOBS)
            user = [_number(value) for value in values[:_USER_KNOBS]]
        rows, vectors, blocks, *_ = knobs
        derived = [rows * vectors, self._shape[0] / blocks, self._cycles[point] / self._shape[-1]]
        padding = [math.nan] * (_USER_KNOBS - len(user))
        return [kind, *self._shape, *knobs, *derived, *user, *padding]


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else zlib.crc32(canonical(value).encode()) % 1000
