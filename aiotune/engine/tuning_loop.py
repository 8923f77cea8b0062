"""The tuning loop: pick a task, ask for a config, measure it, and record the trial."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial, exceeded_a_limit
from aiotune.engine.events import TrialFinished
from aiotune.engine.options import Options
from aiotune.engine.race.drift import DriftMonitor
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.search_client import Budget, SearchClient
from aiotune.engine.task_scheduler import SHARINGS
from aiotune.engine.task_state import TaskState
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.records.record import WINNER, Record
from aiotune.runners.protocol import (
    BaselineFailed,
    MeasureOptions,
    Runner,
    StopSearch,
    raise_halt,
)

# A task is given up when its first candidates all fail for one reason: this many (chosen by hand),
# and one more for each worker, since those were chosen before any failure was known.
_GIVE_UP_FAILURES = 14
_UPDATES_PER_YIELD = 256


class Search(Protocol):
    """Where the loop gets its configs."""

    @property
    def waits_for_results(self) -> bool:
        """Whether a search with no more configs may get some from a result."""

    async def warm(self) -> None: ...

    def has_proposals(self, state: TaskState) -> bool:
        """Whether `ask` would answer without any work."""

    async def ask(self, state: TaskState, room: int) -> Config | None:
        """The next config, or None if there are no more. `room` of them could start now."""

    async def finish(self) -> None: ...


class TuningLoop:
    """Keeps a runner full of candidates, within the budgets."""

    def __init__(
        self,
        states: Sequence[TaskState],
        options: Options,
        runner: Runner,
        search: Search,
        writer: RecordWriter,
        halt: Callable[[str], None] = raise_halt,
    ) -> None:
        self._states = states
        self._options = options
        self._runner = runner
        self._search = search
        self._writer = writer
        limits = options.timing, options.build_timeout, options.run_timeout
        will_race = options.confirm and options.seconds is None  # A deadline may cut a race short.
        self.measure_options = {
            state: MeasureOptions(
                *limits,
                state.cost_to_beat,
                writer.notify,
                leaders=state.leaders,
                halt=halt,
                ends_in_race=will_race and not state.large_group,
            )
            for state in states
        }
        self._members: defaultdict[WorkloadGroup, list[TaskState]] = defaultdict(list)
        for state in states:
            if state.group is not None:
                self._members[state.group].append(state)
        self._drift_monitors: dict[TaskState | WorkloadGroup, DriftMonitor] = {}
        self._changed = anyio.Event()
        self._stop_reason: str | None = None
        self._after_trial: Callable[[TaskState], None] = lambda _: None
        self._time_spent: Callable[[], float] = lambda: 0.0
        # `_update` keeps these current, so that no trial has to visit every task.
        sharing = options.sharing if len(states) > 1 else "round-robin"  # One needs no ranking.
        self._scheduler = SHARINGS[sharing](states)
        self._started = sum(state.started for state in states)
        self._busy: dict[TaskState, None] = {}  # The tasks with candidates under way.
        self._untried = {state for state in states if not state.trials}
        self._given_up: set[TaskState] = set()
        self._closed: set[TaskState] = set()  # Members that their joint search is done with.
        self._has_grown = False

    @property
    def has_tried_all(self) -> bool:
        """Whether every task that wants trials has finished one."""
        return not self._untried

    async def run(
        self,
        after_trial: Callable[[TaskState], None],
        time_spent: Callable[[], float] = lambda: 0.0,
    ) -> str:
        """Tune until nothing is left to do, and return the reason, as in `RunFinished`.

        `time_spent` gives the share of the search's seconds that has passed, if it has a limit.
        """
        self._after_trial, self._time_spent = after_trial, time_spent
        try:
            for count, state in enumerate(self._states, 1):
                self._update(state)
                if count % _UPDATES_PER_YIELD == 0:
                    await anyio.lowlevel.checkpoint()
            await self._keep_runner_full()
        finally:  # A reference cycle would keep the tasks' arguments, in workers too, until a GC.
            self._after_trial, self._time_spent = lambda _: None, lambda: 0.0
        for monitor in self._drift_monitors.values():
            await monitor.retime_at_end()
        await self._search.finish()
        if self._stop_reason is not None:
            return self._stop_reason
        if self._trials_left() <= 0:
            return "trials"
        return "early_stopping" if any(map(self._has_stalled, self._states)) else "exhausted"

    def wake(self) -> None:
        """Make the loop look again for room in the runner, whose capacity may have grown."""
        self._has_grown = True
        self._changed.set()

    async def _keep_runner_full(self) -> None:
        shared_cpu = functools.partial(self._runner.shared_cpu, self._writer.notify)
        if self._next_task() is not None:
            async with shared_cpu():
                await self._runner.warm([state.plan for state in self._scheduler.active])
                await self._search.warm()
        async with anyio.create_task_group() as candidates:
            while True:
                state = self._next_task()
                if state and not state.plan.alone and self._search.has_proposals(state):
                    await self._start_candidate(state, candidates)
                elif state:
                    # This waits out the timings in the queue, so the search sees their results
                    # and the next candidates start as one group.
                    async with shared_cpu():
                        while state := self._next_task():
                            await self._start_candidate(state, candidates)
                elif under_way := sum(len(state.pending) for state in self._busy):
                    self._changed = anyio.Event()
                    await self._runner.idle(under_way)
                    await self._changed.wait()
                else:
                    break

    async def _start_candidate(self, state: TaskState, candidates: TaskGroup) -> None:
        """In a joint search, `state` only stands for its group, and the search picks the member."""
        if state.needs_default:
            config = state.task.default
        elif rival := state.untried_rival():
            config = rival
        elif state.joint_group:
            state, config = await self._ask_jointly(state, state.joint_group)
        else:
            config = await self._ask(state)
        if config is not None and (key := state.add_pending(config)):
            self._started += 1
            candidates.start_soon(self._measure, state, key, config)
        self._update(state)

    async def _ask(self, state: TaskState) -> Config | None:
        room, measured_before = (
            self._runner.capacity(state.plan) - len(state.pending),
            state.measured,
        )
        try:
            config = await self._search.ask(state, max(1, room // len(self._scheduler.active)))
        except InputError as error:
            self._stop_member(state, error)
            return None
        if config is None:
            has_new_results = state.measured != measured_before
            state.exhausted = not (has_new_results and self._search.waits_for_results)
        return config

    async def _ask_jointly(
        self, state: TaskState, group: WorkloadGroup
    ) -> tuple[TaskState, Config | None]:
        assert isinstance(self._search, SearchClient)
        under_way = sum(len(busy.pending) for busy in self._busy)
        room = max(1, self._runner.capacity(state.plan) - under_way)
        pair = await self._search.ask_jointly(group, self._members[group], room, self._budget())
        if pair is not None:
            return pair if pair[0] not in self._closed else (pair[0], None)
        if group.is_joint:
            for member in self._members[group]:
                member.exhausted = True
                self._update(member)
        return state, None

    def _budget(self) -> Budget:
        trials, has_seconds = self._options.trials, self._options.seconds is not None
        shares = [self._started / trials] if trials else []
        shares += [self._time_spent()] if has_seconds else []
        return Budget(min(max(shares), 1.0) if shares else None, self._trials_left(), has_seconds)

    async def _measure(self, state: TaskState, key: str, config: Config) -> None:
        try:
            trial = await self._runner.measure(state.plan, config, self.measure_options[state])
        except BaselineFailed as failure:
            trial = state.baseline_failure = failure.trial
            if key != canonical(trial.config):
                self._withdraw(state, key)
                self._writer.notify(
                    f"{state.label}: stopped, as the config that outputs are checked "
                    f"against fails: {trial.error}",
                    topic=state.group and (state.group.name, "baseline"),
                )
        except StopSearch as stop:
            self._withdraw(state, key)
            self._stop_reason = stop.reason
            if str(stop):
                self._writer.notify(str(stop))
        except InputError as error:
            self._stop_member(state, error)
            self._withdraw(state, key)
        if key in state.pending:
            self._record(state, key, trial)
        self._update(state)
        self._after_trial(state)
        self._changed.set()
        await self._watch_drift(state)

    def _stop_member(self, state: TaskState, error: InputError) -> None:
        """A fault of the task ends the run, unless it may be a fault of one workload alone."""
        if state.group is None:
            raise error
        name = state.task.name
        text = str(error).removeprefix(f"{state.label}: ").removeprefix(f"{name}: ")
        state.error = InputError(f"{state.label}: {text}")
        self._writer.notify(str(state.error), topic=(name, "stopped"))

    async def _watch_drift(self, state: TaskState) -> None:
        """Drift matters only between rivals. One member is watched for all of a large group."""
        watched = state.large_group or state
        if watched not in self._drift_monitors and self._options.confirm and state.runner_up:
            monitor = state, watched, self._runner, self.measure_options[state], self._writer
            self._drift_monitors[watched] = DriftMonitor(*monitor)
        if watched in self._drift_monitors and self.has_tried_all:
            await self._drift_monitors[watched].retime_if_due()

    def _withdraw(self, state: TaskState, key: str) -> None:
        del state.pending[key]
        self._started -= 1

    def _record(self, state: TaskState, key: str, trial: Trial) -> None:
        state.complete(key, trial)
        if self._search.waits_for_results:
            state.exhausted = False
        limits = state.limits if exceeded_a_limit(trial) else None
        self._writer.add(Record(state.task_key, trial, limits=limits))
        fields = state.task.name, trial, state.best_cost(), state.task_key.device
        self._writer.announce(TrialFinished, *fields, state.task.workload)
        if state.needs_winner_record and state.best is not None:
            state.needs_winner_record = False
            self._writer.add(Record(state.task_key, state.best, WINNER))

    def _update(self, state: TaskState) -> None:
        """Call this after each change to a task's state."""
        active = self._wants_trials(state)
        self._scheduler.update(state, active=active)
        if state.trials or not (active or state.pending):
            self._untried.discard(state)
        if state.joint_group and not (active or state.pending or state in self._closed):
            self._closed.add(state)
            state.joint_group.closed.append(state.position)
        self._busy.pop(state, None)
        if state.pending:
            self._busy[state] = None
        if self.has_given_up(state):
            self._given_up.add(state)

    def _next_task(self) -> TaskState | None:
        """The task whose turn it is, or None if no candidate can start now."""
        load = sum(len(state.pending) / self._runner.capacity(state.plan) for state in self._busy)
        if load > 0.999 or self._trials_left() <= 0 or self._stop_reason:
            return None
        if self._has_grown:  # With more workers, a task is allowed more failures.
            self._has_grown = False
            for given_up in self._given_up:
                self._update(given_up)
        state = self._scheduler.choose()
        # The default goes first and alone: the others are dropped early, or checked, against it.
        if state and state.needs_default:
            return None if state.pending else state
        return None if state and state.joint_group and self._is_settling(state.group) else state

    def _is_settling(self, group: WorkloadGroup | None) -> bool:
        """Whether a trial under way decides if some member may be given another."""
        members = (state for state in self._busy if state.group is group)
        return any(state.needs_default or state not in self._scheduler.active for state in members)

    def _wants_trials(self, state: TaskState) -> bool:
        if state.baseline_failure or state.error or state in self._closed:
            return False
        done = state.exhausted or self.has_given_up(state) or self._has_stalled(state)
        return state.needs_default or not done

    def has_given_up(self, state: TaskState) -> bool:
        live = state.plan.recorded is None  # A recording's failures have lost their reasons.
        extra = state.same_cause_failures - _GIVE_UP_FAILURES
        return live and extra > 0 and extra >= self._runner.workers

    def _has_stalled(self, state: TaskState) -> bool:
        """Early stopping. Pending candidates count too, so a resumed run stops at the same one."""
        patience = self._options.patience(state.task)
        return patience is not None and state.since_best + len(state.pending) >= patience

    def _trials_left(self) -> float:
        if self._options.trials is None:
            return math.inf
        return self._options.trials - self._started
