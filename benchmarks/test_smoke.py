"""Runs each benchmark at a tiny size, so that none breaks unseen. No figure is judged."""

import gzip
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

HERE = Path(__file__).resolve().parent
LIBRARIES = {"common", "metaschedule_peer", "search_peers", "service_app", "test_smoke"}
TINY_RUNS = {
    "best_lookup": ("--workloads 2 --calls 10", r"engine.best\(task\): \d"),
    "cluster": ("--workers 2 --each 2 --kills 1", r"Killed 1 workers in 26 trials"),
    "fault_table": ("--faults Segfault", r"\| Segfault \| ok \|"),
    "help_time": ("--runs 1", r"gzip bomb: \d"),
    "matmul_vs_openblas": ("--seconds 6 --sizes 64 --threads 1 --rounds 1", r"ratio \d"),
    "models_vs_metaschedule": (
        "--models conv.onnx --threads 1 --peer-seconds 1 --seconds 15 --rounds 1",
        r"Ratio \d",
    ),
    "models_vs_onnxruntime": ("--models conv.onnx --threads 1 --seconds 15 --rounds 1", r"peak \d"),
    "overhead": ("--trials 20 --tasks 20 --rounds 1", r"400 trials: host peak \d"),
    "pace_opencl": ("--small --rounds 1", r"aiotune's pace: \d"),
    "pace_vs_kernel_tuner": ("--small --rounds 1", r"aiotune xgb: \d"),
    "records_scale": ("--records 1000", r"Ten times the records: \d"),
    "report_opening": ("--trials 200 --tasks 2 --repeats 1", r"opens in \d"),
    "search_cost": ("--seeds 1 --trials 20", r"peak memory: \d"),
    "search_in_flight": (". --seeds 1 --marks 10", r"\| 10 \| \d"),
    "search_live": ("--seeds 1 --trials 1", r"grey wolf, 1 \| \d"),
    "search_replay": (". --seeds 2 --plot plot.png", r"shuffled records \| \d"),
    "service_lag": ("--seconds 1 --cases 0", r"cancel +worst \d"),
    "service_soak": ("--runs 10", r"memory has changed by"),
    "service_streams": ("--clients 5 --trials 20", r"5 of 5 clients"),
    "soak": ("--trials 90 --kills 1", r"lost: 0"),
    "sparse_space": ("--seeds 1", r"an opaque function \| \d"),
    "true_winner": ("--runs 1", r"Drift 20%, 1 runs"),
    "worker_memory": ("--trials 10", r"run: .*[1-9]\d* \("),
    "wrong_kernels": ("--faults 6", r"Wrong winners of 1: Kernel Tuner \d, aiotune 0"),
}
"""Each benchmark's flags, and a pattern from the end of its output."""


def write_model(path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        net (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) { c = Conv(x, w) y = Relu(c) }"""
    model = onnx.parser.parse_model(text)
    weights = np.random.default_rng(0).random((8, 8, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


def write_space(stem, best):
    knobs = {"a": [*range(8)], "b": [*range(8)], "c": [*range(8)]}
    rows = (
        f"{a},{b},{c},ok,{1 + abs(a - best) + b * c / 9}\n"
        for a, b, c in itertools.product(*knobs.values())
    )
    with gzip.open(f"{stem}.csv.gz", "wt") as file:
        file.writelines(["a,b,c,status,time_ms\n", *rows])
    facts = {"knobs": knobs, "constants": {}, "restrictions": [], "device_name": "NVIDIA"}
    Path(f"{stem}.json").write_text(json.dumps(facts))


def test_every_benchmark_has_a_tiny_run():
    assert {path.stem for path in HERE.glob("*.py")} - LIBRARIES == TINY_RUNS.keys()


@pytest.mark.parametrize("name", TINY_RUNS)
def test_it_runs_to_its_end(name, tmp_path):
    write_model(tmp_path / "conv.onnx")
    write_space(tmp_path / "kernel-first", 3)
    write_space(tmp_path / "kernel-second", 4)
    flags, pattern = TINY_RUNS[name]
    done = subprocess.run(
        [sys.executable, HERE / f"{name}.py", *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"AIOTUNE_LOCK_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(pattern, done.stdout), done.stdout
