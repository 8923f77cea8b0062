"""Prometheus metrics. Each app has a registry of its own, so none clashes with its host's."""

import collections
from collections.abc import Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status
from aiotune.engine.events import Event, TrialFinished
from aiotune.web.run_store import UNDER_WAY, Summary
from aiotune.web.schemas import State

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_COST_LABELS = ("task", "workload", "device")
_MAX_COST_SERIES = 200
_MAX_SERIES_OF_TASK = 50  # In one run, so that a task's many workloads push out no other task.


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "aiotune", "registry": self._registry}
        self._under_way = Gauge("runs_under_way", "Runs that have not ended.", ["state"], **options)
        self._streams = Gauge("event_streams", "Open event streams.", **options)
        self._costs = Gauge("best_cost", "A leader's cost.", _COST_LABELS, **options)
        self._ended = Counter("runs_ended", "Runs that have ended.", ["state"], **options)
        self._trials = Counter("trials", "Configs that were measured.", ["status"], **options)
        self._seconds = Counter("trial_seconds", "Time that trials took in workers.", **options)
        self._cost_series: dict[tuple[str, ...], None] = {}
        for status in Status:  # A rate needs its series from zero.
            self._trials.labels(status.value)
        for state in set(get_args(State)) - set(UNDER_WAY):
            self._ended.labels(state)

    def count_events(self, events: Sequence[Event]) -> None:
        trials = [event.trial for event in events if isinstance(event, TrialFinished)]
        statuses = [trial.status for trial in trials]
        for status in set(statuses):
            self._trials.labels(status.value).inc(statuses.count(status))
        self._seconds.inc(sum(trial.seconds for trial in trials))

    def count_run(self, summary: Summary) -> None:
        self._ended.labels(summary["state"]).inc()
        self._set_costs(summary)

    def render(self, live: Sequence[Summary], streams: int) -> bytes:
        for state in UNDER_WAY:
            self._under_way.labels(state).set(sum(run["state"] == state for run in live))
        for summary in live:
            self._set_costs(summary)
        self._streams.set(streams)
        return generate_latest(self._registry)

    def _set_costs(self, summary: Summary) -> None:
        """Clients choose the workloads, so only the latest series of `best_cost` are kept."""
        workloads: collections.Counter[tuple[str, str]] = collections.Counter()
        for task in summary["tasks"]:
            workloads[key := (task["name"], task["device"])] += 1
            if task["cost"] is not None and workloads[key] <= _MAX_SERIES_OF_TASK:
                texts = task["name"], canonical(task["workload"]), task["device"]
                labels = tuple(text.encode(errors="replace").decode() for text in texts)
                self._costs.labels(*labels).set(task["cost"])
                self._cost_series[labels] = self._cost_series.pop(labels, None)
        for labels in [*self._cost_series][:-_MAX_COST_SERIES]:
            del self._cost_series[labels]
            self._costs.remove(*labels)
