"""Turns knob values into columns that trees can split on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.space.knobs import Knob, Listed, Permutation

Encoder = Callable[[int], Sequence[float]]

_MAX_ONE_HOT = 16
_MAX_PAIRED = 16
_EXACT = 2.0**53


class KnobFeatures:
    """Each value, each product of two, and the power of two and the odd part in all of those.

    Speed follows products (a tile's area against the registers) and divisibility (a width against
    the vector's), and a tree can express neither from the raw values.
    """

    def __init__(self, knobs: Sequence[Knob]) -> None:
        self._sizes: list[tuple[int, Encoder]] = []
        self._labels: list[tuple[int, Encoder]] = []
        for at, knob in enumerate(knobs):
            if knob.size > 1 or len(knobs) == 1:
                numeric = _is_numeric(knob)
                encode = functools.partial(_numbers if numeric else _label, knob)
                family = self._sizes if numeric else self._labels
                family.append((at, functools.lru_cache(maxsize=4096)(encode)))

    def rows(self, points: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        sizes = _columns(self._sizes, points)
        first, second = np.triu_indices(min(sizes.shape[1], _MAX_PAIRED), k=1)
        sizes = np.hstack([sizes, sizes[:, first] * sizes[:, second]]).clip(-_EXACT, _EXACT)
        whole = sizes.astype(np.int64)
        twos = np.maximum(whole & -whole, 1)
        columns = [sizes, twos, whole / twos, _columns(self._labels, points)]
        return np.hstack(columns, dtype=np.float32)


def _columns(
    encoders: Sequence[tuple[int, Encoder]], points: Sequence[Sequence[int]]
) -> NDArray[np.float64]:
    blocks = [np.array([encode(point[at]) for point in points]) for at, encode in encoders]
    return np.hstack([np.empty((len(points), 0)), *blocks])


def _is_numeric(knob: Knob) -> bool:
    """Whether every value is a number, or every value a list of the same count of numbers."""
    if not isinstance(knob, Listed):
        return not isinstance(knob, Permutation)
    values = [_as_list(value) for value in knob]
    return all(
        len(value) == len(values[0]) and all(isinstance(item, int | float) for item in value)
        for value in values
    )


def _numbers(knob: Knob, position: int) -> list[float]:
    return [float(max(-_EXACT, min(item, _EXACT))) for item in _as_list(knob.value(position))]


def _label(knob: Knob, position: int) -> list[float]:
    if isinstance(knob, Permutation):
        order = knob.value(position)
        return [float(order.index(item)) for item in knob.items]
    one_hot = range(knob.size) if knob.size <= _MAX_ONE_HOT else ()
    return [float(position), *(float(position == other) for other in one_hot)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
