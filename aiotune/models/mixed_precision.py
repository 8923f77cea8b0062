"""The host's part in compiling with `precision="int8"`."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from aiotune.core.errors import AiotuneError
from aiotune.models.extract import name_tasks
from aiotune.models.tuning.compiler_client import CompilerClient, ModelOptions
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.types import Kernel, Target
from aiotune.records.trade_off import TradeOff

Found = dict[KernelTask, RankedTrials | str]
"""Each task's ranked trials, or why it has none."""

_logger = logging.getLogger("aiotune")


async def choose_mix(
    client: CompilerClient,
    found: Mapping[KernelTask, RankedTrials | str],
    target: Target,
    options: ModelOptions,
    linker: Sequence[str],
) -> Found:
    """From the tasks of both precisions to those of the mix that is to be written."""
    recorded = {t.kernel.key: best for t, best in found.items() if isinstance(best, RankedTrials)}
    runs_here = target.unsupported_reason is None
    await client.call("calibrating", "calibrate", recorded, linker)
    await client.call("timing the layers of", "time_layers", alone=runs_here)
    await client.call("measuring int8's error in", "try_mixes")
    reply = await client.call("timing int8 against float32 in", "settle_mix", alone=runs_here)
    kernels = {kernel.key: kernel for kernel in map(Kernel.of, reply["kernels"])}
    mixed: Found = {
        task: best for task, best in found.items() if kernels.pop(task.kernel.key, None)
    }
    # A pass that only this mix needs was never a task, so the user is not told to tune it.
    new = [k for k in kernels.values() if k.family != "rows" or k.key in reply["stand_ins"]]
    for task in name_tasks(new, target, options, [task.name for task in found]):
        mixed[task] = "it has no record"
    for task in mixed:
        if lender := reply["stand_ins"].get(task.kernel.key):
            mixed[task] = dataclasses.replace(recorded[lender], borrowed=True)
    return mixed


def keep_for_report(trade_off: TradeOff, records: Path, library: Path) -> None:
    try:
        if records.is_dir():
            trade_off.save(records, library.stem)
    except (AiotuneError, OSError) as failure:
        _logger.warning("`aiotune report` will not show int8's trade-off: %s", failure)
