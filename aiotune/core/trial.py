"""The outcome of one candidate (`Trial`), and of the race between a task's finalists."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from aiotune.core.jsonvalue import Config

Metrics = dict[str, float]

MAX_FINALISTS = 20  # The most trials that are raced, and so whose builds a runner keeps.
MAX_LEADERS = 5  # How many of the best trials a candidate is compared with, to stop it early.

ONE_INPUT_ONLY = "it was checked on one input only"
"""Starts the warning of a trial that had no second input."""

KEEPS_STATE = "the kernel keeps state from one workload to the next"
"""Starts the warning of a trial that had a copy of its library to itself for that reason."""


class Status(StrEnum):
    """How a candidate ended. Each member equals its string."""

    OK = "ok"
    INVALID = "invalid"
    BUILD_ERROR = "build_error"
    RUN_ERROR = "run_error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    WRONG_ANSWER = "wrong_answer"
    STOPPED = "stopped"
    """A generator was closed before its end, since it could not win. That is no failure."""

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, slots=True)
class Trial:
    """One config and what became of it. A failure has an `error` and no `cost`."""

    config: Config
    status: Status
    cost: float | None = None
    """Seconds per call, or the number that an `Objective` returned."""
    error: str | None = None
    """The first line names the cause; any others give detail."""
    samples: int = 0
    """How many measurements stand behind `cost`. Zero if an identical binary supplied it."""
    checked: bool = False
    """Whether its outputs were compared with expected ones."""
    seconds: float = 0.0
    """The time that it took in workers. Time in a pool is divided by the pool's size."""
    metrics: Metrics = field(default_factory=dict)
    """Every number that was measured, if the task has more than one."""
    warning: str | None = None
    """Reasons to doubt a trial that worked, one on each line."""
    curve: list[list[float]] = field(default_factory=list)
    """A generator's costs, as `[step, cost]`: the first twenty, ever fewer after, and the last."""
    estimate: float | None = None
    """The cost that a stopped trial was heading for, which the search is told."""
    spread: float | None = None
    """The standard deviation of its samples, if they are a noisy value and at least three."""
    around_seconds: float = 0.0
    """The part of `seconds` that went on set-up and teardown."""

    @property
    def failed(self) -> bool:
        return self.status not in (Status.OK, Status.STOPPED)


def median_metrics(calls: list[Metrics]) -> Metrics:
    import statistics  # Build and search workers have no use for it.

    names = dict.fromkeys(name for metrics in calls for name in metrics)
    return {name: statistics.median(call[name] for call in calls if name in call) for name in names}


class Failure(Exception):
    """Carries a failed candidate's status up to the place where it becomes a `Trial`."""

    def __init__(self, status: Status, message: str, metrics: Metrics | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.metrics = metrics or {}

    def as_trial(self, config: Config) -> Trial:
        return Trial(config, self.status, error=str(self), metrics=self.metrics)


def exceeded_a_limit(trial: Trial) -> bool:
    """Whether the candidate was stopped for exceeding its time limit or its memory limit."""
    cause = (trial.error or "").partition("\n")[0]
    return trial.status is Status.TIMEOUT or cause.endswith("the limit set by memory_limit")


_NUMBER = re.compile(r"(?<![\w.:])(0x[0-9a-f]+|[-+]?\d+(\.\d+)?(e[-+]?\d+)?|nan|-?inf)\b")


def cause_of(trial: Trial) -> tuple[Status, str]:
    """A key shared by failures that have one reason, though their numbers differ."""
    return trial.status, _NUMBER.sub("#", (trial.error or "").partition("\n")[0])


class Lead(NamedTuple):
    """A winner's and the default's times, sampled in pairs, for `aiotune check` to compare with."""

    cost: float
    default_cost: float
    error: float
    """The standard error of the logarithm of their ratio."""

    @classmethod
    def of(cls, numbers: Any) -> "Lead":
        lead = cls(*map(float, numbers))
        if not (min(lead[:2]) > 0 and lead.error >= 0):
            raise ValueError("its 'lead' is wrong")
        return lead


@dataclass(frozen=True)
class RaceStats:
    """What the race between a task's finalists showed. The field names are keys in records."""

    interval: tuple[float, float]
    """A 95% confidence interval of the winner's cost."""
    tied: list[Config]
    """The finalists that could not be told from the winner."""
    default_cost: float | None
    """The cost of the task's default config, if that was raced."""
    speedup_interval: tuple[float, float] | None
    """A confidence interval of the winner's speedup over the default."""
    drift: float | None
    among: str
    """A digest of the working configs that the finalists were chosen from."""
    led: Config
    """The best config of the search. A run that knew of a better one overrides this race."""
    lead: Lead | None = None
