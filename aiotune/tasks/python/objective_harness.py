"""Measures an `Objective` by what its function returns. Its worker does not import NumPy."""

import copy
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import Measurement, ValueHarness
from aiotune.measure.scoring import as_number

_COST = "cost"


@dataclass
class ObjectiveHarness(ValueHarness):
    function: Callable[..., Any]
    run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any]

    def call(self, config: Config, artifact: str | None, flush_cache: bool) -> Measurement:
        value = self.function(**(copy.deepcopy(config) if self.noisy or self.scoring else config))
        value = self.run_coroutine(value) if isinstance(value, Coroutine) else value
        if not isinstance(value, Mapping) and not self.scoring:
            return Measurement([as_number(value, "the objective")])
        given = value if isinstance(value, Mapping) else {_COST: value}
        returned = {str(key): as_number(item, f"metric {key}") for key, item in given.items()}
        if clashes := [name for name in config if name in given and given[name] != config[name]]:
            cause = f"it returned a metric with a knob's name, {clashes[0]!r}"
            raise Failure(Status.RUN_ERROR, cause)
        metrics = self.scoring.derive(config, returned, None)
        if len(returned) != 1 and _COST not in returned and self.scoring.objective is None:
            cause = f"it returned the metrics {list(returned)}"
            raise Failure(Status.RUN_ERROR, f"{cause}. Say which is the cost, with objective=")
        cost_name = next(iter(returned)) if len(returned) == 1 else _COST
        return Measurement([self.scoring.cost(config, metrics, cost_name)], metrics)
