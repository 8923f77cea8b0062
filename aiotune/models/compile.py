"""`compile_model`: builds a model with its best records, checks it, and writes a library."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config
from aiotune.models.extract import name_tasks
from aiotune.models.mixed_precision import choose_mix, keep_for_report
from aiotune.models.tuning.compiler_client import CompilerClient, ModelOptions, open_compiler
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.record_lookup import KernelRecords
from aiotune.models.types import Kernel, Target
from aiotune.process.offload import offload
from aiotune.records import log
from aiotune.records.trade_off import TradeOff
from aiotune.tasks.c import toolchain

if TYPE_CHECKING:
    from aiotune.models.tuning.samples import Sample

PathLike = str | os.PathLike[str]

_SLIGHT_SHARE = 0.002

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
    """The weighted sum of the recorded seconds, if every task has a record of its own. If the model
    was timed, its time outside those layers is added."""
    latency: float | None
    """The whole model's seconds, if it was timed. With open sizes, both are means over those."""
    error: float | None
    """The outputs' distance from those of `checked_against`, relative to their largest value.

    None if nothing could be checked, as when the target cannot run here. It is not the measure
    that `max_error` limits: see `trade_off`.
    """
    checked_against: str | None
    """`ONNX Runtime`, or `PyTorch` for its programs."""
    fallback: list[str] = field(default_factory=list)
    """The nodes that run in ONNX Runtime, each as its operator and its name."""
    fallback_share: float | None = None
    """The part of the time that those take, if the model was timed."""
    precision: dict[str, str] = field(default_factory=dict)
    """What each task computes in."""
    sizes: str | None = None
    """The open sizes that the configs were chosen for, in words."""
    trade_off: TradeOff | None = None
    """With `precision="int8"`: the error, and each layer's time saved and error added."""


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
    """Write `model`, with its weights and the best configs in `records`, as a shared library.

    Give the options that `extract_tasks` was given. A task with no record gets its default. Where
    the records show close configs, those are compared in the whole model. `output` is written only
    if it agrees with ONNX Runtime, or with PyTorch for its programs, on `samples` and `inputs`
    (arrays by name), or else on random ones; unless `check=False`.
    `compiler` links it, and must be a cross-compiler for a target of another architecture.

    `skip_padding` leaves masked positions out, and makes their outputs zero. With
    `precision="int8"`, layers may be quantised while each output's relative L2 error on the samples
    is within `max_error`. `standalone` refuses a model that needs ONNX Runtime, and also writes a
    C header.
    """
    job = await offload(_Job.of, model, output, records, inputs, compiler, check)
    if isinstance(samples := options.get("samples"), Iterator):  # It may be read twice.
        options["samples"] = await offload(functools.partial(list, samples))
    async with open_compiler(model, options) as client:
        kernels, target = await client.extract()
        # Untuned, a generated space is slower than ONNX Runtime, so Relax needs records.
        if not (client.prefers_generated and job.records and job.records.has_schedules):
            return await job.run(client, kernels, target, options)
        try:
            kernels, target = await client.extract("extract_generated")
            if job.records.has_any(kernels):
                return await job.run(client, kernels, target, options)
        except AiotuneError as failure:
            _logger.warning("Its heavy operators will run in ONNX Runtime. %s", failure)
    async with open_compiler(model, options) as client:
        return await job.run(client, *await client.extract(), options)


@dataclass(frozen=True)
class _Job:
    path: Path
    source: str | None
    records: KernelRecords | None
    inputs: "Sample | None"
    linker: Sequence[str]
    check: bool
    folder: Path | None

    @classmethod
    def of(
        cls,
        model: Any,
        output: PathLike,
        folder: PathLike | None,
        inputs: Mapping[str, Any] | None,
        compiler: PathLike | None,
        check: bool,
    ) -> "_Job":
        from aiotune.models.tuning.samples import as_sample  # Brings in NumPy.

        path = Path(output).expanduser().absolute()
        stored = None if folder is None else Path(folder).expanduser()
        if path.suffix not in (".so", ".dylib", ".dll"):
            raise InputError(f"The output is a shared library, so name it {path.stem}.so.")
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: it is a folder, or its folder is not writable.")
        if stored is not None and not stored.exists():
            raise InputError(f"There are no records at {stored}: it does not exist.")
        records = None if stored is None else KernelRecords(log.read(stored, _logger.warning))
        linker = toolchain.find(
            None if compiler is None else [os.fspath(compiler)], cplusplus=False
        )
        given = as_sample("the feed given as inputs", inputs) if inputs else None
        return cls(path, _source(model, path), records, given, linker.command, check, stored)

    async def run(
        self, client: CompilerClient, kernels: list[Kernel], target: Target, options: ModelOptions
    ) -> CompileReport:
        tasks = name_tasks(kernels, target, options)
        found = await offload((self.records or KernelRecords(())).match, tasks)
        if options.get("precision") == "int8":
            found = await choose_mix(client, found, target, options, self.linker)
            tasks = list(found)
        tuned = {task: best for task, best in found.items() if isinstance(best, RankedTrials)}
        untuned = {task.name: why for task, why in found.items() if isinstance(why, str)}
        if self.records is not None:
            for task in _worth_a_warning(tasks, options):
                if task.name in untuned:
                    _logger.warning("%s is not tuned: %s.", task.name, untuned[task.name])
        recorded = {task.kernel.key: best for task, best in tuned.items()}
        names = {task.kernel.key: task.name for task in tasks}
        arguments = (
            recorded,
            names,
            self.linker,
            self.path.name,
            self.source,
            self.inputs,
            self.check,
        )
        is_timed = await client.call("compiling", "build", *arguments)
        chosen = await client.call("comparing the configs of", "compare", alone=is_timed)
        checked = await client.call("checking", "write", str(self.path))
        for warning in checked["warnings"]:
            _logger.warning("%s", warning)
        if self.check and target.unsupported_reason:
            _logger.warning("The outputs were not checked: %s.", target.unsupported_reason)
        choice, timing, fallback = chosen["choice"], chosen["timing"], chosen["fallback"]
        estimate = None if untuned or not tasks else _weighted_seconds(tuned, choice)
        if estimate is not None and timing:
            estimate += max(timing["latency"] - timing["in_layers"], 0)
        trade_off = checked["trade_off"] and TradeOff.of(checked["trade_off"])
        if trade_off and self.folder is not None:
            await offload(keep_for_report, trade_off, self.folder, self.path)
        return CompileReport(
            path=self.path,
            tuned=[task.name for task in tuned],
            untuned=untuned,
            configs={name: choice[key] for key, name in names.items() if key in choice},
            estimated_latency=estimate,
            latency=timing and timing["latency"],
            error=checked["error"],
            checked_against=checked["checked_against"],
            fallback=fallback,
            fallback_share=timing and timing["fallback_share"],
            precision={task.name: task.kernel.precision for task in tasks},
            sizes=client.sizes,
            trade_off=trade_off,
        )


def _weighted_seconds(
    tuned: Mapping[KernelTask, RankedTrials], choice: Mapping[str, Config]
) -> float | None:
    """A config that was chosen with no record of its own counts as its task's winner."""
    if any(best.borrowed for best in tuned.values()):
        return None
    return sum(
        task.weight * (best.cost(choice[task.kernel.key]) or best.trials[0].cost or 0)
        for task, best in tuned.items()
    )


def _worth_a_warning(tasks: Sequence[KernelTask], options: ModelOptions) -> list[KernelTask]:
    """`skip_padding` adds slight layers, which records that were tuned without it must lack."""
    work = {task: task.weight * (task.flops or 0) for task in tasks}
    least = _SLIGHT_SHARE * sum(work.values()) if options.get("skip_padding") else 0
    return [task for task in tasks if work[task] >= least]


def _source(model: Any, library: Path) -> str | None:
    """The ONNX file's path relative to the library, so that `aiotune run` can compare."""
    if not isinstance(model, str | os.PathLike) or os.fspath(model).endswith(".pt2"):
        return None
    file = Path(model).expanduser().absolute()
    return os.path.relpath(file, library.parent) if file.drive == library.drive else None
