"""Finds the records that cannot stand for a task's trials, but can guide its search."""

import math
from collections.abc import Sequence

from aiotune.engine.ledger import Ledger
from aiotune.jsonvalue import Config, canonical
from aiotune.records.kinship import distance
from aiotune.records.record import IMPORTED, RETRACTED, TRIAL, Record, Subject
from aiotune.tasks.task import KnobTask

_MAX_SOURCES = 4
_MAX_HINTS = 2000
_AMPLE = 32

_Source = dict[str, tuple[Config, float | None]]


class Kin:
    """Is shown records, and keeps those of each task's relatives."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self._ledgers = ledgers
        self._sources: dict[object, tuple[Subject, list[Ledger], _Source]] = {}

    def add(self, record: Record, *, offered: bool = False) -> None:
        """Records that the user has `offered` as guides need only have the same knobs."""
        subject, trial = record.subject, record.trial
        if record.kind not in (TRIAL, RETRACTED):
            return
        if (key := (subject.task, subject.variant, offered)) not in self._sources:
            related = [one for one in self._ledgers if _is_kin(one, record, offered)]
            self._sources[key] = subject, related, {}
        _, related, source = self._sources[key]
        if related:
            loss = -trial.cost if trial.cost is not None and subject.maximize else trial.cost
            source[canonical(trial.config)] = trial.config, loss
            if len(source) > 4 * _MAX_HINTS:
                self._sources[key] = subject, related, _thinned(source)

    def hand_out(self) -> None:
        latest_first = list(reversed(self._sources.values()))
        for ledger in self._ledgers:
            useful = [
                (_remoteness(ledger.subject, subject) + _scantiness(source), source)
                for subject, related, source in latest_first
                if ledger in related and any(loss is not None for _, loss in source.values())
            ]
            useful.sort(key=lambda pair: pair[0])
            ledger.hints = [[*_thinned(source).values()] for _, source in useful[:_MAX_SOURCES]]


def _is_kin(ledger: Ledger, record: Record, offered: bool) -> bool:
    mine, theirs = ledger.subject, record.subject
    if not offered and (mine.task, mine.variant) == (theirs.task, theirs.variant):
        return False  # Those are resumed.
    same_source = mine.fingerprint.get("source", 0) == theirs.fingerprint.get("source")
    if not isinstance(ledger.task, KnobTask):  # A generated config means nothing in another kernel.
        return same_source
    knobs, recorded = ledger.task.space.knobs.keys(), record.trial.config.keys()
    if mine.name == theirs.name:
        return bool(knobs & recorded)
    return knobs == recorded and (same_source or offered or IMPORTED in theirs.fingerprint)


def _remoteness(mine: Subject, theirs: Subject) -> float:
    """Another device, or another source, counts about as much as a size twice as large."""
    parts = mine.fingerprint.items()
    changed = sum(theirs.fingerprint.get(part) != value for part, value in parts) / (
        len(parts) or 1
    )
    unlike = (mine.name != theirs.name) + (mine.device != theirs.device)
    return distance(mine.workload, theirs.workload) + changed + unlike


def _scantiness(source: _Source) -> float:
    """A trial or two of a near shape are worth less than a whole search of a far one."""
    return 2 * max(math.log2(_AMPLE / len(source)), 0)


def _thinned(source: _Source) -> _Source:
    """The best, and an even sample of the rest."""
    if len(source) <= _MAX_HINTS:
        return source
    ordered = sorted(source.items(), key=lambda item: (item[1][1] is None, item[1][1] or 0))
    half = _MAX_HINTS // 2
    return dict(ordered[:half] + ordered[half :: -(-(len(ordered) - half) // half)])
