"""The stages of one run: prepare, tune, conclude."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

from aiotune.engine import failures
from aiotune.engine.advisor import Advisor
from aiotune.engine.confirmation import Confirmation
from aiotune.engine.events import EventLog, RunStarted
from aiotune.engine.journal import Journal
from aiotune.engine.ledger import Ledger
from aiotune.engine.options import Options
from aiotune.engine.own_strategy import OwnAdvisor
from aiotune.engine.preparation import prepare
from aiotune.engine.result import Result, from_ledger, without_trials
from aiotune.engine.scheduler import Scheduler
from aiotune.errors import AiotuneError, TuningError
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.parcel import Parcel
from aiotune.process.pool import Pool
from aiotune.process.thread import in_daemon_thread
from aiotune.runners.replay import ReplayRunner
from aiotune.runners.runner import Runner
from aiotune.tasks.task import Task

_WIND_DOWN_SECONDS = 0.15
_EXPLAIN_SECONDS = 1.0
_TOO_EARLY = "the run ended while its tasks and records were still being read."


@dataclass(frozen=True)
class Commons:
    """What the jobs of one engine share."""

    records: Path | None
    searchers: Pool
    cores: int
    """How many a candidate may use."""
    is_shared: Callable[[], bool]
    """Whether the engine serves more than this one run."""


class Job:
    def __init__(
        self, tasks: Sequence[Task], options: Options, runner: Runner, commons: Commons
    ) -> None:
        self.tasks = tasks
        self.options = options
        self._runner = runner
        self._commons = commons
        self.events = EventLog()
        self._scheduler: Scheduler | None = None
        self.ledgers: list[Ledger] = []
        self.journal = Journal(commons.records, self.events)
        self._deadline = math.inf

    async def tune(self) -> str:
        # Time in the queue is not counted, and a replay's seconds are on its runner's clock.
        if (seconds := self.options.seconds) and not isinstance(self._runner, ReplayRunner):
            self._deadline = anyio.current_time() + seconds - min(_WIND_DOWN_SECONDS, seconds / 10)
        reason, confirmation = "seconds", None
        with anyio.CancelScope(deadline=self._deadline):
            arguments = self.tasks, self.options, self._runner, self._commons.records
            prepared = await in_daemon_thread(lambda: prepare(*arguments, self._commons.cores))
            self._runner.adopt(prepared.setting)
            self._commons.searchers.adopt(prepared.setting)
            ledgers = self.ledgers = prepared.ledgers
            resumed = {ledger.task.name: len(ledger.trials) for ledger in ledgers}
            best = {ledger.task.name: ledger.best_cost() for ledger in ledgers}
            guides = {ledger.task.name: sum(map(len, ledger.hints)) for ledger in ledgers}
            self.events.emit(RunStarted, resumed, best, guides)
            for notice in prepared.notices:
                self.journal.notify(notice)
            for record in prepared.corrections:
                self.journal.add(record)
            advisor = self._advisor(prepared.searcher)
            self._scheduler = Scheduler(ledgers, self.options, self._runner, advisor, self.journal)
            confirmation = Confirmation(self._runner, self._scheduler.policies, self.journal)
            reason = await self._search(self._scheduler, confirmation)
            if self.options.confirm:
                await confirmation.run(self._deadline, apart=self._commons.is_shared())
        if confirmation and self.options.confirm and self.options.seconds is not None:
            confirmation.report_omissions()
        return reason

    def _advisor(self, searcher: Parcel) -> Advisor | OwnAdvisor:
        if isinstance(strategy := self.options.strategy, str):
            return Advisor(self._commons.searchers, searcher, strategy, self.journal.notify)
        return OwnAdvisor(strategy, self.journal.notify)

    async def _search(self, scheduler: Scheduler, confirmation: Confirmation) -> str:
        with anyio.CancelScope() as search:

            def leave_time_to_confirm() -> None:
                if self.options.seconds is not None and self.options.confirm:
                    search.deadline = self._deadline - confirmation.reserve(self.options.seconds)

            leave_time_to_confirm()
            scheduler.after_trial = leave_time_to_confirm
            return await scheduler.run()
        return "seconds"

    async def conclude(self, reason: str) -> Result:
        by = min(anyio.current_time(), self._deadline) + _EXPLAIN_SECONDS
        results = [from_ledger(one, await self._explain(one, reason, by)) for one in self.ledgers]
        results = results or [
            without_trials(task, f"{task.name}: {_TOO_EARLY}") for task in self.tasks
        ]
        if reason != "cancelled" and all(result.config is None for result in results):
            raise TuningError("\n\n".join(str(result.error) for result in results))
        virtual = self._runner.now if isinstance(self._runner, ReplayRunner) else None
        return Result(results, reason, self.events.elapsed if virtual is None else virtual)

    async def _explain(self, ledger: Ledger, reason: str, deadline: float) -> str | None:
        if ledger.best is not None or self._scheduler is None:
            return None
        command = None
        if reason != "cancelled" and (groups := failures.by_cause(ledger.trials)):
            # The failures matter more than the command, so nothing here may hide them.
            mishaps = OSError, AiotuneError, ChildDied, RemoteError
            with anyio.CancelScope(deadline=deadline), contextlib.suppress(*mishaps):
                policy = self._scheduler.policies[ledger]
                command = await self._runner.command_to_repeat(ledger.plan, groups[0][0], policy)
        gave_up = self._scheduler.has_given_up(ledger)
        return failures.explain(ledger, reason, gave_up=gave_up, command=command)
