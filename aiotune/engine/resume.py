"""Takes from the records what a run need not measure again. This blocks."""

from collections.abc import Sequence

from aiotune.core.trial import Status
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.records import log
from aiotune.records.index import RecordIndex
from aiotune.records.record import TRIAL, WINNER, Record, TaskId, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion

_PARTS = {
    "arguments": "other arguments (random ones need a fixed seed)",
    "check": "another reference, default or tolerance",
    "driver": "another driver",
    "metrics": "other metrics, limits or objective",
    "source": "other code or data",
    "toolchain": "another compiler or Python",
}
"""How a notice says that a part of the fingerprint differs."""


def resume(index: RecordIndex, states: Sequence[TaskState], warn: log.Warn) -> list[Record]:
    """Fill the task states. Returns the `winner` records that make `Best` agree with them."""
    log.create_folder(index.folder)
    log.recover_spilled(index.folder)
    keys = {state.task_key.task: state.task_key for state in states}
    outdated: dict[TaskId, TaskKey] = {}
    reducer = Reducer()
    for record in index.read_tasks(keys, warn):
        reducer.add(record)
        if record.task_key.version != keys[record.task_key.task].version:
            outdated[record.task_key.task] = record.task_key
    corrections = []
    for state in states:
        key = state.task_key
        version = reducer.versions.get(key.version) or TaskVersion(key)
        if not version.trials and key.task in outdated:
            warn(_explain_outdated(key, outdated[key.task]))
        _restore_trials(state, version)
        _restore_race(state, version.leader)
        served = reducer.winner(key.task, key.device)
        if state.best is None:
            state.needs_winner_record = served is not None
        elif not served or served.task_key.version != key.version or served.trial != state.leader:
            corrections.append(Record(key, state.best, WINNER))
            if state.race_stats is not None and state.leader is not None:
                corrections.append(Record(key, state.leader, WINNER, race_stats=state.race_stats))
    return corrections


def _restore_trials(state: TaskState, version: TaskVersion) -> None:
    """Restore each outcome whose config is still in the space, but for failures to try again."""
    admitted = [
        (config_key, record)
        for config_key, record in yielding_gil(version.outcomes())
        if state.task.admits(record.trial.config)
    ]
    any_worked = any(record.trial.cost is not None for _, record in admitted)
    for config_key, record in yielding_gil(admitted):
        # Where nothing ever worked, the cause may have been a missing file, since supplied.
        is_error = record.trial.status in (Status.BUILD_ERROR, Status.RUN_ERROR)
        maybe_mended = is_error and not any_worked and record.kind == TRIAL
        limits = zip(state.limits, record.limits or (), strict=False)
        limit_raised = any(now > then for now, then in limits)
        if not maybe_mended and not limit_raised:
            same_space = record.task_key.space == state.task_key.space
            state.restore(config_key, record.trial, same_space=same_space)


def _restore_race(state: TaskState, leader: Record | None) -> None:
    """A race stands if its winner is still in the space, and nothing better was found since."""
    if leader is None or leader.race_stats is None or state.best is None:
        return
    working = (trial.config for trial in state.working())
    if leader.race_stats.led == state.best.config and leader.trial.config in working:
        state.set_winner(leader.trial, leader.race_stats)


def _explain_outdated(now: TaskKey, then: TaskKey) -> str:
    parts = [part for part, value in now.fingerprint.items() if then.fingerprint.get(part) != value]
    reasons = [_PARTS.get(part, f"other {part}") for part in parts] or ["another kind of task"]
    why = f"on {then.device}" if then.device != now.device else f"with {' and '.join(reasons)}"
    return f"{now.name}: earlier records are not reused, as they were measured {why}."
