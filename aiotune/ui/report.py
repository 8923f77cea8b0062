"""A records folder as one page that needs nothing else."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from aiotune.records.reducer import TaskVersion
from aiotune.search.importance import importance
from aiotune.ui.history import History, PastRun, summarize_leader
from aiotune.ui.page import Page
from aiotune.ui.view_model import TaskView, title_of, trial_rows, view_model

_MESSAGE_BUDGET = 4_000_000

Versions = list[TaskVersion]
"""Of one task on one device, oldest first."""


def render(history: History, title: str, warnings: Sequence[str]) -> str:
    budget = _MESSAGE_BUDGET // max(len(history.versions), 1)
    blocks: dict[str, Any] = {}
    sheets: list[dict[str, Any]] = []
    for group, together in _groups(history):
        members = [version for versions in group for version in versions]
        entries = [entry for versions in group for entry in _entries(history, versions)]
        for at, version in enumerate(members):
            blocks[f"task-{len(sheets)}-{at}"] = _details(history, version, budget)
        runs = (_run(run, set(members)) for run in reversed(history.runs))
        sheets.append(
            view_model(entries, together=together)
            | {
                "title": title_of(version.key.name for version in members),
                "device": members[0].key.device,
            }
            | {"runs": [run for run in runs if run is not None]}
        )
    blocks["report"] = {"title": title, "warnings": warnings, "sheets": sheets}
    return Page.of("report.js").html(f"{title} · aiotune", blocks)


def _groups(history: History) -> Iterator[tuple[list[Versions], bool]]:
    """Tasks that were tuned together, as a model's are; then for each device, its other tasks."""
    tasks: dict[object, Versions] = {}
    for version in history.versions:
        tasks.setdefault(_place(version), []).append(version)
    company = {place: {place} for place in tasks}
    for run in history.runs:
        first: dict[str, object] = {}
        for version in run.positions:
            ours = company[first.setdefault(version.key.device, _place(version))]
            if (theirs := company[_place(version)]) is not ours:
                ours |= theirs
                company.update(dict.fromkeys(theirs, ours))
    groups: dict[int, list[Versions]] = {}
    loners: dict[str, list[Versions]] = {}
    for place, versions in tasks.items():
        if len(company[place]) > 1:
            groups.setdefault(id(company[place]), []).append(versions)
        else:
            loners.setdefault(versions[0].key.device, []).append(versions)
    yield from ((group, True) for group in groups.values())
    yield from ((group, False) for group in loners.values())


def _place(version: TaskVersion) -> object:
    return version.key.task, version.key.device


def _entries(history: History, versions: Versions) -> Iterator[TaskView]:
    for number, version in enumerate(versions, 1):
        yield TaskView(
            version.key,
            summarize_leader(version),
            len(version.trials),
            sum(record.trial.cost is None for record in version.trials),
            f"version {number} of {len(versions)}" if len(versions) > 1 else "",
            superseded=version not in history.current_versions,
        )


def _details(history: History, version: TaskVersion, message_budget: int) -> dict[str, Any]:
    trials = [record.trial for record in version.trials]
    sign = -1 if version.key.maximize else 1
    losses = [None if trial.cost is None else sign * trial.cost for trial in trials]
    return {
        "trials": trial_rows(trials, message_budget),
        "resumedAt": history.resumed_at[version],
        "importance": importance([trial.config for trial in trials], losses),
    }


def _run(run: PastRun, members: set[TaskVersion]) -> dict[str, Any] | None:
    own = {version: places for version, places in run.positions.items() if version in members}
    if not own or not math.isfinite(run.ended - run.started):
        return None
    costs = [version.trials[at].trial.cost for version, places in own.items() for at in places]
    return {
        "started": run.started,
        "seconds": run.ended - run.started,
        "title": title_of(version.key.name for version in own),
        "trials": len(costs),
        "failures": costs.count(None),
    }
