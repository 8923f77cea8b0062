"""Selects the few variants that serve many workloads best.

This is the k-medians problem. It is solved greedily, and then improved by swaps (Teitz and Bart).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

_NO_GAIN = 1e-9


def select_variants(regret: ArrayLike, weights: ArrayLike, count: int) -> list[int]:
    """At most `count` columns of `regret[workload, config]`, the most useful first.

    They minimise the weighted sum of each workload's least regret. An infinite regret means that
    the config cannot serve there, and serving more workloads comes before any saving. A config
    that would gain nothing is left out. Of equal ones, the first is taken.
    """
    table, shares = np.asarray(regret, dtype=float), np.asarray(weights, dtype=float)
    usable = np.isfinite(table)
    if not usable.any():
        return []
    weighted = np.where(usable, table - table[usable].min(), 0) * shares[:, None]
    weighted /= weighted.max(axis=1).sum() or 1
    costs = np.where(usable, weighted, 2.0)  # One unserved workload outweighs all the regret.
    starts: list[list[int]] = [[]]
    if not usable.all():
        # The first pick is a config that serves everywhere, however poor, and no one swap can drop
        # it. So a second start counts an unserved workload as no worse than a badly served one.
        lenient = np.where(usable, weighted, weighted.max(axis=1, keepdims=True))
        starts.append(_swapped(lenient, _greedy(lenient, count)))
    found = (_swapped(costs, _greedy(costs, count, start)) for start in starts)
    chosen = sorted(min(found, key=lambda columns: costs[:, columns].min(axis=1).sum()))
    return [chosen[position] for position in _greedy(costs[:, chosen], count)]


def _swapped(costs: NDArray[np.float64], chosen: list[int]) -> list[int]:
    """Replace one config at a time by the best other, until that gains nothing."""
    improved = len(chosen) > 1
    while improved:
        improved = False
        for position in range(len(chosen)):
            totals = _totals(costs, chosen[:position] + chosen[position + 1 :])
            if totals.min() < totals[chosen[position]] - _NO_GAIN:
                chosen[position], improved = int(totals.argmin()), True
    return chosen


def _greedy(costs: NDArray[np.float64], count: int, start: Sequence[int] = ()) -> list[int]:
    chosen = list(start)
    total = costs[:, chosen].min(axis=1, initial=np.inf).sum()
    while len(chosen) < count and (totals := _totals(costs, chosen)).min() < total - _NO_GAIN:
        chosen.append(int(totals.argmin()))
        total = totals.min()
    return chosen


def _totals(costs: NDArray[np.float64], chosen: list[int]) -> NDArray[np.float64]:
    """For each config, the total cost if it joined the chosen ones."""
    least = costs[:, chosen].min(axis=1, initial=np.inf, keepdims=True)
    return np.asarray(np.minimum(costs, least).sum(axis=0))
