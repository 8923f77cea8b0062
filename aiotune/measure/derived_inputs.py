"""Derives a different array from a given one, keeping the properties that a kernel may rely on.

Each derivation returns None if it cannot change the array safely. They keep the shape, the range of
the values (but for a constant), whole numbers, sums and norms of 1, sorted order, symmetry and
triangular form. They cannot see every precondition, such as a relation between two arrays.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Derivation = Callable[[Array, int], Array | None]
"""Takes an array and a seed. Each seed gives another result."""

_SAMPLE = 4096  # The rows that are looked at for signs of order.
_HEAD = 64  # The first elements, which settle most questions without a pass over the rest.
_FEW_ROWS = 16  # With fewer, order cannot be told from chance.
# Few values cross a threshold when scaled so, yet each seed gives floats of that width new bits.
_NUDGE, _NARROW_NUDGE = (0.999, 0.9999), (0.97, 0.998)
_PART = 0.27, 0.32  # A stretch that holds no end, half, third or quarter of an array.


def derive(derivation: Derivation, array: Array, seed: int) -> Array | None:
    """The derived array, or None if it would be the same."""
    if not array.size or array.dtype.kind not in "biufc":
        return None
    with np.errstate(all="ignore"):
        rows = _as_rows(np.atleast_1d(array))
        result = derivation(rows, seed)
    if result is None or are_equal(result, rows):
        return None
    return result.reshape(array.shape)


def are_equal(first: Array, second: Array) -> bool:
    """Whether two arrays of one shape hold the same values. NaN equals NaN."""
    if first.dtype.kind not in "fc":
        return np.array_equal(first, second)
    if not np.array_equal(first.flat[:_HEAD], second.flat[:_HEAD], equal_nan=True):
        return False
    return bool(np.all((first == second) | ((first != first) & (second != second))))


def scaled(array: Array, seed: int, factors: tuple[float, float] = (0.6, 0.9)) -> Array | None:
    """Shrink real numbers towards the one nearest to 0. No two of them change their order."""
    if array.dtype.kind not in "fc" or _is_whole(array) or _is_normalised(array):
        return None
    factor = np.random.default_rng(seed).uniform(*factors)
    if array.dtype.kind == "c":
        return np.asarray(array * factor, array.dtype)
    # NumPy computes in float16 thirty times slower.
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    low, high = _range(wide)
    if low == high:
        return np.asarray(wide * factor, array.dtype)
    if _is_sorted(array):
        return _warped(array, factor)
    nearest = min(max(low, 0.0), high)
    result: Array = wide - nearest
    result *= factor
    result += nearest
    return np.clip(result, low, high, out=result).astype(array.dtype, copy=False)


def shuffled(array: Array, seed: int) -> Array | None:
    """Reorder the rows. Arrays of one length get the same order, so that they stay parallel."""
    if not _is_unordered(array):
        return None
    if len(array) < _FEW_ROWS:
        return np.roll(array, 1 + seed % (len(array) - 1), axis=0)
    return array[np.random.default_rng(seed).permutation(len(array))]


def resampled(array: Array, seed: int) -> Array | None:
    """A last resort for whole numbers: values may repeat, and a constant float grows."""
    if not _is_whole(array):
        return None
    low, high = _range(array)
    if low == high:
        return array * (1 + seed) if array.dtype.kind == "f" and array.size > 1 else None
    rng = np.random.default_rng(seed)
    if _is_sorted(array):
        return _warped(array, rng.uniform(0.3, 0.7))
    # In so narrow a range, values that are all distinct are meant to be, as in a permutation.
    may_be_distinct = array.size <= high - low + 1 < array.size**2 / 4
    if not _is_unordered(array) or (may_be_distinct and len(np.unique(array)) == array.size):
        return None
    return array[rng.integers(len(array), size=len(array))]


def changed_in_part(array: Array, seed: int) -> Array | None:
    """Change only a few inner elements, which a cache that is keyed on a few others overlooks."""
    if len(array) < 2:
        return None
    start, end = (int(len(array) * share) for share in _PART)
    rows = slice(start | 1, max(end, start + 4), 2)  # Odd rows, as keys take even strides.
    result, whole = array.copy(), scaled(array, seed)
    if _is_unordered(array):
        whole = resampled(array, seed) if whole is None else whole
        result[rows] = np.roll(array[rows], 1, axis=0) if whole is None else whole[rows]
    elif whole is not None and array.dtype.kind == "f" and _is_sorted(array) and end > start + 2:
        result[start:end] = _warped(array[start:end], 0.5)
    else:
        return None
    return result


def nudged(array: Array, seed: int) -> Array | None:
    """An input that was never seen, but takes the same branches and so the same time."""
    factors = _NUDGE if array.real.itemsize > 2 else _NARROW_NUDGE
    if (changed := scaled(array, seed, factors)) is not None:
        return changed
    result, rng = array.copy(), np.random.default_rng(seed)
    if array.ndim == 1 and array.dtype.kind in "iu" and _is_sorted(array):
        gaps = 1 + np.flatnonzero((array[2:] > array[1:-1]) & (array[2:] - 1 > array[1:-1]))
        if len(gaps) < _FEW_ROWS:
            return None
        result[rng.choice(gaps, 3, replace=False)] += 1
        return result
    if not _is_unordered(array):
        return None
    rows = rng.choice(len(array), min(len(array), 3), replace=False)
    result[rows] = array[np.roll(rows, 1)]
    return result


def _range(array: Array) -> tuple[float, float]:
    low, high = float(array.min()), float(array.max())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    values = array[np.isfinite(array)]
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _warped(array: Array, factor: float) -> Array:
    """A rising function of the values that keeps both ends, as offsets and distributions need."""
    low, high = _range(array)
    share = (array.astype(float) - low) / (high - low)
    values = np.clip(low + (high - low) * share * (factor + (1 - factor) * share), low, high)
    values = np.rint(values) if _is_whole(array) else values
    return np.where((share > 0) & (share < 1), values.astype(array.dtype), array)


def _is_whole(array: Array) -> bool:
    if array.dtype.kind != "f":
        return array.dtype.kind != "c"
    return all(np.array_equal(part, np.rint(part), True) for part in (array.flat[:_HEAD], array))


def _is_sorted(array: Array) -> bool:
    flat = array.reshape(-1)
    return all(
        np.all(part[1:] >= part[:-1]) or np.all(part[1:] <= part[:-1])
        for part in (flat[:_HEAD], flat)
    )


def _is_normalised(array: Array) -> bool:
    """Whether it holds probabilities or unit vectors, or has ones on its diagonal."""
    if (matrix := _as_square(array)) is not None and np.all(matrix.diagonal() == 1):
        return True
    tolerance = _tolerance(array)

    def sums_to_one(power: int, axis: int | None) -> bool:
        line = tuple(slice(None) if index == axis else 0 for index in range(array.ndim))
        start = array.flat[:_SAMPLE] if axis is None else array[line]
        if (np.abs(start) ** power).sum(dtype=float) > 1 + 2 * tolerance:
            return False
        return np.allclose((np.abs(array) ** power).sum(axis, float), 1, 0, tolerance)

    return any(sums_to_one(power, axis) for power in (1, 2) for axis in (None, *range(array.ndim)))


def _as_rows(array: Array) -> Array:
    """A flat array of probabilities or of unit vectors, with a row for each."""
    if array.ndim != 1 or array.dtype.kind not in "fc":
        return array
    sizes, tolerance = np.abs(array[: 1 << 17]).astype(float), _tolerance(array)
    for sums in (np.cumsum(sizes), np.cumsum(sizes * sizes)):
        shortest = max(int(np.searchsorted(sums, 1 - tolerance)) + 1, 2)
        for length in range(shortest, min(shortest + 64, array.size // 2, len(sums)) + 1):
            totals = np.diff(sums[length - 1 :: length], prepend=0)
            if array.size % length == 0 and np.allclose(totals, 1, 0, tolerance):
                return array.reshape(-1, length)
    return array


def _tolerance(array: Array) -> float:
    return max(4 * float(np.finfo(array.dtype).eps), 1e-6)


def _is_unordered(array: Array) -> bool:
    """Whether its rows look like independent draws, so that another order is just as meaningful."""
    if len(array) < 2 or _is_sorted(array):
        return False
    if (matrix := _as_square(array)) is not None and _has_diagonal_structure(matrix):
        return False
    rows = array.real.reshape(len(array), -1)
    if np.all(rows[1:, 0] >= rows[:-1, 0]) and len(rows) >= _FEW_ROWS:
        return False
    # Runs, as in the columns of a sparse matrix, make steps in one direction more common.
    start = rows[:_SAMPLE, 0]
    rises, falls = np.sum(start[1:] > start[:-1]), np.sum(start[1:] < start[:-1])
    if abs(int(rises) - int(falls)) > 2.5 * math.sqrt(rises + falls):
        return False
    # A trend, as in the parents of a tree's nodes, puts the larger values at one end.
    spread = rows[:: max(len(rows) // _SAMPLE, 1), 0]
    is_large, half = spread > np.sort(spread)[len(spread) // 2], len(spread) // 2
    lean = int(is_large[:half].sum()) - int(is_large[-half:].sum())
    return abs(lean) <= 2 * math.sqrt(len(spread))


def _as_square(array: Array) -> Array | None:
    side = math.isqrt(array.size) if array.ndim == 1 else array.shape[-1]
    is_square = side * side == array.size if array.ndim == 1 else array.shape[-2:] == (side, side)
    return array.reshape(-1, side, side)[0] if is_square and side > 1 else None


def _has_diagonal_structure(matrix: Array) -> bool:
    """Whether it is symmetric or triangular, or each row is largest on the diagonal."""
    corner = np.abs(matrix[:64, :64].astype(complex))
    is_triangular = not np.triu(corner, 1).any() or not np.tril(corner, -1).any()
    is_dominant = np.all(corner.diagonal() >= corner.max(axis=1))
    return bool(is_triangular or is_dominant or np.allclose(corner, corner.T))
