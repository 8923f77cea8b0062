"""Fits a dispatcher to the trials of one task's workloads. All of this blocks.

1. The cost model estimates each candidate on each tuned workload where it was not timed.
2. `select_variants` picks the variants, and each workload's best variant is checked there.
3. The model is distilled into trees. Tuned workloads that they would misdirect get exact entries.
4. Steps 1 to 3 are repeated without a fold of the workloads, to find the loss on unseen ones.
"""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from aiotune.core.errors import InputError, require_count
from aiotune.core.jsonvalue import Config, show
from aiotune.core.trial import KEEPS_STATE, Trial
from aiotune.records.dispatch import Dispatch, Loss
from aiotune.records.dispatch_evidence import Evidence
from aiotune.records.dispatch_rule import Rule, Valid, Workload, is_number
from aiotune.records.dispatch_tables import Table
from aiotune.records.dispatch_trees import LARGEST_GAP, Floats, fit_trees, made_up_workloads
from aiotune.search.surrogate.workload_model import WorkloadModel
from aiotune.search.variants import select_variants

Measure = Callable[[list[tuple[Workload, Config]]], Sequence[Trial]]

DEFAULT_VARIANTS, MAX_VARIANTS = 6, 256

_MADE_UP, _MADE_UP_IN_A_FOLD = 3000, 500
_MADE_UP_WEIGHT = 4  # That of all made-up workloads, where the tuned ones together weigh 1.
_FOLDS, _FEWEST_FOLDS, _ENOUGH_HELD_OUT = 5, 3, 100
_SELECTIONS = 3  # How often the variants are selected, with checks in between.
_UNMEASURED = 0.01  # Added to an estimated regret, so that an equal measured one is preferred.
_TIMING_NOISE = 0.01  # An exact entry must save more than this.
_OUTWEIGHS = 100.0  # A regret that outweighs all real ones.
_LAST_RESORT = 100_000  # A penalty that outweighs those of the fitted trees.
_MOST_STEPS = 8
_WORTH_A_WARNING = 0.1
_WORSE_THAN_DEFAULT = 0.05  # A smaller loss is within the error of its estimate.

_logger = logging.getLogger("aiotune")
_fitting = threading.Lock()  # Two fits at once would restore each other's limit of BLAS threads.


@dataclass(frozen=True)
class Served:
    """How a dispatcher serves one tuned workload."""

    workload: Workload
    variant: int | None
    loss: float | None
    """Against the workload's best known config. It is an estimate unless `checked`."""
    checked: bool


@dataclass(frozen=True)
class Step:
    """What one number of variants achieves."""

    count: int
    configs: list[Config]
    served: list[Served]
    """In the order of the tables."""
    tuned: Loss
    unseen: Loss


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The matrices are small, and on a busy machine more threads take ten times as long."""
    with _fitting, threadpool_limits(1, "blas"):
        yield


def fit_dispatch(
    tables: Sequence[Table],
    variants: int = DEFAULT_VARIANTS,
    *,
    valid: Valid | None = None,
    measure: Measure | None = None,
) -> Dispatch:
    """`valid` overrides the recorded constraints. `measure` gives a trial for each pair."""
    require_count("variants", variants, 1)
    if variants > MAX_VARIANTS:
        raise InputError(f"variants can be at most {MAX_VARIANTS}, not {variants}.")
    seen = [trial for _, trials in tables for trial in trials]

    def check(pairs: list[tuple[Workload, Config]]) -> Sequence[Trial]:
        assert measure is not None
        seen.extend(trials := measure(pairs))
        return trials

    with _one_blas_thread():
        fit = _Fit(Evidence(tables, valid))
    chosen = fit.select(variants) if measure is None else fit.select_and_check(variants, check)
    with _one_blas_thread():
        dispatch = fit.dispatch(chosen, fit.unseen_loss(variants), valid)
    # Once state is found, no later config shares a library, so none can be cleared of it.
    dispatch.keeps_state = any(KEEPS_STATE in (trial.warning or "") for trial in seen)
    advice = (
        "Tune for longer, or call dispatch() on a run's result, which measures what is missing."
    )
    if dispatch.unchecked:
        _logger.warning(
            "%s: no variant has been run on %d of its %d tuned workloads, such as (%s). %s",
            *(dispatch.name, len(dispatch.unchecked), len(tables), show(dispatch.unchecked[0])),
            advice,
        )
    elif measure is None and (price := fit.price_of_checks(chosen, variants)) > _WORTH_A_WARNING:
        _logger.warning(
            "%s: a tuned workload gets only a variant that has passed there. Others would cost "
            "about %.0f%% less, but were not run everywhere. %s",
            *(dispatch.name, 100 * price / (1 + price), advice),
        )
    if (excess := dispatch.loss.against_default or 0.0) > _WORSE_THAN_DEFAULT:
        _logger.warning(
            "%s: on unseen workloads its variants are expected to cost %.0f%% more than the "
            "default. Tune more workloads that are like those, or keep the default for them.",
            *(dispatch.name, 100 * excess),
        )
    return dispatch


@_one_blas_thread()
def summarise(tables: Sequence[Table]) -> list[Step]:
    """The variants that `fit_dispatch` picks without `measure`: one, two, and on while more gain.

    A workload is shown with its best variant. A rule may give another that is within 1% of it.
    """
    fit = _Fit(Evidence(tables, None))
    steps = []
    for count in range(1, _MOST_STEPS + 1):
        if len(chosen := fit.select(count)) < count:
            break
        configs = [fit.evidence.configs[column] for column in chosen]
        losses = fit.tuned_loss(chosen), fit.unseen_loss(count)
        steps.append(Step(count, configs, fit.served(chosen), *losses))
    return steps


class _Fit:
    """A fit to the workloads in `among`, by default all. Its arrays have a row for each of them."""

    def __init__(self, evidence: Evidence, among: NDArray[np.intp] | None = None) -> None:
        self.evidence = evidence
        self._among = np.arange(len(evidence.keys)) if among is None else among
        self._made_up_count = _MADE_UP if among is None else _MADE_UP_IN_A_FOLD
        self._workloads = [evidence.workloads[at] for at in self._among]
        self._weights = evidence.weights[self._among] / evidence.weights[self._among].sum()
        self._learn()

    def _learn(self) -> None:
        evidence, among = self.evidence, self._among
        self._model = WorkloadModel(0)
        self._model.fit(self._workloads, evidence.rows(among.tolist()))
        self._predicted = self._model.predict(self._workloads, evidence.configs)
        self._read_evidence()

    def _read_evidence(self) -> None:
        evidence, among = self.evidence, self._among
        self._passed = ~np.isnan(evidence.regret[among])
        estimated = np.maximum(self._predicted, 0) + _UNMEASURED
        usable = (evidence.allowed & ~evidence.failed & ~evidence.broken[:, None])[among]
        self._regret = np.where(self._passed, evidence.regret[among], estimated)
        """Measured where it is known, and infinite where a candidate cannot serve."""
        self._regret[~usable] = np.inf
        self._suspect = np.asarray(evidence.faulted[among].any(axis=0))
        """A config that failed on one workload may fail on an unseen one too."""

    def select(self, count: int) -> list[int]:
        """Select without measuring. Variants that have passed on every workload come first."""
        return self._select_checked(count) or self._select(count)

    def _select(self, count: int, *more_rows: Floats) -> list[int]:
        rows = [self._regret, *more_rows]
        weights = [self._weights] * len(rows)
        if count > 1:
            # One more row asks for a variant to fall back on, allowed as widely as any.
            reach = np.where(self._suspect, -1, self.evidence.reach)
            rows.append(np.where(reach == reach.max(), 0, _OUTWEIGHS)[None])
            weights.append(np.ones(1))
        chosen = select_variants(np.vstack(rows), np.concatenate(weights), count)
        return chosen if np.isfinite(self._regret).any() else []

    def _select_checked(self, count: int) -> list[int]:
        """Variants of which one has passed on each workload, or none if there are no such."""
        chosen = self._select(count, np.where(self._passed, self._regret, np.inf))
        return chosen if self._have_passed(chosen) else []

    def _have_passed(self, chosen: list[int]) -> bool:
        return bool((self._passed[:, chosen].any(axis=1) == self._passed.any(axis=1)).all())

    def select_and_check(self, count: int, measure: Measure) -> list[int]:
        """Ends when each workload's best variant has passed there, or all have failed."""
        evidence, chosen, rounds = self.evidence, self._select(count), 0
        while pairs := self._to_check(chosen):
            asked = [(evidence.workloads[at], evidence.configs[column]) for at, column in pairs]
            trials = zip(pairs, asked, measure(asked), strict=True)
            evidence.add([(at, replace(t, config=config)) for (at, _), (_, config), t in trials])
            self._read_evidence()
            if (rounds := rounds + 1) < _SELECTIONS:
                chosen = self._select(count)
        if not self._have_passed(chosen):
            chosen = self._select_checked(count) or chosen
        if rounds:
            with _one_blas_thread():
                self._learn()
        return chosen

    def price_of_checks(self, chosen: list[int], count: int) -> float:
        """How much costlier the tuned workloads are for getting only variants that passed there."""
        served = self._serving_regret(chosen).min(axis=1)
        free = self._regret[:, self._select(count)].min(axis=1)
        known = np.isfinite(served) & np.isfinite(free)
        return math.expm1(self._weights[known] @ (served[known] - free[known]))

    def _to_check(self, chosen: list[int]) -> list[tuple[int, int]]:
        if not chosen:
            return []
        best = np.array(chosen)[self._regret[:, chosen].argmin(axis=1)].tolist()
        return [
            (at, column)
            for at, column in enumerate(best)
            if not self._passed[at, column] and np.isfinite(self._regret[at, column])
        ]

    def _serving_regret(self, chosen: list[int]) -> Floats:
        """As `_regret`, but only variants that passed serve a workload where there are any."""
        passed = self._passed[:, chosen]
        can_serve = passed | ~passed.any(axis=1, keepdims=True)
        return np.where(can_serve, self._regret[:, chosen], np.inf)

    @functools.cached_property
    def _made_up(self) -> list[Workload]:
        return made_up_workloads(self._workloads, self._weights, self._made_up_count)

    def _rule(self, chosen: list[int]) -> Rule:
        """A rule without exact entries."""
        evidence = self.evidence
        configs = tuple(evidence.configs[column] for column in chosen)
        keys = tuple(self._workloads[0])
        numbers = tuple(k for k in keys if all(is_number(w[k]) for w in evidence.workloads))
        trees = []
        if len(chosen) > 1:
            made_up, tuned = self._made_up, self._regret[:, chosen]
            regret = np.vstack([self._model.predict(made_up, configs), tuned])
            allowed = np.vstack([evidence.allowed_on(made_up, configs), np.isfinite(tuned)])
            # The constraints deal with forbidden variants, so their regret only has to be smooth.
            regret[len(made_up) :][np.isinf(tuned)] = self._predicted[:, chosen][np.isinf(tuned)]
            least = regret.min(axis=1, where=allowed, initial=_OUTWEIGHS, keepdims=True)
            gaps = np.clip(regret - least, 0, LARGEST_GAP)
            weights = np.concatenate(
                [np.full(len(made_up), _MADE_UP_WEIGHT / len(made_up)), self._weights]
            )
            trees = fit_trees([*made_up, *self._workloads], weights, gaps, configs)
            if self._suspect[chosen].any():
                trees.append(tuple(_LAST_RESORT * flag for flag in self._suspect[chosen].tolist()))
        return Rule(keys, numbers, configs, tuple(trees), (), evidence.constraints)

    def dispatch(self, chosen: list[int], loss: Loss, valid: Valid | None) -> Dispatch:
        first = self.evidence.keys[0]
        if not chosen:
            raise InputError(
                f"The constraints of {first.name} forbid every config that has worked."
            )
        rule, regret = self._rule(chosen), self._serving_regret(chosen)
        tolerance = _TIMING_NOISE if first.timed else 0
        exact, unchecked = [], []
        for at, workload in enumerate(self._workloads):
            best = int(regret[at].argmin()) if np.isfinite(regret[at]).any() else None
            given = _choice(rule, workload)
            if given is None or best is None:
                needs_entry = given != best or rule.constraints is None
            else:
                needs_entry = regret[at, given] > regret[at, best] + tolerance
            if needs_entry:
                exact.append((workload, best))
            if best is not None and not self._passed[at, chosen[best]]:
                unchecked.append(workload)
        rule = replace(rule, exact=tuple(exact))
        valid = valid if rule.constraints is None else None  # It may hold a task's arguments.
        tasks = [self.evidence.keys[at] for at in np.argsort(self.evidence.order)]
        return Dispatch(
            first.name, rule, loss, first.device, unchecked=unchecked, tasks=tasks, valid=valid
        )

    def served(self, chosen: list[int]) -> list[Served]:
        regret, found = self._serving_regret(chosen), []
        for at in np.argsort(self.evidence.order).tolist():
            workload, variant = self._workloads[at], int(regret[at].argmin())
            if np.isinf(least := regret[at, variant]):
                found.append(Served(workload, None, None, checked=False))
            else:
                loss = math.expm1(least) if self.evidence.has_ratios else None
                found.append(
                    Served(workload, variant, loss, bool(self._passed[at, chosen[variant]]))
                )
        return found

    def tuned_loss(self, chosen: list[int]) -> Loss:
        return self._loss(self._serving_regret(chosen).min(axis=1, initial=np.inf))

    def unseen_loss(self, count: int) -> Loss:
        """A held-out workload judges its variant by a trial, or else by the full model."""
        regret = np.full(len(self._workloads), np.inf)
        for held_out, fold in self._folds:
            if chosen := fold.select(count):
                rule = fold._rule(chosen)
                for at in held_out.tolist():
                    ranked = (chosen[variant] for variant in rule.ranking(self._workloads[at]))
                    usable = (c for c in ranked if np.isfinite(self._regret[at, c]))
                    if (column := next(usable, None)) is not None:
                        regret[at] = self._regret[at, column]
        return self._loss(regret)

    @functools.cached_property
    def _folds(self) -> list[tuple[NDArray[np.intp], "_Fit"]]:
        """Some workloads, and a fit without them. Large tasks need no more than a fold or two."""
        working = np.random.default_rng(0).permutation(np.flatnonzero(self.evidence.works))
        if len(working) < _FEWEST_FOLDS or not self.evidence.has_ratios:
            return []
        parts = np.array_split(working, min(_FOLDS, len(working)))
        return [
            (part, _Fit(self.evidence, among=among))
            for part in parts[: math.ceil(_ENOUGH_HELD_OUT / len(parts[0]))]
            for among in [np.setdiff1d(working, part)]
        ]

    def _loss(self, regret: Floats) -> Loss:
        def mean(logs: Floats) -> float | None:
            known = np.isfinite(logs)
            if not known.any() or not self.evidence.has_ratios:
                return None
            return math.expm1(np.average(logs[known], weights=self._weights[known]))

        return Loss(mean(regret), mean(regret - self.evidence.default_regret))


def _choice(rule: Rule, workload: Workload) -> int | None:
    try:
        return rule.choose("", workload)
    except InputError:
        return None
