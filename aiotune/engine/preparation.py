"""All that a run does before any worker starts. This blocks, so it runs in a thread."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.engine.options import Options
from aiotune.engine.resume import resume
from aiotune.engine.task_state import TaskState
from aiotune.engine.warm_start import RelatedRecords
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.payload import Payload
from aiotune.records.index import RecordIndex
from aiotune.records.record import Record, TaskKey
from aiotune.runners.protocol import Runner
from aiotune.runners.replay.recording import read_all
from aiotune.search.worker import SearchWorker
from aiotune.tasks.task import Plan, Task


@dataclass
class Prepared:
    states: list[TaskState]
    searcher: Payload
    setting: WorkerEnvironment = field(default_factory=WorkerEnvironment.now)
    notices: list[str] = field(default_factory=list)
    corrections: list[Record] = field(default_factory=list)


def prepare(
    tasks: Sequence[Task],
    options: Options,
    runner: Runner,
    records: RecordIndex | None,
    cores: int,
    plans: Mapping[str, Plan] | None,
) -> Prepared:
    """`plans` are those that a cluster's workers have made. Without them, they are made here."""
    states, spaces = [], {}
    for task in tasks:
        try:
            spaces[task.name] = task.search_space()
            plan = task.plan() if plans is None else plans[task.name]
            states.append(_state(task, plan, options, runner, cores))
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from error.__cause__
    seed = secrets.randbits(64) if options.seed is None else int(options.seed)
    prepared = Prepared(states, Payload.of(SearchWorker(spaces, seed), "A space"))
    prepared.notices += [f"{one.task.name}: {note}" for one in states for note in one.plan.notes]
    if records is not None:
        prepared.corrections = resume(records, states, prepared.notices.append)
    if options.warm_start:
        kin = RelatedRecords(states)
        if records is not None:
            kin.add_nearest(records)
        if not isinstance(options.warm_start, bool):
            for record in read_all(Path(options.warm_start).expanduser(), prepared.notices.append):
                kin.add(record, offered=True)
        kin.hand_out()
        if options.warm_start is not True and not any(state.hints for state in states):
            prepared.notices.append(f"{options.warm_start} has no records of a like task.")
    return prepared


def _state(task: Task, plan: Plan, options: Options, runner: Runner, cores: int) -> TaskState:
    fingerprint = dict(plan.fingerprint)
    if task.measures_time:
        fingerprint.setdefault("threads", machine.thread_limits(cores))
        fingerprint["caches"] = "cold" if options.timing.flush_cache else "warm"
    traits = task.maximize, task.timed, task.flops, task.space_digest(), task.weight, task.default
    subject = TaskKey(task.name, task.workload, plan.device or runner.device, fingerprint, *traits)
    limits = options.build_timeout, options.run_timeout, runner.memory_limit(plan)
    return TaskState(task, plan, subject, tuple(map(float, limits)))
