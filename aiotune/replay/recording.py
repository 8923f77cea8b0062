"""Reads one task's measured configs, from a CSV file or from records."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from aiotune.errors import InputError, did_you_mean
from aiotune.jsonvalue import show
from aiotune.records import log, table
from aiotune.records.record import REPLAY_OF, RETRACTED, TRIAL, Record, Subject
from aiotune.trial import Trial

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class Recording:
    subject: Subject
    trials: list[Trial]


def read(path: Path, task: str | None) -> Recording:
    if _holds_records(path):
        return _choose(path, _read_records(path), task)
    name = path.name.removesuffix(".gz").removesuffix(".csv") or path.name
    return Recording(Subject(name, {}, name, {}), table.read(path))


def read_all(path: Path, warn: Callable[[str], None]) -> Iterable[Record]:
    """Every record, of whichever task."""
    if _holds_records(path) or not path.exists():
        return log.read(path, warn)
    recording = read(path, None)
    return (Record(recording.subject, trial) for trial in recording.trials)


def _holds_records(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".jsonl"


def _read_records(path: Path) -> dict[str, Recording]:
    """Of each task, the variant with the most trials, since variants cannot be compared."""
    found: dict[object, Recording] = {}
    for record in log.read(path, _logger.warning):
        if record.kind in (TRIAL, RETRACTED):
            subject = record.subject
            key = subject.task, subject.variant
            found.setdefault(key, Recording(subject, [])).trials.append(record.trial)
    workloads: dict[str, set[str]] = {}
    for one in found.values():
        workloads.setdefault(one.subject.name, set()).add(one.subject.task[1])

    def label(subject: Subject) -> str:
        lone = len(workloads[subject.name]) == 1
        return subject.name if lone else f"{subject.name} ({show(subject.workload)})"

    return {label(one.subject): one for one in sorted(found.values(), key=_worth)}


def _worth(recording: Recording) -> tuple[bool, int]:
    return not recording.subject.device.startswith(REPLAY_OF), len(recording.trials)


def _choose(path: Path, recordings: dict[str, Recording], task: str | None) -> Recording:
    if not recordings:
        raise InputError(f"{path} holds no trials.")
    if task is None and len(recordings) == 1:
        (task,) = recordings
    if task not in recordings:
        problem = "several tasks." if task is None else f"no task {task!r}."
        raise InputError(
            f"{path} holds {problem}{did_you_mean(task or '', recordings)} Choose one with --task "
            f"(task=): {', '.join(map(repr, sorted(recordings)))}."
        )
    return recordings[task]
