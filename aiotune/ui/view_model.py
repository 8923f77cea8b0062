"""What the views show of tuned tasks, and the JSON of it that the report and dashboard draw."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config, show
from aiotune.core.messages import MessageKey, message_key, summary_of
from aiotune.core.trial import Metrics, Status, Trial
from aiotune.records.record import TaskId, TaskKey
from aiotune.ui import text
from aiotune.ui.workload_figures import MeanCost, WorkloadBest

_SHORTENED_MESSAGE, _LONGEST_MESSAGE = 200, 8000
_STOPPED = "It was stopped early, at step {} with {:.6g}, as it could not win."
_CAUSES_COMPARED = 5  # A summary says what sets its message apart from so many of the first.


class Fact(NamedTuple):
    """A headline figure, such as the best time, already formatted."""

    label: str
    value: str
    note: str = ""


class Outdated(NamedTuple):
    """What has become of a run's winner since that run."""

    standing: str  # It is shown in place of the race's verdict.
    remark: str


def trials_fact(trials: int, failures: int, stopped: int = 0) -> Fact:
    note = f"{failures:,} failed" if failures else "none failed"
    return Fact("Trials", f"{trials:,}", note + (f", {stopped:,} stopped early" if stopped else ""))


def count_outcomes(trials: Iterable[Trial]) -> tuple[int, int]:
    """How many trials failed, and how many were stopped early."""
    statuses = [trial.status for trial in trials if trial.cost is None]
    return len(statuses) - (stopped := statuses.count(Status.STOPPED)), stopped


def objective_text(task_key: TaskKey, name: str, trial: Trial) -> str:
    value = trial.metrics.get(name, trial.config.get(name))
    if not isinstance(value, int | float):
        return "-"
    if _is_seconds(task_key, name) and value > 0:
        return text.duration(value)
    return text.metric(value)


def _is_seconds(task_key: TaskKey, objective: str) -> bool:
    return objective == "time" and task_key.timed


@dataclass(frozen=True)
class WinnerSummary:
    """A task's best config, with the figures and remarks that every view shows for it."""

    task_key: TaskKey
    config: Config
    cost: float
    checked: bool
    default_cost: float | None = None
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of the cost, which only a race gives."""
    speedup_interval: tuple[float, float] | None = None
    tied: Sequence[Config] = ()
    metrics: Metrics = field(default_factory=dict)
    warnings: Sequence[str] = ()

    @property
    def speedup(self) -> float | None:
        if self.task_key.timed and self.cost > 0 and self.default_cost:
            return self.default_cost / self.cost
        return None

    @property
    def gflops(self) -> float | None:
        if self.task_key.timed and self.cost > 0 and self.task_key.flops:
            return self.task_key.flops / self.cost / 1e9
        return None

    @property
    def weighted(self) -> float:
        return self.task_key.weight * self.cost

    @property
    def race_status(self) -> str:
        if self.interval is None:
            return "not raced" if self.task_key.timed else ""
        return "tie" if self.tied else "confirmed"

    def format_cost(self, cost: float) -> str:
        return text.score(cost, timed=self.task_key.timed, flops=None)

    def facts(self) -> list[Fact]:
        first = next(iter(self.task_key.objectives), None)
        label = f"{'Highest' if self.task_key.maximize else 'Lowest'} {first or 'value'}"
        ends = [self.format_cost(end) for end in self.interval or ()]
        note = f"95% interval {ends[0]} to {ends[1]}" if ends else ""
        facts = [
            Fact("Best time" if self.task_key.timed else label, self.format_cost(self.cost), note)
        ]
        if self.default_cost is not None:
            facts.append(self._default_fact(self.default_cost))
        if self.gflops is not None:
            facts.append(Fact("GFLOP/s", text.figure(self.gflops)))
        others = {name: value for name, value in self.metrics.items() if name != first}
        return facts + [Fact(name, text.metric(value)) for name, value in others.items()]

    def remarks(self) -> list[str]:
        remarks = []
        if self.interval is None and self.task_key.timed:
            remarks.append("No race has confirmed it, so it may be a lucky one.")
        elif self.task_key.default in self.tied:
            remarks.append("The race could not tell it from the default.")
        elif self.tied:
            others = text.count(len(self.tied), "other config")
            remarks.append(f"The race could not tell it from {others}.")
        if self.task_key.timed and not self.checked:
            remarks.append("Its outputs were not checked.")
        return remarks + [warning[:1].upper() + warning[1:] for warning in self.warnings]

    def _default_fact(self, default_cost: float) -> Fact:
        is_best = self.config == self.task_key.default
        if is_best or self.speedup is None:
            note = "the default is the best" if is_best else ""
            return Fact("Default", self.format_cost(default_cost), note)
        note = f"over the default's {self.format_cost(default_cost)}"
        if self.speedup_interval is not None:
            note = "{:.2f}x to {:.2f}x, ".format(*self.speedup_interval) + note
        return Fact("Speed-up", f"{self.speedup:.2f}x", note)


@dataclass(frozen=True)
class Latency:
    """The weighted sum of several tasks' times, which for a model estimates its latency."""

    winners: Sequence[WinnerSummary | None]
    """A task that has no time yet has None."""

    @classmethod
    def of(cls, winners: Sequence[WinnerSummary | None]) -> "Latency | None":
        """Return None unless there are several tasks, and their costs are times."""
        timed = [best.task_key.timed and best.weighted > 0 for best in winners if best]
        return cls(winners) if len(winners) > 1 and timed and all(timed) else None

    def shares(self) -> list[float | None]:
        total = sum(best.weighted for best in self.winners if best)
        return [best.weighted / total if best else None for best in self.winners]

    def facts(self) -> list[Fact]:
        known = [best for best in self.winners if best]
        seconds = sum(best.weighted for best in known)
        if missing := len(self.winners) - len(known):
            note = f"leaving out {text.count(missing, 'task')} with no time yet"
            return [Fact("Estimated latency", f"over {text.duration(seconds)}", note)]
        facts = [Fact("Estimated latency", text.duration(seconds), "the weighted sum")]
        if all(best.default_cost for best in known):
            before = sum(best.task_key.weight * (best.default_cost or 0) for best in known)
            facts.append(Fact("Speed-up", f"{before / seconds:.2f}x", "over the defaults"))
        if all(best.task_key.flops for best in known):
            flops = sum(best.task_key.weight * (best.task_key.flops or 0) for best in known)
            facts.append(Fact("GFLOP/s", text.figure(flops / seconds / 1e9)))
        return facts


@dataclass(frozen=True)
class TaskView:
    """One version of one task, as a row of the table of tasks."""

    task_key: TaskKey
    winner: WinnerSummary | None
    trials: int
    failures: int
    version: str = ""
    """A label such as "version 1 of 2", where the records hold several versions of the task."""
    superseded: bool = False
    outdated: Outdated | None = None
    stopped: int = 0
    front: Sequence[Trial] = ()
    """Its points, if it has several objectives."""


def view_model(
    views: Sequence[TaskView], *, together: bool = True, measured: Sequence[Trial] | None = None
) -> dict[str, Any]:
    """Make the JSON of a group of tasks. If they were tuned `together`, their times add up.

    Versions of a task may share trials, so for those the total counts the `measured` ones.
    """
    current = {index: view for index, view in enumerate(views) if not view.superseded}
    keys = [view.task_key for view in current.values()]
    facts, shares = overview(
        [key.task for key in keys],
        [view.winner for view in current.values()],
        comparable=len({key.device for key in keys}) == 1,
        additive=together,
    )
    share_of = dict(zip(current, shares, strict=True))
    if measured is None:
        trials = trials_fact(
            sum(view.trials for view in views),
            sum(view.failures for view in views),
            sum(view.stopped for view in views),
        )
    else:
        trials = trials_fact(len(measured), *count_outcomes(measured))
    return {
        "facts": [*facts, trials],
        "tasks": [_task_json(view, share_of.get(index)) for index, view in enumerate(views)],
    }


def overview(
    tasks: Sequence[TaskId],
    winners: Sequence[WinnerSummary | None],
    *,
    comparable: bool = True,
    additive: bool = True,
) -> tuple[list[Fact], list[float | None]]:
    """The headline figures of several tasks, and each one's share of their latency.

    The workloads of one name are alternatives, so alone they have a mean and not a latency.
    """
    names, workloads = len({name for name, _ in tasks}), len(set(tasks))
    counts = [Fact("Tasks", f"{names:,}")] if names > 1 or workloads == names else []
    if workloads > names:
        lacking = sum(winner is None for winner in winners) if comparable else 0
        note = f"{lacking:,} with no winner" if lacking else ""
        counts.append(Fact("Workloads", f"{workloads:,}", note))
    if comparable and additive and names > 1 and (latency := Latency.of(winners)):
        return [*latency.facts(), *counts], latency.shares()
    known = [winner for winner in winners if winner]
    means = _mean_facts(known) if comparable and known and workloads > names == 1 else []
    return [*means, *counts], [None] * len(tasks)


def _mean_facts(winners: Sequence[WinnerSummary]) -> list[Fact]:
    timed = all(best.task_key.timed for best in winners)
    mean = MeanCost.of(
        [
            WorkloadBest(best.task_key.weight, best.cost, best.task_key.flops, best.default_cost)
            for best in winners
        ]
    )
    shown = text.score(mean.cost, timed=timed, flops=None)
    facts = [Fact("Best time" if timed else "Best value", shown, f"the {mean.kind}")]
    if timed and mean.speedup:
        some = f", on {mean.with_default:,}" if mean.with_default < len(winners) else ""
        facts.append(Fact("Speed-up", f"{mean.speedup:.2f}x", f"over the default{some}"))
    if timed and mean.flops:
        facts.append(Fact("GFLOP/s", text.figure(mean.flops / mean.cost / 1e9)))
    return facts


def title_of(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return ", ".join([first, *others]) if len(others) < 3 else f"{first} and {len(others):,} more"


def trial_rows(trials: Iterable[Trial], message_budget: int) -> dict[str, Any]:
    """Encode each trial as `[cost, failure, config]`, followed by its metrics if it has any.

    `failure` and `config` hold indices into "failures" and "settings", so what repeats is sent
    once. Knob values go as text, since JavaScript would round a large integer. After
    `message_budget` characters, only the first failure of each cause keeps a long message.
    A failure is its status, a digest of its cause, its message, and a summary if it is the first.
    A trial that was stopped early is encoded as one, with the status `stopped`.
    """
    settings: dict[tuple[str, str], int] = {}
    failures: dict[tuple[MessageKey, str], int] = {}
    encoded: list[tuple[str, str, str, str]] = []
    firsts: dict[MessageKey, Trial] = {}
    rows = []
    for trial in trials:
        failure = None
        if trial.status is Status.STOPPED:
            failure = len(encoded)
            message = _STOPPED.format(*trial.curve[-1]) if trial.curve else ""
            encoded.append((trial.status, "", message, ""))
        elif trial.cost is None:
            cause, message = message_key(trial), shorten(trial.error or "", _LONGEST_MESSAGE)
            if (cause, message) not in failures and message_budget <= 0 and cause in firsts:
                message = shorten(trial.error or "", _SHORTENED_MESSAGE)
            if (failure := failures.setdefault((cause, message), len(encoded))) == len(encoded):
                earlier = itertools.islice(firsts.values(), _CAUSES_COMPARED)
                summary = "" if cause in firsts else summary_of(trial, earlier)
                digest = hashlib.sha256(cause[1].encode(errors="replace")).hexdigest()[:16]
                encoded.append((trial.status, digest, message, summary))
                firsts.setdefault(cause, trial)
                message_budget -= len(message)
        pairs = ((knob, repr(value)) for knob, value in trial.config.items())
        config = [settings.setdefault(pair, len(settings)) for pair in pairs]
        row: list[Any] = [trial.cost, failure, config]
        if trial.metrics:
            row.append([(name, f"{value:.7g}") for name, value in trial.metrics.items()])
        rows.append(row)
    return {"settings": list(settings), "failures": encoded, "rows": rows}


def _task_json(view: TaskView, share: float | None) -> dict[str, Any]:
    task_key, winner = view.task_key, view.winner
    trials = trials_fact(view.trials, view.failures, view.stopped)
    return {
        "name": task_key.name,
        "workload": show(task_key.workload),
        "device": task_key.device,
        "version": view.version,
        "superseded": view.superseded,
        "timed": task_key.timed,
        "maximize": task_key.maximize,
        "weight": _finite(task_key.weight),
        "share": _finite(share),
        "trials": view.trials,
        "failures": view.failures,
        "facts": [*(winner.facts() if winner else ()), trials],
        "winner": winner and _winner_json(winner) | _later_standing(view),
        "front": _front_json(task_key, view.front) if view.front else None,
    }


def _front_json(task_key: TaskKey, front: Sequence[Trial]) -> dict[str, Any]:
    objectives = task_key.objectives
    signs = [-1 if direction == "max" else 1 for direction in objectives.values()]
    return {
        "objectives": [
            {"name": name, "maximize": direction == "max", "timed": _is_seconds(task_key, name)}
            for name, direction in objectives.items()
        ],
        "points": [
            {
                "values": [
                    _finite(s * x) for s, x in zip(signs, task_key.losses(point), strict=True)
                ],
                "shown": [objective_text(task_key, name, point) for name in objectives],
                "config": [(knob, repr(value)) for knob, value in point.config.items()],
                "json": json.dumps(point.config),
            }
            for point in front
        ],
    }


def _later_standing(view: TaskView) -> dict[str, Any]:
    """A race's verdict does not hold for a winner that is no longer the one in use."""
    if view.superseded:
        return Outdated("replaced", "Another version's winner is the one in use.")._asdict()
    return view.outdated._asdict() if view.outdated else {}


def _winner_json(winner: WinnerSummary) -> dict[str, Any]:
    interval = winner.interval
    return {
        "config": [(knob, repr(value)) for knob, value in winner.config.items()],
        "json": json.dumps(winner.config),
        "cost": winner.cost,
        "shown": winner.format_cost(winner.cost),
        "interval": interval if interval and all(map(math.isfinite, interval)) else None,
        "defaultCost": _finite(winner.default_cost),
        "speedup": _finite(winner.speedup),
        "gflops": _finite(winner.gflops),
        "standing": winner.race_status,
        "remarks": winner.remarks(),
    }


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
