"""Readers of the operators that make tensors, or reshape, join, split and repeat them."""

from collections.abc import Sequence

import numpy as np

from aiotune.models.graph.nodes import (
    Node,
    apply,
    broadcast,
    broadcast_shapes,
    cast,
    concat,
    constant,
    narrow,
    permute,
    positions,
    reshape,
)
from aiotune.models.graph.sizes import Size, ceil_div, exact_quotient, nominal, product
from aiotune.models.importers.reader import (
    NUMBERS,
    STORABLE,
    Decline,
    Operator,
    filled,
    is_fixed,
    normal_axis,
    reads,
    with_side,
)

SEQUENCE = "sequence"
"""The `op` and the dtype of a list of tensors. Only readers see it: it is never in a graph."""
_CONSTANT_ATTRIBUTES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@reads("Constant", dtypes=None, folds=False)
def _constant(op: Operator) -> Node:
    for name, dtype in _CONSTANT_ATTRIBUTES.items():
        if (value := op.attribute(name, None)) is not None:
            return constant(value, dtype)
    array = op.attribute("value")
    if array.dtype.kind in "OSUT":
        raise Decline("it holds text")
    return constant(array, array.dtype.name)


def _sides(op: Operator, shape: Node) -> list[Size]:
    sides = op.sizes(shape)
    for side in sides:
        op.require(0, "<=", side, "sides that are not negative")
    return sides


@reads("ConstantOfShape", dtypes=["int64"])
def _constant_of_shape(op: Operator, shape: Node) -> Node:
    value = op.attribute("value", np.zeros(1, np.float32))
    if value.dtype.name not in STORABLE:
        raise Decline(f"it makes {value.dtype}")
    return filled(value.reshape(()), _sides(op, shape), value.dtype.name)


@reads("Range", dtypes=NUMBERS)
def _range(op: Operator, *bounds: Node) -> Node:
    if any(node.is_constant and (node.detail % 1).any() for node in bounds):
        raise Decline("its numbers are not whole")
    (start,), (limit,), (step,) = map(op.sizes, bounds)
    if not isinstance(step, int) or step == 0:
        raise Decline("its step is not known")
    distance = limit - start if step > 0 else start - limit
    length = ceil_div(op.constraints.maximum(distance, 0), abs(step))
    if step > 0 and op.constraints.at_most(0, start):
        return cast(positions(length, start, step), bounds[0].dtype)
    steps = positions(length, 0, abs(step))
    return cast(apply("add" if step > 0 else "subtract", start, steps), bounds[0].dtype)


@reads("Reshape", dtypes=STORABLE)
def _reshape(op: Operator, x: Node, shape: Node) -> Node:
    sides, zero_is_zero = op.sizes(shape), op.attribute("allowzero", 0)
    for axis, side in enumerate([] if zero_is_zero else sides):
        if side == 0:
            sides[axis] = x.shape[axis]
        elif not isinstance(side, int) and (side,) != x.shape[axis : axis + 1]:
            # A side of 0 would mean the input's own, which is the same only if that is 0 too.
            least = op.constraints.minimum(x.shape[axis], 1) if axis < len(x.shape) else 1
            op.require(least, "<=", side, "a side that is not zero")
    if -1 in sides:
        total, rest = product(x.shape), product(side for side in sides if side != -1)
        if rest == 0:
            raise Decline("its open side could be any")
        if (missing := exact_quotient(total, rest)) is None:
            op.require(1, "<=", rest, "sides that are not zero")
            missing = total // rest
        sides[sides.index(-1)] = missing
    return op.reshape(x, sides)


@reads("Flatten", dtypes=STORABLE)
def _flatten(op: Operator, x: Node) -> Node:
    axis = op.attribute("axis", 1)
    if abs(axis) > len(x.shape):
        raise Decline(f"the axis {axis} is out of range")
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@reads("Squeeze", dtypes=STORABLE)
def _squeeze(op: Operator, x: Node, given: Node | None = None) -> Node:
    listed = op.attribute("axes", []) if given is None else op.integers(given)
    if not listed and not is_fixed(x.shape):
        raise Decline("its rank depends on the sizes")
    axes = {normal_axis(axis, len(x.shape)) for axis in listed}
    axes = axes or {axis for axis, side in enumerate(x.shape) if side == 1}
    x = op.fit(x, [1 if axis in axes else side for axis, side in enumerate(x.shape)])
    return reshape(x, [side for axis, side in enumerate(x.shape) if axis not in axes])


@reads("Unsqueeze", dtypes=STORABLE)
def _unsqueeze(op: Operator, x: Node, given: Node | None = None) -> Node:
    listed = op.attribute("axes") if given is None else op.integers(given)
    rank, sides = len(x.shape) + len(listed), list(x.shape)
    axes = {normal_axis(axis, rank) for axis in listed}
    return reshape(x, [1 if axis in axes else sides.pop(0) for axis in range(rank)])


@reads("Transpose", dtypes=STORABLE)
def _transpose(op: Operator, x: Node) -> Node:
    natural = list(range(len(x.shape)))
    axes = op.attribute("perm", natural[::-1])
    if sorted(axes) != natural:
        raise Decline("its axes are no permutation")
    return x if axes == natural else permute(x, axes)


@reads("Expand", dtypes=STORABLE)
def _expand(op: Operator, x: Node, shape: Node) -> Node:
    target, x = op.align(filled(0, _sides(op, shape)), x)
    return broadcast(x, broadcast_shapes(x.shape, target.shape))


@reads("Tile", dtypes=STORABLE)
def _tile(op: Operator, x: Node, repeats: Node) -> Node:
    pairs = list(zip(_sides(op, repeats), x.shape, strict=True))
    shape = tuple(count * side for count, side in pairs)
    if all(1 in pair for pair in pairs):
        return broadcast(x, shape)
    spaced = reshape(x, [side for _, own in pairs for side in (1, own)])
    return reshape(broadcast(spaced, tuple(side for pair in pairs for side in pair)), shape)


def join(op: Operator, parts: Sequence[Node], axis: int) -> Node:
    """As `nodes.concat`, with the requirement that the other sides agree."""
    axis = normal_axis(axis, len(parts[0].shape))
    if len({part.dtype for part in parts}) > 1:
        raise Decline("its parts have different types")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    largest = max(parts, key=lambda part: nominal(product(part.shape)))
    columns = zip(*(part.shape for part in [largest, *parts]), strict=True)
    shape = tuple(next((s for s in sides if isinstance(s, int)), sides[0]) for sides in columns)
    return concat([op.fit(part, with_side(shape, axis, part.shape[axis])) for part in parts], axis)


@reads("Concat", dtypes=STORABLE)
def _concat(op: Operator, *parts: Node) -> Node:
    return join(op, parts, op.attribute("axis"))


def _cut(op: Operator, x: Node, axis: int, lengths: Sequence[Size]) -> list[Node]:
    op.require_equal(sum(lengths), x.shape[axis], "parts that add up to its input")
    parts: list[Node] = []
    start: Size = 0
    for length in lengths:
        op.require(0, "<=", length, "parts that are not negative")
        parts.append(narrow(x, axis, start, length))
        start += length
    return parts


@reads("Split", dtypes=STORABLE)
def _split(op: Operator, x: Node, given: Node | None = None) -> list[Node]:
    axis, count = normal_axis(op.attribute("axis", 0), len(x.shape)), len(op.source.outputs)
    lengths = op.attribute("split", []) if given is None else op.sizes(given)
    op.expect(num_outputs=count)
    if not lengths:
        lengths = [ceil_div(x.shape[axis], count)] * count
        if op.opset >= 18:
            lengths[-1] = x.shape[axis] - sum(lengths[1:])
    if len(lengths) != count:
        raise Decline("it has not one length for each output")
    return _cut(op, x, axis, lengths)


@reads("SequenceConstruct", dtypes=STORABLE, folds=False)
def _sequence(op: Operator, *parts: Node) -> Node:
    return Node(SEQUENCE, list(parts), (), None, SEQUENCE)


@reads("SplitToSequence", dtypes=STORABLE, folds=False)
def _split_to_sequence(op: Operator, x: Node, given: Node | None = None) -> Node:
    axis, keeps_axis = (
        normal_axis(op.attribute("axis", 0), len(x.shape)),
        op.attribute("keepdims", 1),
    )
    side, lengths = x.shape[axis], [1] if given is None else op.sizes(given)
    if given is None or not given.shape:
        (step,) = lengths
        if not isinstance(side, int) or not isinstance(step, int) or step < 1:
            raise Decline("its number of parts is not known")
        lengths = [min(step, side - start) for start in range(0, side, step)]
    parts = _cut(op, x, axis, lengths)
    if given is None and not keeps_axis:
        parts = [reshape(part, with_side(x.shape, axis)) for part in parts]
    return _sequence(op, *parts)


@reads("SequenceAt", dtypes=[SEQUENCE])
def _sequence_at(op: Operator, parts: Node, position: Node) -> Node:
    (at,) = op.integers(position)
    return parts.inputs[at]


@reads("SequenceLength", dtypes=[SEQUENCE])
def _sequence_length(op: Operator, parts: Node) -> Node:
    return constant(len(parts.inputs), "int64")


@reads("ConcatFromSequence", dtypes=[SEQUENCE])
def _concat_sequence(op: Operator, sequence: Node) -> Node:
    parts, axis = sequence.inputs, op.attribute("axis")
    if op.attribute("new_axis", 0):
        axis = normal_axis(axis, len(parts[0].shape) + 1)
        parts = [reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return join(op, parts, axis)


@reads("DepthToSpace", dtypes=STORABLE)
def _depth_to_space(op: Operator, x: Node) -> Node:
    block, (batch, depth, height, width) = op.attribute("blocksize"), x.shape
    channels = depth // block**2
    split, order = {
        "DCR": ((block, block, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, block, block), (0, 1, 4, 2, 5, 3)),
    }[op.attribute("mode", "DCR")]
    blocks = permute(op.reshape(x, (batch, *split, height, width)), order)
    return reshape(blocks, (batch, channels, height * block, width * block))


@reads("SpaceToDepth", dtypes=STORABLE)
def _space_to_depth(op: Operator, x: Node) -> Node:
    block, (batch, channels, height, width) = op.attribute("blocksize"), x.shape
    rows, columns = height // block, width // block
    x = op.fit(x, (batch, channels, rows * block, columns * block))
    blocks = reshape(x, (batch, channels, rows, block, columns, block))
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[op.attribute("mode", "DCR")]
    return reshape(permute(blocks, order), (batch, channels * block**2, rows, columns))
