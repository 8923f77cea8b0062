"""What the records hold for a task that a service asks about. All of this blocks."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import canonical
from aiotune.engine.serving.tuning_lock import TuningLock
from aiotune.records.best import leaders
from aiotune.records.index import RecordIndex
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import REPLAY_OF, Record
from aiotune.tasks.task import Task

Key = tuple[str, str]

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class StoredWinner:
    record: Record | None = None
    """What may be served."""
    final: bool = False
    """Whether there is no need to tune."""


def key_of(task: Task) -> Key:
    return task.name, canonical(task.workload)


def read_leaders(records: Path) -> dict[Key, Record]:
    """A service must answer even if its records are damaged."""
    try:
        found = leaders(records, machine.cpu_name()) if records.exists() else []
    except (AiotuneError, OSError) as error:
        _logger.warning("Serving defaults: %s", error)
        return {}
    return {record.subject.task: record for record in found}


def read_leader(inventory: RecordIndex, key: Key) -> dict[Key, Record]:
    """As `read_leaders`, for one task. Damage is for the run that follows to report."""
    standings = Leaderboard()
    with contextlib.suppress(AiotuneError):
        for record in inventory.read({key}, lambda _: None):
            if not record.subject.device.startswith(REPLAY_OF):
                standings.add(record)
        return {one.subject.task: one for one in standings.leaders(machine.cpu_name())}
    return {}


def recall(
    task: Task, leader: Record | None, records: Path, *, can_tune: bool, confirm: bool
) -> StoredWinner:
    if leader is None or not task.admits(leader.trial.config):
        return StoredWinner()
    doubtful = StoredWinner(leader if task.default is None else None)
    if leader.verdict is None and TuningLock(records, key_of(task)).is_unfinished():
        return doubtful
    if not can_tune:
        return StoredWinner(leader, final=True)
    try:
        plan = task.plan()
    except AiotuneError:  # No compiler here, perhaps, and so no way to find a better one.
        return StoredWinner(leader, final=True)
    then = leader.subject.fingerprint
    if any(plan.fingerprint.get(part) != then.get(part) for part in ("source", "flags")):
        return doubtful  # Its answers were never checked with this code.
    from_here = leader.subject.device == (plan.device or machine.cpu_name())
    unraced = confirm and task.noisy and leader.verdict is None
    return StoredWinner(leader, final=from_here and not unraced)
