"""The settings of one run."""

import difflib
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from aiotune.core.errors import InputError, did_you_mean, require_amount, require_count
from aiotune.core.timing import Timing
from aiotune.engine.task_scheduler import SHARINGS
from aiotune.engine.user_strategy import OwnStrategy, is_ready_made
from aiotune.search.registry import STRATEGIES
from aiotune.tasks.task import Task

DEFAULT_PATIENCE = 1000


class RunOptions(TypedDict, total=False):
    """The keywords of `tune` and `Engine.start`. `Options` has their meanings and defaults."""

    trials: int | None
    seconds: float | None
    early_stopping: int | None
    strategy: str | OwnStrategy
    warm_start: bool | str | os.PathLike[str]
    sharing: str
    seed: int | None
    build_timeout: float
    run_timeout: float
    timing: Timing
    confirm: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    trials: int | None = None
    """Distinct configs over all tasks, those that records supply included."""
    seconds: float | None = None
    """The wall time of the whole run."""
    early_stopping: int | None = None
    """A task stops after this many trials in a row that bring no new best."""
    strategy: str | OwnStrategy = "xgb"
    warm_start: bool | str | os.PathLike[str] = True
    """Whether records of like tasks guide the search; or more records, to be guided by."""
    sharing: str = "gain"
    """How the tasks share the budget."""
    seed: int | None = None
    build_timeout: float = 60.0
    run_timeout: float = 30.0
    timing: Timing = field(default_factory=Timing)
    confirm: bool = True
    """Whether leaders are re-timed, and finalists raced."""

    def __post_init__(self) -> None:
        for name, least in (("trials", 0), ("early_stopping", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)
        if self.seconds is not None:
            require_amount("seconds", self.seconds)
        require_amount("build_timeout", self.build_timeout)
        require_amount("run_timeout", self.run_timeout)
        if not isinstance(self.warm_start, bool | str | os.PathLike):
            raise InputError(f"warm_start is True, False or a path, not {self.warm_start!r}.")
        own = callable(self.strategy) or is_ready_made(self.strategy)
        for name, choices in (("strategy", STRATEGIES), ("sharing", SHARINGS))[own:]:
            if not isinstance(choice := getattr(self, name), str) or choice not in choices:
                raise InputError(
                    f"There is no {name} {choice!r}.{did_you_mean(str(choice), choices)} "
                    f"Choose from {', '.join(choices)}"
                    f"{', or give an object with ask and tell' if name == 'strategy' else ''}."
                )
        if not isinstance(self.timing, Timing):
            raise InputError(f"timing must be an aiotune.Timing, not {self.timing!r}.")

    @classmethod
    def of(cls, keywords: RunOptions) -> "Options":
        for word in keywords.keys() - RunOptions.__annotations__:
            hint = did_you_mean(word, RunOptions.__annotations__)
            if timing := difflib.get_close_matches(word, Timing.__dataclass_fields__, 1, 0.8):
                hint = f" Write timing=Timing({timing[0]}=...)."
            if word == "scheduler":
                hint = " A Dask scheduler is given as runner=, and gain or round-robin as sharing=."
            raise TypeError(f"There is no tuning option {word!r}.{hint}")
        return cls(**keywords)

    @property
    def patience(self) -> int | None:
        """A search with no budget at all must still end. A grid ends with its space."""
        if (self.trials, self.seconds, self.early_stopping) == (None, None, None):
            return None if self.strategy == "grid" else DEFAULT_PATIENCE
        return self.early_stopping


def as_tasks(given: Any) -> list[Task]:
    several = isinstance(given, Iterable) and not isinstance(given, str | dict)
    tasks: list[Task] = list(given) if several else [given]
    for task in tasks:
        if not isinstance(task, Task):
            raise InputError(
                f"tasks must be a task, such as a CKernel, or a list of them, not {task!r}."
            )
    if not tasks:
        raise InputError("There is nothing to tune: tasks is empty.")
    for name, count in Counter(task.name for task in tasks).items():
        if count > 1:
            raise InputError(
                f"Duplicate task name {name!r}: {count} tasks have it. Give each its own name=."
            )
    return tasks
