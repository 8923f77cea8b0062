"""The rules of a race: best-arm identification by successive elimination. It does no I/O.

Each round samples every active candidate once, in a new random order. A candidate sits out while
it is significantly behind the leader, by a two-sample test on the estimates of `estimates.py`.
Times are compared by their logarithms, so a mean time is a geometric mean.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from aiotune.engine.race.estimates import Estimate, compare, confidence_interval

MIN_ROUNDS = 3  # With fewer, a race has no result.
MAX_SAMPLES = 300
_MAX_ROUNDS = 80
_ROUNDS_FOR_INTERVAL = 12  # Even a decided race goes on this long, for the winner's interval.
# Gaps to the leader, in standard errors: to sit out, to end the race, and to be no tie. A lead is
# tested after every round, so it takes more to end the race with it.
_SIT_OUT_GAP, _DECISIVE_GAP, _TIE_GAP = 2.0, 3.2, 2.2
_MAX_READMITTED = 3  # The rivals that come back while the leader is alone, but not decisively.
_NEGLIGIBLE = 0.01  # A smaller lead in time is a tie: where code lands in memory decides as much.


@dataclass(frozen=True)
class RaceResult:
    winner: int
    cost: float
    interval: tuple[float, float]
    samples: int
    tied: list[int]
    default_cost: float | None  # As it would be at the speed that the machine had for `cost`.
    speedup_interval: tuple[float, float] | None


class Race:
    """Candidates are numbered from 0. Call `next_round` and `add` in turn, then `result`."""

    def __init__(self, count: int, default: int | None, *, timed: bool, maximize: bool) -> None:
        self.failed: set[int] = set()
        self._active = list(range(count))
        self._default = default
        self._timed = timed
        self._sign = -1 if maximize else 1
        self._rounds: list[dict[int, float]] = []
        self._samples_taken = 0
        self._estimates: dict[int, Estimate] = {}
        self._rng = Random(0)

    @property
    def rounds(self) -> int:
        return len(self._rounds)

    @property
    def is_decided(self) -> bool:
        """Whether one candidate is left, or the times of all that are left are known to 0.5%."""
        enough = _NEGLIGIBLE / 2 if self._timed else 0.0
        errors = [self._estimates[key].error for key in self._active if key in self._estimates]
        return len(self._active) < 2 or max(errors, default=0.0) <= enough

    def next_round(self) -> list[int]:
        """The candidates to sample next, in order. It is empty once the race is over."""
        order = list(self._active)
        if self._default is not None and self._default not in order and self._wants_default():
            order.append(self._default)
        spent = self._samples_taken + len(order) > MAX_SAMPLES or self.rounds >= _MAX_ROUNDS
        if spent or (self.rounds >= _ROUNDS_FOR_INTERVAL and self.is_decided):
            return []
        self._rng.shuffle(order)
        return order

    def add(self, costs: Mapping[int, float]) -> None:
        if costs:
            self._rounds.append({candidate: self._loss(cost) for candidate, cost in costs.items()})
            self._samples_taken += len(costs)
            self._estimates = compare(self._rounds)
        if self.rounds >= MIN_ROUNDS:
            self._eliminate()

    def remove(self, candidate: int) -> None:
        """Forget a candidate that has failed. Those that sat out behind it come back."""
        self.failed.add(candidate)
        for losses in self._rounds:
            losses.pop(candidate, None)
        self._rounds = [losses for losses in self._rounds if losses]
        self._samples_taken = sum(map(len, self._rounds))
        self._estimates = compare(self._rounds) if self._rounds else {}
        self._active = sorted({*self._active, *self._estimates} - {candidate})
        self._default = None if candidate == self._default else self._default

    def result(self) -> RaceResult | None:
        """The result so far, or None if there are too few samples to say."""
        estimates = self._estimates
        ready = [key for key in self._active if len(self._losses(key)) >= MIN_ROUNDS]
        if not ready:
            return None
        # By an upper bound: of two that look alike, the one with fewer samples may be just lucky.
        winner = min(ready, key=lambda key: estimates[key].value + estimates[key].error)
        losses = self._losses(winner)
        loss, *ends = confidence_interval(losses)
        low, high = sorted(map(self._cost, ends))
        close = {key for key in estimates if not self._trails(key, winner, _TIE_GAP)}
        tied = sorted(close - {winner}, key=lambda key: estimates[key].value)
        default_cost = speedups = None
        if self._default in estimates:
            gap, error = self._gap(self._default, winner)
            default_loss, seen = loss + gap, self._losses(self._default)
            if not self._timed:  # A noisy winner's error could push a small cost past zero.
                default_loss = min(max(default_loss, min(seen)), max(seen))
            default_cost = self._cost(default_loss)
            margin = 0 if winner == self._default else _TIE_GAP * error
            speedups = (math.exp(gap - margin), math.exp(gap + margin)) if self._timed else None
        cost = self._cost(loss)
        interval = min(low, cost), max(high, cost)
        return RaceResult(winner, cost, interval, len(losses), tied, default_cost, speedups)

    def mean_cost(self, costs: Sequence[float]) -> float:
        """The cost that `result` gives a winner with these samples."""
        return self._cost(confidence_interval([*map(self._loss, costs)])[0])

    def _eliminate(self) -> None:
        """Choose anew among all, so that a candidate that sat out behind a lucky leader returns."""
        ranked = [key for key, estimate in self._estimates.items() if estimate.reliable]
        ranked.sort(key=lambda key: self._estimates[key].value)
        behind = {rival for rival in ranked[1:] if self._trails(rival, ranked[0], _SIT_OUT_GAP)}
        if len(behind) == len(self._estimates) - 1:
            close = [key for key in ranked[1:] if not self._trails(key, ranked[0], _DECISIVE_GAP)]
            behind -= set(close[:_MAX_READMITTED])
        self._active = sorted({*self._active, *self._estimates} - behind)

    def _wants_default(self) -> bool:
        """A default that has lost is still sampled, for the speed-up; less long if 4x as slow."""
        if self._default not in self._estimates:
            return True
        best = min(estimate.value for estimate in self._estimates.values())
        very_slow = self._timed and self._estimates[self._default].value - best > math.log(4)
        return self.rounds < (5 if very_slow else _ROUNDS_FOR_INTERVAL)

    def _trails(self, rival: int, leader: int, standard_errors: float) -> bool:
        gap, error = self._gap(rival, leader)
        return gap > max(standard_errors * error, _NEGLIGIBLE if self._timed else 0.0)

    def _gap(self, rival: int, leader: int) -> tuple[float, float]:
        behind, ahead = self._estimates[rival], self._estimates[leader]
        return behind.value - ahead.value, math.hypot(behind.error, ahead.error)

    def _losses(self, candidate: int) -> list[float]:
        return [losses[candidate] for losses in self._rounds if candidate in losses]

    def _loss(self, cost: float) -> float:
        return math.log(cost) if self._timed else self._sign * cost

    def _cost(self, loss: float) -> float:
        return math.exp(max(-700, min(loss, 700))) if self._timed else self._sign * loss
