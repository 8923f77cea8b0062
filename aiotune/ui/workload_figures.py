"""Figures that stand for all the workloads of one task, whose costs differ in scale."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aiotune.core.trial import Trial
from aiotune.ui import text


class WorkloadBest(NamedTuple):
    weight: float
    cost: float
    flops: float | None = None
    default_cost: float | None = None


@dataclass(frozen=True)
class MeanCost:
    """The weighted geometric mean of the workloads' best costs, which is the search's aim."""

    cost: float
    geometric: bool
    """A cost that is not positive has no logarithm, so the mean is then the arithmetic one."""
    flops: float | None
    speedup: float | None
    """Over the default, on those workloads where that was timed."""
    with_default: int
    """How many workloads `speedup` is of."""

    @classmethod
    def of(cls, bests: Sequence[WorkloadBest]) -> "MeanCost":
        """`bests` must not be empty."""
        if (cost := _geometric_mean([(best.weight, best.cost) for best in bests])) is None:
            total = sum(best.weight for best in bests)
            return cls(sum(best.weight / total * best.cost for best in bests), False, None, None, 0)
        flops = _geometric_mean([(best.weight, best.flops or 0) for best in bests])
        gains = [
            (best.weight, best.default_cost / best.cost) for best in bests if best.default_cost
        ]
        return cls(cost, True, flops, _geometric_mean(gains), len(gains))

    @property
    def kind(self) -> str:
        return "geometric mean" if self.geometric else "mean"

    def show(self, *, timed: bool) -> str:
        return text.score(self.cost, timed=timed, flops=self.flops)


def _geometric_mean(weighted: Sequence[tuple[float, float]]) -> float | None:
    if not weighted or not all(weight > 0 and value > 0 for weight, value in weighted):
        return None
    total = sum(weight for weight, _ in weighted)
    return math.exp(sum(weight / total * math.log(value) for weight, value in weighted))


def pooled_losses(tables: Iterable[Sequence[Trial]], maximize: bool) -> list[float | None]:
    """A loss for each trial of each workload in turn: its rank within its workload, from 0 to 1.

    Ranks can be compared across workloads, so these losses tell which knobs mattered in all.
    """
    losses: list[float | None] = []
    for trials in tables:
        costs = sorted(trial.cost for trial in trials if trial.cost is not None)
        for trial in trials:
            if trial.cost is None:
                losses.append(None)
                continue
            ends = bisect.bisect_left(costs, trial.cost) + bisect.bisect_right(costs, trial.cost)
            rank = ends / (2 * len(costs))
            losses.append(1 - rank if maximize else rank)
    return losses
