"""From a candidate's metrics to its cost: an objective over them, and limits on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aiotune.core.errors import did_you_mean
from aiotune.core.jsonvalue import Config, show
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.space.expression import Formula

OUTPUT = "output"
"""The name by which a metric's function asks for what the kernel produced."""


@dataclass(frozen=True)
class Scoring:
    objective: Formula | None = None
    limits: tuple[Formula, ...] = ()
    derived: Mapping[str, Formula] = field(default_factory=dict)
    """The user's own metrics. Each may read the knobs, and the metrics before it."""

    def __bool__(self) -> bool:
        return bool(self.objective or self.limits or self.derived)

    @property
    def formulas(self) -> list[Formula]:
        return [*self.derived.values(), *self.limits, *filter(None, [self.objective])]

    def reads(self, name: str) -> bool:
        return any(name in formula.names for formula in self.formulas)

    def derive(self, config: Config, measured: Metrics, output: Any) -> Metrics:
        """`measured` and the user's metrics. One that reads the output is kept if it is there."""
        metrics = dict(measured)
        for name, formula in self.derived.items():
            if not (name in measured and OUTPUT in formula.names):
                value = _evaluate(formula, config | metrics | {OUTPUT: output})
                metrics[name] = as_number(value, f"metric {name}")
        return metrics

    def cost(self, config: Config, metrics: Metrics, otherwise: str) -> float:
        if self.objective is None:
            return metrics[otherwise]
        return as_number(_evaluate(self.objective, config | metrics), "the objective")

    def enforce(self, config: Config, metrics: Metrics) -> None:
        for limit in self.limits:
            try:
                holds = _evaluate(limit, values := config | metrics)
            except ZeroDivisionError:
                holds = False
            if not holds:
                read = show({name: values[name] for name in limit.names})
                raise Failure(Status.INVALID, f"outside the limit {limit.label}\n{read}", metrics)


def as_number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise Failure(Status.RUN_ERROR, f"{what} returned {repr(value)[:200]}, not a finite number")
    return number


def _evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    for name in formula.names:
        if name not in values:
            raise Failure(
                Status.RUN_ERROR,
                f"{formula.label} uses {name!r}, which is no metric or knob."
                f"{did_you_mean(name, values)} There are {', '.join(values)}.",
            )
    return formula(values)
