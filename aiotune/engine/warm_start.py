"""Finds the records that cannot stand for a task's trials, but can guide its search. This blocks.

A *source* of hints is one version of a related task. Sources are ranked by a distance that is
measured in doublings of a workload's size, and each task gets the nearest few.
"""

import functools
import heapq
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from aiotune.core.jsonvalue import Config
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.records.index import IndexEntry, RecordIndex
from aiotune.records.record import IMPORTED, Record, VersionId
from aiotune.records.reducer import Reducer
from aiotune.records.workload_distance import workload_distance
from aiotune.tasks.task import KnobTask

_MAX_SOURCES, _MAX_HINTS = 4, 2000  # Sources for each task, and hints from each source.
_ENOUGH_TRIALS = 32  # A source with fewer counts as farther away. Chosen by hand.

_Hint = tuple[Config, float | None]  # A config and its loss, which is None for a failure.
_decode_fingerprint = functools.lru_cache(64)(json.loads)  # Many workloads share a fingerprint.


class _HintSource(NamedTuple):
    entry: IndexEntry
    hints: list[_Hint]
    offered: bool
    """Whether it is from the path that the user gave as `warm_start`."""


def add_hints(
    states: Sequence[TaskState], index: RecordIndex | None, offered: Iterable[Record]
) -> None:
    """Set each state's `hints`, from the run's own records and from those that the user offered."""
    own = index.read_versions(_nearest_versions(states, index)) if index else ()
    sources = [*_sources(own, offered=False), *_sources(_related(states, offered), offered=True)]
    for state in states:
        ranked = [
            (_distance(state, source.entry), source.hints)
            for source in reversed(sources)  # Among equals, the latest comes first.
            if _is_related(state, source.entry, offered=source.offered)
        ]
        ranked.sort(key=lambda pair: pair[0])
        state.hints = [list(hints) for _, hints in ranked[:_MAX_SOURCES]]


def _nearest_versions(states: Sequence[TaskState], index: RecordIndex) -> set[VersionId]:
    """Only these are read and held, however many workloads a service has tuned."""
    entries = index.entries()

    def ranked(state: TaskState) -> Iterator[tuple[float, int, VersionId]]:
        for age, entry in enumerate(yielding_gil(reversed(entries))):
            if entry.working and _is_related(state, entry, offered=False):
                yield _distance(state, entry), age, entry.version

    nearest = (heapq.nsmallest(_MAX_SOURCES, ranked(state)) for state in states)
    return {version for ranking in nearest for _, _, version in ranking}


def _related(states: Sequence[TaskState], offered: Iterable[Record]) -> Iterator[Record]:
    """Those of the offered records that some task can use."""
    wanted: dict[VersionId, bool] = {}
    for record in offered:
        if (version := record.task_key.version) not in wanted:
            entry = IndexEntry.of(record)
            wanted[version] = any(_is_related(state, entry, offered=True) for state in states)
        if wanted[version]:
            yield record


def _sources(records: Iterable[Record], *, offered: bool) -> Iterator[_HintSource]:
    """A source for each version in which something works."""
    for version in Reducer(records).versions.values():
        sign = -1 if version.key.maximize else 1
        trials = (record.trial for _, record in yielding_gil(version.outcomes()))
        hints = [(t.config, None if t.cost is None else sign * t.cost) for t in trials]
        if any(loss is not None for _, loss in hints):
            entry = IndexEntry.of(version.trials[0])._replace(trials=len(hints))
            yield _HintSource(entry, _thinned(hints), offered)


def _is_related(state: TaskState, theirs: IndexEntry, *, offered: bool) -> bool:
    """Offered and imported records need only have the same knobs."""
    ours = state.task_key
    if not offered and ours.version == theirs.version:
        return False  # Those are resumed.
    fingerprint = _decode_fingerprint(theirs.fingerprint)
    same_source = ours.fingerprint.get("source", 0) == fingerprint.get("source")
    if not isinstance(state.task, KnobTask):  # A generated config means nothing in another kernel.
        return bool(same_source)
    knobs = state.task.space.knobs.keys()
    if ours.name == theirs.name:
        return not knobs.isdisjoint(theirs.knobs)
    return knobs == set(theirs.knobs) and (same_source or offered or IMPORTED in fingerprint)


def _distance(state: TaskState, theirs: IndexEntry) -> float:
    """Another device, name or fingerprint each count about as much as a size twice as large."""
    ours, fingerprint = state.task_key, _decode_fingerprint(theirs.fingerprint)
    parts = ours.fingerprint.items()
    changed = sum(fingerprint.get(part) != value for part, value in parts) / (len(parts) or 1)
    unlike = (ours.name != theirs.name) + (ours.device != theirs.device)
    sizes = workload_distance(ours.workload, json.loads(theirs.workload))
    # A trial or two of a near shape are worth less than a whole search of a far one.
    few_trials = 2 * max(math.log2(_ENOUGH_TRIALS / theirs.trials), 0)
    return float(sizes + changed + unlike + few_trials)


def _thinned(hints: list[_Hint]) -> list[_Hint]:
    """At most `_MAX_HINTS`: half of them the best, and half an even sample of the rest."""
    if len(hints) <= _MAX_HINTS:
        return hints
    ordered = sorted(hints, key=lambda hint: (hint[1] is None, hint[1] or 0))
    half = _MAX_HINTS // 2
    step = math.ceil((len(ordered) - half) / half)
    return ordered[:half] + ordered[half::step]
