"""Finds, in the records, the configs that each of a model's tasks could be compiled with."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Trial
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tvm.schedule_task import ScheduleTask
from aiotune.models.types import Kernel
from aiotune.records.formats import metaschedule
from aiotune.records.record import IMPORTED, Record, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion

_logger = logging.getLogger("aiotune")


class KernelRecords:
    """Records by the digest of the kernel that they measured, whichever model it was tuned in."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._versions: dict[str | None, list[TaskVersion]] = {}
        for version in Reducer(records).versions.values():
            self._versions.setdefault(version.key.fingerprint.get("source"), []).append(version)

    @property
    def has_schedules(self) -> bool:
        """Whether any are of a generated space, and not of a layer's templates."""
        versions = (version for versions in self._versions.values() for version in versions)
        return any(
            _is_imported(v) or "sketch" in v.trials[0].trial.config for v in versions if v.trials
        )

    def has_any(self, kernels: Iterable[Kernel]) -> bool:
        return any(kernel.digest in self._versions for kernel in kernels)

    def match(self, tasks: Sequence[KernelTask]) -> dict[KernelTask, RankedTrials | str]:
        """Each task's ranked trials, or why it has none."""
        found: dict[KernelTask, RankedTrials | str] = {}
        other_devices = set()
        for task in tasks:
            device = task.device_name or machine.cpu_name()
            versions = list(filter(_any_works, self._versions.get(task.kernel.digest, ())))
            sizes = task.workload.get("sizes")
            same = [version for version in versions if version.key.workload.get("sizes") == sizes]
            exact = _best_measured(task, device, same)
            if measured := exact or (sizes and self._nearest(task, device)):
                key, trials = measured
                found[task] = RankedTrials(trials, borrowed=exact is None)
                if key.device != device and task.target.unsupported_reason is None:
                    other_devices.add(key.device)
            else:
                found[task] = _best_imported(task, versions) or _why_not(task, versions)
        if other_devices:
            names = ", ".join(sorted(other_devices))
            _logger.warning("Some records were measured on %s, not here.", names)
        self._warn_of_unused_imports(tasks)
        return found

    def _nearest(self, task: KernelTask, device: str) -> tuple[TaskKey, list[Trial]] | None:
        """The records of an open layer at other sizes; or else those of a layer of its kind and
        weights, such as it was before `skip_padding`. Of those, the nearest in size."""
        generator = {part: text for part, text in task.identity.items() if part != "source"}.items()
        kernel, ours = task.kernel, task.workload["tensors"]
        weights = [(at, ours[at]) for at, t in enumerate(kernel.tensors) if t.role == "weights"]

        def is_like(key: TaskKey) -> bool:
            operators = key.name.partition(" ")[0]
            if not weights and not kernel.terms:
                return operators == kernel.operators
            theirs = enumerate(key.workload.get("tensors", ()))
            return f"{operators}_".startswith(f"{kernel.family}_") and {*weights} <= {*theirs}

        def order(version: TaskVersion) -> tuple[bool, bool, float]:
            key = version.key
            pairs = zip(_extents(ours), _extents(key.workload["tensors"]), strict=True)
            distance = sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)
            return key.fingerprint["source"] != kernel.digest, key.device != device, distance

        versions = [
            version
            for digest, versions in self._versions.items()
            for version in versions
            if generator <= version.key.fingerprint.items()
            if digest == kernel.digest or is_like(version.key)
        ]
        ranked = ((version.key, _ranked(version, task)) for version in sorted(versions, key=order))
        return next((pair for pair in ranked if pair[1]), None)

    def _warn_of_unused_imports(self, tasks: Sequence[KernelTask]) -> None:
        if all(isinstance(task, ScheduleTask) for task in tasks):
            return
        unused = self._versions.keys() - {task.kernel.digest for task in tasks} - {None}
        if any(_is_imported(version) for digest in unused for version in self._versions[digest]):
            _logger.warning(
                "The records hold schedules from MetaSchedule, which do not apply to aiotune's "
                "templates. To use them, compile with --no-templates (templates=False)."
            )


def _best_measured(
    task: KernelTask, device: str, versions: Sequence[TaskVersion]
) -> tuple[TaskKey, list[Trial]] | None:
    """Of the versions with the task's code: this device's, then those timed alike, then by cost."""
    identity = task.identity.items()
    fitting = [
        (version.key, trials)
        for version in versions
        if identity <= version.key.fingerprint.items() and (trials := _ranked(version, task))
    ]
    conditions = task.conditions.items()

    def order(pair: tuple[TaskKey, list[Trial]]) -> tuple[bool, bool, float]:
        key, trials = pair
        return key.device != device, not conditions <= key.fingerprint.items(), trials[0].cost or 0

    return min(fitting, key=order, default=None)


def _best_imported(task: KernelTask, versions: Sequence[TaskVersion]) -> RankedTrials | None:
    """MetaSchedule's trials for this kind of target, and for this very target if there are any."""
    if not isinstance(task, ScheduleTask):
        return None
    device, threads = metaschedule.device_of(task.target.spec), task.target.threads
    fitting = []
    for version in filter(_is_imported, versions):
        target = str(version.key.workload.get("target"))
        if target.split()[:1] == device.split()[:1]:
            trials = _ranked(version, task)
            if target != device:  # Another model of CPU or GPU may lack the intrinsics.
                trials = [trial for trial in trials if '"Tensorize"' not in canonical(trial.config)]
            if trials:
                other_threads = version.key.workload.get("threads", threads) != threads
                fitting.append(((target != device, other_threads, trials[0].cost), trials))
    return RankedTrials(min(fitting, key=lambda pair: pair[0])[1]) if fitting else None


def _ranked(version: TaskVersion, task: KernelTask) -> list[Trial]:
    """The working trials that are in the task's space: the leader, then the others by cost."""
    trials = [record.trial for _, record in version.outcomes() if record.trial.cost is not None]
    trials.sort(key=lambda trial: trial.cost or 0)
    if version.leader:
        leader = version.leader.trial
        trials = [leader, *(trial for trial in trials if trial.config != leader.config)]
    return [trial for trial in trials if task.admits(trial.config)]


def _extents(tensors: Sequence[str]) -> tuple[int, int, int]:
    """The rows and columns of a recorded layer's output, and the most elements that it reads."""
    *read, output = ([*map(int, re.findall(r"\d+", t.partition("[")[2]))] for t in tensors)
    return math.prod(output[:-1]), math.prod(output[-1:]), max(map(math.prod, read), default=0)


def _any_works(version: TaskVersion) -> bool:
    return any(record.trial.cost is not None for record in version.trials)


def _is_imported(version: TaskVersion) -> bool:
    return version.key.fingerprint.get(IMPORTED) == metaschedule.NAME


def _why_not(task: KernelTask, versions: Sequence[TaskVersion]) -> str:
    if not versions:
        return "it has no record"
    theirs = " and ".join(sorted({_target_text(version.key.workload) for version in versions}))
    if theirs == (ours := _target_text(task.workload)):
        return "its records are from other templates or rules, target options or another TVM"
    return f"its records are for {theirs}, not {ours}"


def _target_text(workload: dict[str, Any]) -> str:
    threads = workload.get("threads")
    return f"{workload.get('target')}{'' if threads is None else f' with threads={threads}'}"
