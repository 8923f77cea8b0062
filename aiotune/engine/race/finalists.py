"""Which trials are raced, and how long that would take."""

import heapq
from collections.abc import Iterator
from itertools import chain

from aiotune.core.trial import MAX_FINALISTS, Trial
from aiotune.engine.race.race import LEAST_ROUNDS, MAX_SAMPLES
from aiotune.engine.task_state import TaskState
from aiotune.runners.protocol import Runner

_SLOWEST_FINALIST = 2.2
"""In times the best. One hiccup in a short series can double a good config's cost."""
_SAMPLES_PER_FINALIST = 10


def choose(state: TaskState, runner: Runner, seconds: float) -> list[Trial]:
    """As many as `seconds` can do justice to, with the default last. None if it is too short."""
    ranked = list(_ranked(state))
    for count in range(len(ranked), 0, -1):
        entrants = _with_default(state, ranked[:count])
        if _seconds(state, runner, entrants, count) <= seconds and count >= min(len(ranked), 2):
            return entrants
    return []


def seconds_for_two(state: TaskState, runner: Runner) -> float:
    """What `choose` needs in order to give anyone."""
    top = list(_ranked(state))[:2]
    return _seconds(state, runner, _with_default(state, top), len(top))


def _seconds(state: TaskState, runner: Runner, entrants: list[Trial], finalists: int) -> float:
    each = _SAMPLES_PER_FINALIST if finalists > 2 else LEAST_ROUNDS + 1
    sampling = each * sum(map(state.sample_seconds, entrants[:finalists]))
    sampling += (LEAST_ROUNDS + 1) * sum(map(state.sample_seconds, entrants[finalists:]))
    return sampling + runner.seconds_to_start(state.plan, [one.config for one in entrants])


def seconds_needed(state: TaskState, runner: Runner) -> tuple[float, float]:
    """Roughly, and quickly: for the smallest race that says anything, and for the largest."""
    assert state.best is not None
    start = 1.25 * runner.seconds_to_start(state.plan, [])
    sample = state.sample_seconds(state.best)
    default = 0.0 if state.default is None else state.sample_seconds(state.default)
    least = start + (LEAST_ROUNDS + 2) * (2.2 * sample + default)
    return least, least + start + 1.5 * MAX_SAMPLES * sample


def _ranked(state: TaskState) -> Iterator[Trial]:
    """By turns: the best as measured, and the best once the machine's drift is allowed for."""
    if state.best is None:
        return
    # A twin was never timed: it has the binary, and so the cost, of a trial that was.
    timed = [one for one in state.working() if one.samples or one is state.best]
    orders = []
    for cost in (state.loss, state.levelled_loss):
        top = heapq.nsmallest(MAX_FINALISTS, timed, key=lambda one: cost(one) or 0.0)
        if state.task.timed:
            slowest = _SLOWEST_FINALIST * (cost(top[0]) or 0.0)
            top = [one for one in top if (cost(one) or 0.0) <= slowest]
        orders.append(top)
    turns = sorted(chain(*map(enumerate, orders)), key=lambda pair: pair[0])
    reigning = [one for one in timed if state.verdict and one.config == state.leader_config]
    distinct = {id(one): one for one in [*reigning, *(trial for _, trial in turns)]}
    yield from list(distinct.values())[:MAX_FINALISTS]


def _with_default(state: TaskState, finalists: list[Trial]) -> list[Trial]:
    default = state.default
    if default is None or default.cost is None or any(one is default for one in finalists):
        return finalists
    return [*finalists, default]
