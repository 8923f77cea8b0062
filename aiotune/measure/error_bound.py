"""Estimates the rounding error of outputs that are long sums, by perturbing the inputs.

A bound that follows only the size of the result is too tight where terms cancel, and too loose
where thousands add up. Scaling each input by a random 1 +- d moves a sum of n terms t by about
d * norm, where norm = sqrt(sum(t^2)). If the terms add up, n is about (|sum| / norm)^2. Adding them
in turn loses about epsilon * sqrt(n) * (|sum| + norm), as the rounding errors are a random walk.
So float32 shows one dropped term in about 40,000.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]

_PERTURBATION = 2.0**-8  # This is d: 0.4%, far above rounding error, yet small enough to be linear.
_MIN_INPUT_SIZE = 2048  # With shorter inputs, the default tolerances are good enough.
_MIN_RESPONSES = 8  # Per output. Each element gives one, so the reference runs 2 to 9 more times.
_MAX_SECONDS = 1.0  # If those runs would take longer, the default tolerances stand.
_MAD_TO_SIGMA = 1.48  # Turns a median absolute deviation into a normal standard deviation.


@dataclass(frozen=True)
class ErrorBound:
    norm: float
    max_terms: float
    term_size: float | None
    """Known only if the terms add up rather than cancel, and their rounding errors are random."""

    def adjust(self, bound: NDArray[Any], sizes: NDArray[Any], epsilon: float) -> NDArray[Any]:
        """Tighten `bound` to half a term, but keep it above what adding in turn may lose."""
        rounding = epsilon * math.sqrt(self.max_terms) * (sizes + self.norm)
        if self.term_size is not None:
            bound = np.minimum(bound, self.term_size / 2)
        return np.asarray(np.maximum(bound, rounding))


def estimate_error_bounds(
    inputs: Arrays, expected: Arrays, compute: Callable[[], Arrays], seconds: float
) -> list[ErrorBound | None]:
    """A bound for each expected array. `compute` takes `seconds`, and reads `inputs` afresh."""
    floats = [array for array in inputs if array.dtype in (np.float32, np.float64)]
    longest = max((array.size for array in floats), default=0)
    fewest = min((out.size for out in expected if out.dtype.kind == "f" and out.size), default=0)
    draws = math.ceil(_MIN_RESPONSES / max(fewest, 1))
    if longest < _MIN_INPUT_SIZE or not fewest or (draws + 1) * seconds > _MAX_SECONDS:
        return [None] * len(expected)
    originals = [array.copy() for array in floats]

    def perturbed(seed: int, amount: float) -> Arrays:
        rng = np.random.default_rng(seed)
        for array, original in zip(floats, originals, strict=True):
            factors = np.array([1 - amount, 1 + amount], array.dtype)
            np.multiply(original, factors[rng.integers(2, size=array.shape, dtype="u1")], out=array)
        return compute()

    try:
        with np.errstate(all="ignore"):
            doubled = perturbed(0, 2 * _PERTURBATION)
            answers = [perturbed(seed, _PERTURBATION) for seed in range(draws)]
            varied = all(_is_varied(array) for array in originals if array.size == longest)
            by_output = zip(expected, doubled, *answers, strict=True)
            return [_fit(versions, longest, varied) for versions in by_output]
    except Exception:  # The inputs must keep some property, such as symmetry. Then we cannot tell.
        return [None] * len(expected)
    finally:
        for array, original in zip(floats, originals, strict=True):
            array[...] = original


def _fit(versions: Arrays, longest_input: int, varied: bool) -> ErrorBound | None:
    """`versions` are one output: as expected, perturbed by 2d, and then by d for each draw."""
    output = versions[0]
    if output.dtype.kind != "f" or not output.size:
        return None
    stride = max(output.size // 4096, 1) | 1  # An odd stride does not keep to one column.
    base, doubled, *draws = (array.reshape(-1)[::stride].astype(float) for array in versions)
    responses = np.array(draws) - base
    typical, size = float(np.median(np.abs(responses))), float(np.median(np.abs(base)))
    nonlinearity = np.median(np.abs(doubled - base - 2 * responses[0]))
    if not nonlinearity < typical / 2:  # The function is not smooth, or gave NaN.
        return None
    norm = _MAD_TO_SIGMA * typical / _PERTURBATION
    terms = min((size / norm) ** 2, longest_input)
    max_terms = max(terms, longest_input / output.size, math.sqrt(longest_input))
    adds_up = varied and np.abs(base).max() < 2 * size and terms > 100
    return ErrorBound(norm, max_terms, size / terms if adds_up else None)


def _is_varied(array: NDArray[Any]) -> bool:
    """Adding one value again and again rounds the same way each time, and so loses far more."""
    sample = array.reshape(-1)[:1024]
    return len(np.unique(sample)) > 0.9 * len(sample)
