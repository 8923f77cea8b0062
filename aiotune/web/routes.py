"""The HTTP routes. Their docstrings are the OpenAPI description."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from starlette.exceptions import HTTPException

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Trial
from aiotune.engine.events import to_plain_json
from aiotune.records.best import Winner
from aiotune.web import metrics, schemas
from aiotune.web.responses import Encoded, Json, encode_all
from aiotune.web.run_store import is_under_way
from aiotune.web.summary import Summary

Device = Annotated[str | None, Query(description="On a cluster. By default, a task's first.")]
Row = tuple[dict[str, Any], list[Trial]]

_MAX_NUMBER = 2**53
_MAX_RUNS, _MAX_TRIALS = 1000, 5000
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
    return {one: {"model": schemas.Problem, "description": _PROBLEMS[one]} for one in statuses}


open_router = APIRouter()
router = APIRouter(responses=_problems(401, 403, 422))


@open_router.head("/health", include_in_schema=False)  # As many monitors ask.
@open_router.get("/health", response_model=dict[str, str])
async def health() -> Response:
    """Whether the engine is open. Needs no token."""
    return Json({"status": "ok"})


@router.get("/tasks", response_model=list[schemas.Offer])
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
    """Start a run, or queue it."""
    return _created(request, await request.app.state.desk.start(body or schemas.RunRequest()))


@router.get("/runs", response_model=list[schemas.RunState])
async def list_runs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=_MAX_RUNS)] = 100,
    before: Annotated[str | None, Query(description="Only runs older than this one.")] = None,
) -> Response:
    """Runs, the newest first, those from before a restart included."""
    runs = request.app.state.runs
    return Json(await runs.reading(encode_all, await runs.latest(limit, before)))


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
    """Start a new run with the request of one that was cut short. Nothing is measured twice."""
    return _created(request, await request.app.state.desk.resume(run_id))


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
    device: Device = None,
    after: Annotated[int, Query(ge=0, le=_MAX_NUMBER)] = 0,
    limit: Annotated[int, Query(ge=0, le=_MAX_TRIALS)] = _MAX_TRIALS,
) -> Response:
    """A task's trials in the order measured, those that the records supplied first."""
    runs = request.app.state.runs
    chosen = _only(await runs.trials(run_id), task, device)
    if len(chosen) > 1:
        raise InputError("The run has several tasks, so give one as task=.")
    ((_, trials),) = chosen.values()
    total, page = len(trials), trials[after : after + limit]
    encoded = await runs.reading(encode_all, map(to_plain_json, page))
    return Json(Encoded(f'{{"total":{total},"trials":{encoded}}}'))


@router.get(
    "/runs/{run_id}/importance",
    response_model=dict[str, dict[str, float]],
    responses=_problems(404),
)
async def knob_importance(
    request: Request, run_id: str, task: str | None = None, device: Device = None
) -> Response:
    """For each task, each knob's share in the differences between its trials."""
    state = request.app.state
    chosen = _only(await state.runs.trials(run_id), task, device)
    judge = state.findings.importance
    return Json({name: await judge(run_id, *row) for name, row in chosen.items()})


@router.get("/best", response_model=list[Winner])
async def best(
    request: Request,
    task: str | None = None,
    workload: Annotated[str | None, Query(description="A JSON object.")] = None,
) -> Response:
    """The leading config of each task and workload in the records. A raced one has an interval."""
    try:
        wanted = None if workload is None else canonical(json.loads(workload))
    except (ValueError, RecursionError):
        raise InputError('workload must be JSON, such as {"n":512}.') from None
    winners = await request.app.state.findings.winners()
    named = [one for one in winners if task in (None, one["name"])]
    return Json([one for one in named if wanted in (None, canonical(one["workload"]))])


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def prometheus_metrics(request: Request) -> Response:
    """This process's runs and trials, in Prometheus's text format."""
    state = request.app.state
    live = [recorder.summary() for recorder in state.runs.live.values()]
    text = state.metrics.render(live, len(state.streams.open))
    return Response(text, media_type=metrics.CONTENT_TYPE)


def _created(request: Request, summary: Summary) -> Response:
    relative = f"runs/{summary['id']}" if request.url.path.endswith("/runs") else ""
    return Json(summary, 201, {"Location": relative or f"../{summary['id']}"})


def _only(rows: list[Row], task: str | None, device: str | None) -> dict[str, Row]:
    by_task: dict[str, Row] = {}
    for row in rows:
        if device in (None, row[0]["device"]):
            by_task.setdefault(row[0]["name"], row)
    if device is not None and not by_task:
        used = [*dict.fromkeys(one["device"] for one, _ in rows if one["device"])]
        raise HTTPException(404, f"The run has no device {device[:100]!r}. It has {used}.")
    if task is not None and task not in by_task:
        hint = did_you_mean(task[:100], by_task)
        raise HTTPException(404, f"The run has no task {task[:100]!r}.{hint}")
    return by_task if task is None else {task: by_task[task]}
