"""The task scheduler, on made-up histories."""

from random import Random
from types import SimpleNamespace

import pytest

import aiotune as at
from aiotune.engine import task_scheduler
from aiotune.engine.task_scheduler import SHARINGS, ByGain
from aiotune.engine.task_state import TaskState
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.records.record import TaskKey


def share(trials, group=(), **tasks):
    """Each task is its weight, the seconds that a trial takes, and its cost at trial n."""
    states = {}
    for name, (weight, *rest) in tasks.items():
        task = at.Function(lambda x: x, {"x": [0]}, name=name, weight=weight)
        states[TaskState(task, SimpleNamespace(rivals=()), TaskKey(name, {}, "", {}), ())] = rest
    if group:
        WorkloadGroup([state for state in states if state.task.name in group])
    scheduler = ByGain(list(states))
    for state in states:
        scheduler.update(state, active=True)
    for _ in range(trials):
        state = scheduler.choose()
        seconds, cost_at = states[state]
        cost = cost_at(state.started)
        status = at.Status.CRASHED if cost is None else at.Status.OK
        state.restore(str(state.started), at.Trial({}, status, cost, seconds=seconds))
        scheduler.update(state, active=True)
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


def test_workloads_share_by_weight_alone_and_each_counts_as_a_task_beside_the_others():
    tasks = {"small": (1, 1, lambda n: 0.02), "large": (3, 1, lambda n: 0.66), "x": (1, 1, flat)}
    assert share(3, ("small", "large"), **tasks) == [1, 1, 1]
    small, large, other = share(300, ("small", "large"), **tasks)
    assert abs(large - 3 * small) <= 3
    assert abs(small + large - 2 * other) <= 6


def by_definition(sharing, active, states):
    """The choice, from a look at every task."""
    if sharing == "round-robin":
        return min(active, key=lambda state: state.started)
    even = sum(state.started for state in active) / len(active)
    idle = [state for state in active if state.best is None and not state.pending]
    starved = [state for state in idle if state.started < max(3, even)]
    starved = starved or [state for state in active if state.started < 0.2 * even]
    working = [state for state in active if state.best]
    if starved or not working:
        return min(starved or active, key=lambda s: (s.started, -s.task.weight * s.task.flops))

    def gain(state):
        family = [other for other in states if other.task.family == state.task.family]
        fastest = max(other.task.flops / other.best.cost for other in family if other.best)
        lags = 2 * state.task.flops / state.best.cost < fastest
        return state.task.weight * task_scheduler._gain(state, lags)

    return max(working, key=gain)


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize("seed", range(10))
def test_the_queues_choose_as_a_look_at_every_task_would(sharing, seed):
    random, states = Random(seed), []
    for _ in range(12):
        traits = {"weight": random.choice([1, 9]), "flops": random.choice([1, 2, 5])}
        task = SimpleNamespace(default=None, timed=True, family=random.choice("ab"), **traits)
        states.append(TaskState(task, SimpleNamespace(rivals=()), TaskKey("f", {}, "", {}), ()))
    scheduler, resting, pending = SHARINGS[sharing](states), states[0], []
    for state in states:
        scheduler.update(state, active=state is not resting)
    for step in range(400):
        state = scheduler.choose()
        assert state is by_definition(sharing, [s for s in states if s is not resting], states)
        pending.append((state, state.add_pending({"x": step})))
        changed = [state]
        while len(pending) > random.randrange(5):
            state, key = pending.pop(random.randrange(len(pending)))
            cost = None if state is states[1] or random.random() < 0.3 else random.uniform(0.1, 9)
            status = at.Status.OK if cost else at.Status.CRASHED
            state.complete(key, at.Trial({}, status, cost, seconds=random.choice([1, 3])))
            changed.append(state)
        if step % 30 == 0:
            changed += [resting, resting := random.choice(states)]
        for state in changed:
            scheduler.update(state, active=state is not resting)
