"""What it takes for several configs to use one build: which files it read, and copies of it."""

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

_IN_ALL_EVENTS = 0xFFF
_EVENT = struct.Struct("i12x")  # Its watch. An event of a watched file has no name after it.
_OVERFLOW = -1
_MACH_O = b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"
_OWN_PARTS = 3  # So many of a folder's last names tell it from any other, however it is reached.


@contextlib.contextmanager
def untouched_files(folder: Path, names: Sequence[str]) -> Iterator[list[str]]:
    """Gives a list that afterwards holds the `names` that no process opened, linked or moved.

    Only Linux's inotify can show that, so elsewhere the list stays empty.
    """
    untouched: list[str] = []
    if sys.platform != "linux" or not names:
        yield untouched
        return
    libc = ctypes.CDLL(None)
    if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        yield untouched  # A user may have only so many.
        return
    try:
        watches = {}
        for name in names:
            watch = libc.inotify_add_watch(descriptor, os.fsencode(folder / name), _IN_ALL_EVENTS)
            with (folder / name).open("rb") as file:
                status = os.fstat(file.fileno())
            if watch in _notified(descriptor) - {_OVERFLOW}:  # Not every file system notifies.
                watches[name] = watch, status
        yield untouched
        notified = _notified(descriptor)
        for name, (watch, status) in watches.items():
            with contextlib.suppress(OSError):  # A file hears nothing if its folder is moved.
                is_in_place = os.path.samestat(status, os.lstat(folder / name))
                if is_in_place and not notified & {watch, _OVERFLOW}:
                    untouched.append(name)
    finally:
        os.close(descriptor)


def _notified(descriptor: int) -> set[int]:
    watches: set[int] = set()
    with contextlib.suppress(BlockingIOError):
        while events := os.read(descriptor, 1024 * _EVENT.size):
            watches.update(watch for (watch,) in _EVENT.iter_unpack(events))
    return watches


def copy_build(source: Path, target: Path) -> None:
    """Copy a folder with its times, and put the copy's path wherever it holds its own.

    CMake, libtool and venv all write their folder's path into what they make. The two paths must be
    of one length, so that a binary stays valid: conda relocates its packages in the same way.
    """
    old, new = (Path(*path.parts[-_OWN_PARTS:]) for path in (source, target))
    if len(bytes(old)) != len(bytes(new)):
        raise OSError(f"{source} and {target} differ in length")
    spellings = {bytes(old): bytes(new), os.fsencode(old.as_posix()): os.fsencode(new.as_posix())}
    copy_file = functools.partial(_copy_file, spellings)
    shutil.copytree(source, target, symlinks=True, copy_function=copy_file)
    for parent, folders, files in os.walk(target):
        for link in filter(Path.is_symlink, (Path(parent, name) for name in (*folders, *files))):
            if str(old) in (text := os.readlink(link)):
                link.unlink()
                link.symlink_to(text.replace(str(old), str(new)))


def _copy_file(spellings: dict[bytes, bytes], source: str, target: str) -> None:
    shutil.copyfile(source, target)
    if os.path.getsize(target):
        with open(target, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            # A change would break its signature. The original stays for as long as its copies.
            is_signed = content[:4] in _MACH_O
            for old, new in () if is_signed else spellings.items():
                start = 0
                while (start := content.find(old, start)) >= 0:
                    content[start : start + len(old)] = new
                    start += len(old)
    shutil.copystat(source, target)
