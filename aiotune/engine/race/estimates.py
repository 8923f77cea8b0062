"""Robust estimates of the candidates' losses, from noisy samples taken in rounds.

The model is a randomised block design: sample = candidate's mean + block's level + noise. A block
is a few successive rounds, and its level absorbs the machine's drift. Outliers are rejected by
their modified z-score (Iglewicz and Hoaglin), which is based on the median absolute deviation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median, median_low, stdev

Round = Mapping[int, float]  # One sample of each candidate that took part.
Series = Mapping[int, Sequence[float]]  # Each candidate's samples, in order.
Block = list[tuple[int, float]]  # Pairs of a candidate and a sample.

_MAD_TO_DEVIATION = 1.4826  # For normal noise.
_OUTLIER_Z_SCORE = 3.5  # Iglewicz and Hoaglin's threshold.
_MIN_BLOCK_SAMPLES = 8
_BACKFITTING_PASSES = 4
_PRIOR_SAMPLES = 6  # The weight of the pooled variance in a candidate's own.
_MIN_INLIER_MAJORITY = 3
_BATCHES = 5


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # The standard error, widened by Student's t while samples are few.
    reliable: bool  # False while so many samples are outliers that they may be the true ones.


def compare(rounds: Sequence[Round]) -> dict[int, Estimate]:
    """Estimate each candidate's mean, up to a common constant, with drift and outliers removed.

    Each variance is shrunk towards the pooled variance, as in a moderated t-test.
    """
    series = _minus_levels([[*samples.items()] for samples in rounds], [0.0] * len(rounds))
    noise = math.inf
    if not _is_discrete(series):
        series = _without_drift(rounds)
        noise = _noise(series)
    kept = {candidate: _inliers(values, noise) for candidate, values in series.items()}
    means = {candidate: fmean(values) for candidate, values in kept.items()}
    squares = {key: sum((value - means[key]) ** 2 for value in kept[key]) for key in kept}
    freedom = max(sum(map(len, kept.values())) - len(kept), 1)
    pooled = sum(squares.values()) / freedom
    estimates = {}
    for candidate, values in kept.items():
        count, outliers = len(values), len(series[candidate]) - len(values)
        variance = (squares[candidate] + _PRIOR_SAMPLES * pooled) / (count - 1 + _PRIOR_SAMPLES)
        error = math.sqrt(variance / count) * student_t(2, freedom) / 2
        reliable = count - outliers >= _MIN_INLIER_MAJORITY
        estimates[candidate] = Estimate(means[candidate], error, reliable)
    return estimates


def confidence_interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """The mean without outliers (under six samples, the median) and its 95% t-interval's ends.

    Successive samples are correlated, so the interval is widened to that of the batch means. If
    the samples have one sign, so has the interval.
    """
    values = _inliers(samples, math.inf if _is_discrete({0: samples}) else _noise({0: samples}))
    values = values if len(values) >= 6 else list(samples)
    mean, count = fmean(values), len(values)
    z = NormalDist().inv_cdf(0.975)
    margin = student_t(z, count - 1) * stdev(values) / math.sqrt(count)
    if count >= 2 * _BATCHES:
        bounds = [count * batch // _BATCHES for batch in range(_BATCHES + 1)]
        means = [fmean(values[start:end]) for start, end in pairwise(bounds)]
        margin = max(margin, student_t(z, _BATCHES - 1) * stdev(means) / math.sqrt(_BATCHES))
    low = mean - _short_of_zero(margin, mean) if min(values) >= 0 else mean - margin
    high = mean + _short_of_zero(margin, -mean) if max(values) <= 0 else mean + margin
    centre = mean if count >= 6 else median(values)
    return min(max(centre, min(values)), max(values)), low, high  # A mean's rounding may stray.


def _short_of_zero(margin: float, distance: float) -> float:
    """A margin towards zero. Past half the `distance` there, the rest counts on a log scale."""
    if margin <= distance / 2 or not distance:
        return margin
    return distance * (1 - math.exp(1 - 2 * margin / distance) / 2)


def student_t(z: float, freedom: int) -> float:
    """Student's t at the quantile where the normal is `z`, by Gleason's approximation (2000)."""
    if freedom == 1:  # This is the Cauchy distribution, which is exact.
        return math.tan(math.pi * (NormalDist().cdf(z) - 0.5))
    exponent = z * z * (freedom - 1.5) / (freedom - 1) ** 2 if freedom > 2 else z * z * 0.6
    return math.sqrt(freedom * math.expm1(exponent))


def _without_drift(rounds: Sequence[Round]) -> Series:
    """Subtract each block's level. Levels and means are fitted in turn (backfitting)."""
    blocks: list[Block] = []
    for samples in reversed(rounds):  # So that the latest block is never the short one.
        if not blocks or len(blocks[0]) >= _MIN_BLOCK_SAMPLES:
            blocks.insert(0, [])
        blocks[0][:0] = samples.items()
    if len(blocks) > 1 and len(blocks[0]) < _MIN_BLOCK_SAMPLES:
        blocks[:2] = [blocks[0] + blocks[1]]
    series = _minus_levels(blocks, [0.0] * len(blocks))
    for _ in range(_BACKFITTING_PASSES):
        noise = _noise(series)
        means = {candidate: fmean(_inliers(values, noise)) for candidate, values in series.items()}
        residuals = [[value - means[candidate] for candidate, value in block] for block in blocks]
        series = _minus_levels(blocks, [fmean(_inliers(values, noise)) for values in residuals])
    return series


def _minus_levels(blocks: Sequence[Block], levels: Sequence[float]) -> Series:
    series: dict[int, list[float]] = {}
    for block, level in zip(blocks, levels, strict=True):
        for candidate, value in block:
            series.setdefault(candidate, []).append(value - level)
    return series


def _noise(series: Series) -> float:
    """The noise's deviation, from the median successive difference. Two samples each suffice."""
    steps = [abs(b - a) for values in series.values() for a, b in pairwise(values)]
    return _MAD_TO_DEVIATION * median(steps) / math.sqrt(2) if steps else 0.0


def _is_discrete(series: Series) -> bool:
    """Whether a few values, such as 0 and 1, keep recurring. None of those is an outlier."""
    firsts = [values[:8] for values in series.values()]
    total, distinct = sum(map(len, firsts)), sum(len(set(values)) for values in firsts)
    off_median = sum(value != median_low(values) for values in firsts for value in values)
    return 2 * distinct <= total < 6 * off_median


def _inliers(values: Sequence[float], noise: float) -> list[float]:
    ordered = sorted(values)
    middle = median_low(ordered)
    if len(ordered) >= 8:  # Enough for a spread of its own, from the side that has no outliers.
        quarter = len(ordered) // 4
        spread = min(middle - ordered[quarter], ordered[-1 - quarter] - middle)
        noise = max(noise, _MAD_TO_DEVIATION * spread)
    return [value for value in values if abs(value - middle) <= _OUTLIER_Z_SCORE * noise]
