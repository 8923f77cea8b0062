"""Readers of the operators that choose elements: slices, gathers, pads and masks."""

from typing import Any, NamedTuple

import numpy as np

from aiotune.models.graph.nodes import (
    Node,
    apply,
    broadcast,
    cast,
    concat,
    constant,
    narrow,
    positions,
    reshape,
    scalar,
    take,
)
from aiotune.models.graph.sizes import Size, ceil_div, product
from aiotune.models.importers.reader import (
    INTEGERS,
    STORABLE,
    Decline,
    Operator,
    along,
    constant_value,
    dtype_name,
    is_fixed,
    normal_axis,
    reads,
    with_side,
)

_UNBOUNDED = 2**31 - 1
"""Exporters write "to the end" as this number or a larger one."""


class Padded(NamedTuple):
    """The note on a value that is `source` with zeros around it."""

    source: Node
    before: list[int]
    after: list[int]


def take_along(data: Node, indices: Node, axis: int) -> Node:
    """As `numpy.take`, with indices that are known to be in range."""
    if data.is_constant and indices.is_constant:
        return constant(data.detail.take(indices.detail, axis), data.dtype)
    later, rank = len(data.shape) - 1 - axis, len(indices.shape)
    spread = reshape(indices, (*indices.shape, *[1] * later))
    follows: list[Node | int] = [*range(axis), spread, *range(axis + rank, axis + rank + later)]
    return take(data, follows, with_side(data.shape, axis, *indices.shape))


def flip(x: Node, axis: int) -> Node:
    return _backwards(x, axis, x.shape[axis] - 1, x.shape[axis], 1)


def _backwards(x: Node, axis: int, start: Size, length: Size, step: int) -> Node:
    if isinstance(start, int) and isinstance(length, int):
        return take_along(x, constant(start - np.arange(length) * step, "int64"), axis)
    return take_along(x, apply("subtract", start, positions(length, 0, step)), axis)


def gather(op: Operator, data: Node, indices: Node, axis: int) -> Node:
    """As ONNX's Gather. An index that is out of range raises."""
    if indices.dtype not in INTEGERS:
        raise Decline("its indices are not integers")
    side, shape = data.shape[axis], with_side(data.shape, axis, *indices.shape)
    if product(indices.shape) == 1 and (indices.is_constant or indices in op.context.elements):
        (index,) = op.sizes(indices)
        index = _from_front(op, index, side)
        op.require(0, "<=", index, "an axis that holds its index")
        op.require(index + 1, "<=", side, "an axis that holds its index")
        return reshape(narrow(data, axis, index, 1), shape)
    run = indices.inputs[0] if indices.op == "reshape" else indices
    if run.op == "position" and run.shape and run.detail[1] == 1:
        op.require_within(run.detail[0] + run.shape[0], side)
        return reshape(narrow(data, axis, run.detail[0], run.shape[0]), shape)
    return take_along(data, op.index(indices, side), axis)


@reads("Gather", dtypes=STORABLE)
def _gather(op: Operator, data: Node, indices: Node) -> Node:
    return gather(op, data, indices, normal_axis(op.attribute("axis", 0), len(data.shape)))


@reads("GatherElements", dtypes=STORABLE)
def _gather_elements(op: Operator, data: Node, indices: Node) -> Node:
    axis = normal_axis(op.attribute("axis", 0), len(data.shape))
    follows: list[Node | int] = list(range(len(data.shape)))
    for other, (wanted, side) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            op.require(wanted, "<=", side, "indices no larger than its data")
            data = narrow(data, other, 0, wanted)
    follows[axis] = op.index(indices, data.shape[axis])
    return take(data, follows, indices.shape)


@reads("GatherND", dtypes=STORABLE)
def _gather_nd(op: Operator, data: Node, indices: Node) -> Node:
    batch, (*outer, depth) = op.attribute("batch_dims", 0), indices.shape
    if not isinstance(depth, int) or batch + depth > len(data.shape) or batch > len(outer):
        raise Decline("its indices do not fit its data")
    data = op.fit(data, (*outer[:batch], *data.shape[batch:]))
    inner = data.shape[batch + depth :]
    follows: list[Node | int] = list(range(batch))
    for at in range(depth):
        column = reshape(index_column(indices, at), (*outer, *[1] * len(inner)))
        follows.append(op.index(column, data.shape[batch + at]))
    follows += range(len(outer), len(outer) + len(inner))
    return take(data, follows, (*outer, *inner))


def index_column(indices: Node, at: int) -> Node:
    """The indices for one axis. Exporters join such columns, which need then never be joined."""
    last = len(indices.shape) - 1
    if (
        indices.op == "concat"
        and indices.detail == last
        and len(indices.inputs) == indices.shape[-1]
    ):
        return indices.inputs[at]
    return narrow(indices, last, at, 1)


def _from_front(op: Operator, index: Size, side: Size) -> Size:
    """A negative index counts from the end."""
    if op.constraints.at_most(0, index):
        return index
    return index + side * op.constraints.is_positive(-index)


@reads("Slice", dtypes=STORABLE)
def _slice(op: Operator, x: Node, *given: Node | None) -> Node:
    if op.opset < 10:
        starts, ends = op.attribute("starts"), op.attribute("ends")
        axes, steps = op.attribute("axes", None), None
    else:
        starts, ends, axes, steps = (
            None if node is None else op.sizes(node) for node in (*given, None, None)[:4]
        )
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if not isinstance(axis, int) or not isinstance(step, int) or step == 0:
            raise Decline("its axes or steps are not known")
        axis = normal_axis(axis, len(x.shape))
        start, length = _slice_range(op, x.shape[axis], start, end, step)
        if step > 0 or length in (0, 1):
            x = narrow(x, axis, start, length, 1 if length in (0, 1) else step)
        else:
            x = _backwards(x, axis, start, length, -step)
    return x


def _slice_range(op: Operator, side: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """The first index and the length."""
    is_first, is_last = (start, end) == (0, 1), start == -1 and _is_end(end)
    if step == 1 and side != 0 and (is_first or is_last):
        # Later layers are simpler with a side of 1 than with one of min(side, 1).
        op.require(1, "<=", side, "an axis that is not empty")
        return (0 if is_first else side - 1), 1
    least, most = op.constraints.minimum, op.constraints.maximum

    def resolve(index: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _UNBOUNDED:
            return side if index > 0 else -1
        return _from_front(op, index, side)

    first = most(resolve(start), 0)
    if step > 0:
        distance = least(resolve(end), side) - first
    else:  # ONNX Runtime reads the largest integer as "to the end" in this direction too.
        first = least(first, side - 1)
        distance = first - (-1 if end in (2**31 - 1, 2**63 - 1) else most(resolve(end), -1))
    length = ceil_div(most(distance, 0), min(abs(step), _UNBOUNDED))
    return (0 if length == 0 else first), length


def _is_end(index: Size) -> bool:
    return isinstance(index, int) and index >= _UNBOUNDED


def pad(x: Node, axis: int, before: Size, after: Size, value: Node) -> Node:
    if (before, after) == (0, 0):
        return x
    ends = [broadcast(value, with_side(x.shape, axis, side)) for side in (before, after)]
    if x.is_constant and value.is_constant and is_fixed([before, after]):
        ends = [constant(constant_value(end), x.dtype) for end in ends]
    return concat([ends[0], x, ends[1]], axis)


@reads("Pad", dtypes=STORABLE)
def _pad(
    op: Operator,
    x: Node,
    amounts: Node | None = None,
    value: Node | None = None,
    axes: Node | None = None,
) -> Node:
    rank, mode, source = len(x.shape), op.attribute("mode", "constant"), x
    pads = op.attribute("pads") if amounts is None else op.sizes(amounts)
    if value is None or value.shape == (0,):
        value = constant(op.attribute("value", 0), x.dtype)
    value = op.reshape(value, ())
    listed = range(rank) if axes is None else [normal_axis(at, rank) for at in op.integers(axes)]
    before: list[Any] = [0] * rank
    after = list(before)
    for axis, *ends in zip(listed, pads[: len(listed)], pads[len(listed) :], strict=True):
        before[axis], after[axis] = ends
        cut = [-end if op.constraints.at_most(end, 0) else 0 for end in ends]
        first, last = (end + removed for end, removed in zip(ends, cut, strict=True))
        for side in (first, last, x.shape[axis] + sum(ends)):
            op.require(0, "<=", side, "sides that are not negative")
        if mode == "constant":
            length = x.shape[axis] + sum(ends)
            x = narrow(pad(x, axis, first, last, value), axis, cut[0], length)
            continue
        x = narrow(x, axis, cut[0], x.shape[axis] - sum(cut))
        if (first, last) != (0, 0):
            x = take_along(x, _padding_indices(op, mode, x.shape[axis], first, last), axis)
    is_zero = mode == "constant" and value.is_constant and value.detail == 0
    if is_zero and x is not source and is_fixed(before + after) and min(before + after) >= 0:
        op.notes[x] = Padded(source, before, after)
    return x


def sequence(length: Size) -> Node:
    """0, 1, 2 and so on. It is a constant where it can be, so that what follows from it is too."""
    return constant(np.arange(length), "int64") if isinstance(length, int) else positions(length)


def _padding_indices(op: Operator, mode: str, side: Size, before: Size, after: Size) -> Node:
    op.require(1, "<=", side, "an axis that is not empty")
    places = apply("subtract", sequence(before + side + after), before)
    if mode == "edge":
        return apply("minimum", apply("maximum", places, 0), side - 1)
    if mode == "wrap":
        return apply("remainder", apply("add", places, side * before), side)
    if mode != "reflect":
        raise Decline(f"its mode is {mode}")
    for amount in (before, after):
        op.require(amount + 1, "<=", side, "an axis that is longer than its padding")
    from_end = apply("abs", apply("subtract", side - 1, apply("abs", places)))
    return apply("subtract", side - 1, from_end)


def scalar_of(op: Operator, node: Node) -> Node:
    """A tensor of one element, with no axes."""
    if node in op.context.elements and node.dtype in INTEGERS:
        (size,) = op.sizes(node)
        return scalar(size, node.dtype)
    return op.reshape(node, ())


@reads("Trilu", dtypes=STORABLE)
def _triangle(op: Operator, x: Node, shift: Node | None = None) -> Node:
    rows, columns = x.shape[-2:]
    diagonal = along(positions(rows), 0, 2)
    if shift is not None:
        diagonal = apply("add", diagonal, scalar_of(op, shift))
    pair = (diagonal, positions(columns))
    kept = apply("less_equal", *(pair if op.attribute("upper", 1) else pair[::-1]))
    return apply("where", kept, x, 0)


@reads("EyeLike", dtypes=STORABLE)
def _eye(op: Operator, x: Node) -> Node:
    rows, columns = x.shape
    diagonal = apply("add", along(sequence(rows), 0, 2), op.attribute("k", 0))
    dtype = x.dtype if (given := op.attribute("dtype", None)) is None else dtype_name(given)
    if dtype not in STORABLE:
        raise Decline(f"it makes {dtype}")
    return cast(apply("equal", diagonal, sequence(columns)), dtype)


@reads("OneHot", dtypes=INTEGERS)
def _one_hot(op: Operator, indices: Node, depth: Node, values: Node) -> Node:
    (classes,), rank = op.sizes(depth), len(indices.shape) + 1
    axis = normal_axis(op.attribute("axis", -1), rank)
    op.require(1, "<=", classes, "a positive depth")
    indices = reshape(cast(indices, "int64"), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    indices = apply("where", apply("less", indices, 0), apply("add", indices, classes), indices)
    off, on = (reshape(narrow(op.fit(values, (2,)), 0, at, 1), ()) for at in (0, 1))
    return apply("where", apply("equal", indices, along(sequence(classes), axis, rank)), on, off)
