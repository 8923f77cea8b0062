"""Configs per second, against Kernel Tuner, on the OpenCL matmul of the examples, on PoCL.

Each tuner runs in a fresh process, on the same configs, with its default timing and with every
output checked. Each run starts with empty caches. The clock covers the tuning call. For aiotune
that holds its workers' start, their imports and the final race; for Kernel Tuner, no import.
"""

import argparse
import asyncio
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import EXAMPLES, print_machine, spread

TARGET = 1.3
N = 512
KNOBS = {"BX": [4, 8, 16], "BY": [4, 16], "TX": [1, 4, 16], "TY": [1, 4], "KT": [16]}
SMALL = KNOBS | {"BX": [8], "BY": [4], "TY": [4]}
SOURCE = (EXAMPLES / "matmul.cl").read_text()
PLATFORM = "Portable Computing Language"


def with_kernel_tuner(knobs, a, b):
    import pyopencl
    from kernel_tuner import tune_kernel

    platform = [found.name for found in pyopencl.get_platforms()].index(PLATFORM)
    start = time.perf_counter()
    results, _ = tune_kernel(
        "matmul",
        SOURCE,
        (N, N),
        [np.zeros_like(a), a, b, np.int32(N)],
        knobs,
        block_size_names=["BX", "BY"],
        grid_div_x=["BX", "TX"],
        grid_div_y=["BY", "TY"],
        answer=[a @ b, None, None, None],
        atol=1e-2,
        lang="OpenCL",
        platform=platform,
        quiet=True,
    )
    seconds = time.perf_counter() - start
    return seconds, [([result[knob] for knob in knobs], result["time"]) for result in results]


def with_aiotune(knobs, a, b):
    from aiotune import OpenCLKernel, out, tune

    start = time.perf_counter()
    task = OpenCLKernel(
        SOURCE,
        function="matmul",
        space=knobs,
        problem_size=(N, N),
        local_size=("BX", "BY"),
        grid_divisors=("BX * TX", "BY * TY"),
        args=(out((N, N), np.float32), a, b, N),
        reference=lambda a, b, n: a @ b,
        device=PLATFORM,
    )
    trials = asyncio.run(tune(task))["matmul"].trials
    seconds = time.perf_counter() - start
    return seconds, [([*trial.config.values()], trial.cost * 1e3) for trial in trials]


TUNERS = {"Kernel Tuner": with_kernel_tuner, "aiotune": with_aiotune}


def run_apart(tuner):
    """The seconds that it took, and each config's milliseconds."""
    with tempfile.TemporaryDirectory() as empty:
        caches = {"POCL_CACHE_DIR": empty, "XDG_CACHE_HOME": empty, "PYOPENCL_NO_CACHE": "1"}
        command = [sys.executable, *sys.argv, "--only", tuner]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | caches)
    seconds, results = json.loads(done.stdout.splitlines()[-1])
    return seconds, {tuple(config): ms for config, ms in results}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--small", action="store_true", help="three configs, to see that it runs")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    knobs = SMALL if flags.small else KNOBS
    if flags.only:
        a, b = np.random.default_rng(0).random((2, N, N), dtype=np.float32)
        print(json.dumps(TUNERS[flags.only](knobs, a, b)))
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
    verdict = "met" if statistics.median(paces) >= TARGET else "MISSED"
    print(f"aiotune's pace: {spread(paces)} times Kernel Tuner's; target {TARGET}, {verdict}")


if __name__ == "__main__":
    main()
