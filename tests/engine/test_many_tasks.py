"""What a trial costs the host does not grow with the number of tasks. Lines of code are counted."""

import gc
import sys
from pathlib import Path

import pytest

import aiotune as at
from aiotune.engine import warm_start
from aiotune.engine.options import Options
from aiotune.process.child import WorkerSpec
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.ui.notebook import NotebookProgress
from aiotune.ui.progress import ProgressState
from aiotune.web import create_app, runs

PACKAGE = str(Path(at.__file__).parent)


@pytest.fixture(autouse=True)
def no_timed_summaries(monkeypatch):
    """A summary visits every task once a second, so its share of a trial depends on the load."""
    monkeypatch.setattr(runs, "_SAVE_SECONDS", 1e6)


def cost(x):
    return x + 1.0


def make_tasks(count):
    space = {"x": range(999)}
    return [at.Objective(cost, space, name=f"t{n}", workload={"n": n}) for n in range(count)]


def make_group(count):
    return at.Objective(cost, {"x": range(999)}, workloads=[{"n": n} for n in range(count)])


async def lines_per_trial(count, make=make_tasks, strategy="random", **options):
    """The median, which leaves out what is done only once, such as ending the run."""
    lines, marks = 0, []

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    engine = at.Engine(f"r{count}", workers=1)
    create_app(engine)  # A service records each run as it goes.
    async with engine:
        run = engine.start(make(count), trials=count + 100, strategy=strategy, **options)
        before = sys.gettrace()
        try:
            async for event in run.events():
                if isinstance(event, at.TrialFinished):
                    marks.append(lines)
                    if len(marks) == count:  # By now every task has been sent to the workers.
                        sys.settrace(trace)
        finally:
            sys.settrace(before)
    spans = sorted(marks[end] - marks[end - 20] for end in range(count + 20, count + 100, 10))
    return spans[len(spans) // 2] / 20


@pytest.mark.parametrize("sharing", ["gain", "round-robin"])
async def test_a_trial_runs_no_more_code_among_many_tasks(sharing):
    few, many = [await lines_per_trial(n, sharing=sharing, seconds=600) for n in (10, 200)]
    assert 0 < many < 1.75 * few


async def test_a_trial_of_a_joint_search_runs_no_more_code_among_many_workloads():
    few, many = [await lines_per_trial(n, make_group, "xgb", seconds=600) for n in (10, 200)]
    assert 0 < many < 1.75 * few


async def test_a_call_does_not_visit_the_workers_other_payloads_but_frees_the_dead(tmp_path):
    pool, lines, before = Pool(1, WorkerSpec(tmp_path, {}, 1 << 32)), [], sys.gettrace()

    def trace(frame, *_):
        lines.append(frame.f_lineno)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    def count_held():
        return sum(type(held) is list and held == ["held"] for held in gc.get_objects())

    counter, payloads = Payload.of(count_held, ""), [Payload.of(["held"], "") for _ in range(500)]
    try:
        async with pool.lease() as child:
            assert [await child.call(payload, "__len__") for payload in payloads] == [1] * 500
            sys.settrace(trace)
            await child.call(payloads[-1], "__len__")
            sys.settrace(before)
            assert len(lines) < 500
            held = await child.call(counter, "__call__")
            del payloads[100:]
            assert await child.call(counter, "__call__") == held - 400
    finally:
        sys.settrace(before)
        await pool.aclose()


async def test_the_warm_start_compares_a_task_with_few_of_the_others(monkeypatch):
    tasks, compared, distance = make_tasks(200), [], warm_start.workload_distance
    await at.tune(tasks, trials=200, strategy="random", records="r")
    monkeypatch.setattr(
        warm_start, "workload_distance", lambda *pair: compared.append(pair) or distance(*pair)
    )
    events = []
    await at.tune(tasks, trials=0, records="r", on_event=events.append)
    (start,) = (event for event in events if isinstance(event, at.RunStarted))
    assert set(start.guides.values()) == {4}
    assert len(compared) < 60 * len(tasks)


def test_a_notebook_draws_only_so_many_rows():
    display = NotebookProgress(ProgressState(make_tasks(250), Options.of({})))
    *rows, more, _ = display._mime_bundle()["text/plain"].splitlines()
    assert (len(rows), more) == (100, "150 more")
