"""What a records folder knows of a decorated function. All of this blocks."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Status
from aiotune.engine.serving.tuning_lock import TuningLock
from aiotune.records.index import RecordIndex
from aiotune.records.record import TaskId, TaskKey, without_replays
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.tasks.python.call_task import CallTask
from aiotune.tasks.workloads import member_for

if TYPE_CHECKING:
    from aiotune.records.dispatch import Dispatch

_VARIANTS = 6
_logger = logging.getLogger("aiotune")


def task_id(task: CallTask) -> TaskId:
    return task.name, canonical(task.workload)


def winner(folder: Path, task: CallTask, *, any_device: bool = False) -> Config | None:
    """The winner of a finished tuning of this code and key."""
    versions = [v for v in _versions(folder, task, [task_id(task)]) if _is_finished(folder, v)]
    here = [version for version in versions if version.key.device == task.device_name]
    leaders = [v.leader for v in (here or versions if any_device else here) if v.leader]
    return max(leaders, key=lambda leader: leader.time).trial.config if leaders else None


def failures(folder: Path, task: CallTask) -> dict[str, Status]:
    """How each config that has failed with this code and key did, by its canonical text."""
    return {
        config: record.trial.status
        for version in _versions(folder, task, [task_id(task)])
        if version.key.device == task.device_name
        for config, record in version.outcomes()
        if record.trial.cost is None
    }


def dispatcher(folder: Path, task: CallTask) -> "Dispatch | None":
    """A dispatcher over the keys that have been tuned with this code, if there are any."""
    known = _read(folder, lambda index: index.reduce_all(_logger.warning))
    alike = {version.key.task for version in known if _is_alike(task, version.key)}
    versions = {
        version.key.task: version
        for version in _versions(folder, task, alike)
        if version.key.device == task.device_name and _is_finished(folder, version)
    }
    if not versions:
        return None
    # These load NumPy and XGBoost, which a program whose keys are all tuned never needs.
    from aiotune.records.dispatch_fit import fit_dispatch
    from aiotune.records.dispatch_tables import table_of

    tables = [
        table_of(v.key, (record.trial for _, record in v.outcomes()), v.leader.trial)
        for v in versions.values()
        if v.leader
    ]
    return fit_dispatch(
        tables, _VARIANTS, valid=lambda config, workload: member_for(task, workload).admits(config)
    )


def _versions(folder: Path, task: CallTask, tasks: Iterable[TaskId]) -> list[TaskVersion]:
    def reduce(index: RecordIndex) -> Reducer:
        # Damage is for the run that follows to report.
        return Reducer(without_replays(index.read_tasks({*tasks}, lambda _: None)))

    return [version for version in _read(folder, reduce) if _is_alike(task, version.key)]


def _read(folder: Path, reduce: Callable[[RecordIndex], Reducer]) -> list[TaskVersion]:
    """A call must be answered even if the records cannot be read."""
    try:
        return [*reduce(_index(folder)).versions.values()] if folder.exists() else []
    except (AiotuneError, OSError) as error:
        _logger.warning("Cannot read the records in %s: %s", folder, error)
        return []


def _is_alike(task: CallTask, key: TaskKey) -> bool:
    same_code = task.identity.items() <= key.fingerprint.items()
    return key.name == task.name and key.workload.keys() == task.workload.keys() and same_code


def _is_finished(folder: Path, version: TaskVersion) -> bool:
    if version.leader is None:
        return False
    was_raced = version.leader.race_stats is not None
    return was_raced or not TuningLock(folder, version.key.task).is_unfinished()


@functools.cache
def _index(folder: Path) -> RecordIndex:
    """All functions share a folder's index, since a user may watch only so many folders."""
    return RecordIndex(folder)


if hasattr(os, "register_at_fork"):  # A child would take the parent's news of changed files.
    os.register_at_fork(after_in_child=_index.cache_clear)
