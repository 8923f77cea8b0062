"""Detects drift in the machine's speed during a search, by re-timing the best config."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TYPE_CHECKING

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.engine.record_writer import RecordWriter
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Runner

if TYPE_CHECKING:
    from aiotune.engine.task_state import TaskState
    from aiotune.engine.workload_group import WorkloadGroup

_NOTABLE_RATIO = 1.25  # From this `Drift.ratio` on, the user gets a notice.
_SIGNIFICANT_SPREADS = 5  # A change is drift if it is this many times the spread in a re-timing.
_SAMPLES = 3  # Per config, in one re-timing.
_MIN_TRIALS_BETWEEN = 4
_SEARCH_PER_RETIMING = 30  # The search gets this many times as long, so re-timing costs about 3%.


class Drift:
    """A best config's first cost is likely a lucky one, so only its re-timings are compared."""

    def __init__(self) -> None:
        self.level = 1.0  # How slow the machine was last seen to be, relative to the first time.
        self.reference_config: Config | None = None  # The config that `level` is read from.
        self.latest_cost: float | None = None  # Its cost at the latest re-timing.
        self._cost_at_level_1 = 1.0
        self._lowest = self._highest = 1.0
        self._comparisons = 0
        self._spreads: deque[float] = deque(maxlen=16)

    @property
    def ratio(self) -> float | None:
        """The slowest that the machine has been, over the fastest."""
        return self._highest / self._lowest if self._comparisons else None

    @property
    def is_notable(self) -> bool:
        return (self.ratio or 1) >= _NOTABLE_RATIO

    def observe(self, config: Config, costs: Sequence[float]) -> None:
        """Add a re-timing. Observe the old reference just before a new one, to carry the level."""
        if (cost := min(costs)) <= 0:  # The least, as an outlier is not drift. Ratios need > 0.
            return
        self._spreads.append(math.log(median(costs) / cost))
        if canonical(config) != canonical(self.reference_config):
            self.reference_config, self._cost_at_level_1 = config, cost / self.level
        else:
            self._comparisons += 1
            level = cost / self._cost_at_level_1
            if abs(math.log(level / self.level)) > _SIGNIFICANT_SPREADS * fmean(self._spreads):
                self.level = level
                self._lowest, self._highest = min(self._lowest, level), max(self._highest, level)
        self.latest_cost = cost


@dataclass
class DriftMonitor:
    """Decides when one task's best config is re-timed, and feeds the costs to its `Drift`."""

    state: "TaskState"
    search: "TaskState | WorkloadGroup"  # Whose trials set the pace.
    runner: Runner
    options: MeasureOptions
    writer: RecordWriter
    _retiming = _announced = False
    _last_trial = 0  # `search.measured` at the last re-timing.
    _due = 0.0  # `search.seconds` at which the next is due.

    async def retime_if_due(self) -> None:
        state, search = self.state, self.search
        if search.measured < self._last_trial + _MIN_TRIALS_BETWEEN or state.best is None:
            return
        if search.seconds >= (self._due or 2 * _SAMPLES * state.sample_seconds(state.best)):
            await self._retime()

    async def retime_at_end(self) -> None:
        has_new_trials = self.search.measured > self._last_trial
        if self.state.drift.reference_config is not None and has_new_trials:
            await self._retime()

    async def _retime(self) -> None:
        state, drift = self.state, self.state.drift
        if self._retiming or state.best is None or not state.task.noisy:
            return
        self._retiming = True
        old_and_new = filter(None, (drift.reference_config, state.best.config))
        configs = list({canonical(config): config for config in old_and_new}.values())
        start = time.perf_counter()
        try:
            samples = await self.runner.resample(state.plan, configs * _SAMPLES, self.options)
            for index, config in enumerate(configs):
                own = samples[index :: len(configs)]
                if costs := [sample.cost for sample in own if sample.cost is not None]:
                    drift.observe(config, costs)
        except* (AiotuneError, BaselineFailed):
            pass  # The race deals with a failing config; the next candidate, with a failing task.
        # Most of the wall time may have been a wait for the CPU, which is no reason to back off.
        at_most = 3 * len(configs) * _SAMPLES * state.sample_seconds(state.best)
        spent = min(time.perf_counter() - start, at_most)
        self._due = self.search.seconds + _SEARCH_PER_RETIMING * spent
        self._last_trial, self._retiming = self.search.measured, False
        if drift.is_notable and not self._announced:
            self._announced = True
            self.writer.notify(
                f"{state.task.name}: costs drift. One config's has changed {drift.ratio:.2f}-fold "
                "during the search, so only the final race can tell close rivals apart.",
                warn=False,
                topic=state.group and (state.group.name, "drift"),
            )
