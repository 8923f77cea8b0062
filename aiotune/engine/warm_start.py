"""Finds the records that cannot stand for a task's trials, but can guide its search."""

import functools
import heapq
import json
import math
from collections.abc import Iterator, Sequence

from aiotune.core.jsonvalue import Config, canonical
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.records.index import IndexEntry, RecordIndex, source_of
from aiotune.records.record import IMPORTED, RETRACTED, TRIAL, Record
from aiotune.records.workload_distance import workload_distance
from aiotune.tasks.task import KnobTask

_MAX_SOURCES = 4
_MAX_HINTS = 2000
_AMPLE = 32

_Source = dict[str, tuple[Config, float | None]]

_decode = functools.lru_cache(64)(json.loads)
"""For fingerprints, which many workloads share."""


class RelatedRecords:
    """Is shown records, and keeps those of each task's relatives."""

    def __init__(self, states: Sequence[TaskState]) -> None:
        self._states = states
        self._sources: dict[object, tuple[IndexEntry, list[TaskState], _Source]] = {}

    def add_nearest(self, inventory: RecordIndex) -> None:
        """Only these are read and held, however many workloads a service has tuned."""
        merged: dict[tuple[str, ...], IndexEntry] = {}
        for one in inventory.holdings():
            if earlier := merged.get(one.source):
                trials, working = earlier.trials + one.trials, earlier.working + one.working
                one = earlier._replace(trials=trials, working=working)
            merged[one.source] = one

        def ranked(state: TaskState) -> Iterator[tuple[float, int, IndexEntry]]:
            for age, one in enumerate(yielding_gil(reversed(merged.values()))):
                if one.working and _is_kin(state, one, offered=False):
                    yield _remoteness(state, one) + _scantiness(one.trials), age, one

        nearest = (heapq.nsmallest(_MAX_SOURCES, ranked(state)) for state in self._states)
        chosen = {one.source for some in nearest for *_, one in some}
        for record in inventory.read_sources(chosen):
            self.add(record)

    def add(self, record: Record, *, offered: bool = False) -> None:
        """Records that the user has `offered` as guides need only have the same knobs."""
        subject, trial = record.subject, record.trial
        if record.kind not in (TRIAL, RETRACTED):
            return
        if (key := (source_of(record), offered)) not in self._sources:
            holding = IndexEntry.of(record)
            related = [one for one in self._states if _is_kin(one, holding, offered)]
            self._sources[key] = holding, related, {}
        holding, related, source = self._sources[key]
        if related:
            loss = -trial.cost if trial.cost is not None and subject.maximize else trial.cost
            source[canonical(trial.config)] = trial.config, loss
            if len(source) > 4 * _MAX_HINTS:
                self._sources[key] = holding, related, _thinned(source)

    def hand_out(self) -> None:
        latest_first = list(reversed(self._sources.values()))
        for state in self._states:
            useful = [
                (_remoteness(state, holding) + _scantiness(len(source)), source)
                for holding, related, source in latest_first
                if state in related and any(loss is not None for _, loss in source.values())
            ]
            useful.sort(key=lambda pair: pair[0])
            state.hints = [[*_thinned(source).values()] for _, source in useful[:_MAX_SOURCES]]


def _is_kin(state: TaskState, theirs: IndexEntry, offered: bool) -> bool:
    mine = state.subject
    if not offered and mine.task + mine.variant == theirs.source:
        return False  # Those are resumed.
    fingerprint = _decode(theirs.fingerprint)
    same_source = mine.fingerprint.get("source", 0) == fingerprint.get("source")
    if not isinstance(state.task, KnobTask):  # A generated config means nothing in another kernel.
        return bool(same_source)
    knobs = state.task.space.knobs.keys()
    if mine.name == theirs.name:
        return not knobs.isdisjoint(theirs.knobs)
    return knobs == set(theirs.knobs) and (same_source or offered or IMPORTED in fingerprint)


def _remoteness(state: TaskState, theirs: IndexEntry) -> float:
    """Another device, or another source, counts about as much as a size twice as large."""
    mine, fingerprint = state.subject, _decode(theirs.fingerprint)
    parts = mine.fingerprint.items()
    changed = sum(fingerprint.get(part) != value for part, value in parts) / (len(parts) or 1)
    unlike = (mine.name != theirs.name) + (mine.device != theirs.device)
    return float(workload_distance(mine.workload, json.loads(theirs.workload)) + changed + unlike)


def _scantiness(trials: int) -> float:
    """A trial or two of a near shape are worth less than a whole search of a far one."""
    return 2 * max(math.log2(_AMPLE / trials), 0)


def _thinned(source: _Source) -> _Source:
    """The best, and an even sample of the rest."""
    if len(source) <= _MAX_HINTS:
        return source
    ordered = sorted(source.items(), key=lambda item: (item[1][1] is None, item[1][1] or 0))
    half = _MAX_HINTS // 2
    return dict(ordered[:half] + ordered[half :: -(-(len(ordered) - half) // half)])
