"""`where`, from Python and from the command line, on records and on exported winners."""

import json
from pathlib import Path

import pytest

import aiotune as at
from aiotune.core.trial import RaceStats, Status, Trial
from aiotune.records import log, winners_file
from aiotune.records.record import RETRACTED, WINNER, Record
from tests.cli.commands import command
from tests.records.sample_records import task_key, tried, write_run

KEY = task_key("pack", timed=False, objectives={"latency": "min", "ratio": "max"})


def packed(level, latency, ratio, key=KEY):
    metrics = {"latency": latency, "ratio": ratio}
    return Record(key, Trial({"level": level}, Status.OK, latency, samples=1, metrics=metrics))


@pytest.fixture(params=["r", "best.json"])
def source(request):
    write_run(Path("r"), packed(1, 1, 2), packed(2, 2, 3), packed(3, 5, 2.5), packed(4, 6, 4))
    assert command("export", "r", "-o", "best.json").returncode == 0
    return request.param


@pytest.mark.parametrize(
    ("where", "level"),
    [
        ("ratio >= 2.5", 2),
        ("latency <= 5", 2),
        (["latency < 9", "ratio > 2"], 2),
        ("level > 2", 4),
        (lambda ratio: ratio > 3, 4),
    ],
)
def test_the_best_point_in_the_free_objectives_is_chosen(source, where, level):
    assert at.Best.load(source).get("pack", where=where) == {"level": level}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("ratio >= 5", "no point of its front meets ratio >= 5. There, ratio goes from 2 to 4."),
        ("ration > 1", "no recorded metric or knob. Did you mean 'ratio'"),
        ("ratio / 2", "where is a condition"),
        ("ratio < 'a'", "cannot evaluate"),
        ("ratio >", "Cannot read"),
    ],
)
def test_a_condition_that_cannot_be_met_says_why(source, where, message):
    with pytest.raises(at.InputError, match=message):
        at.Best.load(source).get("pack", default={}, where=where)
    done = command("best", source, "--where", where)
    assert done.returncode == 2 and message in done.stderr


def test_the_command_lists_a_front_and_chooses_from_it(source):
    listed = command("best", source).stdout
    assert "a front of 3 configs" in listed and "level=4" in listed and "level=3" not in listed
    (task,) = json.loads(command("best", source, "--json").stdout)
    assert [point["config"]["level"] for point in task["front"]] == [1, 2, 4]
    (task,) = json.loads(command("best", source, "--where", "ratio > 3", "--json").stdout)
    assert (task["config"], task["metrics"]) == ({"level": 4}, {"latency": 6, "ratio": 4})


def test_a_retracted_point_uncovers_the_one_behind_it():
    wrong = Record(KEY, Trial({"level": 2}, Status.WRONG_ANSWER, error="wrong"), RETRACTED)
    write_run(Path("r"), packed(1, 1, 2), packed(2, 2, 3), packed(3, 5, 2.5), wrong)
    assert at.Best.load("r").get("pack", where="ratio > 2") == {"level": 3}


def test_with_one_objective_any_trial_may_be_chosen_and_other_tasks_are_passed_over():
    key = task_key("single", timed=False)
    trials = packed(1, 1, 2, key), packed(2, 7, 3, key), packed(3, 5, 3, key)
    write_run(Path("r"), *trials, tried(task_key("plain"), 0.5, x=1))
    assert at.Best.load("r").winner("single", where="ratio > 2").cost == 5
    assert at.Best.load("r").get("untuned", default=7, where="ratio > 2") == 7
    done = command("best", "r", "--where", "ratio > 2")
    assert done.returncode == 0 and "level=3" in done.stdout
    assert "Left out 1 task without the metrics" in done.stderr


def test_best_shows_one_task_by_its_name_or_one_workload_by_its_label():
    shapes = [tried(task_key("gemm", {"n": n}), 0.5, x=n) for n in range(20)]
    write_run(Path("r"), *shapes, tried(task_key("sort"), 0.5, x=1))
    for task, count in ("gemm", 20), ("gemm (n=7)", 1), ("sort", 1):
        winners = json.loads(command("best", "r", "--task", task, "--json").stdout)
        assert [winner["name"] for winner in winners] == [task.split()[0]] * count
    for words in ("best", "r"), ("export", "r", "-o", "best.json"):
        done = command(*words, "--task", "srot")
        assert done.returncode == 2
        assert " ".join(done.stderr.split()).endswith("Did you mean 'sort'? It has: gemm sort")


def test_a_winners_file_keeps_the_lead_over_the_default_until_its_winner_is_edited():
    key = task_key("k", default={"x": 1})
    race = RaceStats((0.9, 1.1), [], 2.0, (1.8, 2.2), None, "", {"x": 2})
    winner = Record(key, tried(key, 1.0, x=2).trial, WINNER, race_stats=race)
    file = Path("best.json")
    file.write_text("".join(winners_file.write([winner])))
    *_, read = log.read(file, pytest.fail)
    assert (read.task_key.default, read.race_stats) == ({"x": 1}, race)
    file.write_text(file.read_text().replace('{"x": 2}', '{"x": 3}', 1))
    *_, read = log.read(file, pytest.fail)
    assert read.race_stats.default_cost is None
