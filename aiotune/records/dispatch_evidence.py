"""What trials and constraints say of each candidate variant on each tuned workload."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Status, Trial
from aiotune.records.dispatch_rule import Valid, Workload, holds
from aiotune.records.dispatch_tables import Table, nothing_worked
from aiotune.records.dispatch_trees import Floats, extreme_workloads, made_up_workloads
from aiotune.records.record import loss_of
from aiotune.search.surrogate.workload_model import Row, regrets
from aiotune.space.expression import Expression

Flags = NDArray[np.bool_]

_MAX_PAIRS = 30_000  # The model estimates every candidate on every workload, and that takes time.
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 40, 400
_NEAR_BEST = 0.1  # The regret at which a trial counts 1/e towards making its config a candidate.
_PROBES = 32


class Evidence:
    """Arrays here are indexed by workload, then by candidate."""

    def __init__(self, tables: Sequence[Table], valid: Valid | None) -> None:
        # The order of the tables must not bear on the result.
        self.order = sorted(range(len(tables)), key=lambda at: _sort_key(tables[at][0].workload))
        tables = [tables[at] for at in self.order]
        self.keys = [key for key, _ in tables]
        self.workloads = [key.workload for key in self.keys]
        self.weights = np.array([key.weight for key in self.keys], float)
        self._check_keys()
        texts = [key.constraints for key in self.keys]
        self.constraints = None
        if None not in texts:
            self.constraints = tuple(dict.fromkeys(text for own in texts for text in own or ()))
        self._expressions = {text: Expression(text) for own in {*texts} for text in own or ()}
        self._valid = valid
        self._trials: list[dict[str, Trial]] = [{} for _ in tables]
        for at, (_, trials) in enumerate(tables):
            for trial in trials:
                self._store(at, trial)
        self.configs = self._candidates()
        self._columns = {canonical(config): at for at, config in enumerate(self.configs)}
        self.allowed = np.vstack([self._allowed_at(at) for at in range(len(tables))])
        self._tabulate()

    def add(self, results: Sequence[tuple[int, Trial]]) -> None:
        for at, trial in results:
            self._store(at, trial)
        self._tabulate()

    def rows(self, among: Sequence[int]) -> list[Row]:
        """The model's rows for some workloads, which are numbered as they come in `among`."""
        return [
            (number, trial.config, self._loss(at, trial))
            for number, at in enumerate(among)
            for _, trial in sorted(self._trials[at].items())
        ]

    def allowed_on(self, workloads: Sequence[Workload], configs: Sequence[Config]) -> Flags:
        """Which configs the constraints allow on workloads that were not tuned."""
        if self.constraints is not None:
            return self._satisfied(self.constraints, workloads, configs)
        allowed = np.ones((len(workloads), len(configs)), bool)
        if self._valid is not None:
            for row, column in np.ndindex(*allowed.shape):
                try:
                    allowed[row, column] = self._valid(configs[column], workloads[row])
                except InputError:  # A made-up workload may make no sense to the task.
                    allowed[row, column] = False
        return allowed

    def _check_keys(self) -> None:
        if not self.keys:
            raise InputError("A dispatcher needs at least one tuned workload.")
        first = self.keys[0]
        for key in self.keys:
            if key.workload.keys() != first.workload.keys():
                raise InputError(
                    f"The workloads of {first.name} have unlike keys: "
                    f"({show(first.workload)}) and ({show(key.workload)})."
                )
        for earlier, later in zip(self.keys, self.keys[1:], strict=False):
            if earlier.task == later.task:
                raise InputError(f"{later.label} is given twice.")

    def _store(self, at: int, trial: Trial) -> None:
        earlier = self._trials[at].get(text := canonical(trial.config))
        if earlier is None or earlier.status is not Status.WRONG_ANSWER:
            self._trials[at][text] = trial

    def _loss(self, at: int, trial: Trial) -> float | None:
        return loss_of(trial, maximize=self.keys[at].maximize)

    def _regrets(self) -> list[tuple[int, str, Trial, float]]:
        """Each trial, with its workload, its config's text, and its regret, or NaN if it failed."""
        found = [(at, *pair) for at, trials in enumerate(self._trials) for pair in trials.items()]
        groups = np.array([at for at, _, _ in found], np.intp)
        values = regrets(groups, np.array([self._loss(at, t) for at, _, t in found], float))
        return [(*entry, value) for entry, value in zip(found, values.tolist(), strict=True)]

    def _candidates(self) -> list[Config]:
        """The configs that were most often near the best, and those that serve most widely."""
        configs: dict[str, Config] = {}
        scores: dict[str, float] = {}
        passes = Counter[str]()
        winners: dict[int, str] = {}
        for at, text, trial, regret in self._regrets():
            if not math.isnan(regret):  # A config that is stopped everywhere may serve all best.
                configs[text] = trial.config
                passes[text] += trial.cost is not None
                share = self.keys[at].weight * math.exp(-regret / _NEAR_BEST)
                scores[text] = scores.get(text, 0) + share
                if regret == 0:
                    winners[at] = text
        if not passes.total():
            raise nothing_worked(self.keys[0].name)
        ranked = sorted(sorted(configs), key=scores.__getitem__, reverse=True)
        count = max(_FEWEST_CANDIDATES, min(_MAX_PAIRS // len(self.keys), _MOST_CANDIDATES))
        probes = extreme_workloads(self.workloads)
        probes += made_up_workloads(self.workloads, self.weights, _PROBES)
        reach = self.allowed_on(probes, [configs[text] for text in ranked]).sum(axis=0)
        self._reach = dict(zip(ranked, reach.tolist(), strict=True))
        kept = set(ranked[:count])
        for widest in (self._reach, passes):
            kept.update(sorted(ranked, key=widest.__getitem__, reverse=True)[: count // 4])
        left_out = (text for at, text in winners.items() if kept.isdisjoint(self._trials[at]))
        kept.update([*left_out][: count // 4])
        return [configs[text] for text in ranked if text in kept]

    def _allowed_at(self, at: int) -> Flags:
        workload, constraints = self.workloads[at], self.keys[at].constraints
        if self._valid is not None:
            return np.array([self._valid(config, workload) for config in self.configs], bool)
        if constraints is None:  # Only a trial can show that a config is allowed.
            return np.array([text in self._trials[at] for text in self._columns], bool)
        return self._satisfied(constraints, [workload], self.configs).ravel()

    def _satisfied(
        self, constraints: Sequence[str], workloads: Sequence[Workload], configs: Sequence[Config]
    ) -> Flags:
        allowed = np.ones((len(workloads), len(configs)), bool)
        for expression in map(self._expressions.__getitem__, constraints):
            entries, rows = _distinct(workloads, expression.names)
            knobs, columns = _distinct(configs, expression.names)
            verdicts = [[_is_true(expression, one | other) for other in knobs] for one in entries]
            allowed &= np.array(verdicts, bool)[np.ix_(rows, columns)]
        return allowed

    def _tabulate(self) -> None:
        shape = self.allowed.shape
        self.regret: Floats = np.full(shape, np.nan)
        """log(cost / the workload's best cost), or NaN for a pair that has not passed."""
        self.default_regret: Floats = np.full(shape[0], np.nan)
        self.works = np.zeros(shape[0], bool)
        """Whether any config has passed on a workload."""
        self.failed = np.zeros(shape, bool)
        self.faulted = np.zeros(shape, bool)
        """Whether a pair that the constraints allow has failed, other than by being slow."""
        defaults = [canonical(key.default) for key in self.keys]
        signs, has_faults = set(), np.zeros(shape[0], bool)
        for at, text, trial, regret in self._regrets():
            is_fault = trial.failed and trial.status is not Status.TIMEOUT
            has_faults[at] |= is_fault
            if trial.cost is not None:
                self.works[at] = True
                signs.add(trial.cost > 0)
            if text == defaults[at]:
                self.default_regret[at] = regret
            if (column := self._columns.get(text)) is not None:
                has_passed = trial.cost is not None and self.allowed[at, column]
                self.regret[at, column] = regret if has_passed else np.nan
                self.failed[at, column] = trial.failed
                self.faulted[at, column] = is_fault and self.allowed[at, column]
        self.broken = has_faults & ~self.works
        """Whether a workload has only failed, so that no untried config is trusted there."""
        self.has_ratios = signs == {True}
        """Whether costs are positive, so that one can be stated as a share of another."""
        self.reach = np.array([self._reach[text] for text in self._columns])
        """On how many of some made-up and extreme workloads each candidate is allowed."""


def _sort_key(workload: Workload) -> list[tuple[float, str]]:
    return [
        (value if isinstance(value, int | float) else 0, canonical(value))
        for _, value in sorted(workload.items())
    ]


def _distinct(
    dicts: Sequence[dict[str, Any]], names: Sequence[str]
) -> tuple[list[dict[str, Any]], list[int]]:
    """The distinct parts of dicts that have these names, and the index of each dict's part."""
    parts: dict[str, tuple[int, dict[str, Any]]] = {}
    indices = []
    for values in dicts:
        part = {name: values[name] for name in names if name in values}
        indices.append(parts.setdefault(repr(part), (len(parts), part))[0])
    return [part for _, part in parts.values()], indices


def _is_true(constraint: Expression, values: dict[str, Any]) -> bool:
    try:
        return holds(constraint, values)
    except InputError:
        return False
