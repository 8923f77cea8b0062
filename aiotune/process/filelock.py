"""Non-blocking file locks, shared or exclusive, which the system frees when a process dies.

These are `flock` and `LockFileEx`. A lock belongs to a descriptor, so holders within one process
exclude each other too. No library gives all of that cheaply:

- fasteners 0.20 uses `lockf`, whose locks belong to the process: two engines in it would not wait.
- filelock 4.7 has shared locks only through SQLite (1 ms each, against 7 us here) or marker files.
- portalocker 4.5 needs pywin32 (15 MB) for shared locks on Windows, and takes 50 ms to import.
"""

import contextlib
import os
import stat
import sys

_FOR_ALL = 0o666

if sys.platform == "win32":
    import ctypes
    import msvcrt

    from aiotune.process import win32

    def try_lock(file: int, *, exclusive: bool) -> bool:
        flags = win32.LOCKFILE_FAIL_IMMEDIATELY
        flags |= win32.LOCKFILE_EXCLUSIVE_LOCK if exclusive else 0
        from_the_start = (ctypes.c_uint64 * 4)()
        if win32.kernel32.LockFileEx(msvcrt.get_osfhandle(file), flags, 0, 1, 0, from_the_start):
            return True
        if (error := ctypes.get_last_error()) != win32.ERROR_LOCK_VIOLATION:
            raise ctypes.WinError(error)
        return False

    def _unlock(file: int) -> None:
        win32.kernel32.UnlockFile(msvcrt.get_osfhandle(file), 0, 0, 1, 0)

else:
    import fcntl

    def try_lock(file: int, *, exclusive: bool) -> bool:
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(file: int) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)


def open_lock(path: str | os.PathLike[str]) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


_widened: set[str] = set()  # Locks whose mode has been seen to, as each trial opens two.


def open_shared_lock(path: str) -> int:
    """Open a lock that is for every user who can reach its folder."""
    if sys.platform == "win32":
        return open_lock(path)
    try:
        # In a sticky folder, Linux may refuse O_CREAT for the file of another user.
        file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        if path in _widened:
            return file
    except FileNotFoundError:
        file = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, _FOR_ALL)
    except PermissionError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    # The umask narrows the mode. A file with content or a second name is not a lock of ours.
    _widened.add(path)
    status = os.fstat(file)
    if stat.S_IMODE(status.st_mode) != _FOR_ALL and (status.st_size, status.st_nlink) == (0, 1):
        with contextlib.suppress(OSError):
            os.fchmod(file, _FOR_ALL)
    return file


def release(file: int) -> None:
    _unlock(file)  # Closing would not do, if the host has forked meanwhile.
    os.close(file)
