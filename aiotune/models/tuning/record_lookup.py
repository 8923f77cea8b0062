"""Finds, in the records, the configs that each of a model's tasks could be compiled with."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tvm.schedule_task import ScheduleTask
from aiotune.records.formats import metaschedule
from aiotune.records.record import IMPORTED, Record, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion

_MAX_CANDIDATES = 4
_CLOSE, _CLOSE_BY_ANOTHER_ALGORITHM = 1.15, 1.4
"""How many times the winner's cost a config may have, and still be compared in the whole model."""

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class RankedTrials:
    trials: list[Trial]  # A task's working trials: the winner, then the others by cost.

    def candidates(self) -> list[Config]:
        """The winner; then the best of other algorithms, and the runners-up, if they are close."""
        winner, *others = self.trials
        if "algorithm" not in winner.config:
            return [winner.config]
        best_of = {trial.config["algorithm"]: trial for trial in reversed(self.trials)}
        rivals = [trial for trial in others if trial is best_of[trial.config["algorithm"]]]
        close = _within(rivals, winner, _CLOSE_BY_ANOTHER_ALGORITHM)
        close += _within([trial for trial in others if trial not in rivals], winner, _CLOSE)
        return [trial.config for trial in [winner, *close][:_MAX_CANDIDATES]]

    def cost(self, config: Config) -> float | None:
        return next((trial.cost for trial in self.trials if trial.config == config), None)


class KernelRecords:
    """Records by the digest of the kernel that they measured, whichever model it was tuned in."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._versions: dict[str | None, list[TaskVersion]] = {}
        for version in Reducer(records).versions.values():
            self._versions.setdefault(version.key.fingerprint.get("source"), []).append(version)

    def match(self, tasks: Sequence[KernelTask]) -> dict[KernelTask, RankedTrials | str]:
        """Each task's ranked trials, or why it has none."""
        found: dict[KernelTask, RankedTrials | str] = {}
        other_devices = set()
        for task in tasks:
            device = task.device_name or machine.cpu_name()
            versions = list(filter(_any_works, self._versions.get(task.kernel.digest, ())))
            if measured := _best_measured(task, device, versions):
                key, trials = measured
                found[task] = RankedTrials(trials)
                if key.device != device and task.target.unsupported_reason is None:
                    other_devices.add(key.device)
            else:
                found[task] = _best_imported(task, versions) or _why_not(task, versions)
        if other_devices:
            names = ", ".join(sorted(other_devices))
            _logger.warning("Some records were measured on %s, not here.", names)
        self._warn_of_unused_imports(tasks)
        return found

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


def _any_works(version: TaskVersion) -> bool:
    return any(record.trial.cost is not None for record in version.trials)


def _is_imported(version: TaskVersion) -> bool:
    return version.key.fingerprint.get(IMPORTED) == metaschedule.NAME


def _within(trials: Sequence[Trial], winner: Trial, factor: float) -> list[Trial]:
    return [trial for trial in trials if (trial.cost or 0) <= factor * (winner.cost or 0)]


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
