"""`Engine`, which owns the workers, starts runs, and chooses where each of them measures."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from aiotune.core import machine, system_faults
from aiotune.core.errors import AiotuneError, InputError, require_count
from aiotune.core.jsonvalue import Config
from aiotune.core.machine import parse_bytes
from aiotune.engine.dispatching import Request, measure_requests
from aiotune.engine.job import Job, SharedResources
from aiotune.engine.options import Options, RunOptions, as_tasks
from aiotune.engine.run import Run, RunQueue
from aiotune.engine.serving.winners import Serving
from aiotune.engine.task_claim import TaskClaim
from aiotune.engine.user_strategy import require_usable
from aiotune.process.child import WorkerSpec
from aiotune.process.offload import offload, uninterrupted
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.rwlock import lock_folder
from aiotune.process.scratch import ScratchFolder
from aiotune.process.supervisor import LOWEST_PRIORITY, CpuQuota
from aiotune.records.index import RecordIndex
from aiotune.runners.dask.runner import DaskRunner
from aiotune.runners.local.runner import LocalRunner
from aiotune.runners.protocol import RunnerProvider
from aiotune.runners.replay.runner import ReplayProvider, ReplayRunner
from aiotune.runners.replay.task import Replay
from aiotune.tasks.task import Task

_MIN_MEMORY_LIMIT = 32 << 20


class Engine:
    """Keeps workers warm between runs. Leaving its block cancels the runs and ends the workers.

    `records` is the folder that trials are written to and resumed from. `workers` is how many
    builds, or calls of an `Objective`, go at once; by default, one for each core. `memory_limit`
    is what one worker and its descendants may hold, in bytes or as in `"4GB"`. With `runner`, a
    `DaskRunner` or what one takes, candidates are measured on a cluster, and those two options hold
    on each of its workers.

    Workers give way to the caller by `nice`, from 0 (not at all) to 19, and keep to `cores` of the
    cores. `max_runs` runs go at once, and `max_queued` more may wait. With `background=False`, or
    `AIOTUNE_BACKGROUND=0` in the environment, `best` and `tuned` start no tuning.
    """

    def __init__(
        self,
        records: str | os.PathLike[str] | None = None,
        *,
        runner: DaskRunner | Any = None,
        workers: int | None = None,
        memory_limit: float | str | None = None,
        cores: int | None = None,
        nice: int = 10,
        max_runs: int = 16,
        max_queued: int = 256,
        background: bool = True,
    ) -> None:
        for name, count in (("workers", workers), ("cores", cores)):
            if count is not None:
                require_count(name, count, 1)
        require_count("nice", nice, 0)
        if nice > LOWEST_PRIORITY:
            raise InputError(f"nice goes from 0 to {LOWEST_PRIORITY}, so it cannot be {nice}.")
        if records == "" or not isinstance(records, str | os.PathLike | None):
            raise InputError(f"records must be the path of a folder, not {records!r}.")
        self._records = None if records is None else Path(records).expanduser().absolute()
        self._record_index = RecordIndex(self._records) if self._records else None
        self._workers = workers
        self._memory_limit = None
        if memory_limit is not None:
            self._memory_limit = parse_bytes("memory_limit", memory_limit, _MIN_MEMORY_LIMIT)
        self._dask = runner if isinstance(runner, DaskRunner | None) else DaskRunner(runner)
        self._cpu_quota = CpuQuota(int(nice), int(cores or 0))
        self._run_queue = RunQueue(max_runs, max_queued)
        self._serving = Serving(self._record_index, self._run_queue, self.start, background)
        self._closers: list[Callable[[], Awaitable[None]]] = []  # Awaited once the runs have ended.
        self._runner: LocalRunner | None = None
        limits = {"workers": workers, "memory_limit": memory_limit, "cores": cores, "nice": nice}
        self._settings = {"records": self._records, "runner": self._dask, **limits}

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
            self._serving.stop()
            for control in self._run_queue.runs.values():
                control.interrupt()
            await uninterrupted(self._close(runner))

    def start(self, tasks: Task | Iterable[Task], **options: Unpack[RunOptions]) -> Run:
        """Begin tuning in the background. The options are those of `tune`.

        A run waits for any other that is tuning one of its tasks into the same records.
        Raises `EngineBusy` if the queue is full.
        """
        self._opened()
        parsed, tasks = Options.of(options), as_tasks(tasks)
        if not isinstance(parsed.strategy, str):
            require_usable(parsed.strategy, tasks)
        job = Job(tasks, parsed, self._provider(tasks, parsed), self._shared)
        live = [task for task in tasks if not isinstance(task, Replay)]
        return self._run_queue.add(job, TaskClaim(self._records, live))

    async def best(
        self, task: Task, workload: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
    ) -> Config | None:
        """The task's winner, or else its default, without waiting for any tuning.

        If there is no winner, one run begins in the background, with these options. A task with
        `workloads` needs a `workload`, which may be any: an untuned one is dispatched.
        """
        self._opened()
        return await self._serving.best(task, workload, options)

    async def tuned(self, task: Task, **options: Unpack[RunOptions]) -> Callable[..., Any]:
        """As `best`, but gives `task.tuned(config)`, which is built off the loop and kept."""
        self._opened()
        return await self._serving.tuned(task, options)

    def _provider(self, tasks: list[Task], options: Options) -> RunnerProvider:
        """Choose where a run measures. No other part of the engine names a kind of runner."""
        if any(isinstance(task, Replay) for task in tasks):
            if not all(isinstance(task, Replay) for task in tasks):
                raise InputError("A Replay runs on a virtual clock, so not beside live tasks.")
            return ReplayProvider(ReplayRunner(int(self._workers or 1), options.seconds))
        if self._dask is None:
            return RunnerProvider(self._opened())
        from aiotune.runners.dask.cluster import DaskProvider  # Only such runs pay for it.
        from aiotune.runners.dask.wire import SessionConfig

        limits = options.timing, options.build_timeout, options.run_timeout
        config = SessionConfig(self._workers and int(self._workers), self._memory_limit, *limits)
        return DaskProvider(self._opened(), self._dask, config)

    def _opened(self) -> LocalRunner:
        if self._runner is None:
            raise AiotuneError("Open the Engine first, with `async with Engine() as engine:`.")
        return self._runner

    async def _open(self) -> None:
        device, cores, locks, self._scratch = await offload(_inspect_machine)
        nice, allowed = self._cpu_quota.nice, self._cpu_quota.cores
        quota = CpuQuota(nice, allowed if allowed < cores else 0)
        cores = quota.cores or cores
        scratch, workers = self._scratch.path, int(self._workers or cores)
        searchers = Pool(1, WorkerSpec(scratch, ONE_THREAD, machine.usable_memory() // 2, quota))
        is_shared = self._run_queue.is_shared
        later = functools.partial(_measure_in_new_engine, self._settings)
        self._shared = SharedResources(self._record_index, searchers, cores, is_shared, later)
        self._runner = LocalRunner(device, workers, scratch, locks, self._memory_limit, quota)

    async def _close(self, runner: LocalRunner) -> None:
        try:
            # A run's error is for whoever asks for its result.
            results = [run.result() for run in self._run_queue.runs]
            await asyncio.gather(*results, return_exceptions=True)
            for close in (self._serving.aclose, *self._closers):
                await close()
        finally:
            pools = self._shared.searchers, *runner.pools
            await asyncio.gather(*(pool.aclose() for pool in pools))
            await offload(self._scratch.remove)


async def _measure_in_new_engine(
    settings: Mapping[str, Any], requests: Sequence[Request], options: Options
) -> None:
    """A result outlives its engine, and may be asked to measure from that engine's own loop."""
    async with Engine(**settings) as engine:
        provider = engine._provider([request.task for request in requests], options)
        await measure_requests(requests, options, provider, engine._shared.cores, engine._records)


def _inspect_machine() -> tuple[str, int, Path, ScratchFolder]:
    try:
        machine.usable_memory()  # It is cached, so the calls on the event loop will read no files.
        return machine.cpu_name(), machine.usable_cores(), lock_folder(), ScratchFolder()
    except OSError as error:
        cause = system_faults.describe(error)
        raise AiotuneError(f"Cannot make a working folder: {cause}") from error
