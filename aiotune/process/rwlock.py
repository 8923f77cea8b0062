"""The lock that keeps all other work off the CPU or a device during a timing, across processes."""

import asyncio
import contextlib
import os
import platform
import stat
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import anyio

from aiotune.core import machine, system_faults
from aiotune.core.errors import AiotuneError
from aiotune.process import filelock, lock_holders
from aiotune.process.contention import ContentionMonitor
from aiotune.process.lock_holders import LockWait
from aiotune.process.offload import offload

LOCK_FOLDER_VARIABLE = "AIOTUNE_LOCK_DIR"

_POLL_SECONDS = 0.005
_NOTIFY_AFTER_SECONDS = 2.0
_HEARTBEAT_SECONDS = 2.0
_STALLED_SECONDS = 20.0  # A holder with no heartbeat for so long is no longer waited for.


def lock_folder() -> Path:
    if not (named := os.environ.get(LOCK_FOLDER_VARIABLE)):
        return machine.user_folder().absolute()
    folder = Path(named).absolute()
    try:
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # As in /tmp, each user may add a device's lock.
                folder.chmod(stat.S_ISVTX | 0o777)
    except OSError as error:
        raise _unusable(f"the folder {folder} for locks", error) from None
    return folder


@dataclass
class _LockFiles:
    """The next in line holds `gate`. The holders of `lock` touch it, as their heartbeat."""

    gate: str
    lock: str
    stalled_at: int = 0
    """The last heartbeat, once the files have been given up."""

    def heartbeat(self) -> int:
        try:
            return os.stat(self.lock).st_mtime_ns
        except OSError:
            return 0

    def is_stalled(self) -> bool:
        return self.heartbeat() == self.stalled_at and any(map(_is_held, (self.gate, self.lock)))

    def holders(self) -> tuple[set[int], str]:
        found = lock_holders.find(self.lock) or lock_holders.find(self.gate)
        return found, lock_holders.describe(found)


class _Stalled(Exception):
    """The lock's holder has no heartbeat."""


class FileRWLock:
    """A reader-writer lock that serves in order of arrival. Builds share it, and a timing does not.

    That order forms batches by itself: a batch builds together, queues to be timed one by one, and
    the next batch queues behind that. The next in line holds a second file, the gate (a turnstile),
    so that a stream of builds from another process cannot starve a timing. The system frees both
    files when a process dies, but not when it is stopped or hangs. Then those who wait all move to
    a spare pair of files, where they go on taking turns until the holder wakes or ends.
    """

    def __init__(self, folder: Path, name: str = "cpu", title: str = "CPU lock") -> None:
        """`name` names the lock's files, and `title` is what messages call it."""
        self._stem = str(folder / name)
        self._pairs = [_LockFiles(f"{self._stem}.gate", f"{self._stem}.lock")]
        """The last is in use, and those before it are stalled."""
        self._title = title
        self._queue = anyio.Lock(fast_acquire=True)
        self._released: anyio.Event | None = None
        self._holders = ContentionMonitor()
        self._beating_on: asyncio.AbstractEventLoop | None = None

    @contextlib.asynccontextmanager
    async def hold(self, notify: Callable[[str], None], *, exclusive: bool) -> AsyncIterator[None]:
        with self._holders.waiting():
            async with self._queue:
                held = await self._acquire(notify, exclusive)
        try:
            with self._holders.holding():
                if self._beating_on is not asyncio.get_running_loop():
                    self._beat()
                yield
        finally:
            filelock.release(held)
            if self._released is not None and not self._holders:
                self._released.set()

    def _beat(self) -> None:
        """The heartbeat. One timer serves all holders, and stops when it finds none."""
        self._beating_on = asyncio.get_running_loop() if self._holders else None
        if self._beating_on is not None:
            with contextlib.suppress(OSError):
                os.utime(self._pairs[-1].lock)
            self._beating_on.call_later(_HEARTBEAT_SECONDS, self._beat)

    async def _acquire(self, notify: Callable[[str], None], exclusive: bool) -> int:
        try:
            if not self._holders:
                while len(self._pairs) > 1 and not all(f.is_stalled() for f in self._pairs[:-1]):
                    self._pairs.pop()
            while True:
                files = self._pairs[-1]
                with contextlib.suppress(_Stalled):
                    gate = await self._wait_for(files.gate, notify, exclusive=True)
                    try:
                        return await self._wait_for(files.lock, notify, exclusive=exclusive)
                    finally:
                        filelock.release(gate)
                await self._move_to_spare(notify)
        except OSError as error:
            lock = f"the {self._title} {error.filename or self._pairs[-1].lock}"
            raise _unusable(lock, error) from None

    async def _wait_for(self, path: str, notify: Callable[[str], None], *, exclusive: bool) -> int:
        file, files = filelock.open_shared_lock(path), self._pairs[-1]
        # Time is counted in polls, so that a stop of this process is not taken for the holder's.
        waited, silent, notify_at, beat = 0.0, 0.0, _NOTIFY_AFTER_SECONDS, 0
        try:
            while not filelock.try_lock(file, exclusive=exclusive):
                if self._holders and path == files.lock:
                    # Our own holders will say when they are done; polling would disturb them.
                    self._released = anyio.Event()
                    await self._released.wait()
                    continue
                start = anyio.current_time()
                await anyio.sleep(_POLL_SECONDS)
                seconds = min(anyio.current_time() - start, _HEARTBEAT_SECONDS)
                waited, before, beat = waited + seconds, beat, files.heartbeat()
                silent = silent + seconds if beat == before and not self._holders else 0
                if silent > _STALLED_SECONDS:
                    files.stalled_at = beat
                    raise _Stalled
                if waited > notify_at:
                    notify_at = float("inf")
                    holders, names = await offload(files.holders)
                    text = f"Waiting for another tuning run, which holds the {self._title} {path}"
                    notify(LockWait.of(f"{text}: {names}." if names else f"{text}.", holders))
        except BaseException:
            filelock.release(file)
            raise
        return file

    async def _move_to_spare(self, notify: Callable[[str], None]) -> None:
        files, stem = self._pairs[-1], f"{self._stem}-{len(self._pairs)}"
        _, names = await offload(files.holders)
        self._pairs.append(_LockFiles(f"{stem}.gate", f"{stem}.lock"))
        notify(
            f"The {self._title} {files.lock} on {platform.node()} is held by "
            f"{names or 'another tuning run'}, which has not responded for {_STALLED_SECONDS:g} s. "
            "Tuning goes on without waiting for it. Resume or end that process."
        )


def _is_held(path: str) -> bool:
    file = filelock.open_shared_lock(path)
    try:
        return not filelock.try_lock(file, exclusive=True)
    finally:
        filelock.release(file)


def _unusable(what: str, error: OSError) -> AiotuneError:
    advice = system_faults.advice(error) or f"Set {LOCK_FOLDER_VARIABLE} to another folder."
    if isinstance(error, PermissionError):
        advice += " To share this one, give it mode 1777, and its files mode 666."
    return AiotuneError(f"Cannot use {what}: {error.strerror}. {advice}")
