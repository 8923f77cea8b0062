"""Tells from a sample or two of a noisy value that its config cannot win, so that it gets no more.

The thresholds were chosen by hand. They are wide, since the race is only among those that pass.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Metrics

if TYPE_CHECKING:
    from aiotune.measure.scoring import Scoring

_MAX_RATIO = 2.5  # As for a time: one outlier can double a cost.
_MAX_SPREADS = 8  # A ratio means nothing near zero, so the gap must also be so many deviations.
_INTERRUPTION_SECONDS = 0.001
_NEAR = [1.1**power for power in range(-14, 15)]  # Within four times, either way.
_FAR = [2.0**power for power in range(-30, 31)]


def is_far_behind(loss: float, best: float, spread: float) -> bool:
    """`spread` is the standard deviation of the leaders' samples."""
    by_ratio = (1 - 1 / _MAX_RATIO) * max(abs(loss), abs(best))
    return loss - best > max(by_ratio, _MAX_SPREADS * spread)


def is_far_outside(scoring: "Scoring", config: Config, metrics: Metrics) -> bool:
    """Whether a limit is broken by a metric that would have to change more than fourfold.

    A limit may be any function, so it is tried on scaled metrics. No factor says how far a metric
    is from a limit of zero, and so that is never far.
    """
    for limit in scoring.limits:
        alone = dataclasses.replace(scoring, limits=(limit,))
        if not _holds(alone, config, metrics):
            names = [name for name in limit.names if name in metrics]
            near, far = (_scaled(alone, config, metrics, names, by) for by in (_NEAR, _FAR))
            if far and not near:
                return True
    return False


def scored_timings(
    scoring: "Scoring",
    config: Config,
    metrics_at: Callable[[float], Metrics],
    best: float | None,
    sign: int,
) -> Callable[[Sequence[float]], bool]:
    """The test for a kernel's times, if its cost and limits are formulas of `metrics_at(time)`."""

    def loss_at(seconds: float) -> float:
        return sign * scoring.cost(config, metrics_at(seconds), "time")

    def is_hopeless(times: Sequence[float]) -> bool:
        seconds = min(times) - (_INTERRUPTION_SECONDS if len(times) == 1 else 0.0)
        if seconds <= 0 or len(times) > 2:
            return False
        if is_far_outside(scoring, config, metrics_at(seconds)):
            return True
        if best is None or not is_far_behind(loss_at(seconds), sign * best, 0.0):
            return False
        try:
            return loss_at(seconds / _MAX_RATIO) > sign * best
        except Failure:  # The formulas need not be defined at a time that was not measured.
            return False

    return is_hopeless


def _scaled(
    scoring: "Scoring", config: Config, metrics: Metrics, names: list[str], factors: list[float]
) -> bool:
    """Whether the limits hold once one of the named metrics is scaled by one of the factors."""
    return any(
        _holds(scoring, config, metrics | {name: metrics[name] * factor})
        for name in names
        for factor in factors
    )


def _holds(scoring: "Scoring", config: Config, metrics: Metrics) -> bool:
    try:
        scoring.enforce(config, metrics)
    except Failure:
        return False
    return True
