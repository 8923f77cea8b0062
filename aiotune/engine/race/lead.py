"""Samples a config in pairs with the default, in the one way that a race and a later check share.

A race's short samples will do to rank like finalists. But a CPU takes about a millisecond to change
between wide and narrow vectors, which moved the ratio of two unlike kernels by 15%. So here each
side is sampled several times in a row.
"""

import dataclasses
import math
from collections.abc import Sequence
from statistics import median, stdev

import anyio

from aiotune.core.trial import Lead, Trial
from aiotune.engine.task_state import TaskState
from aiotune.runners.protocol import MeasureOptions, Runner

_TURN_SECONDS, _MAX_REPEATS = 0.004, 6
_PAIRS = 8
LEAD_SECONDS = 0.15
"""About what `measure_lead` takes on a quiet machine."""
_MAX_SECONDS = 1.0  # How long it waits for a quiet machine, and for a precise ratio.
_PRECISION = 0.015
_QUIET = 1.1  # The machine is quiet while the winner takes at most this many times its best.
_MEDIAN_ERROR = 1.25  # The standard error of a median, over that of a mean.


def repeats(state: TaskState, trial: Trial) -> int:
    """How many samples in a row make one turn of this trial's config."""
    if not state.task.timed or not trial.cost or trial.cost >= _TURN_SECONDS:
        return 1
    return min(math.ceil(_TURN_SECONDS / trial.cost) + 1, _MAX_REPEATS)


async def take_turns(
    state: TaskState,
    trials: Sequence[Trial],
    runner: Runner,
    options: MeasureOptions,
    *,
    fresh: bool = False,
) -> list[Trial]:
    """A turn of each trial's config, in order: its typical sample, or its first failure."""
    counts = [repeats(state, trial) for trial in trials]
    configs = [t.config for t, count in zip(trials, counts, strict=True) for _ in range(count)]
    samples, turns = iter(await runner.resample(state.plan, configs, options, fresh=fresh)), []
    for count in counts:
        taken = [next(samples) for _ in range(count)]
        failure = next((sample for sample in taken if sample.cost is None), None)
        cost = median(sample.cost or 0.0 for sample in taken[count > 1 :])
        turns.append(failure or dataclasses.replace(taken[-1], cost=cost))
    return turns


async def measure_lead(
    state: TaskState, winner: Trial, runner: Runner, options: MeasureOptions, best: float
) -> Lead | None:
    """The winner's and the default's times in their quickest pairs. `best` is the winner's least.

    None if the race's own samples are long enough to serve, or if a sample fails.
    """
    default, pairs = state.default, list[tuple[float, float]]()
    if default is None or default is winner or default.cost is None or repeats(state, winner) == 1:
        return None
    if _PAIRS * default.cost > _MAX_SECONDS:
        return None
    spare = anyio.current_effective_deadline() - 2 * LEAD_SECONDS
    end = min(anyio.current_time() + _MAX_SECONDS, spare)
    while True:
        ours, theirs = await take_turns(state, [winner, default], runner, options)
        if ours.cost is None or theirs.cost is None:
            return None
        pairs.append((ours.cost, theirs.cost))
        if len(pairs) >= _PAIRS:
            lead = _lead_of(sorted(pairs, key=math.prod)[:_PAIRS])
            is_good = lead.cost <= _QUIET * best and lead.error <= _PRECISION
            if is_good or anyio.current_time() > end:
                return lead


def _lead_of(pairs: Sequence[tuple[float, float]]) -> Lead:
    logs = [math.log(theirs / ours) for ours, theirs in pairs]
    default_cost = median(theirs for _, theirs in pairs)
    error = _MEDIAN_ERROR * stdev(logs) / math.sqrt(len(pairs))
    return Lead(default_cost / math.exp(median(logs)), default_cost, error)
