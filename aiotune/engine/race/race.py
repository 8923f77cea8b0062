"""Finalists take turns, and drop out as soon as they are shown to be behind."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

from aiotune.engine.race.estimates import Estimate, compare, interval

MAX_SAMPLES = 300
LEAST_ROUNDS = 3

_MAX_ROUNDS = 80
_ROUNDS_FOR_INTERVAL = 12
# In standard errors. A lead is looked at many times, so it takes more to end the race with it.
_BEHIND, _BEATEN, _TIED = 2.0, 3.2, 2.2
_RECALLED = 3
_NEGLIGIBLE = 0.01
"""A lead under this part of a time is a tie: where code lands in memory can decide as much."""


@dataclass(frozen=True)
class RaceResult:
    winner: int
    cost: float
    interval: tuple[float, float]
    samples: int
    tied: list[int]
    default_cost: float | None
    """As it would be at the speed that the machine had for `cost`."""
    speedup_interval: tuple[float, float] | None


class Race:
    """Entrants are numbered from 0. Times are compared by ratio, other costs by difference."""

    def __init__(self, entrants: int, default: int | None, *, timed: bool, maximize: bool) -> None:
        self.running = list(range(entrants))
        self.withdrawn: set[int] = set()
        self._default = default
        self._timed = timed
        self._sign = -1 if maximize else 1
        self._rounds: list[dict[int, float]] = []
        self._taken = 0
        self._estimates: dict[int, Estimate] = {}
        self._rng = Random(0)

    @property
    def rounds(self) -> int:
        return len(self._rounds)

    def next_round(self) -> list[int]:
        """Who is sampled next, in a new order each time. Nobody, once the race is decided."""
        turns = list(self.running)
        if self._default is not None and self._default not in turns and self._wants_default():
            turns.append(self._default)
        spent = self._taken + len(turns) > MAX_SAMPLES or self.rounds >= _MAX_ROUNDS
        if spent or (self.rounds >= _ROUNDS_FOR_INTERVAL and self.is_decided):
            return []
        self._rng.shuffle(turns)
        return turns

    def add(self, costs: Mapping[int, float]) -> None:
        if costs:
            self._rounds.append({one: self._loss(cost) for one, cost in costs.items()})
            self._taken += len(costs)
            self._estimates = compare(self._rounds)
        if self.rounds >= LEAST_ROUNDS:
            self._choose_runners()

    def withdraw(self, entrant: int) -> None:
        """Forget one that has failed. Those that dropped out behind it come back."""
        self.withdrawn.add(entrant)
        self._rounds = [{k: v for k, v in one.items() if k != entrant} for one in self._rounds]
        self._rounds = [one for one in self._rounds if one]
        self._estimates = compare(self._rounds) if self._rounds else {}
        self.running = sorted({*self.running, *self._estimates} - {entrant})
        self._default = None if entrant == self._default else self._default

    def finish(self) -> RaceResult | None:
        """None if there are too few samples to say."""
        ready = [one for one in self.running if len(self._losses(one)) >= LEAST_ROUNDS]
        if not ready:
            return None
        # Of two that look alike, the one with fewer samples is more likely to be lucky.
        winner = min(ready, key=lambda one: self._estimates[one].value + self._estimates[one].error)
        losses = self._losses(winner)
        loss, *ends = interval(losses)
        low, high = sorted(map(self._cost, ends))
        tied = [one for one in self._estimates if not self._trails(one, winner, _TIED)]
        tied = sorted(set(tied) - {winner}, key=lambda one: self._estimates[one].value)
        default_cost = speedups = None
        if self._default in self._estimates:
            gap, error = self._gap(self._default, winner)
            default_cost = self._cost(loss + gap)
            margin = 0 if winner == self._default else _TIED * error
            speedups = (math.exp(gap - margin), math.exp(gap + margin)) if self._timed else None
        cost = self._cost(loss)
        ends_of_cost = min(low, cost), max(high, cost)
        return RaceResult(winner, cost, ends_of_cost, len(losses), tied, default_cost, speedups)

    def _choose_runners(self) -> None:
        """From all entrants, so that one that sat out behind a lucky leader comes back."""
        firm = [one for one, estimate in self._estimates.items() if estimate.firm]
        firm.sort(key=lambda one: self._estimates[one].value)
        behind = {one for one in firm[1:] if self._trails(one, firm[0], _BEHIND)}
        if len(behind) == len(self._estimates) - 1:
            doubtful = [one for one in firm[1:] if not self._trails(one, firm[0], _BEATEN)]
            behind -= set(doubtful[:_RECALLED])
        self.running = sorted({*self.running, *self._estimates} - behind)

    def _wants_default(self) -> bool:
        """It stays a while after it has lost, for the speed-up; less long if it is very slow."""
        if self._default not in self._estimates:
            return True
        best = min(estimate.value for estimate in self._estimates.values())
        very_slow = self._timed and self._estimates[self._default].value - best > math.log(4)
        return self.rounds < (5 if very_slow else _ROUNDS_FOR_INTERVAL)

    @property
    def is_decided(self) -> bool:
        enough = _NEGLIGIBLE / 2 if self._timed else 0.0
        errors = [self._estimates[one].error for one in self.running if one in self._estimates]
        return len(self.running) < 2 or max(errors, default=0.0) <= enough

    def _trails(self, one: int, leader: int, errors: float) -> bool:
        gap, error = self._gap(one, leader)
        return gap > max(errors * error, _NEGLIGIBLE if self._timed else 0.0)

    def _gap(self, one: int, leader: int) -> tuple[float, float]:
        behind, ahead = self._estimates[one], self._estimates[leader]
        return behind.value - ahead.value, math.hypot(behind.error, ahead.error)

    def _losses(self, entrant: int) -> list[float]:
        return [one[entrant] for one in self._rounds if entrant in one]

    def _loss(self, cost: float) -> float:
        return math.log(cost) if self._timed else self._sign * cost

    def _cost(self, loss: float) -> float:
        return math.exp(max(-700, min(loss, 700))) if self._timed else self._sign * loss
