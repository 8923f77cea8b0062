"""Plans a run's tasks on a worker's machine, with its own compiler and devices.

This runs in a child of the Dask worker, since unpickling a task runs the user's imports.
"""

import dataclasses
import filecmp
import operator
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.tasks.task import Task

_HOLDERS = ("aiotune.tasks.", "aiotune.measure.")


def copy_of(path: str | Path, root: str | Path) -> Path:
    """Where a worker keeps its copy of a file of the host's."""
    return Path(root, os.path.splitdrive(os.path.normpath(path))[1].lstrip("/\\"))


@dataclass
class Planner:
    tasks: Sequence[Task]
    needs: Mapping[str, Sequence[Path]]
    """Each task's files, as the host found them."""
    real: Mapping[Path, Path]
    """Where those, and the folders above them, really are on the host."""

    def names(self) -> list[str]:
        return [task.name for task in self.tasks]

    def plan(self, name: str, root: str | None, file: str) -> None:
        """Write a task's plan to `file`. `root` holds copies of the host's files, if any."""
        task = next(task for task in self.tasks if task.name == name)
        if root is not None:
            copies = {place: copy_of(real, root) for place, real in self.real.items()}
            _redirect(task, {place: copy for place, copy in copies.items() if copy.exists()}, set())
            self._require_copies(task, root)
        plan = task.plan()
        if task.measures_time:
            threads = machine.thread_limits(machine.usable_cores())
            plan = dataclasses.replace(plan, fingerprint={**plan.fingerprint, "threads": threads})
        Path(file).write_bytes(pickle.dumps(plan))

    def _require_copies(self, task: Task, root: str) -> None:
        """A path within text, such as a flag, cannot be redirected. It must be right as it is."""
        used = {os.path.realpath(path) for path in task.files()}
        for need in self.needs[task.name]:
            copy = copy_of(self.real[need], root)
            in_place = os.path.realpath(need) in used and (
                not copy.exists() or filecmp.cmp(need, copy, shallow=False)
            )
            if not in_place and os.path.realpath(copy) not in used:
                raise InputError(
                    f"{need} is missing or different there, and the task cannot use a copy. Name "
                    "it by a relative path, or put it on the workers."
                )


def _redirect(value: Any, copies: Mapping[Path, Path], seen: set[int]) -> Any:
    """Point the paths that a task holds at the copies. What holds none stays the same object."""
    if isinstance(value, Path):
        return copies.get(value, value)
    if id(value) in seen:
        return value
    seen.add(id(value))
    if type(value) is tuple:
        items = [_redirect(item, copies, seen) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple(items)
    if type(value) is list:
        value[:] = [_redirect(item, copies, seen) for item in value]
    elif type(value) is dict:
        value.update({key: _redirect(item, copies, seen) for key, item in value.items()})
    elif isinstance(value, Task) or type(value).__module__.startswith(_HOLDERS):
        _redirect(getattr(value, "__dict__", None), copies, seen)
    return value
