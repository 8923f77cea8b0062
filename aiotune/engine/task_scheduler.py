"""Which task gets the next trial."""

from collections.abc import Callable, Sequence

from aiotune.engine.task_state import TaskState

_FIRST_TRIES = 3
_FLOOR = 0.2
"""No task gets less than this part of an even share of the trials, as any estimate may be wrong."""
_RECENT_WEIGHT = 0.2


def round_robin(waiting: Sequence[TaskState], everyone: Sequence[TaskState]) -> TaskState:
    return min(waiting, key=lambda state: state.started)


def by_gain(waiting: Sequence[TaskState], everyone: Sequence[TaskState]) -> TaskState:
    """First a working config for every task; then the largest weight x expected gain a second."""
    even = sum(state.started for state in waiting) / len(waiting)
    needy = [
        state
        for state in waiting
        if state.best is None and state.started < (1 if state.pending else max(_FIRST_TRIES, even))
    ] or [state for state in waiting if state.started < _FLOOR * even]
    working = [state for state in waiting if state.best is not None]
    if needy or not working:
        return min(needy or waiting, key=lambda state: (state.started, -_size(state)))
    fastest: dict[str, float] = {}
    for state in everyone:
        fastest[state.task.family] = max(fastest.get(state.task.family, 0), _speed(state))
    return max(working, key=lambda one: one.task.weight * _gain(one, fastest[one.task.family]))


def _gain(state: TaskState, fastest_of_family: float) -> float:
    """A blend of the task's recent gain a second, and a hope that fades as its time is spent."""
    (then, cost_then), (now, cost) = state.recent[0], state.recent[-1]
    promised = len(state.pending) * now / len(state.trials)
    recent = abs(cost_then - cost) / (now - then + promised) if now > then else 0.0
    hope = abs(cost) / (now + promised + (now - state.seconds_at_best))
    if 0 < 2 * _speed(state) < fastest_of_family:
        hope *= 2
    return _RECENT_WEIGHT * recent + (1 - _RECENT_WEIGHT) * hope


def _speed(state: TaskState) -> float:
    cost = state.best_cost()
    return state.task.flops / cost if state.task.timed and state.task.flops and cost else 0.0


def _size(state: TaskState) -> float:
    return state.task.weight * (state.task.flops or 1)


SHARINGS: dict[str, Callable[[Sequence[TaskState], Sequence[TaskState]], TaskState]] = {
    "gain": by_gain,
    "round-robin": round_robin,
}
