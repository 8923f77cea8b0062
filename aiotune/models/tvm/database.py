"""The parts of importing and exporting a MetaSchedule database that need TVM, in a worker."""

import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from aiotune.core.errors import AiotuneError, TuningError
from aiotune.models.extra import TVM_VERSION
from aiotune.models.extract import name_tasks
from aiotune.models.lazy_import import Remote
from aiotune.models.tuning.compiler_client import CompilerClient, ModelOptions, open_compiler
from aiotune.models.tuning.record_lookup import Archive, Shortlist
from aiotune.process.payload import Payload
from aiotune.records.formats import metaschedule
from aiotune.records.record import TRIAL, Record

_logger = logging.getLogger("aiotune")


async def identify_kernels(records_file: Path) -> dict[str, str]:
    """Our digest for each workload's hash. Without one, records can be read but not compiled."""
    modules = dict(filter(None, metaschedule.workloads_beside(records_file)))
    try:
        async with _open(records_file, {}) as frontend:
            digests: dict[str, str] = await frontend.call("reading", "identify", modules)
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
    """Returns how many tasks and trials it holds. What is left out is logged."""
    async with _open(model, options | {"templates": False}) as frontend:
        kernels, target = await frontend.extract()
        tasks = name_tasks(kernels, target, options)
        chosen, lucky = {}, 0
        for task, found in Archive(records).match(tasks).items():
            if not isinstance(found, Shortlist):
                _logger.warning("%s is left out: %s.", task.name, found)
                continue
            # TVM takes the least time, and must not take one that lost the race.
            kept = [one for one in found.trials if (one.cost or 0) >= (found.trials[0].cost or 0)]
            chosen[task.kernel.digest] = [(one.config, one.cost) for one in kept]
            lucky += len(found.trials) - len(kept)
        _explain_omissions(records, {task.kernel.digest for task in tasks}, lucky)
        if not chosen:
            raise TuningError(
                f"No record is of a kernel of {frontend.name} as TVM generates it. Tune it with "
                "--no-templates, and export with the same --threads, --target and --layout."
            )
        written: int = await frontend.call("exporting", "export", chosen, str(folder))
    return len(chosen), written


def _explain_omissions(records: Sequence[Record], digests: set[str], lucky: int) -> None:
    trials = [record for record in records if record.kind == TRIAL]
    mine = [one for one in trials if one.subject.fingerprint.get("source") in digests]
    counts = {
        "of other tasks, or of aiotune's templates, which TVM cannot describe": (
            len(trials) - len(mine)
        ),
        "that failed": sum(one.trial.cost is None for one in mine),
        "that timed better in the search than the winner did in the race": lucky,
    }
    for which, count in counts.items():
        if count:
            _logger.warning("Left out the trials %s: %d.", which, count)


@contextlib.asynccontextmanager
async def _open(file: Any, options: ModelOptions) -> AsyncIterator[CompilerClient]:
    async with open_compiler(file, options) as frontend:
        service = Remote("database.extend", frontend.payload.pickled)
        yield dataclasses.replace(frontend, payload=Payload.of(service, "The model"))
