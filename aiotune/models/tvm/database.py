"""The parts of importing and exporting a MetaSchedule database that need TVM, in a worker."""

import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from aiotune.core.errors import AiotuneError, TuningError
from aiotune.models.extract import name_tasks
from aiotune.models.runtime.extra import TVM_VERSION
from aiotune.models.tuning.compiler_client import CompilerClient, ModelOptions, open_compiler
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.record_lookup import KernelRecords
from aiotune.models.tuning.worker_objects import WorkerObject, database_service
from aiotune.process.payload import Payload
from aiotune.records.formats import metaschedule
from aiotune.records.record import TRIAL, Record

_logger = logging.getLogger("aiotune")


async def identify_kernels(records_file: Path) -> dict[str, str]:
    """Map each workload's hash to its kernel's digest, which a record needs to be compiled."""
    modules = dict(filter(None, metaschedule.workloads_beside(records_file)))
    try:
        async with _open(records_file, {}) as compiler:
            digests: dict[str, str] = await compiler.call("reading", "identify", modules)
    except AiotuneError as error:
        _logger.warning("These records cannot be compiled unless imported again: %s", error)
        return {}
    if unread := len(modules) - len(digests):
        _logger.warning(
            "TVM %s cannot read %d of the %d workloads, which may be from another version. Their "
            "records can be compared, but not compiled.",
            *(TVM_VERSION, unread, len(modules)),
        )
    return digests


async def export_database(
    model: Any, records: Sequence[Record], folder: Path, options: ModelOptions
) -> tuple[int, int]:
    """Write a database, and return its numbers of tasks and trials. What is left out is logged."""
    async with _open(model, options | {"templates": False}) as compiler:
        kernels, target = await compiler.extract()
        tasks = name_tasks(kernels, target, options)
        chosen, lost_race = {}, 0
        for task, found in KernelRecords(records).match(tasks).items():
            if not isinstance(found, RankedTrials):
                _logger.warning("%s is left out: %s.", task.name, found)
                continue
            # TVM takes the least time, and must not take one that lost the race.
            winning_cost = found.trials[0].cost or 0
            kept = [trial for trial in found.trials if (trial.cost or 0) >= winning_cost]
            chosen[task.kernel.digest] = [(trial.config, trial.cost) for trial in kept]
            lost_race += len(found.trials) - len(kept)
        _explain_omissions(records, {task.kernel.digest for task in tasks}, lost_race)
        if not chosen:
            raise TuningError(
                f"No record is of a kernel of {compiler.name} as TVM generates it. Tune it with "
                "--no-templates, and export with the same --threads, --target and --layout."
            )
        written: int = await compiler.call("exporting", "export", chosen, str(folder))
    return len(chosen), written


def _explain_omissions(records: Sequence[Record], digests: set[str], lost_race: int) -> None:
    trials = [record for record in records if record.kind == TRIAL]
    ours = [record for record in trials if record.task_key.fingerprint.get("source") in digests]
    others = len(trials) - len(ours)
    counts = {
        "of other tasks, or of aiotune's templates, which TVM cannot describe": others,
        "that failed": sum(record.trial.cost is None for record in ours),
        "that timed better in the search than the winner did in the race": lost_race,
    }
    for which, count in counts.items():
        if count:
            _logger.warning("Left out the trials %s: %d.", which, count)


@contextlib.asynccontextmanager
async def _open(file: Any, options: ModelOptions) -> AsyncIterator[CompilerClient]:
    async with open_compiler(file, options) as compiler:
        service = WorkerObject(database_service, compiler.payload.pickled)
        yield dataclasses.replace(compiler, payload=Payload.of(service, "The model"))
