"""Tunes the matmul example over many shapes, writes it as C, and races that against OpenBLAS.

The race is on shapes that were not tuned, on one thread. One C loop calls both sides on the same
arrays, in turns, so neither pays for Python. It uses none of aiotune's timings.
"""

import argparse
import ctypes
import re
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import aligned, load_example, print_machine, spread, verdict
from threadpoolctl import threadpool_info, threadpool_limits

import aiotune as at

TURN_SECONDS = 0.004
DRIVER = """
#include <time.h>
void matmul(float *, const float *, const float *, long, long, long);
int matmul_variant(long long, long long, long long);
typedef void sgemm(int, int, int, INDEX, INDEX, INDEX, float, const float *, INDEX, const float *,
                   INDEX, float, float *, INDEX);
enum { ROW_MAJOR = 101, NO_TRANSPOSE = 111 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

double time_product(sgemm *blas, float *c, float *a, float *b, long m, long n, long k, long calls) {
    double start = now();
    for (long call = 0; call < calls; call++)
        if (blas) blas(ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, m, n, k, 1, a, k, b, n, 0, c, n);
        else matmul(c, a, b, m, n, k);
    return (now() - start) / calls;
}

double time_choice(const long *shapes, long count) {
    double start = now();
    for (long at = 0; at < 3 * count; at += 3)
        matmul_variant(shapes[at], shapes[at + 1], shapes[at + 2]);
    return (now() - start) / count;
}
"""


def find_sgemm():
    """The address of NumPy's `cblas_sgemm`, and the type of its sizes."""
    for blas in threadpool_info():
        library = ctypes.CDLL(blas["filepath"])
        for prefix in ("scipy_", ""):
            for suffix, index in (("64_", "long"), ("", "int")):
                if sgemm := getattr(library, f"{prefix}cblas_sgemm{suffix}", None):
                    print(f"{blas['internal_api']} {blas['version']}, {blas.get('architecture')}")
                    return ctypes.cast(sgemm, ctypes.c_void_p), index
    raise SystemExit("NumPy has no BLAS with cblas_sgemm.")


def build(dispatch, index, folder):
    """The file is built by the command at its top."""
    dispatch.write(source := Path(folder, "tuned.c"))
    command = shlex.split(re.search(r"its source: +(.*)", source.read_text())[1])
    Path(folder, "driver.c").write_text(DRIVER)
    link = ["-O2", f"-DINDEX={index}", "-shared", "driver.c", "tuned.o", "-lm", "-o", "race.so"]
    subprocess.run([*command, "-Wall", "-Werror", "-fPIC"], cwd=folder, check=True)
    subprocess.run([command[0], "-fPIC", *link], cwd=folder, check=True)
    driver = ctypes.CDLL(str(Path(folder, "race.so")))
    driver.time_product.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 4
    driver.time_choice.argtypes = [ctypes.c_void_p, ctypes.c_long]
    driver.time_product.restype = driver.time_choice.restype = ctypes.c_double
    return driver


def race(driver, sgemm, m, n, k, rounds):
    """OpenBLAS's time over ours."""
    rng = np.random.default_rng(1)
    c, a, b = (aligned(rng.random(shape, np.float32)) for shape in ((m, n), (m, k), (k, n)))
    arguments = c.ctypes.data, a.ctypes.data, b.ctypes.data, m, n, k
    for side in (sgemm, None):
        c[...] = np.nan
        driver.time_product(side, *arguments, 1)
        np.testing.assert_allclose(c, a.astype(float) @ b, rtol=1e-4)
    calls = 1 + int(TURN_SECONDS / driver.time_product(sgemm, *arguments, 3))
    return statistics.median(
        driver.time_product(sgemm, *arguments, calls) / driver.time_product(None, *arguments, calls)
        for _ in range(rounds)
    )


def choice_nanoseconds(driver, shapes):
    """For each shape called again and again, and for all in an order that cannot be predicted."""
    sides = np.array([[*shape.values()] for shape in shapes], ctypes.c_long)

    def nanoseconds(rows):
        return 1e9 * min(driver.time_choice(rows.ctypes.data, len(rows)) for _ in range(5))

    repeated = [nanoseconds(np.tile(row, (10_000, 1))) for row in sides]
    return repeated, nanoseconds(np.random.default_rng(0).choice(sides, 200_000))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--shapes", type=int, default=40, help="how many are tuned")
    parser.add_argument("--unseen", type=int, default=60, help="how many others are raced")
    parser.add_argument("--variants", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each shape's ratio")
    flags = parser.parse_args()
    print_machine()
    sgemm, index = find_sgemm()
    example = load_example("matmul_shapes.py")
    shapes = example["random_shapes"](flags.shapes + flags.unseen, flags.seed)
    tuned, unseen = shapes[: flags.shapes], shapes[flags.shapes :]
    result = at.tune_sync(example["matmul_task"](tuned), seconds=flags.seconds, seed=flags.seed)
    trials = [trial for found in result.values() for trial in found.trials]
    print(f"{len(trials)} trials of {len({str(trial.config) for trial in trials})} configs")
    print(dispatch := result.dispatch("matmul", variants=flags.variants))
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1, "blas"):
        driver = build(dispatch, index, folder)
        ratios = [race(driver, sgemm, *shape.values(), flags.rounds) for shape in unseen]
        repeated, shuffled = choice_nanoseconds(driver, unseen)
    for shape, ratio in zip(unseen, ratios, strict=True) if flags.verbose else ():
        print(f"{shape}: {ratio:.2f}")
    mean = statistics.geometric_mean(ratios)
    print(
        f"Speed over OpenBLAS's on {len(unseen)} unseen shapes: geometric mean {mean:.2f}, median "
        f"{spread(ratios)}; aim 1.0: {verdict(mean >= 1)}"
    )
    print(
        f"The choice of variant: {spread(repeated, 1)} ns for a repeated shape, {shuffled:.1f} ns "
        f"for shuffled ones; aim under 50: {verdict(max(*repeated, shuffled) < 50)}"
    )


if __name__ == "__main__":
    main()
