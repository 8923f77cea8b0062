"""Learns from the kernel which of a folder's files have changed, by Linux's inotify.

The kernel queues an event before the call that made the change returns, so none comes late. It
knows nothing of other machines, so a folder on a network's file system is not watched.
"""

import contextlib
import ctypes
import os
import struct
import sys
import threading
import weakref
from pathlib import Path

# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE,
# IN_DELETE_SELF and IN_MOVE_SELF; then IN_ONLYDIR.
_MASK = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x800 | 0x1000000
_EVENT_HEADER = struct.Struct("12xI")  # The length of the name that follows.
_READ_BYTES = 1 << 16
_LOCAL = 0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x01021994, 0x794C7630
"""What `statfs` calls ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs."""


class FolderWatch:
    """Holds a descriptor from the first call of `changes` until `close`. All of this blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._watched: tuple[int, int, int] | None = None  # Our process, and the folder's inode.
        self._descriptor = -1
        self._close: weakref.finalize[[int], FolderWatch] | None = None

    def changes(self) -> set[str] | None:
        """The names that changed since the last call, or None if any of them may have."""
        with self._lock, contextlib.suppress(OSError):
            status = self._folder.stat()
            identity = os.getpid(), status.st_dev, status.st_ino
            # An event with no name is about the folder itself, or says that some were lost.
            if identity == self._watched and "" not in (names := self._read_names()):
                return names
            self.close()
            self._watched = identity if self._start() else None
        return None

    def close(self) -> None:
        with self._lock:
            self._watched = None
            if self._close is not None:
                self._close()

    def _start(self) -> bool:
        if sys.platform != "linux":
            return False
        libc, path = ctypes.CDLL(None), os.fsencode(self._folder)
        file_system = (ctypes.c_ulong * 64)()  # Room for a `struct statfs`, whose type is first.
        if libc.statfs(path, file_system) or file_system[0] not in _LOCAL:
            return False
        self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:  # A user may have only so many.
            return False
        self._close = weakref.finalize(self, os.close, self._descriptor)
        return bool(libc.inotify_add_watch(self._descriptor, path, _MASK) >= 0)

    def _read_names(self) -> set[str]:
        names = set()
        with contextlib.suppress(BlockingIOError):
            while events := os.read(self._descriptor, _READ_BYTES):
                end = 0
                while end < len(events):
                    start = end + _EVENT_HEADER.size
                    end = start + _EVENT_HEADER.unpack_from(events, end)[0]
                    names.add(os.fsdecode(events[start:end].rstrip(b"\0")))
        return names
