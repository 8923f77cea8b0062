"""Readers of convolutions and pools. A window over one axis is one over two, of height 1."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.layer import Window
from aiotune.models.graph.nodes import (
    Node,
    Weighted,
    apply,
    constant,
    narrow,
    permute,
    reduce,
    reshape,
)
from aiotune.models.graph.sizes import Size, ceil_div
from aiotune.models.graph.strides import Shape
from aiotune.models.importers.indexing import Padded, pad
from aiotune.models.importers.reader import Decline, Operator, is_fixed, reads, with_side

_WIDEST = 64
"""The code of a pool or a grouped convolution grows with the width of its window."""


def as_image(shape: Shape) -> Shape:
    if len(shape) not in (3, 4):
        raise Decline(f"it works on {len(shape) - 2} axes")
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _pair(values: Sequence[Size], rank: int, default: int) -> Shape:
    if len(values) != rank or rank > 2:
        raise Decline(f"it has {len(values)} values for {rank} axes")
    return (default, *values)[-2:]


def _given_window(op: Operator, size: Sequence[int]) -> Window:
    """As the attributes state it, leaving `auto_pad` aside."""
    rank = len(size)
    strides, dilation = (op.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = op.attribute("pads", [0] * 2 * rank)
    op.expect(kernel_shape=list(size))
    if min(*size, *strides, *dilation) < 1 or min(pads) < 0:
        raise Decline("its window is not positive")
    sides, steps, gaps = (_pair(values, rank, 1) for values in (size, strides, dilation))
    return Window(sides, steps, gaps, _pair(pads[:rank], rank, 0), _pair(pads[rank:], rank, 0))


def _spans(window: Window) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(window.size, window.dilation, strict=True)]


def read_window(op: Operator, sides: Shape, size: Sequence[int]) -> Window:
    """The window on an image of these two sides. With `auto_pad`, its padding may be open."""
    window, mode = _given_window(op, size), op.attribute("auto_pad", "NOTSET")
    if mode in ("NOTSET", ""):
        return window
    if mode not in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Decline(f"its auto_pad is {mode}")
    totals = [
        0 if mode == "VALID" else (ceil_div(side, step) - 1) * step + span - side
        for side, step, span in zip(sides, window.strides, _spans(window), strict=True)
    ]
    for total, step, span in zip(totals, window.strides, _spans(window), strict=True):
        if mode != "VALID" and span >= step:
            op.constraints.assume(total)
        elif total < -1 if isinstance(total, int) else step > span + 1:
            raise Decline("its stride is longer than its window")  # ONNX Runtime then crops.
    totals = [op.constraints.maximum(total, 0) for total in totals]
    less, more = tuple(total // 2 for total in totals), tuple(t - t // 2 for t in totals)
    before, after = (more, less) if mode == "SAME_LOWER" else (less, more)
    return dataclasses.replace(window, before=before, after=after)


def with_fixed_padding(image: Node, window: Window, value: float) -> tuple[Node, Window]:
    """Kernels take only fixed padding, so any that is open is written out first."""
    if is_fixed(window.before + window.after):
        return image, window
    for at in (0, 1):
        fill = constant(value, image.dtype)
        image = pad(image, 2 + at, window.before[at], window.after[at], fill)
    return image, dataclasses.replace(window, before=(0, 0), after=(0, 0))


def output_sides(op: Operator, sides: Shape, window: Window, *, ceil: bool = False) -> Shape:
    counts = []
    for side, span, step, before, after in zip(
        sides, _spans(window), window.strides, window.before, window.after, strict=True
    ):
        op.require(1, "<=", side, "an image that is not empty")
        room = side + before + after - span
        if ceil:  # The last window may overhang, but starts in the image or the padding before it.
            room += min(step - 1, span - after - 1)
        op.require(0, "<=", room, "an image that is no smaller than its window")
        counts.append(room // step + 1)
        op.constraints.assume(counts[-1] - 1)
    return tuple(counts)


def convolve(
    op: Operator, x: Node, kernel: NDArray[Any], *, pad_value: int = 0, dtype: str = "float32"
) -> Node:
    """The convolution that the operator's attributes describe, with no bias."""
    groups, rank = op.attribute("group", 1), len(x.shape)
    if kernel.ndim != rank or kernel.shape[0] % groups or not kernel.size:
        raise Decline("its weights do not fit its input")
    window = read_window(op, as_image(x.shape)[2:], kernel.shape[2:])
    if groups > 1 and window.size[1] > _WIDEST and kernel.shape[1] == 1:
        raise Decline("its window is too wide")
    padded = op.notes.get(x)
    if isinstance(padded, Padded) and not any([*padded.before[:2], *padded.after[:2], pad_value]):
        before, after = (
            tuple(a + b for a, b in zip(own, _pair(more[2:], rank - 2, 0), strict=True))
            for own, more in ((window.before, padded.before), (window.after, padded.after))
        )
        x, window = padded.source, dataclasses.replace(window, before=before, after=after)
    x = op.fit(x, with_side(x.shape, 1, kernel.shape[1] * groups))
    image, window = with_fixed_padding(reshape(x, as_image(x.shape)), window, pad_value)
    shape = (x.shape[0], kernel.shape[0], *output_sides(op, image.shape[2:], window))
    weights = kernel.reshape(as_image(kernel.shape)).transpose(2, 3, 1, 0)
    result = Node("conv2d", [image], shape, Weighted(weights, window, groups, pad_value), dtype)
    return _with_rank(result, rank)


def _with_rank(image: Node, rank: int) -> Node:
    return image if rank == 4 else reshape(image, with_side(image.shape, 2))


def _with_bias(op: Operator, x: Node, bias: Node | None) -> Node:
    if bias is None:
        return x
    return apply("add", x, op.reshape(bias, (1, x.shape[1], *[1] * (len(x.shape) - 2))))


@reads("Conv")
def _conv(op: Operator, x: Node, kernel: Node, bias: Node | None = None) -> Node:
    return _with_bias(op, convolve(op, x, op.constant(kernel)), bias)


@reads("ConvTranspose")
def _conv_transpose(op: Operator, x: Node, kernel: Node, bias: Node | None = None) -> Node:
    rank, groups, weights = len(x.shape), op.attribute("group", 1), op.constant(kernel)
    x = op.fit(x, with_side(x.shape, 1, weights.shape[0]))
    image, window = reshape(x, as_image(x.shape)), _given_window(op, weights.shape[2:])
    if weights.ndim != rank or weights.shape[0] % groups or not weights.size:
        raise Decline("its weights do not fit its input")
    starts, sides = _transposed_extent(op, image.shape[2:], window, rank - 2)
    spread = np.zeros((*weights.shape[:2], *_spans(window)), np.float32)
    spread[..., :: window.dilation[0], :: window.dilation[1]] = weights.reshape(
        as_image(weights.shape)
    )
    ends = [start + side for start, side in zip(starts, sides, strict=True)]
    result = _convolve_phases(image, spread, window.strides, groups, ends)
    for at in (0, 1):
        result = narrow(result, 2 + at, starts[at], sides[at])
    return _with_bias(op, _with_rank(result, rank), bias)


def _transposed_extent(
    op: Operator, sides: Shape, window: Window, rank: int
) -> tuple[list[int], list[Size]]:
    """Where the result starts in the whole transposed convolution, and its sides."""
    extra = _pair(op.attribute("output_padding", [0] * rank), rank, 0)
    mode, wanted = op.attribute("auto_pad", "NOTSET"), op.attribute("output_shape", None)
    starts, lengths = [], []
    for at, (side, step, span) in enumerate(
        zip(sides, window.strides, _spans(window), strict=True)
    ):
        op.require(1, "<=", side, "an image that is not empty")
        whole = (side - 1) * step + span + extra[at]
        start, length = window.before[at], whole - window.before[at] - window.after[at]
        if wanted or mode in ("SAME_UPPER", "SAME_LOWER"):
            length = _pair(wanted[-rank:], rank, 1)[at] if wanted else side * step
            if not isinstance(total := whole - length, int):
                raise Decline("its padding depends on the sizes")
            length += 0 if wanted else min(total, 0)
            total = max(total, 0)
            start = total // 2 if mode == "SAME_UPPER" else total - total // 2
        elif mode not in ("NOTSET", "") and (mode != "VALID" or length != whole):
            raise Decline(f"its auto_pad is {mode}")
        op.require(1, "<=", length, "a result that is not empty")
        starts.append(start)
        lengths.append(length)
    return starts, lengths


def _convolve_phases(
    x: Node, kernel: NDArray[Any], strides: Shape, groups: int, ends: Sequence[Size]
) -> Node:
    """An ordinary convolution that gives each phase of the stride as further channels."""
    (down, across), (inputs, outputs, *taps) = strides, kernel.shape
    size = ceil_div(taps[0], down), ceil_div(taps[1], across)
    weights = np.zeros((inputs, outputs, size[0] * down, size[1] * across), np.float32)
    weights[..., : taps[0], : taps[1]] = kernel
    phases = weights.reshape(groups, -1, outputs, size[0], down, size[1], across)
    phases = phases[:, :, :, ::-1, :, ::-1].transpose(3, 5, 1, 0, 4, 6, 2)
    weights = phases.reshape(*size, inputs // groups, -1)
    batch, sides = x.shape[0], [ceil_div(ends[at], strides[at]) for at in (0, 1)]
    after = [side - given for side, given in zip(sides, x.shape[2:], strict=True)]
    if not is_fixed(after) or (groups > 1 and size[1] > _WIDEST):
        raise Decline("its padding depends on the sizes, or its window is too wide")
    before = size[0] - 1, size[1] - 1
    window = Window(size, (1, 1), (1, 1), before, (max(after[0], 0), max(after[1], 0)))
    shape = (batch, weights.shape[-1], *sides)
    result = Node("conv2d", [x], shape, Weighted(weights, window, groups))
    if groups == 1:
        result = permute(reshape(result, (batch, *strides, outputs, *sides)), (0, 3, 4, 1, 5, 2))
    else:
        result = reshape(result, (batch, groups, *strides, outputs, *sides))
        result = permute(result, (0, 1, 4, 5, 2, 6, 3))
    return reshape(result, (batch, groups * outputs, sides[0] * down, sides[1] * across))


@reads("MaxPool", "AveragePool")
def pool(op: Operator, x: Node) -> Node:
    op.ignore("storage_order")  # It is for the indices, which are not read.
    is_max, rank = op.type == "MaxPool", len(x.shape)
    image, size = reshape(x, as_image(x.shape)), op.attribute("kernel_shape")
    window, ceil = read_window(op, image.shape[2:], size), bool(op.attribute("ceil_mode", 0))
    counted = not is_max and bool(op.attribute("count_include_pad", 0))
    is_automatic = op.attribute("auto_pad", "NOTSET").startswith("SAME")
    if len(size) != rank - 2 or (is_automatic and window.dilation != (1, 1)):
        raise Decline("its window does not fit its input")
    if is_max or counted:
        image, window = with_fixed_padding(image, window, -math.inf if is_max else 0)
    padding = window.before + window.after
    if not is_fixed(padding) or any(a >= b for a, b in zip(padding, window.size * 2, strict=True)):
        raise Decline("its padding is open, or as wide as its window")
    if not any(padding) and _covers(window, image.shape[2:], ceil=ceil):
        return _with_rank(reduce("max" if is_max else "mean", image, [2, 3]), rank)
    if window.size[1] > _WIDEST:
        raise Decline("its window is too wide")
    shape = (*image.shape[:2], *output_sides(op, image.shape[2:], window, ceil=ceil))
    detail = Weighted(None, dataclasses.replace(window, counts_padding=counted))
    return _with_rank(Node("max_pool" if is_max else "avg_pool", [image], shape, detail), rank)


def _covers(window: Window, sides: Shape, *, ceil: bool) -> bool:
    """Whether it sees the whole image at once. Some models ask for that with a huge window."""
    if window.dilation != (1, 1) or not is_fixed(sides) or 0 in sides:
        return False
    if ceil and window.size[1] > _WIDEST:
        spare = [size - side for size, side in zip(window.size, sides, strict=True)]
        return all(0 <= gap < step for gap, step in zip(spare, window.strides, strict=True))
    return window.size == sides


@reads("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Operator, x: Node) -> Node:
    if len(x.shape) < 3:
        raise Decline("its input is no image")
    for side in x.shape[2:]:
        op.require(1, "<=", side, "an image that is not empty")
    return reduce("max" if op.type == "GlobalMaxPool" else "mean", x, range(2, len(x.shape)))
