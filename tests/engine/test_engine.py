"""`Engine`, `Run` and `tune`: events, cancellation, budgets, and bad input."""

import asyncio
import os
import threading
import time

import pytest

import aiotune as at
from aiotune.process.child import Child
from tests.helpers import STRAY_SECONDS, SharedLog, wait_until


def line(size=1000, **options):
    return at.Objective(lambda x: x, {"x": range(size)}, **{"name": "line"} | options)


def slow():
    return at.Objective(lambda x: time.sleep(0.02) or x, {"x": range(10**6)}, name="slow")


async def first_trial(run):
    async for event in run.events():
        if isinstance(event, at.TrialFinished):
            return


@pytest.mark.both_loops
async def test_events_are_numbered_and_can_be_read_again_from_anywhere():
    async with at.Engine() as engine:
        run = engine.start([line()], trials=20, strategy="random")
        events = [event async for event in run.events()]
        result = await run.result()
    assert [event.number for event in events] == list(range(1, 23))
    assert [type(e) for e in events] == [at.RunStarted, *[at.TrialFinished] * 20, at.RunFinished]
    assert [event.trial for event in events[1:-1]] == result["line"].trials
    assert events[-2].best == result["line"].cost
    assert [event async for event in run.events(after=19)] == events[19:]
    assert [event async for event in run.events(after=99)] == []


@pytest.mark.both_loops
async def test_cancel_keeps_the_best_so_far():
    async with at.Engine(records="r") as engine:
        run = engine.start(slow())
        await first_trial(run)
        run.cancel()
        result = await run.result()
        events = [event async for event in run.events()]
    assert result.reason == events[-1].reason == "cancelled"
    assert at.Best.load("r").get("slow") == result["slow"].config is not None


async def test_a_run_cancelled_at_once_has_an_empty_result():
    async with at.Engine() as engine:
        run = engine.start(slow())
        run.cancel()
        assert (await run.result())["slow"].trials == []


async def test_giving_up_on_a_result_does_not_cancel_the_run():
    async with at.Engine() as engine:
        run = engine.start(slow(), trials=10)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.result(), 0.001)
        assert len((await run.result())["slow"].trials) == 10


@pytest.mark.both_loops
async def test_runs_share_warm_workers_and_one_failing_harms_no_other():
    def pid(x):
        return os.getpid()

    async with at.Engine(workers=1) as engine:
        broken = engine.start(at.Function(lambda x: 1 / 0, {"x": [1]}))
        runs = [engine.start(at.Objective(pid, {"x": range(5)})) for _ in range(3)]
        results = [await run.result() for run in runs]
        with pytest.raises(at.TuningError):
            await broken.result()
        assert [event async for event in broken.events()][-1].reason == "failed"
    assert len({trial.cost for result in results for trial in result["pid"].trials}) == 1


async def test_an_engine_can_be_closed_by_another_task_and_not_used_after():
    engine = await asyncio.create_task(at.Engine().__aenter__())
    run = engine.start(slow())
    await asyncio.create_task(engine.__aexit__(None, None, None))
    assert run.done
    with pytest.raises(at.AiotuneError, match="async with"):
        engine.start(slow())


async def test_the_callers_exception_comes_out_unwrapped():
    async def fail(event):
        raise LookupError("mine")

    with pytest.raises(LookupError, match="mine"):
        await at.tune(slow(), on_event=fail)


async def test_seconds_end_a_run_with_a_candidate_in_the_middle_of_its_call(clock, tmp_path):
    started, finished = tmp_path / "started", tmp_path / "finished"

    def cost(x):
        if x:
            started.touch()
            time.sleep(STRAY_SECONDS)
            finished.touch()
        return 0

    task = at.Objective(cost, {"x": range(9)}, default={"x": 0})
    tuning = asyncio.create_task(at.tune(task, seconds=1000, run_timeout=10_000, workers=1))
    await asyncio.to_thread(wait_until, started.exists)
    clock.skip(1000)
    result = await tuning
    assert result.reason == "seconds" and not finished.exists()
    assert [trial.config for trial in result["cost"].trials] == [{"x": 0}]


async def test_no_trial_within_the_budget_is_an_error_that_says_so():
    with pytest.raises(at.TuningError, match="no candidate was measured within the budget"):
        await at.tune(line(), trials=0)


async def test_early_stopping_counts_trials_since_the_best():
    result = await at.tune(line(default={"x": 0}), early_stopping=7, strategy="grid", records="r")
    assert (result.reason, len(result["line"].trials)) == ("early_stopping", 8)
    again = await at.tune(line(default={"x": 0}), early_stopping=7, strategy="grid", records="r")
    assert again["line"].trials == result["line"].trials


async def test_a_search_with_no_budget_still_ends():
    result = await at.tune(line(10**18, default={"x": 0}), strategy="random")
    assert (result.reason, len(result["line"].trials)) == ("early_stopping", 1001)


async def test_round_robin_takes_turns_and_a_small_task_passes_its_turn_on():
    tasks = [line(name="light"), line(name="heavy", weight=3), line(2, name="tiny")]
    result = await at.tune(tasks, trials=42, strategy="random", sharing="round-robin")
    assert [len(task.trials) for task in result.values()] == [20, 20, 2]


async def test_a_seed_repeats_a_random_search():
    async def configs(seed):
        result = await at.tune(line(), trials=20, strategy="random", seed=seed)
        return sorted(trial.cost for trial in result["line"].trials)

    assert await configs(1) == await configs(1) != await configs(2)


async def test_a_search_worker_that_dies_is_rebuilt_and_repeats_nothing(tmp_path):
    shared_log, host = SharedLog(tmp_path / "deaths"), os.getpid()

    def dies_once(x):
        if os.getpid() != host and x == 30 and not shared_log.lines():
            shared_log.write("died")
            os.abort()
        return True

    task = at.Objective(lambda x: x, at.Space({"x": range(60)}, dies_once), name="line")
    result = await at.tune(task, strategy="grid")
    assert shared_log.lines() == ["died"]
    assert sorted(trial.cost for trial in result["line"].trials) == list(range(60))


async def test_without_a_working_xgboost_the_search_goes_on_without_it(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "xgboost.py").write_text("raise OSError('libomp is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = await at.tune(line(), trials=40)
    assert len(result["line"].trials) == 40
    assert caplog.text.count("libomp is missing") == 1


async def test_a_mac_that_lacks_libomp_is_told_how_to_get_it(tmp_path, monkeypatch, caplog):
    failure = "XGBoost Library could not be loaded.\nLibrary not loaded: @rpath/libomp.dylib"
    (tmp_path / "xgboost.py").write_text(f"raise ValueError({failure!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert len((await at.tune(line(), trials=40))["line"].trials) == 40
    assert [record.message.endswith("`brew install libomp`.") for record in caplog.records] == [
        True
    ]


def locked():
    lock = threading.Lock()

    def guarded(x):
        with lock:
            return x

    return guarded


KERNEL = {"source": "void f(void) {}", "function": "f", "space": {"K": [1]}}


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (list, {}, "nothing to tune"),
        (lambda: [print], {}, "must be a task"),
        (lambda: [line(), line()], {}, "Duplicate task name 'line'"),
        (lambda: line(default={"y": 1}), {}, "'y', which is not a knob"),
        (lambda: line(default={}), {}, "no value for x"),
        (lambda: line(weight=0), {}, "weight"),
        (lambda: line(workload={"n": object()}), {}, "not a JSON value"),
        (line, {"trials": -1}, "trials"),
        (line, {"seconds": float("nan")}, "seconds"),
        (line, {"strategy": "xbg"}, "Did you mean 'xgb'"),
        (line, {"records": __file__}, "is a file"),
        (
            lambda: at.Objective(lambda x: x, at.Space({"x": range(99)}, "x > 100")),
            {},
            "unsatisfiable: no config satisfies 'x > 100'",
        ),
        (
            lambda: at.Objective(locked(), {"x": [1]}),
            {},
            r"guarded's variable `lock` \(a _thread.lock\) cannot be pickled",
        ),
        (
            lambda: at.Objective(lambda x: x, at.Space({"x": [1]}, locked())),
            {},
            "`constraints` > item 0 > guarded's variable `lock`",
        ),
        (
            lambda: at.Function(lambda a, b, k: 0, {"k": [1]}, args=(1, (x for x in ()))),
            {},
            r"`args` > item 1 \(a generator\)",
        ),
        (lambda: at.CKernel(**KERNEL, compiler="no-such-cc"), {}, "'no-such-cc'.*not found"),
    ],
)
async def test_bad_input_is_refused_before_any_worker_starts(make, options, message, monkeypatch):
    monkeypatch.delattr(Child, "spawn")
    with pytest.raises(at.InputError, match=message):
        await at.tune(make(), **options)


async def test_a_machine_with_no_compiler_is_told_how_to_get_one(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(at.InputError, match=r"No C compiler was found.*install"):
        await at.tune(at.CKernel(**KERNEL))


async def test_misspelt_options_get_a_hint():
    with pytest.raises(TypeError, match="Did you mean 'trials'"):
        await at.tune(line(), trails=3)
    with pytest.raises(TypeError, match=r"Timing\(repeat="):
        await at.tune(line(), repeat=3)
