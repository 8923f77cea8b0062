"""All that a run does before any worker starts. This blocks, so it runs in a thread."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiotune import machine
from aiotune.engine.inventory import Inventory
from aiotune.engine.ledger import Ledger
from aiotune.engine.options import Options
from aiotune.engine.resume import resume
from aiotune.engine.warm_start import Kin
from aiotune.errors import InputError
from aiotune.process.parcel import Parcel
from aiotune.process.setting import Setting
from aiotune.records.record import Record, Subject
from aiotune.replay.recording import read_all
from aiotune.runners.runner import Runner
from aiotune.tasks.task import Plan, Task
from aiotune.worker.searcher import Searcher


@dataclass
class Prepared:
    ledgers: list[Ledger]
    searcher: Parcel
    setting: Setting = field(default_factory=Setting.now)
    notices: list[str] = field(default_factory=list)
    corrections: list[Record] = field(default_factory=list)


def prepare(
    tasks: Sequence[Task],
    options: Options,
    runner: Runner,
    records: Inventory | None,
    cores: int,
    plans: Mapping[str, Plan] | None,
) -> Prepared:
    """`plans` are those that a cluster's workers have made. Without them, they are made here."""
    ledgers, spaces = [], {}
    for task in tasks:
        try:
            spaces[task.name] = task.search_space()
            plan = task.plan() if plans is None else plans[task.name]
            ledgers.append(_ledger(task, plan, options, runner, cores))
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from error.__cause__
    seed = secrets.randbits(64) if options.seed is None else int(options.seed)
    prepared = Prepared(ledgers, Parcel.of(Searcher(spaces, seed), "A space"))
    prepared.notices += [f"{one.task.name}: {note}" for one in ledgers for note in one.plan.notes]
    if records is not None:
        prepared.corrections = resume(records, ledgers, prepared.notices.append)
    if options.warm_start:
        kin = Kin(ledgers)
        if records is not None:
            kin.add_nearest(records)
        if not isinstance(options.warm_start, bool):
            for record in read_all(Path(options.warm_start).expanduser(), prepared.notices.append):
                kin.add(record, offered=True)
        kin.hand_out()
        if options.warm_start is not True and not any(ledger.hints for ledger in ledgers):
            prepared.notices.append(f"{options.warm_start} has no records of a like task.")
    return prepared


def _ledger(task: Task, plan: Plan, options: Options, runner: Runner, cores: int) -> Ledger:
    fingerprint = dict(plan.fingerprint)
    if task.clocked:
        fingerprint.setdefault("threads", machine.thread_limits(cores))
        fingerprint["caches"] = "cold" if options.timing.flush_cache else "warm"
    traits = task.maximize, task.timed, task.flops, task.space_digest(), task.weight, task.default
    subject = Subject(task.name, task.workload, plan.device or runner.device, fingerprint, *traits)
    limits = options.build_timeout, options.run_timeout, runner.memory_limit(plan)
    return Ledger(task, plan, subject, tuple(map(float, limits)))
