"""Lets one run at a time tune a task, among the engines and processes that share the records.

A run's claim is a file in the lock folder that lists its tasks, so that it takes one descriptor
however many they are. The run locks the file before it writes it, and the system frees the lock if
the process dies. Each run writes its own claim before it reads the others for the last time, so of
two that start together at least one sees the other, and withdraws.
"""

import asyncio
import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from aiotune.core import machine
from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import canonical
from aiotune.process import filelock
from aiotune.process.offload import offload, uninterrupted
from aiotune.process.rwlock import lock_folder
from aiotune.records.log import folder_digest
from aiotune.tasks.task import Task

_POLL_SECONDS = 0.25  # On average. It varies, so that two runs that both withdrew do not again.


class Rival(NamedTuple):
    """A process, and the name of a task that it is tuning."""

    pid: int
    task: str


class TaskClaim:
    """One run's claim on all of its tasks. With no `records`, runs share nothing to claim.

    Where the claim cannot be written, the run goes ahead without it.
    """

    def __init__(self, records: Path | None, tasks: Iterable[Task]) -> None:
        self._records = records
        self.tasks = {(task.name, canonical(task.workload)) for task in tasks if records}
        self._held: tuple[Path, int] | None = None

    async def acquire(self, on_wait: Callable[[Rival], None]) -> None:
        """Wait until no other run has any of the tasks, and take them. Always `release` after."""
        while self.tasks and (rival := await uninterrupted(offload(self._try_acquire))):
            on_wait(rival)
            await asyncio.sleep(_POLL_SECONDS * (0.5 + secrets.randbelow(100) / 100))

    async def release(self) -> None:
        if self._held is not None:
            await uninterrupted(offload(self._withdraw))

    async def wait_until_free(self) -> None:
        try:
            await self.acquire(lambda _: None)
        finally:
            await self.release()

    def _try_acquire(self) -> Rival | None:
        assert self._records is not None
        with contextlib.suppress(OSError, AiotuneError):
            # Machines with other processors may share the folders, but not each other's trials.
            folder, scope = lock_folder(), [folder_digest(self._records), machine.cpu_name()]
            if rival := self._find_rival(folder, scope):
                return rival
            path = folder / f"{secrets.token_hex(8)}.claim"
            self._held = path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
            filelock.try_lock(self._held[1], exclusive=True)
            with open(self._held[1], "w", encoding="ascii", closefd=False) as file:
                file.write(f" {json.dumps([scope, os.getpid(), [*self.tasks]])}")
            if rival := self._find_rival(folder, scope):
                self._withdraw()
                return rival
        return None

    def _find_rival(self, folder: Path, scope: list[str]) -> Rival | None:
        for path in folder.glob("*.claim"):
            if self._held is None or path != self._held[0]:
                with contextlib.suppress(OSError, ValueError):  # It has gone, or is being written.
                    their_scope, pid, tasks = json.loads(_read_if_held(path))
                    if their_scope == scope and (shared := self.tasks & {*map(tuple, tasks)}):
                        return Rival(pid, min(shared)[0])
        return None

    def _withdraw(self) -> None:
        if self._held is not None:
            (path, file), self._held = self._held, None
            with contextlib.suppress(OSError):
                filelock.release(file)
                path.unlink()


def _read_if_held(path: Path) -> bytes:
    """A claim's content. That of a process that has died is removed, and read as empty."""
    with open(path, "rb") as file:
        file.seek(1)  # On Windows, the lock keeps readers from the first byte.
        content = file.read()
    if content:  # An empty claim may not be locked yet.
        lock = os.open(path, os.O_RDONLY)
        try:
            if not filelock.try_lock(lock, exclusive=False):
                return content
        finally:
            filelock.release(lock)
        path.unlink()
    return b""
