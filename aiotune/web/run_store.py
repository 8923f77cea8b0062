"""The stored runs, in `RECORDS/runs/ID/`, which all of a service's processes share. This blocks.

`run.json` is a run's summary, `events` its events and `trials` its trials, a line each. They are
only for showing a run; what a resumed run builds on is the records.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from aiotune.core.atomic import atomic_write
from aiotune.core.trial import RaceStats, Status, Trial
from aiotune.engine.events import UNFINISHED, RunFinished, to_plain_json
from aiotune.process import filelock
from aiotune.process.gil import yielding_gil
from aiotune.records.front import Front
from aiotune.records.record import TaskKey
from aiotune.ui.view_model import count_outcomes
from aiotune.web.responses import encode

Summary = dict[str, Any]  # A run's state as JSON, which `schemas.RunState` describes.

UNDER_WAY = ("queued", "running")
_CUT_SHORT = ("cancelled", "failed", "interrupted")
_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{10}")
_READ_BYTES = 1 << 16
_DAMAGE_ERRORS = (ValueError, LookupError, TypeError, RecursionError)


class RunStore:
    """Keeps the latest `history` runs. Each names its owner, the process that writes it."""

    def __init__(self, records: Path, history: int, live: Container[str]) -> None:
        self._folder = records / "runs"
        self._history = history
        self._live = live  # The runs that this process is recording.
        self._owner = secrets.token_hex(8)
        self._lock: int | None = None
        self._ended: set[str] = set()  # Runs that `of_other_processes` need not read again.
        self._read_trials = functools.lru_cache(2)(_read_trials)

    def create(self, run: str) -> None:
        (self._folder / run).mkdir(parents=True)
        if self._lock is None:
            # The system frees it when we die, which is how others can tell that we have.
            self._lock = filelock.open_lock(self._owner_file(self._owner))
            filelock.try_lock(self._lock, exclusive=True)
        for old in self.ids()[self._history :]:
            if old not in self._live and not is_under_way(self.read(old)):
                shutil.rmtree(self._folder / old, ignore_errors=True)

    def close(self) -> None:
        if self._lock is not None:
            filelock.release(self._lock)
            self._lock = None
            with contextlib.suppress(OSError):
                self._owner_file(self._owner).unlink()

    def append(self, run: str, file: str, lines: Sequence[bytes]) -> None:
        if lines:
            with open(self._folder / run / file, "ab") as opened:
                opened.write(b"\n".join([*lines, b""]))

    def save(self, summary: Summary) -> None:
        with atomic_write(self._folder / summary["id"] / "run.json") as temporary:
            temporary.write_bytes(encode({"version": 1, "owner": self._owner, "run": summary}))

    def ids(self) -> list[str]:
        """The stored runs, the newest first."""
        return sorted(filter(_ID.fullmatch, _listing(self._folder)), reverse=True)

    def of_other_processes(self) -> list[Summary]:
        """The runs that other processes have under way, and have not been asked to cancel."""
        ids = self.ids()
        unknown = [run for run in ids if run not in self._ended and run not in self._live]
        read = [summary for summary in map(self.read, yielding_gil(unknown)) if summary]
        self._ended.intersection_update(ids)
        self._ended.update(summary["id"] for summary in read if not is_under_way(summary))
        cancelled = _listing(self._folder / "cancel")
        return [run for run in read if is_under_way(run) and run["id"] not in cancelled]

    def open_admission_lock(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        return filelock.open_lock(self._folder / "admission.lock")

    def read(self, run: str) -> Summary | None:
        """None if there is no such run, or it is damaged. One whose process died is ended here."""
        try:
            owner, summary = self._load(run)
            if summary["state"] not in UNDER_WAY or self._has_owner(run, owner):
                return summary
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(OSError):
                    lock = filelock.open_lock(self._folder / "repair.lock")
                    stack.callback(filelock.release, lock)
                    while not filelock.try_lock(lock, exclusive=True):
                        time.sleep(0.01)
                summary = self._load(run)[1]  # It may have ended since, or been repaired.
                return self._repair(summary) if summary["state"] in UNDER_WAY else summary
        except (OSError, *_DAMAGE_ERRORS):
            return None

    def events(self, run: str, offset: int) -> tuple[list[bytes], int]:
        """Some whole lines of a run's events, from a byte offset, and the offset after them."""
        try:
            with open(self._folder / run / "events", "rb") as file:
                file.seek(offset)
                lines = [line for line in file.readlines(_READ_BYTES) if line.endswith(b"\n")]
        except OSError:
            return [], offset
        return [line[:-1] for line in lines], offset + sum(map(len, lines))

    def trials(self, summary: Summary) -> list[list[Trial]]:
        """The trials of each of the summary's tasks. The lists are cached, so leave them as is."""
        path, size = self._folder / summary["id"] / "trials", 0
        with contextlib.suppress(OSError):
            size = path.stat().st_size
        return self._read_trials(path, len(summary["tasks"]), size)

    def ask_to_cancel(self, run: str) -> None:
        """Leave a marker for the run's owner, which polls `asked_to_cancel`."""
        (self._folder / "cancel").mkdir(exist_ok=True)
        (self._folder / "cancel" / run).touch()

    def asked_to_cancel(self) -> list[str]:
        asked = [run for run in _listing(self._folder / "cancel") if run in self._live]
        for run in asked:
            with contextlib.suppress(OSError):
                (self._folder / "cancel" / run).unlink()
        return asked

    def _load(self, run: str) -> tuple[str, Summary]:
        if not _ID.fullmatch(run):
            raise LookupError(run)
        saved = json.loads((self._folder / run / "run.json").read_bytes())
        if not saved["owner"].isalnum() or saved["run"]["id"] != run:
            raise ValueError(run)
        return saved["owner"], saved["run"]

    def _owner_file(self, owner: str) -> Path:
        return self._folder / f"{owner}.lock"

    def _has_owner(self, run: str, owner: str) -> bool:
        if owner == self._owner:
            return run in self._live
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

    def _repair(self, summary: Summary) -> Summary:
        """End a run whose owner died: add `run_finished`, and count the trials since its save."""
        path, count, size, last = self._folder / summary["id"] / "events", 0, 0, b"{}"
        for last in yielding_gil(_whole_lines(path)):
            count, size = count + 1, size + len(last)
        event = json.loads(last)
        if event.get("type") != "run_finished":
            count, elapsed = count + 1, event.get("elapsed", 0.0)
            event = RunFinished(count, elapsed, "interrupted", None).to_json()
            with contextlib.suppress(OSError), open(path, "ab") as file:
                file.truncate(size)
                file.write(encode(event) + b"\n")
        for task, trials in zip(summary["tasks"], self.trials(summary), strict=True):
            if len(trials) > task["trials"]:
                working = [trial for trial in trials if trial.cost is not None]
                choose = max if task["maximize"] else min
                best = choose(working, key=lambda trial: trial.cost or 0, default=None)
                failures, stopped = count_outcomes(trials)
                task |= {"trials": len(trials), "failures": failures, "stopped": stopped}
                task |= leader_fields(best, None)
                key = TaskKey(task["name"], {}, "", {}, objectives=task.get("objectives", {}))
                task |= front_fields(key.objectives, Front.of(key, (), working))
        conclude(summary, event)
        with contextlib.suppress(OSError):
            self.save(summary)
        return summary


def is_under_way(summary: Summary | None) -> bool:
    return summary is not None and summary["state"] in UNDER_WAY


def conclude(summary: Summary, last: Mapping[str, Any], *, interrupted: bool = False) -> None:
    """Update a summary with its run's last event."""
    reason = last["reason"]
    state = reason if reason in _CUT_SHORT else "finished"
    summary |= {
        "state": "interrupted" if interrupted and state == "cancelled" else state,
        "reason": reason,
        "error": last["error"],
        "elapsed": last["elapsed"],
        "events": last["number"],
        "resumable": summary["request"] is not None and reason in (*_CUT_SHORT, *UNFINISHED),
    }


def leader_fields(leader: Trial | None, race: RaceStats | None) -> Any:
    """The part of a task's summary that describes its leading config."""
    fields = {
        "config": leader and leader.config,
        "cost": leader and leader.cost,
        "checked": leader.checked if leader else False,
        "metrics": leader.metrics if leader else {},
        "interval": race and race.interval,
        "tied": race.tied if race else [],
        "speedup_interval": race and race.speedup_interval,
    }
    return to_plain_json(fields)


def front_fields(objectives: Mapping[str, str], front: Front | None) -> dict[str, Any]:
    """The part of a task's summary that is empty unless it has several objectives."""
    trials = front.points() if objectives and front is not None else []
    points = [{"config": trial.config, "metrics": trial.metrics} for trial in trials]
    return {"objectives": dict(objectives), "front": points}


def _read_trials(path: Path, tasks: int, _size: int) -> list[list[Trial]]:
    """A later line replaces a retracted trial. `_size` is part of the cache's key."""
    found: list[dict[int, Trial]] = [{} for _ in range(tasks)]
    for line in yielding_gil(_whole_lines(path)):
        with contextlib.suppress(*_DAMAGE_ERRORS):
            task, position, fields = json.loads(line)
            found[task][position] = Trial(**fields | {"status": Status(fields["status"])})
    return [list(trials.values()) for trials in found]


def _whole_lines(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as lines:
        yield from (line for line in lines if line.endswith(b"\n"))


def _listing(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []
