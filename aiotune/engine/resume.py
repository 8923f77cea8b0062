"""Takes from the records what a run need not measure again. This blocks."""

from collections.abc import Callable, Sequence

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status
from aiotune.engine.task_state import TaskState
from aiotune.process.gil import yielding_gil
from aiotune.records import log
from aiotune.records.index import RecordIndex
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import RETRACTED, TRIAL, WINNER, Record, TaskKey

_PARTS = {
    "arguments": "other arguments (random ones need a fixed seed)",
    "check": "another reference, default or tolerance",
    "driver": "another driver",
    "metrics": "other metrics, limits or objective",
    "source": "other code or data",
    "toolchain": "another compiler or Python",
}


def resume(
    inventory: RecordIndex, states: Sequence[TaskState], warn: Callable[[str], None]
) -> list[Record]:
    """Fill the ledgers. Returns the records to add, so that `Best` agrees with them."""
    log.create_folder(inventory.folder)
    log.recover_spilled(inventory.folder)
    by_task = {state.subject.task: state for state in states}
    usable: dict[TaskState, dict[str, Record]] = {state: {} for state in states}
    outdated: dict[TaskState, TaskKey] = {}
    standings = Leaderboard()
    for record in inventory.read(by_task, warn):
        state = by_task[record.subject.task]
        standings.add(record)
        if record.subject.variant != state.subject.variant:
            outdated[state] = record.subject
        elif record.kind == TRIAL:
            key = canonical(record.trial.config)
            earlier = usable[state].get(key)
            if earlier is None or earlier.trial.cost is None:
                usable[state].pop(key, None)
                usable[state][key] = record
        elif record.kind == RETRACTED:
            usable[state][canonical(record.trial.config)] = record
    corrections = []
    for state, records in usable.items():
        if not records and state in outdated:
            warn(_explain_outdated(state.subject, outdated[state]))
        _restore(state, records)
        leader = standings.leader(state.subject)
        if state.best is None:
            state.owes_winner = leader is not None
            continue
        raced = standings.leader_of_variant(state.subject)
        if raced and raced.verdict and _still_stands(raced, state):
            state.crown(raced.trial, raced.verdict)
        if leader is None or not _agree(leader, state):
            corrections.append(Record(state.subject, state.best, WINNER))
            if state.verdict is not None and state.leader is not None:
                corrections.append(
                    Record(state.subject, state.leader, WINNER, verdict=state.verdict)
                )
    return corrections


def _restore(state: TaskState, records: dict[str, Record]) -> None:
    found = yielding_gil(records.items())
    admitted = {key: one for key, one in found if state.task.admits(one.trial.config)}
    # Where nothing ever worked, the cause may have been a missing library or file, since supplied.
    worked = any(record.trial.cost is not None for record in admitted.values())
    for key, record in yielding_gil(admitted.items()):
        doubtful = record.trial.status in (Status.BUILD_ERROR, Status.RUN_ERROR) and not worked
        raised = any(
            now > then for now, then in zip(state.limits, record.limits or (), strict=False)
        )
        if not doubtful and not raised:
            state.restore(key, record.trial, same_space=record.subject.space == state.subject.space)


def _still_stands(raced: Record, state: TaskState) -> bool:
    """Whether its winner is still in the space, and the search has found nothing better since."""
    configs = (trial.config for trial in state.working())
    led = raced.verdict and state.best and raced.verdict.led == state.best.config
    return bool(led) and raced.trial.config in configs


def _agree(leader: Record, state: TaskState) -> bool:
    return leader.subject.variant == state.subject.variant and leader.trial == state.leader


def _explain_outdated(now: TaskKey, then: TaskKey) -> str:
    parts = [part for part, value in now.fingerprint.items() if then.fingerprint.get(part) != value]
    reasons = [_PARTS.get(part, f"other {part}") for part in parts] or ["another kind of task"]
    why = f"on {then.device}" if then.device != now.device else f"with {' and '.join(reasons)}"
    return f"{now.name}: earlier records are not reused, as they were measured {why}."
