"""What a trial costs with 10 workloads and with 1,000, end to end, and the memory that it takes.

Both runs have the same number of trials, of an objective and a C kernel that cost next to nothing.
Records are written. There are no races, as those cost a time for each workload and not each trial.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
import time

import psutil

SOURCE = """
void scale(float *y, const float *x, int n) {
    for (int i = 0; i < n; i += STEP)
        for (int j = i; j < i + STEP && j < n; j++) y[j] = 2 * x[j];
}
"""
MAX_RATIO = 1.2  # Two costs within this of each other are the same, to a noisy machine.


def make_task(kind, count, configs):
    import aiotune as at

    # Sizes cover the same range at any count, so that a call takes as long.
    workloads = [{"n": 1024 + 4000 * index // count} for index in range(count)]
    space = {"STEP": range(1, configs + 1)}
    if kind == "objective":
        return at.Objective(lambda STEP, n: 1 + n % STEP + n / STEP, space, workloads=workloads)
    return at.CKernel(
        SOURCE,
        "scale",
        space,
        args=lambda rng, n: (at.out(n, "f4"), rng.random(n, "f4"), n),
        reference=lambda x, n: 2 * x,
        workloads=workloads,
        flags=["-O1"],
    )


def largest_worker():
    sizes = [0]
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            sizes.append(child.memory_info().rss)
    return max(sizes)


def measure(kind, strategy, count, trials):
    """In a fresh process, so that planning and the start of workers count."""
    import aiotune as at

    marks, memory = [], {}

    def note(event):
        if isinstance(event, at.TrialFinished):
            marks.append((time.perf_counter(), time.thread_time()))
            if len(marks) == trials:
                memory.update(host=psutil.Process().memory_info().rss, worker=largest_worker())

    with tempfile.TemporaryDirectory() as records:
        start = time.perf_counter()
        task = make_task(kind, count, configs=trials // 10 + 1)
        options = {"trials": trials, "strategy": strategy, "confirm": False, "seed": 0}
        asyncio.run(at.tune(task, records=records, on_event=note, **options))
        seconds = time.perf_counter() - start
    assert len(marks) == trials
    wall, loop = (
        (end - begin) / (trials - 1 - trials // 2)
        for begin, end in zip(marks[trials // 2], marks[-1], strict=True)
    )
    return memory | {
        "all": seconds / trials,
        "first": marks[0][0] - start,
        "late": wall,
        "loop": loop,
    }


def run_apart(*words):
    command = [sys.executable, __file__, "--only", *map(str, words)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--workloads", type=int, default=1000, help="how many to compare with 10")
    parser.add_argument("--trials", type=int, default=4000)
    parser.add_argument("--kinds", default="objective,c")
    parser.add_argument("--strategies", default="xgb,random")
    flags = parser.parse_args()
    if only := flags.only:
        print(json.dumps(measure(only[0], only[1], int(only[2]), int(only[3]))))
        return
    from common import print_machine, verdict  # Not in the measured process: it imports NumPy.

    print_machine()
    for kind in flags.kinds.split(","):
        for strategy in flags.strategies.split(","):
            costs = []
            for count in (10, flags.workloads):
                run = run_apart(kind, strategy, count, flags.trials)
                costs.append(run["all"])
                print(
                    f"{kind}, {strategy}, {count:,} workloads: {1e3 * run['all']:.2f} ms a trial; "
                    f"the first after {run['first']:.2f} s; in the second half "
                    f"{1e3 * run['late']:.2f} ms, {1e3 * run['loop']:.2f} of it on the event loop; "
                    f"host {run['host'] / 1e6:.0f} MB, largest worker {run['worker'] / 1e6:.0f} MB",
                    flush=True,
                )
            ratio = costs[1] / costs[0]
            print(f"  {ratio:.2f} times the cost: {verdict(ratio <= MAX_RATIO)}")


if __name__ == "__main__":
    main()
