"""Takes a run's tasks to a worker, with the user's files and modules. All of this blocks.

The host calls `pack`, and the Dask worker `unpack`. The `Planner` that comes out runs in a child
of that worker, since unpickling a task runs the user's imports.
"""

import dataclasses
import filecmp
import io
import operator
import os
import pickle
import stat
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import islice
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.process.environment import is_installed, user_modules
from aiotune.process.payload import Payload
from aiotune.process.worker_main import unpickle
from aiotune.tasks.around import around_scripts
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.task import Plan, Task

_MAX_FILE_BYTES = 256 << 20  # A larger file is not sent: the workers need it at the same path.
_MAX_PACKAGE_BYTES, _MAX_PACKAGE_FILES = 16 << 20, 20_000
_PATH_HOLDERS = ("aiotune.tasks.", "aiotune.measure.")  # Their objects may hold a task's paths.


@dataclass(frozen=True)
class _BundledFile:
    content: bytes
    mode: int
    times: tuple[int, int]


def pack(tasks: Sequence[Task]) -> bytes:
    needs: dict[str, tuple[Path, ...]] = {}
    errors: dict[str, InputError] = {}
    readable: set[str] = set()
    distinct: dict[int, Dependencies] = {}
    for task in tasks:
        try:
            needs[task.key] = _files_of(task)
            distinct |= {id(found): found for found in task.dependencies()}  # Members share theirs.
            readable.add(task.name)
        except InputError as error:  # If only some workloads have it, the workers report those.
            needs[task.key] = ()
            errors.setdefault(task.name, error)
    for name, failure in errors.items():
        if name not in readable:
            raise InputError(f"{name}: {failure}") from failure.__cause__
    reached = list(distinct.values())
    # Without links, so that a file's copy lies beside the copies of the files that it names.
    paths = {path for task_paths in needs.values() for path in task_paths}
    real = {folder: folder.resolve() for path in paths for folder in path.parents}
    real[Path.cwd()] = Path.cwd()
    real |= {path: real[path.parent] / path.name for path in paths}
    payload = Payload.of(Planner({task.key: task for task in tasks}, needs, real), "A task")
    own_path = [entry for entry in payload.path if not is_installed(entry + os.sep)]
    files = {}
    own = *_own_modules(reached), *_own_data(reached, [payload.folder, *own_path])
    for name in map(str, {*own, *(real[path] for path in paths)}):
        try:
            if (found := os.stat(name)).st_size <= _MAX_FILE_BYTES:
                mode, times = stat.S_IMODE(found.st_mode), (found.st_atime_ns, found.st_mtime_ns)
                files[name] = _BundledFile(Path(name).read_bytes(), mode, times)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    return pickle.dumps((Payload(payload.pickled, payload.folder, own_path), files))


def unpack(packed: bytes | bytearray, root: Path) -> tuple[Payload, str | None]:
    """Returns the planner; and `root`, if the host's files had to be copied under it.

    They need not be where this machine has every one already, as on a shared file system.
    """
    payload, files = pickle.loads(packed)
    if os.path.isdir(payload.folder) and all(map(_is_here, files, files.values())):
        return payload, None
    for name, file in files.items():
        copy = _copy_path(name, root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.content)
        copy.chmod(file.mode | stat.S_IRUSR | stat.S_IWUSR)
        os.utime(copy, ns=file.times)  # A large file's fingerprint is its date.
    (folder := _copy_path(payload.folder, root)).mkdir(parents=True, exist_ok=True)
    path = [str(_copy_path(entry, root)) for entry in payload.path]
    return Payload(payload.pickled, str(folder), path), str(root)


def read_plan(file: Path, received: dict[int, Payload]) -> Plan:
    """Take what `Planner.plan` wrote. `received` holds the payloads that its plans share."""
    new, pickled = pickle.loads(file.read_bytes())
    file.unlink()
    received |= new
    plan: Plan = unpickle(pickled, received)
    return plan


def _files_of(task: Task) -> tuple[Path, ...]:
    return *task.files(), *around_scripts(task)


def _is_here(name: str, file: _BundledFile) -> bool:
    try:
        same_size = os.path.getsize(name) == len(file.content)
        return same_size and Path(name).read_bytes() == file.content
    except OSError:
        return False


def _own_data(reached: Sequence[Dependencies], folders: Sequence[str]) -> list[Path]:
    """The files in the project's `folders` that the code reads; none if they are large."""
    files = [
        Path(file)
        for file in {file for found in reached for file in found.data_files()}
        if any(map(Path(file).is_relative_to, folders)) and os.access(file, os.R_OK)
    ]
    return files if sum(file.stat().st_size for file in files) <= _MAX_FILE_BYTES else []


def _own_modules(reached: Sequence[Dependencies]) -> Iterator[Path]:
    """The source files of the user's modules, be they imported yet or not. A package goes whole."""
    found = (pair for dependencies in reached for pair in dependencies.module_files().items())
    for name, file in {*user_modules(), *found}:
        top = name.partition(".")[0]
        if top in ("aiotune", "__main__", "__mp_main__") or not file.endswith(".py"):
            continue
        path = Path(file).absolute()
        home = path.parent.parent if path.name == "__init__.py" else path.parent
        if path.is_file() and not ("." in name and (home / "__init__.py").exists()):
            yield from _package_sources(path.parent) if path.name == "__init__.py" else [path]


def _package_sources(folder: Path) -> list[Path]:
    """Its sources; none if it is large or part compiled, as a partial copy hides a whole one."""
    files = list(islice(folder.rglob("*"), _MAX_PACKAGE_FILES))
    sources = [file for file in files if file.suffix == ".py" and file.is_file()]
    compiled = any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files)
    large = sum(file.stat().st_size for file in sources) > _MAX_PACKAGE_BYTES
    return [] if compiled or large or len(files) == _MAX_PACKAGE_FILES else sources


def _copy_path(path: str | Path, root: str | Path) -> Path:
    """Where a worker keeps its copy of a file of the host's."""
    return Path(root, os.path.splitdrive(os.path.normpath(path))[1].lstrip("/\\"))


@dataclass
class Planner:
    """Plans the tasks on a worker's machine, with its own compiler and devices."""

    tasks: Mapping[str, Task]  # By `Task.key`.
    needs: Mapping[str, tuple[Path, ...]]  # Each task's files, as the host found them.
    real: Mapping[Path, Path]  # Where those, and the folders above them, really are on the host.
    _redirected: bool = False
    _sent: dict[Payload, int] = field(default_factory=dict)
    _in_place: set[tuple[tuple[Path, ...], ...]] = field(default_factory=set)

    def keys(self) -> list[str]:
        return list(self.tasks)

    def plan(self, key: str, root: str | None, file: str) -> None:
        """Write a task's plan to `file`. `root` holds copies of the host's files, if any."""
        task = self.tasks[key]
        if root is not None:
            if not self._redirected:  # All at once, since members share their attributes.
                copies = {place: _copy_path(real, root) for place, real in self.real.items()}
                copies = {place: copy for place, copy in copies.items() if copy.exists()}
                _redirect(list(self.tasks.values()), copies, {})
                self._redirected = True
            if (files := (self.needs[key], _files_of(task))) not in self._in_place:
                self._require_copies(*files, root)
                self._in_place.add(files)
        plan = task.plan()
        if task.measures_time:
            threads = machine.thread_limits(machine.usable_cores())
            plan = dataclasses.replace(plan, fingerprint={**plan.fingerprint, "threads": threads})
        self._write(plan, Path(file))

    def _write(self, plan: Plan, file: Path) -> None:
        """A payload that plans share is written with the first, and later ones give its number."""
        shared = filter(None, (plan.builder, plan.harness.shared))
        new = dict(enumerate((part for part in shared if part not in self._sent), len(self._sent)))
        numbers = {part: number for number, part in new.items()}
        sent = ChainMap(numbers, self._sent)

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                return sent.get(value) if isinstance(value, Payload) else None

        Pickler(pickled := io.BytesIO()).dump(plan)
        file.write_bytes(pickle.dumps((new, pickled.getvalue())))
        self._sent |= numbers

    def _require_copies(self, needs: Sequence[Path], files: Sequence[Path], root: str) -> None:
        """A path within text, such as a flag, cannot be redirected. It must be right as it is."""
        used = {os.path.realpath(path) for path in files}
        for need in needs:
            copy = _copy_path(self.real[need], root)
            in_place = os.path.realpath(need) in used and (
                not copy.exists() or filecmp.cmp(need, copy, shallow=False)
            )
            if not in_place and os.path.realpath(copy) not in used:
                raise InputError(
                    f"{need} is missing or different there, and the task cannot use a copy. Name "
                    "it by a relative path, or put it on the workers."
                )


def _redirect(value: Any, copies: Mapping[Path, Path], seen: dict[int, tuple[Any, Any]]) -> Any:
    """Point the paths that a task holds at the copies. What holds none stays the same object."""
    if isinstance(value, Path):
        return copies.get(value, value)
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value  # The first is held so that its id is not used again.
    if type(value) is tuple:
        items = [_redirect(item, copies, seen) for item in value]
        if not all(map(operator.is_, items, value)):
            seen[id(value)] = value, tuple(items)
    elif type(value) is list:
        value[:] = [_redirect(item, copies, seen) for item in value]
    elif type(value) is dict:
        value.update({key: _redirect(item, copies, seen) for key, item in value.items()})
    elif isinstance(value, Task) or type(value).__module__.startswith(_PATH_HOLDERS):
        _redirect(getattr(value, "__dict__", None), copies, seen)
    return seen[id(value)][1]
