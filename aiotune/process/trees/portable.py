"""The process tree on macOS and others with no subreaper, where orphans lose their ancestry.

A process belongs to the tree if it was ever seen under the worker, if it is in the supervisor's
session, or if it has inherited a variable with a random name. Only a daemon that leaves the session
and clears its environment between two of the supervisor's polls escapes.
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
_KILL_SECONDS = 3.0


class _ProcessSnapshot:
    """The tree's known members. psutil compares start times, so a reused id is not mistaken."""

    def __init__(self, mark: str, session: int) -> None:
        self._mark, self._session = mark, session
        self._seen = set(psutil.pids())
        self._members: dict[int, psutil.Process] = {}

    def members(self, *, thorough: bool = False) -> list[psutil.Process]:
        pids = set(psutil.pids())
        new_pids = pids if thorough else pids - self._seen
        self._seen = pids
        self._members = {pid: known for pid, known in self._members.items() if _is_alive(known)}
        for pid in sorted(new_pids - {os.getpid(), self._session, *self._members}):
            with contextlib.suppress(*_GONE):
                process = psutil.Process(pid)
                if self._is_member(process) and _is_alive(process):
                    self._members[pid] = process
        return list(self._members.values())

    def _is_member(self, process: psutil.Process) -> bool:
        return (
            os.getsid(process.pid) == self._session
            or process.ppid() in (os.getpid(), *self._members)
            or self._mark in process.environ()
        )


class PortableTree(PosixTree):
    _snapshot: _ProcessSnapshot
    _reaped = 0

    def __init__(self, host: int, command: list[str]) -> None:
        # In the name, not the value, so that a tree inside this one adds its mark and keeps ours.
        mark = os.environ[_MARK_NAME] = f"{_MARK_NAME}_{os.urandom(8).hex()}"
        os.environ[mark] = "1"
        self._snapshot = _ProcessSnapshot(mark, os.getpid())
        super().__init__(host, command)

    def memory(self, limit: int) -> int:
        members = self._snapshot.members()
        total = sum(map(_resident_bytes, members))
        return total if total <= limit or len(members) == 1 else sum(map(_unique_bytes, members))

    def kill_all(self) -> None:
        deadline = time.monotonic() + _KILL_SECONDS
        members = self._snapshot.members(thorough=True)  # First, while parent ids still link them.
        kill(-self.worker)
        while members and time.monotonic() < deadline:
            for member in members:
                with contextlib.suppress(*_GONE):
                    member.kill()
            time.sleep(0.002)
            members = self._snapshot.members()
        has_children()  # Reaps them.

    @staticmethod
    def init_worker() -> None:
        PosixTree.init_worker()
        PortableTree._snapshot = _ProcessSnapshot(os.environ[_MARK_NAME], os.getsid(0))

    @staticmethod
    def descendants() -> set[int]:
        # A daemon is no child, but reaping its parent added that one's page faults to this count.
        busy, reaped = has_children(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        if not busy and reaped == PortableTree._reaped:
            return set()
        members = {member.pid for member in PortableTree._snapshot.members()}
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


def _unique_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().uss)
    except _GONE:
        return _resident_bytes(process)
