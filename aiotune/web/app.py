"""`create_app`, which puts the app together.

A request passes `auth.py`, then `routes.py`. `admission.py` makes it a run, and `runs.py` writes
the run's events to `run_store.py` before `sse.py` sends them to any reader.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable
from typing import Any, Unpack

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from aiotune import __version__
from aiotune.core.errors import EngineBusy, InputError, require_amount, require_count
from aiotune.engine.control import EngineControl
from aiotune.engine.engine import Engine
from aiotune.engine.options import Options, RunOptions
from aiotune.search.registry import STRATEGIES
from aiotune.web import routes
from aiotune.web.admission import Catalog, RunAdmission, TaskOrFactory
from aiotune.web.auth import MAX_BODY_BYTES, TOKEN_VARIABLE, Access, AuthMiddleware
from aiotune.web.metrics import Metrics
from aiotune.web.queries import Queries
from aiotune.web.responses import error_response, explain
from aiotune.web.runs import Runs
from aiotune.web.sse import MAX_STREAMS, Streams


def create_app(
    engine: Engine,
    tasks: TaskOrFactory | Iterable[TaskOrFactory] = (),
    *,
    token: str | None = None,
    hosts: Iterable[str] = (),
    max_trials: int = 100_000,
    max_seconds: float = 3600,
    history: int = 1000,
    **options: Unpack[RunOptions],
) -> FastAPI:
    """An ASGI app that tunes `tasks` on request, and shows all of `engine`'s runs.

    Each of `tasks` is a task, or a function that makes some from annotated parameters. Served
    alone, the app opens the engine. Mounted, it needs `async with engine:` in its host's lifespan.

    With no `token` (by default `AIOTUNE_TOKEN`) only clients on this machine are served. `hosts`
    are the names, beside loopback's, that it answers to. A run may have `max_trials` and
    `max_seconds`, and the latest `history` runs are kept. `options` are those of `tune`, and hold
    where a request says nothing.
    """
    if not isinstance(engine, Engine):
        raise InputError(f"create_app takes an Engine and then the tasks, not {engine!r}.")
    control = EngineControl(engine)
    if control.records is None:
        raise InputError('The app keeps its runs in the records: use Engine(records="tuning").')
    require_count("max_trials", max_trials, 1)
    require_amount("max_seconds", max_seconds)
    require_count("history", history, 1)
    Options.of(options)
    access = Access((os.environ.get(TOKEN_VARIABLE) or None) if token is None else token, hosts)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with contextlib.nullcontext() if control.is_open() else engine:
            yield

    # FastAPI's own pages of documentation would load their scripts from a CDN.
    app = FastAPI(
        title="aiotune", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    state = app.state
    state.catalog, state.metrics = Catalog(tasks), Metrics()
    state.runs = runs = Runs(control, state.catalog.holds, state.metrics, int(history))
    limits = {"trials": int(max_trials), "seconds": float(max_seconds)}
    state.admission = RunAdmission(control, state.catalog, runs, options, limits)
    state.streams = Streams(on_exit=runs.interrupt_clients_runs)
    state.queries = Queries(control, runs.in_reader)
    state.limits = limits | {
        "body_bytes": MAX_BODY_BYTES,
        "runs": control.max_runs,
        "queue": control.max_queued,
        "streams": MAX_STREAMS,
        "strategies": [*STRATEGIES],
    }
    app.add_middleware(AuthMiddleware, access=access, is_open=control.is_open)
    app.include_router(routes.open_router)
    app.include_router(routes.dashboard_router)
    # The middleware checks the token. This only puts it in the description.
    app.include_router(routes.router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    for kind in (HTTPException, RequestValidationError, InputError, EngineBusy):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _handle_error(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, EngineBusy):
        return error_response(429, str(error), {"Retry-After": "5"})
    detail = str(error) if isinstance(error, InputError) else explain(error.errors())
    return error_response(422, detail)
