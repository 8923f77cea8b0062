"""Carries trials over from a task's records under other objectives or limits. This blocks.

The same goes for the trials of each rival implementation that is unchanged while another is edited.

Costs are compared only within one version of a task, and its scoring is part of that. So the trials
are judged anew, and written again as records of the present version.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status, Trial
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.records.front import Front
from aiotune.records.record import Record
from aiotune.records.reducer import TaskVersion
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.rescoring import Definitions, Rescorer
from aiotune.tasks.rivals import carried_config, common_parts


class CarryOver:
    """What the other versions of one task and workload, oldest first, know of the present one."""

    def __init__(self, state: TaskState, others: Sequence[TaskVersion]) -> None:
        assert state.rescorer is not None
        self._state, self._key = state, state.task_key
        self._rescorer: Rescorer = state.rescorer
        self._versions = {
            version: self._definitions(version)
            for version in reversed(others)
            if version.key.device == self._key.device and self._is_alike(version)
        }

    def _is_alike(self, version: TaskVersion) -> bool:
        then, now = version.key, self._key.fingerprint
        measured = self._rescorer.as_measured_now(then.fingerprint, then.maximize, now)
        return common_parts(measured) == common_parts(now)

    def _outcomes(self, version: TaskVersion) -> Iterator[tuple[str, Record]]:
        """A version's outcomes, but for those of implementations that have changed since."""
        task, fingerprints = self._state.task, (version.key.fingerprint, self._key.fingerprint)
        knobs = task.space.knobs if isinstance(task, KnobTask) else {}
        for config_key, record in version.outcomes():
            config = carried_config(record.trial.config, *fingerprints, knobs)
            if config is record.trial.config:
                yield config_key, record
            elif config is not None:
                trial = dataclasses.replace(record.trial, config=config)
                yield canonical(config), dataclasses.replace(record, trial=trial)

    def _definitions(self, version: TaskVersion) -> Definitions:
        key = version.key
        if key.definitions is not None or "metrics" not in key.fingerprint:
            return key.definitions or {}
        trials = [record.trial for record in version.trials]
        return self._rescorer.released_definitions(key.fingerprint["metrics"], key.maximize, trials)

    def trials(self, own: TaskVersion) -> list[Record]:
        """A record for each config that `own` lacks, or that has given a wrong answer since."""
        known = {config_key: record.trial for config_key, record in own.outcomes()}
        found: dict[str, Record] = {}
        keys = {self._key.space: self._key}  # A trial keeps its space, for early stopping.
        for version, definitions in self._versions.items():
            checked = any(record.trial.checked for record in version.trials)
            same_cost = self._has_same_cost(version)
            for config_key, record in yielding_gil(self._outcomes(version)):
                if not _is_news(record.trial, known.get(config_key)):
                    continue
                is_stopped = record.trial.status is Status.STOPPED
                if (is_stopped and not same_cost) or not self._state.task.admits(
                    record.trial.config
                ):
                    continue
                if trial := self._rescorer.rescore(record.trial, definitions, checked=checked):
                    if (space := record.task_key.space) not in keys:
                        keys[space] = dataclasses.replace(self._key, space=space)
                    found[config_key] = Record(keys[space], trial, limits=record.limits)
                    known[config_key] = trial
        return list(found.values())

    def _has_same_cost(self, version: TaskVersion) -> bool:
        """Whether only limits differ. If not, a stopped trial's curve is of another quantity."""
        if all(record.trial.status is not Status.STOPPED for record in version.trials):
            return False
        working = [record.trial for record in version.trials if record.trial.cost is not None]
        pairs = [(trial, self._raced(trial, self._versions[version])) for trial in working]
        is_equal = [old.cost == new.cost for old, new in pairs if new is not None]
        same_way = version.key.maximize == self._key.maximize and not self._key.objectives
        return same_way and bool(is_equal) and all(is_equal)

    def restore_race(self) -> None:
        """Take what the latest race showed, as far as it holds. The trials must be restored."""
        state = self._state
        source = self._key.fingerprint.get("source")
        alike = (each for each in self._versions if each.key.fingerprint.get("source") == source)
        raced = (each for each in alike if each.leader and each.leader.race_stats)
        if state.is_confirmed or state.best is None or (version := next(raced, None)) is None:
            return
        leader, definitions = version.leader, self._versions[version]
        assert leader is not None and leader.race_stats is not None
        working = {canonical(trial.config): trial for trial in state.working()}
        if state.front is not None and version.front is not None and not state.front.confirmed:
            points = (trial for key, trial in version.front.confirmed.items() if key in working)
            confirmed = [self._raced(trial, definitions) for trial in points]
            state.front = Front.of(self._key, filter(None, confirmed), working.values())
        winner = self._raced(leader.trial, definitions)
        if winner and self._race_stands(version, leader, winner, working):
            among = state.working_digest()
            stats = dataclasses.replace(leader.race_stats, among=among, led=state.best.config)
            state.set_winner(winner, stats)
            if state.front is not None:
                state.front = Front.of(self._key, state.front.confirmed.values(), ())

    def _raced(self, trial: Trial, definitions: Definitions) -> Trial | None:
        """A trial with a race's metrics, if it still works."""
        rescored = self._rescorer.rescore(trial, definitions, checked=trial.checked)
        return rescored if rescored and rescored.cost is not None else None

    def _race_stands(
        self, version: TaskVersion, leader: Record, winner: Trial, working: dict[str, Trial]
    ) -> bool:
        """Whether its winner has the same cost, and only rivals that it has already beaten."""
        state, then = self._state, version.key
        rivals = {key: record.trial for key, record in version.outcomes()}
        rivals = {key: trial for key, trial in rivals.items() if trial.cost is not None}
        assert leader.race_stats is not None
        return (
            (then.maximize, then.objectives) == (self._key.maximize, self._key.objectives)
            and leader.race_stats.among == state.digest_of(rivals)
            and winner.cost == leader.trial.cost
            and canonical(winner.config) in working
            and all(key in rivals and rivals[key].cost == working[key].cost for key in working)
            and (state.front is None or self._front_stands(version, state.front))
        )

    def _front_stands(self, version: TaskVersion, front: Front) -> bool:
        """Whether its points all work still, so that they hide no trial that it never sampled."""
        points = version.front.points() if version.front else []
        return not front.doubtful() or all(canonical(p.config) in front.confirmed for p in points)


def _is_news(trial: Trial, known: Trial | None) -> bool:
    if known is None:
        return True
    return trial.status is Status.WRONG_ANSWER and known.status is not Status.WRONG_ANSWER
