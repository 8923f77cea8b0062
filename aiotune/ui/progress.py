"""A run's progress as its events report it, and the choice of a display for it."""

import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from aiotune.core.jsonvalue import Config, canonical
from aiotune.engine.events import Event, RaceFinished, RaceStarted, RunStarted, TrialFinished
from aiotune.engine.options import Options
from aiotune.tasks.task import Task
from aiotune.ui import text
from aiotune.ui.workload_figures import MeanCost, WorkloadBest

TaskEvent = TrialFinished | RaceStarted | RaceFinished

_MAX_COUNTED_CONFIGS = 10**6  # A larger space is not expected to be exhausted.


@dataclass
class ProgressRow:
    """One task, with all of its workloads, on one model of device."""

    members: Mapping[str, Task]
    """By each workload's canonical text."""
    device: str = ""
    """Empty unless the task is tuned on several models of device, which have a row each."""
    trials: int = 0
    failures: int = 0
    latest: TrialFinished | None = None
    config: Config | None = None
    """The best config, if this run measured it and there is one workload."""
    race_status: str = ""
    races: int = 0

    def __post_init__(self) -> None:
        self.task = next(iter(self.members.values()))
        self.is_group = len(self.members) > 1
        self.bests: dict[str, float | None] = dict.fromkeys(self.members)

    @property
    def label(self) -> str:
        workloads = f" ({len(self.members):,} workloads)" if self.is_group else ""
        return text.on_device(self.task.name + workloads, self.device)

    def label_at(self, event: TaskEvent) -> str:
        workload = event.workload if self.is_group else {}
        return text.on_device(text.with_workload(self.task.name, workload), self.device)

    def key_of(self, event: TaskEvent) -> str:
        return canonical(event.workload) if self.is_group else next(iter(self.members))

    def format_trial(self, event: TrialFinished) -> str:
        task, cost = self.members[self.key_of(event)], event.trial.cost
        return "-" if cost is None else text.score(cost, timed=task.timed, flops=task.flops)

    def format_best(self, *, brief: bool = False) -> str:
        """For several workloads, their mean. If `brief`, it fits a column of the live table."""
        found = [
            WorkloadBest(task.weight, best, task.flops)
            for key, task in self.members.items()
            if (best := self.bests[key]) is not None
        ]
        if not found:
            return "-"
        if not self.is_group:
            return text.score(found[0].cost, timed=self.task.timed, flops=self.task.flops)
        mean, count = MeanCost.of(found), f"{len(found):,} of {len(self.members):,}"
        shown, is_whole = mean.show(timed=self.task.timed), len(found) == len(self.members)
        if brief:
            cost = text.score(mean.cost, timed=self.task.timed, flops=None)
            return f"mean {shown}" if is_whole else f"mean {cost}, {count}"
        return f"{mean.kind} {shown}" + ("" if is_whole else f" on {count}")


class ProgressState:
    """Folds a run's events into a row for each task's name, and estimates the time left."""

    def __init__(self, tasks: Sequence[Task], options: Options) -> None:
        named: dict[str, dict[str, Task]] = {}
        for task in tasks:
            named.setdefault(task.name, {})[canonical(task.workload)] = task
        self.rows = {name: ProgressRow(members) for name, members in named.items()}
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
                row.trials = event.resumed[name]
                if row.is_group:
                    keys = map(canonical, event.workloads.get(name, ()))
                    row.bests.update(zip(keys, event.workload_best.get(name, ()), strict=True))
                else:
                    row.bests = dict.fromkeys(row.members, event.best[name])
        elif isinstance(event, TrialFinished):
            row = self.row_for(event)
            self.measured += 1
            row.trials += 1
            row.failures += event.trial.failed
            if self.is_new_best(event) and not row.is_group:
                row.config = event.trial.config
            row.latest, row.bests[row.key_of(event)] = event, event.best
        elif isinstance(event, RaceStarted):
            row = self.row_for(event)
            row.races += 1
            row.race_status = "racing" if row.is_group else f"racing {len(event.finalists)}"
        elif isinstance(event, RaceFinished):
            row = self.row_for(event)
            row.bests[row.key_of(event)] = event.winner.cost
            if row.is_group:
                row.race_status = f"{row.races:,} raced"
            else:
                row.config = event.winner.config
                row.race_status = "a tie" if event.tie else "confirmed"

    def is_new_best(self, event: TrialFinished) -> bool:
        """Ask before the event is applied, since that updates the best."""
        row = self.row_for(event)
        return event.best == event.trial.cost and event.best != row.bests[row.key_of(event)]

    def row_for(self, event: TaskEvent) -> ProgressRow:
        first, device = self.rows[event.task], self._first_devices.get(event.task, event.device)
        if event.device == device:
            return first
        if (key := f"{event.task}\0{event.device}") not in self.rows:
            # A new dict, since another thread may be drawing the old one.
            self.rows = self.rows | {key: ProgressRow(first.members, event.device)}
            first.device, self._limit = device, None
        return self.rows[key]

    def latency(self) -> str | None:
        """Describe the weighted sum of the best times, which estimates a model's latency."""
        rows = self.rows.values()
        if len(rows) < 2 or not all(row.task.timed and not row.device for row in rows):
            return None
        if missing := sum(None in row.bests.values() for row in rows):
            return f"estimated latency: after {text.count(missing, 'more task')}"
        total = sum(
            task.weight * (row.bests[key] or 0) for row in rows for key, task in row.members.items()
        )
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
