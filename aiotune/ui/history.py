"""A records folder, sorted into runs and into the versions of each task. This blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Trial
from aiotune.records import log
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import RETRACTED, TRIAL, WINNER, Record, TaskKey
from aiotune.ui.winner_summary import WinnerSummary


@dataclass(eq=False)
class Series:
    """The trials of one version of a task on one device: those that can be compared."""

    subject: TaskKey
    trials: list[Trial] = field(default_factory=list)
    resumed_at: list[int] = field(default_factory=list)
    """Where each run after the first took over."""
    _working: dict[str, list[int]] = field(default_factory=dict)
    _indexed: int = 0

    def retract(self, failure: Trial) -> None:
        for at in range(self._indexed, len(self.trials)):
            self._working.setdefault(canonical(self.trials[at].config), []).append(at)
        self._indexed = len(self.trials)
        for at in self._working.pop(canonical(failure.config), ()):
            self.trials[at] = failure

    def default_cost(self) -> float | None:
        default = self.subject.default
        tries = (trial.cost for trial in reversed(self.trials) if trial.config == default)
        return None if default is None else next(tries, None)


@dataclass
class PastRun:
    """What one file holds."""

    started: float
    ended: float
    series: dict[Series, list[int]] = field(default_factory=dict)
    """For each, the places of this run's trials."""


class History:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.runs: list[PastRun] = []
        self._series: dict[object, Series] = {}
        self._standings = Leaderboard()
        for file in log.files(path):
            run = None
            for record in log.read(file, warn):
                if record.kind in (TRIAL, WINNER, RETRACTED):
                    if run is None:
                        self.runs.append(run := PastRun(record.time, record.time))
                    self._add(record, run)

    @property
    def series(self) -> list[Series]:
        return list(self._series.values())

    def is_served(self, series: Series) -> bool:
        """Whether `Best` takes the task's winner on its device from this version."""
        leader = self._standings.leader(series.subject)
        return leader is not None and leader.subject.variant == series.subject.variant

    def outcome(self, series: Series) -> WinnerSummary | None:
        leader = self._standings.leader_of_variant(series.subject)
        if leader is None or (cost := leader.trial.cost) is None:
            return None
        trial, race = leader.trial, leader.verdict
        raced_default = race.default_cost if race else None
        return WinnerSummary(
            series.subject,
            trial.config,
            cost,
            trial.checked,
            series.default_cost() if raced_default is None else raced_default,
            race.interval if race else None,
            race.speedup_interval if race else None,
            race.tied if race else (),
            trial.metrics,
        )

    def _add(self, record: Record, run: PastRun) -> None:
        subject = record.subject
        self._standings.add(record)
        if (series := self._series.get(key := (subject.task, subject.variant))) is None:
            series = self._series[key] = Series(subject)
        series.subject = subject  # Its weight or its default may have changed.
        run.ended = max(run.ended, record.time)
        places = run.series.setdefault(series, [])
        if record.kind == RETRACTED:
            series.retract(record.trial)
        elif record.kind == TRIAL:
            if series.trials and not places:
                series.resumed_at.append(len(series.trials))
            places.append(len(series.trials))
            series.trials.append(record.trial)
