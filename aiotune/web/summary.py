"""A run's state as JSON. `schemas.RunState` describes it."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiotune.core.trial import Trial
from aiotune.engine.events import UNFINISHED, to_plain_json
from aiotune.engine.task_state import TaskState
from aiotune.tasks.task import Task

Summary = dict[str, Any]

UNDER_WAY = ("queued", "running")
_CUT_SHORT = ("cancelled", "failed", "interrupted")


def standing(task: Task, ledger: TaskState | None, trials: int, failures: int) -> dict[str, Any]:
    race_stats, default = (ledger.race_stats, ledger.default) if ledger else (None, None)
    raced_default = race_stats.default_cost if race_stats and task.default is not None else None
    return {
        "name": task.name,
        "workload": task.workload,
        "weight": task.weight,
        "flops": task.flops,
        "maximize": task.maximize,
        "timed": task.timed,
        "default": task.default,
        "device": ledger and ledger.task_key.device,
        "trials": trials,
        "failures": failures,
        **_leading(ledger.leader if ledger else None),
        "interval": to_plain_json(race_stats and race_stats.interval),
        "tied": race_stats.tied if race_stats else [],
        "default_cost": to_plain_json(raced_default or (default and default.cost)),
        "speedup_interval": to_plain_json(race_stats and race_stats.speedup_interval),
    }


def recount(summary: Summary, trials: Sequence[Sequence[Trial]]) -> None:
    for task, own in zip(summary["tasks"], trials, strict=True):
        sign = -1 if task["maximize"] else 1
        working = [trial for trial in own if trial.cost is not None]
        if len(own) > task["trials"]:
            best = min(working, key=lambda trial: sign * (trial.cost or 0), default=None)
            task |= {"trials": len(own), "failures": len(own) - len(working), **_leading(best)}
            task |= {"interval": None, "tied": [], "speedup_interval": None}


def conclude(summary: Summary, last: Mapping[str, Any], *, interrupted: bool = False) -> None:
    """Take in a run's last event."""
    reason = last["reason"]
    state = reason if reason in _CUT_SHORT else "finished"
    summary |= {
        "state": "interrupted" if interrupted and state == "cancelled" else state,
        "reason": reason,
        "error": last["error"],
        "elapsed": last["elapsed"],
        "events": last["number"],
        "resumable": summary["request"] is not None and reason in (*_CUT_SHORT, *UNFINISHED),
    }


def _leading(trial: Trial | None) -> dict[str, Any]:
    if trial is None:
        return {"config": None, "cost": None, "checked": False, "metrics": {}}
    return {
        name: to_plain_json(getattr(trial, name))
        for name in ("config", "cost", "checked", "metrics")
    }
