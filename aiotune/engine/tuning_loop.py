"""The tuning loop: pick a task, ask for a config, measure it, and record the trial."""

import functools
import math
from collections.abc import Callable, Sequence

import anyio
from anyio.abc import TaskGroup

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial, exceeded_a_limit
from aiotune.engine.events import TrialFinished
from aiotune.engine.options import Options
from aiotune.engine.race.drift import DriftMonitor
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.search_client import SearchClient
from aiotune.engine.task_scheduler import SHARINGS
from aiotune.engine.task_state import TaskState
from aiotune.engine.user_strategy import UserStrategyClient
from aiotune.records.record import WINNER, Record
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Runner, StopSearch

# A task is given up when its first candidates all fail for one reason: this many (chosen by hand),
# and one more for each worker, since those were chosen before any failure was known.
_GIVE_UP_FAILURES = 14


class TuningLoop:
    """Keeps a runner full of candidates, within the budgets."""

    def __init__(
        self,
        states: Sequence[TaskState],
        options: Options,
        runner: Runner,
        search: SearchClient | UserStrategyClient,
        writer: RecordWriter,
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
                *limits, state.cost_to_beat, writer.notify, ends_in_race=will_race
            )
            for state in states
        }
        self._drift_monitors = {
            state: DriftMonitor(state, runner, self.measure_options[state], writer)
            for state in (states if options.confirm else ())
        }
        self._changed = anyio.Event()
        self._stop_reason: str | None = None
        self._after_trial: Callable[[TaskState], None] = lambda _: None
        # `_update` keeps these current, so that no trial has to visit every task.
        sharing = options.sharing if len(states) > 1 else "round-robin"  # One needs no ranking.
        self._scheduler = SHARINGS[sharing](states)
        self._started = sum(state.started for state in states)
        self._busy: dict[TaskState, None] = {}  # The tasks with candidates under way.
        self._given_up: set[TaskState] = set()
        self._has_grown = False

    async def run(self, after_trial: Callable[[TaskState], None]) -> str:
        """Tune until nothing is left to do, and return the reason, as in `RunFinished`."""
        self._after_trial = after_trial
        for state in self._states:
            self._update(state)
        try:
            await self._keep_runner_full()
        finally:  # A reference cycle would keep the tasks' arguments, in workers too, until a GC.
            self._after_trial = lambda _: None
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
        config, measured_before = state.task.default, state.measured
        if not state.needs_default:
            room = self._runner.capacity(state.plan) - len(state.pending)
            config = await self._search.ask(state, max(1, room // len(self._scheduler.active)))
        if config is None:
            has_new_results = state.measured != measured_before
            state.exhausted = not (has_new_results and self._search.waits_for_results)
        elif key := state.add_pending(config):
            self._started += 1
            candidates.start_soon(self._measure, state, key, config)
        self._update(state)

    async def _measure(self, state: TaskState, key: str, config: Config) -> None:
        try:
            trial = await self._runner.measure(state.plan, config, self.measure_options[state])
        except BaselineFailed as failure:
            trial = state.baseline_failure = failure.trial
            if key != canonical(trial.config):
                self._withdraw(state, key)
                self._writer.notify(
                    f"{state.task.name}: stopped, as the config that outputs are checked "
                    f"against fails: {trial.error}"
                )
        except StopSearch as stop:
            self._withdraw(state, key)
            self._stop_reason = stop.reason
            if str(stop):
                self._writer.notify(str(stop))
        if key in state.pending:
            self._record(state, key, trial)
        self._update(state)
        self._changed.set()
        if state in self._drift_monitors:
            await self._drift_monitors[state].retime_if_due()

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
        self._writer.announce(TrialFinished, *fields)
        self._after_trial(state)
        if state.needs_winner_record and state.best is not None:
            state.needs_winner_record = False
            self._writer.add(Record(state.task_key, state.best, WINNER))

    def _update(self, state: TaskState) -> None:
        """Call this after each change to a task's state."""
        self._scheduler.update(state, active=self._wants_trials(state))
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
        return None if state and state.needs_default and state.pending else state

    def _wants_trials(self, state: TaskState) -> bool:
        if state.baseline_failure is not None:
            return False
        done = state.exhausted or self.has_given_up(state) or self._has_stalled(state)
        return state.needs_default or not done

    def has_given_up(self, state: TaskState) -> bool:
        live = state.plan.recorded is None  # A recording's failures have lost their reasons.
        extra = state.same_cause_failures - _GIVE_UP_FAILURES
        return live and extra > 0 and extra >= self._runner.workers

    def _has_stalled(self, state: TaskState) -> bool:
        """Early stopping. Pending candidates count too, so a resumed run stops at the same one."""
        patience = self._options.patience
        return patience is not None and state.since_best + len(state.pending) >= patience

    def _trials_left(self) -> float:
        if self._options.trials is None:
            return math.inf
        return self._options.trials - self._started
