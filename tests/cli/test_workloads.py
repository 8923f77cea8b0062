"""The commands, on a task with several workloads."""

import json
import shlex
from pathlib import Path

import pytest

import aiotune as at
from tests.cli.commands import command
from tests.helpers import write
from tests.records.sample_records import task_key, tried, write_run

FILE = """
    import aiotune as at
    def cost(x, n):
        if n == 3:
            raise ValueError("not at three")
        return n * (1 + abs(x - n))
    workloads = [{"n": n, "mode": "m"} for n in (4, 1, 3)]
    tasks = [
        at.Objective(cost, {"x": range(1, 5)}, name="a b", workloads=workloads),
        at.Objective(lambda x: x, {"x": [7]}, name="alone"),
    ]
"""


def words(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_each_workload_is_listed_tuned_summarised_and_shipped():
    write("t.py", FILE)
    listed = words(command("tasks", "t.py").stdout)
    assert listed[2:4] == ["1 1 - a b (n=1, mode='m')", "2 1 - a b (n=3, mode='m')"]
    assert listed[-1] == "2 tasks, 4 workloads"

    summary = words(command("tune", "t.py", "--strategy", "grid", "--workers", 1).stdout)
    assert summary[:7] == [
        "a b: 2, the geometric mean of 2 of 3 workloads",
        "each with mode='m'",
        "n best x",
        "4 4 4",
        "1 1 1",
        "3 - none worked",
        "nothing worked on (n=3, mode='m')",
    ]
    assert summary[7].startswith("4 of 12 run_error: ValueError: not at three")
    _, *export = shlex.split(summary[-1])
    assert command(*export).returncode == 0
    assert at.Best.load(export[-1]).dispatch("a b").get({"n": 4, "mode": "m"}) == {"x": 4}

    best = words(command("best").stdout)
    table = ["a b: 2 workloads", "each with mode='m'", "n best x", "1 1 1", "4 4 4"]
    assert best[best.index(table[0]) :][:5] == table
    resumed = json.loads(command("tune", "t.py", "--tasks", "0,1", "--trials", 0, "--json").stdout)
    assert [(r["workload"]["n"], r["config"]["x"]) for r in resumed] == [(4, 4), (1, 1)]


def test_a_c_file_is_of_the_one_task_with_several_workloads():
    source = """
        import aiotune as at
        def kernel(name, sizes):
            return at.CKernel(
                "void f(int *y, long n) { *y = K; }", "f", {"K": [1]}, name=name,
                args=lambda rng, n: (at.out(1, "i4"), n), workloads=[{"n": n} for n in sizes],
            )
        tasks = [kernel("layer", [5]), kernel("mine", [1, 2])]
    """
    assert command("tune", write("t.py", source), "--no-confirm").returncode == 0
    assert [*json.loads(command("export", "-o", "f.c", "--json").stdout)["loss"]] == ["mine"]


def test_many_tasks_that_were_not_reached_take_one_line():
    source = """
        import aiotune as at
        tasks = [at.Objective(lambda x: x, {"x": [1, 2]}, name=f"t{n}") for n in range(6)]
    """
    summary = command("tune", write("t.py", source), "--trials", 1).stdout
    assert "5 more tasks were not reached." in summary and "no candidate" not in summary


def test_a_replay_scores_the_mean_of_its_workloads():
    Path("r").mkdir()
    keys = {n: task_key("k", {"n": n}) for n in (1, 4)}
    write_run(Path("r"), *(tried(keys[n], n * x, x=x) for n in keys for x in (4.0, 1.0)))
    flags = "replay", "r", "--task", "k", "--strategy", "grid"
    (report,) = json.loads(command(*flags, "--json").stdout)
    assert (report["workloads"], report["trials"], report["best_so_far"][0]) == (2, 4, None)
    assert (report["optimum"], report["cost"], report["fraction"]) == pytest.approx((2, 2, 1))
    assert "k: 2 workloads, 4 recorded trials, mean best 2.00 s" in command(*flags).stdout
