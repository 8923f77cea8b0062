"""Another objective or limit measures nothing again. With `trials=0`, nothing can be measured."""

import json
import sys
from pathlib import Path

import pytest

import aiotune as at
from tests import kinds
from tests.helpers import SharedLog, statuses, trial_at, tune_one


def compress(level):
    if level == 0:
        raise ValueError("there is no level 0")
    return {"ratio": 2 + level / 4, "speed": 500 / level}


def compressor(**options):
    return at.Objective(compress, {"level": range(9)}, **options)


def from_records(task, **options):
    return tune_one(task, records="r", trials=0, confirm=False, **options)


def as_released():
    """Version 0.1 wrote the same fingerprints, but no digest of each metric."""
    for path in Path("r").glob("*.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        for line in lines:
            line["task"].pop("definitions", None)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.mark.parametrize("released", [False, True])
async def test_limits_move_both_ways_and_objectives_change(released):
    fastest = {"objective": "speed", "maximize": True}
    await tune_one(compressor(**fastest, limits="ratio >= 3"), records="r")
    if released:
        as_released()
    for options, level, working in [
        (fastest | {"limits": "ratio >= 3.5"}, 6, 3),
        (fastest | {"limits": lambda ratio: ratio >= 2.5}, 2, 7),
        ({"objective": "speed"}, 8, 8),
        ({"objectives": {"speed": "max", "ratio": "max"}, "limits": "level < 4"}, 1, 3),
        ({"objective": "gap", "metrics": {"gap": "abs(ratio - 3.25)"}}, 5, 8),
        ({"objective": "gap", "metrics": {"gap": "abs(ratio - 3.75)"}}, 7, 8),
        (fastest | {"limits": "ratio >= 3"}, 4, 5),
    ]:
        result = await from_records(compressor(**options))
        assert result.config == {"level": level} == at.Best.load("r").get("compress")
        assert len(result.trials) == 9 and statuses(result, "level")[0] == "run_error"
        assert sum(trial.status == "ok" for trial in result.trials) == working


async def test_a_formula_that_raised_is_not_held_against_its_config():
    first = await tune_one(compressor(objective=lambda ratio: 1 / (ratio - 3)), records="r")
    assert statuses(first, "level")[4] == "run_error"
    assert (await from_records(compressor(objective="abs(ratio - 3)"))).config == {"level": 4}


async def test_a_plain_cost_is_carried_to_a_limit_and_back():
    def bowl(x):
        return (x - 2) ** 2

    await tune_one(at.Objective(bowl, {"x": [0, 1]}), records="r")
    limited = at.Objective(bowl, {"x": range(4)}, limits="cost > 1")
    assert (await from_records(limited)).config == {"x": 0}
    await tune_one(limited, records="r")
    result = await from_records(at.Objective(bowl, {"x": range(4)}))
    assert (result.config, result.metrics, len(result.trials)) == ({"x": 2}, {}, 4)
    assert (await from_records(at.Objective(bowl, {"x": range(4)}, maximize=True))).cost == 4


@pytest.mark.parametrize("kind", [kinds.c_kernel, kinds.function, kinds.command])
async def test_a_timed_task_keeps_its_times_and_its_wrong_answers(kind):
    space = {"WAY": [0, 1, 2]}
    first = await tune_one(kind(space, limits="WAY > 0"), records="r", confirm=False)
    assert statuses(first, "WAY") == {0: "invalid", 1: "ok", 2: "wrong_answer"}
    for options in ({}, {"objective": "time * 2"}, {"objectives": {"time": "min", "WAY": "max"}}):
        result = await from_records(kind(space, **options))
        assert statuses(result, "WAY") == {0: "ok", 1: "ok", 2: "wrong_answer"}
        assert trial_at(result, WAY=0).checked
    lacking = await tune_one(kind(space, objective="memory"), records="r", trials=2, confirm=False)
    assert [trial.config["WAY"] for trial in lacking.trials] == [2, 0]
    assert "memory" in lacking.metrics


async def test_a_command_keeps_what_it_printed():
    def command(**options):
        program = "import sys; n = int(sys.argv[1]); print(f'size={n} speed={9 - n}')"
        pattern = r"size=(?P<size>\d+) speed=(?P<speed>\d+)"
        words = [sys.executable, "-S", "-c", program, "{n}"]
        return at.Command(words, space={"n": [1, 2, 3]}, metric=pattern, noisy=False, **options)

    await tune_one(command(objective="speed", limits="size < 3"), records="r")
    assert (await from_records(command(maximize=True))).config == {"n": 3}


@pytest.mark.parametrize("released", [False, True])
async def test_a_metric_of_the_output_is_reused_only_while_it_means_the_same(released, caplog):
    def rough(digits):
        return round(1 / 3, digits)

    def task(limit, error=lambda output: abs(output - 1 / 3)):
        return at.Function(rough, {"digits": [1, 3]}, metrics={"error": error}, limits=limit)

    await tune_one(task("error < 0.01"), records="r", confirm=False)
    if released:
        as_released()
    with pytest.raises(at.TuningError, match="no candidate was measured"):
        await from_records(task("error < 0.01", lambda output: abs(output - 0.3)))
    assert "lack a metric that it now needs" in caplog.text
    assert (await from_records(task("error > 0.01"))).config == {"digits": 1}


async def test_a_stopped_trial_is_kept_under_another_limit_but_not_another_objective():
    def train(rate):
        for step in range(1, 30):
            yield {"loss": rate + 1 / step, "size": 20 - rate}

    def task(**options):
        return at.Objective(train, {"rate": range(12)}, **options)

    first = statuses(await tune_one(task(objective="loss"), records="r", workers=1), "rate")
    assert "stopped" in first.values()
    assert statuses(await from_records(task(objective="loss", limits="size < 99")), "rate") == first
    finished = {rate: status for rate, status in first.items() if status == "ok"}
    assert statuses(await from_records(task(objective="size")), "rate") == finished


async def test_a_race_stands_under_a_limit_that_its_winner_keeps(tmp_path):
    log = SharedLog(tmp_path / "log")

    def task(limit):
        def noisy(level):
            log.write(level)
            return {"cost": level, "ratio": level}

        return at.Objective(noisy, {"level": range(1, 5)}, noisy=True, limits=limit)

    first = await tune_one(task("ratio >= 2"), records="r")
    calls = len(log.lines())
    assert (await tune_one(task("2 <= ratio < 4"), records="r")).interval == first.interval
    assert len(log.lines()) == calls
    looser = await tune_one(task("ratio >= 1"), records="r")
    assert looser.config == {"level": 1} and looser.interval is not None
    await tune_one(task("ratio >= 3"), records="r")  # Both earlier winners break this limit.
    calls = len(log.lines())
    for limit, earlier in [("ratio >= 1", looser), ("ratio > 1.5", first)]:
        again = await tune_one(task(limit), records="r")
        assert (again.config, again.interval) == (earlier.config, earlier.interval)
    assert len(log.lines()) == calls
