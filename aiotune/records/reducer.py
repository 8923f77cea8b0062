"""Folds records into state, for `Best`, resume, warm start, report, export, replay and compile.

Records are read file by file, in order of name. A *version* of a task is its name, workload, device
and fingerprint. Costs are compared only within a version. The rule:

1. A retraction or a wrong answer voids the working records of its config that were read before it.
2. A retraction also voids those read after it, as a run that overlapped may not have known of it.
   One for a limit, or for a build or run error, may be tried again, so it spares later-dated ones.
3. A config's outcome is its best working trial that is not void, or else its last failure.
4. A version's leader is its best such trial, counted from its last plain `winner` record. A race's
   winner takes the lead if the race knew of that trial, or if it beats the leader; it keeps the
   lead until a trial beats that best one.
5. A version loses its leader when another version later finds that config wrong or invalid, unless
   the other version's device is to blame. For a retraction, a later date is enough.
6. A task's winner on a device is the leader of the version in which something worked last.
7. With several objectives, a version's front is chosen from the points of its last `front` record,
   and the working trials after that, unless they are void. It needs `keep_trials`.

Without `keep_trials`, memory grows with the versions and the retractions, but not with the trials.
To allow that, rule 4 remembers just the best two configs. A void leader's place goes to one of
those, unless it was measured in another space, which may since have been narrowed to exclude it.
Failing that there is no leader until the next working record, such as a resumed run's `winner`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status, Trial
from aiotune.records.front import Front
from aiotune.records.record import (
    FRONT,
    RETRACTED,
    TRIAL,
    WINNER,
    HeadCache,
    Record,
    TaskId,
    TaskKey,
    VersionId,
    parse,
)

_KINDS = TRIAL, WINNER, RETRACTED, FRONT
_ERRORS = Status.BUILD_ERROR, Status.RUN_ERROR
_RULED_OUT = Status.WRONG_ANSWER, Status.INVALID
_CHECKED_PARTS = "source", "arguments", "check", "check_args"  # These decide what is right.


@dataclass(eq=False, slots=True)
class TaskVersion:
    """The state of one version of a task."""

    key: TaskKey  # That of its latest record, since the weight or the default may have changed.
    leader: Record | None = None
    trials: list[Record] = field(default_factory=list)
    """In order, if they are kept. A void trial is replaced by the failure that voids it."""
    front: Front | None = None
    """If it has several objectives, and its trials are kept."""
    last_race: Record | None = None
    """The latest winner of a race, even if it has since lost the lead."""
    _best: Record | None = None
    """The search's best trial. Its cost is luckier than a race's, so it is the one to beat."""
    _runner_up: Record | None = None
    _retractions: dict[str, Record] = field(default_factory=dict)
    _positions: dict[str, list[int]] = field(default_factory=dict)  # Of each config, in `trials`.

    def outcomes(self) -> Iterator[tuple[str, Record]]:
        """Each config's canonical text and its outcome (rule 3), in the order of `trials`."""
        chosen = {}
        for config_key, positions in self._positions.items():
            choice = positions[0]
            for position in positions[1:]:
                earlier, later = self.trials[choice].trial, self.trials[position].trial
                if earlier.cost is None or self.key.prefers(later, earlier):
                    choice = position
            chosen[choice] = config_key
        return ((chosen[position], self.trials[position]) for position in sorted(chosen))

    def candidates(self) -> list[Trial]:
        """What a condition chooses from, the best first: the front, or else the working trials."""
        if self.front is not None:
            return self.front.points()
        if self.leader is None:
            return []
        winner, sign = self.leader.trial, -1 if self.key.maximize else 1
        trials = (record.trial for _, record in self.outcomes())
        others = (t for t in trials if t.cost is not None and t.config != winner.config)
        return [winner, *sorted(others, key=lambda trial: sign * (trial.cost or 0.0))]

    def _update_front(self, record: Record, *, is_void: bool) -> None:
        """Apply rule 7."""
        config_key, trial = canonical(record.trial.config), record.trial
        self.front = self.front or Front(record.task_key)
        if record.kind == FRONT:
            self.front = Front.from_record(record)
            for point in record.points if self._retractions else ():
                if self._retraction_of(replace(record, trial=point)):
                    self.front.discard(canonical(point.config))
        elif record.kind == RETRACTED or trial.status is Status.WRONG_ANSWER:
            self.front.discard(config_key)
        elif record.kind == TRIAL and trial.cost is not None and not is_void:
            self.front.add(config_key, trial)

    def _retraction_of(self, record: Record) -> Record | None:
        """The retraction, already read, that voids this record (rule 2)."""
        retraction = self._retractions.get(canonical(record.trial.config))
        if retraction and _may_be_retried(retraction) and record.time > retraction.time:
            return None
        return retraction

    def _rank(self, record: Record) -> None:
        """Let a working record compete for the lead (rule 4)."""
        trial, prefers = record.trial, record.task_key.prefers
        leader, best = self.leader, self._best
        if leader is None or best is None or (record.kind == WINNER and record.race_stats is None):
            self.leader, self._best, self._runner_up = record, record, None
        elif record.race_stats is not None:
            if record.race_stats.led == best.trial.config or prefers(trial, leader.trial):
                self.leader = record
        elif self._runner_up is None or prefers(trial, self._runner_up.trial):
            is_better = prefers(trial, best.trial)
            if is_better:
                self.leader = self._best = record
            if not _same_config(best, record):
                self._runner_up = best if is_better else record

    def _unrank(self, failure: Record) -> None:
        """Take a failure's config out of the ranking (rule 1)."""
        unseated = _same_config(self.leader, failure)

        def kept(ranked: Record | None) -> Record | None:
            in_other_space = ranked and ranked.task_key.space != failure.task_key.space
            return (
                None if _same_config(ranked, failure) or (unseated and in_other_space) else ranked
            )

        leader, best, runner_up = map(kept, (self.leader, self._best, self._runner_up))
        self._best = best or runner_up or leader
        self._runner_up = runner_up if best else None
        self.leader = leader or self._best

    def _store(self, record: Record) -> None:
        """Add a trial to `trials`, as the retraction that voids it if there is one."""
        positions = self._positions.setdefault(canonical(record.trial.config), [])
        if record.trial.status is Status.WRONG_ANSWER:
            for position in positions:
                if self.trials[position].trial.cost is not None:
                    self.trials[position] = record
        positions.append(len(self.trials))
        self.trials.append(record)

    def _store_retraction(self, retraction: Record) -> None:
        """Replace its config's trials. If their file is missing, it stands for one."""
        positions = self._positions.get(canonical(retraction.trial.config), [])
        for position in positions:
            self.trials[position] = retraction
        if not positions:
            self._store(retraction)


class Reducer:
    """The state that records add up to, by the rule above."""

    def __init__(self, records: Iterable[Record] = (), *, keep_trials: bool = True) -> None:
        self._keep_trials = keep_trials
        self.versions: dict[VersionId, TaskVersion] = {}  # In order of their first records.
        self._worked: dict[TaskId, dict[VersionId, TaskVersion]] = {}
        """Each task's versions that have a leader, in order of their last working records."""
        self._retracted: dict[TaskId, list[Record]] = {}  # As wrong or invalid, in any version.
        for record in records:
            self.add(record)

    def add(self, record: Record) -> TaskVersion | None:
        """Returns the record's version, or None if the record is of an unknown kind."""
        if record.kind not in _KINDS:
            return None
        key, trial = record.task_key, record.trial
        if (version := self.versions.get(key.version)) is None:
            version = self.versions[key.version] = TaskVersion(key)
        version.key = key
        retraction = version._retraction_of(record) if version._retractions else None
        if key.objectives and self._keep_trials:
            version._update_front(record, is_void=retraction is not None)
        if record.kind == FRONT:
            return version
        if record.kind == RETRACTED:
            if retraction is None or not _may_be_retried(record):  # Keep the one that voids more.
                retraction = version._retractions[canonical(trial.config)] = record
                if trial.status in _RULED_OUT:
                    self._retracted.setdefault(key.task, []).append(record)
            if self._keep_trials:
                version._store_retraction(retraction)
        elif record.kind == TRIAL and self._keep_trials:
            version._store(retraction or record)
        if record.kind == RETRACTED or trial.status in _RULED_OUT:
            self._rule_out(record, version)
        elif trial.cost is not None and retraction is None:
            version._rank(record)
            if record.race_stats is not None:
                version.last_race = record
            worked = self._worked.setdefault(key.task, {})
            worked[key.version] = worked.pop(key.version, version)
        return version

    def _rule_out(self, failure: Record, own: TaskVersion) -> None:
        """Apply a failure to its own version's ranking (rule 1) and to the others' (rule 5)."""
        status, worked = failure.trial.status, self._worked.get(failure.task_key.task, {})
        for version_id, version in list(worked.items()):
            if version is own:
                if failure.kind == RETRACTED or status is Status.WRONG_ANSWER:
                    version._unrank(failure)
            elif status in _RULED_OUT and _discredits(failure, version):
                version.leader = version._best = version._runner_up = None
            if version.leader is None:
                del worked[version_id]

    def winner(self, task: TaskId, device: str) -> Record | None:
        """The task's winner on `device` (rule 6), or else the latest on any other device."""
        latest_first = self._leaders(task)[::-1]
        on_device = (leader for leader in latest_first if leader.task_key.device == device)
        return next(on_device, latest_first[0] if latest_first else None)

    def winners(self, device: str) -> list[Record]:
        """The `winner` of each task that has one."""
        return [winner for task in self._worked if (winner := self.winner(task, device))]

    def on_other_devices(self, winner: Record) -> list[Record]:
        """The same task's winner on each of the other devices."""
        latest = {leader.task_key.device: leader for leader in self._leaders(winner.task_key.task)}
        return [leader for device, leader in latest.items() if device != winner.task_key.device]

    def current_versions(self) -> list[TaskVersion]:
        """For each task and device, the version whose leader is served, or else the newest."""
        current = {(v.key.task, v.key.device): v for v in self.versions.values()}
        for task in self._worked:
            current |= {(task, v.key.device): v for v in self._served_versions(task)}
        return list(current.values())

    def _leaders(self, task: TaskId) -> list[Record]:
        return [version.leader for version in self._served_versions(task) if version.leader]

    def _served_versions(self, task: TaskId) -> Iterator[TaskVersion]:
        """Leaves out those whose leader a run that overlapped has since retracted (rule 5)."""
        for version in self._worked.get(task, {}).values():
            since = version.leader.time if version.leader else 0.0
            later = (record for record in self._retracted.get(task, ()) if record.time > since)
            if not any(_discredits(record, version) for record in later):
                yield version

    def to_json(self) -> dict[str, Any]:
        """All that bears on the winners, as lines of records. A task with none keeps its place."""
        versions = self.versions.values()
        retractions = [record for version in versions for record in version._retractions.values()]
        return {
            "retractions": [record.to_line().strip() for record in retractions],
            "tasks": [
                [task, [_ranking_lines(version) for version in worked.values()]]
                for task, worked in self._worked.items()
            ],
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        """A reducer without trials that carries on from `to_json`."""
        heads: HeadCache = {}
        reducer = cls((parse(line, heads) for line in state["retractions"]), keep_trials=False)
        for (name, workload), rankings in state["tasks"]:
            worked = reducer._worked[name, workload] = {}
            for leader_line, best_line, runner_up_line in rankings:
                leader = parse(leader_line, heads)
                key = leader.task_key
                version = reducer.versions.setdefault(key.version, TaskVersion(key))
                version.leader = leader
                version._best = parse(best_line, heads) if best_line else leader
                version._runner_up = parse(runner_up_line, heads) if runner_up_line else None
                worked[key.version] = version
        return reducer


def _ranking_lines(version: TaskVersion) -> list[str]:
    """The leader, the best trial unless it is the leader, and the runner-up."""
    best = None if version._best is version.leader else version._best
    ranked = version.leader, best, version._runner_up
    return [record.to_line().strip() if record else "" for record in ranked]


def _may_be_retried(retraction: Record) -> bool:
    return retraction.limits is not None or retraction.trial.status in _ERRORS


def _same_config(record: Record | None, other: Record) -> bool:
    """`==` is quick, but cannot tell 1 from 1.0 or True."""
    if record is None or record.trial.config != other.trial.config:
        return False
    return canonical(record.trial.config) == canonical(other.trial.config)


def _discredits(failure: Record, version: TaskVersion) -> bool:
    """Whether another version's wrong answer or invalid config counts against this one's leader."""
    if not _same_config(version.leader, failure):
        return False
    if failure.task_key.device == version.key.device:
        return True
    # Another device has other limits, and may get a wrong answer from code that is right here.
    theirs, ours = failure.task_key.fingerprint, version.key.fingerprint
    checked_alike = all(theirs.get(part) == ours.get(part) for part in _CHECKED_PARTS)
    return failure.trial.status is Status.WRONG_ANSWER and not checked_alike
