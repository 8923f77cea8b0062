"""The index of a records folder, which spares reading a file again until its stamp changes.

In memory it holds the versions of tasks that each file has, so that a run reads only the files that
it needs. On disk, in the user's temporary folder, it holds a checkpoint: the stamps of the older
files and the reducer's state after them, so that `Best` reads only the files that came later.
The records folder itself is only ever read.

All of this blocks, and may be called from several threads.
"""

import contextlib
import hashlib
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.textfile import write_text
from aiotune.process.gil import yielding_gil
from aiotune.records import log
from aiotune.records.log import Warn
from aiotune.records.record import TRIAL, Record, TaskId, VersionId, without_replays
from aiotune.records.reducer import Reducer

UNCACHED_BYTES = 2 << 20
"""The latest files, up to this size, stay out of the checkpoint: a run may still add to them."""

_FINE_TICK, _COARSE_TICK = 0.05, 2.5
"""Seconds that cover a tick of a file system's clock, with and without fractions of a second."""


class IndexEntry(NamedTuple):
    """How much there is of one version of a task. The first four fields are its `VersionId`."""

    name: str
    workload: str
    device: str
    fingerprint: str
    knobs: tuple[str, ...]  # Those of its first record.
    trials: int = 0
    working: int = 0  # How many of the trials worked when they were written.

    @classmethod
    def of(cls, record: Record) -> Self:
        """The strings are interned, since a service keeps an entry for each run that it has had."""
        name, workload, device, fingerprint = map(sys.intern, record.task_key.version)
        return cls(name, workload, device, fingerprint, tuple(map(sys.intern, record.trial.config)))

    @property
    def version(self) -> VersionId:
        return self[:4]


_Entries = tuple[tuple[Any, ...], ...]
_IndexedFile = tuple[str, int, _Entries, tuple[str, ...]]
"""A file's path, stamp, entries and warnings, in plain tuples, which garbage collection skips."""


class RecordIndex:
    """Indexes one folder of records, or one file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _IndexedFile] = {}
        """By name, as of the last `read_tasks`, the oldest first. It is replaced, never changed.

        pathlib interns each name. If they were freed between calls, Python would keep rebuilding
        its table of such strings, 2 MB at a time, in memory that malloc does not give back.
        """

    def read_tasks(self, tasks: Container[TaskId], warn: Warn) -> Iterator[Record]:
        """Update the index, and yield these tasks' records. Damage in any file is reported."""
        before, after = self._files, {}
        for file, stamp in self._stamped_files():
            path, old_stamp, entries, warnings = before.get(file.name, ("", None, (), ()))
            if stamp != old_stamp or any(entry[:2] in tasks for entry in entries):
                messages: list[str] = []
                entries = yield from _scan(file, tasks, messages.append)
                path, warnings = str(file), tuple(messages)
            after[file.name] = path, stamp, entries, warnings
            for warning in warnings:
                warn(warning)
        self._files = after

    def entries(self) -> list[IndexEntry]:
        """An entry for each version, summed over the files of the last `read_tasks`."""
        totals: dict[VersionId, IndexEntry] = {}
        for _, _, entries, _ in yielding_gil(self._files.values()):
            for entry in map(IndexEntry._make, entries):
                if total := totals.get(entry.version):
                    trials, working = total.trials + entry.trials, total.working + entry.working
                    entry = total._replace(trials=trials, working=working)
                totals[entry.version] = entry
        return list(totals.values())

    def read_versions(self, versions: Container[VersionId]) -> Iterator[Record]:
        """The records of some of those versions."""
        for path, _, entries, _ in yielding_gil(self._files.values()):
            if any(entry[:4] in versions for entry in entries) and os.path.exists(path):
                records = yielding_gil(log.read(Path(path), lambda _: None))
                yield from (record for record in records if record.task_key.version in versions)

    def reduce_all(self, warn: Warn, replay_device: str | None = None) -> Reducer:
        """Every task's state, without its trials. Replays are left out, but for the one named."""
        files = log.files(self.folder)
        older = _older_files(files) if replay_device is None else []
        reducer = _reduce_older(self.folder, older, warn) if older else Reducer(keep_trials=False)
        _add_files(reducer, files[len(older) :], warn, replay_device)
        return reducer

    def stamp(self) -> int:
        """A number that changes when any of the files does."""
        return hash(tuple(stamp for _, stamp in self._stamped_files()))

    def _stamped_files(self) -> Iterator[tuple[Path, int]]:
        """Lists the folder afresh, as other processes write there too."""
        for file in yielding_gil(log.files(self.folder)):
            try:
                stamp = _stamp(file.stat())
            except OSError:  # Reading it will say why.
                stamp = 0
            yield file, stamp


def _scan(file: Path, tasks: Container[TaskId], warn: Warn) -> Generator[Record, None, _Entries]:
    """Yield these tasks' records, and return the file's entries."""
    firsts: dict[VersionId, Record] = {}
    trials, working = Counter[VersionId](), Counter[VersionId]()
    for record in yielding_gil(log.read(file, warn)):
        firsts.setdefault(version := record.task_key.version, record)
        if record.kind == TRIAL:
            trials[version] += 1
            working[version] += record.trial.cost is not None
        if record.task_key.task in tasks:
            yield record
    return tuple((*IndexEntry.of(first)[:5], trials[v], working[v]) for v, first in firsts.items())


def _stamp(status: os.stat_result) -> int:
    """Take it before reading the file, so that lines added meanwhile make it stale.

    A program can set a file's mtime back, but not its ctime.
    """
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _add_files(
    reducer: Reducer, files: Iterable[Path], warn: Warn, replay_device: str | None = None
) -> None:
    records = without_replays(log.read_files(files, warn), keep=replay_device)
    # Yielding takes time, and helps only an event loop that waits on the main thread.
    on_main_thread = threading.current_thread() is threading.main_thread()
    for record in records if on_main_thread else yielding_gil(records):
        reducer.add(record)


def _older_files(files: Sequence[Path]) -> list[Path]:
    """The files that the checkpoint should cover."""
    older, size = list(files), 0
    with contextlib.suppress(OSError):  # Reading the file will say what is wrong with it.
        while older and (size := size + older[-1].stat().st_size) <= UNCACHED_BYTES:
            older.pop()
        return older
    return []


def _reduce_older(folder: Path, files: Sequence[Path], warn: Warn) -> Reducer:
    """Carry on from the checkpoint, and save a new one if it covered fewer files."""
    stamps = _lasting_stamps(files)
    checkpoint = None if stamps is None else _load_checkpoint(folder, stamps)
    reducer, warnings, covered = checkpoint or (Reducer(keep_trials=False), [], 0)
    _add_files(reducer, files[covered:], warnings.append)
    if stamps is not None and covered < len(files):
        with contextlib.suppress(OSError, InputError, ValueError):
            body = json.dumps([_code_digest(), stamps, warnings, reducer.to_json()])
            write_text(_checkpoint_path(folder, create=True), [_checksum(body), "\n", body])
    for warning in warnings:
        warn(warning)
    return reducer


def _load_checkpoint(folder: Path, stamps: list[Any]) -> tuple[Reducer, list[str], int] | None:
    """Its state, warnings and number of files, if those files are unchanged and still the first."""
    with contextlib.suppress(OSError, InputError, ValueError):
        checksum, body = _checkpoint_path(folder, create=False).read_text("ascii").split("\n")
        if checksum == _checksum(body):
            code, covered, warnings, state = json.loads(body)
            if code == _code_digest() and covered == stamps[: len(covered)]:
                return Reducer.from_json(state), warnings, len(covered)
    return None


def _lasting_stamps(files: Sequence[Path]) -> list[Any] | None:
    """Each file's path and stamp, or None if a later change might not alter them.

    A second change within one tick of the file system's clock leaves no trace in the stamp.
    """
    with contextlib.suppress(OSError):
        for _ in range(2):
            now, statuses = time.time(), [file.stat() for file in files]
            if all(now - status.st_ctime > _tick(status) for status in statuses):
                return [
                    [str(file), _stamp(status), _digest_on_windows(file)]
                    for file, status in zip(files, statuses, strict=True)
                ]
            time.sleep(_FINE_TICK)
    return None


def _tick(status: os.stat_result) -> float:
    return _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK


def _digest_on_windows(file: Path) -> str:
    """There ctime is when a file was made, so only the content shows every change."""
    if sys.platform == "win32":
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    return ""


def _code_digest() -> str:
    """A digest of this package, since another version may read the same records differently."""
    sources = sorted(Path(__file__).parent.glob("*.py*"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checkpoint_path(folder: Path, *, create: bool) -> Path:
    return machine.user_folder(create=create) / "standings" / log.folder_digest(folder)
