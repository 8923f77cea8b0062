"""Chooses among a task's recorded configs by a condition, as `where` does. This blocks."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.trial import Trial
from aiotune.records import log
from aiotune.records.record import Record, TaskKey, VersionId
from aiotune.records.reducer import Reducer

Candidates = dict[VersionId, list[Trial]]


def read_candidates(path: Path, winners: Iterable[Record]) -> Candidates:
    """What a condition chooses from in each winner's version: its front, or its working trials."""
    found = {winner.task_key.version: [winner.trial] for winner in winners}
    records = log.read(path, lambda _: None) if found else ()  # Whoever found them has warned.
    reducer = Reducer(record for record in records if record.task_key.version in found)
    return {
        key: ((v := reducer.versions.get(key)) and v.candidates()) or alone
        for key, alone in found.items()
    }


def read_fronts(path: Path, winners: Iterable[Record]) -> Candidates:
    """The fronts of those winners whose tasks have several objectives."""
    return read_candidates(path, (winner for winner in winners if winner.task_key.objectives))


class UnknownName(InputError):
    """A condition names what a task's records do not hold."""


class Condition:
    """A `where`: expressions or functions of a trial's metrics, knobs and workload."""

    def __init__(self, where: Any) -> None:
        from aiotune.space.expression import Formula  # A program that only looks up is spared it.

        parts = where if isinstance(where, list | tuple) else [where]
        self._formulas = [Formula(part, "where") for part in parts]
        self._label = " and ".join(formula.label for formula in self._formulas)
        self._names = [name for formula in self._formulas for name in formula.names]

    def __str__(self) -> str:
        return self._label

    def choose(self, winner: Record, candidates: Candidates) -> Record:
        """The best of a winner's candidates that meets the condition.

        On a front, best means in the objectives that the condition leaves free, in their order.
        """
        key = winner.task_key
        trials = candidates[key.version]
        values = [_values(key, trial) for trial in trials]
        known = [*dict.fromkeys(name for each in values for name in each)]
        for name in (name for name in self._names if name not in known):
            raise UnknownName(
                f"{key.label}: where uses {name!r}, which is no recorded metric or knob."
                f"{did_you_mean(name, known)} There are {', '.join(known)}."
            )
        met = [trial for trial, each in zip(trials, values, strict=True) if self._holds(key, each)]
        if not met:
            what = "point of its front" if key.objectives else "working trial"
            raise InputError(f"{key.label}: no {what} meets {self}.{self._ranges(values)}")
        free = [at for at, name in enumerate(key.objectives) if name not in self._names]
        chosen = min(met, key=lambda trial: [key.losses(trial)[at] for at in free])
        return winner if chosen.config == winner.trial.config else Record(key, chosen)

    def _holds(self, key: TaskKey, values: Mapping[str, Any]) -> bool:
        if not all(name in values for name in self._names):
            return False
        try:
            verdicts = [formula(values) for formula in self._formulas]
        except ZeroDivisionError:
            return False
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{key.label}: where cannot evaluate {self}: {error}.") from error
        if any(type(verdict) is float for verdict in verdicts):
            raise InputError(f"where is a condition, such as 'ratio >= 3', not {self}.")
        return all(verdicts)

    def _ranges(self, values: Sequence[Mapping[str, Any]]) -> str:
        ranges = []
        for name in dict.fromkeys(self._names):
            numbers = [each[name] for each in values if isinstance(each.get(name), int | float)]
            if numbers:
                ranges.append(f"{name} goes from {min(numbers):.6g} to {max(numbers):.6g}")
        return f" There, {', and '.join(ranges)}." if ranges else ""


def _values(key: TaskKey, trial: Trial) -> dict[str, Any]:
    """A task with no other metric has its cost alone, under the name that a limit would use."""
    cost = {} if trial.metrics else {"time" if key.timed else "cost": trial.cost}
    return key.workload | trial.config | trial.metrics | cost
