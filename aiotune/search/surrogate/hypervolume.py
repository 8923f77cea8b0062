"""Expected hypervolume improvement (EHVI), for independent objectives that are all minimised.

The region that the front does not dominate is cut into boxes. Within a box from l to u, a point y
gains the product of (u - max(l, y))+ over the objectives. The expectation of each factor is the
expected improvement on u less that on l (Yang and others, 2019).
"""

from collections.abc import Sequence

import numpy as np

from aiotune.core.pareto import non_dominated
from aiotune.search.surrogate.gp import Array, log_expected_improvement
from aiotune.search.surrogate.warped_gp import MAX_VALUE, Warp

_MAX_BOXES = 400  # The largest are kept. Their number grows quickly with the objectives.
_TAIL = 1e-12  # The weight of a polynomial tail, which gives a slope where a normal one underflows.
# The reference point lies beyond the front's worst by a share of the front's extent, and by one of
# the way to the worst result.
_MARGIN, _NEAR_SHARE, _FAR_SHARE = 0.15, 0.02, 1.0
_TRADE = 0.02  # A point that gains less than this for what it gives up does not extend the front.
_TIE, _TIES_OF_A_FLOOR = 1e-9, 3  # Losses this close, in typical gaps, are equal.


class HypervolumeImprovement:
    def __init__(self, losses: Array, warps: Sequence[Warp], *, far: bool) -> None:
        """`losses` has a row for each result. `far` rewards going beyond their front's ends."""
        least, scales = np.array([(warp.least, warp.scale) for warp in warps]).T
        # A least loss that several results share is taken for a floor, as zero errors are.
        ties = (abs(losses.clip(-MAX_VALUE, MAX_VALUE) - least) <= _TIE * scales).sum(axis=0)
        floors = np.where((ties >= _TIES_OF_A_FLOOR) & (not far), least, -np.inf)
        losses = losses.clip(floors.clip(-MAX_VALUE), [warp.ceiling for warp in warps])
        front = losses[non_dominated(losses.tolist())]
        reference = _reference(
            front, losses.max(axis=0), scales, _FAR_SHARE if far else _NEAR_SHARE
        )
        lower, upper = (np.maximum(ends, floors) for ends in undominated_boxes(front, reference))
        self._objectives = []
        for warp, lows, highs in zip(warps, lower.T, upper.T, strict=True):
            edges, places = np.unique([-np.inf, *lows, *highs], return_inverse=True)
            gaps, warped = warp.gaps(edges[1:]), warp(edges[1:])
            # The warp is taken to be linear between edges, so that volume is in the losses' units.
            slopes = np.diff(gaps) / np.diff(warped).clip(1e-300)
            slopes = np.append(np.exp(-warp.log_slopes(edges[1])), slopes)
            self._objectives.append((warped[:, None], slopes[:, None], *np.split(places[1:], 2)))

    def log_expected(self, predictions: Sequence[tuple[Array, Array]]) -> Array:
        """`predictions` holds each objective's warped mean and standard deviation."""
        volumes = np.ones(1)
        for (mean, std), (edges, slopes, lows, highs) in zip(
            predictions, self._objectives, strict=True
        ):
            steps = np.diff(expected_improvement(edges - mean, std), axis=0, prepend=0).clip(0)
            totals = np.vstack([np.zeros(len(mean)), np.cumsum(slopes * steps, axis=0)])
            volumes = volumes * (totals[highs] - totals[lows])
        return np.asarray(np.log(volumes.sum(axis=0) + 1e-300))


def expected_improvement(gain: Array, std: Array) -> Array:
    """E[max(X, 0)] for a normal X of mean `gain`, however many deviations that is from zero."""
    tail = _TAIL * std / (1 + (gain / std) ** 2)
    return np.asarray(gain.clip(0) + np.exp(log_expected_improvement(-abs(gain), std)) + tail)


def _reference(front: Array, worst: Array, scales: Array, share: float) -> Array:
    shares = (front - front.min(axis=0)) / np.maximum(np.ptp(front, axis=0), _TIE * scales)
    proper = front[non_dominated((shares + _TRADE * shares.sum(axis=1)[:, None]).tolist())]
    nadir = proper.max(axis=0)
    margin = _MARGIN * np.ptp(proper, axis=0) + share * (worst - nadir)
    return np.asarray(nadir + np.where(margin > 0, margin, scales))


def undominated_boxes(front: Array, reference: Array) -> tuple[Array, Array]:
    """The lower and upper corners of disjoint boxes that fill what `front` leaves of `reference`.

    Each point in turn cuts what it dominates out of the boxes that it reaches.
    """
    lower, upper = np.full((1, len(reference)), -np.inf), reference[None].astype(float)
    floor = 2 * front.min(axis=0) - reference
    for point in front[np.argsort(front[:, 0], kind="stable")]:
        reached = (point < upper).all(axis=1)
        lows, highs = [lower[~reached]], [upper[~reached]]
        rest, tops = lower[reached], upper[reached]
        for axis, value in enumerate(point):
            below = rest[:, axis] < value
            lows.append(rest[below])
            highs.append(tops[below])
            highs[-1][:, axis] = rest[below, axis] = value
        lower, upper = np.vstack(lows), np.vstack(highs)
        if len(lower) > _MAX_BOXES:
            sizes = np.log((upper - np.maximum(lower, floor)).clip(1e-300)).sum(axis=1)
            largest = np.argsort(-sizes, kind="stable")[:_MAX_BOXES]
            lower, upper = lower[largest], upper[largest]
    return lower, upper
