"""The tuning of a run's tasks on one model of device: the search, then the races."""

import contextlib
from collections.abc import Callable

import anyio

from aiotune.engine import failures
from aiotune.engine.advisor import Advisor
from aiotune.engine.confirmation import Confirmation
from aiotune.engine.journal import Journal
from aiotune.engine.ledger import Ledger
from aiotune.engine.options import Options
from aiotune.engine.own_strategy import OwnAdvisor
from aiotune.engine.preparation import Prepared
from aiotune.engine.result import TaskResult, from_ledger
from aiotune.engine.scheduler import Scheduler
from aiotune.errors import AiotuneError
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.pool import Pool
from aiotune.runners.runner import Runner

_EXPLAIN_SECONDS = 1.0


class Campaign:
    def __init__(
        self,
        prepared: Prepared,
        options: Options,
        runner: Runner,
        searchers: Pool,
        journal: Journal,
    ) -> None:
        self.ledgers = prepared.ledgers
        self.reason = "seconds"
        """Why its search ended."""
        self._prepared = prepared
        self._options = options
        self._runner = runner
        self._journal = journal
        runner.adopt(prepared.setting)
        searchers.adopt(prepared.setting)
        advisor: Advisor | OwnAdvisor
        if isinstance(options.strategy, str):
            advisor = Advisor(searchers, prepared.searcher, options.strategy, journal.notify)
        else:
            advisor = OwnAdvisor(options.strategy, journal.notify)
        self.scheduler = Scheduler(self.ledgers, options, runner, advisor, journal)
        self._confirmation = Confirmation(runner, self.scheduler.policies, journal)
        self._commands: dict[Ledger, str | None] = {}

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
        for ledger in self.ledgers:
            if ledger.best is not None or ledger in self._commands:
                continue
            if groups := failures.by_cause(ledger.trials):
                # The failures matter more than the command, so nothing here may hide them.
                mishaps = OSError, AiotuneError, ChildDied, RemoteError
                with anyio.CancelScope(deadline=by), contextlib.suppress(*mishaps):
                    case = ledger.plan, groups[0][0], self.scheduler.policies[ledger]
                    self._commands[ledger] = await self._runner.command_to_repeat(*case)

    def results(self, *, cancelled: bool) -> list[TaskResult]:
        reason = "cancelled" if cancelled else self.reason
        return [from_ledger(ledger, self._explain(ledger, reason)) for ledger in self.ledgers]

    def _explain(self, ledger: Ledger, reason: str) -> str | None:
        if ledger.best is not None:
            return None
        gave_up, command = self.scheduler.has_given_up(ledger), self._commands.get(ledger)
        return failures.explain(ledger, reason, gave_up=gave_up, command=command)
