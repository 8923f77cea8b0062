"""The truth about one task in one run: what has been tried, and what leads."""

import copy
from collections import deque

from aiotune.engine.result import TaskResult
from aiotune.jsonvalue import Config, canonical
from aiotune.records.record import Subject
from aiotune.tasks.task import Plan, Task
from aiotune.trial import Status, Trial, cause_of

_RECENT = 8
_LEAST_SECONDS = 0.002
"""Below this a trial's time is mostly the engine's, and noise."""


class Ledger:
    def __init__(self, task: Task, plan: Plan, subject: Subject) -> None:
        self.task = task
        self.plan = plan
        self.subject = subject
        self.trials: list[Trial] = []
        self.pending: dict[str, Config] = {}
        self.best: Trial | None = None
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
        self._default_key = canonical(task.default)
        self._causes: set[tuple[Status, str]] = set()

    @property
    def started(self) -> int:
        return len(self.trials) + len(self.pending)

    @property
    def needs_default(self) -> bool:
        return self.task.default is not None and self.default is None

    def best_cost(self) -> float | None:
        return None if self.best is None else self.best.cost

    def loss(self, trial: Trial) -> float | None:
        return -trial.cost if trial.cost is not None and self.task.maximize else trial.cost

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
            self.seconds_at_best = self.seconds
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

    def result(self, error: str | None) -> TaskResult:
        best, cost = self.best, self.best_cost()
        default_cost = None if self.default is None else self.default.cost
        by_default = self.plan.baseline is not None and self.plan.baseline == self.task.default
        check = "default" if by_default else "reference"
        return TaskResult(
            self.task.name,
            self.task.workload,
            config=None if best is None else copy.deepcopy(best.config),
            cost=cost,
            speedup=default_cost / cost if self.task.timed and cost and default_cost else None,
            check=check if best is not None and best.checked else "unchecked",
            default_cost=default_cost,
            error=error,
            trials=self.trials,
        )
