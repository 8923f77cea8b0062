"""The last stage of a run: each task's finalists are raced, to find which really is the best.

`Confirmation` shares the time among the tasks, and records the winners. `RaceRunner` takes the
samples of one race, or `FrontRace` if the task has several objectives. The functions at the end
choose the finalists, and estimate a race's length.
"""

import dataclasses
import functools
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import canonical, show
from aiotune.core.messages import summary_of
from aiotune.core.trial import MAX_FINALISTS, RaceStats, Trial, exceeded_a_limit
from aiotune.engine.events import RaceFinished, RaceStarted
from aiotune.engine.group_messages import merge
from aiotune.engine.race import front_race
from aiotune.engine.race.front_race import FrontRace
from aiotune.engine.race.race import MAX_SAMPLES, MIN_ROUNDS
from aiotune.engine.race.race_runner import RaceRunner
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.task_state import TaskState
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.records.record import RETRACTED, WINNER, Record
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Runner, WorkerLost

# With a budget of seconds, the races get the least that they need, plus this share of the budget
# (or these seconds, if that is more), but never over the largest share.
_EXTRA_SHARE, _MIN_EXTRA_SECONDS, _LARGEST_SHARE = 0.05, 0.5, 0.4
# Without one, a race gets this share of its task's search, or its part of these seconds if more.
_SHARE_OF_SEARCH, _MIN_SECONDS = 0.1, 3.0
# A large group's races get, between them, this share of a budget of seconds. Without one they get
# the usual share of its search, or these seconds if more.
_GROUP_SHARE, _MIN_GROUP_SECONDS = 0.05, 1.0
_OWN_WORKER_SECONDS = 2.0  # Shorter races share a worker, which has run nothing but finalists.
_MAX_LOST_WORKERS = 4
_MOST_NAMED = 3  # Tasks that each get a notice of a skipped race.
_HOW_TO_RACE = "A run with trials=0 (--trials 0) and the same records holds"

_SLOWEST_FINALIST = 2.2  # In times the best: one outlier in a short series can double a cost.
_SAMPLES_PER_FINALIST = 10  # A race of more than two must have time for so many.


class Confirmation:
    """Races the finalists of every noisy task on one runner."""

    def __init__(
        self, runner: Runner, options: Mapping[TaskState, MeasureOptions], writer: RecordWriter
    ) -> None:
        self._runner = runner
        self._options = options
        self._writer = writer
        self._states = [state for state in options if state.task.noisy]
        self._has_raced = False
        self._reserved: dict[TaskState, tuple[float, float]] = {}  # The least and the most.
        self._group_needs: defaultdict[WorkloadGroup, float] = defaultdict(float)
        self._least = self._most = 0.0  # The sums over tasks and large groups.

    def seconds_to_reserve(self, budget: float, changed: Iterable[TaskState]) -> float:
        """The part of a budget of seconds that the search must leave for the races.

        Only the tasks that have `changed` since the last call are estimated again.
        """
        for state in changed:
            old = self._reserved.pop(state, (0.0, 0.0))
            new = _seconds_needed(state, self._runner) if _is_contested(state) else (0.0, 0.0)
            limit = (_GROUP_SHARE if state.large_group else _LARGEST_SHARE) * budget
            if state.front is not None:  # Some of its points are worth a race, if not all fit.
                new = min(new[0], limit), new[1]
            self._reserved[state] = new = new if new[0] <= limit else (0.0, 0.0)
            least, most = new[0] - old[0], new[1] - old[1]
            if group := state.large_group:
                before = self._group_needs[group]
                self._group_needs[group] += least
                least = most = min(before + least, limit) - min(before, limit)
            self._least, self._most = self._least + least, self._most + most
        usual = self._least + max(_EXTRA_SHARE * budget, _MIN_EXTRA_SECONDS)
        return min(usual, self._most, _LARGEST_SHARE * budget)

    async def run(self, deadline: float, *, apart: bool, only_races: bool) -> None:
        """Race the unconfirmed tasks: first those with something to decide, as time may run out.

        Few members of a large group are raced, unless the run is for `only_races`.
        """
        contested, uncontested = list[TaskState](), list[TaskState]()
        groups: defaultdict[WorkloadGroup, list[TaskState]] = defaultdict(list)
        for state in self._states:
            if state.best is None or state.is_confirmed:
                continue
            if only_races or not state.large_group:
                (contested if _is_contested(state) else uncontested).append(state)
            elif state.large_group.measured and _is_contested(state):
                groups[state.large_group].append(state)
        others = sum(_seconds_needed(state, self._runner)[0] for state in contested)
        for group, members in groups.items():
            seconds = max(_MIN_GROUP_SECONDS / len(groups), _SHARE_OF_SEARCH * group.seconds)
            await self._race_some(members, seconds, deadline - others, apart)
        for states in (contested, uncontested):
            await self._race_all(states, deadline, apart)

    async def _race_all(self, states: Sequence[TaskState], deadline: float, apart: bool) -> None:
        """Race the tasks, the heaviest first."""
        waiting = sorted(states, key=lambda state: state.task.weight * abs(state.best_cost() or 0))
        needs = [_seconds_needed(state, self._runner)[0] for state in waiting]
        totals = list(accumulate(needs))
        while waiting:
            state, least, left = waiting.pop(), needs.pop(), deadline - anyio.current_time()
            seconds = min(left, least + max(left - totals.pop(), 0) / (len(waiting) + 1))
            if deadline == math.inf:
                usual = max(_MIN_SECONDS / len(self._states), _SHARE_OF_SEARCH * state.seconds)
                seconds = max(usual, _seconds_for_two(state, self._runner))
            await self._try_to_confirm(state, seconds, deadline, apart)

    async def _race_some(
        self, members: Sequence[TaskState], seconds: float, deadline: float, apart: bool
    ) -> None:
        """Hold the races that fit in `seconds`: the heavy, close and quick ones first."""
        end = min(anyio.current_time() + seconds, deadline)

        def priority(state: TaskState) -> float:
            return state.task.weight / (_lead(state) * _seconds_needed(state, self._runner)[0])

        for held, state in enumerate(sorted(members, key=priority, reverse=True)):
            left, needed = end - anyio.current_time(), _seconds_for_two(state, self._runner)
            if needed <= left:
                await self._try_to_confirm(
                    state, max(needed, left / (len(members) - held)), deadline, apart
                )

    def report_skipped_races(self, *, had_deadline: bool) -> None:
        skipped = [state for state in self._states if state.best and _lacks_race(state)]
        named = [state for state in skipped if had_deadline and not state.large_group]
        if (tasks := len({state.task.name for state in named})) > _MOST_NAMED:
            notices = [f"The winners of {tasks:,} tasks are not confirmed. {_HOW_TO_RACE} them."]
        else:
            notices = merge(
                state.about(
                    f"the {_subject(state)} is not confirmed, as a race needs about "
                    f"{_seconds_for_two(state, self._runner):.1f} s. {_HOW_TO_RACE} it."
                )
                for state in named
            )
        notices += [
            f"{group.name}: the winners of {count:,} of its {group.size:,} workloads are not "
            f"confirmed, as races get only a small share of the time. {_HOW_TO_RACE} them all."
            for group, count in Counter(state.large_group for state in skipped).items()
            if group is not None
        ]
        for notice in notices:
            self._writer.notify(notice, warn=False)

    async def _try_to_confirm(
        self, state: TaskState, seconds: float, deadline: float, apart: bool
    ) -> None:
        try:
            confirm = self._confirm if state.front is None else self._confirm_front
            await confirm(state, seconds, deadline, apart)
        except* (AiotuneError, BaselineFailed) as errors:
            self._writer.notify(
                f"{state.label}: the {_subject(state)} is not confirmed: {errors.exceptions[0]}",
                topic=state.group and (state.group.name, "unconfirmed"),
            )

    async def _confirm(
        self, state: TaskState, seconds: float, deadline: float, apart: bool
    ) -> None:
        """Race one task's finalists. If the best of them all fail, race the next best."""
        end, lost_workers = anyio.current_time() + seconds, 0
        retract = functools.partial(self._retract, state)
        options = dataclasses.replace(self._options[state], apart=apart)
        while finalists := _choose_finalists(state, self._runner, seconds):
            configs = [trial.config for trial in finalists]
            where = state.task_key.device, state.task.workload
            self._writer.announce(RaceStarted, state.task.name, configs, *where)
            racing, comparable = RaceRunner(state, finalists, self._runner, options, retract), True
            fresh, self._has_raced = not self._has_raced or seconds > _OWN_WORKER_SECONDS, True
            try:
                await racing.run(end, fresh=fresh)
            except WorkerLost:
                # Samples from two machines cannot be compared, so the race starts again.
                comparable, lost_workers = False, lost_workers + 1
                if lost_workers == _MAX_LOST_WORKERS:
                    raise
                end = max(end, min(anyio.current_time() + seconds, deadline))
                continue
            finally:  # Also when time is up, since a few rounds tell more than none.
                if comparable:
                    racing.remove_outside_limits()
                    self._record_winner(state, finalists, racing)
            best_has_raced = any(trial is state.best for trial in finalists)
            if (state.is_confirmed and best_has_raced) or not racing.race.failed:
                return

    async def _confirm_front(
        self, state: TaskState, seconds: float, deadline: float, apart: bool
    ) -> None:
        """Sample a front's points again. Without a deadline, all are, whatever that takes."""
        retract = functools.partial(self._retract, state)
        options = dataclasses.replace(self._options[state], apart=apart)
        for lost_workers in range(1, _MAX_LOST_WORKERS + 1):
            end = min(anyio.current_time() + seconds, deadline)
            hard_end = deadline if deadline == math.inf else end
            racing = FrontRace(state, state.working(), self._runner, options, retract)
            comparable = True
            if not (first := racing.start(soft_end=end, hard_end=hard_end)):
                return
            where = state.task_key.device, state.task.workload
            self._writer.announce(RaceStarted, state.task.name, [t.config for t in first], *where)
            fresh, self._has_raced = not self._has_raced or seconds > _OWN_WORKER_SECONDS, True
            try:
                await racing.run(fresh=fresh)
                return
            except WorkerLost:
                comparable = False
                if lost_workers == _MAX_LOST_WORKERS:
                    raise
            finally:
                if comparable:
                    self._record_front(state, racing)

    def _record_front(self, state: TaskState, racing: FrontRace) -> None:
        front = racing.front()
        if (record := front.to_record()) is None or state.best is None:
            return
        state.front, winner, left_out = front, record.trial, racing.left_out()
        self._writer.add(record)
        if left_out:
            self._writer.notify(
                f"{state.label}: {left_out:,} more may be on the front, but there was no time to "
                f"confirm them. {_HOW_TO_RACE} that race.",
                warn=False,
                topic=state.group and (state.group.name, "left out"),
            )
        if stats := front_race.winner_stats(state, winner, is_complete=not left_out):
            self._announce_winner(state, winner, stats)

    def _retract(self, state: TaskState, trial: Trial, failure: Trial) -> None:
        cause = summary_of(failure)
        self._writer.notify(
            f"{state.label}: {show(trial.config)} worked at first, but not when it was run "
            f"again, so it is out ({failure.status}): {cause}",
            topic=state.group and (state.group.name, canonical(trial.config), failure.status),
        )
        limits = state.limits if exceeded_a_limit(failure) else None
        for retracted in state.retract(trial, failure):
            self._writer.add(Record(state.task_key, retracted, RETRACTED, limits))
        if state.leader is not None:
            self._writer.add(Record(state.task_key, state.leader, WINNER))

    def _record_winner(
        self, state: TaskState, finalists: Sequence[Trial], racing: "RaceRunner"
    ) -> None:
        if (result := racing.race.result()) is None or state.best is None:
            return
        first = finalists[result.winner]
        tied = [*state.with_same_binary(first), *(finalists[index] for index in result.tied)]
        stats = RaceStats(
            result.interval,
            [trial.config for trial in tied],
            result.default_cost,
            result.speedup_interval,
            state.drift.ratio,
            state.working_digest(),
            state.best.config,
            racing.lead,
        )
        winner = dataclasses.replace(first, cost=result.cost, samples=result.samples)
        metrics, warning = racing.metrics.of(result.winner), racing.warnings[result.winner]
        winner = dataclasses.replace(winner, metrics=metrics, warning=warning)
        self._announce_winner(state, winner, stats)

    def _announce_winner(self, state: TaskState, winner: Trial, stats: RaceStats) -> None:
        state.set_winner(winner, stats)
        self._writer.add(Record(state.task_key, winner, WINNER, race_stats=stats))
        fields = state.task.name, winner, stats.interval, bool(stats.tied), state.task_key.device
        self._writer.announce(RaceFinished, *fields, state.task.workload)


def _subject(state: TaskState) -> str:
    return "winner" if state.front is None else "front"


def _lacks_race(state: TaskState) -> bool:
    return state.race_stats is None if state.front is None else bool(state.front.doubtful())


def _lead(state: TaskState) -> float:
    """How many times slower than the best its runner-up is. 1 where costs are not times."""
    best, second = state.best_cost(), state.runner_up and state.runner_up.cost
    return second / best if state.task.timed and best and second else 1.0


def _is_contested(state: TaskState) -> bool:
    """Whether a race has something to decide. In a large group, the rival must be close too."""
    has_rival = state.task.noisy and state.runner_up is not None
    return has_rival and (not state.large_group or _lead(state) <= _SLOWEST_FINALIST)


def _choose_finalists(state: TaskState, runner: Runner, seconds: float) -> list[Trial]:
    """As many of the best as `seconds` allow, then the default. Empty if two do not fit."""
    ranked = _ranked(state)
    for count in range(len(ranked), 0, -1):
        if count >= min(len(ranked), 2) and _race_seconds(state, runner, ranked[:count]) <= seconds:
            return _with_default(state, ranked[:count])
    return []


def _ranked(state: TaskState) -> list[Trial]:
    """The last race's winner; then, by turns, the best as measured and as corrected for drift."""
    if state.best is None:
        return []
    # A trial with no samples was never timed: it has the binary, and the cost, of one that was.
    timed = [trial for trial in state.working() if trial.samples or trial is state.best]
    rankings = []
    for loss in (state.loss, state.drift_corrected_loss):
        top = heapq.nsmallest(MAX_FINALISTS, timed, key=lambda trial: loss(trial) or 0.0)
        if state.task.timed:
            slowest = _SLOWEST_FINALIST * (loss(top[0]) or 0.0)
            top = [trial for trial in top if (loss(trial) or 0.0) <= slowest]
        rankings.append(top)
    by_rank = sorted(chain(*map(enumerate, rankings)), key=lambda pair: pair[0])
    won = state.leader.config if state.leader and state.race_stats else None
    last_winner = [trial for trial in timed if trial.config == won]
    distinct = {id(trial): trial for trial in [*last_winner, *(trial for _, trial in by_rank)]}
    return list(distinct.values())[:MAX_FINALISTS]


def _with_default(state: TaskState, best: list[Trial]) -> list[Trial]:
    default = state.default
    if default is None or default.cost is None or any(trial is default for trial in best):
        return best
    return [*best, default]


def _race_seconds(state: TaskState, runner: Runner, best: list[Trial]) -> float:
    """The time that a race of these trials and the default needs."""
    finalists = _with_default(state, best)
    each = _SAMPLES_PER_FINALIST if len(best) > 2 else MIN_ROUNDS + 1
    sampling = each * sum(map(state.sample_seconds, best))
    sampling += (MIN_ROUNDS + 1) * sum(map(state.sample_seconds, finalists[len(best) :]))
    return sampling + runner.seconds_to_start(state.plan, [trial.config for trial in finalists])


def _seconds_for_two(state: TaskState, runner: Runner) -> float:
    """The time of the smallest race that is worth holding. For a front, that of all its points."""
    if state.front is not None:
        return _seconds_needed(state, runner)[0]
    return _race_seconds(state, runner, _ranked(state)[:2])


def _seconds_needed(state: TaskState, runner: Runner) -> tuple[float, float]:
    """Padded estimates for the smallest race and the largest. It ranks nothing, so it is quick."""
    assert state.best is not None
    start = 1.25 * runner.seconds_to_start(state.plan, [])
    if state.front is not None:
        one_round = sum(map(state.sample_seconds, state.front.doubtful() or [state.best]))
        least = start + (front_race.ROUNDS + 2) * one_round
        return least, 2 * (start + front_race.MAX_ROUNDS * one_round)
    sample = state.sample_seconds(state.best)
    default = 0.0 if state.default is None else state.sample_seconds(state.default)
    least = start + (MIN_ROUNDS + 2) * (2.2 * sample + default)  # The best, and one a bit slower.
    return least, least + start + 1.5 * MAX_SAMPLES * sample
