"""The task schedulers, which decide which task gets the next trial (the option `sharing`).

`by_gain` is Ansor's gradient-based scheduler (Zheng et al., 2020), with its weights, but it counts
seconds where Ansor counts rounds, since candidates differ widely in cost. It minimises the
weighted sum of the tasks' costs.
"""

from collections.abc import Callable, Sequence

from aiotune.engine.task_state import TaskState

_FIRST_TRIES = 3  # A task with no working config goes first, for this many trials or an even share.
_MIN_SHARE = 0.2  # No task gets under this part of an even share, as any estimate may be wrong.
_RECENT_WEIGHT = 0.2  # The weight of the recent gain. The optimistic estimate has the rest.


def round_robin(active: Sequence[TaskState], all_tasks: Sequence[TaskState]) -> TaskState:
    return min(active, key=lambda state: state.started)


def by_gain(active: Sequence[TaskState], all_tasks: Sequence[TaskState]) -> TaskState:
    """First find every task a working config; then take the largest weight x gain per second."""
    even = sum(state.started for state in active) / len(active)
    starved = [
        state
        for state in active
        if state.best is None and state.started < (1 if state.pending else max(_FIRST_TRIES, even))
    ] or [state for state in active if state.started < _MIN_SHARE * even]
    working = [state for state in active if state.best is not None]
    if starved or not working:
        return min(starved or active, key=lambda state: (state.started, -_weighted_flops(state)))
    fastest: dict[str, float] = {}
    for state in all_tasks:
        fastest[state.task.family] = max(fastest.get(state.task.family, 0), _flop_rate(state))
    return max(working, key=lambda state: state.task.weight * _gain(state, fastest))


def _gain(state: TaskState, fastest_by_family: dict[str, float]) -> float:
    """The expected drop in cost per second: a blend of the recent rate and an optimistic one.

    The optimistic rate is the best cost over the seconds spent, where those since the last
    improvement count twice. It doubles if a task of the same family has over twice the FLOP/s.
    """
    (then, cost_then), (now, cost) = state.recent[0], state.recent[-1]
    pending_seconds = len(state.pending) * now / len(state.trials)
    recent = abs(cost_then - cost) / (now - then + pending_seconds) if now > then else 0.0
    optimistic = abs(cost) / (now + pending_seconds + (now - state.seconds_at_best))
    if 0 < 2 * _flop_rate(state) < fastest_by_family[state.task.family]:
        optimistic *= 2
    return _RECENT_WEIGHT * recent + (1 - _RECENT_WEIGHT) * optimistic


def _flop_rate(state: TaskState) -> float:
    cost = state.best_cost()
    return state.task.flops / cost if state.task.timed and state.task.flops and cost else 0.0


def _weighted_flops(state: TaskState) -> float:
    return state.task.weight * (state.task.flops or 1)


SHARINGS: dict[str, Callable[[Sequence[TaskState], Sequence[TaskState]], TaskState]] = {
    "gain": by_gain,
    "round-robin": round_robin,
}
