"""The task scheduler, on made-up histories."""

import aiotune as at
from aiotune.engine.task_scheduler import by_gain
from aiotune.engine.task_state import TaskState
from aiotune.records.record import TaskKey


def share(trials, **tasks):
    """Each task is its weight, the seconds that a trial takes, and its cost at trial n."""
    states = {}
    for name, (weight, *rest) in tasks.items():
        task = at.Function(lambda x: x, {"x": [0]}, name=name, weight=weight)
        states[TaskState(task, None, TaskKey(name, {}, "", {}), ())] = rest
    for _ in range(trials):
        state = by_gain(list(states), list(states))
        seconds, cost_at = states[state]
        cost = cost_at(state.started)
        status = at.Status.CRASHED if cost is None else at.Status.OK
        state.restore(str(state.started), at.Trial({}, status, cost, seconds=seconds))
    return [state.started for state in states]


def flat(n):
    return 1.0


def test_every_task_gets_a_working_config_before_any_gets_more():
    late = (1, 1, lambda n: 1e-6 if n == 2 else None)
    assert share(5, heavy=(1000, 1, flat), light=(1, 1, flat), late=late) == [1, 1, 3]


def test_time_goes_by_weight_and_by_cost():
    light, heavy, slow = share(
        140, light=(1, 1, flat), heavy=(2, 1, flat), slow=(1, 1, lambda n: 4)
    )
    assert abs(heavy - 2 * light) <= 2
    assert abs(slow - 4 * light) <= 6


def test_it_is_seconds_that_are_shared_and_not_trials():
    cheap, costly = share(100, cheap=(1, 1, flat), costly=(1, 4, flat))
    assert abs(cheap - 4 * costly) <= 6


def test_a_task_that_is_improving_gets_more_than_one_that_has_stopped():
    stopped, improving = share(100, stopped=(1, 1, flat), improving=(1, 1, lambda n: 1 - n / 500))
    assert improving > 1.5 * stopped


def test_no_task_starves_and_a_hopeless_one_does_not_take_over():
    zero, hopeless, _ = share(
        300, zero=(1, 1, lambda n: 0), no=(1, 1, lambda n: None), x=(1, 1, flat)
    )
    assert zero >= 15
    assert hopeless <= 101
