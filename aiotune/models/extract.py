"""`extract_tasks`: a model's kernels, as named and weighted tasks."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, Unpack

from aiotune.core.errors import AiotuneError, InputError
from aiotune.models.tuning.compiler_client import ModelOptions, open_compiler, user_templates
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tvm.schedule_task import ScheduleTask
from aiotune.models.types import Board, Kernel, Target
from aiotune.tasks.task import Task

_logger = logging.getLogger("aiotune")
_FIX_THE_SIZES = " It is offered only fixed sizes, so give --input-shapes (input_shapes=)."


async def extract_tasks(
    model: Any,
    *,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    compiler: str | os.PathLike[str] | None = None,
    **options: Unpack[ModelOptions],
) -> list[Task]:
    """One task for each distinct kernel of `model`, weighted by its calls, the heaviest first.

    `model` is the path of an ONNX or `.pt2` file, an `onnx.ModelProto` or a `torch.export` program.
    `input_shapes` fixes symbolic sizes. A layer with sizes left open is a task at each of a few:
    those of `samples`, a list of real inputs or a folder of .npz files. `target` is this CPU by
    default, and `threads` all its cores. `templates` lists some of your own, or is False for
    generated spaces alone, and `winograd=False` leaves that algorithm out. `layout="NHWC"` converts
    the convolutions that get generated spaces. `timeout` bounds each stage, in seconds.
    `compile_model` explains `skip_padding`, `precision`, `max_error` and `standalone`.

    With `rpc_tracker` (`"host:port"`) and `rpc_key`, candidates are linked by `compiler` and timed
    on the board that has registered with TVM's tracker under that key.
    """
    board = Board.of(rpc_tracker, rpc_key, None if compiler is None else os.fspath(compiler))
    if board is not None and options.get("target") is None:
        raise InputError("Say which CPU the board has, as in --target cortex-a76 --threads 4.")
    async with open_compiler(model, options) as client:
        kernels, target = await client.extract()
        if client.prefers_generated:
            try:
                kernels, target = await client.extract("extract_generated")
            except AiotuneError as refusal:
                _logger.warning("Its heavy operators will run in ONNX Runtime. %s", refusal)
    if not kernels:
        raise InputError(
            f"{client.name} has nothing to tune: once constants are folded, it only passes on its "
            "inputs, or runs in ONNX Runtime. It can be compiled as it is."
        )
    if client.sizes is not None and options.get("samples") is None:
        advice = "To tune for your own sizes, give --samples (samples=)."
        _logger.warning("The tasks are for %s. %s", client.sizes, advice)
    fitting = {name for kernel in kernels for name in kernel.own}
    for template in user_templates(options):
        if template.name not in fitting:
            advice = "" if client.sizes is None else _FIX_THE_SIZES
            _logger.warning("The template %s fits no layer.%s", template.name, advice)
    if board is not None and target.is_gpu:
        raise InputError("Only a board's CPU can be tuned over RPC.")
    tasks = name_tasks(kernels, dataclasses.replace(target, board=board), options)
    for task in tasks:
        task.model_sizes = client.sizes
    return list(tasks)


def name_tasks(
    kernels: Sequence[Kernel], target: Target, options: ModelOptions, taken: Sequence[str] = ()
) -> list[KernelTask]:
    """A task for each kernel, the heaviest first, under a distinct name that is not `taken`."""
    ordered = sorted(kernels, key=lambda k: (-k.calls * k.flops, k.operators, k.key))
    short = Counter(kernel.name(1) for kernel in ordered)
    used = Counter(name.partition(" #")[0] for name in taken)
    tasks = []
    for kernel in ordered:
        name = kernel.name(1 if short[kernel.name(1)] == 1 else 2)
        used[name] += 1
        if used[name] > 1:
            name += f" #{used[name]}"
        tasks.append(_task(kernel, target, options, name))
    return tasks


def _task(kernel: Kernel, target: Target, options: ModelOptions, name: str) -> KernelTask:
    if kernel.default is None or target.cpu is None:
        return ScheduleTask(kernel, target, name=name, weight=kernel.calls)
    from aiotune.models.graph.layer import Layer
    from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
    from aiotune.models.tuning.layer_task import LayerTask  # Brings in NumPy.

    own = tuple(template for template in user_templates(options) if template.name in kernel.own)
    layer = Layer.from_json(kernel.ir)
    winograd = options.get("winograd", True)
    algorithms = LayerAlgorithms(layer, target.cpu, winograd, own, kernel.sizes)
    return LayerTask(kernel, target, algorithms, name=name, weight=kernel.calls)
