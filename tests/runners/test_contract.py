"""What holds for every kind of runner: local, replay and Dask.

To add a kind, give it a branch in the fixture `setup`.
"""

import contextlib
import dataclasses
import math

import anyio
import pytest

import aiotune as at
from aiotune.engine.options import Options
from aiotune.process.environment import WorkerEnvironment
from aiotune.runners.protocol import MeasureOptions, RunCallbacks
from tests.helpers import write

BROKEN = 0
COSTS = {1: 4.0, 2: 2.0, 3: 1.0, 4: 3.0}


def cost(x):
    return COSTS[x]  # It raises for BROKEN.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("distributed")
    from tests.runners.dask.dask_cluster import DaskCluster

    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_worker()
        cluster.wait_for_workers()
        yield cluster
        assert cluster.descendants() == set()


@pytest.fixture(params=["local", "replay", "dask"])
def setup(request):
    """A task named `f` that has these costs, and the keywords of an `Engine` that runs it."""
    task = at.Objective(cost, {"x": [BROKEN, *COSTS]}, name="f")
    if request.param == "replay":
        rows = [f"{x},ok,{1000 * seconds}" for x, seconds in COSTS.items()]
        table = "\n".join(["x,status,time_ms", f"{BROKEN},runtime_error,", *rows])
        task = at.Replay(write("f.csv", table))
    runner = request.getfixturevalue("cluster").address if request.param == "dask" else None
    return task, {"runner": runner, "workers": 2}


@contextlib.asynccontextmanager
async def opened(task, keywords):
    """Give a runner, the task's plan and options to measure with, as a `Job` would get them."""
    placements = []
    callbacks = RunCallbacks(lambda *_, **__: None, placements.append, lambda: None)
    async with (
        at.Engine(**keywords) as engine,
        engine._provider([task], Options()).open([task], callbacks),
    ):
        ((runner, plans),) = placements
        plan = task.plan() if plans is None else plans[task.name]
        runner.set_environment(WorkerEnvironment.now())
        async with runner.shared_cpu(callbacks.notify):
            await runner.warm([plan])
        yield runner, plan, MeasureOptions(at.Timing(), 60, 30, lambda: None, callbacks.notify)


async def measure_at_once(runner, plan, options, values):
    """Call `idle` before each wait, as the tuning loop does."""
    send, receive = anyio.create_memory_object_stream(math.inf)

    async def measure(x):
        await send.send(await runner.measure(plan, {"x": x}, options))

    trials = []
    async with send, receive, anyio.create_task_group() as group:
        for x in values:
            group.start_soon(measure, x)
        while len(trials) < len(values):
            await runner.idle(len(values) - len(trials))
            trials.append(await receive.receive())
    return {trial.config["x"]: trial for trial in trials}


async def test_it_says_what_the_engine_plans_with(setup):
    async with opened(*setup) as (runner, plan, _):
        assert isinstance(runner.device, str) and runner.device
        assert runner.workers == runner.capacity(plan) == 2
        assert runner.memory_limit(plan) >= 0
        assert 0 <= runner.seconds_to_start(plan, []) <= runner.seconds_to_start(plan, [{"x": 1}])


async def test_each_config_gets_its_own_trial_and_a_failure_is_returned(setup):
    async with opened(*setup) as (runner, plan, options):
        trials = await measure_at_once(runner, plan, options, [BROKEN, *COSTS])
        failure = trials.pop(BROKEN)
        assert (failure.status, failure.cost) == (at.Status.RUN_ERROR, None) and failure.error
        assert {x: trial.cost for x, trial in trials.items()} == COSTS
        assert all(trial.status is at.Status.OK and trial.seconds > 0 for trial in trials.values())
        assert isinstance(await runner.command_to_repeat(plan, failure, options), str | None)


@pytest.mark.parametrize("fresh", [False, True])
async def test_resamples_come_in_order_even_for_configs_not_measured_before(setup, fresh):
    async with opened(*setup) as (runner, plan, options):
        options = dataclasses.replace(options, apart=fresh)
        configs = [{"x": x} for x in (3, BROKEN, 1, 3)]
        first, failure, *rest = await runner.resample(plan, configs, options, fresh=fresh)
        assert [(type(sample.cost), sample.cost) for sample in (first, *rest)] == [
            (float, COSTS[x]) for x in (3, 1, 3)
        ]
        assert (failure.config, failure.status) == ({"x": BROKEN}, at.Status.RUN_ERROR)
        assert await runner.verify_repeatedly(plan, {"x": 3}, options) is None


@pytest.mark.parametrize("setup", ["local", "dask"], indirect=True)
async def test_samples_have_metrics_that_can_be_judged_and_outputs_can_be_compared(setup):
    space, metrics = {"x": [*COSTS]}, {"size": lambda output: output}
    task = at.Function(lambda x: x // 2, space, metrics=metrics, limits="size < 2", name="f")
    async with opened(task, setup[1]) as (runner, plan, options):
        assert await runner.count_agreeing(plan, [{"x": x} for x in (2, 3, 4, 2)], options) == 2
        samples = await runner.resample(plan, [{"x": 1}, {"x": 4}], options)
        within, outside = await runner.judge(plan, samples, options)
    assert within == samples[0] and within.metrics["size"] == 0
    assert (outside.status, outside.metrics["size"]) == (at.Status.INVALID, 2)


async def test_a_run_keeps_its_budget_resumes_and_finds_the_best(setup):
    task, keywords = setup
    async with at.Engine("records", **keywords) as engine:
        first = await engine.start(task, strategy="grid", trials=2).result()
        run = engine.start(task, strategy="grid")
        measured = [event async for event in run.events() if isinstance(event, at.TrialFinished)]
        result = await run.result()
    assert (first.reason, result.reason, len(measured)) == ("trials", "exhausted", 3)
    assert result["f"].trials == first["f"].trials + [event.trial for event in measured]
    assert (result["f"].config, result["f"].cost) == ({"x": 3}, COSTS[3])
    assert {event.device for event in measured} == {result["f"].device}


async def test_a_run_cancelled_at_once_ends_and_harms_no_later_one(setup):
    task, keywords = setup
    async with at.Engine(**keywords) as engine:
        run = engine.start(task)
        run.cancel()
        assert (await run.result()).reason == "cancelled"
        assert (await engine.start(task, strategy="grid").result())["f"].config == {"x": 3}
