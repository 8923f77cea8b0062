"""`Engine`, which owns the workers, and `tune`, which opens one for a single run."""

import asyncio
import contextlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self, Unpack

from aiotune import machine
from aiotune.engine.events import Event
from aiotune.engine.job import Job
from aiotune.engine.options import Options, RunOptions, as_tasks
from aiotune.engine.result import Result
from aiotune.engine.run import Run
from aiotune.errors import AiotuneError, InputError, require_count
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.shield import uninterrupted
from aiotune.runners.cpu_lock import lock_folder
from aiotune.runners.local import LocalRunner
from aiotune.tasks.task import Task


class Engine:
    """Keeps workers warm between runs. Leaving its block cancels the runs and ends the workers.

    `records` is the folder that trials are written to and resumed from. `workers` is how many
    builds, or calls of an `Objective`, go at once; by default, one for each core.
    """

    def __init__(
        self, records: str | os.PathLike[str] | None = None, *, workers: int | None = None
    ) -> None:
        if workers is not None:
            require_count("workers", workers, 1)
        if records == "" or not isinstance(records, str | os.PathLike | None):
            raise InputError(f"records must be the path of a folder, not {records!r}.")
        self._records = None if records is None else Path(records).expanduser().absolute()
        self._workers = workers
        self._runs: list[Run] = []
        self._runner: LocalRunner | None = None

    async def __aenter__(self) -> Self:
        if self._runner is not None:
            raise AiotuneError("This Engine is open already.")
        try:
            await uninterrupted(self._open())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            for run in self._runs:
                run.cancel()
            await uninterrupted(self._close(runner))

    def start(self, tasks: Task | Iterable[Task], **options: Unpack[RunOptions]) -> Run:
        """Begin tuning in the background. The options are those of `tune`."""
        if self._runner is None:
            raise AiotuneError("Open the Engine first, with `async with Engine() as engine:`.")
        settings = Options.of(options)
        run = Run(Job(as_tasks(tasks), settings, self._records, self._runner, self._searchers))
        self._runs = [*(other for other in self._runs if not other.done), run]
        return run

    async def _open(self) -> None:
        device, cores, locks, self._scratch = await asyncio.to_thread(_survey)
        self._searchers = Pool(1, self._scratch, ONE_THREAD)
        self._runner = LocalRunner(device, int(self._workers or cores), self._scratch, locks)

    async def _close(self, runner: LocalRunner) -> None:
        try:
            for run in self._runs:
                with contextlib.suppress(Exception):  # Its error is for whoever asks it.
                    await run.result()
        finally:
            await asyncio.gather(*(pool.aclose() for pool in (self._searchers, *runner.pools)))
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)


def _survey() -> tuple[str, int, Path, Path]:
    try:
        locks = lock_folder()
        scratch = Path(tempfile.mkdtemp(prefix="aiotune-run-"))
    except OSError as error:
        raise AiotuneError(f"Cannot make a working folder: {error}") from error
    return machine.cpu_name(), machine.usable_cores(), locks, scratch


async def tune(
    tasks: Task | Iterable[Task],
    *,
    records: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    on_event: Callable[[Event], object] | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Find the best config of each task.

    The budget is `trials` (distinct configs over all tasks, recorded ones included), `seconds` (of
    the whole call) and `early_stopping` (trials in a row with no new best), whichever ends first.
    `strategy` is `xgb`, `random` or `grid`, and `seed` seeds it. `scheduler`, `gain` or
    `round-robin`, shares the budget among the tasks. `build_timeout` and `run_timeout` are seconds
    per candidate, and `timing` is a `Timing`.

    With `records`, each trial is written to that folder as it ends, and the same call resumes.
    `on_event`, which may be `async`, is called with each `Event`.

    Raises `InputError` for a task or option that cannot be used, and `TuningError` if no task has
    a working candidate.
    """
    if on_event is not None and not callable(on_event):
        raise InputError(f"on_event must be a function, not {on_event!r}.")
    async with Engine(records, workers=workers) as engine:
        run = engine.start(tasks, **options)
        if on_event is not None:
            async for event in run.events():
                if inspect.isawaitable(answer := on_event(event)):
                    await answer
        return await run.result()
