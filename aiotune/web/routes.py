"""The HTTP routes. The docstrings of the public ones are the OpenAPI description."""

import collections
import json
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status, Trial
from aiotune.engine.events import to_plain_json
from aiotune.process.gil import yielding_gil
from aiotune.records.best import Winner
from aiotune.records.record import TaskKey
from aiotune.ui.page import Page
from aiotune.ui.view_model import (
    Outdated,
    TaskView,
    WinnerSummary,
    title_of,
    trial_rows,
    view_model,
)
from aiotune.web import metrics, schemas
from aiotune.web.queries import Queries
from aiotune.web.responses import Json, encode, encode_all
from aiotune.web.run_store import Summary, is_under_way
from aiotune.web.runs import TRAITS, TaskTrials

Device = Annotated[str | None, Query(description="On a cluster. By default, a task's first.")]
Workload = Annotated[str | None, Query(description="A JSON object.")]
Index = Annotated[int, Path(ge=0)]

_MAX_NUMBER = 2**53
_MAX_RUNS, _MAX_TRIALS = 1000, 5000
_TRIALS_PER_PAGE, _MESSAGE_BUDGET = 2000, 200_000
_LISTED_FIELDS = ("id", "state", "reason", "created", "elapsed", "resumable")
_PROBLEMS = {
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is foreign, or a remote client met a service with no token.",
    404: "There is no such run.",
    409: "The run cannot be resumed.",
    413: "The body is too large.",
    415: "The body is not sent as JSON.",
    422: "The request is malformed, or over a limit.",
    429: "The queue is full, or too many streams are open.",
}


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": schemas.Problem, "description": _PROBLEMS[code]} for code in statuses}


open_router = APIRouter()
router = APIRouter(responses=_problems(401, 403, 422))
dashboard_router = APIRouter(include_in_schema=False)


@open_router.head("/health", include_in_schema=False)  # As many monitors ask.
@open_router.get("/health", response_model=dict[str, str])
async def health() -> Response:
    """Whether the engine is open. Needs no token."""
    return Json({"status": "ok"})


@router.get("/tasks", response_model=list[schemas.TaskInfo])
async def list_tasks(request: Request) -> Response:
    """The tasks that a run may name."""
    return Json([*request.app.state.catalog.describe()])


@router.get("/limits", response_model=schemas.Limits)
async def limits(request: Request) -> Response:
    """The most that a request may ask for."""
    return Json(request.app.state.limits)


@router.post(
    "/runs", status_code=201, response_model=schemas.RunState, responses=_problems(413, 415, 429)
)
async def start_run(request: Request, body: schemas.RunRequest | None = None) -> Response:
    """Start a run, or queue it. If the same job is under way, the answer is its run."""
    admission = request.app.state.admission
    return _created(request, await admission.start(body or schemas.RunRequest()))


@router.get("/runs", response_model=list[schemas.RunState])
async def list_runs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=_MAX_RUNS)] = 100,
    before: Annotated[str | None, Query(description="Only runs older than this one.")] = None,
) -> Response:
    """Runs, the newest first, those from before a restart included."""
    runs = request.app.state.runs
    return Json(await runs.in_reader(encode_all, await runs.latest(limit, before)))


@router.get("/runs/{run_id}", response_model=schemas.RunState, responses=_problems(404))
async def get_run(request: Request, run_id: str) -> Response:
    """A run's state, and each of its tasks' leader."""
    return Json(await request.app.state.runs.describe(run_id))


@router.post("/runs/{run_id}/cancel", response_model=schemas.RunState, responses=_problems(404))
async def cancel_run(request: Request, run_id: str) -> Response:
    """Stop a run. Its finished trials are kept. One that has ended is left as it is."""
    return Json(await request.app.state.runs.cancel(run_id))


@router.post(
    "/runs/{run_id}/resume",
    status_code=201,
    response_model=schemas.RunState,
    responses=_problems(404, 409, 429),
)
async def resume_run(request: Request, run_id: str) -> Response:
    """Start or join a run with the request of one cut short. Nothing is measured twice."""
    return _created(request, await request.app.state.admission.resume(run_id))


@router.get(
    "/runs/{run_id}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}},
        204: {"description": "The run has ended, and no event is left."},
        **_problems(404, 429),
    },
)
async def stream_events(
    request: Request,
    run_id: str,
    after: Annotated[int, Query(ge=0, le=_MAX_NUMBER)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=_MAX_NUMBER)] = None,
) -> Response:
    """Server-sent events, from after `Last-Event-ID` or else `after`, to `run_finished`."""
    state, after = request.app.state, after if last_event_id is None else last_event_id
    summary = await state.runs.describe(run_id)
    if not is_under_way(summary) and after >= summary["events"]:
        return Response(status_code=204)  # This is what stops an EventSource from reconnecting.
    response: Response = state.streams.respond(state.runs.stream(run_id, after))
    return response


@router.get("/runs/{run_id}/trials", response_model=schemas.Trials, responses=_problems(404))
async def list_trials(
    request: Request,
    run_id: str,
    task: Annotated[str | None, Query(description="Needed if the run has several.")] = None,
    workload: Workload = None,
    device: Device = None,
    after: Annotated[int, Query(ge=0, le=_MAX_NUMBER)] = 0,
    limit: Annotated[int, Query(ge=0, le=_MAX_TRIALS)] = _MAX_TRIALS,
) -> Response:
    """A task's trials in the order measured, those that the records supplied first."""
    runs = request.app.state.runs
    chosen = _select(await runs.trials(run_id), task, workload, device)
    if len(chosen) > 1:
        raise InputError("The run has several tasks, so give one as task=.")
    (((first, trials), *others),) = chosen.values()
    if others:
        raise InputError(
            f"{first['name']} has {len(others) + 1:,} workloads in this run, so give one, as in "
            f"workload={canonical(first['workload'])}."
        )
    total, page = len(trials), trials[after : after + limit]
    encoded = await runs.in_reader(encode_all, map(to_plain_json, page))
    return Json(b'{"total":%d,"trials":%b}' % (total, encoded))


@router.get(
    "/runs/{run_id}/importance",
    response_model=dict[str, dict[str, float]],
    responses=_problems(404),
)
async def knob_importance(
    request: Request,
    run_id: str,
    task: str | None = None,
    workload: Workload = None,
    device: Device = None,
) -> Response:
    """For each task, each knob's share in the differences between its trials.

    For a task with several workloads, that is over all of them, unless `workload` names one.
    """
    state = request.app.state
    chosen = _select(await state.runs.trials(run_id), task, workload, device)
    importance = state.queries.importance
    return Json({name: await importance(run_id, members) for name, members in chosen.items()})


@router.get("/best", response_model=list[Winner])
async def best(
    request: Request,
    task: str | None = None,
    workload: Workload = None,
) -> Response:
    """The leading config of each task and workload in the records. A raced one has an interval."""
    wanted = _parse_workload(workload)
    winners = await request.app.state.runs.in_reader(request.app.state.queries.winners)
    named = [winner for winner in winners if task in (None, winner["name"])]
    return Json([winner for winner in named if wanted in (None, canonical(winner["workload"]))])


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def prometheus_metrics(request: Request) -> Response:
    """This process's runs and trials, in Prometheus's text format."""
    state = request.app.state
    live = [recorder.summary() for recorder in state.runs.live.values()]
    text = state.metrics.render(live, len(state.streams.open))
    return Response(text, media_type=metrics.CONTENT_TYPE)


def _created(request: Request, summary: Summary) -> Response:
    parent = "runs" if request.url.path.endswith("/runs") else ".."
    return Json(summary, 201, {"Location": f"{parent}/{summary['id']}"})


def _parse_workload(workload: str | None) -> str | None:
    try:
        return None if workload is None else canonical(json.loads(workload))
    except (ValueError, RecursionError):
        raise InputError('workload must be JSON, such as {"n":512}.') from None


def _select(
    tasks: list[TaskTrials], task: str | None, workload: str | None, device: str | None
) -> dict[str, list[TaskTrials]]:
    """The workloads that a query names, by their task. With no `device`, each is on its first."""
    wanted = _parse_workload(workload)
    by_task: dict[str, dict[str, TaskTrials]] = {}
    for summary, trials in tasks:
        if device in (None, summary["device"]):
            members = by_task.setdefault(summary["name"], {})
            members.setdefault(canonical(summary["workload"]), (summary, trials))
    if device is not None and not by_task:
        used = [*dict.fromkeys(summary["device"] for summary, _ in tasks if summary["device"])]
        raise HTTPException(404, f"The run has no device {device[:100]!r}. It has {used}.")
    if task is not None and task not in by_task:
        hint = did_you_mean(task[:100], by_task)
        raise HTTPException(404, f"The run has no task {task[:100]!r}.{hint}")
    named = by_task if task is None else {task: by_task[task]}
    if wanted is None:
        return {name: [*members.values()] for name, members in named.items()}
    chosen = {name: [members[wanted]] for name, members in named.items() if wanted in members}
    if not chosen:
        raise HTTPException(404, f"{task or 'The run'} has no workload {wanted[:200]}.")
    return chosen


# The dashboard's page, and the runs in the shape that it draws. These routes are not public.


@dashboard_router.get("/")
async def dashboard_page(request: Request) -> Response:
    page = await request.app.state.runs.in_reader(Page.of, "dashboard.js")
    # A frame on another site could trick a user into pressing a button.
    headers = {"Content-Security-Policy": f"{page.policy(live=True)}; frame-ancestors 'self'"}
    return HTMLResponse(page.html("aiotune", live=True), headers=headers)


@dashboard_router.get("/dashboard/runs")
async def dashboard_runs(request: Request, limit: Annotated[int, Query(ge=1)]) -> Response:
    limit = min(limit, _MAX_RUNS)
    latest = await request.app.state.runs.latest(limit + 1, None)
    more = limit < min(len(latest), _MAX_RUNS)
    return Json({"runs": [_list_entry(summary) for summary in latest[:limit]], "more": more})


@dashboard_router.get("/dashboard/runs/{run_id}")
async def dashboard_run(request: Request, run_id: str) -> Response:
    runs, queries = request.app.state.runs, request.app.state.queries
    return Json(await runs.in_reader(_encode_details, await runs.describe(run_id), queries))


@dashboard_router.get("/dashboard/runs/{run_id}/tasks/{index}/trials")
async def dashboard_trials(
    request: Request, run_id: str, index: Index, after: Annotated[int, Query(ge=0)]
) -> Response:
    _, trials = await _task(request, run_id, index)
    rows = yielding_gil(trials[after : after + _TRIALS_PER_PAGE])
    runs = request.app.state.runs
    return Json(await runs.in_reader(lambda: encode(trial_rows(rows, _MESSAGE_BUDGET))))


@dashboard_router.get("/dashboard/runs/{run_id}/tasks/{index}/importance")
async def dashboard_importance(request: Request, run_id: str, index: Index) -> Response:
    members = [await _task(request, run_id, index)]
    return Json(await request.app.state.queries.importance(run_id, members))


@dashboard_router.get("/dashboard/runs/{run_id}/tasks/{index}/variants")
async def dashboard_variants(request: Request, run_id: str, index: Index) -> Response:
    runs, queries = request.app.state.runs, request.app.state.queries
    chosen, _ = await _task(request, run_id, index)
    members = [
        task
        for task in (await runs.describe(run_id))["tasks"]
        if (task["name"], task["device"]) == (chosen["name"], chosen["device"])
    ]
    return Json(await runs.in_reader(encode, await queries.variants(run_id, members)))


async def _task(request: Request, run_id: str, index: int) -> TaskTrials:
    tasks: list[TaskTrials] = await request.app.state.runs.trials(run_id)
    if index >= len(tasks):
        raise HTTPException(404, f"The run has only {len(tasks)} tasks.")
    return tasks[index]


def _list_entry(summary: Summary) -> dict[str, Any]:
    asked = summary["request"] or summary  # A factory's name says more than those of its tasks.
    options = dict(summary["options"])
    if "trials" in options:  # On a cluster, each model of device has the whole budget.
        devices = {(task["name"], task["device"]) for task in summary["tasks"] if task["device"]}
        options["trials"] *= max(
            collections.Counter(name for name, _ in devices).values(), default=1
        )
    return {name: summary[name] for name in _LISTED_FIELDS} | {
        "options": options,
        "title": title_of(task["name"] for task in asked["tasks"]),
        "trials": sum(task["trials"] for task in summary["tasks"]),
    }


def _encode_details(summary: Summary, queries: Queries) -> bytes:
    outdated = {} if is_under_way(summary) else queries.outdated_winners(summary)
    numbered = yielding_gil(enumerate(summary["tasks"]))
    tasks = view_model([_task_view(task, outdated.get(index)) for index, task in numbered])
    rest = {"error": summary["error"], "notices": summary["notices"], "sheet": tasks}
    return encode(_list_entry(summary) | rest)


def _task_view(task: dict[str, Any], outdated: Outdated | None) -> TaskView:
    traits = {name: task[name] for name in TRAITS} | {"objectives": task.get("objectives", {})}
    task_key = TaskKey(task["name"], task["workload"], task["device"] or "", {}, **traits)
    winner = None
    if task["cost"] is not None:
        winner = WinnerSummary(
            task_key,
            task["config"],
            task["cost"],
            task["checked"],
            task["default_cost"],
            _interval(task["interval"]),
            _interval(task["speedup_interval"]),
            task["tied"],
            {name: value for name, value in task["metrics"].items() if value is not None},
        )
    front = [Trial(status=Status.OK, **point) for point in task.get("front", ())]
    more = {"outdated": outdated, "stopped": task.get("stopped", 0), "front": front}
    return TaskView(task_key, winner, task["trials"], task["failures"], **more)


def _interval(ends: list[Any] | None) -> tuple[float, float] | None:
    """In a summary, an end of an interval that was not finite has become None."""
    return None if ends is None or None in ends else (ends[0], ends[1])
