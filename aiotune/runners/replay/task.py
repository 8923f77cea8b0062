"""`Replay`, a task whose every result is looked up in a recording, and how that is read."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, did_you_mean, missing_file
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Status, Trial
from aiotune.measure.scoring import OUTSIDE_LIMIT
from aiotune.process.payload import Payload
from aiotune.records.formats.detect import read_any
from aiotune.records.record import REPLAY_OF, TaskId, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.search.knob_space import TableSpace
from aiotune.search.protocols import SearchSpace
from aiotune.space.expression import FormulaLike
from aiotune.space.space import Space, bind_space
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.rescoring import Rescorer
from aiotune.tasks.task import Plan, Task
from aiotune.tasks.workloads import AmountLike, read_workloads

_MAX_LISTED = 12  # Names in an error.


class Replay(KnobTask):
    """The configs in a CSV file or in records, with their recorded results. Nothing is run.

    `task` chooses among the tasks in records. If that has several workloads, so has the replay:
    all, or those of `workloads`. `optimum` is the best recorded cost of one workload.
    `objective`, `objectives`, `limits` and `maximize` judge the recorded metrics anew.
    """

    noisy = measures_time = False
    optimum: float | None = None

    def __init__(
        self,
        file: str | os.PathLike[str],
        *,
        task: str | None = None,
        name: str | None = None,
        workloads: Iterable[Mapping[str, Any]] | None = None,
        weight: AmountLike | None = None,
        objective: FormulaLike | None = None,
        objectives: Mapping[str, str] | None = None,
        limits: FormulaLike | Iterable[FormulaLike] | None = None,
        maximize: bool = False,
    ) -> None:
        if not isinstance(file, str | os.PathLike):
            raise InputError(f"Replay needs the path of a CSV file or of records, not {file!r}.")
        if not (path := Path(file).expanduser()).exists():
            raise missing_file(path)
        recordings = read_recordings(path, task)
        first = recordings[0].task_key
        self._recordings = {canonical(each.task_key.workload): each for each in recordings}
        listed = [recording.task_key.workload for recording in recordings]
        if workloads is not None:
            listed = read_workloads(first.name, workloads)
        trials = [trial for workload in listed for trial in self._recording(workload).trials]
        knobs = dict.fromkeys(knob for trial in trials for knob in trial.config)
        self._values = {knob: _ordered(each.config.get(knob) for each in trials) for knob in knobs}
        self._has_own_weight, self._constraints = weight is not None, first.constraints
        is_group = workloads is not None or len(listed) > 1
        options: Any = {"workloads": listed} if is_group else {"workload": first.workload}
        options |= {} if weight is None else {"weight": weight}
        if maximize and objective is None and objectives is None:
            raise InputError(
                "maximize needs an objective=, since a recorded cost has its direction."
            )
        if objective is None and objectives is None:
            objectives = dict(first.objectives) or None
        options |= {"objective": objective, "objectives": objectives, "limits": limits}
        super().__init__(Space(self._values), first.name, name=name, maximize=maximize, **options)
        self._judges_limits, self._recorded_cost = limits is not None, _cost_name(first, trials)
        if self._scoring:
            metrics = (metric for trial in trials for metric in trial.metrics)
            self._scoring.require_names(dict.fromkeys([self._recorded_cost, *metrics, *knobs]))
        if self._scoring.objective is None:
            self.maximize, self.timed = first.maximize, first.timed
        else:
            self.timed = first.timed and self._scoring.objective.label == "time"
        self._load(None if is_group else recordings[0])

    def _bind(self) -> None:
        Task._bind(self)
        self._bind_scoring()
        recording = self._recordings.get(canonical(self.workload))
        self._load(recording)
        if recording is None:  # Only the recorded constraints can say what would be valid there.
            space = Space(self._values, self._constraints or ())
            self.space = bind_space(space, self._entries)
        elif not self._has_own_weight:
            self.weight = recording.task_key.weight

    def _load(self, recording: "Recording | None") -> None:
        """Take one workload's trials, with the knobs and values that all workloads have."""
        self._trials: dict[str, Trial] = {}
        for trial in recording.trials if recording else ():
            config = {knob: trial.config.get(knob) for knob in self._values}
            self._trials[canonical(config)] = self._judge(dataclasses.replace(trial, config=config))
        self._configs = [trial.config for trial in self._trials.values()]
        if recording is not None:
            self.flops = recording.task_key.flops
            if self.space.size > len(self._configs):
                self.space = Space(self._values, _Recorded(frozenset(self._trials)))
        costs = [trial.cost for trial in self._trials.values() if trial.cost is not None]
        self.optimum = (max if self.maximize else min)(costs, default=None)
        outcomes: list[Any] = [(key, trial.cost) for key, trial in self._trials.items()]
        if self._scoring:
            outcomes.append([trial.metrics for trial in self._trials.values()])
        self._digest = digest(outcomes)

    def _judge(self, trial: Trial) -> Trial:
        """A recorded trial under this task's scoring. Without `limits`, the recorded ones hold."""
        is_outside = (trial.error or "").startswith(OUTSIDE_LIMIT) and self._judges_limits
        if not self._scoring or (trial.cost is None and not is_outside):
            return trial
        cost = {} if trial.cost is None else {self._recorded_cost: trial.cost}
        trial, rescorer = dataclasses.replace(trial, metrics=cost | trial.metrics), Rescorer(self)
        lacking = Trial(
            trial.config, Status.RUN_ERROR, error="its record lacks a metric that is read"
        )
        judged = rescorer.rescore(trial, {}, checked=False)
        return judged or dataclasses.replace(lacking, seconds=trial.seconds)

    def _cost_metric(self, reported: Collection[str]) -> str:
        return self._recorded_cost

    def _recording(self, workload: Mapping[str, Any]) -> "Recording":
        if (recording := self._recordings.get(canonical(workload))) is None:
            some = _listing(
                f"({show(each.task_key.workload)})" for each in self._recordings.values()
            )
            raise InputError(f"No trial is recorded for ({show(workload)}), only for {some}.")
        return recording

    def workload_constraints(self) -> tuple[str, ...] | None:
        return self._constraints

    def plan(self) -> Plan:
        device = REPLAY_OF + self._recording(self.workload).task_key.device
        fingerprint, no_harness = (
            {"source": self._digest, **self._scoring_fingerprint()},
            Payload(b"", "", []),
        )
        return self._plan(fingerprint, no_harness, device=device, recorded=self._trials)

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


def read_recordings(path: Path, task: str | None) -> list[Recording]:
    """Read each workload of one task, from records or from any file that can be imported."""
    records = read_any(path, logging.getLogger("aiotune").warning)
    reducer = Reducer(records)
    current = set(reducer.current_versions())
    versions = [version for version in reducer.versions.values() if version.trials]
    versions.sort(key=current.__contains__)
    return [
        Recording(version.key, [record.trial for _, record in version.outcomes()])
        for version in _fullest(_choose(path, versions, task))
    ]


def _cost_name(key: TaskKey, trials: Sequence[Trial]) -> str:
    """The metric that a recording's cost is, or else what formulas may call that cost."""
    working = [trial for trial in trials if trial.cost is not None]
    for name in working[0].metrics if working and not key.timed else ():
        if all(trial.metrics.get(name) == trial.cost for trial in working):
            return name
    return "time" if key.timed else "cost"


def _choose(path: Path, versions: Sequence[TaskVersion], task: str | None) -> list[TaskVersion]:
    """The versions with a name, or with the label of one workload."""
    names = sorted({version.key.name for version in versions})
    if not names:
        raise InputError(f"{path} holds no trials.")
    if task is None and len(names) == 1:
        (task,) = names
    chosen = [version for version in versions if version.key.name == task]
    if not (chosen := chosen or [version for version in versions if version.key.label == task]):
        problem = "several tasks." if task is None else f"no task {task!r}."
        hint = did_you_mean(task or "", [*names, *(version.key.label for version in versions)])
        raise InputError(
            f"{path} holds {problem}{hint} Choose one with --task (task=): "
            f"{_listing(map(repr, names))}."
        )
    if len({frozenset(version.key.workload) for version in chosen}) > 1:
        labels = sorted({version.key.label for version in chosen})
        if alone := [version for version in chosen if not version.key.workload]:
            return alone  # Its label is its name.
        raise InputError(
            f"The workloads of {task} in {path} have unlike keys. Choose one with --task (task=): "
            f"{_listing(map(repr, labels))}."
        )
    return chosen


def _fullest(versions: Sequence[TaskVersion]) -> list[TaskVersion]:
    """Each workload's version with the most trials, since versions cannot be compared.

    All are of the device and the kind of cost with the most trials. A measured version comes before
    a replayed one. The last of equals is taken, as versions that differ in scoring share trials.
    """
    kinds: dict[tuple[object, ...], dict[TaskId, TaskVersion]] = {}
    for version in versions:
        key = version.key
        kind = key.device, key.maximize, key.timed
        fullest = kinds[kind] = kinds.pop(kind, {})
        if key.task not in fullest or len(version.trials) >= len(fullest[key.task].trials):
            fullest[key.task] = version

    def rank(kind: list[TaskVersion]) -> tuple[bool, int]:
        return not kind[0].key.is_replay, sum(len(version.trials) for version in kind)

    return max((list(fullest.values()) for fullest in reversed(kinds.values())), key=rank)


def _listing(items: Iterable[str]) -> str:
    listed = list(items)
    more = f" and {len(listed) - _MAX_LISTED:,} more" if len(listed) > _MAX_LISTED else ""
    return ", ".join(listed[:_MAX_LISTED]) + more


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
