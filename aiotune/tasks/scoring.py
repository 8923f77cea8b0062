"""Reads a task's `objective`, `limits` and `metrics`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.measure.scoring import Scoring
from aiotune.space.expression import Formula
from aiotune.tasks.fingerprint import digest


def read_scoring(objective: Any, limits: Any, metrics: Any, knobs: Collection[str]) -> Scoring:
    if isinstance(limits, Mapping):
        raise InputError("limits is a list of conditions, such as ['memory <= 1e9'], not a dict.")
    several = isinstance(limits, Iterable) and not isinstance(limits, str)
    listed = list(limits) if several else [] if limits is None else [limits]
    if not isinstance(metrics, Mapping):  # Names alone ask for those to be measured.
        names = [metrics] if isinstance(metrics, str) else metrics or []
        words = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        metrics = {name: name for name in names} if words else {0: 0}
    for name in metrics:
        if not isinstance(name, str) or not name.isidentifier() or name in knobs:
            raise InputError(
                "metrics is a list of names, or a dict from names to expressions or functions. A "
                "name is one word, and not a knob's."
            )
    return Scoring(
        None if objective is None else Formula(objective, "objective"),
        tuple(Formula(limit, "A limit") for limit in listed),
        {name: Formula(given, f"Metric {name}") for name, given in metrics.items()},
    )


def require_names(scoring: Scoring, given: Collection[str], for_metrics: Collection[str]) -> None:
    """Refuse a formula that reads what will not be there."""
    known = list(given)
    steps = [(formula, for_metrics, [name]) for name, formula in scoring.derived.items()]
    steps += [(formula, (), []) for formula in scoring.formulas[len(steps) :]]
    for formula, also, defines in steps:
        for name in formula.names:
            if name not in (*known, *also):
                raise InputError(
                    f"{formula.label} uses {name!r}, which is no metric or knob."
                    f"{did_you_mean(name, known)} There are {', '.join(known)}."
                )
        known += defines


def fingerprint(scoring: Scoring, *more: Any) -> dict[str, str]:
    sources = [formula.source for formula in scoring.formulas]
    parts = list(scoring.derived), len(scoring.limits), sources, more
    return {"metrics": digest(parts)} if scoring else {}
