"""Each task's trials on each device, of the version whose winner is served."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from aiotune.core.jsonvalue import canonical
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import RETRACTED, TRIAL, Record, TaskKey


@dataclass
class Current:
    versions: list[list[Record]] = field(default_factory=list)
    outdated: int = 0
    """How many trials are of other versions, whose costs cannot be compared with these."""


def current(records: Iterable[Record]) -> Current:
    standings = Leaderboard()
    trials: dict[object, dict[object, list[Record]]] = {}
    latest: dict[object, TaskKey] = {}
    for record in records:
        standings.add(record)
        subject = record.subject
        if record.kind in (TRIAL, RETRACTED):
            latest[subject.task, subject.device] = subject
            by_config = trials.setdefault((subject.task, subject.variant), {})
            tries = by_config.setdefault(canonical(record.trial.config), [])
            if record.kind == RETRACTED:
                tries.clear()
            tries.append(record)
    found = Current()
    for subject in latest.values():
        leader = standings.leader(subject)
        if leader is not None and leader.subject.device == subject.device:
            subject = leader.subject
        if by_config := trials.pop((subject.task, subject.variant), {}):
            found.versions.append([record for tries in by_config.values() for record in tries])
    found.outdated = sum(len(tries) for one in trials.values() for tries in one.values())
    return found
