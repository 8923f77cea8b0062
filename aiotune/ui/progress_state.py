"""The state of a run, as its events tell it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial
from aiotune.engine.events import Event, RaceFinished, RaceStarted, RunStarted, TrialFinished
from aiotune.engine.options import Options
from aiotune.tasks.task import Task
from aiotune.ui import text

_COUNTABLE = 10**6


@dataclass
class Row:
    task: Task
    device: str = ""
    """Empty while its task is tuned on one model of device."""
    trials: int = 0
    failures: int = 0
    latest: Trial | None = None
    best: float | None = None
    config: Config | None = None
    """The best's, if this run measured it."""
    stage: str = ""
    """How its race stands."""

    @property
    def label(self) -> str:
        return text.on_device(self.task.name, self.device)

    def score(self, cost: float | None) -> str:
        if cost is None:
            return "-"
        return text.score(cost, timed=self.task.timed, flops=self.task.flops)


class ProgressState:
    def __init__(self, tasks: Sequence[Task], options: Options) -> None:
        self.rows = {task.name: Row(task) for task in tasks}
        self._devices: dict[str, str] = {}
        """Each task's first, whose row goes by the task's name."""
        self.resumed = 0
        self.measured = 0
        self._seconds = options.seconds
        size = sum(task.config_count or math.inf for task in tasks)
        limit = min(size if size <= _COUNTABLE else math.inf, options.trials or math.inf)
        self._limit = None if limit == math.inf else int(limit)

    def take(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._devices = event.devices
            self.resumed = sum(event.resumed.values())
            for name, row in self.rows.items():
                row.trials, row.best = event.resumed[name], event.best[name]
        elif isinstance(event, TrialFinished):
            row = self.row_of(event)
            self.measured += 1
            row.trials += 1
            row.failures += event.trial.cost is None
            row.config = (
                event.trial.config if row.best != event.best == event.trial.cost else row.config
            )
            row.latest, row.best = event.trial, event.best
        elif isinstance(event, RaceStarted):
            self.row_of(event).stage = f"racing {len(event.finalists)}"
        elif isinstance(event, RaceFinished):
            row = self.row_of(event)
            row.best, row.config = event.winner.cost, event.winner.config
            row.stage = "a tie" if event.tie else "confirmed"

    def row_of(self, event: TrialFinished | RaceStarted | RaceFinished) -> Row:
        first, device = self.rows[event.task], self._devices.get(event.task, event.device)
        if event.device == device:
            return first
        if (key := f"{event.task}\0{event.device}") not in self.rows:
            # A new dict, since another thread may be drawing the old one.
            self.rows = self.rows | {key: Row(first.task, event.device)}
            first.device, self._limit = device, None
        return self.rows[key]

    def latency(self) -> str | None:
        """The weighted sum of the best times, which for a model's tasks estimates its latency."""
        rows = self.rows.values()
        if len(rows) < 2 or not all(row.task.timed and not row.device for row in rows):
            return None
        if missing := sum(row.best is None for row in rows):
            return f"estimated latency: after {text.count(missing, 'more task')}"
        total = sum(row.task.weight * (row.best or 0) for row in rows)
        return f"estimated latency {text.duration(total)}"

    def seconds_left(self, elapsed: float) -> float | None:
        left = math.inf if self._seconds is None else self._seconds - elapsed
        if self._limit is not None and self.measured:
            to_go = min(self._limit - self.resumed - self.measured, 10**12)
            left = min(left, to_go * elapsed / self.measured)
        return None if left == math.inf else max(left, 0.0)

    def status(self, elapsed: float, ending: str | None = None) -> str:
        done = self.resumed + self.measured
        of_limit = self._limit is not None and self._seconds is None and done <= self._limit
        parts = [f"{done:,}/{self._limit:,} trials" if of_limit else text.count(done, "trial")]
        parts.append(f"{sum(row.failures for row in self.rows.values()):,} failed")
        left = self.seconds_left(elapsed)
        if ending is not None:
            parts.append(f"{ending} after {text.clock(elapsed)}")
        elif not left:
            parts.append(f"{text.clock(elapsed)} so far")
        else:
            parts.append(f"{text.clock(left)} left")
        return ", ".join(parts)
