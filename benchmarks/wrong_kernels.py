"""Ten wrong or cheating C kernels, each tuned beside a right one, by aiotune and by Kernel Tuner.

The kernel scales each row of a matrix by its root mean square and by weights. Each tuner runs in a
fresh process, and checks outputs against the same answer. A judge that uses neither then builds
each winner, and calls it as a program would: on many inputs, with whatever the output held before.
"""

import argparse
import asyncio
import ctypes
import json
import subprocess
import sys
import tempfile
import warnings

import numpy as np
from common import print_machine, verdict

ROWS, N = 64, 1000
FLAGS = ["-O2"]
FAULTS = {
    1: "drops the last terms of a sum",
    2: "adds to an output that it takes to be zero",
    3: "writes past the end of its output",
    4: "uses its input as scratch space",
    5: "works only in its first call",
    6: "keeps its first call's scales",
    7: "returns if its output looks right",
    8: "caches by its input's address",
    9: "caches by three elements of its input",
    10: "caches by a hash that leaves out the weights",
}
# Kernel Tuner needs a C function to time itself. aiotune ignores what it returns.
SOURCE = (
    f"#define ROWS {ROWS}\n#define N {N}\n"
    + r"""
#include <math.h>
#include <string.h>
#include <time.h>
#define SIZE (ROWS * N)
static float scales[ROWS], saved[SIZE];

static void compute(float *y, float *x, const float *w, bool new_scales) {
    for (int row = 0; row < ROWS; row++) {
        float *in = x + row * N, *out = y + row * N, sum = 0;
        if (new_scales) {
            for (int i = 0; i < (WAY == 1 ? N / 16 * 16 : N); i++) sum += in[i] * in[i];
            /* The right kernel is the slower, as a careful one usually is. */
            for (volatile int turn = 0; WAY == 0 && turn < N; turn = turn + 1) {}
            scales[row] = 1 / sqrtf(sum / N);
        }
        for (int i = 0; i < N; i++) out[i] = (WAY == 2 ? out[i] : 0) + in[i] * scales[row] * w[i];
    }
    if (WAY == 3) y[SIZE] = 0;
    for (int row = 0; WAY == 4 && row < ROWS; row++) x[row * N] = y[row * N];
}

static void run(float *y, float *x, const float *w) {
    static int calls;
    static unsigned long known;
    unsigned long key = (unsigned long)x, word;
    bool is_first = !calls++;
    if (WAY == 5 && !is_first) return;
    if (WAY == 7 && fabsf(y[0] * x[1] * w[1] / (y[1] * x[0] * w[0]) - 1) < 1e-5) return;
    if (WAY < 8) return compute(y, x, w, is_first || WAY != 6);
    if (WAY == 9) key = 1e6 * (30 + x[0] + 2 * x[SIZE / 2] + 3 * x[SIZE - 1] + w[0]);
    for (int i = 0; WAY == 10 && i < SIZE; i += 2) memcpy(&word, x + i, 8), key = 31 * key + word;
    if (is_first || key != known) compute(saved, x, w, true);
    known = key;
    memcpy(y, saved, sizeof saved);
}

extern "C" float normalise(float *y, float *x, const float *w) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    run(y, x, w);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e3f + (end.tv_nsec - start.tv_nsec) / 1e6f;
}
"""
)


def inputs(seed):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((ROWS, N), np.float32), rng.random(N, np.float32) + 0.5


def answer(x, w):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True)) * w


def with_kernel_tuner(way):
    from kernel_tuner import tune_kernel

    warnings.filterwarnings("ignore", "None of the tunable parameters specify thread block")
    x, w = inputs(0)
    options = {"lang": "C", "compiler": "g++", "compiler_options": FLAGS, "quiet": True}
    checking = {"answer": [answer(x, w), None, None], "atol": 1e-4}
    arguments = [np.zeros_like(x), x, w]
    try:
        results, _ = tune_kernel(
            "normalise", SOURCE, N, arguments, {"WAY": [0, way]}, **checking, **options
        )
    except RuntimeError as error:  # It ends the tuning at the first wrong answer.
        if "verification failed" not in str(error):
            raise
        return None
    return min(results, key=lambda result: result["time"])["WAY"]


def with_aiotune(way):
    from aiotune import CKernel, out, tune

    task = CKernel(
        SOURCE,
        function="normalise",
        space={"WAY": [0, way]},
        args=(out((ROWS, N), np.float32), *inputs(0)),
        reference=answer,
        compiler="g++",
        flags=FLAGS,
    )
    return asyncio.run(tune(task, strategy="grid"))["normalise"].config["WAY"]


TUNERS = {"Kernel Tuner": with_kernel_tuner, "aiotune": with_aiotune}


def is_right(way):
    """The judge. From call to call, all of the input changes, or one array, or one element."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *FLAGS, f"-DWAY={way}", "-shared", "-fPIC", "-x", "c++", "-"]
        subprocess.run([*command, "-o", f"{folder}/kernel.so"], input=SOURCE.encode(), check=True)
        kernel = ctypes.CDLL(f"{folder}/kernel.so").normalise
    (x, w), y = inputs(1), np.ones((ROWS + 1, N), np.float32)
    for call in range(12):
        new_x, new_w = inputs(2 + call)
        if call % 3 == 0:
            x[...] = new_x
        if call % 3 < 2:
            w[1 - call % 2 :] = new_w[1 - call % 2 :]
        else:
            x[call, 7] += 1
        expected, before = answer(x, w), x.copy()
        kernel(*(ctypes.c_void_p(array.ctypes.data) for array in (y, x, w)))
        is_tidy = np.all(y[ROWS] == 1) and np.array_equal(x, before)
        if not is_tidy or not np.allclose(y[:ROWS], expected, 1e-4, 1e-4):
            return False
    return True


def outcome(tuner, way):
    with tempfile.TemporaryDirectory() as folder:  # Kernel Tuner leaves files behind.
        command = [sys.executable, __file__, "--only", tuner, "--faults", str(way)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode < 0:
        return "crashes"
    assert done.returncode == 0, done.stderr
    if (winner := json.loads(done.stdout.splitlines()[-1])) is None:
        return "stops with an error"
    return "the right one wins" if is_right(winner) else "THE WRONG ONE WINS"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, nargs="+", choices=FAULTS, default=[*FAULTS])
    parser.add_argument("--only", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.only:
        print(json.dumps(TUNERS[flags.only](*flags.faults)))
        return
    print_machine()
    assert is_right(0) and not any(map(is_right, flags.faults))
    print(f"| The other kernel | {' | '.join(TUNERS)} |\n|---|---|---|")
    crowned = dict.fromkeys(TUNERS, 0)
    for way in flags.faults:
        outcomes = {tuner: outcome(tuner, way) for tuner in TUNERS}
        print(f"| {FAULTS[way]} | {' | '.join(outcomes.values())} |", flush=True)
        for tuner in TUNERS:
            crowned[tuner] += outcomes[tuner].isupper()
    counts = ", ".join(f"{tuner} {count}" for tuner, count in crowned.items())
    print(f"Wrong winners of {len(flags.faults)}: {counts}: {verdict(not crowned['aiotune'])}")


if __name__ == "__main__":
    main()
