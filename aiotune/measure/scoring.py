"""A task's `objective`, `limits` and `metrics`, which turn what was measured into a cost."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.excerpt import shorten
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

    @classmethod
    def parse(cls, objective: Any, limits: Any, metrics: Any, knobs: Collection[str]) -> Self:
        if isinstance(limits, Mapping):
            raise InputError(
                "limits is a list of conditions, such as ['memory <= 1e9'], not a dict."
            )
        if isinstance(limits, str) or not isinstance(limits, Iterable):
            limits = [] if limits is None else [limits]
        if not isinstance(metrics, Mapping):  # Names alone ask for those to be measured.
            metrics = [metrics] if isinstance(metrics, str) else metrics or []
        if not isinstance(metrics, Mapping | list | tuple) or not all(
            isinstance(name, str) and name.isidentifier() and name not in knobs for name in metrics
        ):
            raise InputError(
                "metrics is a list of names, or a dict from names to expressions or functions. A "
                "name is one word, and not a knob's."
            )
        sources = metrics if isinstance(metrics, Mapping) else {name: name for name in metrics}
        return cls(
            None if objective is None else Formula(objective, "objective"),
            tuple(Formula(limit, "A limit") for limit in limits),
            {name: Formula(source, f"Metric {name}") for name, source in sources.items()},
        )

    def __bool__(self) -> bool:
        return bool(self.objective or self.limits or self.derived)

    @property
    def formulas(self) -> list[Formula]:
        return [*self.derived.values(), *self.limits, *filter(None, [self.objective])]

    def reads(self, name: str) -> bool:
        return any(name in formula.names for formula in self.formulas)

    def require_names(self, available: Iterable[str]) -> None:
        """Refuse a formula that reads what will not be there. Only a metric may read `OUTPUT`."""
        known = list(available)
        for name, formula in self.derived.items():
            if problem := _unknown_name(formula, known, OUTPUT):
                raise InputError(problem)
            known.append(name)
        for formula in self.formulas[len(self.derived) :]:
            if problem := _unknown_name(formula, known):
                raise InputError(problem)

    def derive(self, config: Config, measured: Metrics, output: Any) -> Metrics:
        """Add the user's metrics to `measured`. Those that read the output are not recomputed."""
        metrics = dict(measured)
        for name, formula in self.derived.items():
            if not (name in measured and OUTPUT in formula.names):
                value = _evaluate(formula, config | metrics | {OUTPUT: output})
                metrics[name] = as_number(value, f"metric {name}")
        return metrics

    def cost(self, config: Config, metrics: Metrics, default_metric: str) -> float:
        if self.objective is None:
            return metrics[default_metric]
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
        shown = shorten(repr(value), 200)
        raise Failure(Status.RUN_ERROR, f"{what} returned {shown}, not a finite number")
    return number


def _evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    if problem := _unknown_name(formula, values):
        raise Failure(Status.RUN_ERROR, problem)
    return formula(values)


def _unknown_name(formula: Formula, known: Collection[str], *also_allowed: str) -> str | None:
    for name in formula.names:
        if name not in known and name not in also_allowed:
            hint = f"{did_you_mean(name, known)} There are {', '.join(known)}."
            return f"{formula.label} uses {name!r}, which is no metric or knob.{hint}"
    return None
