"""What a run found: a `Result`, with a `TaskResult` for each task."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiotune.core import machine
from aiotune.core.errors import did_you_mean
from aiotune.core.imports import MissingExtra, install_command
from aiotune.core.jsonvalue import Config
from aiotune.core.peak_speed import beyond_peak, cores_if_alone
from aiotune.core.trial import Metrics, Trial
from aiotune.engine.task_state import TaskState
from aiotune.records.record import TaskKey
from aiotune.records.trial_table import TrialTable
from aiotune.search.importance import importance
from aiotune.tasks.task import KnobTask, Task

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    name: str
    workload: dict[str, Any] = field(repr=False)
    config: Config | None = None
    """The winner, or None if no candidate worked."""
    cost: float | None = None
    interval: tuple[float, float] | None = None
    """A 95% confidence interval of `cost`. None if there was no race."""
    speedup: float | None = None
    """How many times faster the winner is than the default, for a timed task with one."""
    speedup_interval: tuple[float, float] | None = field(default=None, repr=False)
    tie: bool | None = None
    """Whether some finalist could not be told from the winner. None if there was no race."""
    tied: list[Config] = field(default_factory=list, repr=False)
    drift: float | None = field(default=None, repr=False)
    """A leader's slowest re-timing over its fastest, if it was re-timed during the search."""
    check: str = "unchecked"
    """What outputs were checked against: `reference`, `default`, or else `unchecked`."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to doubt the winner: a suspect default, no second input, or an impossible speed."""
    default_cost: float | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)
    """With no winner, the failures grouped by cause."""
    trials: list[Trial] = field(default_factory=list, repr=False)
    """In the order measured, those from records first."""
    metrics: Metrics = field(default_factory=dict, repr=False)
    """The winner's, if the task has more than one."""
    maximize: bool = field(default=False, repr=False)
    device: str = field(default="", repr=False)
    """The model of device that all of this was measured on."""
    _others: tuple["TaskResult", ...] = field(default=(), repr=False)
    _outsider: Trial | None = field(default=None, repr=False, compare=False)
    """A default that lies outside the space, and so says nothing of its knobs."""
    _subject: TaskKey | None = field(default=None, repr=False, compare=False)

    @property
    def by_device(self) -> dict[str, "TaskResult"]:
        """This result, then those of a cluster's other models of device."""
        return {result.device: result for result in (self, *self._others)}

    @functools.cached_property
    def importance(self) -> dict[str, float]:
        """Each knob's share in the differences between the trials, the largest first."""
        sign = -1 if self.maximize else 1
        trials = [trial for trial in self.trials if trial is not self._outsider]
        losses = [None if trial.cost is None else sign * trial.cost for trial in trials]
        return importance([trial.config for trial in trials], losses)

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each trial, on every device. It needs pandas."""
        return _as_dataframe([self])

    def _repr_html_(self) -> str:
        return _as_html([self])


class Result(Mapping[str, TaskResult]):
    """A `TaskResult` by each task's name."""

    def __init__(self, tasks: Sequence[TaskResult], reason: str, seconds: float) -> None:
        """Of the results that share a name, the first with a winner stands for the rest."""
        self._tasks: dict[str, TaskResult] = {}
        named: dict[str, list[TaskResult]] = {}
        for task in tasks:
            named.setdefault(task.name, []).append(task)
        for name, results in named.items():
            first, *others = sorted(results, key=lambda result: result.config is None)
            self._tasks[name] = dataclasses.replace(first, _others=tuple(others))
        self.reason = reason
        """Why the search ended, as in `RunFinished`."""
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

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each trial of each task. It needs pandas."""
        return _as_dataframe(self._tasks.values())

    def _repr_html_(self) -> str:
        return _as_html(self._tasks.values())


def without_trials(task: Task, error: str) -> TaskResult:
    return TaskResult(name=task.name, workload=task.workload, error=error)


def from_state(state: TaskState, error: str | None) -> TaskResult:
    task, winner, race = state.task, state.leader, state.race_stats
    cost = None if winner is None else winner.cost
    default_cost = state.default_cost()
    by_default = state.plan.baseline is not None and state.plan.baseline == task.default
    check = "default" if by_default else "reference"
    default_in_space = isinstance(task, KnobTask) and task.default in task.space
    return TaskResult(
        name=task.name,
        workload=task.workload,
        config=None if winner is None else copy.deepcopy(winner.config),
        cost=cost,
        interval=race.interval if race else None,
        speedup=default_cost / cost if task.timed and cost and default_cost else None,
        speedup_interval=race.speedup_interval if race else None,
        tie=bool(race.tied) if race else None,
        tied=copy.deepcopy(race.tied) if race else [],
        drift=race.drift if race else state.drift.ratio,
        check=check if winner is not None and winner.checked else "unchecked",
        warnings=warnings_of(state),
        default_cost=default_cost,
        error=error,
        trials=state.trials,
        metrics={} if winner is None else dict(winner.metrics),
        maximize=task.maximize,
        device=state.task_key.device,
        _outsider=None if default_in_space else state.default,
        _subject=state.task_key,
    )


def warnings_of(state: TaskState) -> list[str]:
    """`flops` is judged anew each time, since it can change without outdating records."""
    if (winner := state.leader) is None:
        return [*filter(None, [state.default_warning])]
    task, plan, cores = state.task, state.plan, None
    if plan.shell_build or any(device.kind == "cpu" for device in plan.devices):
        threads = state.task_key.fingerprint.get("threads", "").partition(" ")[0]
        cores = int(threads) if threads.isdigit() else None
    elif state.task_key.device == machine.cpu_name():
        cores = cores_if_alone()
    seconds = winner.cost if task.timed else winner.metrics.get("time")
    too_fast = beyond_peak(seconds or 0, cores, flops=task.flops) if not plan.recorded else None
    return [*filter(None, [state.default_warning, too_fast]), *(winner.warning or "").splitlines()]


def _as_dataframe(results: Iterable[TaskResult]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise MissingExtra(f"A DataFrame needs pandas. Run: {install_command('pandas')}") from None
    tasks = _on_every_device(results)
    keys = [task._subject or TaskKey(task.name, task.workload, task.device, {}) for task in tasks]
    table = TrialTable([(key, task.trials) for key, task in zip(keys, tasks, strict=True)])
    frame = pandas.DataFrame(copy.deepcopy([*table.rows()]), columns=table.heading)
    return frame.astype({"cost": float, "time_ms": float})


def _as_html(results: Iterable[TaskResult]) -> str:
    from aiotune.ui.notebook import as_html

    return as_html([(task, task._subject) for task in _on_every_device(results)])


def _on_every_device(results: Iterable[TaskResult]) -> list[TaskResult]:
    return [on_device for result in results for on_device in result.by_device.values()]
