"""The winners that an engine serves, and the background runs that find the missing ones.

The first call for a task looks for its winner in the records. If there is none to trust, the
task's default is served while one run tunes it. Every later call is a dictionary look-up.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config
from aiotune.engine.control import RunControl
from aiotune.engine.events import UNFINISHED
from aiotune.engine.options import Options, RunOptions, with_default_budget
from aiotune.engine.result import Result
from aiotune.engine.run import Run, RunQueue
from aiotune.engine.serving.background import (
    Background,
    ServedFunction,
    judge_stored,
    task_id_of,
    wait_for,
)
from aiotune.engine.serving.groups import GroupServing
from aiotune.engine.serving.tuning_lock import may_tune
from aiotune.process.offload import HEAVY, HEAVY_URGENT, offload
from aiotune.records.best import copy_json
from aiotune.records.index import RecordIndex
from aiotune.records.record import Record, TaskId, without_replays
from aiotune.records.reducer import Reducer
from aiotune.tasks.task import Task

_MAX_UNASKED = 100
_logger = logging.getLogger("aiotune")


@dataclass
class _WinnerEntry:
    """What is known of the winner of one name and workload."""

    config: Config | None = None
    cost: float | None = None
    next_run_at: float = 0.0
    """When a call may next start a run, by `time.monotonic`."""
    loading: asyncio.Task[bool] | None = None
    """The first look-up in the records, which concurrent callers share."""


@dataclass
class _LoadedTask:
    """What is served for one task object, whose space may differ from its namesakes'."""

    entry: _WinnerEntry
    config: Config | None
    last_checked: Config | None = None
    """The last winner that was checked against the task's space."""
    function: ServedFunction = field(default_factory=ServedFunction)


class Serving:
    """Implements `Engine.best` and `Engine.tuned`."""

    def __init__(
        self,
        index: RecordIndex | None,
        run_queue: RunQueue,
        start: Callable[..., Run],
        background: bool,
    ) -> None:
        self._index = index
        self._background_tasks: set[asyncio.Task[Any]] = set()
        tunes = bool(background) and may_tune()
        self._background = Background(index, run_queue, start, tunes, self._background_tasks)
        self._groups = GroupServing(self._background)
        self._entries: dict[TaskId, _WinnerEntry] = {}
        self._unasked: dict[TaskId, None] = {}
        """The entries that a run has made but nobody has asked for, the oldest first."""
        self._loaded: weakref.WeakKeyDictionary[Task, _LoadedTask] = weakref.WeakKeyDictionary()
        self._stored: asyncio.Task[dict[TaskId, Record]] | None = None
        """The one reading of all the winners in the records."""
        self._reread: dict[TaskId, Record] | None = None
        """Once a winner has been dropped, which `_stored` may lack: those read since."""
        run_queue.on_result = self._take_winners

    async def best(
        self, task: Task, workload: Mapping[str, Any] | None, options: RunOptions
    ) -> Config | None:
        if isinstance(task, Task) and task.workloads is not None:
            config = await self._groups.best(task, workload, options)
        elif workload is None or workload == getattr(task, "workload", workload):
            config = (await self._look_up(task, options)).config
        else:
            raise InputError(f"{task.name} has no workloads=, so it cannot serve {workload!r}.")
        return None if config is None else copy_json(config)

    async def tuned(self, task: Task, options: RunOptions) -> Callable[..., Any]:
        if not hasattr(task, "tuned"):
            raise InputError(f"Only a CKernel or a Function can be called, not {task!r}.")
        if task.workloads is not None:
            return await self._groups.tuned(task, options)
        loaded = await self._look_up(task, options)
        return await loaded.function.get(task, loaded.config, self._background)

    def stop(self) -> None:
        for background_task in self._background_tasks:
            background_task.cancel()

    async def aclose(self) -> None:
        if self._background_tasks:
            await asyncio.wait(self._background_tasks)
        self._groups.clear()
        self._entries.clear()
        self._unasked.clear()
        self._loaded.clear()
        self._stored = self._reread = None
        if self._index is not None:
            await offload(self._index.close)

    async def _look_up(self, task: Task, options: RunOptions) -> _LoadedTask:
        loaded = self._loaded.get(task) if isinstance(task, Task) else None
        loaded = loaded or await self._load(task, options)
        entry = loaded.entry
        if loaded.last_checked is not entry.config:
            loaded.last_checked = entry.config
            if entry.config is not None and task.admits(entry.config):
                loaded.config = entry.config
        if self._background.may_tune and entry.next_run_at <= time.monotonic():
            entry.next_run_at = math.inf
            self._background.spawn(self._tune_in_background(task, entry, options))
        return loaded

    async def _load(self, task: Task, options: RunOptions) -> _LoadedTask:
        """Handle the first call for a task object."""
        if not isinstance(task, Task):
            raise InputError(f"Give one task, not {task!r}.")
        Options.of(options)  # Bad options are the caller's error, not the background run's.
        entry = self._entries.setdefault(task_id_of(task), _WinnerEntry())
        self._unasked.pop(task_id_of(task), None)
        if self._index is not None and (entry.config is None or entry.loading):
            if entry.loading is None:
                stored = self._read_stored(self._index, task_id_of(task))
                entry.loading = self._background.spawn(
                    self._use_stored(task, entry, options, stored)
                )
            await wait_for(entry.loading)
        return self._loaded.setdefault(task, _LoadedTask(entry, task.default))

    def _read_stored(self, index: RecordIndex, task_id: TaskId) -> Awaitable[dict[TaskId, Record]]:
        if (known := self._reread) is not None:  # Runs have filled the index by now.
            return self._background.spawn(
                offload(_reread, index, task_id, known, executor=HEAVY_URGENT)
            )
        if self._stored is None:
            self._stored = self._background.spawn(
                offload(_read_all_winners, index, executor=HEAVY_URGENT)
            )
        return self._stored

    async def _use_stored(
        self,
        task: Task,
        entry: _WinnerEntry,
        options: RunOptions,
        winners: Awaitable[dict[TaskId, Record]],
    ) -> bool:
        """Serve the records' winner if it may be. Returns whether there is no need to tune."""
        assert self._index is not None
        winner, before = (await winners).get(task_id_of(task)), entry.config
        if winner is None:
            return False
        flags = {"can_tune": self._background.may_tune, "confirm": options.get("confirm", True)}
        work = functools.partial(judge_stored, task, winner, self._index.folder, **flags)
        trust = await offload(work, executor=HEAVY_URGENT)  # A request may be waiting.
        if trust != "ignore" and entry.config is before:  # Or a run was quicker.
            entry.config, entry.cost = winner.trial.config, winner.trial.cost
            if trust == "final":
                entry.next_run_at = math.inf
        return trust == "final"

    async def _tune_in_background(
        self, task: Task, entry: _WinnerEntry, options: RunOptions
    ) -> None:
        before, task_id = entry.config, task_id_of(task)

        async def use_stored() -> bool:
            assert self._index is not None
            winners = offload(_read_winners, self._index, {task_id}, executor=HEAVY)
            return await self._use_stored(task, entry, options, winners)

        entry.next_run_at = await self._background.tune_once(
            task_id,
            [task],
            has_changed=lambda: entry.config is not before,
            use_stored=use_stored,
            run=functools.partial(self._tune, task, options),
        )

    async def _tune(self, task: Task, options: RunOptions) -> bool:
        """Run the search, then the race if time ran out first. Returns whether it finished."""
        result = await self._background.start(task, **with_default_budget(options)).result()
        unraced = task.noisy and options.get("confirm", True) and not result[task.name].interval
        if unraced and result.reason == "seconds" and self._index is not None:
            race_only: RunOptions = {"trials": 0, "seconds": None}
            result = await self._background.start(task, **options | race_only).result()
        return result.reason not in UNFINISHED

    def _take_winners(self, control: RunControl, result: Result) -> None:
        """Take in any run's winners. A leader that was to be raced, but was not, is not one yet."""
        self._groups.take_result(control, result)
        for task in control.tasks:
            found = result[task.name, task.workload]
            to_race = task.noisy and control.options.confirm and self._index is not None
            unconfirmed = found.interval is None and (to_race or result.reason in UNFINISHED)
            if found.cost is None or unconfirmed:
                continue
            entry = self._entries.get(task_id := task_id_of(task)) or self._add_unasked(task_id)
            sign = -1 if task.maximize else 1
            # With records, a run knows all that earlier ones did. Without, it may know less.
            if self._index or entry.cost is None or sign * found.cost < sign * entry.cost:
                entry.cost, entry.next_run_at = found.cost, math.inf
                if found.config is not None and found.config != entry.config:
                    entry.config = copy_json(found.config)

    def _add_unasked(self, task_id: TaskId) -> _WinnerEntry:
        """Clients may tune any number of workloads, so older winners are left to the records."""
        if self._index is not None:
            self._unasked[task_id] = None
            if len(self._unasked) > _MAX_UNASKED:
                oldest = next(iter(self._unasked))
                del self._unasked[oldest], self._entries[oldest]
                self._stored, self._reread = None, {}
        return self._entries.setdefault(task_id, _WinnerEntry())


# What follows reads the records. It blocks, so it runs in a thread.


def _read_all_winners(index: RecordIndex) -> dict[TaskId, Record]:
    """A service must answer even if its records cannot be read."""
    try:
        if index.folder.exists():
            return _by_task(index.reduce_all(_logger.warning))
    except (AiotuneError, OSError) as error:
        _logger.warning("Serving defaults: %s", error)
    return {}


def _reread(
    index: RecordIndex, task_id: TaskId, known: dict[TaskId, Record]
) -> dict[TaskId, Record]:
    """Add the winners of all the tasks in this one's files, so that none is read for each task."""
    if task_id not in known:
        known |= _read_winners(index, index.stored_with(task_id))
    return known


def _read_winners(index: RecordIndex, tasks: set[TaskId]) -> dict[TaskId, Record]:
    """As `_read_all_winners`, for some tasks. Damage is for the run that follows to report."""
    with contextlib.suppress(AiotuneError, OSError):
        records = without_replays(index.read_tasks(tasks, lambda _: None))
        return _by_task(Reducer(records, keep_trials=False))
    return {}


def _by_task(reducer: Reducer) -> dict[TaskId, Record]:
    return {winner.task_key.task: winner for winner in reducer.winners(machine.cpu_name())}
