"""The dashboard's page, and the runs in the shape that it draws. These routes are not public."""

import collections
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from aiotune.core.trial import Trial
from aiotune.process.gil import yielding_gil
from aiotune.records.record import TaskKey
from aiotune.ui.page import Page
from aiotune.ui.view_model import TaskView, title_of, trial_rows, view_model
from aiotune.ui.winner_summary import WinnerSummary
from aiotune.web.responses import Encoded, Json, encode
from aiotune.web.summary import Summary

Place = Annotated[int, Path(ge=0)]

_MAX_RUNS = 1000
_TRIALS_AT_ONCE, _MESSAGE_BUDGET = 2000, 200_000
_SHOWN = ("id", "state", "reason", "created", "elapsed", "resumable")

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page(request: Request) -> Response:
    page = await request.app.state.runs.reading(Page.of, "dashboard.js")
    # A frame on another site could trick a user into pressing a button.
    policy = f"{page.policy(live=True)}; frame-ancestors 'self'"
    return HTMLResponse(
        page.html("aiotune", live=True), headers={"Content-Security-Policy": policy}
    )


@router.get("/dashboard/runs")
async def list_runs(request: Request, limit: Annotated[int, Query(ge=1)]) -> Response:
    limit = min(limit, _MAX_RUNS)
    latest = await request.app.state.runs.latest(limit + 1, None)
    more = limit < min(len(latest), _MAX_RUNS)
    return Json({"runs": [_brief(summary) for summary in latest[:limit]], "more": more})


@router.get("/dashboard/runs/{run_id}")
async def get_run(request: Request, run_id: str) -> Response:
    runs = request.app.state.runs
    return Json(await runs.reading(_in_full, await runs.describe(run_id)))


@router.get("/dashboard/runs/{run_id}/tasks/{place}/trials")
async def list_trials(
    request: Request, run_id: str, place: Place, after: Annotated[int, Query(ge=0)]
) -> Response:
    _, trials = await _task(request, run_id, place)
    piece = trials[after : after + _TRIALS_AT_ONCE]
    return Json(await request.app.state.runs.reading(_rows, piece))


@router.get("/dashboard/runs/{run_id}/tasks/{place}/importance")
async def knob_importance(request: Request, run_id: str, place: Place) -> Response:
    task, trials = await _task(request, run_id, place)
    return Json(await request.app.state.findings.importance(run_id, task, trials))


async def _task(request: Request, run_id: str, place: int) -> tuple[dict[str, Any], list[Trial]]:
    tasks: list[tuple[dict[str, Any], list[Trial]]] = await request.app.state.runs.trials(run_id)
    if place >= len(tasks):
        raise HTTPException(404, f"The run has only {len(tasks)} tasks.")
    return tasks[place]


def _brief(summary: Summary) -> dict[str, Any]:
    asked = summary["request"] or summary  # A factory's name says more than those of its tasks.
    options = dict(summary["options"])
    if "trials" in options:  # On a cluster, each model of device has the whole budget.
        names = collections.Counter(task["name"] for task in summary["tasks"])
        options["trials"] *= max(names.values())
    return {name: summary[name] for name in _SHOWN} | {
        "options": options,
        "title": title_of(task["name"] for task in asked["tasks"]),
        "trials": sum(task["trials"] for task in summary["tasks"]),
    }


def _in_full(summary: Summary) -> Encoded:
    tasks = view_model([_entry(task) for task in yielding_gil(summary["tasks"])])
    rest = {"error": summary["error"], "notices": summary["notices"], "sheet": tasks}
    return Encoded(encode(_brief(summary) | rest))


def _rows(trials: list[Trial]) -> Encoded:
    return Encoded(encode(trial_rows(yielding_gil(trials), _MESSAGE_BUDGET)))


def _entry(task: dict[str, Any]) -> TaskView:
    traits = {name: task[name] for name in ("maximize", "timed", "flops", "weight", "default")}
    task_key = TaskKey(task["name"], task["workload"], task["device"] or "", {}, **traits)
    outcome = None
    if task["cost"] is not None:
        outcome = WinnerSummary(
            task_key,
            task["config"],
            task["cost"],
            task["checked"],
            task["default_cost"],
            _pair(task["interval"]),
            _pair(task["speedup_interval"]),
            task["tied"],
            {name: value for name, value in task["metrics"].items() if value is not None},
        )
    return TaskView(task_key, outcome, task["trials"], task["failures"])


def _pair(ends: list[Any] | None) -> tuple[float, float] | None:
    """An end that was not finite has become None."""
    return None if ends is None or None in ends else (ends[0], ends[1])
