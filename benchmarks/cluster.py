"""The pace of many Dask workers against one, and what killing workers costs.

The scheduler, each `dask worker` and this program are separate processes on loopback. A candidate
is an `Objective` that sleeps for 200 ms. That needs no CPU to itself, so it stands for a candidate
on a machine of its own; timed kernels on one machine would take turns instead. Dask's profiler is
off, as the manual advises.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import print_machine

import aiotune as at
from aiotune.records import log

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.runners.dask.dask_cluster import DaskCluster

SLEEP, TARGET = 0.2, 13


def nap(a, b, c):
    time.sleep(SLEEP)
    return (a - 31) ** 2 + (b - 7) ** 2 + a * c % 11


def nap_with_a_child(a, b, c):
    import subprocess

    subprocess.run([sys.executable, "-S", "-c", f"import time; time.sleep({SLEEP})"])
    return (a - 31) ** 2 + (b - 7) ** 2 + a * c % 11


SPACE = dict.fromkeys("abc", range(64))


def cpu_seconds(cluster):
    """So far, of the host and its search, of the scheduler, and of the workers and theirs."""

    def total(processes):
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def tree(pid):
        return {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}

    scheduler = tree(cluster.scheduler.pid)
    workers = set().union(*(tree(worker.pid) for worker in cluster.workers))
    return [
        total(tree(psutil.Process().pid) - scheduler - workers),
        total(scheduler),
        total(workers),
    ]


async def pace(cluster, strategy, each):
    """Trials a second, once the run is in its stride. Also prints where the CPU went."""
    count = len(cluster.workers)
    warm = max(2 * count, 10)  # By then the search has loaded XGBoost, too.
    last, marks = warm + each * count, []

    def mark(event):
        nonlocal seen
        seen += isinstance(event, at.TrialFinished)
        if isinstance(event, at.TrialFinished) and seen in (warm, last):
            marks.append((event.elapsed, cpu_seconds(cluster)))

    seen, options = 0, {"strategy": strategy, "seed": 0, "trials": last + count, "on_event": mark}
    result = await at.tune(at.Objective(nap, SPACE), runner=cluster.address, **options)
    (start, before), (end, after) = marks
    rate = (last - warm) / (end - start)
    costs = [f"{1e3 * (b - a) / (last - warm):.1f}" for a, b in zip(before, after, strict=True)]
    whole = f"{(last + count) / result.seconds:.1f}"
    print(f"| {count} | {strategy} | {rate:.1f} | {whole} | {' | '.join(costs)} |", flush=True)
    return rate


async def kill_some(cluster, kills):
    """Each victim gets SIGKILL at a random moment, most likely with a candidate under way."""
    trials, rng, started = 8 * len(cluster.workers) + 10 * kills, random.Random(0), set()
    with tempfile.TemporaryDirectory() as records:
        async with at.Engine(records, runner=cluster.address) as engine:
            task = at.Objective(nap_with_a_child, SPACE)
            run, done, killed = engine.start(task, trials=trials, strategy="random"), 0, 0
            async for event in run.events():
                done += isinstance(event, at.TrialFinished)
                if killed < kills and done > (killed + 1) * trials // (2 * kills + 2):
                    await asyncio.sleep(rng.uniform(0, SLEEP))
                    started |= cluster.descendants()
                    cluster.kill(rng.choice(cluster.workers))
                    killed += 1
            found = (await run.result())[task.name].trials
        recorded = [record for record in log.read(Path(records), print) if record.kind == "trial"]
    good = {str(trial.config) for trial in found if trial.status == "ok"}
    _, left = psutil.wait_procs(started | cluster.descendants(), timeout=2)
    left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    print(
        f"Killed {killed} workers in {trials} trials: {trials - len(good)} trials lost or blamed, "
        f"{len(recorded)} recorded, {len(left)} of {len(started)} processes left. Target: none."
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--each", type=int, default=40, help="trials timed, for each worker")
    parser.add_argument("--kills", type=int, default=4)
    flags = parser.parse_args()
    print_machine()
    print(
        "| Workers | Strategy | Trials/s | Whole call | CPU ms each: host | scheduler | workers |"
    )
    with tempfile.TemporaryDirectory() as folder, DaskCluster(folder) as cluster:
        os.environ["TMPDIR"], tempfile.tempdir = folder, None  # One CPU lock, and no one else's.
        rates = []
        for count in (1, flags.workers):
            while len(cluster.workers) < count:
                cluster.add_worker()
            await asyncio.to_thread(cluster.wait_for_workers)
            rates.append(
                {name: await pace(cluster, name, flags.each) for name in ("random", "xgb")}
            )
        for strategy, rate in rates[0].items():
            print(
                f"{strategy}: {flags.workers} workers give {rates[1][strategy] / rate:.1f} times "
                f"the pace of one. The target for 16 is {TARGET}."
            )
        await kill_some(cluster, min(flags.kills, flags.workers - 1))


if __name__ == "__main__":
    asyncio.run(main())
