"""Transforms losses into the target that the models learn, where more is better."""

import functools
from statistics import NormalDist

import numpy as np

from aiotune.search.surrogate.gp import Array

_GAP_SHARE = 0.45  # Ranks get the larger share: they did slightly better while results were few.
_LINEAR_RANGE, _MAX_GAP = 0.3, 10.0  # Both are in units of the median gap to the best loss.
_MAX_LOSS = 1e300  # Clipping keeps the gaps finite.


def to_targets(losses: Array) -> Array:
    """Targets with mean 0 and variance 1, whatever the losses' scale and sign.

    The normal scores of ranks resist outliers, but blow up tiny differences. So they are mixed
    with the log of the gap to the best. A failure has an infinite loss, and the lowest target.
    """
    ordered = np.sort(losses)
    ranks = ordered.searchsorted(losses, "left") + ordered.searchsorted(losses, "right")
    by_rank = standardised(-np.interp(ranks / (2 * len(losses)), *_normal_quantiles()))
    by_gap = standardised(-log_gaps(losses, _LINEAR_RANGE))
    return standardised((1 - _GAP_SHARE) * by_rank + _GAP_SHARE * by_gap)


def log_gaps(losses: Array, linear_range: float) -> Array:
    """Each loss's gap to the best: linear up to `linear_range` median gaps, then logarithmic.

    A failure counts as the worst loss.
    """
    failed = np.isinf(losses)
    bounded = losses.clip(-_MAX_LOSS, _MAX_LOSS)
    gaps = bounded - bounded.min()
    if not len(positive := gaps[~failed & (gaps > 0)]):
        return np.asarray(failed, float)
    median = np.median(positive)
    gaps = gaps.clip(0, min(positive.max(), _MAX_GAP * median))
    return np.asarray(np.log1p(gaps / median / linear_range))


def standardised(values: Array) -> Array:
    if values.min() == values.max():
        return np.zeros(len(values))
    return np.asarray((values - values.mean()) / values.std())


@functools.cache
def _normal_quantiles() -> tuple[Array, Array]:
    scores = np.linspace(-5, 5, 501)
    return np.array([NormalDist().cdf(score) for score in scores]), scores
