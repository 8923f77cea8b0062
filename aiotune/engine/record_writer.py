"""Writes trials as they arrive, off the loop, and announces each once it is written."""

import asyncio
import logging
from pathlib import Path
from typing import Any

from aiotune.engine.events import Event, EventLog, Notice
from aiotune.process.offload import offload
from aiotune.records.log import LogWriter
from aiotune.records.record import Record

_GATHER_SECONDS = 0.002
_logger = logging.getLogger("aiotune")


class RecordWriter:
    """What arrives during a write, or just after, goes into the next: quick trials share one."""

    def __init__(self, folder: Path | None, events: EventLog) -> None:
        self._folder = folder
        self._writer = None if folder is None else LogWriter(folder)
        self._events = events
        self._records: list[Record] = []
        self._news: list[tuple[Any, ...]] = []
        self._busy = False
        self._writing: asyncio.Task[None] | None = None
        self._said: set[str] = set()
        self._behind = False

    def notify(self, message: str, *, warn: bool = True) -> None:
        if message not in self._said:
            self._said.add(message)
            self._events.emit(Notice, message)
            _logger.log(logging.WARNING if warn else logging.INFO, "%s", message)

    def add(self, record: Record) -> None:
        if self._writer is not None:
            self._records.append(record)
            if self._writing is None or self._writing.done():
                # A task of its own, so that cancelling the run cannot lose a finished trial.
                self._writing = asyncio.create_task(self._write_all(self._writer))

    def announce(self, kind: type[Event], *fields: Any) -> None:
        """Emit an event, once all that was added before it is written."""
        if self._records or self._busy:
            self._news.append((kind, *fields))
        else:
            self._events.emit(kind, *fields)

    async def flush(self) -> None:
        if self._writing is not None:
            await asyncio.wait([self._writing])
        if self._writer is not None and (self._records or self._behind):
            await self._write_batch(self._writer)

    async def _write_all(self, writer: LogWriter) -> None:
        while self._records or self._news:
            await self._write_batch(writer)
            await asyncio.sleep(_GATHER_SECONDS)

    async def _write_batch(self, writer: LogWriter) -> None:
        records, news, self._records, self._news = self._records, self._news, [], []
        self._busy = True
        try:
            await offload(writer.append, records)
            self._behind = False
        except OSError as error:
            self._behind = True
            kept = f"Until then they are kept in {writer.refuge}, and resumed from there."
            self.notify(
                f"Cannot write records to {self._folder}: {error.strerror}. Tuning goes on, and "
                f"they will be written if that changes. {kept if writer.refuge else ''}".strip()
            )
        self._busy = False
        if not self._records:
            news, self._news = news + self._news, []
        for event in news:
            self._events.emit(*event)
