"""From a model and its records to a checked library."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import anyio

from aiotune import machine
from aiotune.errors import InputError
from aiotune.models.extract import name_tasks
from aiotune.models.facts import Target
from aiotune.models.frontend import ModelOptions, open_frontend
from aiotune.models.task import ScheduleTask
from aiotune.records import log
from aiotune.records.record import Record
from aiotune.records.standings import Standings
from aiotune.tasks import toolchain

PathLike = str | os.PathLike[str]

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class CompileReport:
    path: Path
    tuned: list[str]
    """The tasks that used a record."""
    untuned: dict[str, str]
    """For each of the others, why it did not."""
    estimated_latency: float | None
    """The weighted sum of the recorded seconds, if every task has a record."""
    error: float | None
    """The outputs' distance from the untuned model's, relative to their largest value.

    None if nothing could be checked, as when the target cannot run here.
    """


async def compile_model(
    model: Any,
    output: PathLike,
    *,
    records: PathLike | None = None,
    inputs: Mapping[str, Any] | None = None,
    compiler: PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> CompileReport:
    """Write `model`, with its weights and the best schedules in `records`, as a shared library.

    Give the options that `extract_tasks` was given. A task with no record gets a guessed schedule
    and a warning. `output` is written only if the library agrees with the untuned model, on
    `inputs` (arrays by name) or else on random ones.
    `compiler` links it, and must be a cross-compiler for a target of another architecture.
    """
    path, linker, standings = await anyio.to_thread.run_sync(_prepare, output, records, compiler)
    async with open_frontend(model, options) as frontend:
        kernels, target = await frontend.extract()
        tasks = name_tasks(kernels, target)
        found = _match(tasks, target, standings)
        chosen = {task: one for task, one in found.items() if isinstance(one, Record)}
        untuned = {task.name: one for task, one in found.items() if isinstance(one, str)}
        for name, why in untuned.items():
            _logger.warning("%s is not tuned: %s.", name, why)
        configs = {task.kernel.digest: record.trial.config for task, record in chosen.items()}
        arguments = configs, linker, str(path), inputs and dict(inputs)
        error = await frontend.call("compiling", "compile", *arguments)
    if error is None:
        why = target.obstacle or "the untuned model gives no finite value. Try other inputs"
        _logger.warning("The outputs were not checked: %s.", why)
    seconds = sum(task.weight * (record.trial.cost or 0) for task, record in chosen.items())
    tuned = [task.name for task in chosen]
    return CompileReport(path, tuned, untuned, None if untuned else seconds, error)


def _prepare(
    output: PathLike, folder: PathLike | None, compiler: PathLike | None
) -> tuple[Path, Sequence[str], Standings]:
    path = Path(output).expanduser().absolute()
    records = None if folder is None else Path(folder).expanduser()
    if path.suffix not in (".so", ".dylib"):
        raise InputError(f"The output is a shared library, so name it {path.stem}.so.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: it is a folder, or its folder is not writable.")
    if records is not None and not records.exists():
        raise InputError(f"There are no records at {records}: it does not exist.")
    standings = Standings()
    for record in () if records is None else log.read(records, _logger.warning):
        standings.add(record)
    linker = toolchain.find(None if compiler is None else [os.fspath(compiler)], cplusplus=False)
    return path, linker.command, standings


def _match(
    tasks: Sequence[ScheduleTask], target: Target, standings: Standings
) -> dict[ScheduleTask, Record | str]:
    """Each task's best record, whichever model it was tuned in; or why it has none."""
    device = target.gpu_name or machine.cpu_name()
    by_source: dict[str | None, list[Record]] = {}
    for record in standings.leaders(device):
        by_source.setdefault(record.subject.fingerprint.get("source"), []).append(record)
    found: dict[ScheduleTask, Record | str] = {}
    elsewhere = set()
    for task in tasks:
        alike = by_source.get(task.kernel.digest, [])
        identity = task.identity.items()
        fitting = [one for one in alike if identity <= one.subject.fingerprint.items()]
        if fitting:
            best = min(fitting, key=lambda one: (one.subject.device != device, one.trial.cost))
            found[task] = best
            elsewhere |= {best.subject.device} - {device}
        elif alike:
            others = " and ".join(sorted({_setting(one.subject.workload) for one in alike}))
            mine = _setting(task.workload)
            other_tools = "its records are from other rules, target options or another TVM"
            found[task] = (
                other_tools if others == mine else f"its records are for {others}, not {mine}"
            )
        else:
            found[task] = "it has no record"
    if elsewhere and target.obstacle is None:
        _logger.warning("Some records were measured on %s, not here.", ", ".join(sorted(elsewhere)))
    return found


def _setting(workload: dict[str, Any]) -> str:
    threads = workload.get("threads")
    return f"{workload.get('target')}{'' if threads is None else f' with threads={threads}'}"
