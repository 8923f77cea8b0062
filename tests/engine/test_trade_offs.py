"""Several objectives: the front, its race, and how it is recorded and resumed."""

import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.core.trial import Failure
from aiotune.engine.task_state import TaskState
from aiotune.measure.scoring import Scoring
from aiotune.records.record import TaskKey
from tests.helpers import ROOT, SharedLog, aiotune, statuses, tune_one, write

AIMS = {"latency": "min", "ratio": "max"}


def pack(level, waste):
    """Only configs without waste are on the front, and level 3 is no better than level 2."""
    return {"latency": level + waste, "ratio": (2 if level == 3 else level) - waste / 2}


def packer(levels=range(1, 6), **options):
    return at.Objective(pack, {"level": levels, "waste": [1, 0]}, **{"objectives": AIMS} | options)


def levels_of(front):
    assert all(point.config.get("waste", 0) == 0 for point in front)
    return [point.config["level"] for point in front]


async def test_the_front_is_found_recorded_and_narrowed_with_the_space():
    result = await tune_one(packer(), records="r")
    assert levels_of(result.front) == [1, 2, 4, 5]
    assert (result.config, result.cost) == (result.front[0].config, 1)
    assert at.Best.load("r").get("pack", where="ratio >= 3")["level"] == 4
    result = await tune_one(packer([1, 3, 5]), records="r", trials=0)
    assert levels_of(result.front) == [1, 3, 5]
    assert at.Best.load("r").get("pack", where="ratio >= 3")["level"] == 5
    assert levels_of((await tune_one(packer(), records="r", trials=0)).front) == [1, 2, 4, 5]
    assert at.Best.load("r").get("pack", where="ratio >= 3")["level"] == 4


async def test_a_tie_in_the_first_objective_goes_to_the_front():
    aims = {"ratio // 10": "max", "waste": "min", "level * 2": "max"}
    result = await tune_one(packer(objectives=aims), records="r")
    assert [point.config for point in result.front] == [{"level": 5, "waste": 0}] == [result.config]
    assert at.Best.load("r").get("pack") == result.config


async def test_each_workload_has_a_front_of_its_own():
    def sized(level, n):
        return {"latency": level * n, "ratio": min(level, n)}

    task = at.Objective(
        sized, {"level": range(1, 5)}, objectives=AIMS, workloads=[{"n": 2}, {"n": 3}]
    )
    result = await at.tune(task, strategy="grid", records="r")
    assert [levels_of(result["sized", {"n": n}].front) for n in (2, 3)] == [[1, 2], [1, 2, 3]]
    assert at.Best.load("r").get("sized", {"n": 3}, where="latency <= 2 * n") == {"level": 2}


def noisy_packer(log, **options):
    def noisy(level):
        """Levels 6 and 7 look perfect in the search. Then 6 is poor, and 7 raises."""
        log.write(level)
        is_lucky = log.lines().count(str(level)) <= 3
        if level > 5 and is_lucky:
            return {"latency": level / 100, "ratio": 2.0 * level}
        if level == 7:
            raise ValueError("no longer")
        noise = random.Random(len(log.lines())).uniform(-0.02, 0.02)
        return {"latency": level + noise, "ratio": 1.5 if level == 6 else level}

    return at.Objective(noisy, {"level": range(1, 8)}, noisy=True, **{"objectives": AIMS} | options)


async def test_lucky_points_leave_the_front_and_a_resumed_run_samples_nothing(tmp_path):
    log, options = SharedLog(tmp_path / "log"), {"records": "r", "timing": at.Timing(repeat=3)}
    unconfirmed = await tune_one(noisy_packer(log), confirm=False, **options)
    assert levels_of(unconfirmed.front) == [6, 7]
    result = await tune_one(noisy_packer(log), **options)
    assert levels_of(result.front) == [1, 2, 3, 4, 5]
    assert statuses(result, "level")[7] == "run_error"
    assert all(point.samples >= 5 for point in result.front)
    assert result.config == {"level": 1} and result.interval[0] < result.cost < result.interval[1]
    assert at.Best.load("r").get("noisy", where="ratio >= 4.5") == {"level": 5}
    calls = len(log.lines())
    assert (await tune_one(noisy_packer(log), **options)).front == result.front
    limited = await tune_one(noisy_packer(log, limits="ratio < 4.5"), **options)
    assert limited.front == result.front[:4] and limited.interval == result.interval
    for changes, front in [
        ({"limits": "ratio > 2.5"}, result.front[2:]),
        ({"objectives": dict(reversed(AIMS.items()))}, result.front[::-1]),
        ({}, result.front),
    ]:
        changed = await tune_one(noisy_packer(log, **changes), **options)
        assert [point.metrics for point in changed.front] == [point.metrics for point in front]
        assert changed.interval[0] <= changed.cost <= changed.interval[1]
        assert at.Best.load("r").winner("noisy").interval == changed.interval
        assert at.Replay("r").objectives == AIMS
        assert at.Replay("r").maximize == ("objectives" in changes)
    assert len(log.lines()) == calls


async def test_a_point_that_breaks_a_limit_in_the_race_is_out(tmp_path):
    task = noisy_packer(SharedLog(tmp_path / "log"), limits="ratio > 1.7")
    result = await tune_one(task, timing=at.Timing(repeat=3))
    assert levels_of(result.front) == [2, 3, 4, 5] and statuses(result, "level")[6] == "invalid"


async def test_a_short_budget_confirms_a_spread_of_points_and_a_later_run_the_rest(clock):
    def line(level):
        return {"latency": level, "ratio": level}

    task = at.Objective(line, {"level": range(20)}, noisy=True, objectives=AIMS)
    clock.charge_samples(10)
    options = {"records": "r", "workers": 1, "timing": at.Timing(repeat=1)}
    first = levels_of((await tune_one(task, seconds=600, **options)).front)
    assert 3 <= len(first) < 20 and (first[0], first[-1]) == (0, 19)
    assert levels_of((await tune_one(task, trials=0, **options)).front) == [*range(20)]


async def test_a_kernel_trades_its_time_for_its_error():
    def coarse(x, step):
        return float(np.sort(x[::step]).mean())

    x = np.random.default_rng(0).random(200_000) + np.arange(200_000) % 1000
    task = at.Function(
        coarse,
        {"step": [1, 1000]},
        args=(x,),
        metrics={"error": lambda output: abs(output - x.mean())},
        objectives={"time": "min", "error": "min"},
    )
    front = (await tune_one(task)).front
    assert [point.config["step"] for point in front] == [1000, 1]
    assert all(point.cost == point.metrics["time"] for point in front)


async def test_early_stopping_waits_while_the_front_grows():
    def line(level):
        return {"latency": level, "ratio": min(level, 12)}

    task = at.Objective(line, {"level": range(100)}, objectives=AIMS)
    result = await tune_one(task, early_stopping=4, workers=1)
    assert levels_of(result.front) == [*range(13)] and len(result.trials) == 17


async def test_a_recording_is_replayed_under_other_objectives():
    table = ROOT / "benchmarks" / "tables" / "lz4.csv.gz"
    task = at.Replay(table, objectives={"speed": "max", "ratio": "max"}, limits="ratio > 2")
    result = await tune_one(task, strategy="random", trials=40, seed=0, records="r")
    ratios = [point.metrics["ratio"] for point in result.front]
    assert len(ratios) > 2 and ratios == sorted(ratios) and ratios[0] > 2
    assert (await tune_one(at.Replay("r"))).front == result.front
    best = await tune_one(at.Replay("r", objective="-ratio", limits=[]))
    assert best.cost == -ratios[-1] and not any(trial.failed for trial in best.trials)
    with pytest.raises(at.InputError, match=r"'sped', which is no metric or knob. Did you mean"):
        at.Replay(table, objectives={"sped": "max", "ratio": "max"})


async def test_an_objective_that_is_never_reported_is_named_and_nothing_is_lost():
    with pytest.raises(at.TuningError, match=r"'ration' was not reported.*Did you mean 'ratio'"):
        await tune_one(packer([1], objectives={"latency": "min", "ration": "max"}), records="r")
    assert levels_of((await tune_one(packer(), records="r", trials=0)).front) == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objectives": {}}, "gives each metric's direction"),
        ({"objectives": ["latency", "ratio"]}, "gives each metric's direction"),
        ({"objectives": {"latency": "minimize"}}, "must be 'min' or 'max', not 'minimize'"),
        ({"objectives": {f"m{n}": "min" for n in range(9)}}, "at most 8"),
        ({"objectives": {"p99 latency": "min"}}, "report it under one word"),
        ({"objective": "latency"}, "not both"),
        ({"maximize": True}, "maximize does not go with objectives"),
        ({"objectives": None, "objective": AIMS}, "For several, write objectives="),
    ],
)
def test_bad_objectives_are_refused(options, message):
    with pytest.raises(at.InputError, match=message):
        packer(**options)


def test_a_metric_whose_name_reads_as_an_expression_is_explained():
    scoring = Scoring.parse(None, None, None, [], {"val/loss": "min", "size": "min"})
    with pytest.raises(Failure, match=r"'val/loss' is read as an expression.*one word"):
        scoring.derive({}, {"val/loss": 1, "size": 2}, None)


def test_a_kernel_refuses_an_unknown_objective_at_once():
    with pytest.raises(at.InputError, match="'memry', which is no metric or knob"):
        at.Function(pack, {"level": [1], "waste": [0]}, objectives={"time": "min", "memry": "min"})


@pytest.mark.parametrize(
    ("limit", "excess"),
    [("ratio >= 3", 1), ("1 < latency <= 4 and ratio < 9", 1), ("level in [1, 2]", 1)],
)
def test_the_search_learns_from_a_trial_outside_a_limit(limit, excess):
    task = packer(limits=[limit, "latency < 7"])
    state = TaskState(task, task.plan(), TaskKey("pack", {}, "", {}, objectives=AIMS), ())
    error, metrics = f"outside the limit {limit}\n...", {"latency": 5, "ratio": 2}
    trial = at.Trial({"level": 3, "waste": 0}, at.Status.INVALID, error=error, metrics=metrics)
    assert state.feedback(trial) == ([5, -2], [excess, -2])
    assert state.feedback(at.Trial(trial.config, at.Status.CRASHED, error="SIGSEGV")) == (None, [])


def test_a_task_file_takes_objectives_and_the_summary_shows_the_front():
    program = 'import sys; n = int(sys.argv[1]); print(\'{"size": %d, "work": %d}\' % (9 // n, n))'
    run = json.dumps([sys.executable, "-S", "-c", program, "{n}"])
    lines = [f"run = {run}", 'metric = "json"', "noisy = false", "space = {n = [1, 4, 5, 6]}"]
    write("t.toml", "\n".join([*lines, 'objectives = {size = "min", work = "min"}']))
    done = aiotune("tune", "t.toml", "--strategy", "grid")
    assert "a front of 3 configs, for size (min), work (min)" in done.stdout, done.stderr
    assert re.findall(r"n=(\d)", done.stdout) == ["5", "4", "1"]
    assert re.search("aiotune best tuning --where .work <= 4", done.stdout)


async def test_a_damaged_front_record_is_skipped(caplog):
    await tune_one(packer(), records="r")
    await tune_one(packer([1, 3, 5]), records="r", trials=0)
    latest = max(Path("r").glob("*.jsonl"))
    latest.write_text(json.dumps(json.loads(latest.read_text()) | {"points": [3]}) + "\n")
    assert at.Best.load("r").get("pack", where="ratio >= 3")["level"] == 4
    assert "line 1 was skipped" in caplog.text
