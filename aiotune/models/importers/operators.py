"""Relax's operators, in the few kinds of node that the templates know.

Each reader takes the call's attributes, its result's shape and its arguments. It returns None for
a case that no template fits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiotune.models.codegen.network import windows
from aiotune.models.codegen.network.nodes import (
    ELEMENTWISE,
    Node,
    apply,
    narrow,
    permute,
    reduce,
    reshape,
)
from aiotune.models.layers.strides import Shape

Reader = Callable[..., Node | list[Node] | None]


def _plain(function: Callable[..., Node | None]) -> Reader:
    return lambda attrs, shape, *inputs: function(*inputs)


def _power(x: Node, exponent: Node) -> Node | None:
    power = exponent.detail.item() if exponent.is_constant and exponent.detail.size == 1 else None
    if len(exponent.shape) > len(x.shape) or power not in (-1, -0.5, 0.5, 1, 2, 3, 4):
        return None
    if power < 1:
        root = x if power == -1 else apply("sqrt", x)
        return root if power > 0 else apply("divide", 1, root)
    return functools.reduce(functools.partial(apply, "multiply"), [x] * int(power))


def _gate(x: Node, between_ones: Node) -> Node:
    return apply("multiply", x, apply("add", apply("multiply", between_ones, 0.5), 0.5))


def _gelu_tanh(x: Node) -> Node:
    scale = math.sqrt(2 / math.pi)
    square = apply("multiply", x, x)
    slope = apply("add", apply("multiply", square, 0.044715 * scale), scale)
    return _gate(x, apply("tanh", apply("multiply", x, slope)))


def _leaky(x: Node, slope: Node | float) -> Node:
    return apply("add", apply("maximum", x, 0), apply("multiply", apply("minimum", x, 0), slope))


def _along(vector: Node, axis: int, rank: int) -> Node:
    return reshape(vector, (math.prod(vector.shape), *[1] * (rank - 1 - axis % rank)))


def _softmax(attrs: Any, shape: Shape, x: Node, *, log: bool = False) -> Node:
    shifted = apply("subtract", x, reduce("max", x, [attrs.axis]))
    powers = apply("exp", shifted)
    total = reduce("sum", powers, [attrs.axis])
    return (
        apply("subtract", shifted, apply("log", total)) if log else apply("divide", powers, total)
    )


def _standardise(x: Node, axes: Any, epsilon: float, *, centre: bool = True) -> Node:
    axes = sorted(int(axis) % len(x.shape) for axis in axes)
    if len(axes) > 1 and axes == list(range(axes[0], len(x.shape))):
        flat = reshape(x, (*x.shape[: axes[0]], math.prod(x.shape[axes[0] :])))
        return reshape(_standardise(flat, [-1], epsilon, centre=centre), x.shape)
    x = apply("subtract", x, reduce("mean", x, axes)) if centre else x
    variance = reduce("mean", apply("multiply", x, x), axes)
    return apply("divide", x, apply("sqrt", apply("add", variance, epsilon)))


def _scaled(x: Node, axes: Any, scale: Node | None, shift: Node | None) -> Node | None:
    """Both have the sides of `axes`."""
    axes = [int(axis) % len(x.shape) for axis in axes]
    shape = [side if axis in axes else 1 for axis, side in enumerate(x.shape)]
    for op, operand in (("multiply", scale), ("add", shift)):
        if operand is not None and operand.shape != tuple(x.shape[axis] for axis in sorted(axes)):
            return None
        x = x if operand is None else apply(op, x, reshape(operand, shape))
    return x


def _layer_norm(attrs: Any, shape: Shape, x: Node, scale: Node, shift: Node) -> Node | None:
    normal = _standardise(x, attrs.axes, attrs.epsilon)
    return _scaled(
        normal, attrs.axes, scale if attrs.scale else None, shift if attrs.center else None
    )


def _rms_norm(attrs: Any, shape: Shape, x: Node, scale: Node) -> Node | None:
    return _scaled(
        _standardise(x, attrs.axes, attrs.epsilon, centre=False), attrs.axes, scale, None
    )


def _group_norm(attrs: Any, shape: Shape, x: Node, scale: Node, shift: Node) -> Node | None:
    if (attrs.channel_axis, [*map(int, attrs.axes)]) != (1, [*range(2, len(shape))]):
        return None
    groups = shape[0] * attrs.num_groups
    normal = _standardise(reshape(x, (groups, math.prod(shape) // groups)), [1], attrs.epsilon)
    parts = scale if attrs.scale else None, shift if attrs.center else None
    return _scaled(reshape(normal, shape), [1], *parts)


def _statistic(op: str) -> Reader:
    def read(attrs: Any, shape: Shape, x: Node) -> Node:
        axes = range(len(x.shape)) if attrs.axis is None else [*map(int, attrs.axis)]
        if op != "variance":
            return reshape(reduce(op, x, axes), shape)
        centred = apply("subtract", x, reduce("mean", x, axes))
        return reshape(reduce("mean", apply("multiply", centred, centred), axes), shape)

    return read


def _matmul(attrs: Any, shape: Shape, left: Node, right: Node) -> Node:
    left = reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
    right = reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if right.is_constant and math.prod(right.shape[:-2]) == 1:
        weights = right.detail.reshape(right.shape[-2:])
        result = Node(
            "dense", [left], (*left.shape[:-1], right.shape[-1]), windows.Weighted(weights)
        )
    elif left.shape[-2] == 1 and right.op == "permute" and right.detail[-2] == len(right.shape) - 1:
        # For one row, packing a transposed operand would cost far more than the product.
        rank = len(right.shape)
        lines = permute(right, (*range(rank - 2), rank - 1, rank - 2))
        result = reduce("sum", apply("multiply", lines, left), [-1])
    else:
        result = Node("matmul", [left, right], (*batch, left.shape[-2], right.shape[-1]))
    return reshape(result, shape)


def _permute(attrs: Any, shape: Shape, x: Node) -> Node:
    axes = reversed(range(len(shape))) if attrs.axes is None else attrs.axes
    return permute(x, [int(axis) % len(shape) for axis in axes])


def _slice(attrs: Any, shape: Shape, x: Node, *lists: list[int]) -> Node | None:
    axes, starts, stops, steps = (*lists, [1] * len(lists[0]))[:4]
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        kept = range(x.shape[axis])[slice(*bounds)]
        if kept.step < 0 or not kept:
            return None
        x = narrow(x, axis % len(shape), kept)
    return x if x.shape == shape else None


def _split(attrs: Any, shapes: list[Shape] | Shape, x: Node) -> list[Node] | Node:
    if not isinstance(shapes, list):  # Into one part.
        return x
    axis, done = attrs.axis % len(x.shape), 0
    return [narrow(x, axis, range(done, done := done + shape[axis])) for shape in shapes]


def _concat(attrs: Any, shape: Shape, parts: list[Node]) -> Node | None:
    return None if attrs.axis is None else Node("concat", parts, shape, attrs.axis % len(shape))


def _reshape(attrs: Any, shape: Shape, x: Node, *_: Any) -> Node:
    return reshape(x, shape)


READERS: dict[str, Reader] = {
    **{op: _plain(functools.partial(apply, op)) for op in ELEMENTWISE},
    **dict.fromkeys(("reshape", "expand_dims", "squeeze", "flatten"), _reshape),
    **{op: _statistic(op) for op in ("sum", "mean", "max", "variance")},
    **windows.READERS,
    "negative": _plain(lambda x: apply("multiply", x, -1)),
    "square": _plain(lambda x: apply("multiply", x, x)),
    "rsqrt": _plain(lambda x: apply("divide", 1, apply("sqrt", x))),
    "power": _plain(_power),
    "clip": _plain(lambda x, low, high: apply("minimum", apply("maximum", x, low), high)),
    "nn.relu": _plain(lambda x: apply("maximum", x, 0)),
    "nn.silu": _plain(lambda x: apply("multiply", x, apply("sigmoid", x))),
    "nn.gelu": _plain(lambda x: _gate(x, apply("erf", apply("multiply", x, 0.5**0.5)))),
    "nn.gelu_tanh": _plain(_gelu_tanh),
    "nn.leakyrelu": lambda attrs, shape, x: _leaky(x, attrs.alpha),
    "nn.prelu": lambda attrs, shape, x, slope: _leaky(x, _along(slope, attrs.axis, len(shape))),
    "nn.softmax": _softmax,
    "nn.log_softmax": functools.partial(_softmax, log=True),
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
    "nn.group_norm": _group_norm,
    "matmul": _matmul,
    "permute_dims": _permute,
    "strided_slice": _slice,
    "split": _split,
    "concat": _concat,
}
