"""What the engine itself costs, shown with an objective that costs nothing. Records are written."""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

SPACE = {name: range(100) for name in ("a", "b", "c", "d")}
TENTHS = 10


def measure(strategy, trials, loop):
    """In a fresh process, so that imports and the start of workers count."""
    import aiotune as at

    marks = {}
    count = 0

    def note(event):
        nonlocal count
        if isinstance(event, at.TrialFinished):
            count += 1
            if count == 1 or count % (trials // TENTHS) == 0:
                marks[count] = time.perf_counter() - start

    run = asyncio.run if loop == "asyncio" else __import__("uvloop").run
    with tempfile.TemporaryDirectory() as records:
        start = time.perf_counter()
        task = at.Objective(lambda a, b, c, d: abs(a - b) + c * d, SPACE)
        run(at.tune(task, trials=trials, strategy=strategy, records=records, on_event=note))
        seconds = time.perf_counter() - start
    assert count == trials
    times = list(marks.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "first": times[0],
        "rate": trials / seconds,
        "us": [(b - a) / (trials // TENTHS) * 1e6 for a, b in pairwise(times)],
        "megabytes": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


def loop_cost(count, trials):
    """The event loop's own CPU seconds for a trial, in a run that has so many tasks.

    A task's first trials also send it to the workers, so the run's first half is left out.
    """
    import aiotune as at

    tasks = [at.Objective(lambda a, b, c, d: a + 1, SPACE, name=f"t{n}") for n in range(count)]
    marks = []

    def note(event):
        if isinstance(event, at.TrialFinished):
            marks.append(time.thread_time())

    with tempfile.TemporaryDirectory() as records:
        asyncio.run(
            at.tune(tasks, trials=trials, strategy="random", records=records, on_event=note)
        )
    marks = marks[trials // 2 :]
    return (marks[-1] - marks[0]) / (len(marks) - 1)


def run_apart(*words):
    command = [sys.executable, __file__, "--only", *map(str, words)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--trials", type=int, default=5000, help="the long run has 20 times that")
    parser.add_argument("--tasks", type=int, default=1000, help="how many to compare with 10")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if only := flags.only:
        print(json.dumps(measure(only[0], int(only[1]), only[2])))
        return
    from common import print_machine, spread  # Not in the measured process: it imports NumPy.

    print_machine()
    for strategy, loop in (("random", "asyncio"), ("random", "uvloop"), ("xgb", "asyncio")):
        runs = [run_apart(strategy, flags.trials, loop) for _ in range(flags.rounds)]
        rates, firsts = ([run[key] for run in runs] for key in ("rate", "first"))
        print(
            f"{strategy} on {loop}, {flags.trials:,} trials: {spread(rates, 0)} a second, the "
            f"first after {spread(firsts)} s",
            flush=True,
        )
    for count in (10, flags.tasks):
        costs = [1e3 * loop_cost(count, flags.trials) for _ in range(flags.rounds)]
        print(f"{count:,} tasks: a trial costs the event loop {spread(costs)} ms", flush=True)
    run = run_apart("random", trials := 20 * flags.trials, "asyncio")
    print(
        f"random, {trials:,} trials: host peak {run['megabytes']:.0f} MB; us a trial, by tenth of "
        f"the run: {' '.join(f'{us:.0f}' for us in run['us'])}"
    )


if __name__ == "__main__":
    main()
