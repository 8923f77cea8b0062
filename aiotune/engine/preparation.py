"""All that a run does before any worker starts. This blocks, so it runs in a thread."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.engine.options import Options
from aiotune.engine.resume import resume
from aiotune.engine.task_state import TaskState
from aiotune.engine.warm_start import add_hints
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.payload import Payload
from aiotune.records.formats.detect import read_any
from aiotune.records.index import RecordIndex
from aiotune.records.record import Record, TaskKey
from aiotune.runners.protocol import Runner
from aiotune.search.worker import SearchWorker
from aiotune.tasks.task import Plan, Task


@dataclass
class Prepared:
    """What a run starts from on one device."""

    states: list[TaskState]
    searcher: Payload
    """The search worker, with every task's space."""
    environment: WorkerEnvironment = field(default_factory=WorkerEnvironment.now)
    notices: list[str] = field(default_factory=list)
    corrections: list[Record] = field(default_factory=list)
    """The `winner` records to write, so that `Best` agrees with the resumed states."""


def prepare(
    tasks: Sequence[Task],
    options: Options,
    runner: Runner,
    records: RecordIndex | None,
    cores: int,
    plans: Mapping[str, Plan] | None,
) -> Prepared:
    """Plan the tasks, resume them and find their hints. A cluster's workers supply `plans`."""
    states, spaces = [], {}
    for task in tasks:
        try:
            spaces[task.name] = task.search_space()
            plan = task.plan() if plans is None else plans[task.name]
            states.append(_new_state(task, plan, options, runner, cores))
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from error.__cause__
    seed = secrets.randbits(64) if options.seed is None else int(options.seed)
    prepared = Prepared(states, Payload.of(SearchWorker(spaces, seed), "A space"))
    prepared.notices += [
        f"{state.task.name}: {note}" for state in states for note in state.plan.notes
    ]
    if records is not None:
        prepared.corrections = resume(records, states, prepared.notices.append)
    if options.warm_start:
        offered: Iterable[Record] = ()
        if not isinstance(options.warm_start, bool):
            offered = read_any(Path(options.warm_start).expanduser(), prepared.notices.append)
        add_hints(states, records, offered)
        if options.warm_start is not True and not any(state.hints for state in states):
            prepared.notices.append(f"{options.warm_start} has no records of a like task.")
    return prepared


def _new_state(task: Task, plan: Plan, options: Options, runner: Runner, cores: int) -> TaskState:
    fingerprint = dict(plan.fingerprint)
    if task.measures_time:
        fingerprint.setdefault("threads", machine.thread_limits(cores))
        fingerprint["caches"] = "cold" if options.timing.flush_cache else "warm"
    traits = task.maximize, task.timed, task.flops, task.space_digest(), task.weight, task.default
    key = TaskKey(task.name, task.workload, plan.device or runner.device, fingerprint, *traits)
    limits = options.build_timeout, options.run_timeout, runner.memory_limit(plan)
    return TaskState(task, plan, key, tuple(map(float, limits)))
