"""Finds, in the records, the configs that each of a model's tasks could be compiled with."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tvm.schedule_task import ScheduleTask
from aiotune.records.formats import metaschedule
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.record import IMPORTED, TRIAL, Record, TaskKey

_MOST = 4
_CLOSE, _CLOSE_BY_ANOTHER_ALGORITHM = 1.15, 1.4

_logger = logging.getLogger("aiotune")


@dataclass
class _Variant:
    subject: TaskKey
    trials: dict[str, Trial] = field(default_factory=dict)


@dataclass(frozen=True)
class Shortlist:
    trials: list[Trial]
    """All that worked, the winner first."""

    def entrants(self) -> list[Config]:
        """The winner; then the best of other algorithms, and the runners-up, if they are close."""
        winner, *others = self.trials
        if "algorithm" not in winner.config:
            return [winner.config]
        firsts = {one.config["algorithm"]: one for one in reversed(self.trials)}
        rivals = [one for one in others if one is firsts[one.config["algorithm"]]]
        close = _within(rivals, winner, _CLOSE_BY_ANOTHER_ALGORITHM)
        close += _within([one for one in others if one not in rivals], winner, _CLOSE)
        return [one.config for one in [winner, *close][:_MOST]]

    def cost(self, config: Config) -> float | None:
        return next((one.cost for one in self.trials if one.config == config), None)


class Archive:
    """Records by the kernel that they measured, whichever model it was tuned in."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._standings = Leaderboard()
        self._variants: dict[str | None, dict[object, _Variant]] = {}
        for record in records:
            subject, key = record.subject, canonical(record.trial.config)
            self._standings.add(record)
            variants = self._variants.setdefault(subject.fingerprint.get("source"), {})
            variant = variants.setdefault((subject.task, subject.variant), _Variant(subject))
            if record.trial.cost is None:
                variant.trials.pop(key, None)
            elif record.kind == TRIAL:
                variant.trials[key] = record.trial

    def match(self, tasks: Sequence[KernelTask]) -> dict[KernelTask, Shortlist | str]:
        """Each task's shortlist, or why it has none."""
        found: dict[KernelTask, Shortlist | str] = {}
        elsewhere = set()
        for task in tasks:
            device = task.device_name or machine.cpu_name()
            alike = [
                one for one in self._variants.get(task.kernel.digest, {}).values() if one.trials
            ]
            identity = task.identity.items()
            fitting = [
                (one.subject, trials)
                for one in alike
                if identity <= one.subject.fingerprint.items()
                and (trials := self._ranked(one, task))
            ]
            if not fitting:
                found[task] = self._imported(task, alike) or _why_not(
                    task, [one.subject for one in alike]
                )
                continue
            conditions = task.conditions.items()
            subject, trials = min(
                fitting,
                key=lambda pair: (
                    pair[0].device != device,
                    not conditions <= pair[0].fingerprint.items(),
                    pair[1][0].cost,
                ),
            )
            found[task] = Shortlist(trials)
            if subject.device != device and task.target.obstacle is None:
                elsewhere.add(subject.device)
        if elsewhere:
            _logger.warning(
                "Some records were measured on %s, not here.", ", ".join(sorted(elsewhere))
            )
        self._mention_imported(found)
        return found

    def _imported(self, task: KernelTask, alike: Sequence[_Variant]) -> Shortlist | None:
        """MetaSchedule's, for this kind of target; and for this very one, if there are any."""
        device, threads = metaschedule.device_of(task.target.spec), task.target.threads
        fitting = []
        for one in alike if isinstance(task, ScheduleTask) else ():
            theirs = str(one.subject.workload.get("target"))
            if _is_imported(one.subject) and theirs.split()[:1] == device.split()[:1]:
                trials = self._ranked(one, task)
                if trials := [t for t in trials if theirs == device or not _has_intrinsics(t)]:
                    other_threads = one.subject.workload.get("threads", threads) != threads
                    fitting.append((theirs != device, other_threads, trials[0].cost, trials))
        return Shortlist(min(fitting, key=lambda one: one[:3])[3]) if fitting else None

    def _mention_imported(self, found: dict[KernelTask, Shortlist | str]) -> None:
        if all(isinstance(task, ScheduleTask) for task in found):
            return
        unused = self._variants.keys() - {task.kernel.digest for task in found} - {None}
        if any(_is_imported(one.subject) for key in unused for one in self._variants[key].values()):
            _logger.warning(
                "The records hold schedules from MetaSchedule, which do not apply to aiotune's "
                "templates. To use them, compile with --no-templates (templates=False)."
            )

    def _ranked(self, variant: _Variant, task: KernelTask) -> list[Trial]:
        trials = sorted(variant.trials.values(), key=lambda one: one.cost or 0)
        if leader := self._standings.leader_of_variant(variant.subject):
            trials = [leader.trial, *(one for one in trials if one.config != leader.trial.config)]
        return [one for one in trials if task.admits(one.config)]


def _is_imported(subject: TaskKey) -> bool:
    return subject.fingerprint.get(IMPORTED) == metaschedule.NAME


def _has_intrinsics(trial: Trial) -> bool:
    """Another model of CPU or GPU may lack those instructions."""
    return '"Tensorize"' in canonical(trial.config)


def _within(trials: Sequence[Trial], winner: Trial, factor: float) -> list[Trial]:
    return [one for one in trials if (one.cost or 0) <= factor * (winner.cost or 0)]


def _why_not(task: KernelTask, alike: Sequence[TaskKey]) -> str:
    if not alike:
        return "it has no record"
    others = " and ".join(sorted({_setting(one.workload) for one in alike}))
    if others == (mine := _setting(task.workload)):
        return "its records are from other templates or rules, target options or another TVM"
    return f"its records are for {others}, not {mine}"


def _setting(workload: dict[str, Any]) -> str:
    threads = workload.get("threads")
    return f"{workload.get('target')}{'' if threads is None else f' with threads={threads}'}"
