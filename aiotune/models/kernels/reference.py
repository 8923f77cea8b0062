"""What a layer should give, in plain NumPy. Every candidate is checked against this."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Layer
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.strides import POSITION, Strided

Array = NDArray[Any]

_NEED_POSITIVE = {"sqrt", "log", "log1p", "divide", "power"}
_INTEGER_RANGES = ((0, 64), (1, 8), (0, 2), (1, 2), (0, 1))
"""Tried in turn, until a layer's indices are in range and its divisors are not 0."""


def make_arrays(layer: Layer, rng: np.random.Generator) -> tuple[list[Array | None], Array | None]:
    """Random inputs and extras for a layer of fixed sizes, and its weights.

    Positions have None. A table that is looked up is only as long as these indices need.
    """
    positive = any(step.op in _NEED_POSITIVE for step in layer.epilogue)
    # Sums stay near 1, where a sigmoid after them hides no error.
    scale = max(layer.terms, 1) ** (-1 if positive else -0.5)

    def values(dtype: str, shape: Any, integers: tuple[int, int]) -> Array:
        if dtype.startswith("float"):
            uniform = rng.random(shape, np.float32)
            return np.asarray(uniform + 0.5 if positive else 4 * uniform - 2, dtype)
        if dtype == "bool":
            return np.asarray(rng.random(shape) < 0.5)
        if dtype in ("int8", "uint8") and layer.kind != "rows":
            integers = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
        return rng.integers(*integers, shape).astype(dtype)

    weights = None
    if layer.weights is not None:
        weights = values(layer.weight_dtype, layer.weights, (0, 1))
        weights *= scale if layer.weight_dtype == "float32" else 1
    for integers in _INTEGER_RANGES:
        arrays = [
            None
            if layout.dtype == POSITION
            else values(layout.dtype, max(layout.span, 0), integers)
            for layout in layer.inputs + layer.extras
        ]
        if layer.kind == "matmul":
            arrays[1] *= scale  # type: ignore[operator]

        def lengthen(at: int, needed: int) -> None:
            if len(arrays[at]) < needed:  # type: ignore[arg-type]  # noqa: B023
                arrays[at] = values(arrays[at].dtype.name, needed, integers)  # type: ignore[union-attr]  # noqa: B023

        try:
            if any(
                step.op in (TAKE, "index") or step.dtype != "float32" for step in layer.epilogue
            ):
                _evaluate(layer, arrays, weights, lengthen)
        except (IndexError, ZeroDivisionError):
            continue
        return arrays, weights
    raise ValueError("no random input keeps this layer's indices in range")


def compute(layer: Layer, arrays: Sequence[Array | None], weights: Array | None) -> Array:
    """The flat output. `arrays` are the flat inputs, then the flat extras."""
    result = _evaluate(layer, arrays, weights, lambda at, needed: None)
    flat = np.zeros(layer.output.span, layer.output.dtype)
    _view(flat, layer.output)[...] = np.atleast_1d(result)[..., : layer.output.shape[-1]]
    return flat


def _evaluate(
    layer: Layer,
    arrays: Sequence[Any],
    weights: Array | None,
    before_take: Callable[[int, int], None],
) -> Any:
    """`before_take` is told which array is about to be looked up, and how long it must be."""
    layouts, values = layer.inputs + layer.extras, list[Any]()
    for step in layer.epilogue:
        operands = [values[used] for used in step.uses]
        if step.op in ("divide", "remainder") and "int" in step.dtype and not np.all(operands[1]):
            raise ZeroDivisionError
        with np.errstate(all="ignore"):
            if step.op == RESULT:
                inputs = [_view(*pair) for pair in zip(arrays, layer.inputs, strict=False)]
                value = _operate(layer, inputs, weights)
            elif step.op in (EXTRA, TAKE):
                at = len(layer.inputs) + int(step.detail)
                value = _read(arrays, at, layouts[at], operands, before_take)
            elif step.op == CONSTANT:
                value = np.array(step.detail).astype(int if step.dtype == "bool" else step.dtype)
            elif step.op == "row_sum":
                wide = np.float64 if step.dtype == "float32" else step.dtype
                value = np.broadcast_to(operands[0], layer.shape).sum(-1, wide, keepdims=True)
            elif step.op == "row_max":
                value = np.broadcast_to(operands[0], layer.shape).max(-1, keepdims=True)
            else:
                value = OPERATIONS[step.op](*operands)
            values.append(np.asarray(value).astype(step.dtype, copy=False))
    return values[-1]


def _read(
    arrays: Sequence[Any],
    at: int,
    layout: Strided,
    further: Sequence[Array],
    before_take: Callable[[int, int], None],
) -> Any:
    if layout.dtype != POSITION and not further:
        return _view(arrays[at], layout)
    axes = np.indices(layout.shape, sparse=True)
    offsets = sum(map(np.multiply, axes, layout.strides), layout.offset) + sum(further)
    if layout.dtype == POSITION:
        return offsets
    if offsets.min(initial=0) < 0:
        raise IndexError
    before_take(at, offsets.max(initial=-1) + 1)
    return arrays[at][offsets]


def _view(flat: Array, layout: Strided) -> Array:
    if layout.dtype == POSITION:
        flat = np.arange(layout.span)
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
        case "cumsum":
            return data.cumsum(-1, data.dtype)
        case "nonzero":
            return np.append(np.flatnonzero(data), [0] * layer.shape[0])[: layer.shape[0]]
        case "reduce_sum":
            return data.sum(1, np.float64 if data.dtype.kind == "f" else data.dtype)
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
