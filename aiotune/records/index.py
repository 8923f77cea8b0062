"""The index of a records folder, which spares reading a file again until its stamp changes.

In memory it holds the versions of tasks that each file has, so that a run reads only the files that
it needs. Where the folder can be watched, the other files' stamps are not even looked at.
On disk, in the user's temporary folder, it holds a checkpoint: the stamps of the older files and
the reducer's state after them, so that `Best` reads only the files that came later.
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
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.textfile import write_text
from aiotune.process.gil import yielding_gil
from aiotune.records import log
from aiotune.records.folder_watch import FolderWatch
from aiotune.records.log import Warn
from aiotune.records.neighbours import Group, IndexEntry, Neighbours
from aiotune.records.record import TRIAL, Record, TaskId, VersionId, without_replays
from aiotune.records.reducer import Reducer

UNCACHED_BYTES = 2 << 20
"""The latest files, up to this size, stay out of the checkpoint: a run may still add to them."""

_FINE_TICK, _COARSE_TICK = 0.05, 2.5
"""Seconds that cover a tick of a file system's clock, with and without fractions of a second."""


_Entries = tuple[tuple[Any, ...], ...]  # Each is an `IndexEntry`, then its position in its file.
_IndexedFile = tuple[str, int, tuple[TaskId, ...]]
"""A file's path, stamp and tasks, in plain tuples, which garbage collection skips."""


class RecordIndex:
    """Indexes one folder of records, or one file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._watch = FolderWatch(folder)
        self._lock = threading.Lock()
        self._files: dict[str, _IndexedFile] = {}
        """By name, as of the last `read_tasks`.

        pathlib interns each name. If they were freed between calls, Python would keep rebuilding
        its table of such strings, 2 MB at a time, in memory that malloc does not give back.
        """
        self._entries: dict[TaskId, dict[str, _Entries]] = {}  # By task, then by file.
        self._warnings: dict[str, list[str]] = {}  # Of each damaged file.
        self._neighbours = Neighbours()
        self._unranked: set[VersionId] = set()  # Those that are out of date in `_neighbours`.
        self._unwatched: set[str] = set()  # Links and spill files, which change out of sight.
        self._complete = False  # False after a failed update, which has used up the watch's news.

    def close(self) -> None:
        self._watch.close()

    def read_tasks(self, tasks: Collection[TaskId], warn: Warn) -> Iterator[Record]:
        """Update the index, and yield these tasks' records. Damage in any file is reported."""
        with self._lock:
            just_read, paths = self._update(tasks), self._paths(tasks)
            warnings = [line for name in sorted(self._warnings) for line in self._warnings[name]]
        for warning in warnings:
            warn(warning)
        for path in paths:
            records = just_read.pop(path.name, None) or _read_quietly(path)
            yield from (record for record in yielding_gil(records) if record.task_key.task in tasks)

    def stored_with(self, task: TaskId) -> set[TaskId]:
        """The task, and the others in its files as of the last `read_tasks`."""
        with self._lock:
            return {task}.union(*(self._files[name][2] for name in self._entries.get(task, ())))

    def near(self, groups: Iterable[Group], workload: Any) -> list[IndexEntry]:
        """As `Neighbours.near`, with each version summed over the last `read_tasks`'s files."""
        with self._lock:
            for version in yielding_gil(self._unranked):
                self._neighbours.discard(version)
                files = self._entries.get(version[:2], {}).items()
                parts = [(name, e) for name, entries in files for e in entries if e[:4] == version]
                if working := sum(entry[6] for _, entry in parts):
                    (name, first), trials = min(parts), sum(entry[5] for _, entry in parts)
                    total = IndexEntry._make((*first[:5], trials, working))
                    self._neighbours.add(total, (name, first[7]))
            self._unranked.clear()
            return self._neighbours.near(groups, workload)

    def read_versions(self, versions: Collection[VersionId]) -> Iterator[Record]:
        """The records of some of those versions."""
        with self._lock:
            paths = self._paths({version[:2] for version in versions}, versions)
        for path in paths:
            records = yielding_gil(_read_quietly(path))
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

    def _paths(
        self, tasks: Iterable[TaskId], versions: Collection[VersionId] | None = None
    ) -> list[Path]:
        """The files that hold these tasks, or these versions of them, the oldest first."""
        names = {
            name
            for task in tasks
            for name, entries in self._entries.get(task, {}).items()
            if versions is None or any(entry[:4] in versions for entry in entries)
        }
        return [Path(self._files[name][0]) for name in sorted(names)]

    def _update(self, tasks: Collection[TaskId]) -> dict[str, list[Record]]:
        """Index the files that have changed. Returns these tasks' records in them, by file."""
        changed, among, just_read = self._watch.changes(), None, {}
        if changed is not None and self._complete:
            # A compressed file counts only while the plain one is missing.
            plain = {name.removesuffix(".gz") for name in changed | self._unwatched}
            among = plain | {f"{name}.gz" for name in plain}
        self._complete = False
        present = {file.name: (file, stamp) for file, stamp in self._stamped_files(among)}
        for name in (self._files.keys() if among is None else among) - present.keys():
            self._forget(name)
        for name, (file, stamp) in yielding_gil(present.items()):
            if name in (changed or ()) or self._files.get(name, ())[:2] != (str(file), stamp):
                self._forget(name)
                just_read[name] = self._scan(file, stamp, tasks)
        self._complete = True
        return just_read

    def _scan(self, file: Path, stamp: int, tasks: Collection[TaskId]) -> list[Record]:
        """Index a file, and return these tasks' records."""
        firsts: dict[VersionId, Record] = {}
        trials, working = Counter[VersionId](), Counter[VersionId]()
        wanted, warnings, by_task = [], list[str](), dict[TaskId, _Entries]()
        for record in yielding_gil(log.read(file, warnings.append)):
            firsts.setdefault(version := record.task_key.version, record)
            if record.kind == TRIAL:
                trials[version] += 1
                working[version] += record.trial.cost is not None
            if record.task_key.task in tasks:
                wanted.append(record)
        for position, (version, first) in enumerate(firsts.items()):
            entry = *IndexEntry.of(first)[:5], trials[version], working[version], position
            by_task[entry[:2]] = *by_task.get(entry[:2], ()), entry
            self._unranked.add(entry[:4])
        for task, entries in by_task.items():
            self._entries.setdefault(task, {})[file.name] = entries
        self._files[file.name] = str(file), stamp, tuple(by_task)
        if warnings:
            self._warnings[file.name] = warnings
        with contextlib.suppress(OSError):
            if file.parent != self.folder or file.is_symlink() or file.stat().st_nlink > 1:
                self._unwatched.add(file.name)
        return wanted

    def _forget(self, name: str) -> None:
        _, _, tasks = self._files.pop(name, ("", 0, ()))
        for task in tasks:
            self._unranked.update(entry[:4] for entry in self._entries[task].pop(name))
            if not self._entries[task]:
                del self._entries[task]
        self._warnings.pop(name, None)
        if name in self._unwatched and not os.path.islink(self.folder / name):
            self._unwatched.remove(name)  # But the target of a link may come back.

    def _stamped_files(self, among: Iterable[str] | None = None) -> Iterator[tuple[Path, int]]:
        """Looks afresh, as other processes write there too."""
        for file in yielding_gil(log.files(self.folder, among)):
            try:
                stamp = _stamp(file.stat())
            except OSError:  # Reading it will say why.
                stamp = 0
            yield file, stamp


def _read_quietly(file: Path) -> Iterable[Record]:
    """The index has its warnings already. It may have been removed since it was indexed."""
    return log.read(file, lambda _: None) if file.exists() else ()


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
