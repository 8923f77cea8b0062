"""How near a joint search and its dispatcher come to the optimum, on record_tables.py's tables.

Half of a table's shapes are tuned, and the others stay unseen. A score is the geometric mean of
optimum time / chosen time. Each seed after the first splits the shapes anew. The ceiling is a
perfect choice on unseen shapes, among variants picked with full knowledge of the tuned ones.
"""

import argparse
import gzip
import json
import statistics
import tempfile
from pathlib import Path
from random import Random

import numpy as np
from common import verdict
from search_peers import grey_wolf

import aiotune as at
from aiotune.search.variants import select_variants

TARGETS = {"tuned": 0.97, "unseen, Best.dispatch": 0.94, "unseen, Result.dispatch": 0.94}


class Table:
    def __init__(self, file):
        self.name = file.name.removesuffix(".json.gz")
        self.facts = json.loads(gzip.decompress(file.read_bytes()))
        self.configs, self.workloads = self.facts["configs"], self.facts["workloads"]
        self.times = np.nan_to_num(np.array(self.facts["nanoseconds"], float), nan=np.inf)
        self.regrets = np.log(self.times / self.times.min(axis=1, keepdims=True))

    def score(self, rows, configs):
        columns = [self.configs.index(config) for config in configs]
        return float(np.exp(-self.regrets[rows, columns].mean()))

    def score_dispatch(self, rows, dispatch):
        return self.score(rows, [dispatch.get(self.workloads[row]) for row in rows])

    def task(self, rows):
        """Its function can look up only the tuned shapes."""
        workloads, configs = [self.workloads[row] for row in rows], self.configs
        times = self.times[rows].tolist()

        def look_up(**values):
            workload = {key: values.pop(key) for key in workloads[0]}
            return times[workloads.index(workload)][configs.index(values)]

        space = at.Space(self.facts["knobs"], self.facts["where"])
        options = {"name": self.name, "workloads": workloads, "default": self.facts["default"]}
        return at.Objective(look_up, space, **options)


def kernel_tuner(table, row, trials, seed):
    """The best config that its grey wolf finds for one shape."""
    workload, tried = table.workloads[row], {}
    knobs = table.facts["knobs"] | {key: [value] for key, value in workload.items()}

    def cost(values):
        column = table.configs.index({knob: values[knob] for knob in table.facts["knobs"]})
        tried[column] = table.times[row, column] / 1e9
        return tried[column]

    grey_wolf(knobs, table.facts["where"], cost, trials, seed)
    return table.configs[min(tried, key=tried.get)]


def replay(file, seed, flags):
    table = Table(file)
    order = list(range(len(table.workloads)))
    if seed:
        Random(seed).shuffle(order)
    tuned, unseen = order[: len(order) // 2], order[len(order) // 2 :]
    with tempfile.TemporaryDirectory() as folder:
        budget = flags.trials * len(tuned)
        options = {"seed": seed, "records": folder, "confirm": False, "progress": False}
        result = at.tune_sync(table.task(tuned), trials=budget, **options)
        winners = [result[table.name, table.workloads[row]].config for row in tuned]
        # This comes first, since the other adds its checks to the records.
        recorded = at.Best.load(folder).dispatch(table.name, variants=flags.variants)
        before = count_records(folder)
        checked = result.dispatch(table.name, variants=flags.variants)
        checks = count_records(folder) - before
    peer = [kernel_tuner(table, row, flags.trials, 1000 * seed + row) for row in tuned]
    ideal = select_variants(table.regrets[tuned], np.ones(len(tuned)), flags.variants)
    return {
        "tuned": table.score(tuned, winners),
        "Kernel Tuner": table.score(tuned, peer),
        "unseen, Best.dispatch": table.score_dispatch(unseen, recorded),
        "unseen, Result.dispatch": table.score_dispatch(unseen, checked),
        "its extra trials": checks,
        "unseen, ceiling": float(np.exp(-table.regrets[unseen][:, ideal].min(axis=1).mean())),
        "unseen, best single config": float(
            np.exp(-table.regrets[unseen, table.regrets[tuned].mean(axis=0).argmin()].mean())
        ),
    }


def count_records(folder):
    return sum(len(file.read_bytes().splitlines()) for file in Path(folder).rglob("*.jsonl"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, default=Path(__file__).with_name("tables"))
    parser.add_argument("--kernels", nargs="+", default=["*"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=10, help="for each shape")
    parser.add_argument("--variants", type=int, default=6)
    flags = parser.parse_args()
    files = [
        file for name in flags.kernels for file in sorted(flags.tables.glob(f"{name}.json.gz"))
    ]
    if not files:
        parser.error(f"{flags.tables} has no such tables. Run record_tables.py.")
    for file in files:
        print(file.name.removesuffix(".json.gz"), flush=True)
        scores = [replay(file, seed, flags) for seed in range(flags.seeds)]
        for label in scores[0]:
            values = [score[label] for score in scores]
            mean, target = statistics.mean(values), TARGETS.get(label)
            judged = f"  {target}: {verdict(mean >= target)}" if target else ""
            print(f"  {label:27}{mean:.3f} ({min(values):.3f} to {max(values):.3f}){judged}")


if __name__ == "__main__":
    main()
