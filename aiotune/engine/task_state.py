"""The truth about one task in one run: what has been tried, and what leads."""

import dataclasses
import hashlib
from collections import deque

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import RaceStats, Status, Trial, cause_of
from aiotune.engine.race.drift import Drift
from aiotune.records.record import TaskKey
from aiotune.tasks.task import Plan, Task

_RECENT = 8
_LEAST_SECONDS = 0.002
"""Below this a trial's time is mostly the engine's, and noise."""
_LEAST_SAMPLE_SECONDS = 0.001
_ENERGY_SECONDS = 0.15


class TaskState:
    def __init__(self, task: Task, plan: Plan, subject: TaskKey, limits: tuple[float, ...]) -> None:
        self.task = task
        self.plan = plan
        self.subject = subject
        self.limits = limits
        """On a candidate's build time, run time and memory."""
        self.trials: list[Trial] = []
        self.pending: dict[str, Config] = {}
        self.best: Trial | None = None
        """By the search's own measurements."""
        self.leader: Trial | None = None
        """`best`; or the winner of a race, until the search finds a new best."""
        self.verdict: RaceStats | None = None
        self.drift = Drift()
        self.hints: list[list[tuple[Config, float | None]]] = []
        """The losses of like tasks, which guide the search."""
        self.default: Trial | None = None
        self.measured = 0
        self.since_best = 0
        self.seconds = 0.0
        self.seconds_at_best = 0.0
        self.recent: deque[tuple[float, float]] = deque(maxlen=_RECENT)
        """After each of the latest trials: the seconds spent so far, and the best cost."""
        self.alike_failures = 0
        """How many trials have failed, while all have and for one reason."""
        self.exhausted = False
        self.baseline_failure: Trial | None = None
        self.owes_winner = False
        """Whether the records' leader has left the space, and nothing has yet taken its place."""
        self._known: set[str] = set()
        self._levels: dict[int, float] = {}
        """How slow the machine was for each trial, by its id."""
        self._default_key = canonical(task.default)
        self._causes: set[tuple[Status, str]] = set()

    @property
    def started(self) -> int:
        return len(self.trials) + len(self.pending)

    @property
    def needs_default(self) -> bool:
        return self.task.default is not None and self.default is None

    @property
    def leader_config(self) -> Config | None:
        return None if self.leader is None else self.leader.config

    @property
    def is_confirmed(self) -> bool:
        return self.verdict is not None and self.verdict.among == self.working_digest()

    def working(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.cost is not None]

    def working_digest(self) -> str:
        keys = sorted(canonical(trial.config) for trial in self.working())
        return hashlib.sha256("".join([self._default_key, *keys]).encode()).hexdigest()[:16]

    def twins(self, trial: Trial) -> list[Trial]:
        """The other configs that built to the same binary."""
        alike = [one for one in self.trials if one.cost == trial.cost and one is not trial]
        return [one for one in alike if not (one.samples and trial.samples)]

    def sample_seconds(self, trial: Trial) -> float:
        """About how long one more sample of it would take."""
        seconds = trial.cost if self.task.timed else trial.seconds / max(trial.samples, 1)
        if self.task.measures_time and not self.task.timed:
            seconds = trial.metrics.get("time", 0.0) + _ENERGY_SECONDS * ("energy" in trial.metrics)
        return max(seconds or 0.0, _LEAST_SAMPLE_SECONDS)

    def cost_to_beat(self) -> float | None:
        """The best as it is now: against its lucky first cost, any rival would seem far behind."""
        if self.best is not None and self.best.config == self.drift.witness and self.task.timed:
            return max(self.best.cost or 0.0, self.drift.latest or 0.0)
        return self.best_cost()

    def best_cost(self) -> float | None:
        return None if self.best is None else self.best.cost

    def loss(self, trial: Trial) -> float | None:
        return -trial.cost if trial.cost is not None and self.task.maximize else trial.cost

    def levelled_loss(self, trial: Trial) -> float | None:
        loss = self.loss(trial)
        return None if loss is None else loss / self._levels.get(id(trial), 1.0)

    def knows(self, key: str) -> bool:
        return key in self._known

    def claim(self, config: Config) -> str | None:
        """Mark a config as under way, and return its key. None if it was claimed before."""
        key = canonical(config)
        if key in self._known:
            return None
        self._known.add(key)
        self.pending[key] = config
        return key

    def restore(self, key: str, trial: Trial, *, same_space: bool = True) -> None:
        """Take in a trial. One from another space says nothing of when to stop in this one."""
        self._known.add(key)
        self.trials.append(trial)
        self.since_best += same_space
        self.seconds += max(trial.seconds, _LEAST_SECONDS)
        if key == self._default_key:
            self.default = trial
        if self.subject.prefers(trial, self.best):
            self.best, self.since_best, self.alike_failures = trial, 0, 0
            self.leader, self.verdict, self.seconds_at_best = trial, None, self.seconds
        elif self.best is None and same_space and trial.status is not Status.INVALID:
            self._causes.add(cause_of(trial))
            self.alike_failures = self.alike_failures + 1 if len(self._causes) == 1 else 0
        if (cost := self.best_cost()) is not None:
            self.recent.append((self.seconds, cost))

    def settle(self, key: str, trial: Trial) -> None:
        """Take in the outcome of a claimed config."""
        del self.pending[key]
        self.measured += 1
        self.restore(key, trial)
        if self.drift.level != 1:
            self._levels[id(trial)] = self.drift.level

    def crown(self, winner: Trial, verdict: RaceStats) -> None:
        self.leader, self.verdict = winner, verdict

    def retract(self, trial: Trial, failure: Trial) -> list[Trial]:
        """Replace a trial that seemed to work, and its twins, with failures. Returns those."""
        gone = [trial, *self.twins(trial)]
        failures = {
            id(one): dataclasses.replace(failure, config=one.config, seconds=one.seconds)
            for one in gone
        }
        self.trials[:] = [failures.get(id(one), one) for one in self.trials]
        self.default = failures.get(id(self.default), self.default)
        self.best = min(self.working(), key=lambda one: self.loss(one) or 0.0, default=None)
        self.leader, self.verdict = self.best, None
        return list(failures.values())
