"""What a layer should give, in plain NumPy. Every candidate is checked against this."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.layers.layer import CONSTANT, EXTRA, RESULT, Layer
from aiotune.models.layers.strides import Strided

Array = NDArray[Any]

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf, [np.float32])(x),
    "row_sum": lambda x: x.sum(-1, np.float64, keepdims=True),
    "row_max": lambda x: x.max(-1, keepdims=True),
}


def compute(layer: Layer, arrays: Sequence[Array], weights: Array | None) -> Array:
    """`arrays` are the flat inputs, then the flat extras."""
    views = [_view(*pair) for pair in zip(arrays, layer.inputs + layer.extras, strict=True)]
    inputs, extras = views[: len(layer.inputs)], views[len(layer.inputs) :]
    values: list[Any] = []
    with np.errstate(all="ignore"):
        for step in layer.epilogue:
            if step.op == RESULT:
                values.append(_operate(layer, inputs, weights))
            elif step.op == EXTRA:
                values.append(extras[int(step.detail)])
            elif step.op == CONSTANT:
                values.append(np.float32(step.detail))
            else:
                values.append(OPERATIONS[step.op](*(values[at] for at in step.uses)))
    flat = np.zeros(layer.output.span, np.float32)
    _view(flat, layer.output)[...] = values[-1][..., : layer.output.shape[-1]]
    return flat


def _view(flat: Array, layout: Strided) -> Array:
    strides = [stride * flat.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(flat[layout.offset :], layout.shape, strides)


def _operate(layer: Layer, inputs: Sequence[Array], weights: Any) -> Any:
    data = inputs[0]
    match layer.kind:
        case "dense":
            return np.ascontiguousarray(data) @ weights
        case "matmul":
            return np.ascontiguousarray(data) @ np.ascontiguousarray(inputs[1])
        case "concat":
            return np.concatenate(inputs, layer.axis)
        case "reduce_sum":
            return data.sum(1, np.float64)
        case "reduce_max":
            return data.max(1)
        case "max_pool":
            return functools.reduce(np.maximum, _taps(layer, data, -np.inf))
        case "avg_pool":
            assert layer.window is not None
            ones = np.ones_like(data[..., :1])
            return sum(_taps(layer, data, 0)) / sum(_taps(layer, ones, layer.window.counts_padding))
    pairs = zip(_taps(layer, data, 0), weights.reshape(-1, *weights.shape[2:]), strict=True)
    return np.reshape(sum(_mix(tap, matrix, layer.groups) for tap, matrix in pairs), layer.shape)


def _mix(pixels: Array, matrix: Array, groups: int) -> Any:
    depth = len(matrix)
    if depth == 1:
        return pixels[..., None] * matrix.reshape(groups, -1)
    rows = pixels.reshape(-1, groups, depth).swapaxes(0, 1)
    return (rows @ matrix.reshape(depth, groups, -1).swapaxes(0, 1)).swapaxes(0, 1)


def _taps(layer: Layer, image: Array, fill: float) -> Iterator[Array]:
    """For each place in the window, the pixel that each output sees there."""
    window = layer.window
    assert window is not None
    padded = np.pad(
        image,
        [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)],
        constant_values=fill,
    )
    # A pool that rounds its size up looks past the padding, at what counts for nothing.
    beyond = [(0, 0), *((0, stride) for stride in window.strides), (0, 0)]
    padded = np.pad(padded, beyond, constant_values=min(fill, 0))
    (down, across), (_, height, width, _) = window.strides, layer.shape
    for y, x in itertools.product(*map(range, window.size)):
        top, left = y * window.dilation[0], x * window.dilation[1]
        yield padded[:, top::down, left::across][:, :height, :width]
