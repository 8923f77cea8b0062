"""`Engine`, which owns the workers."""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self, Unpack

from aiotune import machine
from aiotune.engine.job import Job
from aiotune.engine.options import Options, RunOptions, as_tasks
from aiotune.engine.own_strategy import require_fit
from aiotune.engine.run import Run
from aiotune.errors import AiotuneError, InputError, require_count
from aiotune.process.launch import Launch
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.scratch import Scratch
from aiotune.process.shield import uninterrupted
from aiotune.replay.task import Replay
from aiotune.runners.cpu_lock import lock_folder
from aiotune.runners.local import LocalRunner
from aiotune.runners.replay import ReplayRunner
from aiotune.runners.runner import Runner
from aiotune.sizes import parse_bytes
from aiotune.tasks.task import Task

_LEAST_MEMORY = 32 << 20


class Engine:
    """Keeps workers warm between runs. Leaving its block cancels the runs and ends the workers.

    `records` is the folder that trials are written to and resumed from. `workers` is how many
    builds, or calls of an `Objective`, go at once; by default, one for each core. `memory_limit`
    is what one worker and its descendants may hold, in bytes or as in `"4GB"`.
    """

    def __init__(
        self,
        records: str | os.PathLike[str] | None = None,
        *,
        workers: int | None = None,
        memory_limit: float | str | None = None,
    ) -> None:
        if workers is not None:
            require_count("workers", workers, 1)
        if records == "" or not isinstance(records, str | os.PathLike | None):
            raise InputError(f"records must be the path of a folder, not {records!r}.")
        self._records = None if records is None else Path(records).expanduser().absolute()
        self._workers = workers
        self._memory_limit = None
        if memory_limit is not None:
            self._memory_limit = parse_bytes("memory_limit", memory_limit, _LEAST_MEMORY)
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
        settings, listed = Options.of(options), as_tasks(tasks)
        if not isinstance(settings.strategy, str):
            require_fit(settings.strategy, listed)
        runner: Runner = self._runner
        if any(isinstance(task, Replay) for task in listed):
            if not all(isinstance(task, Replay) for task in listed):
                raise InputError("A Replay runs on a virtual clock, so not beside live tasks.")
            runner = ReplayRunner(int(self._workers or 1), settings.seconds)
        run = Run(Job(listed, settings, self._records, runner, self._searchers))
        self._runs = [*(other for other in self._runs if not other.done), run]
        return run

    async def _open(self) -> None:
        device, cores, locks, self._scratch = await asyncio.to_thread(_survey)
        scratch, workers = self._scratch.path, int(self._workers or cores)
        self._searchers = Pool(1, Launch(scratch, ONE_THREAD, machine.usable_memory() // 2))
        self._runner = LocalRunner(device, workers, scratch, locks, self._memory_limit)

    async def _close(self, runner: LocalRunner) -> None:
        try:
            for run in self._runs:
                with contextlib.suppress(Exception):  # Its error is for whoever asks it.
                    await run.result()
        finally:
            await asyncio.gather(*(pool.aclose() for pool in (self._searchers, *runner.pools)))
            await asyncio.to_thread(self._scratch.remove)


def _survey() -> tuple[str, int, Path, Scratch]:
    device, cores, _ = machine.cpu_name(), machine.usable_cores(), machine.usable_memory()
    try:
        return device, cores, lock_folder(), Scratch()
    except OSError as error:
        raise AiotuneError(f"Cannot make a working folder: {error}") from error
