"""The time of one look-up of the best config, among the winners of many workloads."""

import argparse
import asyncio
import statistics
import tempfile
import time

from common import print_machine, spread, verdict

import aiotune as at

KNOBS = {name: [1, 2] for name in "ABCDEF"} | {"TILE": [[4, 8], [8, 4]]}
ROUNDS, TARGET_US = 9, 5


def task_for(n):
    workload = {"m": n, "n": n, "dtype": "float32"}
    return at.Objective(lambda **config: config["A"], KNOBS, name="kernel", workload=workload)


def report(what, times):
    met = verdict(statistics.median(times) < TARGET_US)
    print(f"{what}: {spread(times)} us (under {TARGET_US}: {met})")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=200)
    parser.add_argument("--calls", type=int, default=100_000)
    flags = parser.parse_args()
    print_machine()
    tasks = [task_for(n) for n in range(flags.workloads)]
    asked = [tasks[call % len(tasks)] for call in range(flags.calls)]
    with tempfile.TemporaryDirectory() as records:
        async with at.Engine(records) as engine:
            for task in tasks:
                await engine.start(task, trials=2, strategy="random", warm_start=False).result()
        best, by_name, by_engine = at.Best.load(records), [], []
        async with at.Engine(records) as engine:
            for task in tasks:
                assert await engine.best(task) == best.get("kernel", task.workload) is not None
            for _ in range(ROUNDS):
                start = time.perf_counter()
                for task in asked:
                    best.get("kernel", task.workload)
                middle = time.perf_counter()
                for task in asked:
                    await engine.best(task)
                by_name.append((middle - start) / len(asked) * 1e6)
                by_engine.append((time.perf_counter() - middle) / len(asked) * 1e6)
    report("Best.get(name, workload)", by_name)
    report("await engine.best(task)", by_engine)


if __name__ == "__main__":
    asyncio.run(main())
