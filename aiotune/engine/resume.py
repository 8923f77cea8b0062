"""Takes from the records what a run need not measure again. This blocks."""

from collections.abc import Callable, Sequence

from aiotune.engine.inventory import Inventory
from aiotune.engine.ledger import Ledger
from aiotune.jsonvalue import canonical
from aiotune.process.courtesy import courteously
from aiotune.records import log
from aiotune.records.record import RETRACTED, TRIAL, WINNER, Record, Subject
from aiotune.records.standings import Standings
from aiotune.trial import Status

_PARTS = {
    "arguments": "other arguments (random ones need a fixed seed)",
    "check": "another reference, default or tolerance",
    "driver": "another driver",
    "metrics": "other metrics, limits or objective",
    "source": "other code or data",
    "toolchain": "another compiler or Python",
}


def resume(
    inventory: Inventory, ledgers: Sequence[Ledger], warn: Callable[[str], None]
) -> list[Record]:
    """Fill the ledgers. Returns the records to add, so that `Best` agrees with them."""
    log.create_folder(inventory.folder)
    log.bring_home(inventory.folder)
    by_task = {ledger.subject.task: ledger for ledger in ledgers}
    usable: dict[Ledger, dict[str, Record]] = {ledger: {} for ledger in ledgers}
    outdated: dict[Ledger, Subject] = {}
    standings = Standings()
    for record in inventory.read(by_task, warn):
        ledger = by_task[record.subject.task]
        standings.add(record)
        if record.subject.variant != ledger.subject.variant:
            outdated[ledger] = record.subject
        elif record.kind == TRIAL:
            key = canonical(record.trial.config)
            earlier = usable[ledger].get(key)
            if earlier is None or earlier.trial.cost is None:
                usable[ledger].pop(key, None)
                usable[ledger][key] = record
        elif record.kind == RETRACTED:
            usable[ledger][canonical(record.trial.config)] = record
    corrections = []
    for ledger, records in usable.items():
        if not records and ledger in outdated:
            warn(_explain_outdated(ledger.subject, outdated[ledger]))
        _restore(ledger, records)
        leader = standings.leader(ledger.subject)
        if ledger.best is None:
            ledger.owes_winner = leader is not None
            continue
        raced = standings.leader_of_variant(ledger.subject)
        if raced and raced.verdict and _still_stands(raced, ledger):
            ledger.crown(raced.trial, raced.verdict)
        if leader is None or not _agree(leader, ledger):
            corrections.append(Record(ledger.subject, ledger.best, WINNER))
            if ledger.verdict is not None and ledger.leader is not None:
                corrections.append(
                    Record(ledger.subject, ledger.leader, WINNER, verdict=ledger.verdict)
                )
    return corrections


def _restore(ledger: Ledger, records: dict[str, Record]) -> None:
    found = courteously(records.items())
    admitted = {key: one for key, one in found if ledger.task.admits(one.trial.config)}
    # Where nothing ever worked, the cause may have been a missing library or file, since supplied.
    worked = any(record.trial.cost is not None for record in admitted.values())
    for key, record in courteously(admitted.items()):
        doubtful = record.trial.status in (Status.BUILD_ERROR, Status.RUN_ERROR) and not worked
        raised = any(
            now > then for now, then in zip(ledger.limits, record.limits or (), strict=False)
        )
        if not doubtful and not raised:
            ledger.restore(
                key, record.trial, same_space=record.subject.space == ledger.subject.space
            )


def _still_stands(raced: Record, ledger: Ledger) -> bool:
    """Whether its winner is still in the space, and the search has found nothing better since."""
    configs = (trial.config for trial in ledger.working())
    led = raced.verdict and ledger.best and raced.verdict.led == ledger.best.config
    return bool(led) and raced.trial.config in configs


def _agree(leader: Record, ledger: Ledger) -> bool:
    return leader.subject.variant == ledger.subject.variant and leader.trial == ledger.leader


def _explain_outdated(now: Subject, then: Subject) -> str:
    parts = [part for part, value in now.fingerprint.items() if then.fingerprint.get(part) != value]
    reasons = [_PARTS.get(part, f"other {part}") for part in parts] or ["another kind of task"]
    why = f"on {then.device}" if then.device != now.device else f"with {' and '.join(reasons)}"
    return f"{now.name}: earlier records are not reused, as they were measured {why}."
