"""What a run found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiotune.errors import did_you_mean
from aiotune.jsonvalue import Config
from aiotune.tasks.task import Task
from aiotune.trial import Trial


@dataclass(frozen=True)
class TaskResult:
    name: str
    workload: dict[str, Any] = field(repr=False)
    config: Config | None
    """The winner, or None if no candidate worked."""
    cost: float | None
    speedup: float | None
    """How many times faster the winner is than the default, for a timed task with one."""
    check: str
    """What outputs were checked against: `reference`, `default`, or else `unchecked`."""
    default_cost: float | None = field(repr=False)
    error: str | None = field(repr=False)
    """With no winner, the failures grouped by cause."""
    trials: list[Trial] = field(repr=False)
    """In the order measured, those from records first."""


def without_trials(task: Task, error: str) -> TaskResult:
    return TaskResult(task.name, task.workload, None, None, None, "unchecked", None, error, [])


class Result(Mapping[str, TaskResult]):
    """A `TaskResult` by each task's name."""

    def __init__(self, tasks: Sequence[TaskResult], reason: str, seconds: float) -> None:
        self._tasks = {task.name: task for task in tasks}
        self.reason = reason
        """Why the run ended: `trials`, `seconds`, `exhausted`, `early_stopping` or `cancelled`."""
        self.seconds = seconds

    def __getitem__(self, name: str) -> TaskResult:
        if name not in self._tasks:
            hint = did_you_mean(str(name), self._tasks) or f" The tasks are {[*self._tasks]}."
            raise KeyError(f"There is no task {name!r}.{hint}")
        return self._tasks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def __repr__(self) -> str:
        return f"Result({[*self._tasks.values()]}, reason={self.reason!r})"
