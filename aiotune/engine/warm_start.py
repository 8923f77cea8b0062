"""Finds the records that cannot stand for a task's trials, but can guide its search. This blocks.

A *source* of hints is one version of a related task. Sources are ranked by a distance that is
measured in doublings of a workload's size, and each task gets the nearest few. A joint search
gets, instead, the recorded workloads of its name as they are.
"""

import heapq
import json
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from aiotune.core.jsonvalue import Config
from aiotune.core.pareto import non_dominated
from aiotune.core.trial import Trial
from aiotune.engine.task_state import TaskState
from aiotune.engine.workload_group import RecordedWorkload
from aiotune.process.gil import yielding_gil
from aiotune.records.index import RecordIndex
from aiotune.records.neighbours import (
    ENOUGH_TRIALS,
    Group,
    IndexEntry,
    Neighbours,
    decode_fingerprint,
    groups_for,
)
from aiotune.records.record import Record, TaskKey, VersionId, loss_of
from aiotune.records.reducer import Reducer
from aiotune.records.workload_distance import workload_distance
from aiotune.tasks.knob_task import KnobTask

_MAX_SOURCES, _MAX_HINTS = 4, 2000  # Sources for each task, and hints from each source.
_MAX_RECORDED = 1000  # Workloads from the records in one joint search.
_MAX_RANK = 4  # Trials behind this many fronts all rank alike.

_Hint = tuple[Config, float | None]  # A config and its loss, which is None for a failure.


class _HintSource(NamedTuple):
    entry: IndexEntry
    hints: list[_Hint]
    key: TaskKey


def recorded_workloads(members: Sequence[TaskState], index: RecordIndex) -> list[RecordedWorkload]:
    """Other workloads of the members' name, from around each of them, with their keys and knobs."""
    first, own = members[0], {state.task_key.task for state in members}
    versions: dict[str, dict[VersionId, IndexEntry]] = {}  # By workload, the latest first.
    for state in yielding_gil(members):
        for entry in index.near([("name", first.task.name)], state.task_key.workload):
            if entry.version[:2] not in own:
                versions.setdefault(entry.workload, {})[entry.version] = entry
    wanted = []
    for workload, entries in yielding_gil(versions.items()):
        usable = [entry for entry in entries.values() if _has_a_knob_in_common(first, entry)]
        if usable and json.loads(workload).keys() == first.task.workload.keys():
            wanted.append(min(usable, key=lambda entry: _distance(first, entry)).version)
    wanted = wanted[:: math.ceil(len(wanted) / _MAX_RECORDED) or 1]
    kind = first.task.maximize, first.task.timed
    return [
        RecordedWorkload(source.key, source.hints)
        for source in _sources(index.read_versions(set(wanted))).values()
        if (source.key.maximize, source.key.timed) == kind and not source.key.objectives
    ]


def add_hints(
    states: Sequence[TaskState], index: RecordIndex | None, offered: Iterable[Record]
) -> None:
    """Set each state's `hints`, from the run's own records and from those that the user offered."""
    told = {state.task_key.version for state in states if state.joint_group}
    for group in {state.joint_group for state in states}:
        told |= {recorded.key.version for recorded in group.recorded} if group else set()
    nearest = [_nearest(state, index, told) if index else [] for state in yielding_gil(states)]
    # Only these are read and held, however many workloads a service has tuned.
    own = _sources(index.read_versions(set(chain(*nearest))) if index else ())
    others, neighbours = _sources(_related(states, offered)), Neighbours(offered=True)
    for position, source in enumerate(yielding_gil(others.values())):
        neighbours.add(source.entry, ("", position))
    for state, versions in yielding_gil(zip(states, nearest, strict=True)):
        sources = [others[version] for version in _nearest(state, neighbours)]
        sources += [own[version] for version in versions if version in own]
        sources.sort(key=lambda source: _distance(state, source.entry))
        state.hints = [list(source.hints) for source in sources[: _source_count(state)]]


def _source_count(state: TaskState) -> int:
    return 1 if state.joint_group else _MAX_SOURCES  # There, each member's source serves them all.


def _nearest(
    state: TaskState, known: RecordIndex | Neighbours, told: Container[VersionId] = ()
) -> list[VersionId]:
    """Among equals, the latest comes first. A joint search needs no hints of what it is `told`."""
    resumed = state.task_key.version if isinstance(known, RecordIndex) else None
    around = known.near(_groups(state), state.task_key.workload)
    if state.joint_group:
        around = [entry for entry in around if entry.version not in told]
    related = [e for e in around if e.version != resumed and _has_a_knob_in_common(state, e)]
    nearest = heapq.nsmallest(_source_count(state), related, key=lambda e: _distance(state, e))
    return [entry.version for entry in nearest]


def _groups(state: TaskState) -> list[Group]:
    task = state.task
    return groups_for(state.task_key, task.space.knobs if isinstance(task, KnobTask) else None)


def _has_a_knob_in_common(state: TaskState, theirs: IndexEntry) -> bool:
    task = state.task
    return not isinstance(task, KnobTask) or not task.space.knobs.keys().isdisjoint(theirs.knobs)


def _related(states: Sequence[TaskState], offered: Iterable[Record]) -> Iterator[Record]:
    """Those of the offered records that some task may use."""
    groups = {group for state in states for group in _groups(state)}
    wanted: dict[VersionId, bool] = {}
    for record in offered:
        if (version := record.task_key.version) not in wanted:
            wanted[version] = not groups.isdisjoint(IndexEntry.of(record).groups(offered=True))
        if wanted[version]:
            yield record


def _sources(records: Iterable[Record]) -> dict[VersionId, _HintSource]:
    """A source for each version in which something works."""
    sources = {}
    for version_id, version in Reducer(records).versions.items():
        trials = [record.trial for _, record in yielding_gil(version.outcomes())]
        hints = [(t.config, loss_of(t, maximize=version.key.maximize)) for t in trials]
        if version.key.objectives:
            hints = _ranked_by_front(trials, version.key)
        if any(loss is not None for _, loss in hints):
            entry = IndexEntry.of(version.trials[0])._replace(trials=len(hints))
            sources[version_id] = _HintSource(entry, _thinned(hints), version.key)
    return sources


def _ranked_by_front(trials: Sequence[Trial], key: TaskKey) -> list[_Hint]:
    """With several objectives, a hint's loss is how many fronts lie before it."""
    left = {at: key.losses(trial) for at, trial in enumerate(trials) if trial.cost is not None}
    ranks = dict.fromkeys(left, _MAX_RANK)
    for rank in yielding_gil(range(_MAX_RANK)):
        places = list(left)
        for index in non_dominated(list(left.values())):
            ranks[places[index]] = rank
            del left[places[index]]
    return [(trial.config, ranks.get(at)) for at, trial in enumerate(trials)]


def _distance(state: TaskState, theirs: IndexEntry) -> float:
    """Another device, name or fingerprint each count about as much as a size twice as large."""
    ours, fingerprint = state.task_key, decode_fingerprint(theirs.fingerprint)
    parts = ours.fingerprint.items()
    changed = sum(fingerprint.get(part) != value for part, value in parts) / (len(parts) or 1)
    unlike = (ours.name != theirs.name) + (ours.device != theirs.device)
    sizes = workload_distance(ours.workload, json.loads(theirs.workload))
    # A trial or two of a near shape are worth less than a whole search of a far one.
    few_trials = 2 * max(math.log2(ENOUGH_TRIALS / theirs.trials), 0)
    return float(sizes + changed + unlike + few_trials)


def _thinned(hints: list[_Hint]) -> list[_Hint]:
    """At most `_MAX_HINTS`: half of them the best, and half an even sample of the rest."""
    if len(hints) <= _MAX_HINTS:
        return hints
    ordered = sorted(hints, key=lambda hint: (hint[1] is None, hint[1] or 0))
    half = _MAX_HINTS // 2
    step = math.ceil((len(ordered) - half) / half)
    return ordered[:half] + ordered[half::step]
