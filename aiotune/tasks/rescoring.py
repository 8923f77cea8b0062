"""Judges recorded trials by a task's present objectives and limits, without measuring them.

A trial's metrics do not depend on the objective or the limits, so they hold for any other. Only a
metric that the user defined may have changed its meaning, which its recorded digest shows.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from aiotune.core.errors import InputError
from aiotune.core.trial import Failure, Metrics, Status, Trial
from aiotune.measure.limit_excess import excesses
from aiotune.measure.scoring import OUTPUT, OUTSIDE_LIMIT, Scoring
from aiotune.space.expression import Expression, Formula
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.knob_task import KnobTask

Definitions = Mapping[str, str]

_ONLY_IF_TIMED = "threads", "caches"  # A command has these parts only while its cost is its time.
_MAX_GUESSES, _MAX_GUESSED_LIMITS = 400, 4
# In version 0.1 a formula's failure kept no metrics, so only its message tells it from a config's.
_FORMULA_FAILURE = re.compile(
    r"is no metric or knob|not a finite number|Say which is the cost|, in <lambda>"
    r"|\A\w+Error: [^\n]*\Z"
)


class Rescorer:
    """A task's scoring, applied in the host. All but `feedback` may call the user's functions."""

    def __init__(self, task: KnobTask) -> None:
        self._task = task
        self._scoring = task._scoring

    @property
    def has_limits(self) -> bool:
        return bool(self._scoring.limits)

    def definitions(self) -> Definitions | None:
        """A digest of each metric that the user defined, with those that it reads."""
        if not self._scoring:
            return None
        return self._task._once("definitions", self._definitions)

    def _definitions(self) -> Definitions:
        meter = self._task._meter
        found = {} if meter is None else {"energy": digest(meter)}
        for name, formula in self._scoring.derived.items():
            if name in self._own_names:
                read = [found[other] for other in formula.names if other in found]
                found[name] = digest((formula.source, read))
        return found

    def as_measured_now(
        self, then: Mapping[str, str], maximize: bool, now: Mapping[str, str]
    ) -> dict[str, str]:
        """The fingerprint `then`, with each part that differs only by scoring as it is `now`."""
        shared = {"metrics"}
        if "options" in then and then["options"] == self._task._options_digest(maximize):
            shared.add("options")
        if self._task.noisy or "threads" not in now:  # Otherwise it may have run beside others.
            shared.update(part for part in _ONLY_IF_TIMED if (part in then) != (part in now))
        kept = {part: value for part, value in then.items() if part not in shared}
        return kept | {part: now[part] for part in shared if part in now}

    def released_definitions(
        self, recorded: str, maximize: bool, trials: Collection[Trial]
    ) -> Definitions:
        """What the metrics meant in records of version 0.1, whose scoring has the one digest.

        If today's metrics give that digest with some likely objective and limits, they are the
        same. If not, each name that the user defines today may have meant something else.
        """
        now = self.definitions() or {}
        extras = self._task._scoring_extras(maximize)
        guesses = itertools.islice(self._likely_scorings(trials), _MAX_GUESSES if now else 0)

        def find() -> bool:
            return any(digest(guess.identity(*extras)) == recorded for guess in guesses)

        return now if self._task._once(("released", recorded), find) else dict.fromkeys(now, "")

    def _likely_scorings(self, trials: Collection[Trial]) -> Iterator[Scoring]:
        """The errors name the limits that were broken, and the objective is often a metric."""
        scoring = self._scoring
        causes = {(trial.error or "").partition("\n")[0] for trial in trials}
        broken = [text.removeprefix(OUTSIDE_LIMIT) for text in causes if OUTSIDE_LIMIT in text]
        limits = {limit.label: limit for limit in (*_formulas(sorted(broken)), *scoring.limits)}
        names = sorted({name for trial in trials for name in trial.metrics})
        objectives = [scoring.objective, None, *_formulas(names)]
        for count in range(_MAX_GUESSED_LIMITS + 1):
            for chosen in itertools.permutations(limits.values(), count):
                for objective in objectives:
                    yield Scoring(objective, chosen, scoring.derived)

    def rescore(self, trial: Trial, definitions: Definitions, *, checked: bool) -> Trial | None:
        """What a trial would have been under this scoring. None if it must be measured for that.

        `definitions` are those that it was measured under, and `checked` whether its outputs were.
        """
        if trial.cost is None and not trial.metrics:
            is_doubtful = trial.status is Status.RUN_ERROR and _FORMULA_FAILURE.search(
                trial.error or ""
            )
            return None if is_doubtful else trial
        task = self._task
        recorded = trial.metrics or {task._cost_metric(()): trial.cost or 0.0}
        try:
            if (metrics := self._metrics(trial, recorded, definitions)) is None:
                return None
            main = task._cost_metric([name for name in metrics if name not in self._own_names])
            if self._scoring.objective is None and main not in metrics:
                return None
            cost = self._scoring.cost(trial.config, metrics, main)
            self._scoring.enforce(trial.config, metrics)
        except Failure as failure:
            return dataclasses.replace(failure.as_trial(trial.config), seconds=trial.seconds)
        is_plain = not self._scoring and (task.timed or metrics.keys() == {task._cost_metric(())})
        rescored = dataclasses.replace(
            trial,
            status=Status.OK,
            cost=cost,
            error=None,
            samples=max(trial.samples, 1),
            checked=trial.checked or (trial.cost is None and (checked or task._has_answer)),
            metrics={} if is_plain else metrics,
        )
        # A curve and a spread are those of the old cost.
        return (
            rescored if cost == trial.cost else dataclasses.replace(rescored, curve=[], spread=None)
        )

    @property
    def _own_names(self) -> list[str]:
        """The metrics that the user defined, without those that only ask for a measurement."""
        return [
            name
            for name, formula in self._scoring.derived.items()
            if formula.names != [name] or formula.label != name
        ]

    def _metrics(self, trial: Trial, recorded: Metrics, then: Definitions) -> Metrics | None:
        """The metrics that still hold, and those that follow from them. None if one is lacking."""
        now, scoring = self.definitions() or {}, self._scoring
        metrics = {
            name: value
            for name, value in recorded.items()
            if then.get(name) == now.get(name) or (name not in then and name in scoring.derived)
        }
        for name, formula in scoring.derived.items():
            if name in metrics and then.get(name) == now.get(name):
                continue
            if OUTPUT in formula.names or not _can_read(formula, trial, metrics):
                return None
            metrics = Scoring(derived={name: formula}).derive(trial.config, metrics, None)
        rest = scoring.formulas[len(scoring.derived) :]
        return metrics if all(_can_read(formula, trial, metrics) for formula in rest) else None

    def feedback(self, trial: Trial) -> tuple[float | None, list[float]]:
        """The cost of a trial, even of one outside a limit if that is known; and its excesses."""
        gaps = excesses(self._scoring.limits, trial) if self._scoring.limits else []
        objective, cost = self._scoring.objective, trial.cost
        if cost is None and gaps and (not objective or isinstance(objective.source, Expression)):
            reported = [name for name in trial.metrics if name not in self._own_names]
            with contextlib.suppress(Failure, KeyError):
                main = self._task._cost_metric(reported)
                cost = self._scoring.cost(trial.config, trial.metrics, main)
        return cost, gaps


def _can_read(formula: Formula, trial: Trial, metrics: Metrics) -> bool:
    return all(name in metrics or name in trial.config for name in formula.names)


def _formulas(texts: Iterable[str]) -> Iterator[Formula]:
    """A formula for each text that is an expression. A function's label is not one."""
    for text in texts:
        with contextlib.suppress(InputError):
            yield Formula(text, "")
