"""The state of a task, or of one of its workloads, in a run: its trials, and which is best."""

import dataclasses
import hashlib
import math
from collections import deque
from collections.abc import Iterable

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.core.pareto import covers
from aiotune.core.trial import MAX_LEADERS, RaceStats, Status, Trial, cause_of
from aiotune.engine.group_messages import Message, label_of
from aiotune.engine.race.drift import Drift
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.records.front import Front
from aiotune.records.record import TaskKey, loss_of
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.rescoring import Rescorer
from aiotune.tasks.task import Plan, Task

_RECENT_TRIALS = 8  # The task scheduler takes a task's recent gain over this many.
_MIN_TRIAL_SECONDS = 0.002  # Below this, a trial's time is mostly the engine's own, and noise.
_MIN_SAMPLE_SECONDS = 0.001
_NOTABLE_GAIN = 0.01  # Of a front's extent. Continuous knobs make smaller gains without end.
_METER_SECONDS = {"energy": 0.15, "memory": 0.02}  # About what each adds to a sample.


class TaskState:
    """A config's `key` is its canonical JSON. A loss is a cost, negated for a maximised task."""

    def __init__(
        self, task: Task, plan: Plan, task_key: TaskKey, limits: tuple[float, ...]
    ) -> None:
        self.task = task
        self.plan = plan
        self.task_key = task_key
        self.limits = limits  # On a candidate's build time, run time and memory.
        self.group: WorkloadGroup | None = None
        self.position = 0  # Among its group's members.
        self.trials: list[Trial] = []
        self.pending: dict[str, Config] = {}  # The configs being measured, by key.
        self.known_keys: set[str] = set()  # Those of the trials and of the pending configs.
        self.default: Trial | None = None
        self.best: Trial | None = None  # By the search's own measurements.
        self.runner_up: Trial | None = None  # Among those with samples of their own.
        self.leader: Trial | None = None  # `best`, or a race's winner until there is a new best.
        self.race_stats: RaceStats | None = None  # What the race showed, if `leader` won one.
        self._leaders: list[Trial] = []
        self.front = Front(task_key) if task_key.objectives else None
        self._milestones: list[list[float]] = []  # The losses of the front's notable gains.
        self.rescorer = Rescorer(task) if isinstance(task, KnobTask) else None
        self.drift = Drift()
        self.hints: list[list[tuple[Config, float | None]]] = []
        """For each related task in the records, its configs and losses, for the warm start."""
        self.measured = 0  # The trials of this run, as opposed to those from records.
        self.since_best = 0
        self.seconds = 0.0  # What all the trials took.
        self.seconds_at_best = 0.0
        self.recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_TRIALS)
        """After each of the latest trials: the seconds spent so far, and the best cost."""
        self.same_cause_failures = 0  # Zero once a trial has worked, or failed for another cause.
        self.exhausted = False
        self.baseline_failure: Trial | None = None
        self.error: AiotuneError | None = None  # What stopped it, while its group went on.
        self.default_warning: str | None = None  # Why the default may be the wrong one.
        self.needs_winner_record = False
        """Whether the records' winner has left the space, and nothing has yet taken its place."""
        self._drift_levels: dict[int, float] = {}  # `drift.level` for each trial, by its id.
        self._default_key = canonical(task.default)
        self._rivals = list(plan.rivals)
        self._implementations: set[str] = set()  # The rivals that have had a trial started.
        self._causes: set[tuple[Status, str]] = set()

    def add_pending(self, config: Config) -> str | None:
        """Mark a config as being measured, and return its key. None if it is not new."""
        key = canonical(config)
        if key in self.known_keys:
            return None
        self._note_started(key, config)
        self.pending[key] = config
        return key

    def _note_started(self, key: str, config: Config) -> None:
        self.known_keys.add(key)
        if self.plan.rivals:
            self._implementations.add(config[IMPLEMENTATION])
            if self.group is not None:
                self.group.implementations.add(config[IMPLEMENTATION])

    def complete(self, key: str, trial: Trial) -> None:
        """Add the trial of a pending config."""
        del self.pending[key]
        self.measured += 1
        self.restore(key, trial)
        if self.group is not None:
            self.group.measured += 1
            self.group.seconds += max(trial.seconds, _MIN_TRIAL_SECONDS)
        if self.drift.level != 1:
            self._drift_levels[id(trial)] = self.drift.level

    def restore(self, key: str, trial: Trial, *, same_space: bool = True) -> None:
        """Add a trial. One recorded for another space does not count towards stopping."""
        self._note_started(key, trial.config)
        self.trials.append(trial)
        if self.group is not None:
            self.group.trials.append((self.position, trial))
        self.since_best += same_space
        self.seconds += max(trial.seconds, _MIN_TRIAL_SECONDS)
        if key == self._default_key:
            self.default = trial
        is_best = self.task_key.prefers(trial, self.best)
        self._offer_runner_up(self.best if is_best else trial)
        self._offer_leader(trial)
        if is_best:
            self.best, self.since_best, self.same_cause_failures = trial, 0, 0
            self.leader, self.race_stats, self.seconds_at_best = trial, None, self.seconds
        elif self.best is None and same_space and trial.status is not Status.INVALID:
            self._causes.add(cause_of(trial))
            self.same_cause_failures = self.same_cause_failures + 1 if len(self._causes) == 1 else 0
        if self.front is not None and trial.cost is not None:
            self.front.add(key, trial)
            if self._extends_front(self.task_key.losses(trial)):
                self.since_best, self.seconds_at_best = 0, self.seconds
        if (cost := self.best_cost()) is not None:
            self.recent.append((self.seconds, cost))

    def _extends_front(self, losses: list[float]) -> bool:
        """Whether a point is a notable gain, by additive epsilon-dominance. If so it is kept."""
        columns = zip(losses, *self._milestones, strict=True)
        padded = [each[0] + _NOTABLE_GAIN * (max(each) - min(each)) for each in columns]
        if any(covers(kept, padded) for kept in self._milestones):
            return False
        self._milestones = [kept for kept in self._milestones if not covers(losses, kept)]
        self._milestones.append(losses)
        return True

    def _offer_runner_up(self, trial: Trial | None) -> None:
        if trial and trial.samples and self.task_key.prefers(trial, self.runner_up):
            self.runner_up = trial

    def _offer_leader(self, trial: Trial) -> None:
        if trial.cost is not None and (trial.curve or trial.spread is not None):
            ranked = sorted([*self._leaders, trial], key=lambda kept: self.loss(kept) or 0.0)
            self._leaders = ranked[:MAX_LEADERS]

    def leaders(self) -> list[Trial]:
        """What a candidate is compared with, to stop it early. The default is measured in full."""
        return [] if self.needs_default or self.front is not None else self._leaders

    def set_winner(self, winner: Trial, race_stats: RaceStats) -> None:
        self.leader, self.race_stats = winner, race_stats

    def retract(self, trial: Trial, failure: Trial) -> list[Trial]:
        """Replace a trial that seemed to work, and those with its binary, by failures."""
        failures = {
            id(old): dataclasses.replace(failure, config=old.config, seconds=old.seconds)
            for old in (trial, *self.with_same_binary(trial))
        }
        self.trials[:] = [failures.get(id(old), old) for old in self.trials]
        self.default = failures.get(id(self.default), self.default)
        self.best = min(self.working(), key=self._rank, default=None)
        if self.front is not None:
            for retracted in failures.values():
                self.front.discard(canonical(retracted.config))
        self.leader, self.race_stats, self.runner_up = self.best, None, None
        self._leaders = []
        for kept in self.trials:
            self._offer_runner_up(None if kept is self.best else kept)
            self._offer_leader(kept)
        return list(failures.values())

    def _rank(self, trial: Trial) -> list[float]:
        return [self.loss(trial) or 0.0, *self.task_key.losses(trial)]

    @property
    def label(self) -> str:
        return label_of(self.task, in_group=self.group is not None)

    def about(self, text: str) -> Message:
        return Message(self.task.name, self.label, text)

    @property
    def large_group(self) -> WorkloadGroup | None:
        return self.group if self.group and self.group.is_large else None

    @property
    def joint_group(self) -> WorkloadGroup | None:
        return self.group if self.group and self.group.is_joint else None

    @property
    def started(self) -> int:
        return len(self.trials) + len(self.pending)

    @property
    def needs_default(self) -> bool:
        return self.task.default is not None and self.default is None

    @property
    def is_confirmed(self) -> bool:
        """Whether a race has been held, and no config has worked or been retracted since."""
        return self.race_stats is not None and self.race_stats.among == self.working_digest()

    def untried_rival(self) -> Config | None:
        """A config of an implementation that has had no trial. Each is given only once.

        A joint search learns from all its workloads, so there one workload's trial is enough.
        """
        tried = self.joint_group.implementations if self.joint_group else self._implementations
        self._rivals = [config for config in self._rivals if config[IMPLEMENTATION] not in tried]
        return self._rivals.pop(0) if self._rivals else None

    def working(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.cost is not None]

    def working_digest(self) -> str:
        return self.digest_of(canonical(trial.config) for trial in self.working())

    def digest_of(self, keys: Iterable[str]) -> str:
        return hashlib.sha256("".join([self._default_key, *sorted(keys)]).encode()).hexdigest()[:16]

    def with_same_binary(self, trial: Trial) -> list[Trial]:
        """The other trials of its binary. They share a cost, and only one of them has samples."""
        equal = [other for other in self.trials if other.cost == trial.cost and other is not trial]
        return [other for other in equal if not (other.samples and trial.samples)]

    def sample_seconds(self, trial: Trial) -> float:
        """About how long one more sample of a trial's config would take."""
        sampling = trial.seconds - trial.around_seconds
        seconds = trial.cost if self.task.timed else sampling / max(trial.samples, 1)
        if self.task.measures_time and not self.task.timed:
            seconds = trial.metrics.get("time", 0.0)
        if self.task.measures_time and (readings := trial.metrics.keys() - {"time"}):
            # Reading the output or the memory takes more calls.
            seconds = 3 * (seconds or 0.0) + sum(_METER_SECONDS.get(name, 0) for name in readings)
        return max(seconds or 0.0, _MIN_SAMPLE_SECONDS) + trial.around_seconds

    def best_cost(self) -> float | None:
        return None if self.best is None else self.best.cost

    def default_cost(self) -> float | None:
        """The default's cost in the race if it took part, or else in the search."""
        raced = self.race_stats.default_cost if self.race_stats else None
        if raced is not None and self.task.default is not None:
            return raced
        return None if self.default is None else self.default.cost

    def cost_to_beat(self) -> float | None:
        """The best's cost as last re-timed. Against its lucky first, any rival would seem slow."""
        if self.front is not None:  # A candidate that is behind in cost may lead in another way.
            return None
        if self.best and self.task.timed and self.best.config == self.drift.reference_config:
            return max(self.best.cost or 0.0, self.drift.latest_cost or 0.0)
        return self.best_cost()

    def loss(self, trial: Trial) -> float | None:
        return loss_of(trial, maximize=self.task.maximize)

    @property
    def has_trade_offs(self) -> bool:
        return self.front is not None or bool(self.rescorer and self.rescorer.has_limits)

    def feedback(self, trial: Trial) -> tuple[float | list[float] | None, list[float]]:
        """What a search learns of a trial: its loss, or one for each objective; and its excesses.

        A trial outside a limit has both too, as far as its metrics tell.
        """
        cost, gaps = self.rescorer.feedback(trial) if self.rescorer else (trial.cost, [])
        if self.front is not None:
            losses = self.task_key.losses(trial)
            return losses if cost is not None and all(map(math.isfinite, losses)) else None, gaps
        if cost is None:
            return self.loss(trial), gaps
        return -cost if self.task.maximize else cost, gaps

    def drift_corrected_loss(self, trial: Trial) -> float | None:
        loss = self.loss(trial)
        return None if loss is None else loss / self._drift_levels.get(id(trial), 1.0)
