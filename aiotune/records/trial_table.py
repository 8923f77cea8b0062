"""Trials as the rows of one table, for a spreadsheet or a DataFrame."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from aiotune.core.trial import Trial
from aiotune.records.record import TaskKey

TASK = ("task", "workload", "device")
RESULT = ("status", "cost", "time_ms", "maximize", "samples", "checked", "seconds", "error")
# Prefixes for a name that another column has.
KNOB, METRIC, ENTRY = "knob:", "metric:", "workload:"


class TrialTable:
    def __init__(
        self, groups: Sequence[tuple[TaskKey, Sequence[Trial]]], *, entries: bool = False
    ) -> None:
        """With `entries`, a name with several workloads adds a column for each of their keys."""
        self._groups = groups
        trials = [trial for _, group in groups for trial in group]
        self._knobs = [*dict.fromkeys(name for trial in trials for name in trial.config)]
        self._metrics = [*dict.fromkeys(name for trial in trials for name in trial.metrics)]
        knobs = [_column_name(name, KNOB, ()) for name in self._knobs]
        metrics = [_column_name(name, METRIC, knobs) for name in self._metrics]
        self._entries = _keys_of_groups([key for key, _ in groups]) if entries else []
        added = [_column_name(name, ENTRY, [*knobs, *metrics]) for name in self._entries]
        self.heading = [*TASK, *knobs, *RESULT, *metrics, *added]

    def rows(self) -> Iterator[list[Any]]:
        for key, trials in self._groups:
            for trial in trials:
                cost = trial.cost
                yield [
                    *(key.name, key.workload, key.device),
                    *map(trial.config.get, self._knobs),
                    *(trial.status.value, cost),
                    cost * 1e3 if key.timed and cost is not None else None,
                    *(key.maximize, trial.samples, trial.checked, trial.seconds, trial.error),
                    *map(trial.metrics.get, self._metrics),
                    *map(key.workload.get, self._entries),
                ]


def _keys_of_groups(keys: Sequence[TaskKey]) -> list[str]:
    counts = Counter(name for name, _ in {key.task for key in keys})
    return [*dict.fromkeys(entry for key in keys if counts[key.name] > 1 for entry in key.workload)]


def _column_name(name: str, prefix: str, others: Sequence[str]) -> str:
    taken = name.lower() in (*TASK, *RESULT) or name in others or name.startswith((KNOB, METRIC))
    return prefix + name if taken or not name else name
