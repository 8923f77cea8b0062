"""Runs each benchmark at a tiny size, so that none breaks unseen. No figure is judged."""

import gzip
import importlib.util
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.models.onnx_models import save
from tests.models.small_transformers import small_encoder

HERE = Path(__file__).resolve().parent
LIBRARIES = {
    *("common", "metaschedule_peer", "model_race", "model_worker", "search_peers", "service_app"),
    *("search_problems", "test_smoke", "zoo_exports", "zoo_samples"),
}
BRIEFLY = "--zoo zoo --threads 1 --seconds 0 --rounds 1"
TINY_RUNS = {
    "autotune_overhead": ("--calls 100 --cases 1", r"us more than a plain call"),
    "best_lookup": ("--workloads 2 --calls 10", r"engine.best\(task\): \d"),
    "check_gate": ("--runs 1 --trials 2 --seconds 0.1", r"caught \d of 1"),
    "cluster": ("--workers 2 --each 2 --kills 1", r"Killed 1 workers in 26 trials"),
    "dispatch_vs_openblas": (
        "--seconds 4 --shapes 3 --unseen 3 --variants 2 --rounds 1",
        r"choice of variant: \d",
    ),
    "early_stopping": ("--seeds 1 --trials 6 --epochs 10", r"same winner in \d of 1"),
    "fault_table": ("--faults Segfault", r"\| Segfault \| ok \|"),
    "gpu_template_sweep": ("--configs 1 --jobs 1", r"1 fit the device .* 0 failed"),
    "gpu_templates_vs_vendor": ("--rehearse --batches", r"Matmul: \d.* a rehearsal"),
    "help_time": ("--runs 1", r"gzip bomb: \d"),
    "matmul_vs_openblas": ("--seconds 6 --sizes 64 --threads 1 --rounds 1", r"ratio \d"),
    "model_compile": (
        f"{BRIEFLY} --models --blocks 1 --width 64",
        r"\| transformer .* \d+\.\d+ \|",
    ),
    "model_precision": (f"{BRIEFLY} --cases int8:encoder:encoder_int8", r"0\.08 \| 1 \| \d.*% \|"),
    "model_sizes": (f"{BRIEFLY} --cases batches:encoder", r" sorted batches.* \de[-+]\d+ \|"),
    "models_vs_metaschedule": (
        "--zoo zoo --models conv --threads 1 --peer-seconds 1 --round-trials 2 --seconds 15 "
        "--rounds 1",
        r"Ratio \d",
    ),
    "models_vs_peers": (f"{BRIEFLY} --models conv", r"1 of 1 models: \d"),
    "onnx_node_tests": ("--match ^test_(relu|top_k)$", r"Right: 2 of 2.*\n.*: 0\n.*kernels: 1"),
    "overhead": ("--trials 20 --tasks 20 --rounds 1", r"400 trials: host peak \d"),
    "pace_opencl": ("--small --rounds 1", r"aiotune's pace: \d"),
    "pace_vs_kernel_tuner": ("--small --rounds 1", r"aiotune xgb: \d"),
    "pace_vs_triton": ("--rehearse", r"aiotune's pace: \d|skipped: it needs"),
    "record_compressor": ("--to lz4.csv.gz --values 1 --passes 1", r"lz4: 1 configs"),
    "record_tables": (
        "--to . --shapes 12 --values 1 --passes 1",
        r"transpose: 1 configs by 12 shapes",
    ),
    "records_scale": ("--records 1000", r"Ten times the records: \d"),
    "report_opening": ("--trials 200 --tasks 2 --repeats 1", r"opens in \d"),
    "search_cost": ("--seeds 1 --trials 20", r"peak memory: \d"),
    "search_in_flight": (". --seeds 1 --marks 10", r"\| 10 \| \d"),
    "search_live": ("--seeds 1 --trials 1", r"grey wolf, 1 \| \d"),
    "search_replay": (". --seeds 2 --plot plot.png", r"shuffled records \| \d"),
    "search_vs_optuna": (
        "--seeds 2 --trials 14 --problems Branin ZDT1 --peers TPE",
        r"\| ZDT1 \| .*\d",
    ),
    "service_lag": ("--seconds 1 --cases 0", r"cancel +worst \d"),
    "service_soak": ("--runs 10", r"memory has changed by"),
    "service_streams": ("--clients 5 --trials 20", r"5 of 5 clients"),
    "soak": ("--trials 90 --kills 1", r"lost: 0"),
    "sparse_space": ("--seeds 1", r"an opaque function \| \d"),
    "true_winner": ("--runs 1", r"Drift 20%, 1 runs"),
    "worker_memory": ("--trials 10", r"run: .*[1-9]\d* \("),
    "workloads_cost": ("--workloads 10 --trials 40", r"10 workloads: \d"),
    "workloads_replay": ("--tables . --seeds 1 --trials 5", r"Result.dispatch +[01]\.\d"),
    "workloads_scale": ("--workloads 20 --trials 40 --strategies random", r"times the cost"),
    "wrong_kernels": ("--faults 6", r"Wrong winners of 1: Kernel Tuner \d, aiotune 0"),
    "zoo": ("conv --zoo zoo", r"MB, 1 samples"),
}
"""Each benchmark's flags, and a pattern from the end of its output."""


def write_zoo(folder):
    """A convolution, a small encoder, and ONNX Runtime's int8 form of that, each with samples."""
    rng = np.random.default_rng(0)
    sentences = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in (rng.integers(50, size=(1, length)) for length in rng.integers(2, 20, 64))
    ]
    images = [{"x": rng.random((1, 8, 12, 12), np.float32)}]
    for name, feeds in {"conv": images, "encoder": sentences, "encoder_int8": sentences}.items():
        (folder / name / "samples").mkdir(parents=True)
        for number, feed in enumerate(feeds):
            np.savez(folder / name / f"samples/{number:03}.npz", **feed)
    text = "(float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y) { c = Conv(x, w) y = Relu(c) }"
    save(folder / "conv/model.onnx", text, w=(8, 8, 1, 1))
    encoder = small_encoder(folder / "encoder/model.onnx", vocabulary=50)
    quantize_dynamic(encoder, folder / "encoder_int8/model.onnx")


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


def write_table(file):
    knobs = {"a": [1, 2, 3, 4], "b": [1, 2, 3, 4]}
    configs = [{"a": a, "b": b} for a, b in itertools.product(*knobs.values())]
    workloads = [{"n": n} for n in range(4, 16)]
    times = [[100 + 9 * (w["n"] % c["a"]) + c["b"] for c in configs] for w in workloads]
    table = {"knobs": knobs, "where": [], "default": configs[0], "configs": configs}
    table |= {"workloads": workloads, "nanoseconds": times}
    file.write_bytes(gzip.compress(json.dumps(table).encode()))


def test_every_benchmark_has_a_tiny_run():
    assert {path.stem for path in HERE.glob("*.py")} - LIBRARIES == TINY_RUNS.keys()


@pytest.mark.parametrize("name", TINY_RUNS)
def test_it_runs_to_its_end(name, tmp_path):
    if name == "gpu_templates_vs_vendor" and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    if name == "record_compressor" and "LZ4_SOURCE" not in os.environ:
        pytest.skip("LZ4_SOURCE is not set")
    write_space(tmp_path / "kernel-first", 3)
    write_space(tmp_path / "kernel-second", 4)
    flags, pattern = TINY_RUNS[name]
    if "--tables" in flags:
        write_table(tmp_path / "kernel.json.gz")
    if "--zoo" in flags:
        write_zoo(tmp_path / "zoo")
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
