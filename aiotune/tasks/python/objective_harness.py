"""Measures an `Objective` by what its function returns or yields. It does not import NumPy."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.curves import Curve
from aiotune.measure.harness import Measurement, ValueHarness
from aiotune.measure.sampling import SamplingBudget
from aiotune.measure.scoring import as_number
from aiotune.process import termination
from aiotune.process.cleanup_code import grace_for

_COST = "cost"


class _Stopped(Exception):
    """Ends all sampling of a config whose generator cannot win."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement


@dataclass
class _Steps:
    """Takes what one call of a generator yields. Its last value is its result."""

    curve: Curve
    score: Callable[[Any], Measurement]
    latest: Measurement | None = None

    def add(self, value: Any) -> None:
        self.latest = self.score(value)
        if (estimate := self.curve.add(self.latest.samples[0])) is not None:
            raise _Stopped(Measurement([], curve=self.curve.points, estimate=estimate))

    def run(self, generator: Generator[Any, None, Any]) -> None:
        with contextlib.closing(generator):
            while True:
                try:
                    value = next(generator)
                except StopIteration as end:
                    if end.value is not None:  # A returned value is the last, and is never stopped.
                        self.latest = self.score(end.value)
                        self.curve.add(self.latest.samples[0])
                    return
                self.add(value)

    async def run_async(self, generator: AsyncGenerator[Any, None]) -> None:
        async with contextlib.aclosing(generator):
            async for value in generator:
                self.add(value)

    def result(self) -> Measurement:
        if self.latest is None:
            raise Failure(Status.RUN_ERROR, "the objective is a generator, but it yielded nothing")
        return dataclasses.replace(self.latest, curve=self.curve.points)


@dataclass
class ObjectiveHarness(ValueHarness):
    function: Callable[..., Any]
    run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any]
    _rivals: SamplingBudget | None = None  # Set for a config's first call, which may be stopped.

    @functools.cached_property
    def grace_seconds(self) -> int:
        return grace_for([self.function])

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        self._rivals = budget
        try:
            return super().sample(config, artifact, budget)
        except _Stopped as stopped:
            return stopped.measurement

    def call(self, config: Config, artifact: str | None, flush_cache: bool) -> Measurement:
        termination.exit_if_requested()
        rivals, self._rivals = self._rivals, None
        value = self.function(**copy.deepcopy(config))
        value = self.run_coroutine(value) if isinstance(value, Coroutine) else value
        if not isinstance(value, Generator | AsyncGenerator):
            return self._score(config, value)
        best, leaders = (rivals.best, rivals.leaders) if rivals else (None, ())
        curve = Curve(config, self.sign, best, leaders)
        steps = _Steps(curve, functools.partial(self._score, config))
        if isinstance(value, Generator):
            steps.run(value)
        else:
            self.run_coroutine(steps.run_async(value))
        return steps.result()

    def _score(self, config: Config, value: Any) -> Measurement:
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
