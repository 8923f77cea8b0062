"""Whether an array is close enough to the reference's.

An element must be close against the array's largest value, and also against the values like it:
those in its row, its column or its channel. So scores are not hidden by the boxes beside them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT32_TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 2e-2
"""Of the largest value."""

_LOCAL_FACTOR = 3  # How many times that tolerance is allowed against like values.
_NOISE_FACTOR = 0.005  # This part of it is what long sums and Winograd leave in every element.
_LARGE_SHARE = 0.1
_FEWEST_ALIKE = 8  # Fewer values may all be small by chance.
_INTEGERS_THAT_MAY_DIFFER = 0.01  # An argmax between near equals may go either way.


@dataclass(frozen=True)
class Comparison:
    error: float = 0.0  # Relative to the largest value; or the share of integers that differ.
    problem: str | None = None  # How it differs, as in "in shape: ...", if it does too much.


def compare(got: Any, wanted: Any, tolerance: float = FLOAT32_TOLERANCE) -> Comparison:
    if not isinstance(wanted, np.ndarray) or not isinstance(got, np.ndarray):
        return _compare_containers(got, wanted, tolerance)
    if got.shape != wanted.shape:
        return Comparison(np.inf, f"in shape: {list(got.shape)}, not {list(wanted.shape)}")
    if got.dtype != wanted.dtype:
        return Comparison(np.inf, f"in dtype: {got.dtype}, not {wanted.dtype}")
    got, wanted = np.atleast_1d(got, wanted)
    differs = (got != wanted) & ~((got != got) & (wanted != wanted))
    if not differs.any():
        return Comparison()
    if wanted.dtype.kind != "f":
        share = float(differs.mean())
        if share <= _INTEGERS_THAT_MAY_DIFFER:
            return Comparison(share)
        return Comparison(share, f"in {share:.0%} of its values: {_first(differs, got, wanted)}")
    if (special := differs & ~(np.isfinite(got) & np.isfinite(wanted))).any():
        return Comparison(np.inf, f"in NaN or infinity: {_first(special, got, wanted)}")
    if wanted.dtype == np.float16:
        got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        tolerance = max(tolerance, FLOAT16_TOLERANCE)
    with np.errstate(all="ignore"):
        return _compare_floats(got, wanted, differs, tolerance)


def zero_masked(
    output: NDArray[Any], feed: Mapping[str, Any], mask: str, axes: Sequence[int]
) -> NDArray[Any]:
    """An output as `skip_padding` makes it. `Graph.masked` explains `axes`."""
    is_real = np.asarray(feed[mask]) != 0
    is_real = is_real.any(1) if len(axes) == 1 else is_real.T if axes[0] > axes[1] else is_real
    shape = [side if axis in axes else 1 for axis, side in enumerate(output.shape)]
    return np.where(is_real.reshape(shape), output, np.zeros((), output.dtype))


def _compare_floats(
    got: NDArray[Any], wanted: NDArray[Any], differs: NDArray[Any], tolerance: float
) -> Comparison:
    gaps = np.where(differs, np.abs(got - wanted), 0)
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    largest = max(float(sizes.max()), 1e-30)
    error = float(gaps.max()) / largest
    if error > tolerance:
        where = _first(gaps == gaps.max(), got, wanted)
        return Comparison(
            error, f"by {error:.2g} of its largest value, above {tolerance:g}: {where}"
        )
    # A huge value that is exact, such as a mask's, says nothing of how much sums are rounded.
    rounded = min(largest, max(float(sizes[differs].max()), 1.0))
    # A deep model's rounding can be far more, and then it shows in the large values too.
    seen = float(gaps[sizes >= _LARGE_SHARE * largest].max(initial=0))
    noise = max(_NOISE_FACTOR * tolerance * rounded, 2 * seen)
    if gaps.max() > noise:
        wrong = gaps > noise + _LOCAL_FACTOR * tolerance * np.maximum(sizes, _typical(sizes))
        if wrong.any():
            return Comparison(error, f"in its small values: {_first(wrong, got, wanted)}")
    return Comparison(error)


def _typical(sizes: NDArray[Any]) -> Any:
    """For each element, the least of the array's median and its slices' means. Zeros do not count,
    as a ReLU's are no sign of how large its sums were."""
    counted = sizes > 0
    typical = np.median(sizes[counted]) if counted.any() else 0.0
    for axis in range(sizes.ndim):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        counts = counted.sum(others, keepdims=True)
        means = sizes.sum(others, np.float64, keepdims=True) / np.maximum(counts, 1)
        means = np.where(counts >= _FEWEST_ALIKE, means, np.inf).astype(sizes.dtype)
        typical = np.minimum(typical, means)
    return typical


def _compare_containers(got: Any, wanted: Any, tolerance: float) -> Comparison:
    """Sequences and maps, which only ONNX Runtime's operators make."""
    if isinstance(wanted, dict) and isinstance(got, dict) and got.keys() == wanted.keys():
        return compare(
            np.array([got[key] for key in wanted]), np.array([*wanted.values()]), tolerance
        )
    if isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted):
        parts = [compare(*pair, tolerance) for pair in zip(got, wanted, strict=True)]
        return max(parts, key=lambda c: (c.problem is not None, c.error), default=Comparison())
    if got is None and wanted is None:
        return Comparison()
    return Comparison(np.inf, "in kind or in length")


def _first(marked: NDArray[Any], got: NDArray[Any], wanted: NDArray[Any]) -> str:
    at = np.unravel_index(marked.argmax(), marked.shape)
    return f"at {[*map(int, at)]} it is {got[at]!s}, not {wanted[at]!s}"
