"""A group of tasks and their trials, as the JSON that the report and the dashboard both draw."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import show
from aiotune.core.trial import Trial, cause_of
from aiotune.records.record import TaskKey
from aiotune.ui.winner_summary import Fact, Latency, WinnerSummary, trials_fact

_LONGEST_LINE, _LONGEST_MESSAGE = 400, 8000


@dataclass(frozen=True)
class TaskView:
    task_key: TaskKey
    outcome: WinnerSummary | None
    trials: int
    failures: int
    version: str = ""
    """Says which it is, where the records hold several versions of a task."""
    superseded: bool = False


def view_model(entries: Sequence[TaskView], *, together: bool = True) -> dict[str, Any]:
    """`together` says that the tasks were tuned as one whole, so that their times add up."""
    current = {at: entry for at, entry in enumerate(entries) if not entry.superseded}
    subjects = [entry.task_key for entry in current.values()]
    one_device = len({task_key.device for task_key in subjects}) == 1
    whole = together and one_device and len({one.name for one in subjects}) == len(subjects)
    latency = Latency.of([entry.outcome for entry in current.values()]) if whole else None
    shares = dict(zip(current, latency.shares(), strict=True)) if latency else {}
    trials = trials_fact(sum(one.trials for one in entries), sum(one.failures for one in entries))
    return {
        "facts": [
            *(latency.facts() if latency else ()),
            Fact("Tasks", f"{len({one.task for one in subjects}):,}"),
            trials,
        ],
        "tasks": [_task(entry, shares.get(at)) for at, entry in enumerate(entries)],
    }


def title_of(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return ", ".join([first, *others]) if len(others) < 3 else f"{first} and {len(others):,} more"


def trial_rows(trials: Iterable[Trial], message_budget: int) -> dict[str, Any]:
    """Each trial as `[cost, failure, settings]`, and its metrics if it has any.

    The second and third are places in tables, so that what repeats is sent once. Knob values go as
    text, since JavaScript would round a large integer. Once `message_budget` characters are spent,
    only the first failure of each cause keeps more than its first line.
    """
    settings: dict[tuple[str, str], int] = {}
    failures: dict[tuple[str, str, str], int] = {}
    causes = set()
    rows = []
    for trial in trials:
        failure = None
        if trial.cost is None:
            status, cause = cause_of(trial)
            key = status, cause[:_LONGEST_LINE], _cut(trial.error or "", _LONGEST_MESSAGE)
            if key not in failures:
                if message_budget <= 0 and key[:2] in causes:
                    line, more, _ = key[2].partition("\n")
                    key = *key[:2], _cut(line, _LONGEST_LINE) + "\n…" * bool(more)
                message_budget -= len(key[2])
                causes.add(key[:2])
            failure = failures.setdefault(key, len(failures))
        config = [
            settings.setdefault((knob, repr(value)), len(settings))
            for knob, value in trial.config.items()
        ]
        row: list[Any] = [trial.cost, failure, config]
        if trial.metrics:
            row.append([(name, f"{value:.4g}") for name, value in trial.metrics.items()])
        rows.append(row)
    return {"settings": list(settings), "failures": list(failures), "rows": rows}


def _task(entry: TaskView, share: float | None) -> dict[str, Any]:
    task_key, outcome = entry.task_key, entry.outcome
    return {
        "name": task_key.name,
        "workload": show(task_key.workload),
        "device": task_key.device,
        "version": entry.version,
        "superseded": entry.superseded,
        "timed": task_key.timed,
        "maximize": task_key.maximize,
        "weight": _finite(task_key.weight),
        "share": _finite(share),
        "trials": entry.trials,
        "failures": entry.failures,
        "facts": [*(outcome.facts() if outcome else ()), trials_fact(entry.trials, entry.failures)],
        "winner": outcome and _winner(outcome),
    }


def _winner(outcome: WinnerSummary) -> dict[str, Any]:
    interval = outcome.interval
    return {
        "config": [(knob, repr(value)) for knob, value in outcome.config.items()],
        "json": json.dumps(outcome.config),
        "cost": outcome.cost,
        "shown": outcome.show(outcome.cost),
        "interval": interval if interval and all(map(math.isfinite, interval)) else None,
        "defaultCost": _finite(outcome.default_cost),
        "speedup": _finite(outcome.speedup),
        "gflops": _finite(outcome.gflops),
        "standing": outcome.standing,
        "remarks": outcome.remarks(),
    }


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _cut(words: str, longest: int) -> str:
    return words if len(words) <= longest else f"{words[:longest]}…"
