"""The fraction of the optimum that each strategy reaches, on fully measured GPU spaces.

SPACES is a folder with, for each space, KERNEL-GPU.csv.gz and KERNEL-GPU.json (its `knobs`,
`constants`, `restrictions` and `device_name`). Nothing is timed, so two spaces are run at once.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from search_peers import grey_wolf

import aiotune as at
from aiotune.records.record import Record, TaskKey

TRIALS, MARKS, FIRST_SEED = 200, (50, 100, 200), 1000
STRATEGIES = ("xgb", "ga", "sa", "descent", "random")
PEER, WARM, MISLED = "Kernel Tuner's grey wolf", "xgb, warm", "xgb, shuffled records"


def facts(file):
    return json.loads(file.with_name(file.name.replace(".csv.gz", ".json")).read_text())


def sibling(file):
    """The same kernel on another GPU of the same vendor."""

    def kind(path):
        return path.name.partition("-")[0], "NVIDIA" in facts(path)["device_name"]

    others = sorted(set(file.parent.glob("*.csv.gz")) - {file})
    return next(other for other in others if kind(other) == kind(file))


def curve(task, costs, trials):
    fractions = [task.optimum / cost if cost else 0.0 for cost in costs]
    return list(itertools.accumulate(fractions + [0.0] * (trials - len(costs)), max))


async def replay(engine, task, trials, **options):
    result = await engine.start(task, trials=trials, **options).result()
    return result[task.name].trials


async def cold(file, seeds, folder):
    task, described = at.Replay(file), facts(file)
    curves = {}
    async with at.Engine() as engine:
        for strategy, seed in itertools.product(STRATEGIES, seeds):
            trials = await replay(engine, task, TRIALS, strategy=strategy, seed=seed)
            curves.setdefault(strategy, []).append(curve(task, [t.cost for t in trials], TRIALS))
            if strategy == "xgb":
                write_records(folder / f"{file.name}-{seed}", file, trials, seed)
    table = {tuple(trial.config.values()): trial.cost for trial in task.plan().recorded.values()}
    names = list(task.space.knobs)
    knobs = described["knobs"] | {name: [value] for name, value in described["constants"].items()}
    for seed in seeds:
        costs = grey_wolf(
            knobs,
            described["restrictions"],
            lambda c: table[tuple(map(c.get, names))],
            TRIALS,
            seed,
        )
        curves.setdefault(PEER, []).append(curve(task, costs, TRIALS))
    return curves


def write_records(stem, file, trials, seed):
    """Those of this run, and the same with its outcomes dealt out at random."""
    task_key = TaskKey(file.name, {}, file.name, {})
    dealt = random.Random(seed).sample(trials, len(trials))
    shuffled = [
        replace(other, config=trial.config) for trial, other in zip(trials, dealt, strict=True)
    ]
    for label, some in ((WARM, trials), (MISLED, shuffled)):
        Path(f"{stem}{label}.jsonl").write_text(
            "".join(Record(task_key, t).to_line() for t in some)
        )


async def warm(file, seeds, folder):
    task, curves = at.Replay(file), {}
    async with at.Engine() as engine:
        for label, seed in itertools.product((WARM, MISLED), seeds):
            records = folder / f"{sibling(file).name}-{seed}{label}.jsonl"
            trials = await replay(engine, task, 100, seed=seed, warm_start=records)
            curves.setdefault(label, []).append(curve(task, [t.cost for t in trials], 100))
    return curves


def stage(work, *arguments):
    return asyncio.run(work(*arguments))


def plot(means, path):
    import matplotlib

    matplotlib.use("Agg")
    import matplotlib.pyplot as pyplot

    figure, axes = pyplot.subplots(figsize=(7.5, 4.2), layout="constrained")
    styles = {WARM: ("C0", "--"), "xgb": ("C0", "-"), PEER: ("C3", "-"), "random": ("grey", "-")}
    styles |= {"ga": ("C2", ":"), "sa": ("C1", ":"), "descent": ("C4", ":")}
    for label, (colour, dashes) in styles.items():
        values = means[label]
        width = 1.3 if dashes == ":" else 2
        axes.plot(range(1, len(values) + 1), values, dashes, color=colour, lw=width, label=label)
    axes.set(xlabel="Trials", ylabel="Fraction of the optimum", xlim=(0, TRIALS), ylim=(0.7, 1.002))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", type=Path, metavar="SPACES")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--plot", metavar="PNG")
    flags = parser.parse_args()
    files = sorted(flags.spaces.glob("*.csv.gz"))
    seeds = range(FIRST_SEED, FIRST_SEED + flags.seeds)
    curves = {}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2) as pool:
        for work in (cold, warm):
            for job in [pool.submit(stage, work, file, seeds, Path(folder)) for file in files]:
                for label, some in job.result().items():
                    curves.setdefault(label, []).append(some)
    for label, values in curves.items():
        by_seed = np.mean(values, axis=0)
        means, errors = by_seed.mean(axis=0), by_seed.std(axis=0, ddof=1) / len(seeds) ** 0.5
        cells = [f"{means[n - 1]:.3f} ± {errors[n - 1]:.3f}" for n in MARKS if n <= len(means)]
        print(f"| {label} | {' | '.join(cells)} |")
    for at_file, file in enumerate(files):
        rows = (np.mean(curves[label][at_file], axis=0) for label in ("xgb", PEER))
        print(file.name, *(" ".join(f"{row[n - 1]:.3f}" for n in MARKS) for row in rows), sep=" | ")
    if flags.plot:
        plot({label: np.mean(values, axis=(0, 1)) for label, values in curves.items()}, flags.plot)


if __name__ == "__main__":
    main()
