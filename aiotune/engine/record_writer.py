"""A run's output: writes its records off the loop, then emits their events, and logs notices."""

import asyncio
import logging
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from aiotune.engine.events import Event, EventLog, Notice
from aiotune.process.offload import offload
from aiotune.records.log import LogWriter
from aiotune.records.record import Record

_GATHER_SECONDS = 0.002  # The pause after a write, so that quick trials share the next one.
_logger = logging.getLogger("aiotune")


class RecordWriter:
    """Writes in batches. An event waits for the records before it, so a reader can rely on them."""

    def __init__(self, folder: Path | None, events: EventLog) -> None:
        self._folder = folder
        self._log = None if folder is None else LogWriter(folder)
        self._events = events
        self._records: list[Record] = []
        self._held_events: list[tuple[Any, ...]] = []
        self._in_write = False
        self._writing: asyncio.Task[None] | None = None
        self._notices: set[Hashable] = set()
        self._behind = False  # Whether the last write failed, and left records to write again.

    def notify(self, message: str, *, warn: bool = True, topic: Hashable = None) -> None:
        """Emit and log a `Notice`, unless the run has had the same one, or one on this topic."""
        if (topic or message) not in self._notices:
            self._notices.add(topic or message)
            self._events.emit(Notice, message)
            _logger.log(logging.WARNING if warn else logging.INFO, "%s", message)

    def add(self, record: Record) -> None:
        if self._log is not None:
            self._records.append(record)
            if self._writing is None or self._writing.done():
                # A task of its own, so that cancelling the run cannot lose a finished trial.
                self._writing = asyncio.create_task(self._write_all(self._log))

    def announce(self, kind: type[Event], *fields: Any) -> None:
        """Emit an event, once all that was added before it is written."""
        if self._records or self._in_write:
            self._held_events.append((kind, *fields))
        else:
            self._events.emit(kind, *fields)

    async def flush(self) -> None:
        if self._writing is not None:
            await asyncio.wait([self._writing])
        if self._log is not None and (self._records or self._behind):
            await self._write_batch(self._log)

    async def _write_all(self, log: LogWriter) -> None:
        while self._records or self._held_events:
            await self._write_batch(log)
            await asyncio.sleep(_GATHER_SECONDS)

    async def _write_batch(self, log: LogWriter) -> None:
        records, self._records = self._records, []
        events, self._held_events = self._held_events, []
        self._in_write = True
        try:
            await offload(log.append, records)
            self._behind = False
        except OSError as error:
            self._behind = True
            kept = f"Until then they are kept in {log.spill_file}, and resumed from there."
            self.notify(
                f"Cannot write records to {self._folder}: {error.strerror}. Tuning goes on, and "
                f"they will be written if that changes. {kept if log.spill_file else ''}".strip()
            )
        self._in_write = False
        if not self._records:
            events, self._held_events = events + self._held_events, []
        for event in events:
            self._events.emit(*event)
