"""`aiotune replay`: compares search strategies on recorded results, measuring nothing."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import aiotune as at
from aiotune.cli.console import Line, print_result, run_async, show_warnings
from aiotune.core.errors import InputError, TuningError, require_count
from aiotune.core.jsonvalue import show
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.engine.options import RunOptions

_DEFAULT_TRIALS = 200
_CHECKPOINTS = (25, 50, 100, 200, 400, 1000, 2000, 5000, 10_000)  # The table's columns, in trials.


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help="records, a CSV of knobs and time_ms, or any importable file")
    add("--task", metavar="NAME", help="the task to replay, if the file has several")
    add("--strategy", default="xgb", metavar="NAMES", help="as in xgb,ga or all (default: xgb)")
    add("--trials", type=int, metavar="N", help="trials in each replay (default: 200)")
    add("--seconds", type=float, metavar="S", help="simulated time for each replay")
    add("--seed", type=int, default=0, metavar="N", help="the first random seed (default: 0)")
    add("--seeds", type=int, default=1, metavar="N", help="average over N seeds (default: 1)")
    add("--workers", type=int, metavar="N", help="simulated parallel workers (default: 1)")
    add("--warm-start", metavar="DIR", help="guide the search with these records")
    add("--records", metavar="DIR", help="write the replay's trials here")


def run(flags: Namespace) -> int:
    from aiotune.engine.options import Options
    from aiotune.search.registry import STRATEGIES

    show_warnings()
    require_count("--seeds", flags.seeds, 1)
    names = list(STRATEGIES) if flags.strategy == "all" else flags.strategy.split(",")
    if flags.records and len(names) * flags.seeds > 1:
        raise InputError("--records is for one replay: each later one would resume the first.")
    trials = _DEFAULT_TRIALS if flags.trials is None and flags.seconds is None else flags.trials
    options: RunOptions = {"trials": trials, "seconds": flags.seconds}
    jobs = [
        options | {"strategy": name.strip(), "seed": seed, "warm_start": flags.warm_start or True}
        for name in names
        for seed in range(flags.seed, flags.seed + flags.seeds)
    ]
    for job in jobs:
        Options.of(job)
    task = at.Replay(flags.file, task=flags.task)
    results = run_async(_replay(at.Engine(flags.records, workers=flags.workers), task, jobs))
    reports = [_report(task, job, result) for job, result in zip(jobs, results, strict=True)]
    print_result(flags, reports, _lines(task, reports))
    return 0


async def _replay(engine: at.Engine, task: at.Replay, jobs: list[RunOptions]) -> list[at.Result]:
    async with engine:
        return [await _result_of(engine.start(task, **job), task) for job in jobs]


async def _result_of(run: at.Run, task: at.Replay) -> at.Result:
    """Await a replay. One that meets only failures scores nothing, and the others still count."""
    try:
        return await run.result()
    except TuningError:
        events = [event async for event in run.events()]
        trials = [event.trial for event in events if isinstance(event, at.TrialFinished)]
        if task.optimum is None or not trials or any(trial.cost is not None for trial in trials):
            raise
        empty = at.TaskResult(name=task.name, workload=task.workload, trials=trials)
        return at.Result([empty], "trials", sum(trial.seconds for trial in trials))


def _report(task: at.Replay, job: RunOptions, result: at.Result) -> dict[str, Any]:
    found = result[task.name]

    def better(best: float | None, cost: float | None) -> float | None:
        costs = [value for value in (best, cost) if value is not None]
        return (max if task.maximize else min)(costs, default=None)

    return {
        "name": task.name,
        "workload": task.workload,
        "strategy": job["strategy"],
        "seed": job["seed"],
        "config": found.config,
        "cost": found.cost,
        "optimum": task.optimum,
        "fraction": _fraction(task, found.cost),
        "trials": len(found.trials),
        "seconds": result.seconds,
        "best_so_far": list(accumulate((trial.cost for trial in found.trials), better)),
    }


def _fraction(task: at.Replay, cost: float | None) -> float | None:
    """The fraction of the optimum that `cost` reaches; None unless the optimum is positive."""
    if task.optimum is None or task.optimum <= 0:
        return None
    if cost is None:
        return 0.0
    return max(cost, 0) / task.optimum if task.maximize else task.optimum / cost


def _lines(task: at.Replay, reports: list[dict[str, Any]]) -> Iterator[Line]:
    optimum = text.score(task.optimum or 0, timed=task.timed, flops=task.flops)
    configs = text.count(task.config_count, "config")
    yield [(task.name, "bold"), (f": {configs}, best {optimum}", "")]
    by_strategy: dict[str, list[dict[str, Any]]] = {}
    for report in reports:
        by_strategy.setdefault(report["strategy"], []).append(report)
    longest = max(report["trials"] for report in reports)
    checkpoints = [*(n for n in _CHECKPOINTS if n < longest), longest][-7:]
    seeds = len(reports) // len(by_strategy)
    what = "Best cost" if reports[0]["fraction"] is None else "Fraction of the optimum"
    yield [(what + (f", the mean of {seeds} seeds:" if seeds > 1 else ":"), "dim")]
    yield [(f"{'trials':10}" + "".join(f"{n:>9,}" for n in checkpoints) + "  virtual time", "dim")]
    for strategy, per_seed in by_strategy.items():
        cells = "".join(f"{_mean_after(task, per_seed, n):>9}" for n in checkpoints)
        clock = text.clock(sum(report["seconds"] for report in per_seed) / len(per_seed))
        yield [(f"{strategy:10}", "bold"), (cells, "green"), (f"{clock:>14}", "")]
    if len(reports) == 1 and reports[0]["cost"] is not None:
        cost = text.score(reports[0]["cost"], timed=task.timed, flops=task.flops)
        yield [(f"Found {cost} at ", ""), (show(reports[0]["config"]), "cyan")]


def _mean_after(task: at.Replay, reports: list[dict[str, Any]], trials: int) -> str:
    costs = [report["best_so_far"][:trials][-1] for report in reports]
    if reports[0]["fraction"] is not None:
        return f"{sum(_fraction(task, cost) or 0.0 for cost in costs) / len(costs):.3f}"
    return "-" if None in costs else f"{sum(costs) / len(costs):.3g}"
