"""The options of one run, and the checks of those and of its list of tasks."""

import difflib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from aiotune.core.errors import InputError, did_you_mean, require_amount, require_count
from aiotune.core.timing import Timing
from aiotune.engine.task_scheduler import SHARINGS
from aiotune.engine.user_strategy import UserStrategy, is_strategy_object
from aiotune.search.registry import STRATEGIES
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.task import Task
from aiotune.tasks.workloads import members, parent_of, require_alike

DEFAULT_PATIENCE = 1000
_SERVICE_TRIALS = 200


class RunOptions(TypedDict, total=False):
    """The keywords of `tune` and `Engine.start`. `Options` has their meanings and defaults."""

    trials: int | None
    seconds: float | None
    early_stopping: int | None
    strategy: str | UserStrategy
    warm_start: bool | str | os.PathLike[str]
    sharing: str
    seed: int | None
    build_timeout: float
    run_timeout: float
    timing: Timing
    confirm: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    trials: int | None = None  # Pairs of config and workload in all tasks, recorded ones included.
    seconds: float | None = None  # The wall time of the whole run.
    early_stopping: int | None = None  # A task stops after so many trials with no new best.
    strategy: str | UserStrategy = "xgb"
    warm_start: bool | str | os.PathLike[str] = True
    """Whether records of related tasks guide the search; or the path of more such records."""
    sharing: str = "gain"  # How the tasks share the budget.
    seed: int | None = None
    build_timeout: float = 60.0
    run_timeout: float = 30.0
    timing: Timing = field(default_factory=Timing)
    confirm: bool = True  # Whether drift is monitored, and the finalists are raced.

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
        if not (callable(self.strategy) or is_strategy_object(self.strategy)):
            or_own = ", or give an object with ask and tell"
            _require_choice("strategy", self.strategy, STRATEGIES, or_own)
        _require_choice("sharing", self.sharing, SHARINGS)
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

    def patience(self, task: Task) -> int | None:
        """`early_stopping`, or a default if there is no budget at all. A finite grid needs none."""
        if (self.trials, self.seconds, self.early_stopping) == (None, None, None):
            is_endless = isinstance(task, KnobTask) and task.space.continuous
            return None if self.strategy == "grid" and not is_endless else DEFAULT_PATIENCE
        return self.early_stopping


def with_default_budget(options: RunOptions) -> RunOptions:
    """In a service, a run that was given no budget ends sooner than it would elsewhere."""
    if all(options.get(name) is None for name in ("trials", "seconds", "early_stopping")):
        return options | {"trials": _SERVICE_TRIALS}
    return options


def _require_choice(name: str, choice: object, choices: Collection[str], more: str = "") -> None:
    if not isinstance(choice, str) or choice not in choices:
        hint = f"{did_you_mean(str(choice), choices)} Choose from {', '.join(choices)}{more}."
        raise InputError(f"There is no {name} {choice!r}.{hint}")


def as_tasks(given: Any) -> list[Task]:
    """A run's tasks, where one that has `workloads` is replaced by its members."""
    tasks = [member for task in list_tasks(given) for member in members(task)]
    for name, group in by_name(tasks).items():
        if len(group) > 1:
            _require_one_task(name, group)
    return tasks


def by_name(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    named: dict[str, list[Task]] = {}
    for task in tasks:
        named.setdefault(task.name, []).append(task)
    return named


def groups_of(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    """By name, the members that share one, or that come from a task's `workloads`."""
    named = by_name(tasks).items()
    return {name: group for name, group in named if group[1:] or parent_of(group[0]).workloads}


def list_tasks(given: Any) -> list[Task]:
    several = isinstance(given, Iterable) and not isinstance(given, str | dict)
    tasks: list[Task] = list(given) if several else [given]
    for task in tasks:
        if not isinstance(task, Task):
            raise InputError(
                f"tasks must be a task, such as a CKernel, or a list of them, not {task!r}."
            )
    if not tasks:
        raise InputError("There is nothing to tune: tasks is empty.")
    return tasks


def _require_one_task(name: str, group: list[Task]) -> None:
    """Refuse tasks of one name unless they can be one task's workloads."""
    if not any(task.workload for task in group):
        raise InputError(
            f"Duplicate task name {name!r}: {len(group)} tasks have it. Give each its own name=, "
            "or its own workload=."
        )
    knobs = {knob for task in group if isinstance(task, KnobTask) for knob in task.space.knobs}
    require_alike(name, [task.workload for task in group], knobs)
    if len({(task.maximize, task.timed, *task.objectives.items()) for task in group}) > 1:
        raise InputError(
            f"{name}: tasks of one name must have one kind of cost, but only some of these are "
            "timed, or maximised, or have its objectives. Give those another name=."
        )
