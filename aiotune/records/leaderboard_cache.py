"""A folder's standings, with those of its older files kept in a cache. This blocks.

The cache is in the user's temporary folder, so the records' folder is only ever read. It is used
only while the files that it was made from are unchanged and still the first in order.
"""

import contextlib
import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.textfile import write_text
from aiotune.process.gil import yielding_gil
from aiotune.records import log
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import REPLAY_OF

UNCACHED_BYTES = 2 << 20
"""The latest files, up to this much, are read every time: a run may still be adding to them."""

_FINE_TICK, _COARSE_TICK = 0.05, 2.5
_SECOND = 1_000_000_000


def load_leaderboard(
    path: Path, warn: Callable[[str], None], replay: str | None = None
) -> Leaderboard:
    """Replays are left out, but for the one whose device is `replay`."""
    files = log.files(path)
    older = _older(files) if replay is None else []
    standings = _through_cache(path, older, warn) if older else Leaderboard()
    _fold(standings, files[len(older) :], warn, replay)
    return standings


def _fold(
    standings: Leaderboard, files: Sequence[Path], warn: Callable[[str], None], replay: str | None
) -> None:
    records = log.read_files(files, warn)
    # Courtesy takes time, and is for an event loop that waits on the main thread.
    aside = threading.current_thread() is not threading.main_thread()
    for record in yielding_gil(records) if aside else records:
        if not (device := record.subject.device).startswith(REPLAY_OF) or device == replay:
            standings.add(record)


def _older(files: Sequence[Path]) -> list[Path]:
    older, size = list(files), 0
    with contextlib.suppress(OSError):  # Reading the file will say what is wrong with it.
        while older and (size := size + older[-1].stat().st_size) <= UNCACHED_BYTES:
            older.pop()
        return older
    return []


def _through_cache(path: Path, files: Sequence[Path], warn: Callable[[str], None]) -> Leaderboard:
    stamps = _stamps(files)
    standings, warnings, done = _recall(path, stamps) or (Leaderboard(), [], 0)
    _fold(standings, files[done:], warnings.append, None)
    # A file that changes meanwhile will not match its stamp, which was taken before it was read.
    if stamps is not None and done < len(files):
        with contextlib.suppress(OSError, InputError, ValueError):
            body = json.dumps([_code(), stamps, warnings, standings.to_json()])
            write_text(_cache_file(path, create=True), [_checksum(body), "\n", body])
    for warning in warnings:
        warn(warning)
    return standings


def _recall(path: Path, stamps: list[Any] | None) -> tuple[Leaderboard, list[str], int] | None:
    with contextlib.suppress(OSError, InputError, ValueError):
        checksum, body = _cache_file(path, create=False).read_text("ascii").split("\n")
        if stamps is not None and checksum == _checksum(body):
            code, then, warnings, state = json.loads(body)
            if code == _code() and then == stamps[: len(then)]:
                return Leaderboard.from_json(state), warnings, len(then)
    return None


def _stamps(files: Sequence[Path]) -> list[Any] | None:
    """What any later change to the files would alter. None if that cannot be had."""
    try:
        for _ in range(2):
            now, found = time.time(), [file.stat() for file in files]
            # A second change within one tick of the file system's clock would leave no trace.
            ticks = [_FINE_TICK if one.st_ctime_ns % _SECOND else _COARSE_TICK for one in found]
            if all(now - one.st_ctime > tick for one, tick in zip(found, ticks, strict=True)):
                return [*map(_stamp, files, found)]
            time.sleep(_FINE_TICK)
    except OSError:
        pass
    return None


def _stamp(file: Path, found: os.stat_result) -> list[Any]:
    """A program can set a file's mtime back, but not its ctime. Windows has no such time."""
    stamp = [str(file), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    if sys.platform == "win32":
        with file.open("rb") as content:
            stamp.append(hashlib.file_digest(content, "sha256").hexdigest())
    return stamp


def _code() -> str:
    """Another version of aiotune may read the same records otherwise."""
    sources = sorted(Path(__file__).parent.glob("*.py*"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _cache_file(path: Path, *, create: bool) -> Path:
    return machine.user_folder(create=create) / "standings" / log.key_of(path)
