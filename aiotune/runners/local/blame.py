"""Tells the system's failures from a candidate's, so that they are not recorded against it."""

import contextlib
import errno
import os
import re
import sys
import tempfile
from pathlib import Path

from aiotune.core import system_faults
from aiotune.core.errors import AiotuneError
from aiotune.core.system_faults import DISK_FULL
from aiotune.process.offload import offload
from aiotune.runners.protocol import StopSearch

_NO_ROOM, _LITTLE_ROOM = 64 << 10, 16 << 20  # Bytes, chosen by hand.
_NO_FILES = 8


async def require_sound_system(failure: str, folder: str | None, *, building: bool) -> None:
    """Raise if the system explains the text of a failure. `folder` is the candidate's own."""
    if folder is not None or DISK_FULL.search(failure) or system_faults.UNLOADABLE in failure:
        await offload(_examine, failure, folder, building)


def _examine(failure: str, folder: str | None, building: bool) -> None:
    temporary = tempfile.gettempdir()
    says_full = DISK_FULL.search(failure) is not None
    if (says_full and building) or _is_full(temporary, folder, says_full):
        raise StopSearch("disk_full", system_faults.disk_full())
    refused = folder is not None and os.strerror(errno.EACCES) in failure
    if (refused or system_faults.UNLOADABLE in failure) and (noexec := system_faults.noexec()):
        raise AiotuneError(noexec)
    if folder is None:
        return
    # The candidate's folder is in its task's, which is in the engine's.
    if not os.access(working := Path(folder).parents[1], os.W_OK):
        what = "has become read-only" if working.exists() else "has been removed"
        raise AiotuneError(f"The working folder {working} {what}. Set TMPDIR to one that lasts.")
    if re.match("cannot (run|fill) ", failure) and (fault := system_faults.explain(failure)):
        raise AiotuneError(f"A worker cannot start a program: {fault}")


def _is_full(temporary: str, folder: str | None, says_full: bool) -> bool:
    """What the candidate wrote counts as free: one that fills the disk by itself is to blame."""
    if sys.platform == "win32":
        return False
    with contextlib.suppress(OSError):
        disk = os.statvfs(temporary)
        free, files = disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else _NO_FILES
        wanted = _LITTLE_ROOM if says_full else _NO_ROOM
        if disk.f_blocks and (free < wanted or files < _NO_FILES):
            own = [path.lstat().st_size for path in Path(folder).rglob("*")] if folder else []
            return sum(own) < _LITTLE_ROOM and (says_full or folder is not None)
    return False
