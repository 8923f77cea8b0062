"""A run's tasks, packed with the user's files and modules that they need. All of this blocks."""

import os
import pickle
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import islice
from pathlib import Path

from aiotune.core.errors import InputError
from aiotune.process.environment import is_installed
from aiotune.process.payload import Payload
from aiotune.runners.dask.planner import Planner, copy_of
from aiotune.tasks.task import Task

MAX_FILE_BYTES = 256 << 20
"""A task's file that is larger is not sent. It has to be on the workers, at the same path."""
_MAX_PACKAGE_BYTES, _MAX_PACKAGE_FILES = 16 << 20, 20_000


@dataclass(frozen=True)
class _File:
    content: bytes
    mode: int
    times: tuple[int, int]


def pack(tasks: Sequence[Task]) -> bytes:
    needs = {}
    for task in tasks:
        try:
            needs[task.name] = task.files()
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from error.__cause__
    # Without links, so that a file's copy lies beside the copies of the files that it names.
    paths = {path for some in needs.values() for path in some}
    real = {folder: folder.resolve() for path in paths for folder in path.parents}
    real[Path.cwd()] = Path.cwd()
    real |= {path: real[path.parent] / path.name for path in paths}
    payload = Payload.of(Planner(list(tasks), needs, real), "A task")
    own_path = [entry for entry in payload.path if not is_installed(entry + os.sep)]
    files = {}
    for name in map(str, {*_own_modules(), *(real[path] for path in paths)}):
        try:
            if (found := os.stat(name)).st_size <= MAX_FILE_BYTES:
                times = found.st_atime_ns, found.st_mtime_ns
                files[name] = _File(Path(name).read_bytes(), stat.S_IMODE(found.st_mode), times)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    return pickle.dumps((Payload(payload.pickled, payload.folder, own_path), files))


def unpack(luggage: bytes | bytearray, root: Path) -> tuple[Payload, str | None]:
    """The planner; and `root`, if the host's files had to be copied under it.

    They need not be where this machine has every one already, as on a shared file system.
    """
    payload, files = pickle.loads(luggage)
    if os.path.isdir(payload.folder) and all(_is_here(*one) for one in files.items()):
        return payload, None
    for name, file in files.items():
        copy = copy_of(name, root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.content)
        copy.chmod(file.mode | stat.S_IRUSR | stat.S_IWUSR)
        os.utime(copy, ns=file.times)  # A large file's fingerprint is its date.
    (folder := copy_of(payload.folder, root)).mkdir(parents=True, exist_ok=True)
    path = [str(copy_of(entry, root)) for entry in payload.path]
    return Payload(payload.pickled, str(folder), path), str(root)


def _is_here(name: str, file: _File) -> bool:
    try:
        return (
            os.path.getsize(name) == len(file.content) and Path(name).read_bytes() == file.content
        )
    except OSError:
        return False


def _own_modules() -> Iterator[Path]:
    """The user's imported modules, as opposed to installed ones. A package goes whole."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("aiotune", "__main__", "__mp_main__"):
            continue
        try:  # Through `__dict__`, since asking a lazy module for an attribute would load it.
            file = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if not isinstance(file, str) or not file.endswith(".py") or is_installed(file):
            continue
        path = Path(file).absolute()
        home = path.parent.parent if path.name == "__init__.py" else path.parent
        if path.is_file() and not ("." in name and (home / "__init__.py").exists()):
            yield from _package(path.parent) if path.name == "__init__.py" else [path]


def _package(folder: Path) -> list[Path]:
    """Nothing if it is large or has compiled parts: a partial copy would hide an installed one."""
    files = list(islice(folder.rglob("*"), _MAX_PACKAGE_FILES))
    sources = [file for file in files if file.suffix == ".py" and file.is_file()]
    compiled = any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files)
    large = sum(file.stat().st_size for file in sources) > _MAX_PACKAGE_BYTES
    return [] if compiled or large or len(files) == _MAX_PACKAGE_FILES else sources
