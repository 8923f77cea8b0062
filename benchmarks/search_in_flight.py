"""How many more trials the search needs, for the same quality, with 16 candidates in flight.

SPACES is a folder of fully measured spaces, as KERNEL-GPU.csv.gz. Each is replayed through the
engine with `workers=1` and with `workers=16`. Quality is the fraction of the optimum, as a mean
over seeds and spaces. Nothing is timed, so two spaces are run at once.
"""

import argparse
import asyncio
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from search_replay import FIRST_SEED, curve, replay

import aiotune as at

IN_FLIGHT, TARGET, LONGEST = 16, 1.5, 1.7
RESAMPLES = 1000


async def curves(file, seeds, workers, trials):
    task = at.Replay(file)
    async with at.Engine(workers=workers) as engine:
        runs = [await replay(engine, task, trials, seed=seed) for seed in seeds]
    return [curve(task, [trial.cost for trial in run], trials) for run in runs]


def both(file, seeds, trials):
    sizes = (1, trials), (IN_FLIGHT, round(LONGEST * trials))
    return [asyncio.run(curves(file, seeds, *size)) for size in sizes]


def ratio(serial, parallel, mark):
    """Infinite if the parallel runs had not caught up when they ended."""
    caught_up = parallel.mean(axis=(0, 1)) >= serial[:, :, mark - 1].mean()
    return (caught_up.argmax() + 1) / mark if caught_up.any() else np.inf


def resampled(runs, rng):
    spaces, seeds, _ = runs.shape
    return runs[np.arange(spaces)[:, None], rng.integers(seeds, size=(spaces, seeds))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", type=Path, metavar="SPACES")
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--marks", type=int, nargs="+", default=[50, 100], metavar="TRIALS")
    flags = parser.parse_args()
    files = sorted(flags.spaces.glob("*.csv.gz"))
    seeds = range(FIRST_SEED, FIRST_SEED + flags.seeds)
    with ProcessPoolExecutor(2) as pool:
        jobs = [pool.submit(both, file, seeds, max(flags.marks)) for file in files]
        serial, parallel = map(np.array, zip(*(job.result() for job in jobs), strict=True))
    print(f"{len(files)} spaces, {flags.seeds} seeds. The target is a ratio of {TARGET} at most.")
    print(
        f"| Trials | Quality, one at a time | With {IN_FLIGHT} in flight | Ratio (90% interval) |"
    )
    rng = np.random.default_rng(0)
    for mark in flags.marks:
        again = [
            ratio(resampled(serial, rng), resampled(parallel, rng), mark) for _ in range(RESAMPLES)
        ]
        low, high = np.quantile(again, [0.05, 0.95], method="nearest")
        qualities = " | ".join(f"{runs[:, :, mark - 1].mean():.3f}" for runs in (serial, parallel))
        found = ratio(serial, parallel, mark)
        verdict = "met" if found <= TARGET else "missed"
        print(f"| {mark} | {qualities} | {found:.2f} ({low:.2f} to {high:.2f}), {verdict} |")


if __name__ == "__main__":
    main()
