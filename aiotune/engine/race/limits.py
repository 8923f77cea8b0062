"""The metrics that a race measures for its finalists, and whether they are within the limits."""

import dataclasses
from collections.abc import Mapping

from aiotune.core.trial import Metrics, Status, Trial, median_metrics
from aiotune.engine.race.race import MIN_ROUNDS, Race
from aiotune.runners.protocol import MeasureOptions, Runner
from aiotune.tasks.task import Plan

_SAMPLES_TO_CONFIRM = 7  # With a tenth of the samples outliers, 0.3% of such medians are one.


@dataclasses.dataclass
class RaceMetrics:
    """Limits are held against medians, as in the search, so no single sample breaks one."""

    race: Race
    plan: Plan
    runner: Runner
    options: MeasureOptions
    _samples: dict[int, list[Trial]] = dataclasses.field(default_factory=dict)
    _verdicts: dict[int, Trial] = dataclasses.field(default_factory=dict)

    async def add(self, samples: Mapping[int, Trial]) -> None:
        """Judge a round, and only then count it, so that a cancelled race has judged them all."""
        series = {key: [*self._samples.get(key, ()), sample] for key, sample in samples.items()}
        ready = [key for key in series if len(series[key]) >= MIN_ROUNDS and samples[key].metrics]
        if ready:
            summaries = [self._summarise(series[key]) for key in ready]
            verdicts = await self.runner.judge(self.plan, summaries, self.options)
            self._verdicts.update(zip(ready, verdicts, strict=True))
        self._samples |= series
        self.race.add({key: trial.cost for key, trial in samples.items() if trial.cost is not None})

    def of(self, finalist: int) -> Metrics:
        return self._verdicts[finalist].metrics if finalist in self._verdicts else {}

    def outside_limits(self) -> dict[int, Trial]:
        """The failure of each finalist that is still in the race, and breaks a limit so far."""
        left = {key: trial for key, trial in self._verdicts.items() if key not in self.race.failed}
        return {key: trial for key, trial in left.items() if trial.status is not Status.OK}

    def in_doubt(self) -> list[int]:
        """Those outside a limit that have so few samples that a few outliers may be the cause."""
        outside = self.outside_limits()
        return [key for key in outside if len(self._samples[key]) < _SAMPLES_TO_CONFIRM]

    def _summarise(self, samples: list[Trial]) -> Trial:
        """The median of each metric. One that is the cost itself is estimated as the cost is."""
        metrics = median_metrics([sample.metrics for sample in samples])
        for name in metrics:
            if all(sample.metrics.get(name) == sample.cost for sample in samples):
                metrics[name] = self.race.mean_cost([sample.metrics[name] for sample in samples])
        return dataclasses.replace(samples[0], metrics=metrics)
