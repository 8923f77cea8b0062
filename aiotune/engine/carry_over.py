"""Carries trials over from a task's records under other objectives or limits. This blocks.

The same goes for the trials of each rival implementation that is unchanged while another is edited.

Costs are compared only within one version of a task, and its scoring is part of that. So the trials
are judged anew, and written again as records of the present version.
"""

import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status, Trial
from aiotune.engine.race.front_race import winner_stats
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.records.front import Front
from aiotune.records.record import TRIAL, Record
from aiotune.records.reducer import TaskVersion
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.rescoring import Definitions, Rescorer
from aiotune.tasks.rivals import carried_config, common_parts

_Versions = dict[TaskVersion, Definitions]  # The newest first, with what their metrics meant.


class CarryOver:
    """What the other versions of one task and workload, oldest first, know of the present one."""

    def __init__(self, state: TaskState, others: Sequence[TaskVersion]) -> None:
        assert state.rescorer is not None
        self._state, self._key = state, state.task_key
        self._rescorer: Rescorer = state.rescorer
        self._others = others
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
        raced = self._raced_trials()
        for version, definitions in self._versions.items():
            checked = any(record.trial.checked for record in version.trials)
            same_cost = self._has_same_cost(version)
            for config_key, record in yielding_gil(self._outcomes(version)):
                if not _is_news(record.trial, known.get(config_key)):
                    continue
                is_stale = record.trial.status is Status.STOPPED and not same_cost
                if is_stale or not self._state.task.admits(record.trial.config):
                    continue
                if trial := self._rescorer.rescore(record.trial, definitions, checked=checked):
                    if config_key in raced:
                        trial = self._by_its_race(trial, *raced[config_key])
                    if (space := record.task_key.space) not in keys:
                        keys[space] = dataclasses.replace(self._key, space=space)
                    found[config_key] = Record(
                        keys[space], trial, TRIAL, record.limits, copied=True
                    )
                    known[config_key] = trial
        return list(found.values())

    def _raced_trials(self) -> dict[str, tuple[Trial, Definitions]]:
        """The latest metrics that a race gave each config, and their definitions."""
        found: dict[str, tuple[Trial, Definitions]] = {}
        for version, definitions in reversed(self._with_same_source(self._versions).items()):
            trials = [version.last_race.trial] if version.last_race else []
            trials += version.front.confirmed.values() if version.front else ()
            found |= {canonical(trial.config): (trial, definitions) for trial in trials}
        return found

    def _with_same_source(self, versions: _Versions) -> _Versions:
        source = self._key.fingerprint.get("source")
        return {
            v: each for v, each in versions.items() if v.key.fingerprint.get("source") == source
        }

    def _by_its_race(self, trial: Trial, raced: Trial, definitions: Definitions) -> Trial:
        """Where a race's metrics and the search's lie on two sides of a limit, the race decides."""
        if not trial.metrics or trial.status not in (Status.OK, Status.INVALID):
            return trial
        verdict = self._rescorer.rescore(raced, definitions, checked=raced.checked)
        return trial if verdict is None or verdict.status is trial.status else verdict

    def _has_same_cost(self, version: TaskVersion) -> bool:
        """Whether only limits differ. If not, a stopped trial's curve is of another quantity."""
        if all(record.trial.status is not Status.STOPPED for record in version.trials):
            return False
        working = [record.trial for record in version.trials if record.trial.cost is not None]
        pairs = [(trial, self._raced(trial, self._versions[version])) for trial in working]
        is_equal = [old.cost == new.cost for old, new in pairs if new is not None]
        same_way = version.key.maximize == self._key.maximize and not self._key.objectives
        return same_way and bool(is_equal) and all(is_equal)

    def restore_races(self, own: TaskVersion) -> None:
        """Take what each version's races showed, as far as it holds. The trials must be restored.

        `own` counts too, since it loses its leader to any version whose limits that breaks.
        """
        state = self._state
        if state.is_confirmed or state.best is None:
            return
        raced = self._with_same_source({own: self._key.definitions or {}} | self._versions)
        working = {canonical(trial.config): trial for trial in state.working()}
        trials = (record.trial for version in self._others for record in version.trials)
        wrong = {canonical(trial.config) for trial in trials if trial.status is Status.WRONG_ANSWER}
        if (own_front := state.front) is not None:
            state.front = self._merged(own_front, raced, working, wrong)
        for version, definitions in raced.items():
            if (race := version.last_race) is None or race.race_stats is None:
                continue
            winner = self._raced(race.trial, definitions)
            if winner is None or canonical(winner.config) in wrong:
                continue
            if self._race_stands(version, race, winner, working):
                among, led = state.working_digest(), state.best.config
                state.set_winner(winner, dataclasses.replace(race.race_stats, among=among, led=led))
                break
        if state.front is not None and own_front is not None:
            self._settle_front(state.front, own_front)

    def _merged(
        self,
        front: Front,
        raced: _Versions,
        working: Mapping[str, Trial],
        wrong: Container[str],
    ) -> Front:
        """A front of all working trials, with each point and interval that a race has confirmed."""
        confirmed, intervals = dict(front.confirmed), dict(front.intervals)
        for version, definitions in raced.items():
            then = version.front or Front(version.key)
            for key, old in yielding_gil(then.confirmed.items()):
                is_wanted = key in working and key not in confirmed and key not in wrong
                if is_wanted and (new := self._raced(old, definitions)):
                    confirmed[key] = new
                    intervals[key] = {
                        name: ends
                        for name, ends in then.intervals.get(key, {}).items()
                        if old.metrics.get(name) == new.metrics.get(name)
                    }
        return Front.of(self._key, confirmed.values(), working.values(), intervals)

    def _settle_front(self, merged: Front, own: Front) -> None:
        """A front whose points are all confirmed needs no further race."""
        state = self._state
        if merged.confirmed and (state.is_confirmed or not merged.doubtful()):
            state.front = Front.of(self._key, merged.confirmed.values(), (), merged.intervals)
            winner = state.front.points()[0]
            if stats := winner_stats(state, winner, is_complete=True):
                state.set_winner(winner, stats)
        elif merged.confirmed.keys() == own.confirmed.keys():
            state.front = own  # What a short race left out stays out, until the next.

    def _raced(self, trial: Trial, definitions: Definitions) -> Trial | None:
        """A trial with a race's metrics, if it still works."""
        rescored = self._rescorer.rescore(trial, definitions, checked=trial.checked)
        return rescored if rescored and rescored.cost is not None else None

    def _race_stands(
        self, version: TaskVersion, leader: Record, winner: Trial, working: dict[str, Trial]
    ) -> bool:
        """Whether a race's winner has the same cost, and only rivals that it has beaten."""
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
        """Whether a version's points all work still, so that they hide no unsampled trial."""
        points = version.front.points() if version.front else []
        return not front.doubtful() or all(canonical(p.config) in front.confirmed for p in points)


def _is_news(trial: Trial, known: Trial | None) -> bool:
    if known is None:
        return True
    return trial.status is Status.WRONG_ANSWER and known.status is not Status.WRONG_ANSWER
