"""Judges whether a pinned config has regressed, from samples taken beside the default's. No I/O.

A machine's speed drifts, but the ratio of two configs that are sampled in turns does far less. So
the pinned config's *lead* over the default is held to the lead that its race recorded. Samples come
in blocks, each from a fresh worker, and errors are those between the blocks' medians, since a
process may be lucky in where its data lands.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, stdev
from typing import Literal

from aiotune.core.trial import RaceStats, Trial
from aiotune.engine.race.estimates import student_t
from aiotune.records.record import Record

Basis = Literal["lead", "default", "cost", "drifting cost"]
Block = list[tuple[Trial, Trial | None]]
"""Rounds, each with a sample of the pinned config and one of the default, if that is raced."""

MIN_BLOCKS, _MAX_BLOCKS = 5, 40
_BLOCKS_TO_FAIL = 15  # One config alone has been seen to run a third slower for five blocks.
MAX_DRIFT = 2.0
"""How many times slower than its record a config's best sample may be for the machine's reasons."""
# In standard errors. A regression lies so far beyond what is allowed, and so far beyond no change.
# They were chosen with benchmarks/check_gate.py.
_BEYOND_ALLOWED, _BEYOND_ZERO = 1.0, 3.0
_SETTLED = 4.0  # More samples are not taken if the outcome lies so far from changing.
# A busy neighbour slows two configs unequally: on the matmul example, it moved the lead by 0.3 of
# the default's slowdown. Within `_LIKE_DRIFT`, the machine counts as being in its recorded state.
_LIKE_DRIFT, _LEAD_PER_DRIFT = 0.08, 0.4
_BLOCK_NOISE = 0.03  # The best third of the blocks may lie so far above the mean by chance.
_RECORDED_ERRORS = 2.2  # Half the width of a race's intervals.


@dataclass(frozen=True)
class Comparison:
    """One figure against what it should be. Changes are logarithms, and more is worse."""

    metric: str
    basis: Basis
    now: float
    expected: float
    change: float
    allowed: float
    error: float = 0.0  # The standard error of `now`.
    recorded_error: float = 0.0
    doubt: float = 0.0  # How much of the change may come from the machine's other state.

    @property
    def _threshold(self) -> float:
        error = math.hypot(self.error, self.recorded_error)
        return max(self.allowed + _BEYOND_ALLOWED * error, _BEYOND_ZERO * error) + self.doubt

    @property
    def has_regressed(self) -> bool:
        return self.change > self._threshold

    @property
    def is_settled(self) -> bool:
        """Whether more samples, also from the machine's recorded state, would change nothing."""
        margin = _SETTLED * self.error
        is_harmless = self.change + margin + self.doubt <= self.allowed
        return is_harmless or self.change - margin >= self._threshold

    @property
    def worse_by(self) -> float:
        """As a share. It is negative for an improvement."""
        return math.expm1(min(self.change, 700))

    @property
    def resolution(self) -> float:
        """The least regression, as a share, that would have been reported."""
        return math.expm1(min(self._threshold, 700))


@dataclass
class RegressionTest:
    """Append to `blocks` until `is_settled`, and then read `comparisons`."""

    record: Record | None
    """The pinned config's own record, if that can be compared with what is measured here."""
    maximize: bool
    noisy: bool
    measures_time: bool
    has_trade_offs: bool  # If so, it may have been chosen though the default costs less.
    max_regression: float
    blocks: list[Block] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        if not self.noisy or len(self.blocks) >= _MAX_BLOCKS:
            return bool(self.blocks)
        if len(self.blocks) < MIN_BLOCKS:
            return False
        found = self.comparisons()
        is_slight = any(c.has_regressed and c.change < math.log(MAX_DRIFT) for c in found)
        if is_slight and self.measures_time and len(self.blocks) < _BLOCKS_TO_FAIL:
            return False
        return all(comparison.is_settled for comparison in found)

    @property
    def cost(self) -> float:
        return median(_cost(pinned) for block in self.blocks for pinned, _ in block)

    @property
    def default_cost(self) -> float | None:
        costs = [_cost(default) for block in self.blocks for _, default in block if default]
        return median(costs) if costs else None

    def comparisons(self) -> list[Comparison]:
        return [*self._against_default(), *self._against_record()]

    def _against_default(self) -> Iterator[Comparison]:
        if self.default_cost is None:
            return
        record, allowed = self.record, math.log1p(self.max_regression)
        stats = record.race_stats if record else None
        then = None
        if record and stats and stats.default_cost is not None:
            then = stats.lead[:2] if stats.lead else (_cost(record.trial), stats.default_cost)
        pairs = [[(_cost(ours), _cost(other or ours)) for ours, other in b] for b in self.blocks]
        values = [value for block in pairs for pair in block for value in pair]
        loss = _loss_function([*values, *(then or ())], self.maximize)
        leads = [median(loss(other) - loss(ours) for ours, other in block) for block in pairs]
        if stats and then:
            drifts = [abs(median(loss(other) for _, other in b) - loss(then[1])) for b in pairs]
            recorded = loss(then[1]) - loss(then[0])
            yield self._against_lead(leads, drifts, recorded, _recorded_error(stats, loss))
        if not self.has_trade_offs:
            lead, error = _mean(leads)
            yield Comparison("cost", "default", _exp(lead), 1.0, -lead, allowed, error)

    def _against_lead(
        self, leads: Sequence[float], drifts: Sequence[float], recorded: float, its_error: float
    ) -> Comparison:
        """Where time is measured, only the blocks nearest to the machine's recorded state count."""
        doubt = 0.0
        if self.measures_time:
            limit = max(sorted(drifts)[: max(MIN_BLOCKS, len(drifts) // 3)][-1], _LIKE_DRIFT)
            leads = [lead for lead, drift in zip(leads, drifts, strict=True) if drift <= limit]
            excess = median(max(drift - _LIKE_DRIFT, 0) for drift in drifts if drift <= limit)
            doubt = _LEAD_PER_DRIFT * min(excess, math.log(MAX_DRIFT))
        lead, error = _mean(leads)
        if self.measures_time:
            # Slower code is slower in every block. A neighbour in the caches comes and goes.
            doubt += max(
                fmean(sorted(leads)[-math.ceil(len(leads) / 3) :]) - lead - _BLOCK_NOISE, 0
            )
        figures = _exp(lead), _exp(recorded), recorded - lead, math.log1p(self.max_regression)
        return Comparison("cost", "lead", *figures, error, its_error, doubt)

    def _against_record(self) -> Iterator[Comparison]:
        if (record := self.record) is None:
            return
        samples = [[pinned for pinned, _ in block] for block in self.blocks]
        costs = [[_cost(trial) for trial in block] for block in samples]
        # With a default to race, a noisy cost has a better yardstick than its record.
        drifts = self.measures_time or self.default_cost is not None
        interval = record.race_stats.interval if record.race_stats else None
        yield self._absolute("cost", costs, _cost(record.trial), self.maximize, drifts, interval)
        for name, direction in list(record.task_key.objectives.items())[1:]:
            if all(name in trial.metrics for trial in [record.trial, *samples[0]]):
                values = [[trial.metrics[name] for trial in block] for block in samples]
                yield self._absolute(name, values, record.trial.metrics[name], direction == "max")

    def _absolute(
        self,
        metric: str,
        blocks: Sequence[Sequence[float]],
        recorded: float,
        maximize: bool,
        drifts: bool = True,
        interval: tuple[float, float] | None = None,
    ) -> Comparison:
        values = [value for block in blocks for value in block]
        loss = _loss_function([recorded, *values], maximize)
        if drifts and len(set(values)) > 1:
            best = min(values, key=loss)
            change = loss(best) - loss(recorded)
            return Comparison(metric, "drifting cost", best, recorded, change, math.log(MAX_DRIFT))
        now, error = _mean([median(map(loss, block)) for block in blocks])
        spread = _half_width(loss, interval) / _RECORDED_ERRORS if interval else 0.0
        figures = median(values), recorded, now - loss(recorded), math.log1p(self.max_regression)
        return Comparison(metric, "cost", *figures, error, spread)


def _loss_function(values: Sequence[float], maximize: bool) -> Callable[[float], float]:
    """A scale on which differences are relative changes, and more is worse."""
    sign = -1 if maximize else 1
    if min(values) > 0:
        return lambda value: sign * math.log(max(value, 1e-300))
    scale = max(abs(median(values)), abs(values[0])) or max(map(abs, values)) or 1.0
    return lambda value: sign * value / scale


def _mean(medians: Sequence[float]) -> tuple[float, float]:
    """The trimmed mean and its standard error (Yuen, 1974), widened by Student's t."""
    ordered, count = sorted(medians), len(medians)
    if count < 3:
        return fmean(ordered), 0.0
    cut = count // 6
    kept = ordered[cut : count - cut]
    deviation = stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    return fmean(kept), deviation * math.sqrt(count) / len(kept) * student_t(2, len(kept) - 1) / 2


def _recorded_error(stats: RaceStats, loss: Callable[[float], float]) -> float:
    """Where costs are not times, the default's error is not recorded, so the winner's serves."""
    if stats.lead is not None:
        return stats.lead.error
    if stats.speedup_interval is not None:
        return _half_width(math.log, stats.speedup_interval) / _RECORDED_ERRORS
    return _half_width(loss, stats.interval) * math.sqrt(2) / _RECORDED_ERRORS


def _half_width(loss: Callable[[float], float], interval: tuple[float, float]) -> float:
    return abs(loss(interval[1]) - loss(interval[0])) / 2


def _exp(value: float) -> float:
    return math.exp(min(value, 700))


def _cost(trial: Trial) -> float:
    assert trial.cost is not None
    return trial.cost
