"""Finds the records that cannot stand for a task's trials, but can guide its search. This blocks.

A *source* of hints is one version of a related task. Sources are ranked by a distance that is
measured in doublings of a workload's size, and each task gets the nearest few.
"""

import heapq
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from aiotune.core.jsonvalue import Config
from aiotune.engine.task_state import TaskState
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
from aiotune.records.record import Record, VersionId
from aiotune.records.reducer import Reducer
from aiotune.records.workload_distance import workload_distance
from aiotune.tasks.task import KnobTask

_MAX_SOURCES, _MAX_HINTS = 4, 2000  # Sources for each task, and hints from each source.

_Hint = tuple[Config, float | None]  # A config and its loss, which is None for a failure.


class _HintSource(NamedTuple):
    entry: IndexEntry
    hints: list[_Hint]


def add_hints(
    states: Sequence[TaskState], index: RecordIndex | None, offered: Iterable[Record]
) -> None:
    """Set each state's `hints`, from the run's own records and from those that the user offered."""
    nearest = [_nearest(state, index) if index else [] for state in yielding_gil(states)]
    # Only these are read and held, however many workloads a service has tuned.
    own = _sources(index.read_versions(set(chain(*nearest))) if index else ())
    others, neighbours = _sources(_related(states, offered)), Neighbours(offered=True)
    for position, source in enumerate(yielding_gil(others.values())):
        neighbours.add(source.entry, ("", position))
    for state, versions in yielding_gil(zip(states, nearest, strict=True)):
        sources = [others[version] for version in _nearest(state, neighbours)]
        sources += [own[version] for version in versions if version in own]
        sources.sort(key=lambda source: _distance(state, source.entry))
        state.hints = [list(source.hints) for source in sources[:_MAX_SOURCES]]


def _nearest(state: TaskState, known: RecordIndex | Neighbours) -> list[VersionId]:
    """Among equals, the latest comes first."""
    resumed = state.task_key.version if isinstance(known, RecordIndex) else None
    around = known.near(_groups(state), state.task_key.workload)
    related = [e for e in around if e.version != resumed and _has_a_knob_in_common(state, e)]
    nearest = heapq.nsmallest(_MAX_SOURCES, related, key=lambda entry: _distance(state, entry))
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
        sign = -1 if version.key.maximize else 1
        trials = (record.trial for _, record in yielding_gil(version.outcomes()))
        hints = [(t.config, None if t.cost is None else sign * t.cost) for t in trials]
        if any(loss is not None for _, loss in hints):
            entry = IndexEntry.of(version.trials[0])._replace(trials=len(hints))
            sources[version_id] = _HintSource(entry, _thinned(hints))
    return sources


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
