"""What the default search costs, on one core, on a matmul-like space of over 1e8 points."""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # As in the search worker.

import argparse
import math
import resource
import statistics
import time
from random import Random

from common import print_machine, spread

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.registry import STRATEGIES
from aiotune.search.surrogate.acquisition import CandidatePool, anneal
from aiotune.search.surrogate.ensemble import Surrogate

CHAINS, STEPS, FIRST_SEED = 128, 500, 1000
KNOBS = {
    "VL": at.pow2(2, 16),
    "MR": range(1, 17),
    "NV": range(1, 7),
    "KC": range(8, 513),
    "NC": range(16, 513, 2),
    "UNROLL": range(1, 9),
}


def loss(VL, MR, NV, KC, NC, UNROLL):
    spills = max(MR * NV + NV - 31, 0) / 8
    traffic = 1 / MR + 1 / NV + 16 / KC + abs(math.log2(KC * NC / 50_000)) / 8
    return (1 + spills + traffic + -NC % (NV * VL) / NC + 0.2 / UNROLL) / VL


def search(space, trials, seed):
    """The losses found, and the CPU seconds that each ask and tell took."""
    strategy, losses, seconds = STRATEGIES["xgb"](space, Random(seed)), {}, []
    for _ in range(trials):
        start = time.process_time()
        (point,) = strategy.ask(1)
        losses[point] = loss(**space.to_config(point))
        strategy.tell([(point, losses[point])])
        seconds.append(time.process_time() - start)
    return losses, seconds


def seconds_to_anneal(space, losses, rng):
    model = Surrogate(space, [], rng)
    model.fit(losses, len(losses))
    score, starts = CandidatePool(model, list(losses), losses).score, space.sample(CHAINS, rng)
    start = time.process_time()
    anneal(space, score, starts, STEPS, rng)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=10_000, help="of the long run")
    flags = parser.parse_args()
    print_machine()
    space = at.Space(KNOBS, "MR * NV <= 40")
    search(KnobSpace(space), 20, 0)  # Imports.
    runs = [search(KnobSpace(space), 200, FIRST_SEED + seed) for seed in range(flags.seeds)]
    print(f"ms a trial, over 200 trials: {spread([sum(seconds) * 5 for _, seconds in runs], 1)}")
    annealing = [seconds_to_anneal(KnobSpace(space), losses, Random(0)) for losses, _ in runs]
    print(f"seconds for {CHAINS * STEPS:,} annealing steps: {spread(annealing)}")
    _, seconds = search(KnobSpace(space), flags.trials, FIRST_SEED)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    whole, late = (
        1e3 * statistics.fmean(part) for part in (seconds, seconds[-flags.trials // 10 :])
    )
    print(f"ms a trial, over {flags.trials:,}: {whole:.1f}; in the last tenth: {late:.1f}")
    print(f"peak memory: {peak:.0f} MB")


if __name__ == "__main__":
    main()
