"""Reads one task's measured configs, from records or from any file that can be imported."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.trial import Trial
from aiotune.records import log
from aiotune.records.formats import detect
from aiotune.records.record import REPLAY_OF, RETRACTED, TRIAL, Record, TaskKey

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class Recording:
    subject: TaskKey
    trials: list[Trial]


def read(path: Path, task: str | None) -> Recording:
    return _choose(path, _recordings(read_all(path, _logger.warning)), task)


def read_all(path: Path, warn: Callable[[str], None]) -> Iterable[Record]:
    """Every record, of whichever task."""
    if path.is_dir() or path.suffix == ".jsonl" or not path.exists():
        return log.read(path, warn)
    source, records = detect.read(path)
    for warning in source.warnings:
        warn(warning)
    return records


def _recordings(records: Iterable[Record]) -> dict[str, Recording]:
    """Of each task, the variant with the most trials, since variants cannot be compared."""
    found: dict[object, Recording] = {}
    for record in records:
        if record.kind in (TRIAL, RETRACTED):
            subject = record.subject
            key = subject.task, subject.variant
            found.setdefault(key, Recording(subject, [])).trials.append(record.trial)
    workloads: dict[str, set[str]] = {}
    for one in found.values():
        workloads.setdefault(one.subject.name, set()).add(one.subject.task[1])

    def label(subject: TaskKey) -> str:
        lone = len(workloads[subject.name]) == 1
        return subject.name if lone else subject.label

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
