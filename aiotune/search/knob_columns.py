"""Turns the values of one knob into numbers for the models."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.space.knobs import Conditional, Knob, Permutation

EXACT = 2**53

_SURVEYED = 256
_MAX_IDENTIFIED = 48
_MAX_ONE_HOT = 16
_HASH_BITS = 24
_DENSE = 0.2
"""How far divisibility counts for a knob of many values, which is more likely a plain quantity."""
_LARGEST = 1e150
_PLACE, _SWITCH, _DETAIL = 1.0, 0.3, 0.15
"""First guesses at the weight of: a value's size; one of a few choices; a finer trait."""

_Axis = tuple[NDArray[Any], float]


@dataclass(frozen=True)
class Table:
    """A row for each of some positions."""

    sizes: NDArray[np.float64]
    """Numbers, which the trees also see multiplied in pairs."""
    labels: NDArray[np.float32]
    places: NDArray[np.float32]
    pow2_count: NDArray[np.float32]


class KnobColumns:
    """Learns a knob's nature from a survey of its values, since there may be too many to list."""

    def __init__(self, knob: Knob, *, detailed: bool = True) -> None:
        self._knob = knob
        self._detailed = detailed
        self._fineness = 1.0 if knob.size <= _MAX_IDENTIFIED else _DENSE
        count = min(knob.size, _SURVEYED)
        survey = [(knob.size - 1) * at // max(count - 1, 1) for at in range(count)]
        inner = knob.inner if isinstance(knob, Conditional) else knob
        self._items = inner.items if isinstance(inner, Permutation) else None
        self._numbers = functools.lru_cache(maxsize=4096)(self._read)
        widths = [len(self._numbers(position)) for position in survey]
        self._width = max(sorted(set(widths)), key=lambda width: bool(width) * widths.count(width))
        self._odd_ones = len(widths) - widths.count(self._width) if self._width else knob.size
        self._seen = np.array(
            [self._numbers(at) for at in survey if len(self._numbers(at)) == self._width]
        )
        axes = self._axes(survey, self._values(survey))
        self._kept = [bool(np.ptp(columns, axis=0).any()) for columns, _ in axes]
        axes = [axis for axis, kept in zip(axes, self._kept, strict=True) if kept]
        self.weights = [weight for _, weight in axes]
        self.widths = [columns.shape[1] for columns, _ in axes]

    def table(self, positions: Sequence[int]) -> Table:
        values = self._values(positions)
        nothing = np.empty((len(positions), 0))
        axes = zip(self._axes(positions, values), self._kept, strict=True)
        places = np.hstack([nothing, *(columns for (columns, _), kept in axes if kept)])
        sizes = np.nan_to_num(values)
        labels = [nothing]
        if self._items is not None:
            sizes, labels = nothing, [sizes]
        elif self._odd_ones:
            identity = self._identity(positions)
            labels = [identity[:, :_MAX_ONE_HOT], identity.argmax(axis=1)[:, None]]
        pow2_count = np.zeros(len(positions))
        for column, seen in zip(sizes.T, self._seen.T, strict=False):
            if _are_counts(seen) and self._knob.size > 2:
                pow2_count += (_is_power(column) - _is_power(seen).mean()) * self._fineness
        single = np.float32
        return Table(
            sizes, np.hstack(labels, dtype=single), places.astype(single), pow2_count.astype(single)
        )

    def _read(self, position: int) -> list[float]:
        """The numbers in a value; none if it is not made of numbers."""
        value = self._knob.value(position)
        if self._items is not None and value is not None:
            order = [self._items.position(item) or 0 for item in value]
            return [float(place) for place in np.argsort(order)]
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, int | float) for item in items):
            return [float(max(-_LARGEST, min(item, _LARGEST))) for item in items]
        return []

    def _values(self, positions: Sequence[int]) -> NDArray[np.float64]:
        """NaN stands for a value unlike the others, such as that of an inactive knob."""
        absent = [np.nan] * self._width
        rows = [row if len(row) == self._width else absent for row in map(self._numbers, positions)]
        return np.array(rows, float).reshape(len(positions), self._width)

    def _axes(self, positions: Sequence[int], values: NDArray[Any]) -> list[_Axis]:
        size = self._knob.size
        if size == 2:
            return [(np.array(positions, float)[:, None], _SWITCH)]
        axes: list[_Axis] = []
        if self._items is not None:
            axes.append((np.nan_to_num(values / self._width, nan=0.5), _PLACE / self._width**0.5))
        else:
            for column, seen in zip(values.T, self._seen.T, strict=True):
                share = self._width**-0.5
                axes += [(one[:, None], w * share) for one, w in self._traits(column, seen)]
        if self._width and self._odd_ones:
            axes.append((np.isnan(values[:, :1]).astype(float), _SWITCH))
        if self._odd_ones > 1:
            axes.append((self._identity(positions) / 2**0.5, _SWITCH))
        elif self._detailed and size <= _MAX_IDENTIFIED:
            axes.append((self._identity(positions) / 2**0.5, _DETAIL))
        return axes

    def _traits(self, column: NDArray[Any], seen: NDArray[Any]) -> list[_Axis]:
        """A number's size on two scales and, of a count, how it divides by two."""
        ladder = np.unique(seen)
        filled = np.where(np.isnan(column), ladder[len(ladder) // 2], column)
        rung = np.interp(filled, ladder, np.linspace(0, 1, len(ladder)))
        traits = [(rung, _PLACE)]
        if ladder[0] > 0 and len(ladder) > 2:
            logs = np.log(ladder)
            if np.ptp(np.diff(logs)) > 0.1 * np.diff(logs).mean():
                log = (np.log(filled.clip(ladder[0] / 2)) - logs[0]) / np.ptp(logs)
                traits = [(rung, 0.3 * _PLACE), (log, 0.7 * _PLACE)]
        if self._detailed and _are_counts(seen) and not _is_power(seen).all():
            most = max(np.log2(twos(ladder).max()), 1)
            weight = _DETAIL * self._fineness
            traits += [(np.log2(twos(filled)) / most, weight), (_is_power(filled), weight)]
        return traits

    def _identity(self, positions: Sequence[int]) -> NDArray[Any]:
        """Rows that are all about as far from each other."""
        if self._knob.size <= _MAX_IDENTIFIED:
            return np.eye(self._knob.size).take(positions, axis=0)
        hashes = np.array([zlib.crc32(b"%x" % position) for position in positions], np.int64)
        bits = hashes[:, None] >> np.arange(_HASH_BITS) & 1
        return np.asarray(bits * 2 / _HASH_BITS**0.5)


def twos(numbers: NDArray[Any]) -> NDArray[np.int64]:
    """The largest power of two that divides each."""
    whole = numbers.clip(-EXACT, EXACT).astype(np.int64)
    return np.asarray(np.maximum(whole & -whole, 1))


def _is_power(numbers: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(twos(numbers) == numbers, float)


def _are_counts(numbers: NDArray[Any]) -> bool:
    return bool(((numbers > 0) & (numbers < EXACT) & (numbers % 1 == 0)).all())
