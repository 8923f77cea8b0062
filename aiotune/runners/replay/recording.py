"""Reads one task's measured configs, from records or from any file that can be imported."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.trial import Trial
from aiotune.records.formats.detect import read_any
from aiotune.records.record import Record, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class Recording:
    """The outcome of each config of one version of a task."""

    task_key: TaskKey
    trials: list[Trial]


def read(path: Path, task: str | None) -> Recording:
    version = _choose(path, _fullest_versions(read_any(path, _logger.warning)), task)
    return Recording(version.key, [record.trial for _, record in version.outcomes()])


def _fullest_versions(records: Iterable[Record]) -> dict[str, TaskVersion]:
    """Each task's version with the most trials, since versions cannot be compared.

    A measured version comes before a replayed one. A task goes by its name alone if that is clear.
    """
    versions = [version for version in Reducer(records).versions.values() if version.trials]
    versions.sort(key=lambda version: (not version.key.is_replay, len(version.trials)))
    fullest = {version.key.task: version for version in versions}
    workloads = Counter(name for name, _ in fullest)
    return {
        name if workloads[name] == 1 else version.key.label: version
        for (name, _), version in fullest.items()
    }


def _choose(path: Path, versions: dict[str, TaskVersion], task: str | None) -> TaskVersion:
    if not versions:
        raise InputError(f"{path} holds no trials.")
    if task is None and len(versions) == 1:
        (task,) = versions
    if task not in versions:
        problem = "several tasks." if task is None else f"no task {task!r}."
        raise InputError(
            f"{path} holds {problem}{did_you_mean(task or '', versions)} Choose one with --task "
            f"(task=): {', '.join(map(repr, sorted(versions)))}."
        )
    return versions[task]
