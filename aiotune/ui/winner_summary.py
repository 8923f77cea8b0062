"""A task's winner, in the words that every view uses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Metrics
from aiotune.records.record import TaskKey
from aiotune.ui import text


class Fact(NamedTuple):
    label: str
    value: str
    note: str = ""


def trials_fact(trials: int, failures: int) -> Fact:
    return Fact("Trials", f"{trials:,}", f"{failures:,} failed" if failures else "none failed")


@dataclass(frozen=True)
class WinnerSummary:
    task_key: TaskKey
    config: Config
    cost: float
    checked: bool
    default_cost: float | None = None
    interval: tuple[float, float] | None = None
    """Only a race gives one."""
    speedup_interval: tuple[float, float] | None = None
    tied: Sequence[Config] = ()
    metrics: Metrics = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        if self.task_key.timed and self.cost > 0 and self.default_cost:
            return self.default_cost / self.cost
        return None

    @property
    def gflops(self) -> float | None:
        if self.task_key.timed and self.cost > 0 and self.task_key.flops:
            return self.task_key.flops / self.cost / 1e9
        return None

    @property
    def weighted(self) -> float:
        return self.task_key.weight * self.cost

    @property
    def standing(self) -> str:
        if self.interval is None:
            return "not raced" if self.task_key.timed else ""
        return "tie" if self.tied else "confirmed"

    def show(self, cost: float) -> str:
        return text.score(cost, timed=self.task_key.timed, flops=None)

    def facts(self) -> list[Fact]:
        facts = [Fact(self._title(), self.show(self.cost), self._confidence())]
        if self.default_cost is not None:
            facts.append(self._against(self.default_cost))
        if self.gflops is not None:
            facts.append(Fact("GFLOP/s", text.figure(self.gflops)))
        return facts + [Fact(name, f"{value:.4g}") for name, value in self.metrics.items()]

    def remarks(self) -> list[str]:
        remarks = []
        if self.interval is None and self.task_key.timed:
            remarks.append("No race has confirmed it, so it may be a lucky one.")
        elif self.task_key.default in self.tied:
            remarks.append("The race could not tell it from the default.")
        elif self.tied:
            others = text.count(len(self.tied), "other config")
            remarks.append(f"The race could not tell it from {others}.")
        if self.task_key.timed and not self.checked:
            remarks.append("Its outputs were not checked.")
        return remarks

    def _title(self) -> str:
        if self.task_key.timed:
            return "Best time"
        return "Highest value" if self.task_key.maximize else "Lowest value"

    def _confidence(self) -> str:
        if self.interval is None:
            return ""
        return "95% interval {} to {}".format(*map(self.show, self.interval))

    def _against(self, default_cost: float) -> Fact:
        is_best = self.config == self.task_key.default
        if is_best or self.speedup is None:
            return Fact("Default", self.show(default_cost), "the default is the best" * is_best)
        note = f"over the default's {self.show(default_cost)}"
        if self.speedup_interval is not None:
            note = "{:.2f}x to {:.2f}x, ".format(*self.speedup_interval) + note
        return Fact("Speed-up", f"{self.speedup:.2f}x", note)


@dataclass(frozen=True)
class Latency:
    """The weighted sum of several tasks' times, which for a model estimates its latency."""

    outcomes: Sequence[WinnerSummary | None]
    """None for a task that has no time yet."""

    @classmethod
    def of(cls, outcomes: Sequence[WinnerSummary | None]) -> "Latency | None":
        """None unless there are several tasks, and their costs are times."""
        known = [one.task_key.timed and one.weighted > 0 for one in outcomes if one]
        return cls(outcomes) if len(outcomes) > 1 and known and all(known) else None

    def shares(self) -> list[float | None]:
        total = sum(one.weighted for one in self.outcomes if one)
        return [one.weighted / total if one else None for one in self.outcomes]

    def facts(self) -> list[Fact]:
        known = [one for one in self.outcomes if one]
        seconds = sum(one.weighted for one in known)
        if missing := len(self.outcomes) - len(known):
            note = f"leaving out {text.count(missing, 'task')} with no time yet"
            return [Fact("Estimated latency", f"over {text.duration(seconds)}", note)]
        facts = [Fact("Estimated latency", text.duration(seconds), "the weighted sum")]
        if all(one.default_cost for one in known):
            before = sum(one.task_key.weight * (one.default_cost or 0) for one in known)
            facts.append(Fact("Speed-up", f"{before / seconds:.2f}x", "over the defaults"))
        if all(one.task_key.flops for one in known):
            flops = sum(one.task_key.weight * (one.task_key.flops or 0) for one in known)
            facts.append(Fact("GFLOP/s", text.figure(flops / seconds / 1e9)))
        return facts
