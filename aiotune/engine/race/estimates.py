"""What noisy samples, taken in turns, say of each entrant."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median, median_low, stdev

Round = Mapping[int, float]
"""One sample of each entrant that took part."""

_MAD_TO_DEVIATION = 1.4826
_OUTLYING = 3.5
_SAMPLES_PER_LEVEL = 8
_SAFE_MAJORITY = 3
_BATCHES = 5


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    """The standard error."""
    firm: bool
    """False while so many samples are outliers that they may be the true ones."""


def compare(rounds: Sequence[Round]) -> dict[int, Estimate]:
    """Each entrant's value, up to a constant, with the machine's drift taken out."""
    series, noise = _levelled([[*one.items()] for one in rounds], [0.0] * len(rounds)), math.inf
    if not _is_discrete(series):
        series = _without_drift(rounds)
        noise = _noise(series)
    kept = {entrant: _inliers(values, noise) for entrant, values in series.items()}
    means = {entrant: fmean(values) for entrant, values in kept.items()}
    squares = {one: sum((value - means[one]) ** 2 for value in kept[one]) for one in kept}
    freedom = sum(map(len, kept.values())) - len(kept)
    pooled = sum(squares.values()) / max(freedom, 1)
    estimates = {}
    for entrant, values in kept.items():
        # Its own variance, drawn towards everyone's while it has few samples.
        variance = (squares[entrant] + 6 * pooled) / (len(values) + 5)
        error = math.sqrt(variance / len(values)) * student(2, max(freedom, 1)) / 2
        firm = 2 * len(values) - len(series[entrant]) >= _SAFE_MAJORITY
        estimates[entrant] = Estimate(means[entrant], error, firm)
    return estimates


def interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """The mean without outliers, and the ends of its 95% confidence interval.

    Samples that are close in time share the machine's mood. The means of successive batches show
    that, and widen the interval.
    """
    values = _inliers(samples, math.inf if _is_discrete({0: samples}) else _noise({0: samples}))
    values = values if len(values) >= 6 else list(samples)
    mean, count = fmean(values), len(values)
    z = NormalDist().inv_cdf(0.975)
    margin = student(z, count - 1) * stdev(values) / math.sqrt(count)
    if count >= 2 * _BATCHES:
        ends = [count * at // _BATCHES for at in range(_BATCHES + 1)]
        means = [fmean(values[a:b]) for a, b in pairwise(ends)]
        margin = max(margin, student(z, _BATCHES - 1) * stdev(means) / math.sqrt(_BATCHES))
    return mean if count >= 6 else median(values), mean - margin, mean + margin


def student(z: float, freedom: int) -> float:
    """Student's t at the quantile where the normal is `z`."""
    if freedom == 1:
        return math.tan(math.pi * (NormalDist().cdf(z) - 0.5))
    spread = z * z * (freedom - 1.5) / (freedom - 1) ** 2 if freedom > 2 else z * z * 0.6
    return math.sqrt(freedom * math.expm1(spread))


def _without_drift(rounds: Sequence[Round]) -> dict[int, list[float]]:
    """Give each stretch of rounds a level, from how its samples differ from their entrants'."""
    stretches: list[list[tuple[int, float]]] = []
    for one in reversed(rounds):  # So that the latest stretch is never the short one.
        if not stretches or len(stretches[0]) >= _SAMPLES_PER_LEVEL:
            stretches.insert(0, [])
        stretches[0][:0] = one.items()
    if len(stretches) > 1 and len(stretches[0]) < _SAMPLES_PER_LEVEL:
        stretches[:2] = [stretches[0] + stretches[1]]
    series = _levelled(stretches, [0.0] * len(stretches))
    for _ in range(4):
        noise = _noise(series)
        usual = {entrant: fmean(_inliers(values, noise)) for entrant, values in series.items()}
        gaps = [[value - usual[entrant] for entrant, value in one] for one in stretches]
        series = _levelled(stretches, [fmean(_inliers(some, noise)) for some in gaps])
    return series


def _levelled(
    stretches: Sequence[Sequence[tuple[int, float]]], levels: Sequence[float]
) -> dict[int, list[float]]:
    series: dict[int, list[float]] = {}
    for stretch, level in zip(stretches, levels, strict=True):
        for entrant, value in stretch:
            series.setdefault(entrant, []).append(value - level)
    return series


def _noise(series: Mapping[int, Sequence[float]]) -> float:
    """From successive differences, which show it even with two or three samples an entrant."""
    steps = [abs(b - a) for values in series.values() for a, b in pairwise(values)]
    return _MAD_TO_DEVIATION * median(steps) / math.sqrt(2) if steps else 0.0


def _is_discrete(series: Mapping[int, Sequence[float]]) -> bool:
    """Whether a few values, such as 0 and 1, keep coming. None of those is an outlier."""
    firsts = [values[:8] for values in series.values()]
    samples = [value for values in firsts for value in values]
    unusual = sum(value != median_low(values) for values in firsts for value in values)
    return 2 * sum(len(set(values)) for values in firsts) <= len(samples) < 6 * unusual


def _inliers(values: Sequence[float], noise: float) -> list[float]:
    ordered = sorted(values)
    middle = median_low(ordered)
    if len(ordered) >= 8:  # Its own spread, on the side that has no outliers.
        quarter = len(ordered) // 4
        own = min(middle - ordered[quarter], ordered[-1 - quarter] - middle)
        noise = max(noise, _MAD_TO_DEVIATION * own)
    return [value for value in values if abs(value - middle) <= _OUTLYING * noise]
