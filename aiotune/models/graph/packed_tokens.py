"""Where a batch's real tokens lie when they are packed together, and how to get them there.

A *packed* value's batch axis has length 1, and its position axis has a slot for each real token of
all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from aiotune.models.graph import nodes
from aiotune.models.graph.nodes import Node, apply, cast, reshape, take
from aiotune.models.graph.sizes import Size, maximum, minimum, symbol
from aiotune.models.graph.strides import Shape

COUNT = "real_tokens"
"""The symbol for how many elements of the mask are not zero."""


@dataclass(frozen=True)
class TokenAxes:
    """Where a value has its tokens. With no `batch` axis, `position` runs through all rows."""

    batch: int | None
    position: int

    def __contains__(self, axis: int | None) -> bool:
        return axis is not None and axis in (self.batch, self.position)

    def shifted(self, by: int) -> "TokenAxes":
        return TokenAxes(None if self.batch is None else self.batch + by, self.position + by)


class PackedTokens:
    def __init__(self, mask: Node, picked: Sequence[Size]) -> None:
        """`picked` are positions that are computed in every row, as a classifier's first is."""
        self._rows, self._length = rows, length = mask.shape
        self.real = needed = cast(mask, "bool")
        self.has_tokens = cast(nodes.reduce("max", cast(self.real, "int32"), [1]), "bool")
        for position in picked:
            at = apply("equal", nodes.positions(length), position)
            needed = apply("or", needed, apply("and", at, self.has_tokens))
        self.needed, flat = needed, reshape(needed, (rows * length,))
        # Spare slots repeat the first token. There is always a slot, for look-ups to point at.
        self.slots = minimum(maximum(symbol(COUNT) + len(picked) * rows, 1), rows * length)
        self._token = Node("nonzero", [flat], (self.slots,), None, "int64")
        self._row = apply("divide", self._token, maximum(length, 1))
        self._position = apply("subtract", self._token, apply("multiply", self._row, length))
        counted = cast(flat, "int64")
        running = Node("cumsum", [counted], flat.shape, 0, "int64")
        self._slot = reshape(apply("maximum", apply("subtract", running, 1), 0), needed.shape)
        is_used = apply("less", nodes.positions(self.slots), nodes.reduce("sum", counted, [0]))
        self._sequence = cast(apply("where", is_used, self._row, -1), "int32")

    def shape_of(self, whole: Shape, axes: TokenAxes) -> Shape:
        sides = {axes.batch: 1, axes.position: self.slots}
        return tuple(sides.get(axis, side) for axis, side in enumerate(whole))

    def row_numbers(self, scores: Shape) -> Node:
        """For each of attention's scores, the row of its query; or -1 in a spare slot."""
        return nodes.broadcast(_along(self._sequence, len(scores) - 2, len(scores)), scores)

    def pack(self, whole: Node, axes: TokenAxes) -> Node:
        rank, is_merged = len(whole.shape), axes.batch is None and self._rows != 1
        position = self._token if is_merged else self._position
        chosen = {axes.batch: self._row, axes.position: position}
        indices = [
            _along(chosen[axis], axes.position, rank) if axis in axes and side != 1 else axis
            for axis, side in enumerate(whole.shape)
        ]
        return take(whole, indices, self.shape_of(whole.shape, axes))

    def unpack(self, packed: Node, axes: TokenAxes, shape: Shape, kept: Node) -> Node:
        """In its own `shape` again, with zeros where `kept` is false."""
        slot = self._spread(self._slot, axes, shape)
        chosen = {axes.batch: nodes.constant(0, "int64"), axes.position: slot}
        tokens = take(packed, [chosen.get(axis, axis) for axis in range(len(shape))], shape)
        return apply("where", self._spread(kept, axes, shape), tokens, 0)

    def _spread(self, by_token: Node, axes: TokenAxes, shape: Shape) -> Node:
        """A value for each row and position, ready to broadcast to `shape`."""
        if axes.batch is not None and axes.batch > axes.position:
            by_token = nodes.permute(by_token, (1, 0))
        return reshape(by_token, [side if at in axes else 1 for at, side in enumerate(shape)])


def _along(vector: Node, axis: int, rank: int) -> Node:
    return reshape(vector, [vector.shape[0] if at == axis else 1 for at in range(rank)])
