"""For macOS and others with no subreaper, where an orphan's ancestry is lost.

A process belongs to the tree if it was ever seen under the worker, if it is in the supervisor's
session, or if it has inherited a variable with a random name. Only a daemon that leaves the
session and clears its environment, between two looks, escapes.
"""

import contextlib
import os
import resource
import sys
import time

import psutil

from aiotune.process.trees.posix import PosixTree, has_children, kill

assert sys.platform != "win32"

_MARK_NAME = "AIOTUNE_TREE"
_GONE = (psutil.Error, OSError)
_SWEEP_SECONDS = 3.0


class _Census:
    """psutil knows a process by its id and its start time, so a reused id is not mistaken."""

    def __init__(self, mark: str, session: int) -> None:
        self._mark, self._session = mark, session
        self._seen = set(psutil.pids())
        self._members: dict[int, psutil.Process] = {}

    def members(self, *, thorough: bool = False) -> list[psutil.Process]:
        everyone = set(psutil.pids())
        newcomers = everyone if thorough else everyone - self._seen
        self._seen = everyone
        self._members = {pid: one for pid, one in self._members.items() if _is_alive(one)}
        for pid in sorted(newcomers - {os.getpid(), self._session, *self._members}):
            with contextlib.suppress(*_GONE):
                process = psutil.Process(pid)
                if self._is_kin(process) and _is_alive(process):
                    self._members[pid] = process
        return list(self._members.values())

    def _is_kin(self, process: psutil.Process) -> bool:
        return (
            os.getsid(process.pid) == self._session
            or process.ppid() in (os.getpid(), *self._members)
            or self._mark in process.environ()
        )


class PortableTree(PosixTree):
    _census: _Census
    _reaped = 0

    def __init__(self, host: int, command: list[str]) -> None:
        # In the name, not the value, so that a tree inside this one adds its mark and keeps ours.
        mark = os.environ[_MARK_NAME] = f"{_MARK_NAME}_{os.urandom(8).hex()}"
        os.environ[mark] = "1"
        self._census = _Census(mark, os.getpid())
        super().__init__(host, command)

    def memory(self, limit: int) -> int:
        members = self._census.members()
        total = sum(map(_resident_bytes, members))
        return total if total <= limit or len(members) == 1 else sum(map(_own_bytes, members))

    def sweep(self) -> None:
        deadline = time.monotonic() + _SWEEP_SECONDS
        members = self._census.members(thorough=True)  # First, while parents still tell of kin.
        kill(-self.worker)
        while members and time.monotonic() < deadline:
            for member in members:
                with contextlib.suppress(*_GONE):
                    member.kill()
            time.sleep(0.002)
            members = self._census.members()
        has_children()

    @staticmethod
    def settle_in() -> None:
        PortableTree._census = _Census(os.environ[_MARK_NAME], os.getsid(0))

    @staticmethod
    def offspring() -> set[int]:
        # A daemon's parent has come and gone, and its page faults were added to this count.
        busy, reaped = has_children(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        if not busy and reaped == PortableTree._reaped:
            return set()
        members = {member.pid for member in PortableTree._census.members()}
        PortableTree._reaped = -1 if members else reaped
        return members


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except _GONE:
        return False


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except _GONE:
        return 0


def _own_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().uss)
    except _GONE:
        return _resident_bytes(process)
