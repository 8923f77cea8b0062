"""Follows one of this process's runs: writes it down, and then lets readers have it."""

import asyncio
import collections
import logging
import operator
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from aiotune.core.trial import Trial
from aiotune.engine.events import Event, Notice, to_plain_json
from aiotune.engine.run import Run
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.tasks.task import Task
from aiotune.web.responses import encode
from aiotune.web.run_store import RunStore
from aiotune.web.sse import Feed, frame
from aiotune.web.summary import Summary, conclude, standing

_GATHER_SECONDS = 0.02
_SAVE_SECONDS = 1.0
_NOTICES_SHOWN = 20
_AT_ONCE = 2000
_logger = logging.getLogger("aiotune")


@dataclass
class _Row:
    """One task on one model of device."""

    task: Task
    ledger: TaskState | None = None
    trials: list[Trial] = field(default_factory=list)
    failures: int = 0


class Recorder:
    def __init__(self, run_id: str, run: Run, options: dict[str, Any]) -> None:
        assert run._job is not None
        self.id, self.run, self._job = run_id, run, run._job
        self.options = options
        self.request: dict[str, Any] | None = None
        self.resumes: str | None = None
        self.over_http = False
        self.feed = Feed()
        self.listed = asyncio.Event()
        """Set once a restart would find it."""
        self.ended = asyncio.Event()
        self.is_saved = True
        self._created = time.time()
        self._notices: collections.deque[str] = collections.deque(maxlen=_NOTICES_SHOWN)
        self._last: dict[str, Any] | None = None
        self._rows = [_Row(task) for task in self._job.tasks]
        self._ledgers_placed = 0

    def trials(self) -> list[list[Trial]]:
        """For each of the summary's tasks."""
        return [row.trials for row in self._current_rows()]

    def summary(self) -> Summary:
        summary = {
            "id": self.id,
            "state": "queued" if self.run._queued else "running",
            "reason": None,
            "error": None,
            "created": self._created,
            "elapsed": self._job.events.elapsed,
            "events": len(self.feed.frames),
            "resumes": self.resumes,
            "resumable": False,
            "request": self.request,
            "options": self.options,
            "notices": [*self._notices],
            "tasks": [
                standing(row.task, row.ledger, len(row.trials), row.failures)
                for row in self._current_rows()
            ],
        }
        if self._last is not None and self.feed.closed:
            conclude(summary, self._last, interrupted=self.run._interrupted)
        return summary

    async def record(
        self,
        archive: RunStore,
        in_thread: Callable[..., Awaitable[Any]],
        count: Callable[[Sequence[Event]], None],
    ) -> None:
        """An event is written before it is sent, so that its number holds after a kill."""
        log, saved_at, rows_saved, stale = self._job.events, 0.0, 0, True
        await in_thread(self._guarded, archive.create, self.id)
        while not self.feed.closed:
            done = len(self.feed.frames)
            events = log.between(done, done + _AT_ONCE)
            last = log.finished and not log.between(done + len(events), done + len(events) + 1)
            self._notices.extend(one.message for one in events if isinstance(one, Notice))
            trials, summary = self._new_trials(last=last), None
            stale |= bool(events)
            grown, rows_saved = len(self._rows) > rows_saved, len(self._rows)
            if last or grown or (stale and time.monotonic() > saved_at + _SAVE_SECONDS):
                summary, saved_at, stale = self.summary(), time.monotonic(), False
                summary["events"] += len(events)
                if last:
                    self._last = events[-1].to_json()
                    conclude(summary, self._last, interrupted=self.run._interrupted)
            frames = await in_thread(self._write, archive, events, trials, summary)
            self.feed.publish(frames, last=last)
            self.listed.set()
            count(events)
            if not log.finished:
                await asyncio.sleep(_GATHER_SECONDS)
                with anyio.move_on_after(_SAVE_SECONDS if stale else None):
                    await log.after(len(self.feed.frames))

    def _current_rows(self) -> list[_Row]:
        """A cluster's further models of device get rows at the end, so that none ever moves."""
        if new := self._job.states[self._ledgers_placed :]:
            self._ledgers_placed += len(new)
            vacant = {row.task.name: row for row in self._rows if row.ledger is None}
            for ledger in new:
                if row := vacant.pop(ledger.task.name, None):
                    row.ledger = ledger
                else:
                    self._rows.append(_Row(ledger.task, ledger))
        return self._rows

    def _new_trials(self, *, last: bool) -> list[tuple[int, int, list[Trial]]]:
        """For each row, a place in its list and the trials from there on."""
        news = []
        for at, row in enumerate(self._current_rows()):
            taken, measured = row.trials, row.ledger.trials if row.ledger else []
            if last and not all(map(operator.is_, taken, measured)):  # Some were retracted.
                start = [*map(operator.is_, taken, measured)].index(False)
                row.failures -= sum(trial.cost is None for trial in taken[start:])
                del taken[start:]
            if trials := measured[len(taken) :]:
                news.append((at, len(taken), trials))
                taken += trials
                row.failures += sum(trial.cost is None for trial in trials)
        return news

    def _write(
        self,
        archive: RunStore,
        events: Sequence[Event],
        trials: Sequence[tuple[int, int, list[Trial]]],
        summary: Summary | None,
    ) -> list[bytes]:
        lines = [encode(event.to_json()) for event in yielding_gil(events)]
        rows = [
            encode([row, place, to_plain_json(trial)])
            for row, start, some in trials
            for place, trial in enumerate(yielding_gil(some), start)
        ]
        self._guarded(archive.append, self.id, "trials", rows)
        self._guarded(archive.append, self.id, "events", lines)
        if summary is not None:
            self._guarded(archive.save, summary)
        return [frame(one.number, line.encode()) for one, line in zip(events, lines, strict=True)]

    def _guarded(self, write: Callable[..., None], *arguments: Any) -> None:
        """After one failure nothing more is written, as that would leave a gap."""
        try:
            if self.is_saved:
                write(*arguments)
        except OSError as error:
            self.is_saved = False
            _logger.warning("Run %s goes on, but a restart will not list it: %s", self.id, error)
