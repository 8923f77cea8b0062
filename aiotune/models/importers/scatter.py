"""Reads the ScatterND that exporters write for `x[:, a:b] = y`, as slices and concatenations."""

from dataclasses import replace

import numpy as np

from aiotune.models.graph.nodes import Node, concat, narrow, reshape
from aiotune.models.graph.sizes import Size, at_most
from aiotune.models.graph.strides import Strided
from aiotune.models.importers.indexing import index_column
from aiotune.models.importers.reader import STORABLE, Decline, Operator, reads

_NO_SLICE = "it is not an assignment to a slice"


@reads("ScatterND", dtypes=STORABLE)
def _assign_slice(op: Operator, data: Node, indices: Node, updates: Node) -> Node:
    op.expect(reduction="none")
    *outer, depth = indices.shape
    ranges = _ranges([_progression(index_column(indices, at)) for at in range(depth)], outer)
    for axis, (start, length) in enumerate(ranges):
        if at_most(start, -1) and at_most(start + length, 0):
            ranges[axis] = (start := start + data.shape[axis]), length
        op.require(0, "<=", start, "indices that are in range")
        op.require(start + length, "<=", data.shape[axis], "indices that are in range")
    updates = op.fit(updates, (*outer, *data.shape[depth:]))
    updates = reshape(updates, (*(length for _, length in ranges), *data.shape[depth:]))

    def assigned(part: Node, axis: int) -> Node:
        if axis == depth:
            return updates
        start, length = ranges[axis]
        middle = assigned(narrow(part, axis, start, length), axis + 1)
        after = narrow(part, axis, start + length, part.shape[axis] - start - length)
        return concat([narrow(part, axis, 0, start), middle, after], axis)

    return assigned(data, 0)


def _ranges(columns: list[Strided], outer: list[Size]) -> list[tuple[Size, Size]]:
    """The start and the length along each axis of the data that has a column of indices."""
    ranges: list[tuple[Size, Size]] = []
    followed: list[int] = []
    for column in columns:
        moving = [axis for axis, side in enumerate(outer) if side != 1 and column.strides[axis]]
        if [column.strides[axis] for axis in moving] not in ([], [1]):
            raise Decline(_NO_SLICE)
        ranges.append((column.offset, outer[moving[0]] if moving else 1))
        followed += moving
    if followed != [axis for axis, side in enumerate(outer) if side != 1]:
        raise Decline(_NO_SLICE)
    return ranges


def _progression(node: Node) -> Strided:
    """Integers that rise evenly along each axis, as their first value and their steps."""
    found: Strided | None = None
    if node.op == "position":
        start, step = node.detail
        found = Strided(node.shape, (step,) * len(node.shape), start)
    elif node.is_constant and node.detail.size:
        values, first = node.detail, int(node.detail.flat[0])
        steps = [int(np.diff(values, axis=at).max(initial=0)) for at in range(values.ndim)]
        grid = np.indices(values.shape, sparse=True)
        if (values == first + sum(map(np.multiply, grid, steps))).all():
            found = Strided(node.shape, tuple(steps), first)
    elif node.op == "reshape":
        found = _progression(node.inputs[0]).reshaped(node.shape)
    elif node.op == "broadcast":
        source = _progression(node.inputs[0])
        steps = [
            step * (side != 1) for side, step in zip(source.shape, source.strides, strict=True)
        ]
        found = replace(source, strides=tuple(steps)).broadcast(node.shape)
    elif node.op == "slice":
        axis, start, step = node.detail
        found = _progression(node.inputs[0]).sliced(axis, start, node.shape[axis], step)
    if found is None:
        raise Decline(_NO_SLICE)
    return found
