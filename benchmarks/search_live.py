"""Searches on a live space of over 1e8 points: the matmul example, widened, on one thread.

Every search is measured by aiotune, and ends with its race. All winners are then built again and
take turns, so that none is judged by the machine's speed at the time of its own run.
"""

import argparse
import asyncio
import ctypes
import math
import statistics
import subprocess
import tempfile
import time

import numpy as np
from common import EXAMPLES, aligned, print_machine, spread
from search_peers import GreyWolf, Tpe

import aiotune as at

N, FIRST_SEED = 384, 1000
FLAGS = ["-O2", "-march=native", "-DBY_ROWS=0"]
KNOBS = {
    "VL": [2, 4, 8, 16],
    "MR": range(1, 17),
    "NV": range(1, 7),
    "KC": range(8, N + 1),
    "NC": range(16, N + 1),
    "UNROLL": range(1, 5),
}
WHERE = ["MR * NV <= 40"]
# Kernel Tuner lists its space, so it gets every 16th block size, which leaves 0.6 million points.
COARSE = KNOBS | {"KC": range(16, N + 1, 16), "NC": range(16, N + 1, 16)}


def searches(seed, trials):
    yield f"random, {3 * trials}", "random", 3 * trials
    yield f"xgb, {trials}", "xgb", trials
    yield f"Optuna's TPE, {trials}", Tpe(KNOBS, seed), trials
    yield f"Kernel Tuner's grey wolf, {trials}", GreyWolf(COARSE, WHERE, trials, seed), trials


def race(configs, a, b):
    """The median seconds of each config."""
    arrays = [aligned(matrix) for matrix in (a, a, b)]
    arguments = [
        *(ctypes.c_void_p(array.ctypes.data) for array in arrays),
        *[ctypes.c_long(N)] * 3,
        1,
    ]
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        for number, config in enumerate(configs):
            macros = [f"-D{knob}={value}" for knob, value in config.items()]
            files = [EXAMPLES / "matmul.c", "-o", f"{folder}/{number}.so"]
            subprocess.run(["cc", *FLAGS, *macros, "-shared", "-fPIC", *files], check=True)
            kernels.append(ctypes.CDLL(f"{folder}/{number}.so").matmul)
    times = [[] for _ in kernels]
    for _ in range(400):
        for kernel, its_times in zip(kernels, times, strict=True):
            start = time.perf_counter()
            kernel(*arguments)
            its_times.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


async def main(seeds, budget):
    print_machine()
    a, b = np.random.default_rng(0).random((2, N, N), dtype=np.float32)
    checking = {
        "args": (at.out((N, N), "f4"), a, b, N, N, N, 1),
        "reference": lambda a, b, *_: a @ b,
    }
    task = at.CKernel(
        EXAMPLES / "matmul.c", "matmul", at.Space(KNOBS, WHERE), flags=FLAGS, **checking
    )
    tiles = sum(mr * nv <= 40 for mr in KNOBS["MR"] for nv in KNOBS["NV"])
    valid = tiles * math.prod(len(KNOBS[name]) for name in ("VL", "KC", "NC", "UNROLL"))
    print(f"{valid:.2e} valid configs")
    winners = []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        for label, strategy, trials in searches(seed, budget):
            result = await at.tune(task, strategy=strategy, trials=trials, seed=seed)
            winners.append((label, result["matmul"].config))
            print(f"seed {seed}, {label}: {result.seconds:.0f} s, {winners[-1][1]}", flush=True)
    speeds = {}
    for (label, _), seconds in zip(
        winners, race([config for _, config in winners], a, b), strict=True
    ):
        speeds.setdefault(label, []).append(2 * N**3 / seconds / 1e9)
    baseline = next(iter(speeds.values()))
    for label, own in speeds.items():
        ratios = [speed / other for speed, other in zip(own, baseline, strict=True)]
        print(f"| {label} | {spread(own, 0)} | {spread(ratios)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=200)
    flags = parser.parse_args()
    asyncio.run(main(flags.seeds, flags.trials))
