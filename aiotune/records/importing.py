"""Adds records to a folder, unless it has them already. This blocks."""

import hashlib
import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from aiotune.core.atomic import provisional_folder
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical
from aiotune.core.textfile import write_text
from aiotune.records import log
from aiotune.records.record import IMPORTED, TRIAL, Record, VersionId

_RUN_TIMESTAMP = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-")


class Importer:
    def __init__(self, folder: Path, warn: log.Warn) -> None:
        self._folder = folder
        # Counted, since a file may hold the same failure twice.
        self._held: dict[VersionId, Counter[bytes]] = defaultdict(Counter)
        if folder.is_file():
            raise InputError(f"records must be a folder, but {folder} is a file.")
        for record in log.read(folder, warn) if folder.exists() else ():
            self._held[record.task_key.version][_identity(record)] += 1

    def add(self, records: Sequence[Record], origin: Path, *, nameless: bool) -> list[Record]:
        """Write the records that are new, and return them.

        A `nameless` file's task is named after the file, so a renamed copy is known by its trials.
        """
        identities = [*map(_identity, records)]
        if nameless:
            wanted, fingerprint = Counter(identities), records[0].task_key.version[-1]
            alike = (held for version, held in self._held.items() if version[-1] == fingerprint)
            if any(wanted <= held for held in alike):
                return []
        seen: dict[VersionId, Counter[bytes]] = defaultdict(Counter)
        new = []
        for record, identity in zip(records, identities, strict=True):
            seen[version := record.task_key.version][identity] += 1
            if seen[version][identity] > self._held[version][identity]:
                self._held[version][identity] += 1
                new.append(record)
        if new:
            name = f"{_name_prefix(new[0], origin)}-imported-{secrets.token_hex(3)}.jsonl"
            with provisional_folder(self._folder):
                log.create_folder(self._folder)
                write_text(self._folder / name, (record.to_line() for record in new))
        return new


def _name_prefix(first: Record, origin: Path) -> str:
    """Files are read in order of name, and a later version of a task is served before an earlier.

    So another tuner's results come before all of ours, and a run of ours keeps its place.
    """
    if IMPORTED in first.task_key.fingerprint:
        return f"0-{log.timestamp()}"
    return named[1] if (named := _RUN_TIMESTAMP.match(origin.name)) else log.timestamp(first.moment)


def _identity(record: Record) -> bytes:
    """A digest of a record, without a trial's time: in some formats that is only the file's."""
    trial = record.trial
    time = None if record.kind == TRIAL else round(record.time, 3)
    text = canonical([record.kind, trial.config, trial.status, trial.cost, time])
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
