"""The last stage of a run: each task's finalists are raced, to find which really is the best."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import show
from aiotune.core.trial import RaceStats, Trial, passed_a_limit
from aiotune.engine.events import RaceFinished, RaceStarted
from aiotune.engine.race import finalists
from aiotune.engine.race.race import Race
from aiotune.engine.race.race_runner import RaceRunner
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.task_state import TaskState
from aiotune.records.record import RETRACTED, WINNER, Record
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Runner, WorkerLost

_USUAL_SHARE, _LARGEST_SHARE = 0.05, 0.4
"""Of a budget of seconds."""
_SHARE_OF_SEARCH, _LEAST_SECONDS = 0.1, 3.0
"""Without one."""
_OWN_WORKER_SECONDS = 2.0
_MAX_LOSSES = 4


class Confirmation:
    def __init__(
        self, runner: Runner, policies: Mapping[TaskState, MeasureOptions], journal: RecordWriter
    ) -> None:
        self._runner = runner
        self._policies = policies
        self._journal = journal
        self._states = [state for state in policies if state.task.noisy]
        self._begun = False

    def reserve(self, budget: float) -> float:
        """The part of a budget of seconds that the search must leave."""
        ready = [state for state in self._states if state.best is not None]
        needs = [finalists.seconds_needed(state, self._runner) for state in ready]
        needs = [need for need in needs if need[0] <= _LARGEST_SHARE * budget]
        usual = sum(least for least, _ in needs) + max(_USUAL_SHARE * budget, 0.5)
        return min(usual, sum(most for _, most in needs), _LARGEST_SHARE * budget)

    async def run(self, deadline: float, *, apart: bool) -> None:
        """The tasks that weigh most go first, in case time runs out."""
        waiting = [state for state in self._states if state.best and not state.is_confirmed]
        waiting.sort(key=lambda one: one.task.weight * abs(one.best_cost() or 0))
        while waiting:
            needs = [finalists.seconds_needed(one, self._runner)[0] for one in waiting]
            state, least, left = waiting.pop(), needs[-1], deadline - anyio.current_time()
            seconds = min(left, least + max(left - sum(needs), 0) / len(needs))
            if deadline == math.inf:
                usual = max(_LEAST_SECONDS / len(self._states), _SHARE_OF_SEARCH * state.seconds)
                seconds = max(usual, finalists.seconds_for_two(state, self._runner))
            try:
                await self._confirm(state, seconds, deadline, apart)
            except* (AiotuneError, BaselineFailed) as errors:
                self._journal.notify(
                    f"{state.task.name}: the winner is not confirmed: {errors.exceptions[0]}"
                )

    def report_omissions(self) -> None:
        for state in self._states:
            if state.best is not None and state.verdict is None:
                self._journal.notify(
                    f"{state.task.name}: the winner is not confirmed, as a race needs about "
                    f"{finalists.seconds_for_two(state, self._runner):.1f} s. A run with trials=0 "
                    "and the same records holds it.",
                    warn=False,
                )

    async def _confirm(
        self, state: TaskState, seconds: float, deadline: float, apart: bool
    ) -> None:
        """If every finalist fails, the next best are raced."""
        end, losses = anyio.current_time() + seconds, 0
        heats: RaceRunner | None
        retract = functools.partial(self._retract, state)
        policy = dataclasses.replace(self._policies[state], apart=apart)
        while entrants := finalists.choose(state, self._runner, seconds):
            configs = [one.config for one in entrants]
            self._journal.announce(RaceStarted, state.task.name, configs, state.subject.device)
            heats = RaceRunner(state, entrants, self._runner, policy, retract)
            # Short of time, tasks share one worker, which has run nothing but finalists.
            fresh, self._begun = not self._begun or seconds > _OWN_WORKER_SECONDS, True
            try:
                await heats.run(end, fresh=fresh)
            except WorkerLost:
                # Samples from two machines cannot be compared, so it is all held again.
                heats, losses = None, losses + 1
                if losses == _MAX_LOSSES:
                    raise
                end = max(end, min(anyio.current_time() + seconds, deadline))
                continue
            finally:  # Also when time is up, since a few rounds tell more than none.
                if heats is not None:
                    self._crown(state, entrants, heats.race)
            if state.is_confirmed or not heats.race.withdrawn:
                return

    def _retract(self, state: TaskState, trial: Trial, failure: Trial) -> None:
        self._journal.notify(
            f"{state.task.name}: {show(trial.config)} worked at first, but not when it was run "
            f"again, so it is out ({failure.status}): {(failure.error or '').partition(chr(10))[0]}"
        )
        limits = state.limits if passed_a_limit(failure) else None
        for retracted in state.retract(trial, failure):
            self._journal.add(Record(state.subject, retracted, RETRACTED, limits))
        if state.leader is not None:
            self._journal.add(Record(state.subject, state.leader, WINNER))

    def _crown(self, state: TaskState, entrants: Sequence[Trial], race: Race) -> None:
        if (finish := race.finish()) is None or state.best is None:
            return
        first = entrants[finish.winner]
        tied = [one.config for one in (*state.twins(first), *(entrants[at] for at in finish.tied))]
        verdict = RaceStats(
            finish.interval,
            tied,
            finish.default_cost,
            finish.speedup_interval,
            state.drift.ratio,
            state.working_digest(),
            state.best.config,
        )
        winner = dataclasses.replace(first, cost=finish.cost, samples=finish.samples)
        state.crown(winner, verdict)
        self._journal.add(Record(state.subject, winner, WINNER, verdict=verdict))
        news = state.task.name, winner, finish.interval, bool(tied), state.subject.device
        self._journal.announce(RaceFinished, *news)
