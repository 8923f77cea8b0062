"""Finds out which processes hold a file lock, so that a message can name them."""

import contextlib
import os
import re
import sys
from pathlib import Path


class LockWait(str):
    """The notice that a run waits for a lock. `holders` are process ids, where they are known."""

    holders: frozenset[int] = frozenset()

    @classmethod
    def of(cls, text: str, holders: "set[int] | list[int]") -> "LockWait":
        notice = cls(text)
        notice.holders = frozenset(holders)
        return notice


def find(path: str) -> set[int]:
    """Only Linux tells, and only of processes in our own container."""
    try:
        status, table = os.stat(path), Path("/proc/locks").read_text()
    except OSError:
        return set()
    held = re.findall(
        rf"^\d+: FLOCK +\w+ +\w+ +([1-9]\d*) (\w+):(\w+):{status.st_ino} ", table, re.M
    )
    exact = [lock for lock in held if _device(*lock[1:]) == status.st_dev]
    # On overlayfs and Btrfs, the table and `stat` give different devices.
    return {int(pid) for pid, _, _ in exact or held}


def describe(holders: set[int]) -> str:
    """As in `process 41 (dask, of ada, stopped)`. A command's arguments may hold secrets."""
    return " and ".join(f"process {pid}{_details(pid)}" for pid in sorted(holders))


def _device(major: str, minor: str) -> int:
    return 0 if sys.platform == "win32" else os.makedev(int(major, 16), int(minor, 16))


def _details(pid: int) -> str:
    details, file = [], Path(f"/proc/{pid}/stat")
    with contextlib.suppress(OSError, KeyError):
        name, _, state = file.read_text(errors="replace").partition("(")[2].rpartition(") ")
        details += [name, *(["stopped"] if state.startswith(("T", "t")) else [])]
        if sys.platform != "win32":
            details.insert(1, f"of {file.owner()}")
    return f" ({', '.join(details)})" if details else ""
