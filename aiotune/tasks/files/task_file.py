"""What a task file holds."""

from dataclasses import dataclass, field
from typing import Any

from aiotune.core.errors import InputError
from aiotune.tasks.task import Task


@dataclass(frozen=True)
class TaskFile:
    tasks: list[Task]
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `tune`, and fields of `Timing`."""
    notes: list[str] = field(default_factory=list)
    """What the file asks for and does not get."""
    obstacle: InputError | None = None
    """Why its tasks can be listed, but not tuned."""
