import numpy as np
import pytest

import aiotune as at
from aiotune.measure.meters import RaplMeter
from tests.helpers import WINDOWS, spin, statuses, trial_at, tune_one


def train(width):
    return {"loss": 8 / width, "size": width**2}


async def test_an_objective_over_returned_metrics_with_a_limit_on_another():
    task = at.Objective(
        train,
        {"width": [1, 2, 4, 8]},
        metrics={"half": lambda size: size / 2},
        objective="loss + half / 100",
        limits="size <= 20",
    )
    result = await tune_one(task, records="r")
    assert (result.config, result.cost) == ({"width": 4}, 2.08)
    assert result.metrics == {"loss": 2, "size": 16, "half": 8}
    over = trial_at(result, width=8)
    assert (over.status, over.error) == ("invalid", "outside the limit size <= 20\nsize=64.0")
    assert over.metrics["loss"] == 1
    assert await tune_one(task, records="r") == result
    assert at.Best.load("r").winner("train").metrics == result.metrics


async def test_another_objective_does_not_reuse_the_costs():
    for objective, width in (("loss", 2), ("size", 1)):
        result = await tune_one(
            at.Objective(train, {"width": [1, 2]}, objective=objective), records="r"
        )
        assert result.config == {"width": width}


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Say which is the cost"), ({"objective": "los"}, "Did you mean 'loss'")],
)
async def test_metrics_that_do_not_make_a_cost_are_explained(options, message):
    with pytest.raises(at.TuningError, match=message):
        await tune_one(at.Objective(train, {"width": [1]}, **options))


async def test_the_fastest_function_within_limits_on_memory_and_on_its_own_error():
    def kernel(way):
        spin({"greedy": 0, "rough": 0, "modest": 0.02, "slow": 0.06}[way])
        return np.ones(1_000_000 if way == "greedy" else 10).mean() + (way == "rough") / 10

    task = at.Function(
        kernel,
        {"way": ["slow", "greedy", "rough", "modest"]},
        metrics={"error": lambda output: abs(output - 1)},
        limits=["memory < 4e6", lambda error: error < 0.01],
    )
    result = await tune_one(task)
    assert statuses(result, "way") == {
        "slow": "ok",
        "greedy": "invalid",
        "rough": "invalid",
        "modest": "ok",
    }
    assert 8e6 <= trial_at(result, way="greedy").metrics["memory"] < 12e6
    assert (result.config, result.tie) == ({"way": "modest"}, False)
    assert result.cost >= 0.02 <= result.metrics["time"]


async def test_the_memory_that_c_takes_is_seen_and_one_binary_can_have_two_costs():
    source = """
        #include <stdlib.h>
        #include <unistd.h>
        void f(void) {
            volatile char *held = malloc(MB << 20);
            for (int i = 0; i < MB << 20; i += 512) held[i] = 1;
            usleep(20000);
            free((void *)held);
        }
    """
    space = {"MB": [20, 4], "PRICE": [3, 1]}
    task = at.CKernel(source, "f", space, objective="-memory * PRICE", maximize=True)
    result = await tune_one(task, confirm=False)
    assert result.config == {"MB": 4, "PRICE": 1}
    assert 18e6 < trial_at(result, MB=20, PRICE=3).metrics["memory"] < 24e6


async def test_energy_comes_from_a_meter_and_is_raced():
    joules = [0.0]

    def kernel(watts):
        spin(0.002 / watts)
        joules[0] += watts

    task = at.Function(
        kernel, {"watts": [1, 3]}, objective="energy", energy_meter=lambda: joules[0]
    )
    result = await tune_one(task)
    assert (result.config, result.interval, result.speedup) == ({"watts": 1}, (1, 1), None)
    assert trial_at(result, watts=3).metrics["energy"] == 3


@pytest.mark.skipif(WINDOWS, reason="a name cannot hold a colon")
def test_rapl_counters_are_summed_over_packages_and_may_wrap(tmp_path):
    def zone(name, kind, count):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        for file, text in (("name", kind), ("energy_uj", count), ("max_energy_range_uj", 10**7)):
            (folder / file).write_text(f"{text}\n")

    with pytest.raises(at.InputError, match="energy_meter="):
        RaplMeter(tmp_path)
    zones = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "package-1"}
    for name, kind in zones.items():
        zone(name, kind, 9 * 10**6)
    meter = RaplMeter(tmp_path)
    for name, kind in zones.items():
        zone(name, kind, 10**6)
    assert meter() == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "tme"}, "Did you mean 'time'"),
        ({"limits": {"memory": 1}}, "list of conditions"),
        ({"limits": ["output < 1"]}, "'output', which is no metric"),
        ({"metrics": ["power"]}, "'power', which is no metric"),
        ({"metrics": {"k": "time"}}, "not a knob's"),
        ({"metrics": 3}, "metrics is a list"),
        ({"objective": 3}, "expression or a function"),
        ({"maximize": True}, "maximize needs an objective"),
        ({"features": [1]}, "features must be a function"),
    ],
)
def test_bad_metrics_are_refused_when_the_task_is_made(options, message):
    with pytest.raises(at.InputError, match=message):
        at.Function(lambda k: 0, {"k": [1]}, **options)


async def test_best_does_not_serve_a_config_that_a_new_limit_rules_out():
    await tune_one(at.Objective(train, {"width": [8]}, objective="loss"), records="r")
    with pytest.raises(at.TuningError, match="outside the limit"):
        await tune_one(
            at.Objective(train, {"width": [8]}, objective="loss", limits="size < 9"), records="r"
        )
    assert at.Best.load("r").get("train") is None


async def test_a_metric_cannot_hide_a_knob():
    with pytest.raises(at.TuningError, match="a knob's name, 'x'"):
        await tune_one(at.Objective(lambda x: {"cost": 1, "x": 5}, {"x": [1]}))
