"""Encodes pairs of a workload and a config as numbers, from their values alone.

It needs no space, since each workload may have its own, and records have none. Speed follows how a
config's tiles fit a workload's sizes. So there are candidate *fit features* for each integer entry
and each integer knob or product of two, of which the few that explain the results are kept.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotune.core.jsonvalue import canonical
from aiotune.search.encoding import pow2_factor
from aiotune.search.surrogate.gp import Array

_MAX_ITEMS = 12  # Of a list, each of which is encoded as a value of its own.
_MAX_FIELDS = 96
_MAX_ONE_HOT = 24  # Further values of a field share columns.
_MAX_SIZES, _MAX_TILES, _MAX_PAIRED = 8, 16, 10  # The integers that fit features are made of.
_MAX_VALUE = 1e15  # Numbers are clipped, so that float64 holds them exactly.
# The prior ARD weights of a number's size, of a choice, and of divisibility or a number's identity.
_SIZE_WEIGHT, _CHOICE_WEIGHT, _DETAIL_WEIGHT = 1.0, 0.3, 0.1
_USUAL_FIELDS = 7  # With more fields, the weights shrink, so that points stay correlated.
_MAX_FITS, _ROWS_PER_FIT = 12, 12  # The fit features that are kept.
_RIDGE = 0.05  # Passes over a feature that nearly repeats those before it.
_NEGLIGIBLE = 1e-9

_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Encoded:
    """Workloads or configs, a row each."""

    coordinates: Array  # Each has a range of about 1.
    integers: Array  # Sizes or tiles. One that is absent is 1.

    def __getitem__(self, rows: Any) -> "Encoded":
        return Encoded(self.coordinates[rows], self.integers[rows])


class ValueEncoder:
    """Encodes dicts of JSON values. It infers each field's type and range from examples."""

    def __init__(self, examples: Sequence[Mapping[str, Any]], *, are_configs: bool) -> None:
        rows = [dict(_flattened(example, ())) for example in examples]
        paths = dict.fromkeys(path for row in rows for path in row)
        fields = {path: _Field([row.get(path) for row in rows], are_configs) for path in paths}
        varied = [path for path in paths if fields[path].widths][:_MAX_FIELDS]
        self._fields = {path: fields[path] for path in varied}
        # A size that never varies still decides which tiles fit.
        integers = [path for path in (varied if are_configs else paths) if fields[path].is_count]
        self._integers = integers[: _MAX_TILES if are_configs else _MAX_SIZES]
        paired = min(len(self._integers), _MAX_PAIRED) if are_configs else 0
        self._pairs = np.triu_indices(paired, k=1)
        self.widths = [width for field in self._fields.values() for width in field.widths]
        """The columns of each axis, which share an ARD weight."""
        shrink = min(1, _USUAL_FIELDS / max(len(varied), 1))
        self.weights = [shrink * w for field in self._fields.values() for w in field.weights]

    def encode(self, items: Sequence[Mapping[str, Any]]) -> Encoded:
        rows = [dict(_flattened(item, ())) for item in items]
        columns = [np.empty((len(rows), 0))]
        for path, field in self._fields.items():
            columns += field.columns([row.get(path) for row in rows])
        integers = np.array([[_number(row.get(path)) for path in self._integers] for row in rows])
        integers = np.fmax(integers.reshape(len(rows), len(self._integers)), 1)
        products = integers[:, self._pairs[0]] * integers[:, self._pairs[1]]
        return Encoded(np.hstack(columns, dtype=np.float32), np.hstack([integers, products]))


class _Field:
    """One knob or entry, or one item of it."""

    def __init__(self, examples: Sequence[Any], is_knob: bool) -> None:
        numbers = np.array([_number(value) for value in examples])
        levels = np.unique(numbers[~np.isnan(numbers)])
        self.is_count = bool((levels % 1 == 0).all() and (levels >= 0).all() and (levels > 1).any())
        self._levels = levels
        # Many fractions come from a continuous knob. Its scale is linear unless most are small.
        is_range = is_knob and len(levels) > _MAX_ONE_HOT // 2 and bool((levels % 1).any())
        self._is_linear = is_range and (levels[0] <= 0 or 8 * np.median(levels) > levels[-1])
        # The few values of a numeric knob may each behave in their own way.
        self._numbers_are_choices = is_knob and 2 < len(levels) <= _MAX_ONE_HOT // 2
        counts = Counter(self._label(value) for value in examples)
        common = counts.most_common(_MAX_ONE_HOT) if len(counts) > 1 else []
        self._labels = {label: column for column, (label, _) in enumerate(common)}
        self._has_divisors = (
            self.is_count and len(levels) > 2 and (pow2_factor(levels) < levels).any()
        )
        self.weights = [_SIZE_WEIGHT if len(levels) > 2 else _CHOICE_WEIGHT] * (len(levels) > 1)
        self.weights += [_DETAIL_WEIGHT] * bool(self._has_divisors)
        self.widths = [1] * len(self.weights)
        if self._labels:
            self.weights.append(_CHOICE_WEIGHT if np.isnan(numbers).any() else _DETAIL_WEIGHT)
            self.widths.append(len(self._labels))

    def columns(self, values: Sequence[Any]) -> Iterator[Array]:
        if len(levels := self._levels) > 1:
            numbers = np.array([_number(value) for value in values], float)[:, None]
            numbers = np.where(np.isnan(numbers), levels[len(levels) // 2], numbers)
            low, high = self._scaled(levels[[0, -1]])
            yield ((self._scaled(numbers) - low) / (high - low or 1)).clip(-1, 2)
            if self._has_divisors:
                yield np.log2(pow2_factor(numbers)) / max(np.log2(pow2_factor(levels).max()), 1)
        if self._labels:
            places = np.array([self._place(self._label(value)) for value in values], np.intp)
            yield np.eye(len(self._labels))[places] / 2**0.5

    def _scaled(self, numbers: Array) -> Array:
        """But for a linear range, positive numbers compare by ratio, and others by rank."""
        if self._is_linear:
            return numbers
        if self._levels[0] > 0:
            return np.asarray(np.log(numbers.clip(self._levels[0] / 16)))
        return np.asarray(np.interp(numbers, self._levels, np.arange(len(self._levels))))

    def _label(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return value if self._numbers_are_choices else 0
        return value if value is None or isinstance(value, str) else canonical(value)

    def _place(self, label: Any) -> int:
        if (place := self._labels.get(label)) is not None:
            return place
        return zlib.crc32(repr(label).encode()) % len(self._labels)


def _flattened(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    items = value.items() if isinstance(value, Mapping) else enumerate(value[:_MAX_ITEMS])
    for key, item in items:
        if isinstance(item, dict | list | tuple):
            yield from _flattened(item, (*path, key))
        else:
            yield (*path, key), item


def _number(value: Any) -> float:
    if isinstance(value, int | float):
        return float(max(-_MAX_VALUE, min(value, _MAX_VALUE)))
    return math.nan


class FitFeatures:
    """The fit features that best explain a target, by orthogonal matching pursuit."""

    def __init__(self, workloads: Encoded, configs: Encoded, groups: Array, target: Array) -> None:
        """Each argument has a row for each result. Only differences within a group count."""
        shape = (len(_FORMULAS), workloads.integers.shape[1], configs.integers.shape[1])
        self._chosen = np.indices(shape).reshape(3, -1)  # A formula, a size and a tile for each.
        candidates = self._unscaled(workloads, configs)
        offsets = np.equal.outer(groups, np.unique(groups))
        known = np.hstack([offsets, configs.coordinates], dtype=float)
        kept = _matching_pursuit(known, candidates, target)
        self.count = len(kept)
        self._chosen = self._chosen[:, kept]
        self._centres = np.array([candidates[:, column].mean() for column in kept])
        self._ranges = np.array([4 * candidates[:, column].std() for column in kept])

    def __call__(self, workloads: Encoded, configs: Encoded) -> Array:
        scaled = (self._unscaled(workloads, configs) - self._centres) / self._ranges
        return np.asarray(scaled, np.float32)

    def _unscaled(self, workloads: Encoded, configs: Encoded) -> Array:
        kinds, size_columns, tile_columns = self._chosen
        features = np.empty((len(configs.integers), len(kinds)))
        for kind, formula in enumerate(_FORMULAS):
            at = kinds == kind
            sizes, tiles = (
                workloads.integers[:, size_columns[at]],
                configs.integers[:, tile_columns[at]],
            )
            features[:, at] = formula(sizes, tiles)
        return features


def _matching_pursuit(known: Array, candidates: Array, target: Array) -> list[int]:
    """The columns of `candidates` that, one after another, explain most of what `known` cannot."""
    if not (count := min(_MAX_FITS, len(target) // _ROWS_PER_FIT, candidates.shape[1])):
        return []
    basis, rest = np.linalg.qr(known)[0], np.hstack([candidates, target[:, None]])
    rest -= basis @ (basis.T @ rest)
    ridge = _RIDGE * len(target) * candidates.var(axis=0) + _NEGLIGIBLE
    kept: list[int] = []
    while len(kept) < count:
        norms = np.einsum("ij,ij->j", rest, rest)
        gains = (rest[:, -1] @ rest[:, :-1]) ** 2 / (norms[:-1] + ridge)
        if gains[best := int(gains.argmax())] <= _NEGLIGIBLE:
            break
        kept.append(best)
        rest -= np.outer(rest[:, best], rest[:, best] @ rest / norms[best])
    return kept


def _padding(sizes: Array, tiles: Array) -> Array:
    """The log of the factor by which whole tiles overshoot a size."""
    return np.asarray(np.log(np.ceil(sizes / tiles) * tiles / sizes))


def _remainder(sizes: Array, tiles: Array) -> Array:
    """The share of a size that whole tiles leave over. The root stresses small ones."""
    return np.asarray(np.sqrt((sizes - np.floor(sizes / tiles) * tiles).clip(0) / sizes))


def _coverage(sizes: Array, tiles: Array) -> Array:
    """The share of a size that one tile covers."""
    return np.asarray(np.minimum(tiles / sizes, 1))


_FORMULAS = (_padding, _remainder, _coverage)
