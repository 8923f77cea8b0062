"""The task schedulers, which decide which task gets the next trial (the option `sharing`).

`ByGain` is Ansor's gradient-based scheduler (Zheng et al., 2020), with its weights, but it counts
seconds where Ansor counts rounds, since candidates differ widely in cost. It minimises the
weighted sum of the tasks' costs.

A scheduler keeps the tasks in priority queues, and is told which one has changed, so that a choice
takes no longer among many tasks than among few. Among equals, the earlier task goes first.

A task with several workloads takes its turn as one *unit*, and counts its trials per workload.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, TypeVar

from aiotune.engine.task_state import TaskState

_FIRST_TRIES = 3  # A task with no working config goes first, for this many trials or an even share.
_MIN_SHARE = 0.2  # No task gets under this part of an even share, as any estimate may be wrong.
_RECENT_WEIGHT = 0.2  # The weight of the recent gain. The optimistic estimate has the rest.

T = TypeVar("T")


class _PriorityQueue(Generic[T]):
    """A min-heap. An entry whose priority has changed is dropped when it comes up."""

    def __init__(self, items: Sequence[T]) -> None:
        self._items = items
        self._entries: dict[int, tuple[tuple[float, ...], int]] = {}  # By position in `items`.
        self._heap: list[tuple[tuple[float, ...], int]] = []

    def set(self, position: int, priority: tuple[float, ...] | None) -> None:
        """With None, the item leaves the queue."""
        if priority is None:
            self._entries.pop(position, None)
        elif self._entries.get(position) != (entry := (priority, position)):
            self._entries[position] = entry
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries):
                self._heap = sorted(self._entries.values())

    def first(self) -> T | None:
        while self._heap and self._entries.get(self._heap[0][1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._items[self._heap[0][1]] if self._heap else None


class _Unit:
    """A task with one workload. `update` keeps the attributes current."""

    def __init__(self, position: int, states: Sequence[TaskState]) -> None:
        self.position = position
        self.family = states[0].task.family
        self.work = max(state.task.weight * (state.task.flops or 1) for state in states)
        self.started: float = 0
        self.is_active = False
        self.has_best = False
        self.awaits_best = False  # Whether it lacks a best, and no candidate under way may be one.
        self.flop_rate = 0.0
        self._first = states[0]

    def update(self, state: TaskState, active: bool) -> None:
        self.started, self.is_active, self.has_best = state.started, active, bool(state.best)
        self.awaits_best = state.best is None and not state.pending
        self.flop_rate = _flop_rate(state)

    def gain(self, lags: bool) -> float:
        return self._first.task.weight * _gain(self._first, lags)

    def next_state(self) -> TaskState | None:
        return self._first


class _GroupUnit(_Unit):
    """A task with several workloads. These get a first trial each, and then trials by weight.

    Their costs do not count, since it is each workload's ratio to its best that matters.
    """

    def __init__(self, position: int, states: Sequence[TaskState]) -> None:
        super().__init__(position, states)
        self._by_share = _PriorityQueue(states)
        self._parts: dict[TaskState, tuple[float, ...]] = {}  # Of each active member.
        self._sums: tuple[float, ...] = (0,) * 5

    def update(self, state: TaskState, active: bool) -> None:
        self._add(self._parts.pop(state, None), -1)
        turn = None
        if active:
            cost, pending = state.best_cost(), len(state.pending)
            seconds = 2 * state.seconds - state.seconds_at_best  # As in `_gain`.
            weighted = (state.task.weight * abs(cost), seconds) if cost is not None else (0, 0)
            self._parts[state] = state.started, not state.started, pending, *weighted
            self._add(self._parts[state], 1)
            default_is_due = state.needs_default and not pending
            turn = not default_is_due, state.started / state.task.weight, -state.task.weight
        self._by_share.set(state.position, turn)
        started, untried, under_way, _, _ = self._sums
        self.is_active = bool(self._parts)
        self.started = started / len(self._parts) if self.is_active and not untried else 0
        self.has_best |= state.best is not None
        self.awaits_best = bool(untried) or not (self.has_best or under_way)

    def gain(self, lags: bool) -> float:
        """The optimistic gain of an average member."""
        *_, cost, seconds = self._sums
        return (1 - _RECENT_WEIGHT) * cost / seconds if seconds > 0 else 0.0

    def next_state(self) -> TaskState | None:
        return self._by_share.first()

    def _add(self, part: tuple[float, ...] | None, sign: int) -> None:
        if part is not None:
            self._sums = tuple(a + sign * b for a, b in zip(self._sums, part, strict=True))


class RoundRobin:
    """Takes the task that has had the fewest trials."""

    def __init__(self, states: Sequence[TaskState]) -> None:
        self.active: dict[TaskState, None] = {}
        """The states that want trials."""
        by_unit: dict[object, list[TaskState]] = {}
        for state in states:
            by_unit.setdefault(state.group or state, []).append(state)
        self._units = [
            (_GroupUnit if members[0].group else _Unit)(position, members)
            for position, members in enumerate(by_unit.values())
        ]
        self._unit_of = dict(zip(by_unit, self._units, strict=True))
        self._active_units: dict[_Unit, float] = {}  # With the trials that each has started.
        self._active_started: float = 0
        self._by_trials = _PriorityQueue(self._units)

    def update(self, state: TaskState, *, active: bool) -> None:
        """Call this for each state at first, and then whenever it has changed."""
        self.active.pop(state, None)
        if active:
            self.active[state] = None
        unit = self._unit_of[state.group or state]
        unit.update(state, active)
        self._rank(unit)

    def choose(self) -> TaskState | None:
        unit = self._choose_unit()
        return None if unit is None else unit.next_state()

    def _rank(self, unit: _Unit) -> None:
        self._active_started -= self._active_units.pop(unit, 0)
        if unit.is_active:
            self._active_units[unit] = unit.started
            self._active_started += unit.started
        self._by_trials.set(unit.position, self._turn(unit) if unit.is_active else None)

    def _choose_unit(self) -> _Unit | None:
        return self._by_trials.first()

    def _turn(self, unit: _Unit) -> tuple[float, ...]:
        return (unit.started,)


class ByGain(RoundRobin):
    """First finds every task a working config; then takes the largest weight x gain per second."""

    def __init__(self, states: Sequence[TaskState]) -> None:
        super().__init__(states)
        units = self._units
        self._without_best = _PriorityQueue(units)  # Only those with no candidate under way.
        self._by_gain = _PriorityQueue(units)
        self._fastest: defaultdict[str, float] = defaultdict(float)  # FLOP/s, by family.
        self._keeping_up: defaultdict[str, _PriorityQueue[_Unit]]
        self._keeping_up = defaultdict(lambda: _PriorityQueue(units))
        """By family, the tasks whose gain a faster one may yet double, the slowest first."""

    def _rank(self, unit: _Unit) -> None:
        super()._rank(unit)
        waiting = unit.is_active and unit.awaits_best
        self._without_best.set(unit.position, self._turn(unit) if waiting else None)
        self._fastest[unit.family] = max(self._fastest[unit.family], unit.flop_rate)
        self._rank_by_gain(unit)
        while (slowest := self._keeping_up[unit.family].first()) and self._lags(slowest):
            self._rank_by_gain(slowest)

    def _choose_unit(self) -> _Unit | None:
        if (fewest := self._by_trials.first()) is None:
            return None
        even = self._active_started / len(self._active_units)
        if (waiting := self._without_best.first()) and waiting.started < max(_FIRST_TRIES, even):
            return waiting
        return fewest if fewest.started < _MIN_SHARE * even else self._by_gain.first() or fewest

    def _turn(self, unit: _Unit) -> tuple[float, ...]:
        return unit.started, -unit.work

    def _lags(self, unit: _Unit) -> bool:
        return 0 < 2 * unit.flop_rate < self._fastest[unit.family]

    def _rank_by_gain(self, unit: _Unit) -> None:
        rate, lags = unit.flop_rate, self._lags(unit)
        self._keeping_up[unit.family].set(unit.position, (rate,) if rate and not lags else None)
        working = unit.is_active and unit.has_best
        self._by_gain.set(unit.position, (-unit.gain(lags),) if working else None)


def _gain(state: TaskState, lags: bool) -> float:
    """The expected drop in cost per second: a blend of the recent rate and an optimistic one.

    The optimistic rate is the best cost over the seconds spent, where those since the last
    improvement count twice. It doubles if a task of the same family has over twice the FLOP/s.
    """
    (then, cost_then), (now, cost) = state.recent[0], state.recent[-1]
    pending_seconds = len(state.pending) * now / len(state.trials)
    recent = abs(cost_then - cost) / (now - then + pending_seconds) if now > then else 0.0
    optimistic = abs(cost) / (now + pending_seconds + (now - state.seconds_at_best))
    if lags:
        optimistic *= 2
    return _RECENT_WEIGHT * recent + (1 - _RECENT_WEIGHT) * optimistic


def _flop_rate(state: TaskState) -> float:
    cost = state.best_cost()
    return state.task.flops / cost if state.task.timed and state.task.flops and cost else 0.0


SHARINGS: dict[str, type[RoundRobin]] = {"gain": ByGain, "round-robin": RoundRobin}
