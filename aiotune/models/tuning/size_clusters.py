"""Picks the few sizes that stand for many, by weighted k-medoids on their logarithms."""

import math
from collections.abc import Sequence

import numpy as np

from aiotune.search.variants import select_variants

_CLOSE_ENOUGH = math.log(1.35)
"""The mean distance at which one more cluster is not worth its tuning. A config tuned at one size
is within a few percent of the best at a size a third larger or smaller."""
_MAX_MEDOID_CHOICES = 256


def distance(a: Sequence[int], b: Sequence[int]) -> float:
    """The logarithm of the product of the ratios between two sets of extents."""
    return sum(abs(math.log((x + 1) / (y + 1))) for x, y in zip(a, b, strict=True))


def cluster(
    points: Sequence[Sequence[int]], weights: Sequence[float], most: int
) -> dict[int, list[int]]:
    """For the index of each medoid, the indices of the points that are nearest to it."""
    logs = np.log1p(np.array(points, float).reshape(len(points), -1))
    shares = np.array(weights, float) / sum(weights)
    order = np.argsort(logs.sum(1), kind="stable")
    choices = order[:: math.ceil(len(order) / _MAX_MEDOID_CHOICES)]
    gaps = np.stack([np.abs(logs - logs[choice]).sum(1) for choice in choices])

    for count in range(1, most + 1):
        medoids = sorted(select_variants(gaps.T, shares, count))
        if gaps[medoids].min(0) @ shares <= _CLOSE_ENOUGH:
            break
    owners = gaps[medoids].argmin(0)
    members = {int(choices[m]): np.flatnonzero(owners == at) for at, m in enumerate(medoids)}
    return {medoid: found.tolist() for medoid, found in members.items() if found.size}
