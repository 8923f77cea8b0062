"""Reads Resize and Upsample as look-ups, one axis at a time.

Coordinates are computed in float32 in the order that ONNX Runtime uses, as a rounding can choose
another pixel. With fixed sizes, they fold to constants.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from aiotune.models.graph.nodes import Node, apply, cast, constant, scalar
from aiotune.models.graph.sizes import Size, exact_quotient
from aiotune.models.importers.elementwise import clip
from aiotune.models.importers.indexing import sequence, take_along
from aiotune.models.importers.reader import (
    FLOAT,
    STORABLE,
    Decline,
    Operator,
    along,
    is_fixed,
    normal_axis,
    reads,
)
from aiotune.models.importers.size_tensors import scaled_size


class _Axis(NamedTuple):
    old: Size
    new: Size
    scale: Node


@reads("Resize", "Upsample", dtypes=STORABLE)
def _resize(op: Operator, x: Node, *given: Node | None) -> Node:
    op.expect(antialias=0)
    op.ignore("extrapolation_value")  # It is for cropping, which is not read.
    mode, is_old = op.attribute("mode", "nearest"), op.opset < 11
    transform = op.attribute(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"
    )
    rounding = op.attribute("nearest_mode", "round_prefer_floor")
    cubic = op.attribute("cubic_coeff_a", -0.75), op.attribute("exclude_outside", 0)
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and x.dtype not in FLOAT):
        raise Decline(f"it resizes {x.dtype} by the mode {mode}")
    if transform == "tf_crop_and_resize":
        raise Decline("it crops")
    scales, sizes = (*given[not is_old :], None, None)[:2]
    axes = _read_axes(op, x, scales, sizes)
    if all(axis.old == axis.new for axis in axes.values()):
        return x
    growth = _growth(axes.values())
    for at, axis in sorted(axes.items(), reverse=True):
        if axis.scale.is_constant and axis.scale.detail == 1:
            continue
        op.require(1, "<=", axis.old, "an image that is not empty")
        places, unmoved = _coordinates(axis, transform), cast(sequence(axis.new), "float32")
        if growth is not None:  # ONNX Runtime copies an image that keeps its shape.
            places = apply("where", apply("equal", _float(growth), 0), unmoved, places)
        if mode == "nearest":
            shrinks = apply("less", axis.scale, 1)
            nearest = _rounded(places, rounding)
            if is_old:
                nearest = apply("where", shrinks, apply("ceil", places), apply("floor", places))
            if not axis.scale.is_constant:
                nearest = apply("where", apply("equal", axis.scale, 1), unmoved, nearest)
            x = take_along(x, _index(nearest, axis), at)
            continue
        taps = _linear(places, axis) if mode == "linear" else _cubic(places, axis, *cubic)
        terms = [
            apply(
                "multiply", take_along(x, _index(place, axis), at), along(weight, at, len(x.shape))
            )
            for place, weight in taps
        ]
        x = functools.reduce(functools.partial(apply, "add"), terms)
    return x


def _read_axes(op: Operator, x: Node, scales: Node | None, sizes: Node | None) -> dict[int, _Axis]:
    rank = len(x.shape)
    listed = [normal_axis(axis, rank) for axis in op.attribute("axes", range(rank))]
    sides = [x.shape[axis] for axis in listed]
    policy = op.attribute("keep_aspect_ratio_policy", "stretch")
    if sizes is None or sizes.shape == (0,):
        factors = op.attribute("scales") if scales is None else op.constant(scales).tolist()
        if not all(0 < factor < np.inf for factor in factors):
            raise Decline("its scales are not positive")
        axes = [
            _Axis(side, scaled_size(op, side, factor), constant(factor))
            for side, factor in zip(sides, factors, strict=True)
        ]
        return dict(zip(listed, axes, strict=True))
    axes = []
    for old, new in zip(sides, op.sizes(sizes), strict=True):
        op.require(0, "<=", new, "sides that are not negative")
        ratio = 1 if old == new else exact_quotient(new, old)
        scale = (
            constant(ratio) if isinstance(ratio, int) else apply("divide", _float(new), _float(old))
        )
        axes.append(_Axis(old, new, scale))
    if policy != "stretch":
        if not is_fixed([side for axis in axes for side in axis[:2]]):
            raise Decline("it keeps the aspect ratio of open sides")
        choose = {"not_larger": min, "not_smaller": max}[policy]
        factor = choose(axis.scale.detail[()] for axis in axes)
        axes = [
            _Axis(side, int(float(factor * np.float32(side)) + 0.5), constant(factor))
            for side in sides
        ]
    return dict(zip(listed, axes, strict=True))


def _growth(axes: Collection[_Axis]) -> "Size | None":
    """How much the sides grow in all, if scales just above 1 may leave open ones as they are."""
    if not all(axis.scale.is_constant and 1 <= axis.scale.detail < 2 for axis in axes):
        return None
    growth = sum(axis.new - axis.old for axis in axes)
    return None if isinstance(growth, int) else growth


def _float(size: Size) -> Node:
    return scalar(size, "float32")


def _coordinates(axis: _Axis, transform: str) -> Node:
    """Where each element of the result lies in the input."""
    places, old, new = cast(sequence(axis.new), "float32"), _float(axis.old), _float(axis.new)
    if transform == "asymmetric":
        return apply("divide", places, axis.scale)
    if transform == "align_corners":
        gaps = apply("maximum", apply("subtract", new, 1), 1)
        return apply("divide", apply("multiply", places, apply("subtract", old, 1)), gaps)
    centres = apply("divide", apply("add", places, 0.5), axis.scale)
    if transform == "tf_half_pixel_for_nn":
        return centres
    if transform == "half_pixel_symmetric":
        kept = apply("divide", new, apply("multiply", axis.scale, old))
        offset = apply("multiply", apply("multiply", old, 0.5), apply("subtract", 1, kept))
        centres = apply("add", offset, centres)
    elif transform not in ("half_pixel", "pytorch_half_pixel"):
        raise Decline(f"its coordinates are {transform}")
    places = apply("subtract", centres, 0.5)
    if transform == "pytorch_half_pixel":
        return apply("where", apply("less", 1, new), places, 0)
    return places


def _rounded(places: Node, rounding: str) -> Node:
    if rounding in ("floor", "ceil"):
        return apply(rounding, places)
    below = apply("floor", places)
    comparison = {"round_prefer_floor": "less", "round_prefer_ceil": "less_equal"}[rounding]
    rounds_up = apply(comparison, 0.5, apply("subtract", places, below))
    return apply("add", below, cast(rounds_up, "float32"))


def _index(place: Node, axis: _Axis) -> Node:
    return clip(cast(place, "int64"), 0, axis.old - 1)


def _linear(places: Node, axis: _Axis) -> list[tuple[Node, Node]]:
    """The pixels that are mixed, each with its weight."""
    places = clip(places, 0, axis.old - 1)
    below = apply("floor", places)
    fraction = apply("subtract", places, below)
    return [(below, apply("subtract", 1, fraction)), (apply("add", below, 1), fraction)]


def _cubic(places: Node, axis: _Axis, a: float, inside_only: int) -> list[tuple[Node, Node]]:
    near, far = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
    below, taps = apply("floor", places), []
    for shift, coefficients in zip((-1, 0, 1, 2), (far, near, near, far), strict=True):
        place = apply("add", below, shift)
        distance, weight = apply("abs", apply("subtract", places, place)), constant(coefficients[0])
        for coefficient in coefficients[1:]:
            weight = apply("add", apply("multiply", weight, distance), coefficient)
        if inside_only:
            weight = apply("where", apply("equal", clip(place, 0, axis.old - 1), place), weight, 0)
        taps.append((place, weight))
    if not inside_only:
        return taps
    total = functools.reduce(functools.partial(apply, "add"), [weight for _, weight in taps])
    return [(place, apply("divide", weight, total)) for place, weight in taps]
