"""Runs on disk, in `RECORDS/runs/ID/`, which all of a service's processes share. This blocks.

`run.json` is a run's state, `events` its events and `trials` its trials, a line each. They are for
looking back; what a resumed run builds on is the records.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from aiotune.core.atomic import atomic_write
from aiotune.core.trial import Status, Trial
from aiotune.engine.events import RunFinished
from aiotune.process import filelock
from aiotune.process.gil import yielding_gil
from aiotune.web.responses import encode
from aiotune.web.summary import UNDER_WAY, Summary, conclude, recount

ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{10}")

_CHUNK = 1 << 16
_DAMAGE = (ValueError, LookupError, TypeError, RecursionError)


class RunStore:
    def __init__(self, records: Path, kept: int, mine: Container[str]) -> None:
        self._folder = records / "runs"
        self._kept = kept
        self._mine = mine
        """The runs that this process is recording."""
        self._owner = secrets.token_hex(8)
        self._lock: int | None = None

    def create(self, run: str) -> None:
        (self._folder / run).mkdir(parents=True)
        if self._lock is None:
            # The system frees it when we die, which is how others can tell that we have.
            self._lock = filelock.open_lock(self._owner_file(self._owner))
            filelock.try_lock(self._lock, exclusive=True)
        for old in self.ids()[self._kept :]:
            if old not in self._mine and not is_under_way(self.read(old)):
                shutil.rmtree(self._folder / old, ignore_errors=True)

    def close(self) -> None:
        if self._lock is not None:
            filelock.release(self._lock)
            self._lock = None
            with contextlib.suppress(OSError):
                self._owner_file(self._owner).unlink()

    def append(self, run: str, file: str, lines: Sequence[str]) -> None:
        if lines:
            with open(self._folder / run / file, "ab") as opened:
                opened.write("\n".join([*lines, ""]).encode())

    def save(self, summary: Summary) -> None:
        with atomic_write(self._folder / summary["id"] / "run.json") as temporary:
            temporary.write_text(encode({"version": 1, "owner": self._owner, "run": summary}))

    def ids(self) -> list[str]:
        """The newest first."""
        return sorted(filter(ID.fullmatch, _listing(self._folder)), reverse=True)

    def read(self, run: str) -> Summary | None:
        """None if there is no such run, or it is damaged. One whose process died is ended here."""
        try:
            owner, summary = self._load(run)
            if summary["state"] not in UNDER_WAY or self._is_recorded(run, owner):
                return summary
            with self._repairing():
                summary = self._load(run)[1]  # It may have ended since, or been repaired.
                return self._repair(summary) if summary["state"] in UNDER_WAY else summary
        except (OSError, *_DAMAGE):
            return None

    def events(self, run: str, offset: int) -> tuple[list[bytes], int]:
        """Some whole lines from a place in the file, and the place after them."""
        try:
            with open(self._folder / run / "events", "rb") as file:
                file.seek(offset)
                lines = [line for line in file.readlines(_CHUNK) if line.endswith(b"\n")]
        except OSError:
            return [], offset
        return [line[:-1] for line in lines], offset + sum(map(len, lines))

    def trials_size(self, run: str) -> int:
        with contextlib.suppress(OSError):
            return (self._folder / run / "trials").stat().st_size
        return 0

    def trials(self, summary: Summary) -> list[list[Trial]]:
        """For each of the summary's tasks."""
        found: list[dict[int, Trial]] = [{} for _ in summary["tasks"]]
        for line in yielding_gil(self._lines(summary["id"], "trials")):
            with contextlib.suppress(*_DAMAGE):
                row, place, fields = json.loads(line)
                found[row][place] = Trial(**fields | {"status": Status(fields["status"])})
        return [list(trials.values()) for trials in found]

    def ask_to_cancel(self, run: str) -> None:
        """For a run of another process."""
        (self._folder / "cancel").mkdir(exist_ok=True)
        (self._folder / "cancel" / run).touch()

    def asked_to_cancel(self) -> list[str]:
        asked = [run for run in _listing(self._folder / "cancel") if run in self._mine]
        for run in asked:
            with contextlib.suppress(OSError):
                (self._folder / "cancel" / run).unlink()
        return asked

    def _load(self, run: str) -> tuple[str, Summary]:
        if not ID.fullmatch(run):
            raise LookupError(run)
        saved = json.loads((self._folder / run / "run.json").read_bytes())
        if not saved["owner"].isalnum() or saved["run"]["id"] != run:
            raise ValueError(run)
        return saved["owner"], saved["run"]

    def _owner_file(self, owner: str) -> Path:
        return self._folder / f"{owner}.lock"

    def _is_recorded(self, run: str, owner: str) -> bool:
        if owner == self._owner:
            return run in self._mine
        try:
            lock = os.open(self._owner_file(owner), os.O_RDONLY)
        except FileNotFoundError:
            return False
        except PermissionError:  # Another user's, which we could not repair either.
            return True
        try:
            if not filelock.try_lock(lock, exclusive=False):
                return True
        finally:
            filelock.release(lock)
        with contextlib.suppress(OSError):
            self._owner_file(owner).unlink()
        return False

    @contextlib.contextmanager
    def _repairing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                lock = filelock.open_lock(self._folder / "repair.lock")
                stack.callback(filelock.release, lock)
                while not filelock.try_lock(lock, exclusive=True):
                    time.sleep(0.01)
            yield

    def _repair(self, summary: Summary) -> Summary:
        """Give it the last event that every run has, and bring its state up to its last trial."""
        run, count, size, last = summary["id"], 0, 0, b"{}"
        for last in yielding_gil(self._lines(run, "events")):
            count, size = count + 1, size + len(last)
        event = json.loads(last)
        if event.get("type") != "run_finished":
            count, elapsed = count + 1, event.get("elapsed", 0.0)
            event = RunFinished(count, elapsed, "interrupted", None).to_json()
            with contextlib.suppress(OSError), open(self._folder / run / "events", "ab") as file:
                file.truncate(size)
                file.write(f"{encode(event)}\n".encode())
        recount(summary, self.trials(summary))
        conclude(summary, event)
        with contextlib.suppress(OSError):
            self.save(summary)
        return summary

    def _lines(self, run: str, file: str) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), open(self._folder / run / file, "rb") as lines:
            yield from (line for line in lines if line.endswith(b"\n"))


def is_under_way(summary: Summary | None) -> bool:
    return summary is not None and summary["state"] in UNDER_WAY


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
