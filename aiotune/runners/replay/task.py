"""`Replay`, a task whose every result is looked up in a recording, and how that is read."""

import dataclasses
import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, did_you_mean, missing_file
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial
from aiotune.process.payload import Payload
from aiotune.records.formats.detect import read_any
from aiotune.records.record import REPLAY_OF, Record, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.search.knob_space import TableSpace
from aiotune.search.protocols import SearchSpace
from aiotune.space.space import Space
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.task import KnobTask, Plan


class Replay(KnobTask):
    """The configs in a CSV file or in records, with their recorded results. Nothing is run.

    `task` chooses among the tasks in records. `optimum` is the best recorded cost.
    """

    noisy = measures_time = False

    def __init__(
        self, file: str | os.PathLike[str], *, task: str | None = None, name: str | None = None
    ) -> None:
        if not isinstance(file, str | os.PathLike):
            raise InputError(f"Replay needs the path of a CSV file or of records, not {file!r}.")
        if not (path := Path(file).expanduser()).exists():
            raise missing_file(path)
        self._recording = read_recording(path, task)
        task_key, trials = self._recording.task_key, self._recording.trials
        knobs = list(dict.fromkeys(knob for trial in trials for knob in trial.config))
        self._trials: dict[str, Trial] = {}
        for trial in trials:
            config = {knob: trial.config.get(knob) for knob in knobs}
            self._trials[canonical(config)] = dataclasses.replace(trial, config=config)
        self._configs = [trial.config for trial in self._trials.values()]
        values = {knob: _ordered(config[knob] for config in self._configs) for knob in knobs}
        space = Space(values)
        if space.size > len(self._configs):
            space = Space(values, _Recorded(frozenset(self._trials)))
        super().__init__(space, task_key.name, name=name, workload=task_key.workload)
        self.maximize, self.timed, self.flops = task_key.maximize, task_key.timed, task_key.flops
        costs = [trial.cost for trial in self._trials.values() if trial.cost is not None]
        self.optimum = (max if self.maximize else min)(costs, default=None)
        self._digest = digest([(key, trial.cost) for key, trial in self._trials.items()])

    def plan(self) -> Plan:
        device = REPLAY_OF + self._recording.task_key.device
        fingerprint, no_harness = {"source": self._digest}, Payload(b"", "", [])
        return Plan(self.name, fingerprint, no_harness, device=device, recorded=self._trials)

    def search_space(self) -> Callable[[], SearchSpace]:
        return functools.partial(TableSpace, self.space, self._configs)

    def space_digest(self) -> str:
        return self._digest

    @property
    def config_count(self) -> int:
        return len(self._configs)


@dataclasses.dataclass(frozen=True)
class Recording:
    """The outcome of each config of one version of a task."""

    task_key: TaskKey
    trials: list[Trial]


def read_recording(path: Path, task: str | None) -> Recording:
    """Read one task, from records or from any file that can be imported."""
    records = read_any(path, logging.getLogger("aiotune").warning)
    version = _choose(path, _fullest_versions(records), task)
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


@dataclasses.dataclass(frozen=True)
class _Recorded:
    """The constraint that admits only the configs in the recording."""

    keys: frozenset[str]

    def __call__(self, /, **config: Any) -> bool:
        return canonical(config) in self.keys


def _ordered(values: Iterable[Any]) -> list[Any]:
    """Numbers in rising order, so that a knob's neighbours are as they would be in a live space."""
    distinct: Config = {repr(value): value for value in values}
    try:
        return sorted(distinct.values(), key=lambda value: (value is not None, value))
    except TypeError:
        return sorted(distinct.values(), key=canonical)
