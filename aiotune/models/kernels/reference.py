"""What a layer should give, in plain NumPy. Every candidate is checked against this."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.block_weights import BlockFormat, unpack_codes
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Layer
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.strides import POSITION, Strided

Array = NDArray[Any]

_TIE = 2e-5
"""How near to a half a value counts as a tie, as a share of the largest that is rounded with it."""
_SCORES_AT_ONCE = 1 << 21


def bounds_at_ties(
    layer: Layer, arrays: Sequence[Array | None], weights: Array | None
) -> tuple[Array, Array] | None:
    """The least and the greatest right output, if the layer rounds. They differ only where a value
    is so near a tie that the last bits of float32 decide which way it goes."""
    if not any(step.op == "round" for step in layer.epilogue):
        return None
    down, up = (compute(layer, arrays, weights, ties) for ties in (-1, 1))
    return np.minimum(down, up), np.maximum(down, up)


def compute(
    layer: Layer, arrays: Sequence[Array | None], weights: Array | None, ties: int = 0
) -> Array:
    """The flat output. `arrays` are the flat inputs, then the flat extras.

    With `ties` of 1 or -1, what is very near a tie is rounded up or down.
    """
    result = evaluate(layer, arrays, weights, lambda at, needed: None, ties)
    flat = np.zeros(layer.output.span, layer.output.dtype)
    _view(flat, layer.output)[...] = np.atleast_1d(result)[..., : layer.output.shape[-1]]
    return flat


def evaluate(
    layer: Layer,
    arrays: Sequence[Any],
    weights: Array | None,
    before_take: Callable[[int, int], None],
    ties: int = 0,
) -> Any:
    """`before_take` is told which array is about to be looked up, and how long it must be."""
    layouts, values = layer.inputs + layer.extras, list[Any]()
    for step in layer.epilogue:
        operands = [values[used] for used in step.uses]
        if step.op in ("divide", "remainder") and "int" in step.dtype and not np.all(operands[1]):
            raise ZeroDivisionError
        with np.errstate(all="ignore"):
            if step.op == RESULT and layer.kind == "attention":
                value = _attend(layer, arrays)
            elif step.op == RESULT:
                inputs = [_view(*pair) for pair in zip(arrays, layer.inputs, strict=False)]
                value = _operate(layer, inputs, weights)
            elif step.op in (EXTRA, TAKE):
                at = len(layer.inputs) + int(step.detail)
                value = _read(arrays, at, layouts[at], operands, before_take)
            elif step.op == CONSTANT:
                value = np.array(step.detail).astype(int if step.dtype == "bool" else step.dtype)
            elif step.op == "round" and ties:
                largest = np.abs(operands[0]).max(initial=0, where=np.isfinite(operands[0]))
                value = np.rint(operands[0] + ties * min(_TIE * largest, 0.1))
            elif step.op == "row_sum":
                wide = np.float64 if step.dtype == "float32" else step.dtype
                value = np.broadcast_to(operands[0], layer.shape).sum(-1, wide, keepdims=True)
            elif step.op == "row_max":
                value = np.broadcast_to(operands[0], layer.shape).max(-1, keepdims=True)
            else:
                value = OPERATIONS[step.op](*operands)
            values.append(np.asarray(value).astype(step.dtype, copy=False))
    return values[-1]


def attention_scores(
    layer: Layer, arrays: Sequence[Any], before_take: Callable[[int, int], None]
) -> Iterator[tuple[Array, slice]]:
    """Attention's scores, for a few queries at a time, and the keys that they are for."""
    (q, k, v), (*batch, queries, _), axis = layer.inputs, layer.shape, len(layer.shape) - 2
    spans = [(0, queries, k.shape[axis])] if k.shape[axis] else []
    if layer.segments is not None:
        numbers = _view(arrays[3 + layer.segments], layer.extras[layer.segments])
        borders = [0, *np.flatnonzero(np.diff(numbers[(0,) * axis][:, 0])) + 1, queries]
        spans = [(first, stop, stop - first) for first, stop in itertools.pairwise(borders)]
    for first, stop, keys in spans:
        step = max(_SCORES_AT_ONCE // (math.prod(batch) * keys), 1)
        columns = k.sliced(axis, first, keys).permuted([*range(axis), axis + 1, axis])
        for top in range(first, stop, step):
            count = min(step, stop - top)
            inputs = q.sliced(axis, top, count), columns, v
            extras = (
                x.sliced(axis, top, count).sliced(axis + 1, first, keys) for x in layer.extras
            )
            product = Layer("matmul", (*batch, count, keys), inputs, v, (*extras,), layer.scores)
            yield evaluate(product, arrays, None, before_take), slice(first, first + keys)


def _attend(layer: Layer, arrays: Sequence[Any]) -> Array:
    values, parts = np.ascontiguousarray(_view(arrays[2], layer.inputs[2])), []
    for scores, keys in attention_scores(layer, arrays, lambda at, needed: None):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        shares = powers / powers.sum(-1, keepdims=True)
        if (guard := dict(layer.options).get("guard")) is not None:
            shares[np.isnan(shares) if guard == "nan" else np.isneginf(scores).all(-1)] = 0
        parts.append(shares @ values[..., keys, :])
    return np.concatenate(parts, -2) if parts else np.zeros(layer.shape)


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
    if layer.weight_dtype == "int8":  # These sums are exact in float64, which BLAS multiplies.
        data, weights = data.astype(np.float64), weights.astype(np.float64)
    match layer.kind:
        case "dense" if layer.weight_dtype == "uint8":
            return block_product(data, weights, BlockFormat.of(layer.options))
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
            return functools.reduce(np.maximum, _taps(layer, data.astype(np.float32), -np.inf))
        case "avg_pool":
            assert layer.window is not None
            ones = np.ones_like(data[..., :1])
            return sum(_taps(layer, data, 0)) / sum(_taps(layer, ones, layer.window.counts_padding))
    taps = _taps(layer, data, layer.pad_value)
    pairs = zip(taps, weights.reshape(-1, *weights.shape[2:]), strict=True)
    return np.reshape(sum(_mix(tap, matrix, layer.groups) for tap, matrix in pairs), layer.shape)


def block_product(data: Array, weights: Array, form: BlockFormat) -> Any:
    """The result of a dense layer whose weights are quantised in blocks."""
    codes, scales, zeros = form.split(weights)
    centred = unpack_codes(codes, form.bits).astype(np.float32)
    centred -= form.middle if zeros is None else zeros[..., None]
    matrix = (centred * scales[..., None]).reshape(len(codes), -1).T
    rows = data.reshape(-1, data.shape[-1])
    rows = np.pad(rows, [(0, 0), (0, len(matrix) - data.shape[-1])])
    if form.int8_activations:
        blocks = rows.reshape(-1, form.block)
        most = np.abs(blocks).max(-1, keepdims=True)
        blocks = np.rint(blocks * (127 / np.where(most > 0, most, 1))) * (most / 127)
        rows = blocks.reshape(rows.shape)
    return (rows @ matrix).reshape(*data.shape[:-1], -1)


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
