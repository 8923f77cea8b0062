"""What `Result.dispatch` adds to a fit: the tasks' own constraints, and new measurements."""

import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from aiotune.core.errors import AiotuneError, InputError, TuningError, first_leaf
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.kernel_source import KernelSource
from aiotune.core.trial import Status, Trial
from aiotune.engine.blocking import run_blocking
from aiotune.engine.events import UNFINISHED, EventLog
from aiotune.engine.options import Options
from aiotune.engine.preparation import plan_tasks
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.task_state import TaskState
from aiotune.engine.tuning_loop import TuningLoop
from aiotune.process.offload import HEAVY, offload, uninterrupted
from aiotune.records.record import TaskKey
from aiotune.records.workload_distance import workload_distance
from aiotune.runners.protocol import Placement, RunCallbacks, RunnerProvider
from aiotune.tasks.task import Task
from aiotune.tasks.workloads import member_for, members, parent_of

if TYPE_CHECKING:
    from aiotune.records.dispatch import Dispatch
    from aiotune.records.dispatch_tables import Table

_logger = logging.getLogger("aiotune")


class Request(NamedTuple):
    """Configs to measure on one workload. Their trials are appended to `trials`."""

    task: Task
    key: TaskKey
    trials: list[Trial]
    configs: list[Config]


Measure = Callable[[Sequence[Request], Options], Awaitable[None]]


class _CannotMeasure(Exception):
    """The task has changed since its run, or the place where it ran is gone."""


@dataclasses.dataclass
class Dispatcher:
    """Fits dispatchers to a run's results. It needs no open engine."""

    groups: Mapping[str, Sequence[Task]]
    """The members of each group. Other tasks are not kept, since they may hold large arguments."""
    options: Options
    measure: Measure | None
    records: Path | None
    sources: Mapping[str, KernelSource]
    _measured: dict[tuple[str, ...], list[Trial]] = dataclasses.field(default_factory=dict)
    """By version, the trials that earlier fits have added."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A task's functions may not pickle, so a copy relies on the trials that there are."""
        return Dispatcher, ({}, Options(), None, self.records, self.sources, self._measured)

    def fit(self, name: str, tables: Sequence["Table"], variants: int) -> "Dispatch":
        from aiotune.records.dispatch_fit import fit_dispatch

        tasks = {canonical(task.workload): task for task in self.groups.get(name, ())}
        valid = _Validity(tasks) if tasks else None
        measure = functools.partial(self._measure, tasks, tables) if tasks else None
        try:
            dispatch = fit_dispatch(self._with_new(tables), variants, valid=valid, measure=measure)
        except _CannotMeasure as reason:
            _logger.warning(
                "%s: the dispatcher relies on the trials so far, as no more can be measured: %s",
                *(name, reason),
            )
            dispatch = fit_dispatch(self._with_new(tables), variants, valid=valid)
        dispatch.records, dispatch.source = self.records, self.sources.get(name)
        return dispatch

    def _with_new(self, tables: Sequence["Table"]) -> list["Table"]:
        return [(key, [*trials, *self._measured.get(key.version, ())]) for key, trials in tables]

    def _measure(
        self,
        tasks: Mapping[str, Task],
        tables: Sequence["Table"],
        pairs: Sequence[tuple[Mapping[str, Any], Config]],
    ) -> list[Trial]:
        """A trial for each pair of workload and config, from an engine opened for the purpose."""
        assert self.measure is not None
        # A run's members have kept what they read from files, which may have changed since.
        parents = dict.fromkeys(map(parent_of, tasks.values()))
        fresh = {task.key: task for parent in parents for task in members(parent)}
        known = {key.task[1]: (key, _ended(trials)) for key, trials in self._with_new(tables)}
        requests: dict[str, Request] = {}
        for workload, config in pairs:
            task = tasks[text := canonical(workload)]
            request = Request(fresh.get(task.key, task), *known[text], [])
            requests.setdefault(text, request).configs.append(config)
        lengths = {text: len(request.trials) for text, request in requests.items()}
        try:
            run_blocking(functools.partial(self.measure, [*requests.values()], self.options))
        except Exception as error:
            if isinstance(cause := first_leaf(error), AiotuneError):
                raise _CannotMeasure(cause) from None
            raise
        found: dict[tuple[str, str], Trial] = {}
        for text, request in requests.items():
            new = request.trials[lengths[text] :]
            self._measured.setdefault(request.key.version, []).extend(new)
            found |= {(text, canonical(trial.config)): trial for trial in _ended(request.trials)}
        return [
            found.get((canonical(workload), canonical(config)))
            or Trial(config, Status.RUN_ERROR, error="the workload could not be run")
            for workload, config in pairs
        ]


def _ended(trials: Sequence[Trial]) -> list[Trial]:
    """A variant may be needed where it cannot win, so a stopped trial of it is run again."""
    return [trial for trial in trials if trial.status is not Status.STOPPED]


class _Validity:
    """Whether a config is valid for a workload. An untuned one has the nearest task's space."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._tasks = tasks
        self._one_per_parent = [*{parent_of(task): task for task in tasks.values()}.values()]
        self._latest: tuple[str, Task] | None = None  # A workload is asked about many configs.

    def __call__(self, config: Config, workload: Mapping[str, Any]) -> bool:
        text, latest = canonical(dict(workload)), self._latest
        if latest is None or latest[0] != text:
            latest = self._latest = text, self._tasks.get(text) or self._untuned(dict(workload))
        try:
            return latest[1].admits(config)
        except InputError:  # A constraint cannot be evaluated there.
            return False

    def _untuned(self, workload: dict[str, Any]) -> Task:
        tasks = self._one_per_parent
        nearest = min(tasks, key=lambda task: workload_distance(task.workload, workload))
        return member_for(nearest, workload)


class _ListedConfigs:
    """A `Search` that proposes the configs that it is given."""

    waits_for_results = False

    def __init__(self, configs: Mapping[TaskState, Sequence[Config]]) -> None:
        self._left = {state: deque(listed) for state, listed in configs.items()}

    async def warm(self) -> None:
        pass

    async def finish(self) -> None:
        pass

    def has_proposals(self, state: TaskState) -> bool:
        return bool(self._left[state])

    async def ask(self, state: TaskState, room: int) -> Config | None:
        return self._left[state].popleft() if self._left[state] else None


async def measure_requests(
    requests: Sequence[Request],
    options: Options,
    provider: RunnerProvider,
    cores: int,
    records: Path | None,
) -> None:
    """Measure and record the configs as their run would have, on the same model of device."""
    tasks, writer = [request.task for request in requests], RecordWriter(records, EventLog())
    arrived: list[Placement] = []
    async with provider.open(tasks, RunCallbacks(writer.notify, arrived.append, lambda: None)):
        for runner, plans in arrived:
            arguments = tasks, {tasks[0].name}, options, runner, cores, plans
            planned = await offload(plan_tasks, *arguments, executor=HEAVY)
            versions = [state.task_key.version for state in planned.states]
            if versions == [request.key.version for request in requests]:
                break
        else:
            raise InputError("the task, or the device that it runs on, has changed since the run.")
        by_state = dict(zip(planned.states, requests, strict=True))
        for state, request in by_state.items():
            for trial in request.trials:
                state.restore(canonical(trial.config), trial)
        runner.set_environment(planned.environment)
        search = _ListedConfigs({state: request.configs for state, request in by_state.items()})
        loop = TuningLoop(planned.states, options, runner, search, writer)
        for state, measuring in loop.measure_options.items():  # No trial is stopped early.
            loop.measure_options[state] = dataclasses.replace(measuring, leaders=tuple)
        try:
            reason = await loop.run(lambda _: None)
        finally:
            await uninterrupted(writer.flush())
    if reason in UNFINISHED:
        raise TuningError(f"measuring has stopped ({reason.replace('_', ' ')}).")
    for state, request in by_state.items():
        request.trials.extend(state.trials[len(request.trials) :])


def measuring_options(options: Options) -> Options:
    """A run's limits and timing, with no budget and no race."""
    return Options(
        strategy="grid",
        confirm=False,
        build_timeout=options.build_timeout,
        run_timeout=options.run_timeout,
        timing=options.timing,
    )
