"""Distils the cost model's estimates into a few small decision trees.

The model is asked about made-up workloads like the tuned ones. Trees with a vector in each leaf are
then fitted to its answers by gradient boosting on the squared error.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config, canonical
from aiotune.records.dispatch_rule import Feature, Leaf, TreeSplit, Workload, flatten, is_number

Floats = NDArray[np.float64]

LARGEST_GAP = 0.3
"""The trees need not tell how much worse a variant is than this."""

# The C dispatcher makes at most _TREES * _DEPTH comparisons. On the recorded sgemm and stencil
# tables, these trees come within 0.5% of the model's own choice, and larger ones gain nothing.
_TREES, _DEPTH = 2, 7
_LEAST_GAIN = 3e-5  # A split must lower the mean squared error of the log costs by this much.
_UNITS = 1000  # A penalty of 1 is a cost of 0.1%.
_THRESHOLDS = 32  # For each feature.
_MAX_SIZES, _MAX_TILES, _MAX_VALUES, _LARGEST_TILE = 12, 12, 32, 1 << 20
_JITTER = 0.5  # The standard deviation of the logarithm of a made-up size, around a tuned one.
_EXTREME_SIZES = 1, 2, 3, 7, 97, 1009, 65_537, 1 << 24, (1 << 24) + 43


def made_up_workloads(tuned: Sequence[Workload], weights: Floats, count: int) -> list[Workload]:
    """Workloads that mix the entries of tuned ones, with sizes moved a little.

    A size stays a multiple of whatever divides all of its tuned values.
    """
    rng = random.Random(0)
    flats = [flatten(workload) for workload in tuned]
    steps = {
        name: math.gcd(*values)
        for name, values in _values_by_entry(flats).items()
        if len(values) > 1 and all(type(value) is int for value in values)
    }

    def moved(name: str, value: Any, other: dict[str, Any]) -> Any:
        if isinstance(value, list):
            return [moved(f"{name}[{at}]", item, other) for at, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: moved(f"{name}[{key!r}]", item, other) for key, item in value.items()}
        if rng.random() < 0.5:
            value = other.get(name, value)
        if name in steps and value > 0 and rng.random() < 0.5:
            value = max(round(value // steps[name] * rng.lognormvariate(0, _JITTER)), 1)
            value *= steps[name]
        return value

    bases = rng.choices(tuned, weights.tolist(), k=count)
    return [
        {key: moved(key, value, rng.choice(flats)) for key, value in base.items()} for base in bases
    ]


def extreme_workloads(tuned: Sequence[Workload]) -> list[Workload]:
    """Workloads with tiny, prime and huge sizes, where constraints forbid the most."""
    base = tuned[0]
    values = {key: {canonical(w[key]): w[key] for w in tuned} for key in base}
    sizes = [key for key in base if all(type(item) is int for item in values[key].values())]
    found = [base | dict.fromkeys(sizes, size) for size in _EXTREME_SIZES]
    found += [base | {key: size} for key in sizes for size in _EXTREME_SIZES]
    for key in base:
        if key not in sizes:
            found += [base | {key: value} for value in [*values[key].values()][:_MAX_VALUES]]
    return found


def fit_trees(
    workloads: Sequence[Workload], weights: Floats, regret: Floats, configs: Sequence[Config]
) -> list[TreeSplit | Leaf]:
    """Trees whose penalties add up to about `regret[workload, variant]`, plus a constant."""
    flats = [flatten(workload) for workload in workloads]
    tests: list[tuple[Feature, float]] = []
    columns = []
    for feature, values in _features(flats, configs):
        thresholds = _thresholds(values, geometric=feature.kind == "product")
        tests += [(feature, threshold) for threshold in thresholds]
        columns += [values <= threshold for threshold in thresholds]
    goes_low = np.array(columns, np.float32).reshape(len(tests), len(flats)).T.copy()
    shares = weights / weights.sum()
    residual = regret - regret.mean(axis=1, keepdims=True)

    def grow(rows: NDArray[np.intp], depth: int) -> TreeSplit | Leaf:
        mass = shares[rows].sum()
        mean = shares[rows] @ residual[rows] / mass
        if depth and tests:
            moments = np.column_stack([residual[rows] - mean, np.ones(len(rows))])
            sums = (moments * shares[rows, None]).astype(np.float32).T @ goes_low[rows]
            balance = sums[-1] * (mass - sums[-1]) / mass
            gains = np.square(sums[:-1]).sum(axis=0) / (balance + shares[rows].min() / 2)
            best = int(gains.argmax())
            low = goes_low[rows, best] > 0
            if gains[best] > _LEAST_GAIN and low.any() and not low.all():
                return TreeSplit(
                    *tests[best], grow(rows[low], depth - 1), grow(rows[~low], depth - 1)
                )
        residual[rows] -= mean
        return tuple(round(_UNITS * value) for value in (mean - mean.min()).tolist())

    trees = [grow(np.arange(len(flats)), _DEPTH) for _ in range(_TREES)]
    return [tree for tree in trees if isinstance(tree, TreeSplit) or any(tree)]


def _values_by_entry(flats: Sequence[dict[str, Any]]) -> dict[str, Counter[Any]]:
    values: dict[str, Counter[Any]] = {}
    for flat in flats:
        for name, value in flat.items():
            values.setdefault(name, Counter())[value] += 1
    return values


def _features(
    flats: Sequence[dict[str, Any]], configs: Sequence[Config]
) -> Iterator[tuple[Feature, NDArray[Any]]]:
    """Each feature that may tell the variants apart, with its values. The plainest come first."""
    sizes: dict[str, Floats] = {}
    whole = []
    for name, values in _values_by_entry(flats).items():
        if len(values) == 1 and values.total() == len(flats):
            continue
        if any(map(is_number, values)) and len(sizes) < _MAX_SIZES:
            feature = Feature("product", (name,))
            sizes[name] = np.array([feature(flat) for flat in flats])
            yield feature, sizes[name]
            if not any(type(value) is float for value in values):
                whole.append(name)
        others = [value for value, _ in values.most_common() if not is_number(value)]
        for value in others[:_MAX_VALUES]:
            feature = Feature("equals", (name,), value)
            yield feature, np.array([feature(flat) for flat in flats])
    for names in (*itertools.combinations(sizes, 2), *itertools.combinations([*sizes][:5], 3)):
        yield Feature("product", names), np.prod([sizes[name] for name in names], axis=0)
    for name, tile in itertools.product(whole, _tiles(configs)):
        size = np.maximum(sizes[name], 0)
        yield Feature("remainder", (name,), tile), size % tile / np.maximum(size, 1)
        yield Feature("padding", (name,), tile), -size % tile / np.maximum(size, 1)


def _tiles(configs: Sequence[Config]) -> list[int]:
    """The variants' whole numbers, and their products in pairs, the most common first."""
    singles, products = Counter[int](), Counter[int]()
    for config in configs:
        numbers = [value for value in flatten(config).values() if type(value) is int and value > 1]
        singles.update(numbers)
        products.update(a * b for a, b in itertools.combinations(numbers, 2))
    tiles = dict.fromkeys(tile for tile, _ in singles.most_common() + products.most_common())
    return [tile for tile in tiles if tile <= _LARGEST_TILE][:_MAX_TILES]


def _thresholds(values: NDArray[Any], *, geometric: bool) -> list[float]:
    """Points between neighbouring values, with about as many workloads from each to the next."""
    distinct = np.unique(values)
    below = np.arange(len(distinct) - 1)
    if len(below) > _THRESHOLDS:
        quantiles = np.sort(values)[np.arange(_THRESHOLDS) * len(values) // _THRESHOLDS]
        below = np.intersect1d(below, np.searchsorted(distinct, quantiles))
    found = []
    for low, high in zip(distinct[below].tolist(), distinct[below + 1].tolist(), strict=True):
        middle = math.sqrt(low * high) if geometric and low > 0 else (low + high) / 2
        short = float(f"{middle:.4g}")
        found.append(short if low < short < high else middle)
    return found
