"""Learns how long the sums behind an output are, from how it responds to shaken inputs.

A bound that follows only the size of the result is too tight where terms cancel, and too loose
where thousands add up. Scaling each input by a random 1 +- d moves a sum of terms t by about
d * sqrt(sum(t^2)), which tells the size of the terms apart from that of the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHAKE = 2.0**-8
_LEAST_INPUT = 2048
_ENOUGH_RESPONSES = 8
_AFFORDABLE_SECONDS = 1.0


@dataclass(frozen=True)
class ErrorBound:
    spread: float
    """The root of the sum of the squared terms."""
    terms: float
    """How many there are, at the most."""
    term: float | None
    """The size of one, if they add up rather than cancel, and their rounding errors are random."""

    def adjust(self, bound: NDArray[Any], sizes: NDArray[Any], epsilon: float) -> NDArray[Any]:
        """Below half a term if possible, but never below what adding in turn may lose."""
        rounding = epsilon * math.sqrt(self.terms) * (sizes + self.spread)
        if self.term is not None:
            bound = np.minimum(bound, self.term / 2)
        return np.asarray(np.maximum(bound, rounding))


def measure(
    inputs: Sequence[NDArray[Any]],
    expected: Sequence[NDArray[Any]],
    compute: Callable[[], Sequence[NDArray[Any]]],
    seconds: float,
) -> list[ErrorBound | None]:
    """For each expected array. `compute` takes `seconds`, and reads `inputs` afresh."""
    floats = [one for one in inputs if one.dtype in (np.float32, np.float64)]
    longest = max((one.size for one in floats), default=0)
    fewest = min((one.size for one in expected if one.dtype.kind == "f" and one.size), default=0)
    draws = math.ceil(_ENOUGH_RESPONSES / max(fewest, 1))
    if longest < _LEAST_INPUT or not fewest or (draws + 1) * seconds > _AFFORDABLE_SECONDS:
        return [None] * len(expected)
    originals = [one.copy() for one in floats]

    def shaken(seed: int, amount: float) -> Sequence[NDArray[Any]]:
        rng = np.random.default_rng(seed)
        for array, original in zip(floats, originals, strict=True):
            factors = np.array([1 - amount, 1 + amount], array.dtype)
            np.multiply(original, factors[rng.integers(2, size=array.shape, dtype="u1")], out=array)
        return compute()

    try:
        with np.errstate(all="ignore"):
            doubled = shaken(0, 2 * _SHAKE)
            answers = [shaken(seed, _SHAKE) for seed in range(draws)]
            varied = all(map(_is_varied, (one for one in originals if one.size == longest)))
            by_output = zip(expected, doubled, *answers, strict=True)
            return [
                _judge(usual, twice, once, longest, varied) for usual, twice, *once in by_output
            ]
    except Exception:  # The inputs must keep some property, such as symmetry. Then we cannot tell.
        return [None] * len(expected)
    finally:
        for array, original in zip(floats, originals, strict=True):
            array[...] = original


def _judge(
    usual: NDArray[Any], twice: NDArray[Any], once: list[NDArray[Any]], longest: int, varied: bool
) -> ErrorBound | None:
    if usual.dtype.kind != "f" or not usual.size:
        return None
    stride = max(usual.size // 4096, 1) | 1
    base, far, *near = (one.reshape(-1)[::stride].astype(float) for one in (usual, twice, *once))
    moves = np.array(near) - base
    typical, size = float(np.median(np.abs(moves))), float(np.median(np.abs(base)))
    if (
        not np.median(np.abs(far - base - 2 * moves[0])) < typical / 2
    ):  # No smooth function, or NaN.
        return None
    spread = 1.48 * typical / _SHAKE
    adding_up = min((size / spread) ** 2, longest)
    terms = max(adding_up, longest / usual.size, math.sqrt(longest))
    alike = np.abs(base).max() < 2 * size
    return ErrorBound(
        spread, terms, size / adding_up if varied and alike and adding_up > 100 else None
    )


def _is_varied(array: NDArray[Any]) -> bool:
    """Adding one value again and again rounds the same way each time, and so loses far more."""
    sample = array.reshape(-1)[:1024]
    return len(np.unique(sample)) > 0.9 * len(sample)
