"""Limits and metrics are judged again in the race."""

import sys
from pathlib import Path

import pytest

import aiotune as at
from tests.helpers import statuses, trial_at, tune_one, write

ONCE = at.Timing(repeat=1)


def p99(x):
    """Low in the search. Afterwards it is high for every x above 1."""
    return 90 if x > 1 and Path("racing").exists() else 7 if Path("racing").exists() else 5


def objective(**options):
    return at.Objective(lambda x: {"p99": p99(x)}, {"x": [1, 2]}, noisy=True, **options)


def function(**options):
    return at.Function(p99, {"x": [1, 2]}, metrics={"p99": lambda output: output}, **options)


def kernel(**options):
    source = """#include <stdio.h>
    void f(int *y) {
        FILE *racing = fopen(PATH, "r");
        *y = !racing ? 5 : x > 1 ? 90 : 7;
        if (racing) fclose(racing);
    }""".replace("PATH", f'"{Path("racing").absolute().as_posix()}"')
    options |= {"args": (at.out(1, "int32"),), "metrics": {"p99": lambda output: output[0]}}
    return at.CKernel(source, "f", {"x": [1, 2]}, **options)


def command(**options):
    code = "import os, sys; print(5 if not os.path.exists(sys.argv[1]) else 90 if {x} > 1 else 7)"
    run = [sys.executable, "-S", "-c", code.replace("sys.argv[1]", "os.environ['RACING']")]
    env = {"RACING": str(Path("racing").absolute())}
    return at.Command(run, None, {"x": [1, 2]}, r"(?P<p99>\d+)", env=env, **options)


@pytest.mark.parametrize("make", [objective, function, kernel, command])
async def test_a_finalist_outside_a_limit_is_out_and_the_metrics_are_the_races(make):
    Path("racing").unlink(missing_ok=True)
    task = make(objective="x", maximize=True, limits=lambda p99: p99 < 20, name="t")
    async with at.Engine("r") as engine:
        options = {"strategy": "grid", "timing": ONCE}
        searched = (await engine.start(task, confirm=False, **options).result())["t"]
        write("racing", "")
        result = (await engine.start(task, **options).result())["t"]
    assert (searched.config, searched.metrics["p99"]) == ({"x": 2}, 5)
    assert (result.config, result.metrics["p99"], result.tied) == ({"x": 1}, 7, [])
    out = trial_at(result, x=2)
    assert (out.status, out.metrics["p99"]) == ("invalid", 90) and "outside the limit" in out.error
    winner = at.Best.load("r").winner("t")
    assert (winner.config, winner.metrics) == (result.config, result.metrics)


@pytest.mark.parametrize("outliers", [{0}, {0, 1}, {2, 11}])
async def test_a_few_outliers_do_not_disqualify_and_the_costs_metric_is_the_cost(outliers):
    calls = iter(range(10**6))  # The race's fresh worker counts from 0 again.

    def load_test(x):
        call = next(calls) if x == 2 and Path("racing").exists() else -1
        return {"rps": 100 * x + call**2 / 50, "p99": 900 if call in outliers else 5}

    options = {"objective": "rps", "maximize": True, "limits": "p99 < 20", "noisy": True}
    task, options = at.Objective(load_test, {"x": [1, 2]}, **options), {"timing": ONCE}
    await tune_one(task, records="r", confirm=False, **options)
    write("racing", "")
    result = await tune_one(task, records="r", **options)
    assert (result.config, result.metrics) == ({"x": 2}, {"rps": result.cost, "p99": 5})


async def test_if_only_the_default_is_left_the_next_best_are_raced_against_it():
    def load_test(x):
        return {"cost": -x, "p99": p99(x - 2)}

    task = at.Objective(
        load_test, {"x": range(24)}, noisy=True, limits="p99 < 20", default={"x": 0}
    )
    await tune_one(task, records="r", confirm=False, timing=ONCE)
    write("racing", "")
    result = await tune_one(task, records="r")
    assert (result.config, result.interval) == ({"x": 3}, (-3, -3))
    assert [*statuses(result, "x").values()].count("invalid") == 20
