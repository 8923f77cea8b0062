"""Serve now, tune behind: the winners that an engine knows, and the runs that find the rest."""

import asyncio
import contextlib
import functools
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from aiotune.core.errors import AiotuneError, EngineBusy, InputError
from aiotune.core.jsonvalue import Config
from aiotune.engine.events import UNFINISHED
from aiotune.engine.options import Options, RunOptions
from aiotune.engine.result import Result
from aiotune.engine.run import Run
from aiotune.engine.run_queue import RunQueue
from aiotune.engine.serving.tuning_lock import TuningLock
from aiotune.engine.serving.winner_lookup import Key, key_of, read_leader, read_leaders, recall
from aiotune.process.offload import DAEMON, HEAVY, HEAVY_URGENT, offload
from aiotune.records.best import copy_of
from aiotune.records.index import RecordIndex
from aiotune.records.record import Record
from aiotune.tasks.task import Task

T = TypeVar("T")

SWITCH = "AIOTUNE_BACKGROUND"
_DEFAULT_TRIALS = 200
_UNASKED_KEPT = 100
_AFTER_BUSY_SECONDS, _AFTER_FAILURE_SECONDS = 1.0, 300.0
_logger = logging.getLogger("aiotune")


@dataclass
class _WinnerEntry:
    """Of one name and workload."""

    config: Config | None = None
    cost: float | None = None
    due: float = 0.0
    """When a call may next start a run."""
    recalling: asyncio.Task[bool] | None = None


@dataclass
class _LoadedTask:
    """Of one task object."""

    standing: _WinnerEntry
    config: Config | None
    judged: Config | None = None
    """The last winner that was held against the task's space."""
    function: Callable[..., Any] | None = None
    built: Config | None = None
    building: asyncio.Task[None] | None = None


class Serving:
    def __init__(
        self,
        records: RecordIndex | None,
        roster: RunQueue,
        start: Callable[..., Run],
        background: bool,
    ) -> None:
        self._records = records
        self._roster = roster
        self._start = start
        switched_off = os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no")
        self._background = bool(background) and not switched_off
        self._standings: dict[Key, _WinnerEntry] = {}
        self._unasked: dict[Key, None] = {}
        """Those of them that a run has won but nobody has asked for, the oldest first."""
        self._served: weakref.WeakKeyDictionary[Task, _LoadedTask] = weakref.WeakKeyDictionary()
        self._leaders: asyncio.Task[dict[Key, Record]] | None = None
        self._chores: set[asyncio.Task[Any]] = set()
        roster.watchers.append(lambda run: run._when_done(self._take_winners))

    async def best(self, task: Task, options: RunOptions) -> Config | None:
        config = (await self._look_up(task, options)).config
        return None if config is None else copy_of(config)

    async def tuned(self, task: Task, options: RunOptions) -> Callable[..., Any]:
        if not hasattr(task, "tuned"):
            raise InputError(f"Only a CKernel or a Function can be called, not {task!r}.")
        served = await self._look_up(task, options)
        if served.config is None:
            raise InputError(f"{task.name} has no winner yet, and no default= to serve until then.")
        if served.built is not served.config and (not served.building or served.building.done()):
            served.building = self._begin(self._build(task, served, served.config))
        if served.function is None:
            await _outcome(served.building)
        assert served.function is not None
        return served.function

    def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()

    async def aclose(self) -> None:
        if self._chores:
            await asyncio.wait(self._chores)
        self._standings.clear()
        self._unasked.clear()
        self._served.clear()
        self._leaders = None

    async def _look_up(self, task: Task, options: RunOptions) -> _LoadedTask:
        served = self._served.get(task) if isinstance(task, Task) else None
        served = served or await self._meet(task, options)
        standing = served.standing
        if served.judged is not standing.config:
            served.judged = standing.config
            if standing.config is not None and task.admits(standing.config):
                served.config = standing.config
        if self._background and standing.due <= time.monotonic():
            standing.due = math.inf
            self._begin(self._tune_behind(task, standing, options))
        return served

    async def _meet(self, task: Task, options: RunOptions) -> _LoadedTask:
        if not isinstance(task, Task):
            raise InputError(f"Give one task, not {task!r}.")
        Options.of(options)
        standing = self._standings.setdefault(key_of(task), _WinnerEntry())
        self._unasked.pop(key_of(task), None)
        if self._records is not None and (standing.config is None or standing.recalling):
            if self._leaders is None:
                self._leaders = self._read(read_leaders, self._records.folder, urgent=True)
            if standing.recalling is None:
                standing.recalling = self._begin(
                    self._recall(task, standing, options, self._leaders)
                )
            await _outcome(standing.recalling)
        return self._served.setdefault(task, _LoadedTask(standing, task.default))

    def _read(self, read: Callable[..., T], *arguments: Any, urgent: bool) -> asyncio.Task[T]:
        work = functools.partial(read, *arguments)
        return self._begin(offload(work, executor=HEAVY_URGENT if urgent else HEAVY))

    async def _recall(
        self,
        task: Task,
        standing: _WinnerEntry,
        options: RunOptions,
        leaders: asyncio.Task[dict[Key, Record]],
    ) -> bool:
        """Returns whether there is no need to tune."""
        assert self._records is not None
        leader, before = (await leaders).get(key_of(task)), standing.config
        if leader is None:
            return False
        terms = {"can_tune": self._background, "confirm": options.get("confirm", True)}
        work = functools.partial(recall, task, leader, self._records.folder, **terms)
        found = await offload(work, executor=HEAVY_URGENT)  # A request may be waiting.
        if found.record is not None and standing.config is before:  # Or a run was quicker.
            standing.config, standing.cost = found.record.trial.config, found.record.trial.cost
            if found.final:
                standing.due = math.inf
        return found.final

    async def _tune_behind(self, task: Task, standing: _WinnerEntry, options: RunOptions) -> None:
        try:
            before = standing.config
            for run in self._runs_of(key_of(task)):
                with contextlib.suppress(AiotuneError):
                    await run.result()
            if standing.config is not before:
                return
            if self._records is None:
                await self._tune(task, options)
                return
            claim = TuningLock(self._records.folder, key_of(task))
            async with claim.held():
                # Another process may have done it since we read the records.
                leaders = self._read(read_leader, self._records, key_of(task), urgent=False)
                if not await self._recall(task, standing, options, leaders):
                    self._roster.require_room()
                    await claim.mark(unfinished=True)
                    if await self._tune(task, options):
                        await claim.mark(unfinished=False)
        except EngineBusy:
            standing.due = time.monotonic() + _AFTER_BUSY_SECONDS
        except Exception as error:
            standing.due = time.monotonic() + _AFTER_FAILURE_SECONDS
            _logger.warning("%s was not tuned in the background: %s", task.name, error)

    async def _tune(self, task: Task, options: RunOptions) -> bool:
        """Returns whether it went on to its end."""
        result = await self._start(task, **with_a_budget(options)).result()
        unraced = task.noisy and options.get("confirm", True) and not result[task.name].interval
        if unraced and result.reason == "seconds" and self._records is not None:
            race: RunOptions = {"trials": 0, "seconds": None}
            result = await self._start(task, **options | race).result()
        return result.reason not in UNFINISHED

    def _runs_of(self, key: Key) -> list[Run]:
        return [one for one in self._roster.runs if one._job and key in map(key_of, one._job.tasks)]

    def _take_winners(self, run: Run) -> None:
        """From any run. A leader that was to be raced, but was not, is not yet a winner."""
        if run._job is None or not isinstance(result := run._outcome, Result):
            return
        for task in run._job.tasks:
            found = result[task.name]
            to_race = task.noisy and run._job.options.confirm and self._records is not None
            if found.cost is None or (
                found.interval is None and (to_race or result.reason in UNFINISHED)
            ):
                continue
            standing = self._standings.get(key := key_of(task)) or self._admit_unasked(key)
            sign = -1 if task.maximize else 1
            # With records, a run knows all that earlier ones did. Without, it may know less.
            if self._records or standing.cost is None or sign * found.cost < sign * standing.cost:
                standing.cost, standing.due = found.cost, math.inf
                if found.config is not None and found.config != standing.config:
                    standing.config = copy_of(found.config)

    def _admit_unasked(self, key: Key) -> _WinnerEntry:
        """Clients may tune any number of workloads, so older winners are left to the records."""
        if self._records is not None:
            self._unasked[key] = None
            if len(self._unasked) > _UNASKED_KEPT:
                oldest = next(iter(self._unasked))
                del self._unasked[oldest], self._standings[oldest]
                self._leaders = None
        return self._standings.setdefault(key, _WinnerEntry())

    async def _build(self, task: Any, served: _LoadedTask, config: Config) -> None:
        """Meanwhile, and if this fails, the function that was built before goes on serving."""
        try:
            served.function = await offload(task.tuned, config, executor=DAEMON)
        except Exception as error:
            if served.function is None:
                raise
            _logger.warning("%s goes on with its earlier config: %s", task.name, error)
        served.built = config

    def _begin(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task of its own, so that a caller that is cancelled takes nothing from the others."""
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore


def with_a_budget(options: RunOptions) -> RunOptions:
    """In a service, a run that was given none ends sooner than it would elsewhere."""
    if all(options.get(name) is None for name in ("trials", "seconds", "early_stopping")):
        return options | {"trials": _DEFAULT_TRIALS}
    return options


async def _outcome(chore: asyncio.Task[Any] | None) -> None:
    if chore is not None:
        if not chore.done():
            await asyncio.wait([chore])
        if chore.cancelled():
            raise AiotuneError("The Engine was closed.")
        chore.result()
