"""Object files on disk, shared by all of a user's processes.

An entry is the object followed by its SHA-256, which linkers ignore. So one rename publishes both,
and no lock is needed.
"""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from aiotune.core import machine
from aiotune.core.atomic import atomic_write

MAX_BYTES = 512 << 20
IN_USE_SECONDS = 900
"""An entry that was used so lately is never removed, as a linker may be about to read it."""
_SHARDS = 256  # By a key's last two hex digits, so that a write lists only a few entries.
_CHECKSUM_BYTES = 32


def find(key: str) -> Path | None:
    """The entry's path, unless it is missing or damaged."""
    for path in _paths(key):
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            if entry[-_CHECKSUM_BYTES:] == _checksum(key, entry[:-_CHECKSUM_BYTES]):
                with contextlib.suppress(OSError):  # A read-only cache still serves.
                    os.utime(path)
                return path
    return None


def store(key: str, content: bytes) -> Path:
    """Write an entry to the first cache folder that takes it."""
    failures = []
    for path in _paths(key):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary:
                temporary.write_bytes(content + _checksum(key, content))
            _evict(path.parent)
        except OSError as error:
            failures.append(f"{path.parent.parent}: {error.strerror}")
        else:
            return path
    raise OSError(f"Cannot store a compiled kernel ({'; '.join(failures)}). Set AIOTUNE_CACHE_DIR.")


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _paths(key: str) -> Iterator[Path]:
    entry = Path("objects", key[-2:], f"{key}.o")
    with contextlib.suppress(RuntimeError):  # The user has no home folder.
        yield _cache_folder() / entry
    yield machine.user_folder() / entry


def _cache_folder() -> Path:
    if chosen := os.environ.get("AIOTUNE_CACHE_DIR"):
        return Path(chosen).absolute()
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    if os.path.isabs(parent := os.environ.get(variable, "")):
        return Path(parent, "aiotune")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "aiotune"


def _evict(shard: Path) -> None:
    """Remove the least recently used entries that exceed the shard's part of the limit."""
    entries = []
    for path in shard.iterdir():
        with contextlib.suppress(OSError):  # Another process has removed it.
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for used, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES // _SHARDS and used < time.time() - IN_USE_SECONDS:
            with contextlib.suppress(OSError):
                path.unlink()
