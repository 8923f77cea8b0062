"""The stages of one run: get runners, prepare, search, race, and gather the results.

A `Job` has a `DeviceSession` for each model of device. Only a cluster has more than one.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from aiotune.core.errors import AiotuneError, InputError, TuningError, first_leaf
from aiotune.core.trial import ONE_INPUT_ONLY
from aiotune.engine import failures
from aiotune.engine.default_check import DefaultCheck
from aiotune.engine.dispatching import Dispatcher, Measure, measuring_options
from aiotune.engine.events import EventLog, RunStarted
from aiotune.engine.group_messages import Message, label_of, merge
from aiotune.engine.options import Options, groups_of
from aiotune.engine.preparation import Prepared, prepare
from aiotune.engine.race.confirmation import Confirmation
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.result import Result, TaskResult, from_state, without_trials
from aiotune.engine.search_client import SearchClient
from aiotune.engine.task_state import TaskState
from aiotune.engine.tuning_loop import Search, TuningLoop
from aiotune.engine.user_strategy import UserStrategyClient, is_strategy_object
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.offload import HEAVY, offload
from aiotune.process.pool import Pool
from aiotune.records.index import RecordIndex
from aiotune.runners.protocol import (
    TEARDOWN_FAILED,
    Placement,
    RunCallbacks,
    Runner,
    RunnerProvider,
)
from aiotune.tasks.task import Task

_FIND_COMMANDS_SECONDS = 1.0
_RESULTS_PER_YIELD = 64
_ABOUT_WINNER = "about the winner: "
_COMMANDS_PER_TASK = 5  # Each leaves a folder behind, so not every failed workload gets one.


@dataclass(frozen=True)
class SharedResources:
    """What the jobs of one engine share."""

    records: RecordIndex | None
    searchers: Pool
    cores: int  # How many a candidate may use.
    is_shared: Callable[[], bool]  # Whether the engine serves more than this one run.
    measure_later: Measure  # It opens another engine like this one.


class _Halt:
    """Ends a job whose teardown has failed. The system's state is unknown, so not even a race runs.

    Sessions hold this and not their job, as a cycle would keep the tasks' pickles until a GC.
    """

    def __init__(self, writer: RecordWriter) -> None:
        self.scope = anyio.CancelScope()
        self.message: str | None = None
        self._writer = writer

    def __call__(self, message: str) -> None:
        self.message = message
        self._writer.notify(message)
        self.scope.cancel()


class Job:
    """The work of one run. `Run` calls `tune`, flushes `writer`, then calls `conclude`."""

    def __init__(
        self, tasks: list[Task], options: Options, provider: RunnerProvider, shared: SharedResources
    ) -> None:
        self.tasks = tasks
        self.options = options
        self._groups = groups_of(tasks)
        self.events = EventLog()
        self.writer = RecordWriter(shared.records.folder if shared.records else None, self.events)
        self._provider = provider
        self._shared = shared
        self._sessions: list[DeviceSession] = []
        self._deadline = math.inf
        self._halt = _Halt(self.writer)

    @property
    def states(self) -> list[TaskState]:
        return [state for session in self._sessions for state in session.states]

    async def tune(self) -> str:
        """Search and race on every device. Returns why the first device's search ended."""
        # Time in the queue is not counted. On a virtual clock, the runner enforces the budget.
        if (seconds := self.options.seconds) and self._provider.virtual_time() is None:
            wind_down = min(self._provider.wind_down_seconds, seconds / 10)
            self._deadline = anyio.current_time() + seconds - wind_down
        self._halt.scope.deadline = self._deadline
        with self._halt.scope:
            await self._run_sessions()
        if self._halt.message is not None:
            return TEARDOWN_FAILED
        if self.options.confirm:
            for session in self._sessions:
                session.confirmation.report_skipped_races(had_deadline=seconds is not None)
        for session in self._sessions:
            session.default_check.warn()
        return self._sessions[0].reason if self._sessions else "seconds"

    async def conclude(self, reason: str) -> Result:
        """Gather the results. Raises `TuningError` if no task has a winner, unless cancelled."""
        found: dict[str, list[TaskResult]] = {task.key: [] for task in self.tasks}
        cancelled, refused = reason == "cancelled", dict[str, Message]()
        warnings: list[Message] = []
        for session in self._sessions:
            if not cancelled:
                await session.find_commands(self._deadline)  # If the deadline cut it short.
            ending = reason if cancelled or self._halt.message else session.reason
            refused |= session.prepared.planned.refused
            for count, state in enumerate(session.states, 1):
                found[state.plan.key].append(result := session.result(state, ending))
                warnings += [state.about(_ABOUT_WINNER + text) for text in result.warnings]
                if count % _RESULTS_PER_YIELD == 0:
                    await anyio.lowlevel.checkpoint()
        errors: list[Message] = []  # Of the tasks that have no winner on any device.
        for task, results in zip(self.tasks, found.values(), strict=True):
            label = label_of(task, in_group=task.name in self._groups)
            if not results:
                unstarted = f"the run ended while {self._provider.starting}."
                why = refused[task.key].text if task.key in refused else unstarted
                results.append(without_trials(task, f"{label}: {why}"))
            if all(result.config is None for result in results):
                texts = (str(result.error).removeprefix(f"{label}: ") for result in results)
                errors += [Message(task.name, label, text) for text in texts]
        everything = [result for results in found.values() for result in results]
        if not cancelled:
            for notice in merge(warnings):
                self.writer.notify(notice, warn=_ABOUT_WINNER + ONE_INPUT_ONLY not in notice)
            if all(result.config is None for result in everything):
                is_input = self.states and all(state.error for state in self.states)
                causes = [*merge(errors), *filter(None, [self._halt.message])]
                raise (InputError if is_input else TuningError)("\n\n".join(causes))
            self._report_failed_workloads(errors)
        virtual = self._provider.virtual_time()
        seconds = self.events.elapsed if virtual is None else virtual
        return Result(everything, reason, seconds, self._dispatcher())

    def _report_failed_workloads(self, errors: list[Message]) -> None:
        by_task: dict[str, dict[str, Message]] = {}
        for error in errors:
            by_task.setdefault(error.task, {}).setdefault(error.label, error)
        for name in filter(self._groups.__contains__, by_task):
            first, count = next(iter(by_task[name].values())), len(by_task[name])
            self.writer.notify(
                f"{name}: no winner for {count:,} of its {len(self._groups[name]):,} workloads. "
                f"Each one's result has an `error`. The first is {first.label}: {first.text}"
            )

    def _dispatcher(self) -> Dispatcher:
        shared, options = self._shared, measuring_options(self.options)
        records = None if shared.records is None else shared.records.folder
        sources = self._sessions[0].prepared.sources if self._sessions else {}
        measure = shared.measure_later if self._groups else None
        return Dispatcher(self._groups, options, measure, records, sources)

    async def _run_sessions(self) -> None:
        arrived: list[Placement] = []
        callbacks = RunCallbacks(self.writer.notify, arrived.append, self._wake_loops)
        async with self._provider.open(self.tasks, callbacks):
            first, others = await self._prepare(arrived.pop(0)), []
            while arrived:  # More may arrive while one is being prepared.
                if self._admits(placement := arrived.pop(0)):
                    others.append((placement, await self._prepare(placement)))
            self._announce_start()
            try:
                async with anyio.create_task_group() as group:
                    callbacks.on_runner = lambda late: group.start_soon(self._run_other, late, None)
                    for placement, session in others:
                        group.start_soon(self._run_other, placement, session)
                    await first.run(self._deadline)
            finally:
                callbacks.on_runner = lambda _: None

    async def _run_other(self, placement: Placement, session: "DeviceSession | None") -> None:
        """Tune on a device other than the first. A failure there must not end the others' work."""
        try:
            if session is not None or self._admits(placement):
                await (session or await self._prepare(placement)).run(self._deadline)
        except* AiotuneError as errors:
            device = placement.runner.device
            self.writer.notify(f"Tuning for {device} has stopped: {first_leaf(errors)}")

    async def _prepare(self, placement: Placement) -> "DeviceSession":
        (runner, plans), shared = placement, self._shared
        arguments = self.options, runner, shared.records, shared.cores, plans
        prepared = await offload(prepare, self.tasks, self._groups, *arguments, executor=HEAVY)
        parts = self.options, runner, shared, self.writer, self._provider.virtual_time
        self._sessions.append(DeviceSession(prepared, *parts, self._halt))
        return self._sessions[-1]

    def _admits(self, placement: Placement) -> bool:
        """Whether one more model of device can be tuned for. The user is told either way."""
        device = placement.runner.device
        if is_strategy_object(self.options.strategy):
            self.writer.notify(
                f"The workers with {device} are not used, since one strategy object cannot "
                "search for two devices. Give a class, or a function, that makes one from a space."
            )
            return False
        self.writer.notify(f"Tuning for {device} too, apart from the rest.", warn=False)
        return True

    def _announce_start(self) -> None:
        firsts: dict[str, TaskState] = {}
        for state in self.states:
            firsts.setdefault(state.plan.key, state)
        resumed, guides = Counter[str](), Counter[str]()
        best, devices = dict[str, float | None](), dict[str, str]()
        several = {name: group for name, group in self._groups.items() if len(group) > 1}
        for state in firsts.values():
            name = state.task.name
            resumed[name] += len(state.trials)
            guides[name] += sum(map(len, state.hints))
            if state.group and name not in best:
                guides[name] += sum(len(recorded.losses) for recorded in state.group.recorded)
            best[name] = None if name in several else state.best_cost()
            devices.setdefault(name, state.task_key.device)
        workloads = {name: [task.workload for task in group] for name, group in several.items()}
        workload_best = {
            name: [firsts[task.key].best_cost() if task.key in firsts else None for task in group]
            for name, group in several.items()
        }
        counts = dict(resumed), best, dict(guides)
        self.events.emit(RunStarted, *counts, devices, workloads, workload_best)

    def _wake_loops(self) -> None:
        for session in self._sessions:
            session.loop.wake()


@dataclass
class DeviceSession:
    """The tuning of a run's tasks on one model of device: the search, then the races."""

    prepared: Prepared
    options: Options
    runner: Runner
    shared: SharedResources
    writer: RecordWriter
    virtual_time: Callable[[], float | None]
    halt: Callable[[str], None]
    reason = "seconds"  # Why the search ended. It stays so if the deadline cancels it.

    def __post_init__(self) -> None:
        prepared, runner, writer = self.prepared, self.runner, self.writer
        self.states, searchers = prepared.planned.states, self.shared.searchers
        runner.set_environment(prepared.planned.environment)
        searchers.set_environment(prepared.planned.environment)
        search: Search
        if isinstance(strategy := self.options.strategy, str):
            search = SearchClient(searchers, prepared.searcher, strategy, writer.notify)
        else:
            search = UserStrategyClient(strategy, writer.notify)
        self.loop = TuningLoop(self.states, self.options, runner, search, writer, self.halt)
        self.confirmation = Confirmation(runner, self.loop.measure_options, writer)
        self.default_check = DefaultCheck(runner, self.loop.measure_options)
        self._commands: dict[TaskState, str | None] = {}

    async def run(self, deadline: float) -> None:
        for notice in self.prepared.notices:
            self.writer.notify(notice)
        for record in self.prepared.corrections:
            self.writer.add(record)
        budget, start = self.options.seconds if self.options.confirm else None, anyio.current_time()
        async with anyio.create_task_group() as group:
            search = group.cancel_scope
            group.start_soon(self.default_check.run_halfway, deadline)

            def leave_time_to_race(*changed: TaskState) -> None:
                if budget is not None:
                    reserve = self.confirmation.seconds_to_reserve(budget, changed)
                    search.deadline = deadline - (reserve if self.loop.has_tried_all else 0)

            def time_spent() -> float:
                if (now := self.virtual_time()) is not None:
                    return now / (self.options.seconds or math.inf)
                spent, left = anyio.current_time() - start, min(search.deadline, deadline) - start
                return spent / left if left > spent else 1.0

            leave_time_to_race(*self.states)
            self.reason = await self.loop.run(leave_time_to_race, time_spent)
            search.cancel()
        if self.options.confirm:
            apart, only_races = self.shared.is_shared(), self.options.trials == 0
            await self.confirmation.run(deadline, apart=apart, only_races=only_races)
        await self.default_check.run()
        await self.find_commands(deadline)

    async def find_commands(self, deadline: float) -> None:
        """For each task where nothing works, get a shell command that shows a failure again."""
        limit = min(anyio.current_time(), deadline) + _FIND_COMMANDS_SECONDS
        failed = Counter[str]()
        for state in self.states:
            if state.best is not None or state.error is not None:
                continue
            failed[state.task.name] += 1
            if state in self._commands or failed[state.task.name] > _COMMANDS_PER_TASK:
                continue
            if groups := failures.group_by_cause(state.trials):
                # The failures matter more than the command, so nothing here may hide them.
                ignored = OSError, AiotuneError, ChildDied, RemoteError
                with anyio.CancelScope(deadline=limit), contextlib.suppress(*ignored):
                    case = state.plan, groups[0][0], self.loop.measure_options[state]
                    self._commands[state] = await self.runner.command_to_repeat(*case)

    def result(self, state: TaskState, reason: str) -> TaskResult:
        if state.best is not None:
            return from_state(state, None)
        gave_up, command = self.loop.has_given_up(state), self._commands.get(state)
        return from_state(state, failures.explain(state, reason, gave_up=gave_up, command=command))
