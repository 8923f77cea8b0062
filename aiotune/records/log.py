"""A records folder: one JSON Lines file per run. All of this blocks, so it runs off the loop."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from aiotune.core import machine, textfile
from aiotune.core.atomic import atomic_write
from aiotune.core.errors import InputError
from aiotune.records import winners_file
from aiotune.records.record import HeadCache, NewerFormat, Record, newer_format, parse

Warn = Callable[[str], None]

MAX_LINE = 16 << 20
DISPATCH_MARK = "aiotune_dispatch"

_ENDINGS = ".jsonl", ".jsonl.gz"
_ANY_SIZE = 1 << 62  # A log is read a line at a time.
_SNIFFED_CHARACTERS = 4096
_DISPATCH_START = re.compile(rf'"{DISPATCH_MARK}"\s*+:')


class LogWriter:
    """Appends to a file of its own, so it needs no lock. The file appears with its first line.

    Lines that the folder does not take go to a spill file in the user's temporary folder, where
    `read` finds them too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name: str | None = None
        self._unwritten = bytearray()
        self.spill_file: Path | None = None
        """The spill file with the unwritten lines, if there are any and it could be written."""
        self._unspilled = bytearray()

    def append(self, records: Sequence[Record]) -> None:
        """If this raises OSError, the next call carries on from the byte where it stopped."""
        lines = "".join(record.to_line() for record in records).encode()
        self._unwritten += lines
        if not self._unwritten:
            return
        if self._name is None:
            self._name = f"{timestamp()}-{secrets.token_hex(3)}"
        try:
            _append(self._folder / f"{self._name}.jsonl", self._unwritten)
        except OSError:
            if self.spill_file is None and not self._unspilled:
                # Spill from the start of the first line that was not written whole.
                written = len(lines) - len(self._unwritten)
                lines = lines[lines.rfind(b"\n", 0, written) + 1 :]
            self._unspilled += lines
            with contextlib.suppress(OSError, InputError):
                spill_file = _spill_folder(self._folder, create=True) / f"{self._name}_late.jsonl"
                _append(spill_file, self._unspilled)
                self.spill_file = spill_file
            raise
        self._unspilled.clear()
        if self.spill_file is not None:
            self.spill_file.unlink(missing_ok=True)
            self.spill_file = None


def timestamp(moment: datetime | None = None) -> str:
    """The start of a file's name. Names sort by time, and files are read in that order."""
    return (moment or datetime.now(UTC)).strftime("%Y%m%dT%H%M%S.%fZ")


def folder_digest(folder: Path) -> str:
    """A name for what the temporary folder holds on a records folder's behalf."""
    return hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:16]


def _append(path: Path, data: bytearray) -> None:
    """Append `data` to the file, and remove from `data` whatever was written."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(path, "ab", buffering=0) as file:
            while data:
                del data[: file.write(data)]
    except OSError:
        with contextlib.suppress(OSError):
            if path.is_file() and not path.stat().st_size:  # A full disk took the name alone.
                path.unlink()
        raise


def _spill_folder(folder: Path, *, create: bool = False) -> Path:
    return machine.user_folder(create=create) / "unsaved" / folder_digest(folder)


def _spilled_files(folder: Path) -> list[Path]:
    try:
        return list(_spill_folder(folder).glob("*.jsonl"))
    except (OSError, InputError):
        return []


def recover_spilled(folder: Path) -> None:
    """Move into the folder the lines that it could not take before, if it can now."""
    for file in _spilled_files(folder):
        with contextlib.suppress(OSError):
            with atomic_write(folder / f"{file.stem}{secrets.token_hex(2)}.jsonl") as temporary:
                shutil.copyfile(file, temporary)
            file.unlink()


def create_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise InputError(f"records must be a folder, but {folder} is a file.") from None
    except OSError as error:
        raise InputError(f"Cannot create the records folder {folder}: {error.strerror}.") from None


def refuse_as_output(output: Path, records: Path) -> None:
    """Raise if writing `output` could overwrite records, or pass for them."""
    if output.name.endswith(_ENDINGS) or (output.exists() and output.samefile(records)):
        raise InputError(f"Cannot write {output}, as records may be lost. Give it another name.")


def files(path: Path, among: Iterable[str] | None = None) -> list[Path]:
    """A folder's files of records, oldest first; or just the file that is given.

    With `among`, only those names in the folder are looked at. Spill files count either way.
    """
    try:
        if not path.is_dir():
            return [path]
        present = (name for name in among or () if os.path.lexists(path / name))
        listed = os.listdir(path) if among is None else present
        # Hidden files are left by editors, and by macOS beside whatever it copies.
        names = {name for name in listed if name.endswith(_ENDINGS) and name[0] != "."}
        names -= {f"{name}.gz" for name in names}
        logs = [path / name for name in names] + _spilled_files(path)
        return sorted(filter(Path.is_file, logs), key=lambda file: file.name)
    except OSError as error:
        raise InputError(f"Cannot read records from {error.filename}: {error.strerror}.") from None


def read(path: Path, warn: Warn) -> Iterator[Record]:
    """The records of a folder or of one file, oldest first. Damage is reported and skipped."""
    yield from read_files(files(path), warn)


def read_files(paths: Iterable[Path], warn: Warn) -> Iterator[Record]:
    heads: HeadCache = {}
    for path in paths:
        if not path.name.endswith(_ENDINGS) and winners_file.matches(_start_of(path)):
            yield from winners_file.read(textfile.read_text(path), path)
        elif holds_dispatchers(path):
            raise InputError(f"{path} holds a dispatcher, and no records. Best.load reads it.")
        else:
            yield from _read_file(path, warn, heads)


def holds_dispatchers(path: Path) -> bool:
    return not path.name.endswith(_ENDINGS) and bool(_DISPATCH_START.search(_start_of(path)))


def _start_of(path: Path) -> str:
    if not path.is_file():  # A pipe can be read only once.
        return ""
    with textfile.open_text(path, _ANY_SIZE) as text:
        return text.read(_SNIFFED_CHARACTERS)


def _read_file(path: Path, warn: Warn, heads: HeadCache) -> Iterator[Record]:
    first_damage, damaged, number = "", 0, 0
    with textfile.open_text(path, _ANY_SIZE) as text:
        while line := text.readline(MAX_LINE):
            number += 1
            if len(line) == MAX_LINE:
                raise InputError(f"{path}, line {number} is over {MAX_LINE >> 20} MB long.")
            if not (content := line.strip().lstrip("\ufeff")) or content.startswith(("#", "//")):
                continue
            try:
                record = parse(content, heads)
            except NewerFormat as newer:
                raise newer_format(f"{path}, line {number}", newer) from None
            except ValueError as error:
                # An unfinished last line is what a kill, or a run still going, leaves.
                if line.endswith("\n"):
                    first_damage = first_damage or f"line {number} was skipped: {error}"
                    damaged += 1
            else:
                yield record
    if damaged:
        more = f" So were {damaged - 1} more." if damaged > 1 else ""
        hint = "" if path.name.endswith(_ENDINGS) else " For another tuner's, see `aiotune import`."
        warn(f"{path}, {first_damage}.{more}{hint}")
