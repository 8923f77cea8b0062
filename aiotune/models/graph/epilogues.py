"""Writes a group's element-wise work as the steps of a layer.

The order of the steps is part of a layer's digest, and so of stored records.
"""

import dataclasses
from collections.abc import Sequence

from aiotune.models.graph.fusion import REDUCTIONS, Group
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Step
from aiotune.models.graph.nodes import Node
from aiotune.models.graph.placement import Order, Placement, View
from aiotune.models.graph.sizes import Size
from aiotune.models.graph.strides import POSITION, Strided


def write_epilogue(
    placement: Placement, group: Group, order: Order, anchor: Node | None
) -> tuple[tuple[Step, ...], list[View]]:
    """The steps, and the extras that they read. `anchor` is the member that the kernel computes."""
    writer = _Writer(placement, group, order, anchor)
    for member in group.members:
        writer.add(member)
    return tuple(writer.steps), writer.extras


class _Writer:
    def __init__(
        self, placement: Placement, group: Group, order: Order, anchor: Node | None
    ) -> None:
        self._placement, self._shape, self._order = placement, group.shape, order
        self._anchor = anchor
        self._lines: dict[Node, int] = {}
        self.steps: list[Step] = []
        self.extras: list[View] = []

    def add(self, member: Node) -> None:
        if member is self._anchor:
            line = self._line(RESULT, (), "", member.dtype)
        elif member.op == "reshape":
            line = self._lines[member.inputs[0]]
        elif member.op == "take":
            line = self._take(member)
        else:
            op = f"row_{member.op}" if member.op in REDUCTIONS else member.op
            line = self._line(op, [*map(self._operand, member.inputs)], "", member.dtype)
        self._lines[member] = line

    def _line(self, op: str, uses: Sequence[int], detail: object, dtype: str) -> int:
        self.steps.append(Step(op, tuple(uses), str(detail), dtype))
        return len(self.steps) - 1

    def _read(self, op: str, uses: Sequence[int], view: View, dtype: str) -> int:
        self.extras.append(view.seen_as(view.layout.permuted(self._order)))
        return self._line(op, uses, len(self.extras) - 1, dtype)

    def _operand(self, node: Node) -> int:
        if node not in self._lines and node.is_constant and node.detail.size == 1:
            value = int(node.detail.item()) if node.dtype == "bool" else node.detail.item()
            self._lines[node] = self._line(CONSTANT, (), value, node.dtype)
        elif node not in self._lines:
            self._lines[node] = self._read(EXTRA, (), self._extra(node), node.dtype)
        return self._lines[node]

    def _extra(self, node: Node) -> View:
        """In the anchor's shape, which differs from the group's if a reshape is a member."""
        inner = self._shape if self._anchor is None else self._anchor.shape
        view = self._placement.view(node, self._order if inner == self._shape else None)
        if view.layout.broadcast(self._shape).reshaped(inner) is None:
            view = self._placement.packed(node, range(len(node.shape)))
        layout = view.layout.broadcast(self._shape).reshaped(inner)
        assert layout is not None
        return view.seen_as(layout)

    def _size(self, size: Size) -> int:
        if isinstance(size, int):
            return self._line(CONSTANT, (), size, "int64")
        repeated = Strided(self._shape, (0,) * len(self._order), size, POSITION)
        return self._read(EXTRA, (), View(None, repeated), "int64")

    def _take(self, node: Node) -> int:
        """The axes that follow the result's are strides, and the indices sum to an offset."""
        data, indices = self._placement.view(node.inputs[0]), iter(node.inputs[1:])
        strides: list[Size] = [0] * len(node.shape)
        offset = self._size(0)
        for follows, stride in zip(node.detail, data.layout.strides, strict=True):
            if follows is not None:
                strides[follows] += stride * (node.shape[follows] != 1)
                continue
            factor = self._size(stride)
            term = self._line("multiply", (self._operand(next(indices)), factor), "", "int64")
            offset = self._line("add", (offset, term), "", "int64")
        layout = dataclasses.replace(data.layout, shape=node.shape, strides=tuple(strides))
        return self._read(TAKE, (offset,), data.seen_as(layout.broadcast(self._shape)), node.dtype)
