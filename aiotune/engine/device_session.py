"""The tuning of a run's tasks on one model of device: the search, then the races."""

import contextlib
from collections.abc import Callable

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.engine import failures
from aiotune.engine.options import Options
from aiotune.engine.preparation import Prepared
from aiotune.engine.race.confirmation import Confirmation
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.result import TaskResult, from_state
from aiotune.engine.search_client import SearchClient
from aiotune.engine.task_state import TaskState
from aiotune.engine.tuning_loop import TuningLoop
from aiotune.engine.user_strategy import UserStrategyClient
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.pool import Pool
from aiotune.runners.protocol import Runner

_EXPLAIN_SECONDS = 1.0


class DeviceSession:
    def __init__(
        self,
        prepared: Prepared,
        options: Options,
        runner: Runner,
        searchers: Pool,
        journal: RecordWriter,
    ) -> None:
        self.states = prepared.states
        self.reason = "seconds"
        """Why its search ended."""
        self._prepared = prepared
        self._options = options
        self._runner = runner
        self._journal = journal
        runner.set_environment(prepared.setting)
        searchers.set_environment(prepared.setting)
        advisor: SearchClient | UserStrategyClient
        if isinstance(options.strategy, str):
            advisor = SearchClient(searchers, prepared.searcher, options.strategy, journal.notify)
        else:
            advisor = UserStrategyClient(options.strategy, journal.notify)
        self.scheduler = TuningLoop(self.states, options, runner, advisor, journal)
        self._confirmation = Confirmation(runner, self.scheduler.policies, journal)
        self._commands: dict[TaskState, str | None] = {}

    async def run(self, deadline: float, *, apart: Callable[[], bool]) -> None:
        for notice in self._prepared.notices:
            self._journal.notify(notice)
        for record in self._prepared.corrections:
            self._journal.add(record)
        seconds = self._options.seconds if self._options.confirm else None
        with anyio.CancelScope() as search:

            def leave_time_to_confirm() -> None:
                if seconds is not None:
                    search.deadline = deadline - self._confirmation.reserve(seconds)

            leave_time_to_confirm()
            self.scheduler.after_trial = leave_time_to_confirm
            try:
                self.reason = await self.scheduler.run()
            finally:  # A cycle would keep the tasks' arguments, here and in workers, until a GC.
                self.scheduler.after_trial = lambda: None
        if self._options.confirm:
            await self._confirmation.run(deadline, apart=apart())

    def report_omissions(self) -> None:
        if self._options.confirm and self._options.seconds is not None:
            self._confirmation.report_omissions()

    async def find_commands(self, deadline: float) -> None:
        """For each task where nothing works, a shell line that shows a failure again."""
        by = min(anyio.current_time(), deadline) + _EXPLAIN_SECONDS
        for state in self.states:
            if state.best is not None or state in self._commands:
                continue
            if groups := failures.group_by_cause(state.trials):
                # The failures matter more than the command, so nothing here may hide them.
                mishaps = OSError, AiotuneError, ChildDied, RemoteError
                with anyio.CancelScope(deadline=by), contextlib.suppress(*mishaps):
                    case = state.plan, groups[0][0], self.scheduler.policies[state]
                    self._commands[state] = await self._runner.command_to_repeat(*case)

    def results(self, *, cancelled: bool) -> list[TaskResult]:
        reason = "cancelled" if cancelled else self.reason
        return [from_state(state, self._explain(state, reason)) for state in self.states]

    def _explain(self, state: TaskState, reason: str) -> str | None:
        if state.best is not None:
            return None
        gave_up, command = self.scheduler.has_given_up(state), self._commands.get(state)
        return failures.explain(state, reason, gave_up=gave_up, command=command)
