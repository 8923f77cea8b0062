"""What C calls back during a run: pieces for ONNX Runtime, and a tracer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.runtime import c_interface
from aiotune.models.runtime.fallback import FallbackPiece
from aiotune.models.runtime.memory import array_at

Visitor = Callable[[str, NDArray[Any]], object]


@dataclass
class CallContext:
    """The state of one run. An exception cannot pass through C, so it waits in `error`."""

    pieces: Sequence[FallbackPiece]
    inputs: Sequence[Any]
    outputs: list[Any]
    visit: Visitor | None
    pieces_done: int = 0
    error: BaseException | None = None


def _run_piece(context: CallContext, index: int, inputs: Any, outputs: Any) -> int:
    """A port with a `position` is the model's own, and passes straight to or from the caller."""
    try:
        piece = context.pieces[index]
        given = [
            context.inputs[port["position"]] if "position" in port else _view(inputs[i], port)
            for i, port in enumerate(piece.inputs)
        ]
        planned = [
            None if "position" in port else _view(outputs[i], port)
            for i, port in enumerate(piece.outputs)
        ]
        for port, result in zip(piece.outputs, piece.run(given, planned), strict=True):
            if port.get("position") is not None:
                context.outputs[port["position"]] = result
        context.pieces_done += 1
    except BaseException as error:
        context.error = error
        return 1
    return 0


def _trace_value(context: CallContext, pointer: Any) -> None:
    try:
        value = pointer.contents
        dtype, rank = np.dtype(value.dtype.decode()), value.tensor.rank
        shape, strides = value.tensor.shape[:rank], value.strides[:rank]
        span = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
        flat = array_at(value.tensor.data, [span if all(shape) else 0], dtype)
        steps = [stride * dtype.itemsize for stride in strides]
        array = np.lib.stride_tricks.as_strided(flat, shape, steps, writeable=False)
        if context.visit is not None and context.error is None:
            context.visit(value.name.decode(), array)
    except BaseException as error:
        context.error = error


def _view(tensor: c_interface.Tensor, port: dict[str, Any]) -> NDArray[Any]:
    return array_at(tensor.data, tensor.shape[: tensor.rank], np.dtype(port["dtype"]))


run_piece = c_interface.FallbackCallback(_run_piece)
trace_value = c_interface.TraceCallback(_trace_value)
