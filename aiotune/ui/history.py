"""A records folder as a report shows it: its runs, and the versions of each task. This blocks."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.records import log
from aiotune.records.record import TRIAL
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.ui.winner_summary import WinnerSummary


@dataclass
class PastRun:
    """What one file of records holds."""

    started: float
    ended: float
    positions: dict[TaskVersion, list[int]] = field(default_factory=dict)
    """Where this run's trials are among those of each version."""


class History:
    def __init__(self, path: Path, warn: log.Warn) -> None:
        self.runs: list[PastRun] = []
        self.resumed_at: dict[TaskVersion, list[int]] = defaultdict(list)
        """The position in a version's trials at which each run after the first took over."""
        reducer = Reducer()
        for file in log.files(path):
            self._add_run(reducer, file, warn)
        self.versions = list(reducer.versions.values())
        self.current_versions = set(reducer.current_versions())

    def _add_run(self, reducer: Reducer, file: Path, warn: log.Warn) -> None:
        run = None
        for record in log.read(file, warn):
            if (version := reducer.add(record)) is None:
                continue
            if run is None:
                self.runs.append(run := PastRun(record.time, record.time))
            run.ended = max(run.ended, record.time)
            positions = run.positions.setdefault(version, [])
            if record.kind == TRIAL:
                position = len(version.trials) - 1
                if position and not positions:
                    self.resumed_at[version].append(position)
                positions.append(position)


def summarize_leader(version: TaskVersion) -> WinnerSummary | None:
    leader = version.leader
    if leader is None or (cost := leader.trial.cost) is None:
        return None
    trial, race = leader.trial, leader.race_stats
    raced_default = race.default_cost if race else None
    return WinnerSummary(
        version.key,
        trial.config,
        cost,
        trial.checked,
        _default_cost(version) if raced_default is None else raced_default,
        race.interval if race else None,
        race.speedup_interval if race else None,
        race.tied if race else (),
        trial.metrics,
    )


def _default_cost(version: TaskVersion) -> float | None:
    if (default := version.key.default) is None:
        return None
    trials = (record.trial for _, record in version.outcomes())
    return next((trial.cost for trial in trials if trial.config == default), None)
