"""Reads the operators that work on images. See `operators` for what a reader is."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from aiotune.models.codegen.network.nodes import Node, narrow, permute, reduce, reshape
from aiotune.models.layers.layer import Window
from aiotune.models.layers.strides import Shape

_WIDEST = 64
"""A sweep's code grows with the width of its window."""
_RESIZE_OPTIONS = (
    "method",
    "coordinate_transformation_mode",
    "rounding_method",
    "cubic_alpha",
    "cubic_exclude",
    "extrapolation_value",
)


@dataclass
class Weighted:
    """The detail of a dense layer, a convolution or a pool."""

    weights: NDArray[Any] | None
    """With the outputs last."""
    window: Window | None = None
    groups: int = 1


def _window(attrs: Any, size: Any) -> Window:
    """A window over one axis is one over two, of height 1."""
    size, strides, dilation = (
        (1, *map(int, one))[-2:] for one in (size, attrs.strides, attrs.dilation)
    )
    padding = tuple(map(int, attrs.padding))
    if len(padding) == 2:
        padding = 0, padding[0], 0, padding[1]
    return Window(size, strides, dilation, padding[:2], padding[2:])


def _as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _is_usual(attrs: Any, kernels: tuple[str, str], kernel: Node) -> bool:
    images = attrs.data_layout == attrs.out_layout and attrs.data_layout in ("NCHW", "NCW")
    return images and attrs.kernel_layout in kernels and kernel.is_constant


def _conv(attrs: Any, shape: Shape, x: Node, kernel: Node) -> Node | None:
    if not _is_usual(attrs, ("OIHW", "OIW"), kernel):
        return None
    window = _window(attrs, kernel.shape[2:])
    if attrs.groups > 1 and window.size[1] > _WIDEST:
        return None
    if x.op == "pad" and not any(x.detail.amounts[:4]) and x.detail.value == 0:
        top, bottom, left, right = (0, 0, *x.detail.amounts[4:])[-4:]
        before = window.before[0] + top, window.before[1] + left
        after = window.after[0] + bottom, window.after[1] + right
        x, window = x.inputs[0], dataclasses.replace(window, before=before, after=after)
    weights = kernel.detail.reshape(_as_image(kernel.shape)).transpose(2, 3, 1, 0)
    detail = Weighted(weights, window, int(attrs.groups))
    return reshape(
        Node("conv2d", [reshape(x, _as_image(x.shape))], _as_image(shape), detail), shape
    )


def _conv_transpose(attrs: Any, shape: Shape, x: Node, kernel: Node) -> Node | None:
    """An ordinary convolution that gives each phase of the stride as further channels."""
    if not _is_usual(attrs, ("IOHW", "IOW"), kernel) or attrs.groups > 1:
        return None
    given = _window(attrs, kernel.shape[2:])
    if given.dilation != (1, 1) or min(given.before) < 0:
        return None
    x, (batch, outputs, *sides) = reshape(x, _as_image(x.shape)), _as_image(shape)
    (down, across), inputs = given.strides, x.shape[1]
    size = tuple(-(-side // step) for side, step in zip(given.size, given.strides, strict=True))
    weights = np.zeros((inputs, outputs, size[0] * down, size[1] * across), np.float32)
    weights[..., : given.size[0], : given.size[1]] = kernel.detail.reshape(_as_image(kernel.shape))
    phases = weights.reshape(inputs, outputs, size[0], down, size[1], across)[:, :, ::-1, :, ::-1]
    weights = phases.transpose(2, 4, 0, 3, 5, 1).reshape(*size, inputs, -1)
    height, width = (-(-(given.before[at] + sides[at]) // given.strides[at]) for at in (0, 1))
    after = max(height - x.shape[2], 0), max(width - x.shape[3], 0)
    window = Window(size, (1, 1), (1, 1), (size[0] - 1, size[1] - 1), after)
    result = Node(
        "conv2d", [x], (batch, weights.shape[-1], height, width), Weighted(weights, window)
    )
    result = reshape(result, (batch, down, across, outputs, height, width))
    result = permute(result, (0, 3, 4, 1, 5, 2))
    result = reshape(result, (batch, outputs, height * down, width * across))
    for at in (0, 1):
        result = narrow(result, 2 + at, range(given.before[at], given.before[at] + sides[at]))
    return reshape(result, shape)


def _pool(kind: str) -> Callable[..., Node | None]:
    def read(attrs: Any, shape: Shape, x: Node) -> Node | None:
        if attrs.layout != attrs.out_layout or attrs.layout not in ("NCHW", "NCW"):
            return None
        window, x = _window(attrs, attrs.pool_size), reshape(x, _as_image(x.shape))
        if window.size == x.shape[2:] and not any(window.before + window.after):
            return reshape(reduce("max" if kind == "max_pool" else "mean", x, [2, 3]), shape)
        counted = kind == "avg_pool" and bool(attrs.count_include_pad)
        detail = Weighted(None, dataclasses.replace(window, counts_padding=counted))
        fits = window.size[1] <= _WIDEST
        return reshape(Node(kind, [x], _as_image(shape), detail), shape) if fits else None

    return read


def _adaptive_pool(attrs: Any, shape: Shape, x: Node) -> Node | None:
    if attrs.layout != "NCHW" or attrs.out_layout != "NCHW":
        return None
    return (
        reduce("mean", x, [2, 3]) if math.prod(shape[2:]) == 1 else x if shape == x.shape else None
    )


@dataclass(frozen=True)
class _Padding:
    amounts: Shape
    value: float

    def __call__(self, tensor: Any, order: Shape) -> Any:
        amounts = [self.amounts[2 * axis + end] for axis in order for end in (0, 1)]
        return relax.op.nn.pad(tensor, amounts, pad_value=self.value)


def _pad(attrs: Any, shape: Shape, x: Node) -> Node | None:
    amounts = tuple(map(int, attrs.pad_width))
    if attrs.pad_mode != "constant" or min(amounts) < 0:
        return None
    return Node("pad", [x], shape, _Padding(amounts, attrs.pad_value)) if any(amounts) else x


def _resize(attrs: Any, shape: Shape, x: Node, size: Any) -> Node | None:
    def rebuild(tensor: Any, order: Shape) -> Any:
        options = {name: getattr(attrs, name) for name in _RESIZE_OPTIONS}
        options["roi"] = [one.value for one in attrs.roi]
        layout = "".join("NCHW"[axis] for axis in order)
        return relax.op.image.resize2d(tensor, shape[2:], layout=layout, **options)

    return Node("resize", [x], shape, rebuild) if attrs.layout == "NCHW" else None


READERS: dict[str, Callable[..., Node | None]] = {
    **{f"nn.conv{rank}d": _conv for rank in (1, 2)},
    **{f"nn.conv{rank}d_transpose": _conv_transpose for rank in (1, 2)},
    **{f"nn.{kind}{rank}d": _pool(kind) for kind in ("max_pool", "avg_pool") for rank in (1, 2)},
    "nn.adaptive_avg_pool2d": _adaptive_pool,
    "nn.pad": _pad,
    "image.resize2d": _resize,
}
