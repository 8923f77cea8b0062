"""The last stage of a run: each task's finalists are raced, to find which really is the best."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import anyio

from aiotune.engine import finalists
from aiotune.engine.events import RaceFinished, RaceStarted
from aiotune.engine.journal import Journal
from aiotune.engine.ledger import Ledger
from aiotune.errors import AiotuneError
from aiotune.jsonvalue import show
from aiotune.race.race import LEAST_ROUNDS, Race
from aiotune.records.record import RETRACTED, WINNER, Record
from aiotune.runners.runner import BaselineFailed, Policy, Runner
from aiotune.trial import Trial
from aiotune.verdict import Verdict

_USUAL_SHARE, _LARGEST_SHARE = 0.05, 0.3
"""Of a budget of seconds."""
_SHARE_OF_SEARCH, _LEAST_SECONDS = 0.1, 5.0
"""Without one."""
_NEW_WORKER_ROUNDS = (4, 9)
_INTERVAL_SECONDS = 1.0
"""A race that is decided goes on only this long, to narrow the winner's interval."""


class Confirmation:
    def __init__(self, runner: Runner, policies: Mapping[Ledger, Policy], journal: Journal) -> None:
        self._runner = runner
        self._policies = policies
        self._journal = journal
        self._ledgers = [ledger for ledger in policies if ledger.task.noisy]
        self._begun = False

    def reserve(self, budget: float) -> float:
        """The part of a budget of seconds that the search must leave."""
        ready = [ledger for ledger in self._ledgers if ledger.best is not None]
        needs = [finalists.seconds_needed(ledger, self._runner) for ledger in ready]
        needs = [need for need in needs if need[0] <= _LARGEST_SHARE * budget]
        usual = sum(least for least, _ in needs) + max(_USUAL_SHARE * budget, 0.5)
        return min(usual, sum(most for _, most in needs), _LARGEST_SHARE * budget)

    async def run(self, deadline: float) -> None:
        """The tasks that weigh most go first, in case time runs out."""
        waiting = [ledger for ledger in self._ledgers if ledger.best and not ledger.is_confirmed]
        waiting.sort(key=lambda one: one.task.weight * abs(one.best_cost() or 0))
        while waiting:
            needs = [finalists.seconds_needed(one, self._runner)[0] for one in waiting]
            ledger, least, left = waiting.pop(), needs[-1], deadline - anyio.current_time()
            seconds = min(left, least + max(left - sum(needs), 0) / len(needs))
            if deadline == math.inf:
                seconds = max(
                    _LEAST_SECONDS / len(self._ledgers), _SHARE_OF_SEARCH * ledger.seconds
                )
                seconds = max(seconds, min(1.5 * least, max(ledger.seconds, _LEAST_SECONDS)))
            try:
                await self._confirm(ledger, seconds)
            except* (AiotuneError, BaselineFailed) as errors:
                self._journal.notify(
                    f"{ledger.task.name}: the winner is not confirmed: {errors.exceptions[0]}"
                )

    async def _confirm(self, ledger: Ledger, seconds: float) -> None:
        """If every finalist fails, the next best are raced."""
        end = anyio.current_time() + seconds
        while entrants := finalists.choose(ledger, self._runner, seconds):
            configs = [trial.config for trial in entrants]
            self._journal.announce(RaceStarted, ledger.task.name, configs)
            default = next((at for at, one in enumerate(entrants) if one is ledger.default), None)
            race = Race(
                len(entrants), default, timed=ledger.task.timed, maximize=ledger.task.maximize
            )
            try:
                await self._race(ledger, entrants, race, end)
            finally:  # Also when time is up, since a few rounds tell more than none.
                self._crown(ledger, entrants, race)
            if ledger.is_confirmed or not race.withdrawn:
                return

    async def _race(
        self, ledger: Ledger, entrants: Sequence[Trial], race: Race, end: float
    ) -> None:
        # Where its data lands in memory makes a process lucky or not, so a long run uses several.
        start_seconds = self._runner.seconds_to_start(ledger.plan, [])
        renewals = _NEW_WORKER_ROUNDS if start_seconds < ledger.seconds / 30 else ()
        fresh, self._begun = not self._begun, True
        start = anyio.current_time()
        while turns := race.lineup():
            if race.rounds > LEAST_ROUNDS and race.is_decided:
                end = min(end, start + _INTERVAL_SECONDS)
            left = end - anyio.current_time()
            needed = sum(ledger.sample_seconds(entrants[at]) for at in turns)
            if race.rounds >= LEAST_ROUNDS and left < needed:
                return
            fresh |= race.rounds in renewals and left > 4 * (start_seconds + needed)
            configs = [entrants[at].config for at in turns]
            policy = self._policies[ledger]
            samples = await self._runner.resample(ledger.plan, configs, policy, fresh=fresh)
            outcomes, fresh = dict(zip(turns, samples, strict=True)), False
            race.add({at: one for at, one in outcomes.items() if not isinstance(one, Trial)})
            for at, outcome in outcomes.items():
                if isinstance(outcome, Trial):
                    race.withdraw(at)
                    self._retract(ledger, entrants[at], outcome)

    def _retract(self, ledger: Ledger, trial: Trial, failure: Trial) -> None:
        self._journal.notify(
            f"{ledger.task.name}: {show(trial.config)} worked at first, but not when it was run "
            f"again, so it is out ({failure.status}): {(failure.error or '').partition(chr(10))[0]}"
        )
        for retracted in ledger.retract(trial, failure):
            self._journal.add(Record(ledger.subject, retracted, RETRACTED))
        if ledger.leader is not None:
            self._journal.add(Record(ledger.subject, ledger.leader, WINNER, verdict=ledger.verdict))

    def _crown(self, ledger: Ledger, entrants: Sequence[Trial], race: Race) -> None:
        if (finish := race.finish()) is None:
            return
        first = entrants[finish.winner]
        tied = [one.config for one in (*ledger.twins(first), *(entrants[at] for at in finish.tied))]
        verdict = Verdict(
            finish.interval,
            tied,
            finish.default_cost,
            finish.speedup_interval,
            ledger.drift.ratio,
            ledger.working_digest(),
        )
        winner = dataclasses.replace(first, cost=finish.cost, samples=finish.samples)
        ledger.crown(winner, verdict)
        self._journal.add(Record(ledger.subject, winner, WINNER, verdict=verdict))
        self._journal.announce(RaceFinished, ledger.task.name, winner, finish.interval, bool(tied))
