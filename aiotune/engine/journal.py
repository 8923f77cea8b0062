"""Writes trials as they arrive, off the loop, and announces each once it is written."""

import asyncio
import logging
from pathlib import Path

from aiotune.engine.events import EventLog, Notice, TrialFinished
from aiotune.records.log import LogWriter
from aiotune.records.record import TRIAL, Record

_GATHER_SECONDS = 0.002
_logger = logging.getLogger("aiotune")


class Journal:
    """What arrives during a write, or just after, goes into the next: quick trials share one."""

    def __init__(self, folder: Path | None, events: EventLog) -> None:
        self._folder = folder
        self._writer = None if folder is None else LogWriter(folder)
        self._events = events
        self._waiting: list[tuple[Record, float | None]] = []
        self._writing: asyncio.Task[None] | None = None
        self._said: set[str] = set()
        self._behind = False

    def notify(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._events.emit(Notice, message)
            _logger.warning("%s", message)

    def add(self, record: Record, best: float | None = None) -> None:
        if self._writer is None:
            self._announce(record, best)
            return
        self._waiting.append((record, best))
        if self._writing is None or self._writing.done():
            # A task of its own, so that cancelling the run cannot lose a finished trial.
            self._writing = asyncio.create_task(self._write_all(self._writer))

    async def flush(self) -> None:
        if self._writing is not None:
            await asyncio.wait([self._writing])
        if self._writer is not None and (self._waiting or self._behind):
            await self._write_batch(self._writer)

    async def _write_all(self, writer: LogWriter) -> None:
        while self._waiting:
            await self._write_batch(writer)
            await asyncio.sleep(_GATHER_SECONDS)

    async def _write_batch(self, writer: LogWriter) -> None:
        batch, self._waiting = self._waiting, []
        try:
            await asyncio.to_thread(writer.append, [record for record, _ in batch])
            self._behind = False
        except OSError as error:
            self._behind = True
            self.notify(
                f"Cannot write records to {self._folder}: {error.strerror}. Tuning goes on, and "
                "they will be written if that changes."
            )
        for record, best in batch:
            self._announce(record, best)

    def _announce(self, record: Record, best: float | None) -> None:
        if record.kind == TRIAL:
            self._events.emit(TrialFinished, record.subject.name, record.trial, best)
