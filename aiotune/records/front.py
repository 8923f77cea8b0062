"""The Pareto front of a task with several objectives."""

from collections.abc import Iterable, Mapping

from aiotune.core.jsonvalue import canonical
from aiotune.core.pareto import non_dominated
from aiotune.core.trial import Trial
from aiotune.records.record import FRONT, Intervals, Record, TaskKey


class Front:
    """The trials that may be on a front, each by its config's canonical text.

    A race replaces the search's measurements by its own, and rules out the trials that it did not
    confirm. Those that come after it count as they are, until the next race.
    """

    def __init__(self, key: TaskKey) -> None:
        self._key = key
        self.confirmed: dict[str, Trial] = {}
        """With a race's metrics. One that fell off the front stays, as its first were lucky."""
        self.unconfirmed: dict[str, Trial] = {}
        self.intervals: dict[str, Intervals] = {}  # Those of the confirmed trials.
        self._candidates: list[Trial] | None = []  # The latest `points`, and the trials since.

    @classmethod
    def of(
        cls,
        key: TaskKey,
        confirmed: Iterable[Trial],
        unconfirmed: Iterable[Trial],
        intervals: Mapping[str, Intervals] = {},
    ) -> "Front":
        front = cls(key)
        front.intervals = dict(intervals)
        front.confirmed = {canonical(trial.config): trial for trial in confirmed}
        front._candidates = None
        for trial in unconfirmed:
            front.add(canonical(trial.config), trial)
        return front

    def add(self, config_key: str, trial: Trial) -> None:
        """Add a working trial of the search."""
        if config_key not in self.confirmed and config_key not in self.unconfirmed:
            self.unconfirmed[config_key] = trial
            if self._candidates is not None:
                self._candidates.append(trial)

    def discard(self, config_key: str) -> None:
        if self.confirmed.pop(config_key, None) or self.unconfirmed.pop(config_key, None):
            self._candidates = None

    def points(self) -> list[Trial]:
        """The trials that no other beats on every objective, the best in the first one first."""
        if (trials := self._candidates) is None:
            trials = [*self.confirmed.values(), *self.unconfirmed.values()]
        self._candidates = [trials[at] for at in non_dominated([*map(self._key.losses, trials)])]
        return list(self._candidates)

    def doubtful(self) -> list[Trial]:
        """The points that no race has confirmed."""
        return [point for point in self.points() if canonical(point.config) in self.unconfirmed]

    def to_record(self) -> Record | None:
        """A record that replaces the front of all those before it. None if there is no point."""
        if not (points := self.points()):
            return None
        listed = (*self.confirmed.values(), *self.doubtful())
        known = tuple(self.intervals.get(config_key, {}) for config_key in self.confirmed)
        return Record(
            self._key, points[0], FRONT, points=listed, confirmed=len(known), intervals=known
        )

    @classmethod
    def from_record(cls, record: Record) -> "Front":
        points, count = record.points, record.confirmed
        keys = (canonical(point.config) for point in points)
        intervals = dict(zip(keys, record.intervals, strict=False))
        return cls.of(record.task_key, points[:count], points[count:], intervals)
