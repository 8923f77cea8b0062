"""Turns float layers between `quantise` and `dequantise` nodes into integer ones.

Activations are uint8 throughout: an int8 value is held 128 higher. All the rescaling between two
integer layers becomes one multiply-add for each term, in the first one's epilogue.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.nodes import Graph, Node, apply, cast, constant, take

MAX_TERMS = (2**31 - 1) // (255 * 128)
"""A longer sum of products could overflow int32."""

_VIEWS = ("reshape", "permute", "slice", "max_pool")
"""They only move or pick values, so they commute with rounding."""
_SIMPLE_DENOMINATORS = 4800
"""A common multiple of the denominators of fractions such as 1/2, 1/6, 1/64 and 3/50."""
_SAMPLE = 64


@dataclass(frozen=True, eq=False)
class Quantisation:
    """A value is `(code - zero) * scale`. Both arrays broadcast to it."""

    scale: NDArray[np.float32]
    zero: NDArray[Any]
    is_exact: bool = True
    """Whether a plain float must be divided by the scale, as in ONNX, for its ties to agree."""

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.ndim == self.zero.ndim == 0

    def equals(self, other: "Quantisation") -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)


def quantise(x: Node, quantisation: Quantisation) -> Node:
    return Node("quantise", [x], x.shape, quantisation, "uint8")


def dequantise(codes: Node, quantisation: Quantisation) -> Node:
    return Node("dequantise", [codes], codes.shape, quantisation)


def to_codes(x: Node, low: float = 0, high: float = 255) -> Node:
    """Clamp, round and cast to uint8, in the form that kernels have instructions for."""
    return cast(apply("round", apply("minimum", apply("maximum", x, low), high)), "uint8")


def integer_sum(layer: Node, codes: Node, zero: Node, weights: NDArray[Any]) -> Node:
    """The int32 sums of `(codes - zero) * weights`, for a dense or conv2d `layer`'s shapes.

    `zero` is an int32 for the whole input, or for each row of a dense layer's; it is constant if
    a convolution has padding. Each column of `weights` spans at most 256 integers.
    """
    pad_value = int(zero.detail.item()) if zero.is_constant and layer.op == "conv2d" else 0
    columns = weights.reshape(-1, weights.shape[-1])

    def product(matrix: NDArray[Any]) -> Node:
        detail = dataclasses.replace(layer.detail, weights=matrix, pad_value=pad_value)
        shape = [*layer.shape]
        shape[1 if layer.op == "conv2d" else -1] = matrix.shape[-1]
        return Node(layer.op, [codes], tuple(shape), detail, "int32")

    # A column with a zero point may not fit int8. It is shifted, and the shift added back.
    low, high = columns.min(0).astype(np.int32), columns.max(0).astype(np.int32)
    shift = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    total = product((weights - shift if shift.any() else weights).astype(np.int8, copy=False))
    if shift.any():
        count = weights.shape[-1] if layer.detail.groups > 1 else 1
        ones = product(np.ones((*weights.shape[:-1], count), np.int8))
        total = apply("add", total, apply("multiply", ones, by_column(layer, shift, "int32")))
    if zero.is_constant and not zero.detail.any():
        return total
    sums = by_column(layer, -columns.sum(0, np.int32), "int32")
    return apply("add", total, apply("multiply", zero, sums))


def by_column(layer: Node, values: NDArray[Any], dtype: str = "float32") -> Node:
    """A value for each output channel, shaped to broadcast to the layer's result."""
    return constant(values.reshape(-1, 1, 1) if layer.op == "conv2d" else values.ravel(), dtype)


def fuse_quantised(graph: Graph, weight_scales: Sequence[NDArray[np.float32]]) -> None:
    """Leave no `quantise` or `dequantise` node.

    Dequantised weights have been folded, and may have been transposed since. So a layer's are
    recognised as whole multiples of one of `weight_scales`, each one number or one for each column.
    """
    if not weight_scales and not any("quantise" in node.op for node in graph.nodes()):
        return
    graph.rewrite(_dequantise_late)
    graph.rewrite(lambda node: _integer_layer(node, weight_scales))
    graph.rewrite(_quantise_early)
    graph.rewrite(_Rescaling().expand)
    graph.rewrite(_expand_dequantise)


def _dequantise_late(node: Node) -> Node | None:
    used = node.inputs[0] if node.inputs else node
    if used.op != "dequantise" or not used.detail.is_per_tensor:
        return None
    if node.op in _VIEWS:
        moved = dataclasses.replace(node, inputs=list(used.inputs), dtype="uint8", name="")
        return dequantise(moved, used.detail)
    return used.inputs[0] if node.op == "quantise" and node.detail.equals(used.detail) else None


def _quantise_early(node: Node) -> Node | None:
    """So that it fuses with the layer that makes its input, and bytes are moved and pooled."""
    if node.op != "quantise" or not node.detail.is_per_tensor:
        return None
    (used,) = node.inputs
    if used.op == "dequantise" and node.detail.equals(used.detail):
        return used.inputs[0]
    if used.op not in (*_VIEWS, "concat") or used.op == "slice" or len(used.users) != 1:
        return None
    parts = []
    for part in used.inputs:
        codes = quantise(part, node.detail)
        earlier = _quantise_early(codes) if len(part.users) == 1 else None
        parts.append(earlier or codes)
    return dataclasses.replace(used, inputs=parts, dtype="uint8", name="")


def _integer_layer(node: Node, scales: Sequence[NDArray[np.float32]]) -> Node | None:
    if node.op == "take" and (table := node.inputs[0]).is_constant and table.dtype == "float32":
        return _integer_table(node, (scale for scale in scales if scale.size == 1))
    if node.op not in ("dense", "conv2d") or node.detail.weights.dtype != np.float32:
        return None
    (used,), weights = node.inputs, node.detail.weights
    if used.op != "dequantise" or not used.detail.is_per_tensor or weights[..., 0].size > MAX_TERMS:
        return None
    fitting = (scale for scale in scales if scale.size in (1, weights.shape[-1]))
    if (found := _multiples(weights, fitting)) is None:
        return None
    total = integer_sum(node, used.inputs[0], constant(used.detail.zero, "int32"), found[0])
    return apply("multiply", cast(total, "float32"), by_column(node, found[1] * used.detail.scale))


def _integer_table(node: Node, scales: Iterable[NDArray[np.float32]]) -> Node | None:
    table, *indices = node.inputs
    if table.detail.size < _SAMPLE**2 or (found := _multiples(table.detail, scales)) is None:
        return None
    least, others = int(found[0].min()), iter(indices)
    if found[0].max() - least > 255:
        return None
    places = [next(others) if axis is None else axis for axis in node.detail]
    codes = take(constant(found[0] - least, "uint8"), places, node.shape)
    return dequantise(codes, Quantisation(found[1].reshape(()), np.array(-least)))


def _multiples(
    weights: NDArray[np.float32], scales: Iterable[NDArray[np.float32]]
) -> tuple[NDArray[np.int16], NDArray[np.float32]] | None:
    """Integers and the scale whose product is exactly `weights`, if a column's fit in 8 bits."""
    sample = weights[(0,) * (weights.ndim - 2)][:_SAMPLE] if weights.ndim > 1 else weights
    for scale in map(np.ravel, scales):
        with np.errstate(all="ignore"):
            if not np.array_equal(np.rint(sample / scale) * scale, sample):
                continue
            counts = np.rint(weights / scale)
        axes = tuple(range(weights.ndim - 1))
        fits = np.abs(counts).max() <= 255 and np.ptp(counts, axes).max() <= 255
        if fits and np.array_equal(counts * scale, weights):
            return counts.astype(np.int16), scale
    return None


class _Affine(NamedTuple):
    """The sum of `offset` and of each node times its factor."""

    terms: list[tuple[Node, Any]]
    offset: Any

    def times(self, factor: Any) -> "_Affine":
        return _Affine([(node, own * factor) for node, own in self.terms], self.offset * factor)


class _Rescaling:
    def __init__(self) -> None:
        self._unstored: set[Node] = set()
        """Codes that only one `dequantise` reads. Within a layer they can stay floats."""

    def expand(self, node: Node) -> Node | None:
        if node.op != "quantise":
            return None
        (x,), scale, zero = node.inputs, node.detail.scale, node.detail.zero
        bounds = {"maximum": 0.0, "minimum": 255.0}
        while node.detail.is_per_tensor and _is_clamp(x):
            code = np.rint(x.inputs[1].detail.item() / scale) + zero
            bounds[x.op], x = (
                float(min(max(code, bounds["maximum"]), bounds["minimum"])),
                x.inputs[0],
            )
        form = self._with_one_unstored(self._affine(x)).times(1 / scale.astype(float))
        if node.detail.is_exact and _may_often_tie(form):
            steps = apply("divide", x, constant(scale))
            steps = apply("add", apply("round", steps), constant(zero)) if zero.any() else steps
        else:
            steps = _evaluate(_Affine(form.terms, form.offset + zero))
        codes = to_codes(steps, *bounds.values())
        if [(user.op, len(user.users)) for user in node.users] == [("dequantise", 1)]:
            self._unstored.add(codes)
        return codes

    def _with_one_unstored(self, form: _Affine) -> _Affine:
        """Only one layer's epilogue can hold a sum, so other layers store their codes. That one's
        term comes last, which makes it the first to be fused."""
        codes = {node.inputs[0]: node for node in self._unstored if node.op == "cast"}
        kept = next((node for node, _ in form.terms if node in codes), None)
        terms = [
            (cast(codes[node], "float32") if node in codes and node is not kept else node, factor)
            for node, factor in form.terms
        ]
        return _Affine(sorted(terms, key=lambda term: term[0] is kept), form.offset)

    def _affine(self, x: Node) -> _Affine:
        if x.is_constant:
            return _Affine([], x.detail.astype(float))
        if x.op == "dequantise":
            (codes,), form = x.inputs, x.detail
            is_unstored = codes in self._unstored and codes.op == "cast"
            whole = codes.inputs[0] if is_unstored else cast(codes, "float32")
            return _Affine([(whole, 1.0)], -form.zero.astype(float)).times(form.scale.astype(float))
        is_arithmetic = x.op in ("add", "subtract", "multiply") and x.inputs[0] is not x.inputs[1]
        if is_arithmetic and len(x.users) == 1:
            left, right = map(self._affine, x.inputs)
            if x.op != "multiply":
                right = right.times(1 if x.op == "add" else -1)
                return _Affine(left.terms + right.terms, left.offset + right.offset)
            if not left.terms or not right.terms:
                return right.times(left.offset) if right.terms else left.times(right.offset)
        return _Affine([(x, 1.0)], 0.0)


def _is_clamp(x: Node) -> bool:
    """Whether it holds its input to one constant bound, and has a single user."""
    if x.op not in ("maximum", "minimum") or len(x.users) != 1:
        return False
    used, bound = x.inputs
    return bound.is_constant and bound.detail.size == 1 and used.shape == x.shape


def _may_often_tie(form: _Affine) -> bool:
    """Whether many values may lie halfway between two codes, where the order of the arithmetic
    decides. They may if it starts from any floats, or scales integers by simple fractions."""
    if any(node.op not in ("cast", "round") for node, _ in form.terms):
        return True
    multiples = (np.asarray(factor) * _SIMPLE_DENOMINATORS for _, factor in form.terms)
    return all(np.allclose(values, np.rint(values), rtol=1e-6, atol=0) for values in multiples)


def _evaluate(form: _Affine) -> Node:
    total = constant(form.offset)
    for node, factor in form.terms:
        total = apply("add", apply("multiply", node, constant(factor)), total)
    return total


def _expand_dequantise(node: Node) -> Node | None:
    if node.op != "dequantise":
        return None
    steps, form = cast(node.inputs[0], "float32"), node.detail
    steps = apply("subtract", steps, constant(form.zero)) if form.zero.any() else steps
    return apply("multiply", steps, constant(form.scale))
