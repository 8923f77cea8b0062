"""Remembers which tasks each file of records holds, so that a run reads only what it needs.

All of this blocks, and may be called from several threads.
"""

import os
import sys
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from aiotune.process.gil import yielding_gil
from aiotune.records import log
from aiotune.records.record import TRIAL, Record

Warn = Callable[[str], None]


class IndexEntry(NamedTuple):
    """What a file has of one variant of one task. A service keeps one for each run it has had."""

    name: str
    workload: str
    device: str
    fingerprint: str
    knobs: tuple[str, ...]
    """Those of its first record."""
    trials: int = 0
    working: int = 0

    @classmethod
    def of(cls, record: Record) -> "IndexEntry":
        name, workload, device, fingerprint = map(sys.intern, source_of(record))
        knobs = tuple(map(sys.intern, record.trial.config))
        return cls(name, workload, device, fingerprint, knobs)

    @property
    def source(self) -> tuple[str, ...]:
        return self[:4]


def source_of(record: Record) -> tuple[str, ...]:
    return record.subject.task + record.subject.variant


_Contents = tuple[str, int, tuple[tuple[Any, ...], ...], tuple[str, ...]]
"""A file's path, stamp, holdings and damage; in plain tuples, which garbage collection skips."""


class RecordIndex:
    """Of one folder. Each look lists it afresh, as other processes write there too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _Contents] = {}
        """By name, as of the last look, the oldest first. It is replaced, never changed.

        pathlib interns each name. Were they let go between looks, Python would keep rebuilding its
        table of such strings, 2 MB at a time, in memory that malloc does not give back.
        """

    def read(self, tasks: Container[tuple[str, str]], warn: Warn) -> Iterator[Record]:
        """The records of these tasks, the oldest first. Damage in any file is reported."""
        before, now = self._files, {}
        for file in yielding_gil(log.files(self.folder)):
            stamp = log.state_of(path := str(file))
            _, stamp_then, holdings, damage = before.get(file.name, (path, None, (), ()))
            if stamp != stamp_then or any(one[:2] in tasks for one in holdings):
                tally, messages = _Counts(), list[str]()
                for record in yielding_gil(log.read(file, messages.append)):
                    tally.add(record)
                    if record.subject.task in tasks:
                        yield record
                holdings, damage = tally.holdings(), tuple(messages)
            now[file.name] = path, stamp, holdings, damage
            for message in damage:
                warn(message)
        self._files = now

    def holdings(self) -> Iterator[IndexEntry]:
        """As of the last `read`, the oldest first."""
        files = yielding_gil(self._files.values())
        return (IndexEntry(*one) for _, _, holdings, _ in files for one in holdings)

    def read_sources(self, sources: Container[tuple[str, ...]]) -> Iterator[Record]:
        """The records of some of those holdings."""
        for path, _, holdings, _ in yielding_gil(self._files.values()):
            if any(one[:4] in sources for one in holdings) and os.path.exists(path):
                records = yielding_gil(log.read(Path(path), lambda _: None))
                yield from (record for record in records if source_of(record) in sources)


class _Counts:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, ...], tuple[IndexEntry, list[int]]] = {}

    def add(self, record: Record) -> None:
        if (source := source_of(record)) not in self._counts:
            self._counts[source] = IndexEntry.of(record), [0, 0]
        if record.kind == TRIAL:
            counts = self._counts[source][1]
            counts[0] += 1
            counts[1] += record.trial.cost is not None

    def holdings(self) -> tuple[tuple[Any, ...], ...]:
        return tuple((*one[:5], *counts) for one, counts in self._counts.values())
