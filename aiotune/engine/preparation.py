"""All that a run does before any worker starts: plan its tasks, and resume them from the records.

This blocks, so it runs in a thread.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.kernel_source import KernelSource
from aiotune.core.trial import Status
from aiotune.engine.carry_over import CarryOver
from aiotune.engine.group_messages import Message, label_of, merge
from aiotune.engine.kernel_sources import keep_sources
from aiotune.engine.options import Options, by_name
from aiotune.engine.search_client import search_id
from aiotune.engine.task_state import TaskState
from aiotune.engine.warm_start import add_hints, recorded_workloads
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.gil import yielding_gil
from aiotune.process.payload import Payload
from aiotune.records import log
from aiotune.records.formats.detect import read_any
from aiotune.records.front import Front
from aiotune.records.index import RecordIndex
from aiotune.records.record import WINNER, Record, TaskId, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.runners.protocol import Runner
from aiotune.search.protocols import SearchSpace
from aiotune.search.worker import SearchWorker
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.rescoring import Rescorer
from aiotune.tasks.rivals import common_parts
from aiotune.tasks.task import Plan, Task

_PARTS = {
    "arguments": "other arguments (random ones need a fixed seed)",
    "around": "another set-up or teardown",
    "check": "another reference, default or tolerance",
    "check_args": "other check_args",
    "driver": "another driver",
    "entries": "other entries given to its functions (workloads= overrides defaults)",
    "metrics": "other metrics, limits or objective, and lack a metric that it now needs",
    "source": "other code or data",
    "timer": "wall time in place of device events",
    "toolchain": "another compiler or Python",
    "torch": "another default device or dtype of PyTorch, or TF32 set otherwise",
}
"""How a notice says that a part of the fingerprint differs."""

_MIN_RECORDED = 4  # With fewer workloads in the records, a single one is searched on its own.


@dataclass
class Planned:
    """A run's tasks on one device, before any records are read."""

    states: list[TaskState] = field(default_factory=list)
    spaces: dict[TaskState, Callable[[], SearchSpace]] = field(default_factory=dict)
    groups: dict[WorkloadGroup, list[TaskState]] = field(default_factory=dict)
    refused: dict[str, Message] = field(default_factory=dict)
    """By `Task.key`, why a workload cannot be tuned, while others of its task can."""
    environment: WorkerEnvironment = field(default_factory=WorkerEnvironment.now)


@dataclass
class Prepared:
    """What a run starts from on one device."""

    planned: Planned
    searcher: Payload
    """The search worker, with every task's space."""
    notices: list[str]
    corrections: list[Record]
    """The records to write, so that `Best` agrees with the resumed states."""
    sources: Mapping[str, KernelSource]
    """By name, what it takes to write a dispatcher as C."""


def prepare(
    tasks: Sequence[Task],
    groups: Container[str],
    options: Options,
    runner: Runner,
    records: RecordIndex | None,
    cores: int,
    plans: Mapping[str, Plan] | None,
) -> Prepared:
    """Plan the tasks, resume them and find their hints. A cluster's workers supply `plans`."""
    planned = plan_tasks(tasks, groups, options, runner, cores, plans)
    states = planned.states
    seed = secrets.randbits(64) if options.seed is None else int(options.seed)
    spaces = {search_id(state): space for state, space in planned.spaces.items()}
    searcher = Payload.of(SearchWorker(spaces, seed), "A space")
    notices = merge(planned.refused.values())
    notices += merge(state.about(note) for state in states for note in state.plan.notes)
    corrections = [] if records is None else _resume(records, states, notices.append)
    sources = keep_sources(states, None if records is None else records.folder, notices.append)
    for group, members in planned.groups.items():
        has_one_cost = all(isinstance(s.task, KnobTask) and s.front is None for s in members)
        if options.strategy == "xgb" and has_one_cost:
            _join(group, members, records if options.warm_start else None)
    if options.warm_start:
        offered: Iterable[Record] = ()
        if not isinstance(options.warm_start, bool):
            offered = read_any(Path(options.warm_start).expanduser(), notices.append)
        add_hints(states, records, offered)
        if options.warm_start is not True and not any(state.hints for state in states):
            notices.append(f"{options.warm_start} has no records of a like task.")
    return Prepared(planned, searcher, notices, corrections, sources)


def plan_tasks(
    tasks: Sequence[Task],
    groups: Container[str],
    options: Options,
    runner: Runner,
    cores: int,
    plans: Mapping[str, Plan] | None,
) -> Planned:
    """`groups` are the names whose tasks are workloads. It raises if all of one name's fail."""
    planned = Planned()
    for name, named in by_name(tasks).items():
        states, refused, cause = [], {}, None
        for task in yielding_gil(named):
            if plans is not None and task.key not in plans:
                continue
            try:
                space = task.search_space()
                plan = task.plan() if plans is None else plans[task.key]
                states.append(_new_state(task, plan, options, runner, cores))
                planned.spaces[states[-1]] = space
            except InputError as error:
                label = label_of(task, in_group=name in groups)
                refused[task.key] = Message(name, label, str(error))
                cause = cause or error.__cause__
        if refused and not states:
            raise InputError("\n\n".join(merge(refused.values()))) from cause
        if states and name in groups:
            planned.groups[WorkloadGroup(states)] = states
        planned.states += states
        planned.refused |= refused
    return planned


def _join(group: WorkloadGroup, members: list[TaskState], records: RecordIndex | None) -> None:
    """Search the members as one, if they or the records have enough workloads to learn from."""
    recorded = [] if records is None else recorded_workloads(members, records)
    if len(members) > 1 or len(recorded) >= _MIN_RECORDED:
        group.is_joint, group.recorded = True, recorded


def _new_state(task: Task, plan: Plan, options: Options, runner: Runner, cores: int) -> TaskState:
    fingerprint = dict(plan.fingerprint)
    if task.measures_time:
        fingerprint.setdefault("threads", machine.thread_limits(cores))
        fingerprint["caches"] = "cold" if options.timing.flush_cache else "warm"
    traits = task.maximize, task.timed, task.flops, task.space_digest(), task.weight, task.default
    device, constraints = plan.device or runner.device, task.workload_constraints()
    scoring = task.objectives, Rescorer(task).definitions() if isinstance(task, KnobTask) else None
    key = TaskKey(task.name, task.workload, device, fingerprint, *traits, constraints, *scoring)
    limits = options.build_timeout, options.run_timeout, runner.memory_limit(plan)
    return TaskState(task, plan, key, tuple(map(float, limits)))


def _resume(index: RecordIndex, states: Sequence[TaskState], warn: log.Warn) -> list[Record]:
    """Fill the task states. Returns the records that make `Best` agree with them."""
    log.create_folder(index.folder)
    log.recover_spilled(index.folder)
    keys = {state.task_key.task: state.task_key for state in states}
    outdated: dict[TaskId, TaskKey] = {}
    reducer = Reducer()
    for record in index.read_tasks(keys, warn):
        reducer.add(record)
        if record.task_key.version != keys[record.task_key.task].version:
            outdated[record.task_key.task] = record.task_key
    others: defaultdict[TaskId, list[TaskVersion]] = defaultdict(list)
    for version in reducer.versions.values():
        if version.key.version != keys[version.key.task].version:
            others[version.key.task].append(version)
    corrections, notices = [], []
    for state in states:
        key = state.task_key
        version, carry_over = reducer.versions.get(key.version) or TaskVersion(key), None
        if state.rescorer is not None and key.task in others:
            carry_over = CarryOver(state, others[key.task])
            for record in carry_over.trials(version):
                version = reducer.add(record) or version
                corrections.append(record)
        if not version.trials and key.task in outdated:
            notices.append(state.about(_explain_outdated(key, outdated[key.task])))
        _restore_trials(state, version)
        _restore_race(state, version.leader)
        _restore_front(state, version.front)
        if carry_over is not None:
            carry_over.restore_races(version)
        corrections += filter(None, [_front_correction(state, version.front)])
        served = reducer.winner(key.task, key.device)
        if state.best is None:
            state.needs_winner_record = served is not None
        elif not served or served.task_key.version != key.version or served.trial != state.leader:
            corrections.append(Record(key, state.best, WINNER))
            if state.race_stats is not None and state.leader is not None:
                corrections.append(Record(key, state.leader, WINNER, race_stats=state.race_stats))
    for notice in merge(notices):
        warn(notice)
    return corrections


def _restore_trials(state: TaskState, version: TaskVersion) -> None:
    """Restore each outcome whose config is still in the space, but for failures to try again."""
    admitted = [
        (config_key, record)
        for config_key, record in yielding_gil(version.outcomes())
        if state.task.admits(record.trial.config)
    ]
    any_worked = any(record.trial.cost is not None for _, record in admitted)
    costs = [record.trial.cost for _, record in admitted if record.trial.cost is not None]
    sign = -1 if state.task.maximize else 1
    lowest = min((sign * cost for cost in costs), default=math.inf)
    for config_key, record in yielding_gil(admitted):
        if (estimate := record.trial.estimate) is not None and sign * estimate <= lowest:
            continue  # It was stopped behind a config that no longer counts.
        # Where nothing ever worked, the cause may have been a missing file, since supplied.
        is_error = record.trial.status in (Status.BUILD_ERROR, Status.RUN_ERROR)
        maybe_mended = is_error and not any_worked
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


def _restore_front(state: TaskState, recorded: Front | None) -> None:
    """A race's points stand while they work and are in the space, and so do the trials since."""
    if state.front is None or recorded is None:
        return
    working = state.front.unconfirmed
    if confirmed := [trial for key, trial in recorded.confirmed.items() if key in working]:
        later = (working[key] for key in recorded.unconfirmed if key in working)
        state.front = Front.of(state.task_key, confirmed, later, recorded.intervals)


def _front_correction(state: TaskState, recorded: Front | None) -> Record | None:
    if state.front is None or recorded is None:
        return None
    is_same = state.front.points() == recorded.points()
    return (
        None if is_same and state.front.confirmed == recorded.confirmed else state.front.to_record()
    )


def _explain_outdated(now: TaskKey, then: TaskKey) -> str:
    parts = [part for part, value in now.fingerprint.items() if then.fingerprint.get(part) != value]
    dropped = then.fingerprint.keys() - now.fingerprint.keys()
    parts += sorted({"check_args", "entries", "torch"} & dropped)
    parts = [part for part in parts if part in common_parts(now.fingerprint) or part in _PARTS]
    reasons = [_PARTS.get(part, f"other {part}") for part in parts] or ["another kind of task"]
    why = f"on {then.device}" if then.device != now.device else f"with {' and '.join(reasons)}"
    return f"earlier records are not reused, as they were measured {why}."
