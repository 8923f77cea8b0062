"""What `autotune` adds to a call whose key has been tuned."""

import argparse
import functools
import statistics
import tempfile
import time

import numpy as np
from common import print_machine, spread, verdict

import aiotune as at

SPACE = {"block": [8, 16], "unroll": [1], "order": ["ijk"]}
WINNER = {"block": 8, "unroll": 1, "order": "ijk"}
ROUNDS, TARGET_US = 9, 3
X = np.zeros((64, 32), np.float32)


def kernel(x, y, n, scale=1.0, *, block, unroll, order):
    return n


def of_size(x, y, n):
    return {"n": x.size}


def of_shape(x):
    return {"m": x.shape[0], "k": x.shape[1], "dtype": x.dtype}


CASES = {
    "a key function": (of_size, (X, X, 5), {}),
    "a key function of three entries": (of_shape, (X, X, 5), {}),
    "a key that names a number": (["n"], (X, X, 5), {}),
    "a key that names an array": (["x"], (X, X, 5), {}),
    "keyword arguments and a default": (["n", "scale"], (X,), {"y": X, "n": 5}),
}


def microseconds(call, calls):
    start = time.thread_time()
    for _ in range(calls):
        call()
    return (time.thread_time() - start) / calls * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cases", type=int, default=len(CASES), help="run only the first so many")
    flags = parser.parse_args()
    print_machine()
    for what, (key, args, keywords) in [*CASES.items()][: flags.cases]:
        with tempfile.TemporaryDirectory() as records:
            decorate = at.autotune(SPACE, key=key, records=records, strategy="grid", confirm=False)
            tuned = functools.partial(decorate(kernel), *args, **keywords)
            plain = functools.partial(kernel, *args, **keywords, **WINNER)
            assert tuned() == plain() and len(at.Best.load(records)) == 1
            added = [
                microseconds(tuned, flags.calls) - microseconds(plain, flags.calls)
                for _ in range(ROUNDS)
            ]
        met = verdict(statistics.median(added) < TARGET_US)
        print(f"{what}: {spread(added)} us more than a plain call (under {TARGET_US}: {met})")


if __name__ == "__main__":
    main()
