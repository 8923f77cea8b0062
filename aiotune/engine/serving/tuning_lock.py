"""Lets one of a service's processes tune a task, and remembers if that was cut short."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from aiotune.core import machine
from aiotune.core.jsonvalue import canonical
from aiotune.process import filelock
from aiotune.process.offload import offload
from aiotune.records.record import TaskId

_POLL_SECONDS = 0.25
_BACKGROUND_VARIABLE = "AIOTUNE_BACKGROUND"


def may_tune() -> bool:
    """Whether the environment lets a program start runs that it did not ask for."""
    switch = os.environ.get(_BACKGROUND_VARIABLE, "").strip().lower()
    return switch not in ("0", "off", "false", "no")


class TuningLock:
    """A lock file and a marker file in the records folder.

    Where they cannot be written, each process tunes for itself.
    """

    def __init__(self, records: Path, task: TaskId) -> None:
        name = hashlib.sha256(canonical([*task, machine.cpu_name()]).encode()).hexdigest()[:16]
        self._lock = records / ".claims" / f"{name}.lock"
        self._marker = self._lock.with_suffix(".unfinished")

    def is_unfinished(self) -> bool:
        return self._marker.exists()

    async def mark(self, *, unfinished: bool) -> None:
        with contextlib.suppress(OSError):
            await offload(self._marker.touch if unfinished else self._marker.unlink)

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                await offload(lambda: self._lock.parent.mkdir(parents=True, exist_ok=True))
                file = filelock.open_lock(self._lock)
                stack.callback(filelock.release, file)
                while not filelock.try_lock(file, exclusive=True):  # noqa: ASYNC110 (another process)
                    await asyncio.sleep(_POLL_SECONDS)
            yield
