"""Measures a function by the number that it returns."""

import copy
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from aiotune.jsonvalue import Config
from aiotune.timing import Timing
from aiotune.trial import Failure, Status
from aiotune.worker.bench import Bench
from aiotune.worker.sampling import Allowance, Sampler, cool_down


@dataclass
class ObjectiveBench(Bench):
    function: Callable[..., Any]
    maximize: bool
    noisy: bool
    run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any]

    def sample(self, config: Config, artifact: str | None, allowance: Allowance) -> list[float]:
        if not self.noisy:
            return [self._call(config)]
        sign = -1 if self.maximize else 1
        return Sampler(allowance).values(lambda: self._call(copy.deepcopy(config)), sign)

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> list[float]:
        cool_down(timing)
        return [self._call(config)]

    def _call(self, config: Config) -> float:
        value = self.function(**config)
        return _as_cost(self.run_coroutine(value) if isinstance(value, Coroutine) else value)


def _as_cost(value: Any) -> float:
    try:
        cost = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        cost = math.nan
    if not math.isfinite(cost):
        shown = repr(value)[:200]
        raise Failure(Status.RUN_ERROR, f"the objective returned {shown}, not a finite number")
    return cost
