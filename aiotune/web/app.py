"""Puts the app together."""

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
from aiotune.engine.engine import Engine
from aiotune.engine.options import Options, RunOptions
from aiotune.search.registry import STRATEGIES
from aiotune.web import dashboard, routes
from aiotune.web.admission import RunAdmission
from aiotune.web.auth import MAX_BODY_BYTES, TOKEN_VARIABLE, Access, AuthMiddleware
from aiotune.web.catalog import Catalog, Offered
from aiotune.web.metrics import Metrics
from aiotune.web.queries import Queries
from aiotune.web.responses import explain, refusal
from aiotune.web.runs import Runs
from aiotune.web.sse import MAX_STREAMS, Streams


def create_app(
    engine: Engine,
    tasks: Offered | Iterable[Offered] = (),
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
    if engine._records is None:
        raise InputError('The app keeps its runs in the records: use Engine(records="tuning").')
    require_count("max_trials", max_trials, 1)
    require_amount("max_seconds", max_seconds)
    require_count("history", history, 1)
    Options.of(options)
    access = Access((os.environ.get(TOKEN_VARIABLE) or None) if token is None else token, hosts)

    def is_open() -> bool:
        return engine._runner is not None

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with contextlib.nullcontext() if is_open() else engine:
            yield

    # FastAPI's own pages of documentation would load their scripts from a CDN.
    app = FastAPI(
        title="aiotune", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    state = app.state
    state.catalog, state.metrics = Catalog(tasks), Metrics()
    state.runs = Runs(engine, state.catalog, state.metrics, int(history))
    state.desk = RunAdmission(engine, state.catalog, state.runs, options, max_trials, max_seconds)
    state.streams = Streams(on_exit=state.desk.interrupt)
    state.findings = Queries(engine, state.runs.reading)
    state.limits = state.desk.limits | {
        "body_bytes": MAX_BODY_BYTES,
        "runs": engine._run_queue.max_runs,
        "queue": engine._run_queue.max_queued,
        "streams": MAX_STREAMS,
        "strategies": [*STRATEGIES],
    }
    app.add_middleware(AuthMiddleware, access=access, is_open=is_open)
    app.include_router(routes.open_router)
    app.include_router(dashboard.router)
    # The guard checks the token. This only puts it in the description.
    app.include_router(routes.router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    for kind in (HTTPException, RequestValidationError, InputError, EngineBusy):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, error.headers)
    if isinstance(error, EngineBusy):
        return refusal(429, str(error), {"Retry-After": "5"})
    return refusal(422, str(error) if isinstance(error, InputError) else explain(error.errors()))
