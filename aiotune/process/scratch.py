"""The temporary folder of one engine, which is removed even if its host is killed."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from aiotune.core import machine, system_faults
from aiotune.core.errors import AiotuneError
from aiotune.process import filelock

_PREFIX = "run-"
_LOCK = "owner.lock"
_REMOVAL_SECONDS = 3.0

SCRATCH_VARIABLE = "AIOTUNE_SCRATCH"
"""Names the engine's folder in a run worker, for files that should outlive the worker."""


class ScratchFolder:
    """A folder that is locked for as long as its owner lives. Making and removing it both block.

    If the host is killed, its supervisors remove the folder. Failing that, the next `ScratchFolder`
    to be made finds it unlocked, and removes it.
    """

    def __init__(self) -> None:
        try:
            self._make()
        except OSError as error:
            cause = system_faults.describe(error)
            raise AiotuneError(f"Cannot make a working folder: {cause}") from error

    def _make(self) -> None:
        parent = machine.user_folder()
        # Under one lock, or a folder that is not yet locked would pass for abandoned.
        guard = filelock.open_lock(parent / "scratch.lock")
        try:
            deadline = time.monotonic() + _REMOVAL_SECONDS
            while not (guarded := filelock.try_lock(guard, exclusive=True)):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.002)
            abandoned = [*filter(_is_abandoned, parent.glob(f"{_PREFIX}*"))] if guarded else []
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            try:
                self._lock = filelock.open_lock(self.path / _LOCK)
            except OSError:
                self.path.rmdir()
                raise
            filelock.try_lock(self._lock, exclusive=True)
        finally:
            filelock.release(guard)
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        filelock.release(self._lock)
        deadline = time.monotonic() + _REMOVAL_SECONDS
        shutil.rmtree(self.path, ignore_errors=True)
        # Windows keeps a library's file until the process that loaded it has fully exited.
        while os.path.exists(self.path) and time.monotonic() < deadline:
            time.sleep(0.02)
            shutil.rmtree(self.path, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        lock = filelock.open_lock(folder / _LOCK)
        try:
            return filelock.try_lock(lock, exclusive=True)
        finally:
            filelock.release(lock)
    return False
