"""The configs of one layer, as the search sees them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from aiotune.core.jsonvalue import Config, canonical
from aiotune.models.kernels.layer_algorithms import BUILT_IN, LayerAlgorithms
from aiotune.search.protocols import Features

_KNOBS = ("rows", "vectors", "blocks", "tiles", "parts", "passes", "prefetch", "pixels", "parallel")
_ALGORITHMS = sorted(BUILT_IN)
_OTHER_KNOBS = 8  # How many more the model sees, such as those of a user's template.
_HOPELESS = 2.0  # An algorithm estimated at this many times the best's cycles is not tried early.
_NO_ESTIMATE = 1.2  # A config without an estimate is assumed to take this many times the best's.
_NEAR_TRIES = 30  # A mutation is the most similar of this many random configs.


class LayerSpace:
    """A `MultiTaskSpace` whose points index a list of all configs. Its prior is their cycles."""

    def __init__(self, algorithms: LayerAlgorithms) -> None:
        estimates = algorithms.estimates()
        least = min(cycles for cycles, _ in estimates if cycles is not None)
        self._cycles = np.array([cycles or _NO_ESTIMATE * least for cycles, _ in estimates])
        self._configs = [config for _, config in estimates]
        self._points = {canonical(config): i for i, config in enumerate(self._configs)}
        layer = algorithms.layer.at(algorithms.sizes)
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
        name = config["algorithm"]
        numbers = {knob: _number(value) for knob, value in config.items() if knob != "algorithm"}
        if name in BUILT_IN:
            kind, knobs = _ALGORITHMS.index(name), [numbers.pop(k, math.nan) for k in _KNOBS]
        else:
            kind, knobs = -1 - zlib.crc32(name.encode()) % 1000, [math.nan] * len(_KNOBS)
        rows, vectors, blocks, tiles, *_ = knobs
        block_rows = self._shape[0] / blocks if blocks > 0 else rows * tiles
        derived = [rows * vectors, block_rows, self._cycles[point] / self._shape[-1]]
        others = [*numbers.values(), *[math.nan] * _OTHER_KNOBS][:_OTHER_KNOBS]
        return [kind, *self._shape, *knobs, *derived, *others]


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else zlib.crc32(canonical(value).encode()) % 1000
