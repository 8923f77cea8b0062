"""Continuous knobs through the engine: in records, task files, macros, commands and workloads."""

import json
import math
import subprocess
import sys

import numpy as np

import aiotune as at


def distance(share, window):
    return (share - 0.25) ** 2 + math.log10(window / 300) ** 2


async def test_a_resumed_search_keeps_its_floats_and_goes_on_to_the_optimum(tmp_path):
    space = {"share": at.uniform(0, 1), "window": at.log_uniform(1, 1e5, integer=True)}
    task = at.Objective(distance, space, default={"share": 1 / 3, "window": 10})
    first = (await at.tune(task, trials=12, records=tmp_path, seed=0))["distance"]
    second = (await at.tune(task, trials=36, records=tmp_path, seed=0))["distance"]
    configs = [trial.config for trial in second.trials]
    assert len({repr(config) for config in configs}) == len(configs) == 36
    assert task.default in configs and all(trial.config in configs for trial in first.trials)
    assert second.cost < 1e-3
    assert at.Best.load(tmp_path).get("distance") == second.config


async def test_the_search_is_told_every_objective_and_limit(tmp_path):
    def measure(x, y):
        return {"a": x + y, "b": x - y, "heat": x}

    space = {"x": at.uniform(0, 1), "y": at.uniform(0, 1)}
    task = at.Objective(measure, space, objectives={"a": "min", "b": "max"}, limits="heat <= 0.5")
    front = (await at.tune(task, trials=26, records=tmp_path, seed=0))["measure"].front
    on_true_front = [trial.config["x"] for trial in front if trial.config["y"] < 0.01]
    assert len(on_true_front) >= 8 and 0.45 < max(on_true_front) <= 0.5
    wider = at.Objective(
        measure,
        space | {"y": at.uniform(0, 2)},
        objectives={"a": "min", "b": "max"},
        workload={"n": 1},
    )
    hinted = (await at.tune(wider, trials=3, records=tmp_path))["measure"].trials
    assert all(trial.config["x"] in [known.config["x"] for known in front] for trial in hinted)


async def test_a_grid_over_a_range_ends_without_a_budget(monkeypatch):
    monkeypatch.setattr("aiotune.engine.options.DEFAULT_PATIENCE", 5)
    task = at.Objective(distance, {"share": at.uniform(0.25, 1), "window": [300]})
    result = await at.tune(task, strategy="grid", workers=1, confirm=False)
    assert result.reason == "early_stopping" and result["distance"].cost == 0


async def test_each_workload_gets_its_own_optimum():
    task = at.Objective(
        lambda x, n: 1 + (x - n / 10) ** 2,
        at.Space({"x": at.uniform(0, 1)}, "x <= n / 5"),
        workloads=[{"n": n} for n in (1, 4, 7)],
        name="gap",
    )
    result = await at.tune(task, trials=45, seed=0)
    assert all(abs(result["gap", {"n": n}].config["x"] - n / 10) < 0.03 for n in (1, 4, 7))


async def test_a_macro_holds_the_float_exactly():
    task = at.CKernel(
        "void copy(double *out) { out[0] = 1-GAIN; out[1] = TINY; }",
        function="copy",
        space={"GAIN": at.uniform(-1, 0), "TINY": at.log_uniform(1e-9, 1e-6)},
        args=[at.out(2, np.float64)],
        atol=10,
        metrics={"gain": lambda output: output[0], "tiny": lambda output: output[1]},
    )
    for trial in (await at.tune(task, trials=3))["copy"].trials:
        assert trial.metrics["gain"] == 1 - trial.config["GAIN"]
        assert trial.metrics["tiny"] == trial.config["TINY"]


def test_a_task_file_gives_a_command_its_ranges(tmp_path):
    (tmp_path / "aiotune.toml").write_text(f"""
        name = "echo"
        run = [{json.dumps(sys.executable)}, "-Sc", "print('got', {{rate}} * {{n}})"]
        metric = 'got (\\S+)'
        noisy = false
        space.rate = "log_uniform(1e-7, 0.1)"
        space.n = "uniform(1, 9, integer=True)"
    """)
    command = [sys.executable, "-m", "aiotune", "tune", "--trials", "3", "--records", "tuning"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    (winner,) = at.Best.load(tmp_path / "tuning")
    assert winner.cost == winner.config["rate"] * winner.config["n"]
