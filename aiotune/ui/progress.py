"""A run's progress as its events report it, and the choice of a display for it."""

import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial
from aiotune.engine.events import Event, RaceFinished, RaceStarted, RunStarted, TrialFinished
from aiotune.engine.options import Options
from aiotune.tasks.task import Task
from aiotune.ui import text

_MAX_COUNTED_CONFIGS = 10**6  # A larger space is not expected to be exhausted.


@dataclass
class ProgressRow:
    task: Task
    device: str = ""
    """Empty unless the task is tuned on several models of device, which have a row each."""
    trials: int = 0
    failures: int = 0
    latest: Trial | None = None
    best: float | None = None
    config: Config | None = None
    """The best config, if this run measured it."""
    race_status: str = ""

    @property
    def label(self) -> str:
        return text.on_device(self.task.name, self.device)

    def format_cost(self, cost: float | None) -> str:
        if cost is None:
            return "-"
        return text.score(cost, timed=self.task.timed, flops=self.task.flops)


class ProgressState:
    """Folds a run's events into a row for each task, and estimates the time left."""

    def __init__(self, tasks: Sequence[Task], options: Options) -> None:
        self.rows = {task.name: ProgressRow(task) for task in tasks}
        self._first_devices: dict[str, str] = {}
        """Each task's first device, whose row has the task's name alone as its key."""
        self.resumed = self.measured = 0
        self._seconds = options.seconds
        size = sum(task.config_count or math.inf for task in tasks)
        limit = min(size if size <= _MAX_COUNTED_CONFIGS else math.inf, options.trials or math.inf)
        self._limit = None if limit == math.inf else int(limit)

    def handle_event(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._first_devices = event.devices
            self.resumed = sum(event.resumed.values())
            for name, row in self.rows.items():
                row.trials, row.best = event.resumed[name], event.best[name]
        elif isinstance(event, TrialFinished):
            row = self.row_for(event)
            self.measured += 1
            row.trials += 1
            row.failures += event.trial.cost is None
            if self.is_new_best(event):
                row.config = event.trial.config
            row.latest, row.best = event.trial, event.best
        elif isinstance(event, RaceStarted):
            self.row_for(event).race_status = f"racing {len(event.finalists)}"
        elif isinstance(event, RaceFinished):
            row = self.row_for(event)
            row.best, row.config = event.winner.cost, event.winner.config
            row.race_status = "a tie" if event.tie else "confirmed"

    def is_new_best(self, event: TrialFinished) -> bool:
        """Ask before the event is applied, since that updates the best."""
        return event.best == event.trial.cost and event.best != self.row_for(event).best

    def row_for(self, event: TrialFinished | RaceStarted | RaceFinished) -> ProgressRow:
        first, device = self.rows[event.task], self._first_devices.get(event.task, event.device)
        if event.device == device:
            return first
        if (key := f"{event.task}\0{event.device}") not in self.rows:
            # A new dict, since another thread may be drawing the old one.
            self.rows = self.rows | {key: ProgressRow(first.task, event.device)}
            first.device, self._limit = device, None
        return self.rows[key]

    def latency(self) -> str | None:
        """Describe the weighted sum of the best times, which estimates a model's latency."""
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
        if ending is not None:
            parts.append(f"{ending} after {text.clock(elapsed)}")
        else:
            left = self.seconds_left(elapsed)
            parts.append(f"{text.clock(left)} left" if left else f"{text.clock(elapsed)} so far")
        return ", ".join(parts)


class ProgressDisplay:
    """The base of the displays. Each is a context manager, which is given every event."""

    def __init__(self, state: ProgressState) -> None:
        self._state = state
        self._start = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def handle_event(self, event: Event) -> None:
        self._state.handle_event(event)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def create_display(state: ProgressState) -> ProgressDisplay:
    """Choose the display for a notebook, a terminal or a log, and import only that one."""
    if in_notebook():
        from aiotune.ui.notebook import NotebookProgress

        return NotebookProgress(state)
    from aiotune.ui.terminal import LiveProgress, PlainProgress

    interactive = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return LiveProgress(state) if interactive else PlainProgress(state)
