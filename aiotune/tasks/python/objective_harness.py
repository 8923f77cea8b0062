"""Measures an `Objective` by what its function returns. Its worker does not import NumPy."""

import copy
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import Harness, Measurement, median_metrics
from aiotune.measure.sampling import SamplingBudget, TimingSampler, cool_down
from aiotune.measure.scoring import Scoring, as_number

_COST = "cost"


@dataclass
class ObjectiveHarness(Harness):
    function: Callable[..., Any]
    maximize: bool
    noisy: bool
    scoring: Scoring
    run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any]

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        calls: list[Measurement] = []

        def call() -> float:
            calls.append(self._call(config))
            return calls[-1].samples[0]

        sign = -1 if self.maximize else 1
        samples = TimingSampler(budget).values(call, sign) if self.noisy else [call()]
        metrics = median_metrics(calls)
        self.scoring.enforce(config, metrics)
        return Measurement(samples, metrics)

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        cool_down(timing)
        return self._call(config)

    def _call(self, config: Config) -> Measurement:
        value = self.function(**(copy.deepcopy(config) if self.noisy or self.scoring else config))
        value = self.run_coroutine(value) if isinstance(value, Coroutine) else value
        if not isinstance(value, Mapping) and not self.scoring:
            return Measurement([as_number(value, "the objective")])
        given = value if isinstance(value, Mapping) else {_COST: value}
        returned = {str(key): as_number(item, f"metric {key}") for key, item in given.items()}
        if clashes := [name for name in config if name in given and given[name] != config[name]]:
            raise Failure(
                Status.RUN_ERROR, f"it returned a metric with a knob's name, {clashes[0]!r}"
            )
        metrics = self.scoring.derive(config, returned, None)
        if len(returned) != 1 and _COST not in returned and self.scoring.objective is None:
            raise Failure(
                Status.RUN_ERROR,
                f"it returned the metrics {list(returned)}. Say which is the cost, with objective=",
            )
        cost_name = next(iter(returned)) if len(returned) == 1 else _COST
        return Measurement([self.scoring.cost(config, metrics, cost_name)], metrics)
