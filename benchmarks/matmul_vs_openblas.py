"""Tunes the matmul example, then races the winner against NumPy's BLAS.

The race does not use aiotune's timings. The winner is built again, and the two take turns on the
same arrays in this process.
"""

import argparse
import asyncio
import ctypes
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import EXAMPLES, aligned, load_example, print_machine, spread, turn
from threadpoolctl import threadpool_info, threadpool_limits

import aiotune as at
from aiotune.tasks.c import toolchain


def build(config, folder):
    compiler = toolchain.find(None, cplusplus=False)
    library = Path(folder, "matmul.so")
    macros = [f"-D{name}={value}" for name, value in config.items()]
    flags = [*compiler.default_flags(openmp=True), "-shared", "-fPIC", *macros]
    subprocess.run([*compiler.command, *flags, EXAMPLES / "matmul.c", "-o", library], check=True)
    matmul = ctypes.CDLL(str(library)).matmul
    matmul.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 3 + [ctypes.c_int]
    return matmul


def race(config, n, threads, rounds):
    a, b, c = map(aligned, np.random.default_rng(1).random((3, n, n), dtype=np.float32))
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(threads, "blas"):
        matmul = build(config, folder)
        arguments = c.ctypes.data, a.ctypes.data, b.ctypes.data, n, n, n, threads
        matmul(*arguments)
        np.testing.assert_allclose(c, a @ b, rtol=1e-4)
        turns = [
            (turn(lambda: matmul(*arguments)), turn(lambda: np.matmul(a, b, out=c)))
            for _ in range(rounds)
        ]
    ours, theirs = (2 * n**3 / statistics.median(times) / 1e9 for times in zip(*turns, strict=True))
    return ours, theirs, [blas / tuned for tuned, blas in turns]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--sizes", nargs="+", type=int, default=[512, 1024])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    print_machine()
    for blas in threadpool_info():
        print(f"{blas['internal_api']} {blas['version']}, kernel {blas.get('architecture')}")
    matmul_task = load_example("matmul.py")["matmul_task"]
    for n in flags.sizes:
        for threads in flags.threads:
            tuning = at.tune(matmul_task(n, threads), seconds=flags.seconds, seed=flags.seed)
            best = asyncio.run(tuning)["matmul"]
            ours, theirs, ratios = race(best.config, n, threads, flags.rounds)
            print(
                f"n={n}, {threads} thread(s): {ours:.0f} against {theirs:.0f} GFLOP/s, ratio "
                f"{spread(ratios)}; {len(best.trials)} trials, tuner's own figure "
                f"{2 * n**3 / best.cost / 1e9:.0f}, {best.config}",
                flush=True,
            )


if __name__ == "__main__":
    main()
