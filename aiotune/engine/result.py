"""What a run found: a `Result`, with a `TaskResult` for each task."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiotune.core import machine
from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.imports import MissingExtra, install_command
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.core.peak_speed import beyond_peak, cores_if_alone
from aiotune.core.trial import Metrics, Trial
from aiotune.engine.dispatching import Dispatcher
from aiotune.engine.options import Options
from aiotune.engine.task_state import TaskState
from aiotune.records.dispatch_tables import table_of
from aiotune.records.record import TaskKey, loss_of
from aiotune.records.trial_table import TrialTable
from aiotune.search.importance import importance
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.task import Task

if TYPE_CHECKING:
    import pandas

    from aiotune.records.dispatch import Dispatch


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
    front: list[Trial] = field(default_factory=list, repr=False)
    """The trials that no other beats on every objective, the winner first. With one, the winner."""
    maximize: bool = field(default=False, repr=False)
    device: str = field(default="", repr=False)
    """The model of device that all of this was measured on."""
    _others: tuple["TaskResult", ...] = field(default=(), repr=False)
    _outsider: Trial | None = field(default=None, repr=False, compare=False)
    """A default that lies outside the space, and so says nothing of its knobs."""
    _subject: TaskKey | None = field(default=None, repr=False, compare=False)
    _doubtful: int = field(default=0, repr=False, compare=False)
    """How many points of a noisy task's front no race has confirmed."""
    _winner: Trial | None = field(default=None, repr=False, compare=False)

    @property
    def by_device(self) -> dict[str, "TaskResult"]:
        """This result, then those of a cluster's other models of device."""
        return {result.device: result for result in (self, *self._others)}

    @functools.cached_property
    def importance(self) -> dict[str, float]:
        """Each knob's share in the differences between the trials, the largest first."""
        trials = [trial for trial in self.trials if trial is not self._outsider]
        losses = [loss_of(trial, maximize=self.maximize) for trial in trials]
        return importance([trial.config for trial in trials], losses)

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each trial, on every device. It needs pandas."""
        return _as_dataframe([self])

    def _repr_html_(self) -> str:
        return _as_html([self])


class _HashableWorkload(dict[str, Any]):
    """A workload in one of a `Result`'s keys."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(canonical(self))


class _WorkloadError(KeyError, InputError):
    """A name and a workload do not pick out one result."""

    def __str__(self) -> str:
        return str(self.args[0])  # `KeyError` would put it in quotes.


class Result(Mapping[Any, TaskResult]):
    """A `TaskResult` by a task's name and workload, or by the name alone if it has one workload."""

    def __init__(
        self,
        tasks: Sequence[TaskResult],
        reason: str,
        seconds: float,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        """Of a workload's results on several devices, the first with a winner stands for all."""
        on_devices: dict[tuple[str, str], list[TaskResult]] = {}
        for task in tasks:
            on_devices.setdefault((task.name, canonical(task.workload)), []).append(task)
        self._tasks: dict[str, dict[str, TaskResult]] = {}  # By name, then by canonical workload.
        for (name, workload), results in on_devices.items():
            first, *others = sorted(results, key=lambda result: result.config is None)
            merged = dataclasses.replace(first, _others=tuple(others))
            self._tasks.setdefault(name, {})[workload] = merged
        self.reason = reason
        """Why the search ended, as in `RunFinished`."""
        self.seconds = seconds
        self._dispatcher = dispatcher or Dispatcher({}, Options(), None, None, {})

    def dispatch(self, name: str, variants: int = 6) -> "Dispatch":
        """At most so many configs for a task, and a rule that picks one for any workload.

        A variant is checked on each tuned workload that the rule sends to it. Where it has no trial
        yet, it is measured now, and recorded. This blocks: `asyncio.to_thread` keeps a loop free.
        """
        results = self._named(name).values()
        device = next((result.device for result in results if result.config is not None), None)
        if device is None:
            raise InputError(f"No config of {name} has worked, so there is nothing to dispatch to.")
        tables = [
            table_of(result._subject, result.trials, result._winner)
            for result in _on_every_device(results)
            if result._subject and result.device == device
        ]
        return self._dispatcher.fit(name, tables, variants)

    def __getitem__(self, key: str | tuple[str, Mapping[str, Any]]) -> TaskResult:
        if isinstance(key, tuple) and len(key) == 2:
            return self._for_workload(*key)
        first, *others = self._named(key).values()
        if others:
            raise _WorkloadError(
                f"{key} has {len(others) + 1:,} workloads. Say which, as in "
                f"result[{key!r}, {first.workload!r}], or use result.dispatch({key!r})."
            )
        return first

    def __iter__(self) -> Iterator[Any]:
        for name, results in self._tasks.items():
            for result in results.values():
                yield name if len(results) == 1 else (name, _HashableWorkload(result.workload))

    def __len__(self) -> int:
        return sum(map(len, self._tasks.values()))

    def __repr__(self) -> str:
        shown = [
            repr(*results.values()) if len(results) == 1 else _summary(name, results.values())
            for name, results in self._tasks.items()
        ]
        return f"Result([{', '.join(shown)}], reason={self.reason!r})"

    def _named(self, name: object) -> dict[str, TaskResult]:
        if not isinstance(name, str) or name not in self._tasks:
            hint = did_you_mean(str(name), self._tasks) or f" The tasks are {[*self._tasks]}."
            raise KeyError(f"There is no task {name!r}.{hint}")
        return self._tasks[name]

    def _for_workload(self, name: str, given: Mapping[str, Any]) -> TaskResult:
        results = self._named(name)
        if not isinstance(given, Mapping):
            raise _WorkloadError(f"{name}: a workload is a dict, not {given!r}.")
        workload = to_json(given, f"{name}: the workload")
        if (found := results.get(canonical(workload))) is not None:
            return found
        keys = next(iter(results.values())).workload
        problems = [f"lacks the key {key!r}" for key in keys if key not in workload]
        problems += [f"has the unknown key {key!r}" for key in workload if key not in keys]
        if problems:
            raise _WorkloadError(
                f"{name}: the workload ({show(workload)}) {' and '.join(problems)}. The keys are "
                f"{[*keys]}."
            )
        raise _WorkloadError(
            f"{name}: the workload ({show(workload)}) was not tuned in this run. "
            f"result.dispatch({name!r}).get(workload) gives a config for any workload."
        )

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each trial of each task. It needs pandas."""
        return _as_dataframe(self.values())

    def _repr_html_(self) -> str:
        return _as_html(self.values())


def _summary(name: str, results: Collection[TaskResult]) -> str:
    winners = sum(result.config is not None for result in results)
    return f"<{name!r}: {len(results):,} workloads, {winners:,} with a winner>"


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
        warnings=_warnings_of(state),
        default_cost=default_cost,
        error=error,
        trials=state.trials,
        metrics={} if winner is None else dict(winner.metrics),
        front=copy.deepcopy(state.front.points() if state.front else [*filter(None, [winner])]),
        maximize=task.maximize,
        device=state.task_key.device,
        _outsider=None if default_in_space else state.default,
        _subject=state.task_key,
        _doubtful=len(state.front.doubtful()) if state.front and task.noisy else 0,
        _winner=winner,
    )


def _warnings_of(state: TaskState) -> list[str]:
    """`flops` is judged anew each time, since it can change without outdating records."""
    if (winner := state.leader) is None:
        return [*filter(None, [state.default_warning])]
    task, plan, cores = state.task, state.plan, None
    if plan.shell_build or any(device.kind == "cpu" for device in plan.devices):
        threads = state.task_key.fingerprint.get("threads", "").partition(" ")[0]
        cores = int(threads) if threads.isdigit() else None
    elif task.flops and state.task_key.device == machine.cpu_name():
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
    table = TrialTable(
        [(key, task.trials) for key, task in zip(keys, tasks, strict=True)], entries=True
    )
    frame = pandas.DataFrame(copy.deepcopy([*table.rows()]), columns=table.heading)
    return frame.astype({"cost": float, "time_ms": float})


def _as_html(results: Iterable[TaskResult]) -> str:
    from aiotune.ui.notebook import as_html

    return as_html([(task, task._subject) for task in _on_every_device(results)])


def _on_every_device(results: Iterable[TaskResult]) -> list[TaskResult]:
    return [on_device for result in results for on_device in result.by_device.values()]
