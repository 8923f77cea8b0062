"""Adds records to a folder, unless it has them already. This blocks."""

import hashlib
import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical
from aiotune.core.textfile import write_text
from aiotune.records import log
from aiotune.records.record import IMPORTED, TRIAL, Record, TaskKey

_Place = tuple[tuple[str, str], tuple[str, str]]
_RUN = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-")


class Importer:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        # Counted, since a file may hold the same failure twice.
        self._held: dict[_Place, Counter[bytes]] = defaultdict(Counter)
        if folder.is_file():
            raise InputError(f"records must be a folder, but {folder} is a file.")
        for record in log.read(folder, warn) if folder.exists() else ():
            self._held[_place(record.subject)][_identity(record)] += 1

    def add(self, records: Sequence[Record], origin: Path, *, nameless: bool) -> list[Record]:
        """Returns those that were new. A `nameless` file is known again under another name."""
        identities = [*map(_identity, records)]
        if nameless:
            wanted, fingerprint = Counter(identities), records[0].subject.variant[1]
            alike = (held for (_, (_, its)), held in self._held.items() if its == fingerprint)
            if any(wanted <= held for held in alike):
                return []
        seen: dict[_Place, Counter[bytes]] = defaultdict(Counter)
        fresh = []
        for record, identity in zip(records, identities, strict=True):
            seen[place := _place(record.subject)][identity] += 1
            if seen[place][identity] > self._held[place][identity]:
                self._held[place][identity] += 1
                fresh.append(record)
        if fresh:
            log.create_folder(self._folder)
            name = f"{_stamp(fresh[0], origin)}-imported-{secrets.token_hex(3)}.jsonl"
            write_text(self._folder / name, (record.to_line() for record in fresh))
        return fresh


def _stamp(first: Record, origin: Path) -> str:
    """Files are read in order of name, and a later version of a task is served before an earlier.

    So another tuner's results come before all of ours, and a run of ours keeps its place.
    """
    if IMPORTED in first.subject.fingerprint:
        return f"0-{log.stamp()}"
    return named[1] if (named := _RUN.match(origin.name)) else log.stamp(first.moment)


def _place(subject: TaskKey) -> _Place:
    return subject.task, subject.variant


def _identity(record: Record) -> bytes:
    """Without a trial's time, which in some formats is only that of the file."""
    trial = record.trial
    time = None if record.kind == TRIAL else round(record.time, 3)
    text = canonical([record.kind, trial.config, trial.status, trial.cost, time])
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
