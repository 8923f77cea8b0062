"""A task's objectives, `limits` and `metrics`, which turn what was measured into a cost."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from aiotune.core.errors import InputError, InvalidConfig, did_you_mean
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config, show
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.space.entries import Entries
from aiotune.space.expression import Formula

OUTPUT = "output"
"""The name by which a metric's function asks for what the kernel produced."""

OUTSIDE_LIMIT = "outside the limit "
"""Starts the error of a trial that broke a limit. The limit's label ends that line."""

MAX_OBJECTIVES = 8
_ONE_WORD = "To name a metric, report it under one word of letters, digits and underscores."
_EXAMPLE = "objectives={'latency': 'min', 'ratio': 'max'}"


@dataclass(frozen=True)
class Scoring:
    objective: Formula | None = None
    limits: tuple[Formula, ...] = ()
    derived: Mapping[str, Formula] = field(default_factory=dict)
    """The user's own metrics. Each may read the knobs, and the metrics before it."""
    objectives: Mapping[str, str] = field(default_factory=dict)
    """`objectives=`: "min" or "max" by the name of a metric or knob. The first is `objective`."""
    others: tuple[Formula, ...] = ()
    """The objectives after the first."""

    @classmethod
    def parse(
        cls,
        objective: Any,
        limits: Any,
        metrics: Any,
        knobs: Collection[str],
        objectives: Any = None,
    ) -> Self:
        if objectives is not None:
            _require_objectives(objectives, objective)
        elif isinstance(objective, Mapping | list | tuple):
            raise InputError(f"objective is one cost. For several, write {_EXAMPLE}.")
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
        derived = {name: Formula(source, f"Metric {name}") for name, source in sources.items()}
        aims = [_named_objective(name) for name in objectives or ()]
        aims += [] if objective is None else [Formula(objective, "objective")]
        first, others = next(iter(aims), None), tuple(aims[1:])
        if others:  # An expression becomes a metric, so that records hold its value.
            derived |= {name: Formula(name, "") for name in objectives if not name.isidentifier()}
        conditions = tuple(Formula(limit, "A limit") for limit in limits)
        return cls(first, conditions, derived, dict(objectives or {}), others)

    def maximizes(self, given: bool) -> bool:
        """Whether more of the cost is better. `given` is the task's `maximize`."""
        if given and self.objectives:
            raise InputError("maximize does not go with objectives, which each say 'min' or 'max'.")
        return given or next(iter(self.objectives.values()), None) == "max"

    def bind(self, entries: Entries) -> Self:
        """This scoring for one workload."""
        return replace(
            self,
            objective=self.objective and self.objective.bind(entries),
            limits=tuple(limit.bind(entries) for limit in self.limits),
            derived={name: formula.bind(entries) for name, formula in self.derived.items()},
            others=tuple(formula.bind(entries) for formula in self.others),
        )

    def identity(self, *more: Any) -> tuple[Any, ...]:
        """What a fingerprint hashes. For one objective it must stay as it was in version 0.1."""
        sources = [formula.source for formula in self.formulas]
        several = [[*self.objectives.values()]] if self.others else []
        return list(self.derived), len(self.limits), sources, more, *several

    def __bool__(self) -> bool:
        return bool(self.objective or self.limits or self.derived)

    @property
    def formulas(self) -> list[Formula]:
        return [*self.derived.values(), *self.limits, *filter(None, [self.objective]), *self.others]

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
                with _keeping(metrics):
                    value = _evaluate(formula, config | metrics | {OUTPUT: output})
                    metrics[name] = as_number(value, f"metric {name}")
        return metrics

    def cost(self, config: Config, metrics: Metrics, default_metric: str) -> float:
        if self.objective is None:
            return metrics[default_metric]
        values = config | metrics
        with _keeping(metrics):
            for name in self.objectives if self.others else ():
                if name not in values:
                    raise Failure(Status.RUN_ERROR, _never_reported(name, metrics))
                as_number(values[name], f"the objective {name}")
            return as_number(_evaluate(self.objective, values), "the objective")

    def enforce(self, config: Config, metrics: Metrics) -> None:
        for limit in self.limits:
            holds, values = False, config | metrics
            with _keeping(metrics), contextlib.suppress(ZeroDivisionError):
                holds = bool(_evaluate(limit, values))
            if not holds:
                read = show({name: values[name] for name in limit.names})
                raise Failure(Status.INVALID, f"{OUTSIDE_LIMIT}{limit.label}\n{read}", metrics)


def _require_objectives(objectives: Any, objective: Any) -> None:
    if objective is not None:
        raise InputError("Give objective or objectives, not both.")
    names = objectives if isinstance(objectives, Mapping) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"objectives gives each metric's direction, as in {_EXAMPLE}, not {objectives!r}."
        )
    if len(names) > MAX_OBJECTIVES:
        raise InputError(
            f"There are {len(names)} objectives, but at most {MAX_OBJECTIVES} are taken: with so "
            "many, nearly every config is on the front. Turn some into limits."
        )
    for name, direction in objectives.items():
        if not isinstance(direction, str) or direction not in ("min", "max"):
            raise InputError(f"The objective {name} must be 'min' or 'max', not {direction!r}.")


def _named_objective(name: str) -> Formula:
    try:
        return Formula(name, "An objective")
    except InputError as error:
        raise InputError(f"{error}\n{_ONE_WORD}") from None


def _never_reported(name: str, metrics: Metrics) -> str:
    hint = f"{did_you_mean(name, metrics)} The metrics are {', '.join(metrics)}."
    return f"the objective {name!r} was not reported, and is no metric or knob.{hint}"


@contextlib.contextmanager
def _keeping(metrics: Metrics) -> Iterator[None]:
    """A formula's failure keeps the metrics, so that another formula can be tried on them."""
    try:
        yield
    except Failure as failure:
        raise Failure(failure.status, str(failure), metrics) from None
    except InvalidConfig as refusal:
        raise Failure(Status.INVALID, shorten(str(refusal)) or "InvalidConfig", metrics) from None
    except Exception as error:
        from aiotune.measure.harness import describe  # Harnesses import this module.

        raise Failure(Status.RUN_ERROR, describe(error), metrics) from None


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
            if formula.label in known:
                return f"{formula.label!r} is read as an expression. {_ONE_WORD}"
            hint = f"{did_you_mean(name, known)} There are {', '.join(known)}."
            return f"{formula.label} uses {name!r}, which is no metric or knob.{hint}"
    return None
