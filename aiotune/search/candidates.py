"""Gathers the points that are worth the default strategy's attention."""

import heapq
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from aiotune.search.knob_space import KnobSpace
from aiotune.search.model_annealing import anneal
from aiotune.search.moves import affordable_sample
from aiotune.search.protocols import Features, Point, SearchSpace
from aiotune.search.surrogate.gp import Array

_DRAWS = 80
_CHAINS, _STEPS = 128, 5
_KEPT = 500


def gather(
    space: SearchSpace,
    promise: Callable[[Features], Array],
    parents: Sequence[Point],
    favourites: Sequence[Point],
    known: set[Point],
    rng: Random,
) -> list[Point]:
    """The best among random points, `favourites`, the neighbours of `parents` and their annealing.

    The effort is counted in steps, never in seconds, so that a seed repeats a search.
    """
    drawn = affordable_sample(space, _DRAWS, rng)
    pool = dict.fromkeys([*favourites, *space.mutate(parents, rng), *drawn])
    points: list[Any] = [point for point in pool if point not in known]
    if not points:
        return []
    scores = dict(zip(points, promise(space.features(points)).tolist(), strict=True))
    if isinstance(space, KnobSpace):
        # Half of the chains start anywhere, so that they do not all climb the same hill.
        starts = heapq.nlargest(_CHAINS // 2, points, key=scores.__getitem__)
        starts += rng.choices(points, k=len(starts))
        scores |= anneal(space, promise, starts, _STEPS, rng)
    unknown = [point for point in scores if point not in known]
    return heapq.nlargest(_KEPT, unknown, key=scores.__getitem__)
