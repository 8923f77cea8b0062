"""What `--task` chooses among the tasks of a records folder, and the error if it chooses none."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aiotune.core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from aiotune.records.record import TaskKey

_MAX_LISTED = 12


def is_chosen(key: "TaskKey", task: str | None) -> bool:
    """A name chooses all of a task's workloads, and a label one of them."""
    return task in (None, key.name, key.label)


def unknown_task(folder: Path, task: str, keys: Sequence["TaskKey"], what: str = "") -> InputError:
    """Many workloads of one task would hide the other tasks, so then only names are listed."""
    names, labels = {key.name for key in keys}, {key.label for key in keys}
    shown = names if len(labels) > _MAX_LISTED and len(names) > 1 else labels
    hint = did_you_mean(task, names)
    return InputError(f"{folder} has no task {task!r}{what}.{hint} It has{listed(shown)}")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = [f"and {len(ordered) - _MAX_LISTED:,} more"] if len(ordered) > _MAX_LISTED else []
    return ":" + "".join(f"\n  {name}" for name in [*ordered[:_MAX_LISTED], *more])
