"""What Prometheus reads. Each app has a registry of its own, so none clashes with its host's."""

from collections.abc import Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status
from aiotune.engine.events import Event, TrialFinished
from aiotune.web.schemas import State
from aiotune.web.summary import UNDER_WAY, Summary

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MAX_COSTS = 200


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "aiotune", registry=self._registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "aiotune", registry=self._registry)

        self._under_way = gauge("runs_under_way", "Runs that have not ended.", "state")
        self._streams = gauge("event_streams", "Open event streams.")
        self._costs = gauge("best_cost", "A leader's cost.", "task", "workload", "device")
        self._ended = counter("runs_ended", "Runs that have ended.", "state")
        self._trials = counter("trials", "Configs that were measured.", "status")
        self._seconds = counter("trial_seconds", "Time that trials took in workers.")
        self._shown: dict[tuple[str, ...], None] = {}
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
        self._show_costs(summary)

    def render(self, live: Sequence[Summary], streams: int) -> bytes:
        for state in UNDER_WAY:
            self._under_way.labels(state).set(sum(run["state"] == state for run in live))
        for summary in live:
            self._show_costs(summary)
        self._streams.set(streams)
        return generate_latest(self._registry)

    def _show_costs(self, summary: Summary) -> None:
        """Clients choose workloads, so only the latest are kept."""
        for task in summary["tasks"]:
            if task["cost"] is not None:
                texts = task["name"], canonical(task["workload"]), task["device"]
                labels = tuple(text.encode(errors="replace").decode() for text in texts)
                self._costs.labels(*labels).set(task["cost"])
                self._shown[labels] = self._shown.pop(labels, None)
        for labels in [*self._shown][:-_MAX_COSTS]:
            del self._shown[labels]
            self._costs.remove(*labels)
