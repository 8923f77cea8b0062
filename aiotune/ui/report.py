"""A records folder as one page that needs nothing else."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from aiotune.search.importance import importance
from aiotune.ui.history import History, PastRun, Series
from aiotune.ui.page import Page
from aiotune.ui.view_model import TaskView, title_of, trial_rows, view_model

_MESSAGE_BUDGET = 4_000_000

Versions = list[Series]
"""Of one task on one device, oldest first."""


def render(history: History, title: str, warnings: Sequence[str]) -> str:
    budget = _MESSAGE_BUDGET // max(len(history.series), 1)
    blocks: dict[str, Any] = {}
    sheets: list[dict[str, Any]] = []
    for group, together in _groups(history):
        members = [series for versions in group for series in versions]
        entries = [entry for versions in group for entry in _entries(history, versions)]
        for at, series in enumerate(members):
            blocks[f"task-{len(sheets)}-{at}"] = _details(series, budget)
        runs = (_run(run, set(members)) for run in reversed(history.runs))
        sheets.append(
            view_model(entries, together=together)
            | {
                "title": title_of(one.subject.name for one in members),
                "device": members[0].subject.device,
            }
            | {"runs": [run for run in runs if run is not None]}
        )
    blocks["report"] = {"title": title, "warnings": warnings, "sheets": sheets}
    return Page.of("report.js").html(f"{title} · aiotune", blocks)


def _groups(history: History) -> Iterator[tuple[list[Versions], bool]]:
    """Tasks that were tuned together, as a model's are; then for each device, its other tasks."""
    tasks: dict[object, Versions] = {}
    for series in history.series:
        tasks.setdefault(_place(series), []).append(series)
    company = {place: {place} for place in tasks}
    for run in history.runs:
        first: dict[str, object] = {}
        for series in run.series:
            ours = company[first.setdefault(series.subject.device, _place(series))]
            if (theirs := company[_place(series)]) is not ours:
                ours |= theirs
                company.update(dict.fromkeys(theirs, ours))
    groups: dict[int, list[Versions]] = {}
    loners: dict[str, list[Versions]] = {}
    for place, versions in tasks.items():
        if len(company[place]) > 1:
            groups.setdefault(id(company[place]), []).append(versions)
        else:
            loners.setdefault(versions[0].subject.device, []).append(versions)
    yield from ((group, True) for group in groups.values())
    yield from ((group, False) for group in loners.values())


def _place(series: Series) -> object:
    return series.subject.task, series.subject.device


def _entries(history: History, versions: Versions) -> Iterator[TaskView]:
    current = next(filter(history.is_served, versions), versions[-1])
    for number, series in enumerate(versions, 1):
        yield TaskView(
            series.subject,
            history.outcome(series),
            len(series.trials),
            sum(trial.cost is None for trial in series.trials),
            f"version {number} of {len(versions)}" if len(versions) > 1 else "",
            superseded=series is not current,
        )


def _details(series: Series, message_budget: int) -> dict[str, Any]:
    sign = -1 if series.subject.maximize else 1
    losses = [None if trial.cost is None else sign * trial.cost for trial in series.trials]
    return {
        "trials": trial_rows(series.trials, message_budget),
        "resumedAt": series.resumed_at,
        "importance": importance([trial.config for trial in series.trials], losses),
    }


def _run(run: PastRun, members: set[Series]) -> dict[str, Any] | None:
    own = {series: places for series, places in run.series.items() if series in members}
    if not own or not math.isfinite(run.ended - run.started):
        return None
    costs = [series.trials[at].cost for series, places in own.items() for at in places]
    return {
        "started": run.started,
        "seconds": run.ended - run.started,
        "title": title_of(series.subject.name for series in own),
        "trials": len(costs),
        "failures": costs.count(None),
    }
