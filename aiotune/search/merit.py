"""The target that the models learn, in place of the loss itself."""

import functools
from statistics import NormalDist

import numpy as np

from aiotune.search.surrogate.gp import Array

_GAP_SHARE = 0.45
_NARROW, _WIDEST = 0.3, 10.0
"""In units of the median gap to the best loss."""
_LARGEST = 1e300


def merits(losses: Array) -> Array:
    """High for a low loss, with mean 0 and variance 1 whatever the losses' scale and sign.

    Ranks shrug off outliers, but blow up the tiny differences among near twins. So they are mixed
    with the log of the gap to the best. A failure has an infinite loss, and the least merit.
    """
    ordered = np.sort(losses)
    ranks = ordered.searchsorted(losses, "left") + ordered.searchsorted(losses, "right")
    by_rank = standardised(-np.interp(ranks / (2 * len(losses)), *_normal_quantiles()))
    by_gap = standardised(-log_gaps(losses, _NARROW))
    return standardised((1 - _GAP_SHARE) * by_rank + _GAP_SHARE * by_gap)


def log_gaps(losses: Array, narrow: float) -> Array:
    """How far each loss is from the best: in proportion up to `narrow` median gaps, then as a log.

    A failure counts as the worst loss.
    """
    failed = np.isinf(losses)
    bounded = losses.clip(-_LARGEST, _LARGEST)
    gaps = bounded - bounded.min()
    if not len(behind := gaps[~failed & (gaps > 0)]):
        return np.asarray(failed, float)
    typical = np.median(behind)
    gaps = gaps.clip(0, min(behind.max(), _WIDEST * typical))
    return np.asarray(np.log1p(gaps / typical / narrow))


def standardised(values: Array) -> Array:
    if values.min() == values.max():
        return np.zeros(len(values))
    return np.asarray((values - values.mean()) / values.std())


@functools.cache
def _normal_quantiles() -> tuple[Array, Array]:
    scores = np.linspace(-5, 5, 501)
    return np.array([NormalDist().cdf(score) for score in scores]), scores
