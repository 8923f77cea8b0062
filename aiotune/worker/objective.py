"""Measures a function by the number, or the numbers, that it returns."""

import copy
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from aiotune.jsonvalue import Config
from aiotune.timing import Timing
from aiotune.trial import Failure, Metrics, Status
from aiotune.worker.bench import Bench, Measured, median_metrics
from aiotune.worker.sampling import Allowance, Sampler, cool_down
from aiotune.worker.scoring import Scoring, as_number

_COST = "cost"


@dataclass
class ObjectiveBench(Bench):
    function: Callable[..., Any]
    maximize: bool
    noisy: bool
    scoring: Scoring
    run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any]

    def sample(self, config: Config, artifact: str | None, allowance: Allowance) -> Measured:
        calls: list[Measured] = []

        def call() -> float:
            calls.append(self._call(config))
            return calls[-1].samples[0]

        sign = -1 if self.maximize else 1
        samples = Sampler(allowance).values(call, sign) if self.noisy else [call()]
        metrics = median_metrics(calls)
        self.scoring.enforce(config, metrics)
        return Measured(samples, metrics)

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measured:
        cool_down(timing)
        return self._call(config)

    def _call(self, config: Config) -> Measured:
        value = self.function(**(copy.deepcopy(config) if self.noisy or self.scoring else config))
        value = self.run_coroutine(value) if isinstance(value, Coroutine) else value
        if not isinstance(value, Mapping) and not self.scoring:
            return Measured([as_number(value, "the objective")])
        given = value if isinstance(value, Mapping) else {_COST: value}
        returned = {str(key): as_number(one, f"metric {key}") for key, one in given.items()}
        if clashes := [name for name in config if name in given and given[name] != config[name]]:
            raise Failure(
                Status.RUN_ERROR, f"it returned a metric with a knob's name, {clashes[0]!r}"
            )
        metrics = self.scoring.derive(config, returned, None)
        return Measured([self.scoring.cost(config, metrics, self._main(returned))], metrics)

    def _main(self, returned: Metrics) -> str:
        if len(returned) != 1 and _COST not in returned and self.scoring.objective is None:
            raise Failure(
                Status.RUN_ERROR,
                f"it returned the metrics {list(returned)}. Say which is the cost, with objective=",
            )
        return next(iter(returned)) if len(returned) == 1 else _COST
