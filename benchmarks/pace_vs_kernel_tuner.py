"""Configs per second, against Kernel Tuner, on one C matmul and the same 144 configs.

Each tuner runs in a fresh process, with its default timing, the same compiler and flags, and with
every output checked. The clock covers the tuning call; imports are left out.
"""

import argparse
import asyncio
import ctypes
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
from common import aligned, print_machine, spread

N = 512
KNOBS = {"TI": [4, 8, 16, 32, 64, 128], "TJ": [16, 32, 64, 128, 256, 512], "TK": [4, 8, 16, 32]}
if "--small" in sys.argv:  # Each tuner's process is given the same flags.
    KNOBS = {"TI": [8, 32], "TJ": [512], "TK": [8]}
CONFIGS = math.prod(map(len, KNOBS.values()))
LABELS = {"peer": "Kernel Tuner", "grid": "aiotune grid", "xgb": "aiotune xgb"}
FLAGS = ["-O3", "-march=native"]
# Kernel Tuner needs a C function to time itself. aiotune ignores what it returns.
SOURCE = """
#include <time.h>
#define N 512
extern "C" float matmul(float *c, const float *a, const float *b) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < N * N; i++) c[i] = 0;
    for (int i0 = 0; i0 < N; i0 += TI)
        for (int k0 = 0; k0 < N; k0 += TK)
            for (int j0 = 0; j0 < N; j0 += TJ)
                for (int i = i0; i < i0 + TI; i++)
                    for (int k = k0; k < k0 + TK; k++)
                        for (int j = j0; j < j0 + TJ; j++)
                            c[i * N + j] += a[i * N + k] * b[k * N + j];
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e3f + (end.tv_nsec - start.tv_nsec) / 1e6f;
}
"""


def with_kernel_tuner(a, b):
    from kernel_tuner import tune_kernel

    warnings.filterwarnings("ignore", "None of the tunable parameters specify thread block")

    start = time.perf_counter()
    results, _ = tune_kernel(
        "matmul",
        SOURCE,
        (N, N),
        [np.zeros_like(a), a, b],
        KNOBS,
        answer=[a @ b, None, None],
        atol=1e-2,
        lang="C",
        compiler="g++",
        compiler_options=FLAGS,
        quiet=True,
    )
    seconds = time.perf_counter() - start
    return seconds, [([result[knob] for knob in KNOBS], result["time"]) for result in results]


def with_aiotune(a, b, strategy):
    from aiotune import CKernel, out, tune

    start = time.perf_counter()
    task = CKernel(
        SOURCE,
        function="matmul",
        space=KNOBS,
        args=(out((N, N), np.float32), a, b),
        reference=lambda a, b: a @ b,
        compiler="g++",
        flags=FLAGS,
    )
    trials = asyncio.run(tune(task, strategy=strategy))["matmul"].trials
    seconds = time.perf_counter() - start
    return seconds, [([*trial.config.values()], trial.cost * 1e3) for trial in trials]


def run_apart(tuner):
    done = subprocess.run(
        [sys.executable, *sys.argv, "--only", tuner], stdout=subprocess.PIPE, check=True
    )
    seconds, results = json.loads(done.stdout.splitlines()[-1])
    times = {tuple(config): ms for config, ms in results}
    assert len(times) == CONFIGS
    return seconds, times


def retime(configs):
    """Judge the winners by neither tuner's figures: build them again, and let them take turns."""
    arrays = [
        aligned(matrix) for matrix in np.random.default_rng(0).random((3, N, N), dtype=np.float32)
    ]
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    kernels = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, config in enumerate(configs):
            macros = [f"-D{knob}={value}" for knob, value in zip(KNOBS, config, strict=True)]
            command = ["g++", *FLAGS, *macros, "-shared", "-fPIC", "-x", "c++", "-"]
            subprocess.run(
                [*command, "-o", f"{folder}/{number}.so"], input=SOURCE.encode(), check=True
            )
            kernels[config] = ctypes.CDLL(f"{folder}/{number}.so").matmul
            kernels[config].restype = ctypes.c_float
    turns = [{config: kernel(*addresses) for config, kernel in kernels.items()} for _ in range(100)]
    return {config: statistics.median(turn[config] for turn in turns) for config in kernels}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="two configs, to see that it runs")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.only:
        a, b = np.random.default_rng(0).random((2, N, N), dtype=np.float32)
        peer = flags.only == "peer"
        print(json.dumps(with_kernel_tuner(a, b) if peer else with_aiotune(a, b, flags.only)))
        return
    print_machine()
    rounds = [{name: run_apart(name) for name in LABELS} for _ in range(flags.rounds)]
    winners = {
        tuner: [min(round_[tuner][1], key=round_[tuner][1].get) for round_ in rounds]
        for tuner in LABELS
    }
    times = retime({winner for some in winners.values() for winner in some})
    for tuner, label in LABELS.items():
        each = [round_[tuner][0] / CONFIGS * 1e3 for round_ in rounds]
        pace = [round_["peer"][0] / round_[tuner][0] for round_ in rounds]
        quality = [min(times.values()) / times[winner] for winner in winners[tuner]]
        print(
            f"{label}: {spread(each, 1)} ms a config, pace {spread(pace)}, "
            f"winner's share of the best winner's speed {spread(quality)}"
        )


if __name__ == "__main__":
    main()
