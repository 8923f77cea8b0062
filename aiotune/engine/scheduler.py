"""The tuning loop: choose a task, get a config, measure it, record it."""

import functools
from collections.abc import Callable, Sequence

import anyio
from anyio.abc import TaskGroup

from aiotune.engine.advisor import Advisor
from aiotune.engine.allocation import SHARINGS
from aiotune.engine.events import TrialFinished
from aiotune.engine.journal import Journal
from aiotune.engine.ledger import Ledger
from aiotune.engine.lookout import Lookout
from aiotune.engine.options import Options
from aiotune.engine.own_strategy import OwnAdvisor
from aiotune.jsonvalue import Config, canonical
from aiotune.records.record import WINNER, Record
from aiotune.runners.runner import BaselineFailed, Halt, Policy, Runner
from aiotune.trial import Trial, passed_a_limit

# A task is given up when this many candidates, and one more for each worker, all fail alike. Those
# extra ones were chosen before any failure was known.
_ALIKE_FAILURES = 14


class Scheduler:
    """Keeps the runner full, within the budgets."""

    def __init__(
        self,
        ledgers: Sequence[Ledger],
        options: Options,
        runner: Runner,
        advisor: Advisor | OwnAdvisor,
        journal: Journal,
    ) -> None:
        self._ledgers = ledgers
        self._options = options
        self._runner = runner
        self._advisor = advisor
        self._journal = journal
        self._changed = anyio.Event()
        policy = functools.partial(
            Policy, options.timing, options.build_timeout, options.run_timeout
        )
        self.policies = {ledger: policy(ledger.cost_to_beat, journal.notify) for ledger in ledgers}
        self._lookouts = {
            ledger: Lookout(ledger, runner, self.policies[ledger], journal)
            for ledger in (ledgers if options.confirm else ())
        }
        self._halted: str | None = None
        self.after_trial: Callable[[], None] = lambda: None

    async def run(self) -> str:
        """Tune until nothing is left to do, and return why that is."""
        beside_builds = functools.partial(self._runner.beside_builds, self._journal.notify)
        if self._next() is not None:
            async with beside_builds():
                await self._runner.warm([one.plan for one in self._ledgers if self._wants(one)])
                await self._advisor.warm()
        async with anyio.create_task_group() as candidates:
            while True:
                ledger = self._next()
                if ledger and not ledger.plan.alone and self._advisor.has_proposals(ledger):
                    await self._launch(ledger, candidates)
                elif ledger:
                    # This waits out the timings in the queue, so the search sees their results
                    # and the next candidates start as one group.
                    async with beside_builds():
                        while ledger := self._next():
                            await self._launch(ledger, candidates)
                elif under_way := sum(len(one.pending) for one in self._ledgers):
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
        return "early_stopping" if any(map(self._has_stalled, self._ledgers)) else "exhausted"

    def wake(self) -> None:
        """The runner has more room than it had."""
        self._changed.set()

    def has_given_up(self, ledger: Ledger) -> bool:
        live = ledger.plan.recorded is None  # A recording's failures have lost their reasons.
        return live and ledger.alike_failures >= _ALIKE_FAILURES + self._runner.workers

    async def _launch(self, ledger: Ledger, candidates: TaskGroup) -> None:
        config, measured = ledger.task.default, ledger.measured
        if not ledger.needs_default:
            room = self._runner.capacity(ledger.plan) - len(ledger.pending)
            share = max(1, room // sum(map(self._wants, self._ledgers)))
            config = await self._advisor.propose(ledger, share)
        if config is None:
            ledger.exhausted = ledger.measured == measured or not self._advisor.waits_for_results
        elif key := ledger.claim(config):
            candidates.start_soon(self._measure, ledger, key, config)

    def _next(self) -> Ledger | None:
        """The task whose turn it is, if a candidate can start now."""
        busy = [ledger for ledger in self._ledgers if ledger.pending]
        load = sum(len(ledger.pending) / self._runner.capacity(ledger.plan) for ledger in busy)
        if load > 0.999 or self._trials_left() <= 0:
            return None
        waiting = [ledger for ledger in self._ledgers if self._wants(ledger)]
        if not waiting:
            return None
        choose = SHARINGS[self._options.sharing]
        ledger = waiting[0] if len(waiting) == 1 else choose(waiting, self._ledgers)
        # The default goes first and alone: the others are dropped early, or checked, against it.
        return None if ledger.needs_default and ledger.pending else ledger

    def _wants(self, ledger: Ledger) -> bool:
        if ledger.baseline_failure is not None or self._halted:
            return False
        done = ledger.exhausted or self.has_given_up(ledger) or self._has_stalled(ledger)
        return ledger.needs_default or not done

    def _has_stalled(self, ledger: Ledger) -> bool:
        """Counts candidates under way too, so that a resumed run stops at the same trial."""
        patience = self._options.patience
        return patience is not None and ledger.since_best + len(ledger.pending) >= patience

    def _trials_left(self) -> float:
        if self._options.trials is None:
            return float("inf")
        return self._options.trials - sum(ledger.started for ledger in self._ledgers)

    async def _measure(self, ledger: Ledger, key: str, config: Config) -> None:
        try:
            trial = await self._runner.measure(ledger.plan, config, self.policies[ledger])
        except BaselineFailed as failure:
            trial = ledger.baseline_failure = failure.trial
            if key != canonical(trial.config):
                del ledger.pending[key]
                self._journal.notify(
                    f"{ledger.task.name}: stopped, as the config that outputs are checked "
                    f"against fails: {trial.error}"
                )
        except Halt as halt:
            del ledger.pending[key]
            self._halted = halt.reason
            if str(halt):
                self._journal.notify(str(halt))
        if key in ledger.pending:
            self._record(ledger, key, trial)
        self._changed.set()
        if ledger in self._lookouts:
            await self._lookouts[ledger].look_if_due()

    def _record(self, ledger: Ledger, key: str, trial: Trial) -> None:
        ledger.settle(key, trial)
        ledger.exhausted &= not self._advisor.waits_for_results
        limits = ledger.limits if passed_a_limit(trial) else None
        self._journal.add(Record(ledger.subject, trial, limits=limits))
        news = ledger.task.name, trial, ledger.best_cost(), ledger.subject.device
        self._journal.announce(TrialFinished, *news)
        self.after_trial()
        if ledger.owes_winner and ledger.best is not None:
            ledger.owes_winner = False
            self._journal.add(Record(ledger.subject, ledger.best, WINNER))
