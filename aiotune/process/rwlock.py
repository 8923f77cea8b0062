"""The lock that keeps all other work off the CPU or a device during a timing, across processes."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio

from aiotune.core import machine
from aiotune.process import filelock
from aiotune.process.contention import ContentionMonitor

LOCK_FOLDER_VARIABLE = "AIOTUNE_LOCK_DIR"

_POLL_SECONDS = 0.005
_NOTIFY_AFTER_SECONDS = 2.0


def lock_folder() -> Path:
    folder = Path(os.environ.get(LOCK_FOLDER_VARIABLE) or machine.user_folder()).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class FileRWLock:
    """A reader-writer lock that serves in order of arrival. Builds share it, and a timing does not.

    That order forms batches by itself: a batch builds together, queues to be timed one by one, and
    the next batch queues behind that. The next in line holds a second file, the gate (a turnstile),
    so that a stream of builds from another process cannot starve a timing. The system frees both
    files when a process dies.
    """

    def __init__(self, folder: Path, name: str = "cpu", title: str = "CPU lock") -> None:
        self._gate = str(folder / f"{name}.gate")
        self._lock = str(folder / f"{name}.lock")
        self._title = title  # What messages call it.
        self._queue = anyio.Lock(fast_acquire=True)
        self._released: anyio.Event | None = None
        self._holders = ContentionMonitor()

    @contextlib.asynccontextmanager
    async def hold(self, notify: Callable[[str], None], *, exclusive: bool) -> AsyncIterator[None]:
        with self._holders.waiting():
            async with self._queue:
                gate = await self._acquire(self._gate, notify, exclusive=True)
                try:
                    held = await self._acquire(self._lock, notify, exclusive=exclusive)
                finally:
                    filelock.release(gate)
        try:
            with self._holders.holding():
                yield
        finally:
            filelock.release(held)
            if self._released is not None and not self._holders:
                self._released.set()

    async def _acquire(self, path: str, notify: Callable[[str], None], *, exclusive: bool) -> int:
        file = filelock.open_lock(path)
        try:
            notify_at = anyio.current_time() + _NOTIFY_AFTER_SECONDS
            while not filelock.try_lock(file, exclusive=exclusive):
                if self._holders and path == self._lock:
                    # Our own holders will say when they are done; polling would disturb them.
                    self._released = anyio.Event()
                    await self._released.wait()
                    notify_at = anyio.current_time() + _NOTIFY_AFTER_SECONDS
                    continue
                await anyio.sleep(_POLL_SECONDS)
                if anyio.current_time() > notify_at:
                    notify_at = math.inf
                    notify(f"Waiting for another tuning run, which holds the {self._title} {path}.")
        except BaseException:
            filelock.release(file)
            raise
        return file
