"""`tune` and `tune_sync`, which open an engine for a single run."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from aiotune.core.errors import InputError
from aiotune.engine.blocking import run_blocking
from aiotune.engine.engine import Engine
from aiotune.engine.events import Event, Notice
from aiotune.engine.options import Options, RunOptions, as_tasks, list_tasks
from aiotune.engine.result import Result
from aiotune.process.offload import HEAVY, offload
from aiotune.runners.dask.runner import DaskRunner
from aiotune.tasks.task import Task
from aiotune.ui.progress import ProgressState, create_display, in_notebook


async def tune(
    tasks: Task | Iterable[Task],
    *,
    records: str | os.PathLike[str] | None = None,
    runner: DaskRunner | Any = None,
    workers: int | None = None,
    memory_limit: float | str | None = None,
    on_event: Callable[[Event], object] | None = None,
    progress: bool | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Find the best config of each task.

    The budget is `trials` (pairs of config and workload over all tasks, recorded ones included),
    `seconds` (of the whole call) and `early_stopping` (trials in a row with no new best), whichever
    ends first. Tasks of one name are the workloads of one task, and are tuned together.
    `strategy` is `xgb`, `ga`, `sa`, `descent`, `random`, `grid` or a `Strategy` of your own, and
    `seed` seeds it. `sharing`, `gain` or `round-robin`, shares the budget among the tasks.
    `build_timeout` and `run_timeout` are seconds per candidate, `memory_limit` is bytes or text
    such as `"4GB"`, and `timing` is a `Timing`. At the end the finalists are raced, unless
    `confirm=False`.

    With `records`, each trial is written to that folder as it ends, and the same call resumes.
    Records of like tasks guide the search, unless `warm_start=False`.
    `on_event`, which may be `async`, is called with each `Event`. `progress` shows the run as it
    goes; by default it does so only in a notebook.

    With `runner`, a `DaskRunner` or a Dask client, candidates are measured on a cluster. Each model
    of device there gets the whole budget, and a winner of its own.

    Raises `InputError` for a task or option that cannot be used, and `TuningError` if no task has
    a working candidate.
    """
    if on_event is not None and not callable(on_event):
        raise InputError(f"on_event must be a function, not {on_event!r}.")
    tasks = list_tasks(tasks)
    has_members = any(task.workloads for task in tasks)
    tasks = await offload(as_tasks, tasks, executor=HEAVY) if has_members else as_tasks(tasks)
    show_progress = in_notebook() if progress is None else progress
    display = create_display(ProgressState(tasks, Options.of(options))) if show_progress else None
    engine = Engine(records, runner=runner, workers=workers, memory_limit=memory_limit, nice=0)
    async with engine:
        run = engine.start(tasks, **options)
        if on_event is not None or display is not None:
            with display or contextlib.nullcontext():
                async for event in run.events():
                    if display is not None and not isinstance(event, Notice):  # Those are logged.
                        display.handle_event(event)
                    if on_event is not None and inspect.isawaitable(answer := on_event(event)):
                        await answer
        return await run.result()


def tune_sync(
    tasks: Task | Iterable[Task],
    *,
    records: str | os.PathLike[str] | None = None,
    runner: DaskRunner | Any = None,
    workers: int | None = None,
    memory_limit: float | str | None = None,
    on_event: Callable[[Event], object] | None = None,
    progress: bool | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """`tune`, for synchronous code. Inside a running event loop it works too, and blocks that loop.

    The run has a thread of its own, in which `on_event` is called. Ctrl-C ends the workers and
    keeps the records.
    """
    call = functools.partial(
        tune,
        list_tasks(tasks),
        records=records,
        runner=runner,
        workers=workers,
        memory_limit=memory_limit,
        on_event=on_event,
        progress=progress,
        **options,
    )
    return run_blocking(call)
