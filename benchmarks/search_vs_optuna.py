"""The default search against Optuna's TPE, NSGA-II and GP samplers, with their default options.

One objective is scored by regret: the best loss less the optimum. Several are scored by the
hypervolume of all trials, which moocore computes. Each side is asked and told one trial at a time,
on one thread, and aiotune through the object that its search worker holds. The GP sampler needs
PyTorch, and greenlet to run at its best.
"""

import argparse
import functools
import math
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import moocore
from common import print_machine, verdict
from search_problems import PROBLEMS, Range
from threadpoolctl import threadpool_limits

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.worker import SearchWorker

FIRST_SEED = 1000
# Optuna's GP sampler takes as long on these two as on all the others, so they run only if named.
COSTLY = ("Rosenbrock 5, mixed", "DTLZ2, 3 objectives")
OURS = "aiotune"
PEERS = {"TPE": "TPESampler", "NSGA-II": "NSGAIISampler", "GP": "GPSampler"}


def run_ours(problem, trials, seed):
    knobs = {
        name: at.uniform(knob.lo, knob.hi, integer=knob.integer) if type(knob) is Range else knob
        for name, knob in problem.knobs.items()
    }
    worker = SearchWorker({"task": functools.partial(KnobSpace, at.Space(knobs))}, seed)
    worker.start("task", "xgb", [], trade_offs=bool(problem.reference))
    losses, untold = [], []
    for _ in range(trials):
        (config,) = worker.exchange("task", untold, 1)
        losses.append(problem.function(*config.values()))
        untold = [(config, losses[-1], [])]
    return losses


def run_optuna(sampler, problem, trials, seed):
    import optuna

    def suggest(trial, name, knob):
        if type(knob) is Range:
            method = trial.suggest_int if knob.integer else trial.suggest_float
            return method(name, knob.lo, knob.hi)
        if all(type(value) is int for value in knob):  # Optuna too may know their order.
            return knob[trial.suggest_int(name, 0, len(knob) - 1)]
        return trial.suggest_categorical(name, knob)

    def objective(trial):
        return problem.function(*(suggest(trial, *item) for item in problem.knobs.items()))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(
            directions=["minimize"] * max(len(problem.reference), 1),
            sampler=getattr(optuna.samplers, sampler)(seed=seed),
        )
        study.optimize(objective, trials)
    return [trial.values if problem.reference else trial.value for trial in study.trials]


def score(problem, method, trials, seed):
    """The regret or the hypervolume of one run, and its CPU seconds."""
    if method == "GP":
        import torch

        torch.set_num_threads(1)
    run = run_ours if method == OURS else functools.partial(run_optuna, PEERS[method])
    with threadpool_limits(1):
        start = time.process_time()
        losses = run(problem, trials, seed)
        seconds = time.process_time() - start
    if problem.reference:
        return moocore.hypervolume(losses, ref=problem.reference), seconds
    return max(min(losses) - problem.optimum, 0), seconds


def print_row(name, problem, runs, trials):
    cells, means = [], {}
    for method, jobs in runs.items():
        scores, seconds = zip(*(job.result() for job in jobs), strict=True)
        means[method] = statistics.mean(scores)
        error = statistics.stdev(scores) / math.sqrt(len(scores))
        cells.append(
            f"{means[method]:.4g} ± {error:.1g} ({statistics.median(scores):.4g}), "
            f"{1000 * statistics.mean(seconds) / trials:.0f} ms"
        )
    sign = -1 if problem.reference else 1
    met = all(sign * means[OURS] <= sign * mean for mean in means.values())
    kind = "hypervolume" if problem.reference else "regret"
    print(f"| {name} | {kind} | {' | '.join(cells)} | {verdict(met)} |", flush=True)


def main():
    usual = [name for name in PROBLEMS if name not in COSTLY]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=usual)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[*PEERS])
    flags = parser.parse_args()
    methods, seeds = [OURS, *flags.peers], range(FIRST_SEED, FIRST_SEED + flags.seeds)
    print_machine()
    print("Each cell: the mean ± its standard error (the median), and the CPU time a trial.")
    print(f"| Problem | Score | {' | '.join(methods)} | |")
    with ProcessPoolExecutor(2) as pool:
        for name in flags.problems:
            problem = PROBLEMS[name]
            runs = {
                method: [pool.submit(score, problem, method, flags.trials, seed) for seed in seeds]
                for method in methods
            }
            print_row(name, problem, runs, flags.trials)


if __name__ == "__main__":
    main()
