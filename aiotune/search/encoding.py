"""Encodes the points of a knob space as numbers for the trees and the Gaussian process.

The trees see each number, each product of two, and the power of two and odd part of those. Speed
follows products (a tile's area against the registers) and divisibility (a width against the
vector's), and a tree can express neither from the raw values. The process sees each number's
rank, log and divisibility by two, each choice's identity, and each item's place in a permutation.
Of a continuous knob, both see only its fraction of the range.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, show
from aiotune.search.knob_space import KnobPoint
from aiotune.search.protocols import Features, GPFeatures
from aiotune.space.continuous import Continuous
from aiotune.space.knobs import Conditional, Knob, Permutation

MAX_TABULATED = 256  # A knob of up to this many values is encoded once, in full.
MAX_DETAILED = 40  # With more knobs than this, none gets the axes of `_DETAIL_WEIGHT`.

_MAX_PAIRED = 12  # Only the first numbers are multiplied, since pairs grow quadratically.
_USUAL_KNOBS = 7  # With more knobs, the weights shrink, so that points stay correlated.
_SURVEY_SIZE = 256  # Evenly spaced values from which a knob's type and range are inferred.
_MAX_ONE_HOT, _HASH_BITS = 48, 24  # A larger knob's values are told apart by a hash.
_MAX_TREE_CATEGORIES = 16  # The trees see only this many of those columns.
_DENSE_FACTOR = 0.2  # Discounts divisibility in a hashed knob, which is likely a plain quantity.
# The prior weights of an axis: a number's size; one of a few choices; divisibility or identity.
_SIZE_WEIGHT, _CHOICE_WEIGHT, _DETAIL_WEIGHT = 1.0, 0.3, 0.15
_RANGE_WEIGHT = 5.0  # That of a continuous knob: a lengthscale of about half of its range.
# Clipping keeps a product of two values within float64, and a feature within float32.
_MAX_VALUE, _MAX_FEATURE, _MAX_USER_FEATURE = 1e150, 1e37, 1e30
_MAX_EXACT = 2**53  # Up to here, float64 holds every integer.

_Axis = tuple[NDArray[Any], float]  # Its columns, and its prior weight.


@dataclass(frozen=True)
class KnobTable:
    """The encoding of one knob, with a row for each of some positions."""

    numbers: NDArray[np.float64]  # For the trees, which also see them multiplied in pairs.
    categories: NDArray[np.float32]  # For the trees, as they are.
    coordinates: NDArray[np.float32]  # This and the next are parts of `GPFeatures`.
    pow2_count: NDArray[np.float32]


class FeatureEncoder:
    """Encodes whole points, by looking up a row in each knob's table."""

    def __init__(self, knobs: Sequence[Knob], user_features: "UserFeatures | None" = None) -> None:
        self._user = user_features
        self.varied = [index for index, knob in enumerate(knobs) if knob.size > 1] or [0]
        """The indices of the knobs that have columns."""
        detailed = len(self.varied) <= MAX_DETAILED
        encoders = [
            RangeEncoder(knob) if knob.continuous else KnobEncoder(knob, detailed=detailed)
            for knob in map(knobs.__getitem__, self.varied)
        ]
        starts = itertools.accumulate((sum(encoder.widths) for encoder in encoders), initial=0)
        self.fraction_columns = {
            index: start
            for index, start in zip(self.varied, starts, strict=False)
            if knobs[index].continuous
        }
        """For each continuous knob, the column of the coordinates that holds its fraction."""
        self._encoders = dict(zip(self.varied, encoders, strict=True))
        self._full_tables = {
            index: encoder.table(range(knobs[index].size))
            for index, encoder in self._encoders.items()
            if knobs[index].size <= MAX_TABULATED
        }
        widths = [width for encoder in encoders for width in encoder.widths]
        self._axes = np.repeat(np.arange(len(widths)), np.array(widths, np.intp))
        weights = np.array([weight for encoder in encoders for weight in encoder.weights])
        self._weights = weights * min(1, _USUAL_KNOBS / len(self.varied))
        count = sum(encoder.table([0]).numbers.shape[1] for encoder in encoders)
        self._pairs = np.triu_indices(min(count, _MAX_PAIRED), k=1)

    def table(self, index: int, positions: Sequence[int]) -> KnobTable:
        """Rows for some positions of a large knob. A small knob's table always has them all."""
        return self._full_tables.get(index) or self._encoders[index].table(positions)

    def encode(self, points: Sequence[KnobPoint]) -> Features:
        tables, picks = [], np.empty((len(self.varied), len(points)), np.intp)
        by_knob = list(zip(*points, strict=True))
        for index, pick in zip(self.varied, picks, strict=True):
            positions = by_knob[index] if points else ()
            tables.append(self.table(index, positions))
            pick[:] = positions if index in self._full_tables else np.arange(len(points))
        return self.look_up(tables, picks, points)

    def look_up(
        self, tables: Sequence[KnobTable], picks: NDArray[np.intp], points: Sequence[KnobPoint]
    ) -> Features:
        """`picks[k, p]` is the row of `tables[k]` that holds the value of `points[p]`."""

        def gather(field: str) -> list[NDArray[Any]]:
            pairs = zip(tables, picks, strict=True)
            return [getattr(table, field).take(pick, axis=0) for table, pick in pairs]

        numbers = np.concatenate(gather("numbers"), axis=1)
        first, second = self._pairs
        products = numbers[:, first] * numbers[:, second]
        numbers = np.hstack([numbers, products]).clip(-_MAX_FEATURE, _MAX_FEATURE)
        pow2 = pow2_factor(numbers)
        user = self._user.rows(points) if self._user else np.empty((len(points), 0), np.float32)
        columns = [user, numbers, pow2, numbers / pow2, *gather("categories")]
        coordinates = np.concatenate(gather("coordinates"), axis=1)
        pow2_count = np.sum(gather("pow2_count"), axis=0)
        gp = GPFeatures(coordinates, self._axes, self._weights, pow2_count, user)
        return Features(np.hstack(columns, dtype=np.float32), gp=gp)


class RangeEncoder:
    """Encodes a continuous knob. Where it is inactive, it lies in the middle and is flagged."""

    def __init__(self, knob: Knob) -> None:
        inner = knob.inner if isinstance(knob, Conditional) else knob
        assert isinstance(inner, Continuous)
        self._fraction, self._first = inner.fraction, knob.size - inner.size
        self.weights = [_RANGE_WEIGHT, _CHOICE_WEIGHT][: 1 + self._first]
        self.widths = [1] * len(self.weights)

    def table(self, positions: Sequence[int]) -> KnobTable:
        fraction, first = self._fraction, self._first
        fractions = np.array([fraction(at - first) if at >= first else 0.5 for at in positions])
        flags = np.zeros((len(positions), first), np.float32)
        if first:
            flags[:, 0] = [not position for position in positions]
        coordinates = np.hstack([fractions[:, None], flags], dtype=np.float32)
        return KnobTable(fractions[:, None], flags, coordinates, np.zeros(len(flags), np.float32))


class KnobEncoder:
    """Encodes one knob. It infers the knob's type from a survey, as it may be too large to list."""

    def __init__(self, knob: Knob, *, detailed: bool = True) -> None:
        self._knob = knob
        self._detailed = detailed
        self._pow2_weight = 1.0 if knob.size <= _MAX_ONE_HOT else _DENSE_FACTOR
        survey = knob.evenly_spaced(_SURVEY_SIZE)
        inner = knob.inner if isinstance(knob, Conditional) else knob
        self._items = inner.items if isinstance(inner, Permutation) else None
        self._numbers = functools.lru_cache(maxsize=4096)(self._read_numbers)
        surveyed = [self._numbers(position) for position in survey]
        widths = [len(row) for row in surveyed]
        # A regular value has the commonest count of numbers, other than none.
        self._width = max(sorted(set(widths) - {0}), key=widths.count, default=0)
        self._irregular = len(widths) - widths.count(self._width) if self._width else knob.size
        self._seen = np.array([row for row in surveyed if len(row) == self._width])
        axes = self._axes(survey, self._values(survey))
        self._varies = [bool(np.ptp(columns, axis=0).any()) for columns, _ in axes]
        axes = [axis for axis, varies in zip(axes, self._varies, strict=True) if varies]
        self.weights = [weight for _, weight in axes]
        self.widths = [columns.shape[1] for columns, _ in axes]

    def table(self, positions: Sequence[int]) -> KnobTable:
        values = self._values(positions)
        empty = np.empty((len(positions), 0))
        axes = zip(self._axes(positions, values), self._varies, strict=True)
        coordinates = np.hstack([empty, *(columns for (columns, _), varies in axes if varies)])
        numbers, categories = np.nan_to_num(values), empty
        if self._items is not None:
            numbers, categories = empty, numbers
        elif self._irregular:
            identity = self._identity(positions)
            ordinal = identity.argmax(axis=1)[:, None]
            categories = np.hstack([identity[:, :_MAX_TREE_CATEGORIES], ordinal])
        pow2_count = np.zeros(len(positions))
        for column, seen in zip(numbers.T, self._seen.T, strict=False):
            if _are_positive_integers(seen) and self._knob.size > 2:
                pow2_count += (_is_pow2(column) - _is_pow2(seen).mean()) * self._pow2_weight
        singles = (array.astype(np.float32) for array in (categories, coordinates, pow2_count))
        return KnobTable(numbers, *singles)

    def _read_numbers(self, position: int) -> list[float]:
        """The numbers in a value, or none if it is not numeric. A permutation gives its inverse."""
        value = self._knob.value(position)
        if self._items is not None and value is not None:
            order = [self._items.position(item) or 0 for item in value]
            return [float(place) for place in np.argsort(order)]
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, int | float) for item in items):
            return [float(max(-_MAX_VALUE, min(item, _MAX_VALUE))) for item in items]
        return []

    def _values(self, positions: Sequence[int]) -> NDArray[np.float64]:
        """Each position's numbers. An irregular value, as of an inactive knob, gives NaNs."""
        absent = [np.nan] * self._width
        rows = [row if len(row) == self._width else absent for row in map(self._numbers, positions)]
        return np.array(rows, float).reshape(len(positions), self._width)

    def _axes(self, positions: Sequence[int], values: NDArray[Any]) -> list[_Axis]:
        """The Gaussian process's axes for this knob, each with a range of about 1."""
        size, width = self._knob.size, self._width
        if size == 2:
            return [(np.array(positions, float)[:, None], _CHOICE_WEIGHT)]
        axes: list[_Axis] = []
        if self._items is not None:
            axes.append((np.nan_to_num(values / width, nan=0.5), _SIZE_WEIGHT / width**0.5))
        else:
            for column, seen in zip(values.T, self._seen.T, strict=True):
                for axis, weight in self._numeric_axes(column, seen):
                    axes.append((axis[:, None], weight * width**-0.5))
        if width and self._irregular:
            axes.append((np.isnan(values[:, :1]).astype(float), _CHOICE_WEIGHT))
        if self._irregular > 1:
            axes.append((self._identity(positions) / 2**0.5, _CHOICE_WEIGHT))
        elif self._detailed and size <= _MAX_ONE_HOT:
            axes.append((self._identity(positions) / 2**0.5, _DETAIL_WEIGHT))
        return axes

    def _numeric_axes(self, column: NDArray[Any], seen: NDArray[Any]) -> list[_Axis]:
        """A number's rank; its log, if that says more; and an integer's divisibility by two."""
        levels = np.unique(seen)
        filled = np.where(np.isnan(column), levels[len(levels) // 2], column)
        rank = np.interp(filled, levels, np.linspace(0, 1, len(levels)))
        axes = [(rank, _SIZE_WEIGHT)]
        if levels[0] > 0 and len(levels) > 2:
            logs = np.log(levels)
            if np.ptp(np.diff(logs)) > 0.1 * np.diff(logs).mean():  # The series is not geometric.
                log = (np.log(filled.clip(levels[0] / 2)) - logs[0]) / np.ptp(logs)
                axes = [(rank, 0.3 * _SIZE_WEIGHT), (log, 0.7 * _SIZE_WEIGHT)]
        if self._detailed and _are_positive_integers(seen) and not _is_pow2(seen).all():
            most = max(np.log2(pow2_factor(levels).max()), 1)
            weight = _DETAIL_WEIGHT * self._pow2_weight
            axes += [(np.log2(pow2_factor(filled)) / most, weight), (_is_pow2(filled), weight)]
        return axes

    def _identity(self, positions: Sequence[int]) -> NDArray[Any]:
        """One-hot rows, or for a large knob hashed ones. Any two are about sqrt(2) apart."""
        if self._knob.size <= _MAX_ONE_HOT:
            return np.eye(self._knob.size).take(positions, axis=0)
        hashes = np.array([zlib.crc32(b"%x" % position) for position in positions], np.int64)
        bits = hashes[:, None] >> np.arange(_HASH_BITS) & 1
        return np.asarray(bits * 2 / _HASH_BITS**0.5)


class UserFeatures:
    """Calls a task's `features=` on valid configs only, and holds it to its first answer's keys."""

    def __init__(
        self, function: Callable[[Config], Any], to_config: Callable[[KnobPoint], Config]
    ) -> None:
        self._function = function
        self._to_config = to_config
        self._keys: list[Any] | None = None
        self._row = functools.lru_cache(maxsize=2**14)(self._call)

    def rows(self, points: Sequence[KnobPoint]) -> NDArray[np.float32]:
        rows = np.array([self._row(point) for point in points], np.float32)
        return rows.reshape(len(points), len(self._keys or ()))

    def _call(self, point: KnobPoint) -> list[float]:
        try:
            return self._checked(self._function(self._to_config(point)))
        except Exception as error:
            raise InputError(
                f"The features function failed at {show(self._to_config(point))}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _checked(self, answer: Any) -> list[float]:
        if isinstance(answer, str | bytes | Set) or not isinstance(answer, Iterable):
            raise TypeError(f"it returned {answer!r:.80}, not a list or a dict of numbers")
        named = dict(answer if isinstance(answer, Mapping) else enumerate(answer))
        if self._keys is None:
            self._keys = list(named)
        if named.keys() != set(self._keys):
            raise ValueError(
                f"it returned the features {list(named)}, but {self._keys} for another config"
            )
        for key, value in named.items():
            is_number = isinstance(value, Real | np.bool_)
            if not is_number or not abs(value) < math.inf:
                raise ValueError(f"feature {key!r} is {value!r:.80}, not a finite number")
        limit = _MAX_USER_FEATURE
        return [float(max(-limit, min(named[key], limit))) for key in self._keys]


def pow2_factor(numbers: NDArray[Any]) -> NDArray[np.int64]:
    """The largest power of two that divides each number."""
    whole = numbers.clip(-_MAX_EXACT, _MAX_EXACT).astype(np.int64)
    return np.asarray(np.maximum(whole & -whole, 1))


def _is_pow2(numbers: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(pow2_factor(numbers) == numbers, float)


def _are_positive_integers(numbers: NDArray[Any]) -> bool:
    return bool(((numbers > 0) & (numbers < _MAX_EXACT) & (numbers % 1 == 0)).all())
