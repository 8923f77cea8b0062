"""Renders a records folder as one self-contained HTML page, which assets/report.js draws."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiotune.core.trial import Trial
from aiotune.records import log
from aiotune.records.record import TRIAL, TaskId, loss_of
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.records.trade_off import read_trade_offs
from aiotune.search.importance import importance
from aiotune.ui.page import Page
from aiotune.ui.variant_map import variant_map
from aiotune.ui.view_model import (
    TaskView,
    WinnerSummary,
    count_outcomes,
    title_of,
    trial_rows,
    view_model,
)

_MESSAGE_BUDGET = 4_000_000  # Characters of failure messages, shared equally among the tasks.

Versions = list[TaskVersion]  # The versions of one task on one device, oldest first.
_OnDevice = tuple[TaskId, str]


@dataclass
class PastRun:
    """One run, as its file of records shows it."""

    started: float
    ended: float
    positions: dict[TaskVersion, list[int]] = field(default_factory=dict)
    """The indices of the trials that this run measured, in each version's `trials`."""


class History:
    """The runs in a records folder, and the versions of each task. Reading them blocks."""

    def __init__(self, path: Path, warn: log.Warn) -> None:
        self.runs: list[PastRun] = []
        self.resumed_at: dict[TaskVersion, list[int]] = defaultdict(list)
        """The indices in each version's `trials` at which a later run resumed it."""
        self._copies: set[tuple[TaskVersion, int]] = set()
        self.reducer = reducer = Reducer()
        for file in log.files(path):
            self._add_run(reducer, file, warn)
        self.versions = list(reducer.versions.values())
        self.current_versions = set(reducer.current_versions())
        self.trade_offs = read_trade_offs(path, warn)

    def _add_run(self, reducer: Reducer, file: Path, warn: log.Warn) -> None:
        run = None
        for record in log.read(file, warn):
            if (version := reducer.add(record)) is None:
                continue
            if run is None:
                self.runs.append(run := PastRun(record.time, record.time))
            run.ended = max(run.ended, record.time)
            positions = run.positions.setdefault(version, [])
            position = len(version.trials) - 1
            if record.kind == TRIAL and record.copied:
                self._copies.add((version, position))
            elif record.kind == TRIAL:
                if position and not positions:
                    self.resumed_at[version].append(position)
                positions.append(position)

    def measured(self, versions: Iterable[TaskVersion]) -> list[Trial]:
        """The trials of some versions, without those that were copied from another version."""
        return [
            record.trial
            for version in versions
            for position, record in enumerate(version.trials)
            if (version, position) not in self._copies
        ]


def render(history: History, title: str, warnings: Sequence[str]) -> str:
    budget = _MESSAGE_BUDGET // max(len(history.versions), 1)
    blocks: dict[str, Any] = {}
    groups: list[dict[str, Any]] = []
    for tasks, together in _group_tasks(history):
        members = [version for versions in tasks for version in versions]
        for index, version in enumerate(members):
            blocks[f"task-{len(groups)}-{index}"] = _details_json(history, version, budget)
        views = [view for versions in tasks for view in _task_views(history, versions)]
        group = view_model(views, together=together, measured=history.measured(members))
        names = Counter(versions[0].key.name for versions in tasks)
        for name in (name for name, workloads in names.items() if workloads > 1):
            first = next(index for index, view in enumerate(views) if view.task_key.name == name)
            found = variant_map(history.reducer, name, members[0].key.device)
            blocks[f"task-{len(groups)}-{first}"]["variants"] = found
        group["title"] = title_of(version.key.name for version in members)
        group["device"] = members[0].key.device
        own = set(members)
        runs = (_run_json(run, own) for run in reversed(history.runs))
        groups.append(group | {"runs": [run for run in runs if run is not None]})
    blocks["report"] = {"title": title, "warnings": warnings, "groups": groups}
    blocks["trade-offs"] = [
        dataclasses.asdict(trade_off) | {"name": name}
        for name, trade_off in history.trade_offs.items()
    ]
    return Page.of("report.js").html(f"{title} · aiotune", blocks)


def _group_tasks(history: History) -> Iterator[tuple[list[Versions], bool]]:
    """Yield each group of tasks, and whether their times add up, as a model's do.

    Tasks that shared a run and a device are joined, and so are the workloads of a name that only
    ever had runs to itself. The rest are grouped by device.
    """
    tasks: dict[_OnDevice, Versions] = defaultdict(list)
    for version in history.versions:
        tasks[version.key.task, version.key.device].append(version)
    components = {key: {key} for key in tasks}

    def join(keys: Sequence[_OnDevice]) -> None:
        joined = max((components[key] for key in keys), key=len)
        for key in keys:
            if (other := components[key]) is not joined:
                joined |= other
                components.update(dict.fromkeys(other, joined))

    added_up: set[_OnDevice] = set()  # Those of a name that had several workloads in one run.
    for run in history.runs:
        on_device: dict[str, list[_OnDevice]] = defaultdict(list)
        for task, device in {(v.key.task, v.key.device) for v in run.positions}:
            on_device[device].append((task, device))
        for keys in on_device.values():
            join(keys)
            names = Counter(name for (name, _), _ in keys)
            if len(names) > 1:
                added_up.update(key for key in keys if names[key[0][0]] > 1)
    of_one_name: dict[tuple[str, str], list[_OnDevice]] = defaultdict(list)
    for component in {id(component): component for component in components.values()}.values():
        if len(names_on_device := {(name, device) for (name, _), device in component}) == 1:
            of_one_name[names_on_device.pop()] += component
    for keys in of_one_name.values():
        join(keys)
    together: dict[int, list[_OnDevice]] = defaultdict(list)
    alone: dict[str, list[Versions]] = defaultdict(list)
    for key, versions in tasks.items():
        if len(components[key]) > 1:
            together[id(components[key])].append(key)
        else:
            alone[versions[0].key.device].append(versions)
    for keys in together.values():
        # A name's workloads that came in separate runs are alternatives, whose times do not add up.
        names = Counter(name for (name, _), _ in keys)
        additive = all(names[key[0][0]] == 1 or key in added_up for key in keys)
        yield [tasks[key] for key in keys], additive
    yield from ((group, False) for group in alone.values())


def _task_views(history: History, versions: Versions) -> Iterator[TaskView]:
    for number, version in enumerate(versions, 1):
        failures, stopped = count_outcomes(record.trial for record in version.trials)
        yield TaskView(
            version.key,
            summarize_leader(version),
            len(version.trials),
            failures,
            f"version {number} of {len(versions)}" if len(versions) > 1 else "",
            superseded=version not in history.current_versions,
            stopped=stopped,
            front=version.front.points() if version.front else (),
        )


def summarize_leader(version: TaskVersion) -> WinnerSummary | None:
    leader = version.leader
    if leader is None or (cost := leader.trial.cost) is None:
        return None
    trial, race = leader.trial, leader.race_stats
    default, default_cost = version.key.default, race.default_cost if race else None
    if default_cost is None and default is not None:
        trials = (record.trial for _, record in version.outcomes())
        default_cost = next((other.cost for other in trials if other.config == default), None)
    return WinnerSummary(
        version.key,
        trial.config,
        cost,
        trial.checked,
        default_cost,
        race.interval if race else None,
        race.speedup_interval if race else None,
        race.tied if race else (),
        trial.metrics,
        (trial.warning or "").splitlines(),
    )


def _details_json(history: History, version: TaskVersion, message_budget: int) -> dict[str, Any]:
    trials = [record.trial for record in version.trials]
    losses = [loss_of(trial, maximize=version.key.maximize) for trial in trials]
    return {
        "trials": trial_rows(trials, message_budget),
        "resumedAt": history.resumed_at[version],
        "importance": importance([trial.config for trial in trials], losses),
    }


def _run_json(run: PastRun, members: set[TaskVersion]) -> dict[str, Any] | None:
    own = {version: indices for version, indices in run.positions.items() if version in members}
    if not own or not math.isfinite(run.ended - run.started):
        return None
    trials = [version.trials[index].trial for version in own for index in own[version]]
    return {
        "started": run.started,
        "seconds": run.ended - run.started,
        "title": title_of(version.key.name for version in own),
        "trials": len(trials),
        "failures": sum(trial.failed for trial in trials),
    }
