"""The tuning loop: choose a task, get a config, measure it, record it."""

import functools
from collections.abc import Callable, Sequence

import anyio
from anyio.abc import TaskGroup

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial, passed_a_limit
from aiotune.engine.events import TrialFinished
from aiotune.engine.options import Options
from aiotune.engine.race.drift_monitor import DriftMonitor
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.search_client import SearchClient
from aiotune.engine.task_scheduler import SHARINGS
from aiotune.engine.task_state import TaskState
from aiotune.engine.user_strategy import UserStrategyClient
from aiotune.records.record import WINNER, Record
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Runner, StopSearch

# A task is given up when this many candidates, and one more for each worker, all fail alike. Those
# extra ones were chosen before any failure was known.
_ALIKE_FAILURES = 14


class TuningLoop:
    """Keeps the runner full, within the budgets."""

    def __init__(
        self,
        states: Sequence[TaskState],
        options: Options,
        runner: Runner,
        advisor: SearchClient | UserStrategyClient,
        journal: RecordWriter,
    ) -> None:
        self._states = states
        self._options = options
        self._runner = runner
        self._advisor = advisor
        self._journal = journal
        self._changed = anyio.Event()
        policy = functools.partial(
            MeasureOptions, options.timing, options.build_timeout, options.run_timeout
        )
        self.policies = {state: policy(state.cost_to_beat, journal.notify) for state in states}
        self._lookouts = {
            state: DriftMonitor(state, runner, self.policies[state], journal)
            for state in (states if options.confirm else ())
        }
        self._halted: str | None = None
        self.after_trial: Callable[[], None] = lambda: None

    async def run(self) -> str:
        """Tune until nothing is left to do, and return why that is."""
        shared_cpu = functools.partial(self._runner.shared_cpu, self._journal.notify)
        if self._next() is not None:
            async with shared_cpu():
                await self._runner.warm([one.plan for one in self._states if self._wants(one)])
                await self._advisor.warm()
        async with anyio.create_task_group() as candidates:
            while True:
                state = self._next()
                if state and not state.plan.alone and self._advisor.has_proposals(state):
                    await self._launch(state, candidates)
                elif state:
                    # This waits out the timings in the queue, so the search sees their results
                    # and the next candidates start as one group.
                    async with shared_cpu():
                        while state := self._next():
                            await self._launch(state, candidates)
                elif under_way := sum(len(one.pending) for one in self._states):
                    self._changed = anyio.Event()
                    await self._runner.idle(under_way)
                    await self._changed.wait()
                else:
                    break
        for lookout in self._lookouts.values():
            await lookout.look_last()
        await self._advisor.finish()
        if self._halted is not None:
            return self._halted
        if self._trials_left() <= 0:
            return "trials"
        return "early_stopping" if any(map(self._has_stalled, self._states)) else "exhausted"

    def wake(self) -> None:
        """The runner has more room than it had."""
        self._changed.set()

    def has_given_up(self, state: TaskState) -> bool:
        live = state.plan.recorded is None  # A recording's failures have lost their reasons.
        return live and state.alike_failures >= _ALIKE_FAILURES + self._runner.workers

    async def _launch(self, state: TaskState, candidates: TaskGroup) -> None:
        config, measured = state.task.default, state.measured
        if not state.needs_default:
            room = self._runner.capacity(state.plan) - len(state.pending)
            share = max(1, room // sum(map(self._wants, self._states)))
            config = await self._advisor.propose(state, share)
        if config is None:
            state.exhausted = state.measured == measured or not self._advisor.waits_for_results
        elif key := state.claim(config):
            candidates.start_soon(self._measure, state, key, config)

    def _next(self) -> TaskState | None:
        """The task whose turn it is, if a candidate can start now."""
        busy = [state for state in self._states if state.pending]
        load = sum(len(state.pending) / self._runner.capacity(state.plan) for state in busy)
        if load > 0.999 or self._trials_left() <= 0:
            return None
        waiting = [state for state in self._states if self._wants(state)]
        if not waiting:
            return None
        choose = SHARINGS[self._options.sharing]
        state = waiting[0] if len(waiting) == 1 else choose(waiting, self._states)
        # The default goes first and alone: the others are dropped early, or checked, against it.
        return None if state.needs_default and state.pending else state

    def _wants(self, state: TaskState) -> bool:
        if state.baseline_failure is not None or self._halted:
            return False
        done = state.exhausted or self.has_given_up(state) or self._has_stalled(state)
        return state.needs_default or not done

    def _has_stalled(self, state: TaskState) -> bool:
        """Counts candidates under way too, so that a resumed run stops at the same trial."""
        patience = self._options.patience
        return patience is not None and state.since_best + len(state.pending) >= patience

    def _trials_left(self) -> float:
        if self._options.trials is None:
            return float("inf")
        return self._options.trials - sum(state.started for state in self._states)

    async def _measure(self, state: TaskState, key: str, config: Config) -> None:
        try:
            trial = await self._runner.measure(state.plan, config, self.policies[state])
        except BaselineFailed as failure:
            trial = state.baseline_failure = failure.trial
            if key != canonical(trial.config):
                del state.pending[key]
                self._journal.notify(
                    f"{state.task.name}: stopped, as the config that outputs are checked "
                    f"against fails: {trial.error}"
                )
        except StopSearch as halt:
            del state.pending[key]
            self._halted = halt.reason
            if str(halt):
                self._journal.notify(str(halt))
        if key in state.pending:
            self._record(state, key, trial)
        self._changed.set()
        if state in self._lookouts:
            await self._lookouts[state].look_if_due()

    def _record(self, state: TaskState, key: str, trial: Trial) -> None:
        state.settle(key, trial)
        state.exhausted &= not self._advisor.waits_for_results
        limits = state.limits if passed_a_limit(trial) else None
        self._journal.add(Record(state.subject, trial, limits=limits))
        news = state.task.name, trial, state.best_cost(), state.subject.device
        self._journal.announce(TrialFinished, *news)
        self.after_trial()
        if state.owes_winner and state.best is not None:
            state.owes_winner = False
            self._journal.add(Record(state.subject, state.best, WINNER))
