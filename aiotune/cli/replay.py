"""`aiotune replay`."""

import statistics
from argparse import Namespace
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from aiotune.cli.loop import run_async
from aiotune.cli.output import Line, print_json, print_lines, show_warnings
from aiotune.core.errors import InputError, TuningError, require_count
from aiotune.core.jsonvalue import show
from aiotune.engine.engine import Engine
from aiotune.engine.events import TrialFinished
from aiotune.engine.options import Options, RunOptions
from aiotune.engine.result import Result, TaskResult
from aiotune.engine.run import Run
from aiotune.runners.replay.task import Replay
from aiotune.search.registry import STRATEGIES
from aiotune.ui import text

_DEFAULT_TRIALS = 200
_MARKS = (25, 50, 100, 200, 400, 1000, 2000, 5000, 10_000)


def run(flags: Namespace) -> int:
    show_warnings()
    require_count("--seeds", flags.seeds, 1)
    names = list(STRATEGIES) if flags.strategy == "all" else flags.strategy.split(",")
    if flags.records and len(names) * flags.seeds > 1:
        raise InputError("--records is for one replay: each later one would resume the first.")
    options: RunOptions = {
        "trials": _DEFAULT_TRIALS
        if (flags.trials, flags.seconds) == (None, None)
        else flags.trials,
        "seconds": flags.seconds,
        "warm_start": flags.warm_start or True,
    }
    jobs = [
        options | {"strategy": name.strip(), "seed": seed}
        for name in names
        for seed in range(flags.seed, flags.seed + flags.seeds)
    ]
    for job in jobs:
        Options.of(job)
    task = Replay(flags.file, task=flags.task)
    results = run_async(_replay(Engine(flags.records, workers=flags.workers), task, jobs))
    reports = [_report(task, job, result) for job, result in zip(jobs, results, strict=True)]
    if flags.json:
        print_json(reports)
    else:
        print_lines(_lines(task, reports))
    return 0


async def _replay(engine: Engine, task: Replay, jobs: list[RunOptions]) -> list[Result]:
    async with engine:
        return [await _outcome(engine.start(task, **job), task) for job in jobs]


async def _outcome(run: Run, task: Replay) -> Result:
    """A seed that meets only failures scores nothing, but the others still count."""
    try:
        return await run.result()
    except TuningError:
        trials = [one.trial async for one in run.events() if isinstance(one, TrialFinished)]
        if task.optimum is None or not trials or any(one.cost is not None for one in trials):
            raise
        empty = TaskResult(name=task.name, workload=task.workload, trials=trials)
        return Result([empty], "trials", sum(trial.seconds for trial in trials))


def _report(task: Replay, job: RunOptions, result: Result) -> dict[str, Any]:
    found = result[task.name]

    def better(best: float | None, cost: float | None) -> float | None:
        costs = [one for one in (best, cost) if one is not None]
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


def _fraction(task: Replay, cost: float | None) -> float | None:
    """Of the optimum. Costs that can be zero or less have none."""
    if task.optimum is None or task.optimum <= 0:
        return None
    if cost is None:
        return 0.0
    return max(cost, 0) / task.optimum if task.maximize else task.optimum / cost


def _lines(task: Replay, reports: list[dict[str, Any]]) -> Iterator[Line]:
    optimum = text.score(task.optimum or 0, timed=task.timed, flops=task.flops)
    yield [
        (task.name, "bold"),
        (f": {text.count(task.config_count, 'config')}, best {optimum}", ""),
    ]
    by_strategy: dict[str, list[dict[str, Any]]] = {}
    for report in reports:
        by_strategy.setdefault(report["strategy"], []).append(report)
    longest = max(report["trials"] for report in reports)
    marks = [*(mark for mark in _MARKS if mark < longest), longest][-7:]
    seeds = len(reports) // len(by_strategy)
    what = "Best cost" if reports[0]["fraction"] is None else "Fraction of the optimum"
    yield [(what + (f", the mean of {seeds} seeds:" if seeds > 1 else ":"), "dim")]
    yield [(f"{'trials':10}" + "".join(f"{mark:>9,}" for mark in marks) + "  virtual time", "dim")]
    for strategy, some in by_strategy.items():
        cells = "".join(f"{_mean_after(task, some, mark):>9}" for mark in marks)
        clock = text.clock(statistics.fmean(one["seconds"] for one in some))
        yield [(f"{strategy:10}", "bold"), (cells, "green"), (f"{clock:>14}", "")]
    if len(reports) == 1 and reports[0]["cost"] is not None:
        cost = text.score(reports[0]["cost"], timed=task.timed, flops=task.flops)
        yield [(f"Found {cost} at ", ""), (show(reports[0]["config"]), "cyan")]


def _mean_after(task: Replay, reports: list[dict[str, Any]], trials: int) -> str:
    costs = [report["best_so_far"][:trials][-1] for report in reports]
    if reports[0]["fraction"] is not None:
        return f"{statistics.fmean(_fraction(task, cost) or 0.0 for cost in costs):.3f}"
    return "-" if None in costs else f"{statistics.fmean(costs):.3g}"
