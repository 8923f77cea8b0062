"""The trials of one task, a table for each workload, as a dispatcher is fitted to them."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

from aiotune.core.errors import InputError
from aiotune.core.trial import Trial
from aiotune.records.record import TaskKey
from aiotune.records.reducer import Reducer, TaskVersion

Table = tuple[TaskKey, list[Trial]]

_logger = logging.getLogger("aiotune")


def table_of(key: TaskKey, trials: Iterable[Trial], winner: Trial | None) -> Table:
    """A table whose best is `winner`: that was raced, so no lucky timing puts another ahead."""
    if winner is None or winner.cost is None:
        return key, list(trials)
    behind = math.nextafter(winner.cost, -math.inf if key.maximize else math.inf)
    others = (
        trial if trial.cost is None or key.prefers(winner, trial) else replace(trial, cost=behind)
        for trial in trials
    )
    return key, [*others, winner]


def tables_of(reducer: Reducer, name: str, device: str) -> list[Table]:
    """A task's tables on `device`, or else on the device where it was tuned last.

    The reducer must have kept its trials. Workloads that were last tuned with other keys or knobs
    than the latest one are of an earlier form of the task, and are left out.
    """
    versions = [version for version in reducer.current_versions() if version.key.name == name]
    working = [version for version in versions if version.leader]
    if not working:
        raise nothing_worked(name)
    latest = max(working, key=lambda version: (version.key.device == device, _time(version)))
    versions = [version for version in versions if version.key.device == latest.key.device]
    alike = [version for version in versions if _form(version) == _form(latest)]
    if left_out := len(versions) - len(alike):
        _logger.warning(
            "%s: left out %d of %d workloads, which were tuned with other keys or knobs.",
            *(name, left_out, len(versions)),
        )
    return [
        table_of(
            version.key,
            (record.trial for _, record in version.outcomes()),
            version.leader.trial if version.leader else None,
        )
        for version in alike
    ]


def nothing_worked(name: str) -> InputError:
    return InputError(f"No config of {name} has worked, so there is nothing to dispatch to.")


def _time(version: TaskVersion) -> float:
    return max(record.time for record in (version.leader, *version.trials[-1:]) if record)


def _form(version: TaskVersion) -> object:
    record = version.leader or next(reversed(version.trials), None)
    return set(version.key.workload), record and set(record.trial.config), version.key.maximize
