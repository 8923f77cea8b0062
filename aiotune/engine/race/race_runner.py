"""Runs one task's race on a runner, and deals with finalists that fail in it."""

from collections.abc import Callable, Sequence

import anyio

from aiotune.core.errors import TuningError
from aiotune.core.trial import Status, Trial
from aiotune.engine.race.race import LEAST_ROUNDS, Race
from aiotune.engine.task_state import TaskState
from aiotune.runners.protocol import MeasureOptions, Runner, Sample

_NEW_WORKER_ROUNDS = (4, 9)
_INTERVAL_SECONDS = 1.0
"""A race that is decided goes on only this long, to narrow the winner's interval."""
_OWN_FAULTS = (Status.WRONG_ANSWER, Status.CRASHED)


class RaceRunner:
    def __init__(
        self,
        state: TaskState,
        entrants: Sequence[Trial],
        runner: Runner,
        policy: MeasureOptions,
        retract: Callable[[Trial, Trial], None],
    ) -> None:
        self._state = state
        self._entrants = entrants
        self._runner = runner
        self._policy = policy
        self._retract = retract
        task = state.task
        default = next((at for at, one in enumerate(entrants) if one is state.default), None)
        self.race = Race(len(entrants), default, timed=task.timed, maximize=task.maximize)

    async def run(self, end: float, *, fresh: bool) -> None:
        """Race until a winner has passed a last, long check, or none is left."""
        while True:
            await self._rounds(end, fresh=fresh)
            if (finish := self.race.finish()) is None:
                return
            config = self._entrants[finish.winner].config
            failure = await self._runner.verify_repeatedly(self._state.plan, config, self._policy)
            if failure is None:
                return
            await self._judge({finish.winner: failure})
            if finish.winner not in self.race.withdrawn:
                return

    async def _rounds(self, end: float, *, fresh: bool) -> None:
        state, race, start = self._state, self.race, anyio.current_time()
        # Where its data lands in memory makes a process lucky or not, so a long run uses several.
        start_seconds = self._runner.seconds_to_start(state.plan, [])
        renewals = _NEW_WORKER_ROUNDS if start_seconds < state.seconds / 60 else ()
        while turns := race.next_round():
            if race.rounds > LEAST_ROUNDS and race.is_decided:
                end = min(end, start + _INTERVAL_SECONDS)
            left = end - anyio.current_time()
            needed = sum(state.sample_seconds(self._entrants[at]) for at in turns)
            if race.rounds >= LEAST_ROUNDS and left < 2 * needed:
                return
            fresh |= race.rounds in renewals and left > 4 * (start_seconds + needed)
            samples, fresh = await self._sample(turns, fresh=fresh), False
            if failures := {at: one for at, one in samples.items() if isinstance(one, Trial)}:
                await self._judge(failures)
                if not failures.keys() & race.withdrawn and left < 0:
                    return
            else:
                race.add({at: one for at, one in samples.items() if not isinstance(one, Trial)})

    async def _sample(self, turns: Sequence[int], *, fresh: bool = False) -> dict[int, Sample]:
        configs = [self._entrants[at].config for at in turns]
        samples = await self._runner.resample(self._state.plan, configs, self._policy, fresh=fresh)
        return dict(zip(turns, samples, strict=True))

    async def _judge(self, failures: dict[int, Trial]) -> None:
        """An error or a timeout may be an outage's. It counts if it recurs while a rival works."""
        doubtful = [at for at, one in failures.items() if one.status not in _OWN_FAULTS]
        self._withdraw({at: one for at, one in failures.items() if at not in doubtful})
        if not doubtful:
            return
        rivals = sorted(set(range(len(self._entrants))) - self.race.withdrawn - set(doubtful))
        again = await self._sample([*doubtful, *rivals[:1]])
        failed = {at: one for at, one in again.items() if isinstance(one, Trial)}
        if len(failed) == len(again) or failed.keys() & rivals:
            cause = (failures[doubtful[0]].error or "").partition("\n")[0]
            raise TuningError(f"the finalists no longer run: {cause}")
        self._withdraw(failed)

    def _withdraw(self, failures: dict[int, Trial]) -> None:
        for at, failure in failures.items():
            self.race.withdraw(at)
            self._retract(self._entrants[at], failure)
