"""Configs per second, against Kernel Tuner, on the OpenCL matmul of the examples.

It runs on PoCL, or with `--cuda` on an NVIDIA GPU, where Kernel Tuner goes through CuPy.

Each tuner runs in a fresh process, on the same configs, with its default timing and with every
output checked. Each run starts with empty caches. The clock covers the tuning call. For aiotune
that holds its workers' start, their imports and the final race; for Kernel Tuner, no import.
The two winners are compared by Kernel Tuner's own timings.
"""

import argparse
import asyncio
import functools
import importlib.util
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import EXAMPLES, print_machine, spread, verdict

TARGET, GPU_TARGET = 1.3, 2
N, GPU_N, SMALL_N = 512, 2048, 64
KNOBS = {"BX": [4, 8, 16], "BY": [4, 16], "TX": [1, 4, 16], "TY": [1, 4], "KT": [16]}
SMALL = KNOBS | {"BX": [8], "BY": [4], "TX": [1, 4], "TY": [1]}
GPU_KNOBS = {"BX": [8, 16, 32], "BY": [8, 16], "TX": [2, 4, 8], "TY": [2, 4, 8], "KT": [8, 16]}
SOURCE = (EXAMPLES / "matmul.cl").read_text()
PLATFORM = "Portable Computing Language"
CUDA_WORDS = {
    "__global ": "",
    "__kernel": 'extern "C" __global__',
    "__local": "__shared__",
    "barrier(CLK_LOCAL_MEM_FENCE)": "__syncthreads()",
    "get_local_id(0)": "threadIdx.x",
    "get_local_id(1)": "threadIdx.y",
    "get_group_id(0)": "blockIdx.x",
    "get_group_id(1)": "blockIdx.y",
}
CUDA_SOURCE = re.sub("|".join(map(re.escape, CUDA_WORDS)), lambda word: CUDA_WORDS[word[0]], SOURCE)


def milliseconds(result):
    """A config that needs more registers than the GPU has gets no number from Kernel Tuner."""
    return float(ms) if isinstance(ms := result.get("time"), float | np.floating) else math.inf


def with_kernel_tuner(knobs, a, b, cuda):
    from kernel_tuner import tune_kernel

    if cuda:
        import cupy  # noqa: F401  # Its import is not timed.

        backend = {"lang": "CUPY"}
    else:
        import pyopencl

        platforms = [found.name for found in pyopencl.get_platforms()]
        backend = {"lang": "OpenCL", "platform": platforms.index(PLATFORM)}
    n = len(a)
    start = time.perf_counter()
    results, _ = tune_kernel(
        "matmul",
        CUDA_SOURCE if cuda else SOURCE,
        (n, n),
        [np.zeros_like(a), a, b, np.int32(n)],
        knobs,
        block_size_names=["BX", "BY"],
        grid_div_x=["BX", "TX"],
        grid_div_y=["BY", "TY"],
        answer=[a @ b, None, None, None],
        atol=1e-2,
        quiet=True,
        **backend,
    )
    seconds = time.perf_counter() - start
    times = [([result[knob] for knob in knobs], milliseconds(result)) for result in results]
    return seconds, times, min(times, key=lambda pair: pair[1])[0]


def with_aiotune(knobs, a, b, cuda):
    from aiotune import CudaKernel, OpenCLKernel, out, tune

    if cuda:
        kernel = functools.partial(CudaKernel, CUDA_SOURCE, block=("BX", "BY"))
    else:
        kernel = functools.partial(OpenCLKernel, SOURCE, local_size=("BX", "BY"), device=PLATFORM)
    strategy = "xgb" if importlib.util.find_spec("xgboost") else "grid"
    start = time.perf_counter()
    task = kernel(
        function="matmul",
        space=knobs,
        problem_size=a.shape,
        grid_divisors=("BX * TX", "BY * TY"),
        args=(out(a.shape, np.float32), a, b, len(a)),
        reference=lambda a, b, n: a @ b,
    )
    result = asyncio.run(tune(task, strategy=strategy))["matmul"]
    seconds = time.perf_counter() - start
    times = [([*trial.config.values()], (trial.cost or math.inf) * 1e3) for trial in result.trials]
    return seconds, times, [*result.config.values()]


TUNERS = {"Kernel Tuner": with_kernel_tuner, "aiotune": with_aiotune}


def run_apart(tuner):
    """The seconds that it took, each config's milliseconds, and its winner."""
    with tempfile.TemporaryDirectory() as empty:
        folders = "POCL_CACHE_DIR", "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
        caches = dict.fromkeys(folders, empty) | {"PYOPENCL_NO_CACHE": "1"}
        command = [sys.executable, *sys.argv, "--only", tuner]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | caches)
    seconds, results, winner = json.loads(done.stdout.splitlines()[-1])
    return seconds, {tuple(config): ms for config, ms in results}, tuple(winner)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--small", action="store_true", help="two configs, to see that it runs")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    knobs, n, target = (GPU_KNOBS, GPU_N, GPU_TARGET) if flags.cuda else (KNOBS, N, TARGET)
    if flags.small:
        knobs, n = SMALL, SMALL_N
    if flags.only:
        a, b = np.random.default_rng(0).random((2, n, n), dtype=np.float32)
        print(json.dumps(TUNERS[flags.only](knobs, a, b, flags.cuda)))
        return
    print_machine()
    configs = math.prod(map(len, knobs.values()))
    rounds = [{tuner: run_apart(tuner) for tuner in TUNERS} for _ in range(flags.rounds)]
    for tuner in TUNERS:
        assert all(len(round_[tuner][1]) == configs for round_ in rounds)
        each = [round_[tuner][0] / configs * 1e3 for round_ in rounds]
        best = [min(round_[tuner][1].values()) for round_ in rounds]
        print(
            f"{tuner}: {spread(each, 0)} ms for each of {configs} configs, best {spread(best)} ms"
        )
    paces = [round_["Kernel Tuner"][0] / round_["aiotune"][0] for round_ in rounds]
    speeds = []
    for round_ in rounds:
        _, times, winner = round_["Kernel Tuner"]
        speeds.append(times[winner] / times[round_["aiotune"][2]])
    print(f"aiotune's winner: {spread(speeds)} of the speed of Kernel Tuner's")
    outcome = "a rehearsal" if flags.small else verdict(statistics.median(paces) >= target)
    print(f"aiotune's pace: {spread(paces)} times Kernel Tuner's; target {target}, {outcome}")


if __name__ == "__main__":
    main()
