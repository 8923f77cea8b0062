"""The task schedulers, which decide which task gets the next trial (the option `sharing`).

`ByGain` is Ansor's gradient-based scheduler (Zheng et al., 2020), with its weights, but it counts
seconds where Ansor counts rounds, since candidates differ widely in cost. It minimises the
weighted sum of the tasks' costs.

A scheduler keeps the tasks in priority queues, and is told which one has changed, so that a choice
takes no longer among many tasks than among few. Among equals, the earlier task goes first.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from aiotune.engine.task_state import TaskState

_FIRST_TRIES = 3  # A task with no working config goes first, for this many trials or an even share.
_MIN_SHARE = 0.2  # No task gets under this part of an even share, as any estimate may be wrong.
_RECENT_WEIGHT = 0.2  # The weight of the recent gain. The optimistic estimate has the rest.


class _PriorityQueue:
    """A min-heap of tasks. An entry whose priority has changed is dropped when it comes up."""

    def __init__(self, states: Sequence[TaskState]) -> None:
        self._states = states
        self._entries: dict[int, tuple[tuple[float, ...], int]] = {}  # By position in `states`.
        self._heap: list[tuple[tuple[float, ...], int]] = []

    def set(self, position: int, priority: tuple[float, ...] | None) -> None:
        """With None, the task leaves the queue."""
        if priority is None:
            self._entries.pop(position, None)
        elif self._entries.get(position) != (entry := (priority, position)):
            self._entries[position] = entry
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries):
                self._heap = sorted(self._entries.values())

    def first(self) -> TaskState | None:
        while self._heap and self._entries.get(self._heap[0][1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._states[self._heap[0][1]] if self._heap else None


class RoundRobin:
    """Takes the task that has had the fewest trials."""

    def __init__(self, states: Sequence[TaskState]) -> None:
        self.active: dict[TaskState, int] = {}
        """The tasks that want trials, and how many each has started."""
        self._active_started = 0
        self._positions = {state: position for position, state in enumerate(states)}
        self._by_trials = _PriorityQueue(states)

    def update(self, state: TaskState, *, active: bool) -> None:
        """Call this for each task at first, and then whenever its state has changed."""
        self._active_started -= self.active.pop(state, 0)
        if active:
            self.active[state] = state.started
            self._active_started += state.started
        self._by_trials.set(self._positions[state], self._turn(state) if active else None)

    def choose(self) -> TaskState | None:
        return self._by_trials.first()

    def _turn(self, state: TaskState) -> tuple[float, ...]:
        return (state.started,)


class ByGain(RoundRobin):
    """First finds every task a working config; then takes the largest weight x gain per second."""

    def __init__(self, states: Sequence[TaskState]) -> None:
        super().__init__(states)
        self._without_best = _PriorityQueue(states)  # Only those with no candidate under way.
        self._by_gain = _PriorityQueue(states)
        self._fastest: defaultdict[str, float] = defaultdict(float)  # FLOP/s, by family.
        self._keeping_up: defaultdict[str, _PriorityQueue]
        self._keeping_up = defaultdict(lambda: _PriorityQueue(states))
        """By family, the tasks whose gain a faster one may yet double, the slowest first."""

    def update(self, state: TaskState, *, active: bool) -> None:
        super().update(state, active=active)
        waiting = active and state.best is None and not state.pending
        self._without_best.set(self._positions[state], self._turn(state) if waiting else None)
        family = state.task.family
        self._fastest[family] = max(self._fastest[family], _flop_rate(state))
        self._rank_by_gain(state)
        while (slowest := self._keeping_up[family].first()) and self._lags(slowest):
            self._rank_by_gain(slowest)

    def choose(self) -> TaskState | None:
        if (fewest := self._by_trials.first()) is None:
            return None
        even = self._active_started / len(self.active)
        if (waiting := self._without_best.first()) and waiting.started < max(_FIRST_TRIES, even):
            return waiting
        return fewest if fewest.started < _MIN_SHARE * even else self._by_gain.first() or fewest

    def _turn(self, state: TaskState) -> tuple[float, ...]:
        return state.started, -state.task.weight * (state.task.flops or 1)

    def _lags(self, state: TaskState) -> bool:
        return 0 < 2 * _flop_rate(state) < self._fastest[state.task.family]

    def _rank_by_gain(self, state: TaskState) -> None:
        position, rate, lags = self._positions[state], _flop_rate(state), self._lags(state)
        self._keeping_up[state.task.family].set(position, (rate,) if rate and not lags else None)
        working = state in self.active and state.best is not None
        self._by_gain.set(position, (-state.task.weight * _gain(state, lags),) if working else None)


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
