"""Runs the race for one winner: takes its samples, and holds its finalists to their limits."""

import dataclasses

import anyio

from aiotune.core.trial import Lead, Status, Trial
from aiotune.engine.race.lead import LEAD_SECONDS, measure_lead
from aiotune.engine.race.limits import RaceMetrics
from aiotune.engine.race.race import MIN_ROUNDS, Race
from aiotune.engine.race.resampler import Resampler
from aiotune.tasks.knob_task import KnobTask

_CHECK_SECONDS, _CHECK_CALLS = 0.4, 30  # About what the repeated checks and the probes take.
_NEW_WORKER_ROUNDS = (4, 9)  # After a long search, a fresh worker takes over at these rounds.
_INTERVAL_SECONDS = 1.0  # A decided race lasts only this long, to narrow the winner's interval.


@dataclasses.dataclass
class RaceRunner(Resampler):
    """Takes the samples of one task's `Race`."""

    def __post_init__(self) -> None:
        self.warnings = {index: trial.warning for index, trial in enumerate(self.finalists)}
        task, numbered = self.state.task, enumerate(self.finalists)
        default = next((index for index, trial in numbered if trial is self.state.default), None)
        self.race = Race(len(self.finalists), default, timed=task.timed, maximize=task.maximize)
        self.metrics = RaceMetrics(self.race, self.state.plan, self.runner, self.options)
        self.lead: Lead | None = None
        # A model's layers are not checked one by one, and many workloads have no time for it.
        is_checkable = isinstance(task, KnobTask) and not self.state.large_group
        self._keeps_lead = is_checkable and default is not None

    async def run(self, end: float, *, fresh: bool) -> None:
        """Race until a winner's outputs have passed repeated checks, or no finalist is left."""
        if self.state.task.measures_time:  # The winner's last checks must fit in the run's budget.
            deadline = anyio.current_effective_deadline()
            checks = _CHECK_SECONDS + _CHECK_CALLS * self.state.sample_seconds(self.finalists[0])
            checks += LEAD_SECONDS * self._keeps_lead
            end = min(end, deadline - min(checks, (deadline - anyio.current_time()) / 2))
        while True:
            await self._run_rounds(end, fresh=fresh)
            if await self._enforce_limits(end):
                fresh = False
                continue
            if (result := self.race.result()) is None:
                return
            config = self.finalists[result.winner].config
            failure = await self.runner.verify_repeatedly(self.state.plan, config, self.options)
            if failure is None or failure.status is Status.OK:
                self.warnings[result.winner] = failure.warning if failure else None
                if self._keeps_lead:
                    winner = self.finalists[result.winner]
                    best = min(result.cost, winner.cost or result.cost)
                    self.lead = await measure_lead(
                        self.state, winner, self.runner, self.options, best
                    )
                return
            await self._handle_failures({result.winner: failure})
            if result.winner not in self.race.failed:
                return

    async def _run_rounds(self, end: float, *, fresh: bool) -> None:
        state, race, start = self.state, self.race, anyio.current_time()
        # Where its data lands in memory makes a process lucky or not, so a long run uses several.
        start_seconds = self.runner.seconds_to_start(state.plan, [])
        new_worker_rounds = _NEW_WORKER_ROUNDS if start_seconds < state.seconds / 60 else ()
        while order := race.next_round():
            if race.rounds > MIN_ROUNDS and race.is_decided:
                end = min(end, start + _INTERVAL_SECONDS)
            left = end - anyio.current_time()
            needed = sum(state.sample_seconds(self.finalists[index]) for index in order)
            if race.rounds >= MIN_ROUNDS and left < 2 * needed:
                return
            fresh |= race.rounds in new_worker_rounds and left > 4 * (start_seconds + needed)
            (samples, failures), fresh = await self._sample(order, fresh=fresh), False
            if failures:
                await self._handle_failures(failures)
                if not failures.keys() & race.failed and left < 0:
                    return
            else:
                await self.metrics.add(samples)
                if race.rounds == MIN_ROUNDS:  # So that no finalist sits out behind one of these.
                    await self._enforce_limits(end)

    async def _enforce_limits(self, end: float) -> bool:
        """Remove the finalists outside a limit, after more samples if time allows. True if any."""
        failed = len(self.race.failed)
        while (doubtful := self.metrics.in_doubt()) and anyio.current_time() < end:
            samples, failures = await self._sample(doubtful)
            await self.metrics.add(samples)
            await self._handle_failures(failures)
        self.remove_outside_limits()
        return len(self.race.failed) > failed

    def remove_outside_limits(self) -> None:
        self._remove(self.metrics.outside_limits())

    def _remove(self, failures: dict[int, Trial]) -> None:
        for index in failures:
            self.race.remove(index)
        super()._remove(failures)
