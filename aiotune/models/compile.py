"""`compile_model`: builds a model with its best records, checks it, and writes a library."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.models.extract import name_tasks
from aiotune.models.tuning.compiler_client import ModelOptions, open_compiler
from aiotune.models.tuning.record_lookup import KernelRecords, RankedTrials
from aiotune.process.offload import offload
from aiotune.records import log
from aiotune.tasks.c import toolchain

PathLike = str | os.PathLike[str]

_TOO_LARGE = "it is too large to run untuned; with the package onnxruntime it could be checked"

_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class CompileReport:
    path: Path
    tuned: list[str]
    """The tasks that used a record."""
    untuned: dict[str, str]
    """For each of the others, why it did not."""
    configs: dict[str, Config]
    """What each task was compiled with, unless its schedule was guessed."""
    estimated_latency: float | None
    """The weighted sum of the recorded seconds, if every task has a record."""
    latency: float | None
    """The whole model's seconds, if close configs were compared in it."""
    error: float | None
    """The outputs' distance from those of `checked_against`, relative to their largest value.

    None if nothing could be checked, as when the target cannot run here.
    """
    checked_against: str | None
    """`ONNX Runtime`, or else `the untuned model`."""


async def compile_model(
    model: Any,
    output: PathLike,
    *,
    records: PathLike | None = None,
    inputs: Mapping[str, Any] | None = None,
    compiler: PathLike | None = None,
    check: bool = True,
    **options: Unpack[ModelOptions],
) -> CompileReport:
    """Write `model`, with its weights and the best schedules in `records`, as a shared library.

    Give the options that `extract_tasks` was given. A task with no record gets its default. Where
    the records show close configs, those are compared in the whole model. `output` is written only
    if it agrees with ONNX Runtime, or else with the untuned model, on `inputs` (arrays by name) or
    else on random ones; unless `check=False`.
    `compiler` links it, and must be a cross-compiler for a target of another architecture.
    """
    path, linker, kernel_records = await offload(_prepare, output, records, compiler)
    async with open_compiler(model, options) as client:
        kernels, target = await client.extract()
        tasks = name_tasks(kernels, target, options)
        found = await offload(kernel_records.match, tasks)
        tuned = {task: best for task, best in found.items() if isinstance(best, RankedTrials)}
        untuned = {task.name: why for task, why in found.items() if isinstance(why, str)}
        if records is not None:
            for name, why in untuned.items():
                _logger.warning("%s is not tuned: %s.", name, why)
        candidates = {task.kernel.digest: [task.default] for task in tasks if task.default}
        candidates |= {task.kernel.digest: best.candidates() for task, best in tuned.items()}
        given = candidates, inputs and dict(inputs), check
        reference = await client.call("compiling", "prepare", *given)
        choice, latency = await client.call("comparing the configs of", "compare", alone=True)
        names = {task.kernel.digest: task.name for task in tasks}
        source = _source(model, path)
        error = await client.call("compiling", "write", linker, str(path), names, source)
    if error is None and check:
        why = f"{reference} gives no finite value. Try other inputs" if reference else _TOO_LARGE
        why = target.unsupported_reason or why
        _logger.warning("The outputs were not checked: %s.", why)
    costs = {task: best.cost(choice[task.kernel.digest]) for task, best in tuned.items()}
    seconds = sum(task.weight * (cost or 0) for task, cost in costs.items())
    estimate = None if untuned or None in costs.values() else seconds
    configs = {name: choice[digest] for digest, name in names.items() if digest in choice}
    return CompileReport(
        path, [task.name for task in tuned], untuned, configs, estimate, latency, error, reference
    )


def _source(model: Any, library: Path) -> str | None:
    """The ONNX file's path relative to the library, so that `aiotune run` can compare."""
    if not isinstance(model, str | os.PathLike) or os.fspath(model).endswith(".pt2"):
        return None
    file = Path(model).expanduser().absolute()
    return os.path.relpath(file, library.parent) if file.drive == library.drive else None


def _prepare(
    output: PathLike, folder: PathLike | None, compiler: PathLike | None
) -> tuple[Path, Sequence[str], KernelRecords]:
    path = Path(output).expanduser().absolute()
    records = None if folder is None else Path(folder).expanduser()
    if path.suffix not in (".so", ".dylib"):
        raise InputError(f"The output is a shared library, so name it {path.stem}.so.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: it is a folder, or its folder is not writable.")
    if records is not None and not records.exists():
        raise InputError(f"There are no records at {records}: it does not exist.")
    kernel_records = KernelRecords(() if records is None else log.read(records, _logger.warning))
    linker = toolchain.find(None if compiler is None else [os.fspath(compiler)], cplusplus=False)
    return path, linker.command, kernel_records
