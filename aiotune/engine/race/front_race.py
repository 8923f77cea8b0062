"""Confirms the Pareto front of a noisy task, whose points the search chose partly for their luck.

Each point is sampled again, in turns with its neighbours, and the medians of those samples replace
its first metrics. A lucky point falls back, which may bring another to the front, to be sampled in
its turn. While time is left, so are the trials that are within the noise of the front, and pairs
of which it is unclear whether one dominates the other. The counts here were chosen by hand.
"""

import dataclasses
import math
from collections.abc import Sequence
from random import Random
from statistics import median

import anyio

from aiotune.core.jsonvalue import canonical
from aiotune.core.pareto import covers, dominates, non_dominated
from aiotune.core.trial import MAX_FINALISTS, RaceStats, Status, Trial, median_metrics
from aiotune.engine.race.estimates import confidence_interval
from aiotune.engine.race.race import MIN_ROUNDS
from aiotune.engine.race.resampler import Resampler
from aiotune.engine.task_state import TaskState
from aiotune.process.offload import offload
from aiotune.records.front import Front
from aiotune.records.record import Intervals

ROUNDS = 5  # What each point gets, unless a deadline forbids it.
_USUAL_ROUNDS, MAX_ROUNDS = 7, 15  # While time is left: for every point, and for one in doubt.
_STANDARD_ERRORS = 2.0
_MEDIAN_ERROR = 1.86  # Turns a median absolute deviation into the standard error of a median.
# On a machine that has slowed down, every confirmed point falls behind some first measurement. So
# a race takes at most so many times its first points, and this many more.
_GROWTH, _SPARE_POINTS = 2, 2 * MAX_FINALISTS


class FrontRace(Resampler):
    """A race whose finalists are all of a task's working trials, of which it samples few."""

    def start(self, *, soft_end: float, hard_end: float) -> list[Trial]:
        """Returns the first trials that it will sample. They are none if too few fit."""
        assert self.state.front is not None
        self._soft_end, self._hard_end = soft_end, hard_end
        self._losses = self.state.task_key.losses
        earlier, self._earlier_intervals = self.state.front.confirmed, self.state.front.intervals
        keys = enumerate(canonical(trial.config) for trial in self.finalists)
        self._confirmed = {index: earlier[key] for index, key in keys if key in earlier}
        self._samples: dict[int, list[Trial]] = {}
        self._outside: dict[int, Trial] = {}  # The failure of each that breaks a limit so far.
        self._verified = set(self._confirmed)
        self._rng = Random(0)
        wanted = self._entrants(self._estimates())
        self._room = _GROWTH * len(wanted) + _SPARE_POINTS
        default = [at for at, trial in enumerate(self.finalists) if trial is self.state.default]
        self._first = self._fitting(wanted, hard_end)
        if len(self._first) < min(len(wanted), 2):
            self._first = []
        elif len(self._first) == len(wanted):  # The default's cost gives the speed-up.
            self._first = self._fitting([*dict.fromkeys(wanted + default)], hard_end)
        return [self.finalists[index] for index in self._first]

    async def run(self, *, fresh: bool) -> None:
        entrants = self._first
        while entrants or await self._verify():
            self._room -= len(entrants)
            entrants.sort(key=lambda index: self._losses(self.finalists[index]))
            for start in range(0, len(entrants), MAX_FINALISTS):
                await self._race(entrants[start : start + MAX_FINALISTS], fresh=fresh)
                fresh = False
            entrants = await offload(self._next_entrants, anyio.current_time())

    def front(self) -> Front:
        """The trials that have a race's metrics. Those outside a limit are retracted now."""
        self._remove_outside_limits()
        kept = {at: trial for at, trial in self._confirmed.items() if at not in self.failed}
        sampled = (at for at in kept if len(self._samples.get(at, ())) >= MIN_ROUNDS)
        intervals = {canonical(kept[at].config): self._intervals(at) for at in sampled}
        return Front.of(self.state.task_key, kept.values(), (), self._earlier_intervals | intervals)

    def left_out(self) -> int:
        """How many trials may be on the front, but were not sampled for lack of time."""
        return len(self._entrants(self._estimates())) if self._room > 0 else 0

    def _remove_outside_limits(self) -> None:
        self._remove({at: trial for at, trial in self._outside.items() if at not in self.failed})

    def _intervals(self, index: int) -> Intervals:
        intervals = {}
        for name in self.state.task_key.objectives:
            values = [(sample.config | sample.metrics)[name] for sample in self._samples[index]]
            _, low, high = confidence_interval(values)
            intervals[name] = min(low, median(values)), max(high, median(values))
        return intervals

    def _estimates(self) -> dict[int, list[float]]:
        """The losses of each trial that is still in, by a race if it has been in one."""
        trials = enumerate(self.finalists)
        kept = ((at, self._confirmed.get(at, trial)) for at, trial in trials)
        return {at: self._losses(trial) for at, trial in kept if at not in self.failed}

    def _entrants(self, estimates: dict[int, list[float]]) -> list[int]:
        """The unconfirmed points of the front, well spread. The winner needs its interval too."""
        indices = list(estimates)
        front = [indices[at] for at in non_dominated(list(estimates.values()))]
        new = [index for index in front if index not in self._confirmed]
        winner = [at for at in self._confirmed_front()[:1] if at not in self._samples]
        return winner + [new[at] for at in _spread(len(new))]

    def _confirmed_front(self) -> list[int]:
        kept = [index for index in self._confirmed if index not in self.failed]
        return [kept[at] for at in non_dominated([self._losses(self._confirmed[i]) for i in kept])]

    def _next_entrants(self, now: float) -> list[int]:
        estimates = self._estimates()
        wanted = [index for index in self._entrants(estimates) if index not in self._samples]
        end = self._hard_end if wanted else self._soft_end
        return self._fitting(
            (wanted or self._near_misses(estimates))[: max(self._room, 0)], end, now
        )

    def _near_misses(self, estimates: dict[int, list[float]]) -> list[int]:
        """The unsampled trials that would be on the front, had their first samples been unlucky."""
        sampled = [at for at, samples in self._samples.items() if len(samples) >= MIN_ROUNDS]
        shares = [self._relative_deviations(index) for index in sampled]
        noise = [
            _STANDARD_ERRORS * _MEDIAN_ERROR * median(each) for each in zip(*shares, strict=True)
        ]
        front = [estimates[index] for index in self._confirmed_front()]
        hopes = {}
        for index, losses in estimates.items() if noise else ():
            if index not in self._confirmed and index not in self._samples:
                root = math.sqrt(max(self.finalists[index].samples, 1))
                hope = [loss - abs(loss) * s / root for loss, s in zip(losses, noise, strict=True)]
                if not any(covers(point, hope) for point in front):
                    hopes[index] = hope
        indices = list(hopes)
        return [indices[at] for at in non_dominated(list(hopes.values()))]

    def _fitting(self, wanted: Sequence[int], end: float, now: float | None = None) -> list[int]:
        """As many of the first of `wanted` as can be confirmed before `end`."""
        left = end - (anyio.current_time() if now is None else now)
        fitting = []
        for index in wanted:
            left -= least_seconds(self.state, self.finalists[index])
            if left < 0:
                break
            fitting.append(index)
        return fitting

    async def _race(self, batch: list[int], *, fresh: bool) -> None:
        """Sample neighbours in turns, so that a change in the machine's speed meets them alike."""
        for rounds in range(MAX_ROUNDS):
            order = [index for index in batch if index not in self.failed]
            if rounds >= _USUAL_ROUNDS:
                order = self._in_doubt(order)
            needed = sum(self.state.sample_seconds(self.finalists[index]) for index in order)
            end = self._soft_end if rounds >= ROUNDS else self._hard_end
            if not order or (rounds >= MIN_ROUNDS and anyio.current_time() + needed > end):
                break
            self._rng.shuffle(order)
            samples, failures = await self._sample(order, fresh=fresh and not rounds)
            await self._add(samples)
            await self._handle_failures(failures)
        self._remove_outside_limits()

    async def _add(self, samples: dict[int, Trial]) -> None:
        """Judge a round, and only then count it, so that a cancelled race has judged them all."""
        series = {at: [*self._samples.get(at, ()), sample] for at, sample in samples.items()}
        ready = [index for index in series if len(series[index]) >= MIN_ROUNDS]
        medians = [self._median(index, series[index]) for index in ready]
        verdicts = await self.runner.judge(self.state.plan, medians, self.options) if ready else []
        self._samples |= series
        for index, trial, verdict in zip(ready, medians, verdicts, strict=True):
            self._confirmed[index] = trial
            self._outside.pop(index, None)
            if verdict.status is not Status.OK:
                self._outside[index] = verdict

    def _median(self, index: int, samples: list[Trial]) -> Trial:
        cost = median(sample.cost or 0.0 for sample in samples)
        metrics = median_metrics([sample.metrics for sample in samples])
        first = self.finalists[index]
        return dataclasses.replace(first, cost=cost, metrics=metrics, samples=len(samples))

    def _deviations(self, index: int) -> list[tuple[float, float]]:
        """For each objective, the median of a trial's samples and its absolute deviation."""
        columns = zip(*map(self._losses, self._samples[index]), strict=True)
        pairs = ((median(column), column) for column in columns)
        return [(mid, median(abs(loss - mid) for loss in column)) for mid, column in pairs]

    def _relative_deviations(self, index: int) -> list[float]:
        return [spread / abs(mid) if mid else 0.0 for mid, spread in self._deviations(index)]

    def _in_doubt(self, batch: Sequence[int]) -> list[int]:
        """The points outside a limit, and each pair in which one may dominate the other."""
        best, worst = {}, {}
        for index in (index for index in batch if index in self._samples):
            scale = _STANDARD_ERRORS * _MEDIAN_ERROR / math.sqrt(len(self._samples[index]))
            deviations = self._deviations(index)
            best[index] = [mid - scale * spread for mid, spread in deviations]
            worst[index] = [mid + scale * spread for mid, spread in deviations]
        doubtful = {index for index in batch if index in self._outside}
        for index in best:
            rivals = [at for at in best if at != index and dominates(best[at], worst[index])]
            if rivals and not any(dominates(worst[at], best[index]) for at in rivals):
                doubtful.update([index, *rivals])
        return sorted(doubtful)

    async def _verify(self) -> bool:
        """Give each point the last checks that a winner gets. True if one has failed them."""
        for index in self._confirmed_front():
            if index in self._verified or anyio.current_time() > self._hard_end:
                continue
            self._verified.add(index)
            config = self.finalists[index].config
            found = await self.runner.verify_repeatedly(self.state.plan, config, self.options)
            if found is None or found.status is Status.OK:
                warning = found.warning if found else None
                self._confirmed[index] = dataclasses.replace(
                    self._confirmed[index], warning=warning
                )
                continue
            await self._handle_failures({index: found})
            if index in self.failed:
                return True
        return False


def winner_stats(state: TaskState, winner: Trial, *, is_complete: bool) -> RaceStats | None:
    """What races have shown of a front's first point. None if they gave it no interval."""
    assert state.front is not None and state.best is not None
    first_objective = next(iter(state.task_key.objectives))
    interval = state.front.intervals.get(canonical(winner.config), {}).get(first_objective)
    if interval is None:
        return None
    default = state.front.confirmed.get(canonical(state.task.default))
    default_cost = None if default is None else default.cost
    among = state.working_digest() if is_complete else ""
    return RaceStats(interval, [], default_cost, None, state.drift.ratio, among, state.best.config)


def least_seconds(state: TaskState, trial: Trial) -> float:
    """About how long it takes to confirm one point. A first call only loads it."""
    return (MIN_ROUNDS + 1) * state.sample_seconds(trial)


def _spread(count: int) -> list[int]:
    """Positions in a row, so that any first few lie evenly: both ends, the middle, and so on."""
    order, step = [0, count - 1][:count], 1 << count.bit_length()
    while step > 1:
        order += range(step // 2, count - 1, step)
        step //= 2
    return order
