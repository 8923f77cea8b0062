"""Serves tasks that have `workloads`: from the records, or from one background run for them all."""

import asyncio
import contextlib
import functools
import logging
import math
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.engine.control import RunControl
from aiotune.engine.events import UNFINISHED
from aiotune.engine.options import Options, RunOptions, with_default_budget
from aiotune.engine.result import Result
from aiotune.engine.serving.background import (
    Background,
    ServedFunction,
    judge_stored,
    task_id_of,
    wait_for,
)
from aiotune.engine.serving.group_choice import GroupChoice, Tuned, fit
from aiotune.engine.serving.tuning_lock import TuningLock
from aiotune.process.offload import HEAVY, HEAVY_URGENT, offload
from aiotune.records.dispatch_tables import table_of
from aiotune.records.index import RecordIndex
from aiotune.records.record import TaskId, without_replays
from aiotune.records.reducer import Reducer
from aiotune.tasks.task import Task
from aiotune.tasks.workloads import members, parent_of

if TYPE_CHECKING:
    from aiotune.records.dispatch_tables import Table

_TRIALS_PER_WORKLOAD = 10  # In a run that was given no budget.
_logger = logging.getLogger("aiotune")


@dataclass
class _GroupEntry:
    """What is known of one name with one list of workloads."""

    tuned: Tuned = field(default_factory=Tuned)
    tables: "list[Table] | None" = None
    """A run's trials, until a caller asks and a dispatcher is fitted to them."""
    next_run_at: float = 0.0
    loading: asyncio.Task[Any] | None = None
    """The first look-up in the records, or the first fit, which concurrent callers share."""


@dataclass
class _LoadedGroup:
    """What is served for one task object."""

    entry: _GroupEntry
    choice: GroupChoice
    function: ServedFunction = field(default_factory=ServedFunction)


class GroupServing:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._entries: dict[TaskId, _GroupEntry] = {}
        self._loaded: weakref.WeakKeyDictionary[Task, _LoadedGroup] = weakref.WeakKeyDictionary()

    async def best(
        self, task: Task, workload: Mapping[str, Any] | None, options: RunOptions
    ) -> Config | None:
        assert task.workloads is not None
        if workload is None and len(task.workloads) > 1:
            raise InputError(
                f"{task.name} has {len(task.workloads):,} workloads. Say which, as in "
                f"engine.best(task, {task.workloads[0]!r}), or use engine.tuned(task)."
            )
        loaded = await self._look_up(task, options)
        return loaded.choice.best(task.workloads[0] if workload is None else workload)

    async def tuned(self, task: Task, options: RunOptions) -> Callable[..., Any]:
        loaded = await self._look_up(task, options)
        choice = loaded.choice if loaded.choice.configs else None
        return await loaded.function.get(task, choice, self._background)

    def take_result(self, control: RunControl, result: Result) -> None:
        """Take in any finished run. With records, those keep what nobody has asked for yet."""
        if result.reason in UNFINISHED:
            return
        for parent in dict.fromkeys(map(parent_of, control.tasks)):
            if parent.workloads is None:
                continue
            group = _group_id(parent)
            if self._background.index is None or group in self._entries:
                results = (result[parent.name, workload] for workload in parent.workloads)
                entry = self._entries.setdefault(group, _GroupEntry())
                entry.tables = [
                    table_of(found._subject, found.trials, found._winner)
                    for found in results
                    if found._subject
                ]
                entry.next_run_at = math.inf

    def clear(self) -> None:
        self._entries.clear()
        self._loaded.clear()

    async def _look_up(self, task: Task, options: RunOptions) -> _LoadedGroup:
        background, loaded = self._background, self._loaded.get(task)
        if loaded is None:
            Options.of(options)  # Bad options are the caller's error, not the background run's.
            entry = self._entries.setdefault(_group_id(task), _GroupEntry())
            if entry.loading is None:
                first = (
                    self._use_run(task, entry) if entry.tables else self._use_stored(task, entry)
                )
                entry.loading = background.spawn(first)
            await wait_for(entry.loading)
            choice = GroupChoice(task, entry.tuned)
            loaded = self._loaded.setdefault(task, _LoadedGroup(entry, choice))
        entry = loaded.entry
        if entry.tables is not None:
            background.spawn(self._use_run(task, entry))
        if loaded.choice.tuned is not entry.tuned:
            loaded.choice = GroupChoice(task, entry.tuned)
        if background.may_tune and entry.next_run_at <= time.monotonic():
            entry.next_run_at = math.inf
            background.spawn(self._tune_in_background(task, entry, options))
        return loaded

    async def _use_run(self, task: Task, entry: _GroupEntry) -> None:
        tables, entry.tables = entry.tables, None
        if tables:
            try:
                entry.tuned = await offload(fit, task, tables, executor=HEAVY)
            except AiotuneError as error:
                _logger.warning("%s goes on with its earlier configs: %s", task.name, error)

    async def _use_stored(self, task: Task, entry: _GroupEntry) -> bool:
        """Serve what the records have. Returns whether there is no need to tune."""
        if (index := self._background.index) is None:
            return False
        before, can_tune = entry.tuned, self._background.may_tune
        tuned, is_final = await offload(_read_stored, index, task, can_tune, executor=HEAVY_URGENT)
        if tuned.dispatch is not None and entry.tuned is before:  # Or a run was quicker.
            entry.tuned = tuned
        if is_final:
            entry.next_run_at = math.inf
        return is_final

    async def _tune_in_background(
        self, task: Task, entry: _GroupEntry, options: RunOptions
    ) -> None:
        background, before = self._background, entry.tuned
        listed = await offload(members, task)

        async def run() -> bool:
            budget = with_default_budget(options)
            if budget is not options:
                trials = max(budget["trials"] or 0, _TRIALS_PER_WORKLOAD * len(listed))
                budget = budget | {"trials": trials}
            return (await background.start(task, **budget).result()).reason not in UNFINISHED

        entry.next_run_at = await background.tune_once(
            _group_id(task),
            listed,
            has_changed=lambda: entry.tables is not None or entry.tuned is not before,
            use_stored=functools.partial(self._use_stored, task, entry),
            run=run,
        )
        await self._use_run(task, entry)


def _group_id(task: Task) -> TaskId:
    return task.name, canonical(task.workloads)


def _read_stored(index: RecordIndex, task: Task, can_tune: bool) -> tuple[Tuned, bool]:
    """What the records have of a task, and whether that is all it needs. It blocks."""
    listed, device, tables, trusts = members(task), machine.cpu_name(), [], []
    with contextlib.suppress(AiotuneError, OSError):  # Damage is for the run to report.
        records = index.read_tasks({*map(task_id_of, listed)}, lambda _: None)
        reducer = Reducer(without_replays(records))
        failed = {version.key.task for version in reducer.versions.values() if version.trials}
        for member in listed:
            if (winner := reducer.winner(task_id_of(member), device)) is None:
                trusts.append("final" if task_id_of(member) in failed else "ignore")
                continue
            # A run races a workload only if that may change its winner, so no race is asked for.
            trusts.append(
                judge_stored(member, winner, index.folder, can_tune=can_tune, confirm=False)
            )
            if trusts[-1] != "ignore":
                version = reducer.versions[winner.task_key.version]
                trials = (record.trial for _, record in version.outcomes())
                admitted = [trial for trial in trials if member.admits(trial.config)]
                tables.append(table_of(version.key, admitted, winner.trial))
        tuned = fit(task, tables)
        was_cut_short = TuningLock(index.folder, _group_id(task)).is_unfinished()
        return tuned, bool(tables) and {*trusts} == {"final"} and not was_cut_short
    return Tuned(), False
