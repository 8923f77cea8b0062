"""`aiotune replay`: compares search strategies on recorded results, measuring nothing."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import aiotune as at
from aiotune.cli.console import Line, print_result, run_async, show_warnings
from aiotune.core.errors import InputError, TuningError, require_count
from aiotune.core.jsonvalue import canonical, show
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.engine.options import RunOptions

_DEFAULT_TRIALS, _TRIALS_PER_WORKLOAD = 200, 10
_CHECKPOINTS = (25, 50, 100, 200, 400, 1000, 2000, 5000, 10_000)  # The table's columns, in trials.


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help="records, a CSV of knobs and time_ms, or any importable file")
    add("--task", metavar="NAME", help="the task to replay, if the file has several")
    add("--strategy", default="xgb", metavar="NAMES", help="as in xgb,ga or all (default: xgb)")
    add(
        "--trials",
        type=int,
        metavar="N",
        help="trials in each replay (default: 200, or 10 a workload)",
    )
    add("--seconds", type=float, metavar="S", help="simulated time for each replay")
    add("--seed", type=int, default=0, metavar="N", help="the first random seed (default: 0)")
    add("--seeds", type=int, default=1, metavar="N", help="average over N seeds (default: 1)")
    add("--workers", type=int, metavar="N", help="simulated parallel workers (default: 1)")
    add("--warm-start", metavar="DIR", help="guide the search with these records")
    add("--records", metavar="DIR", help="write the replay's trials here")


def run(flags: Namespace) -> int:
    from aiotune.engine.options import Options, as_tasks
    from aiotune.search.registry import STRATEGIES

    show_warnings()
    require_count("--seeds", flags.seeds, 1)
    names = list(STRATEGIES) if flags.strategy == "all" else flags.strategy.split(",")
    if flags.records and len(names) * flags.seeds > 1:
        raise InputError("--records is for one replay: each later one would resume the first.")
    options: RunOptions = {"trials": flags.trials, "seconds": flags.seconds}
    jobs = [
        options | {"strategy": name.strip(), "seed": seed, "warm_start": flags.warm_start or True}
        for name in names
        for seed in range(flags.seed, flags.seed + flags.seeds)
    ]
    for job in jobs:
        Options.of(job)
    task = at.Replay(flags.file, task=flags.task)
    members = cast("list[at.Replay]", as_tasks(task))
    if flags.trials is None and flags.seconds is None:
        trials = max(_DEFAULT_TRIALS, _TRIALS_PER_WORKLOAD * len(members))
        jobs = [job | {"trials": trials} for job in jobs]
    reports = run_async(_replay(at.Engine(flags.records, workers=flags.workers), members, jobs))
    print_result(flags, reports, _lines(members, reports))
    return 0


async def _replay(
    engine: at.Engine, members: list[at.Replay], jobs: list[RunOptions]
) -> list[dict[str, Any]]:
    async with engine:
        return [await _report(engine.start(members, **job), members, job) for job in jobs]


async def _report(run: at.Run, members: list[at.Replay], job: RunOptions) -> dict[str, Any]:
    """Await a replay. One that meets only failures scores nothing, and the others still count."""
    measured = [event async for event in run.events() if isinstance(event, at.TrialFinished)]
    first, is_group = members[0], len(members) > 1
    trials = [(canonical(event.workload), event.trial) for event in measured]
    try:
        result = await run.result()
    except TuningError:
        if _optimum(members) is None or not trials or any(t.cost is not None for _, t in trials):
            raise
        config, seconds = None, sum(trial.seconds for _, trial in trials)
    else:
        config, seconds = None if is_group else result[first.name].config, result.seconds
        counts = Counter(key for key, _ in trials)
        trials[:0] = [  # Those that the records supplied.
            (key, trial)
            for found in result.values()
            for key in [canonical(found.workload)]
            for trial in found.trials[: len(found.trials) - counts[key]]
        ]
    best_so_far = _best_so_far(members, trials)
    cost = best_so_far[-1] if best_so_far else None
    report = {
        "name": first.name,
        "workload": {} if is_group else first.workload,
        "strategy": job["strategy"],
        "seed": job["seed"],
        "config": config,
        "cost": cost,
        "optimum": (optimum := _optimum(members)),
        "fraction": _fraction(optimum, cost, first.maximize),
        "trials": len(trials),
        "seconds": seconds,
        "best_so_far": best_so_far,
    }
    return report | ({"workloads": len(members)} if is_group else {})


def _best_so_far(
    members: Sequence[at.Replay], trials: Sequence[tuple[str, at.Trial]]
) -> list[float | None]:
    """After each trial, the best cost or the workloads' mean. None until each has a best."""
    tasks = {canonical(task.workload): task for task in members if task.optimum is not None}
    bests: dict[str, float] = {}
    mean, means = None, []
    for key, trial in trials:
        better = max if members[0].maximize else min
        if (cost := trial.cost) is not None and better(cost, bests.get(key, cost)) == cost:
            bests[key] = cost
            if len(bests) == len(tasks):
                mean = _mean([(task, bests[other]) for other, task in tasks.items()])
        means.append(mean)
    return means


def _optimum(members: Sequence[at.Replay]) -> float | None:
    return _mean([(task, task.optimum) for task in members if task.optimum is not None])


def _mean(costs: Sequence[tuple[at.Replay, float]]) -> float | None:
    from aiotune.ui.workload_figures import MeanCost, WorkloadBest

    if len(costs) < 2:
        return costs[0][1] if costs else None
    return MeanCost.of([WorkloadBest(task.weight, cost) for task, cost in costs]).cost


def _fraction(optimum: float | None, cost: float | None, maximize: bool) -> float | None:
    """The fraction of the optimum that `cost` reaches; None unless the optimum is positive."""
    if optimum is None or optimum <= 0:
        return None
    if cost is None:
        return 0.0
    return max(cost, 0) / optimum if maximize else optimum / cost


def _lines(members: Sequence[at.Replay], reports: list[dict[str, Any]]) -> Iterator[Line]:
    task, is_group = members[0], len(members) > 1
    optimum = text.score(
        reports[0]["optimum"] or 0, timed=task.timed, flops=None if is_group else task.flops
    )
    if is_group:
        pairs = text.count(sum(member.config_count for member in members), "recorded trial")
        size = f"{len(members):,} workloads, {pairs}, mean best"
    else:
        size = f"{text.count(task.config_count, 'config')}, best"
    yield [(task.name, "bold"), (f": {size} {optimum}", "")]
    by_strategy: dict[str, list[dict[str, Any]]] = {}
    for report in reports:
        by_strategy.setdefault(report["strategy"], []).append(report)
    longest = max(report["trials"] for report in reports)
    checkpoints = [*(n for n in _CHECKPOINTS if n < longest), longest][-7:]
    seeds = len(reports) // len(by_strategy)
    what = "Best cost" if reports[0]["fraction"] is None else "Fraction of the optimum"
    what += " over the workloads" if is_group else ""
    yield [(what + (f", the mean of {seeds} seeds:" if seeds > 1 else ":"), "dim")]
    yield [(f"{'trials':10}" + "".join(f"{n:>9,}" for n in checkpoints) + "  virtual time", "dim")]
    for strategy, per_seed in by_strategy.items():
        cells = "".join(f"{_mean_after(task, per_seed, n):>9}" for n in checkpoints)
        clock = text.clock(sum(report["seconds"] for report in per_seed) / len(per_seed))
        yield [(f"{strategy:10}", "bold"), (cells, "green"), (f"{clock:>14}", "")]
    if len(reports) == 1 and reports[0]["config"] is not None:
        cost = text.score(reports[0]["cost"], timed=task.timed, flops=task.flops)
        yield [(f"Found {cost} at ", ""), (show(reports[0]["config"]), "cyan")]


def _mean_after(task: at.Replay, reports: list[dict[str, Any]], trials: int) -> str:
    costs = [report["best_so_far"][:trials][-1] for report in reports]
    if reports[0]["fraction"] is not None:
        fractions = [_fraction(reports[0]["optimum"], cost, task.maximize) for cost in costs]
        return f"{sum(fraction or 0.0 for fraction in fractions) / len(costs):.3f}"
    return "-" if None in costs else f"{sum(costs) / len(costs):.3g}"
