"""The joint search's CPU time for each trial, by the number of workloads, on a made-up kernel."""

import argparse
import functools
import math
import os
import time
from random import Random

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As in the search worker.

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.worker import SearchWorker

KNOBS = {"rows": range(1, 17), "columns": at.pow2(4, 256), "depth": at.pow2(16, 1024)}
SPACE = at.Space(KNOBS | {"order": ["rows", "columns"]}, ["rows * columns <= 1024"])


def cost(m, n, rows, columns, depth, order):
    padded = math.ceil(m / rows) * rows * math.ceil(n / columns) * columns
    loads = 1 + 2 / rows + 16 / columns + abs(math.log2(depth / 128)) / 8
    return padded * loads * (1 if (order == "rows") == (m > n) else 1.2)


def search(count, trials):
    rng = Random(0)
    sizes = rng.sample([(m, n) for m in range(1, 200) for n in range(8, 400, 3)], count)
    worker = SearchWorker({"space": functools.partial(KnobSpace, SPACE)}, 0)
    blank = {"id": "space", "weight": 1, "pending": [], "hints": []}
    started, results = time.process_time(), []
    worker.start_group("kernel", [blank | {"workload": {"m": m, "n": n}} for m, n in sizes])
    for done in range(0, trials, 4):
        pairs = worker.exchange_group("kernel", results, [], 4, done / trials)
        results = [(at_, config, cost(*sizes[at_], **config), None) for at_, config in pairs]
    return (time.process_time() - started) / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--trials", type=int, default=4000)
    flags = parser.parse_args()
    for count in flags.workloads:
        print(f"{count} workloads: {1e3 * search(count, flags.trials):.1f} ms a trial", flush=True)


if __name__ == "__main__":
    main()
