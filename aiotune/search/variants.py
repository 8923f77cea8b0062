"""Selects the few variants that serve many workloads best.

This is the k-medians problem. It is solved greedily, and then improved by swaps (Teitz and Bart).
"""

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
    chosen = _greedy(costs, count)
    improved = len(chosen) > 1
    while improved:
        improved = False
        for position in range(len(chosen)):
            totals = _totals(costs, chosen[:position] + chosen[position + 1 :])
            if totals.min() < totals[chosen[position]] - _NO_GAIN:
                chosen[position], improved = int(totals.argmin()), True
    chosen.sort()
    return [chosen[position] for position in _greedy(costs[:, chosen], count)]


def _greedy(costs: NDArray[np.float64], count: int) -> list[int]:
    chosen: list[int] = []
    total = np.inf
    while len(chosen) < count and (totals := _totals(costs, chosen)).min() < total - _NO_GAIN:
        chosen.append(int(totals.argmin()))
        total = totals.min()
    return chosen


def _totals(costs: NDArray[np.float64], chosen: list[int]) -> NDArray[np.float64]:
    """For each config, the total cost if it joined the chosen ones."""
    least = costs[:, chosen].min(axis=1, initial=np.inf, keepdims=True)
    return np.asarray(np.minimum(costs, least).sum(axis=0))
