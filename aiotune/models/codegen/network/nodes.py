"""The graph that the rewriting works on. Shapes are the model's own, whatever the layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiotune.models.layers.reference import OPERATIONS
from aiotune.models.layers.strides import Shape

ELEMENTWISE = frozenset(OPERATIONS) - {"row_sum", "row_max"}


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: list["Node"]
    shape: Shape
    detail: Any = None
    """A constant's array, a permutation, a window..."""
    users: list["Node"] = field(default_factory=list)
    place: int = 0
    """In the order of computing."""

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


def constant(value: Any) -> Node:
    array = np.asarray(value, np.float32)
    return Node("constant", [], array.shape, array)


def apply(op: str, *given: Node | float) -> Node:
    inputs = [one if isinstance(one, Node) else constant(one) for one in given]
    with np.errstate(all="ignore"):
        if all(one.is_constant for one in inputs):
            return constant(OPERATIONS[op](*(one.detail for one in inputs)))
        if op == "divide" and inputs[1].is_constant:
            sizes = np.abs(inputs[1].detail)
            if ((sizes > 1e-30) & (sizes < 1e30)).all():
                op, inputs = "multiply", [inputs[0], constant(1 / inputs[1].detail)]
    if op in ("maximum", "minimum") and inputs[0].is_constant:
        inputs.reverse()  # The first operand's NaN is passed on.
    return Node(op, inputs, np.broadcast_shapes(*(one.shape for one in inputs)))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    if node.is_constant:
        return constant(node.detail.reshape(shape))
    node = node.inputs[0] if node.op == "reshape" else node
    return node if node.shape == tuple(shape) else Node("reshape", [node], tuple(shape))


def permute(node: Node, axes: Sequence[int]) -> Node:
    if node.is_constant:
        return constant(node.detail.transpose(axes))
    return Node("permute", [node], tuple(node.shape[axis] for axis in axes), tuple(axes))


def narrow(node: Node, axis: int, kept: range) -> Node:
    if node.is_constant:
        return constant(node.detail.take(kept, axis))
    shape = (*node.shape[:axis], len(kept), *node.shape[axis + 1 :])
    return node if shape == node.shape else Node("slice", [node], shape, (axis, kept))


def reduce(op: str, node: Node, axes: Sequence[int]) -> Node:
    """`sum`, `max` or `mean`. The axes are kept, with length 1."""
    axes = sorted(axis % len(node.shape) for axis in axes)
    if op == "mean":
        count = math.prod(node.shape[axis] for axis in axes)
        return apply("multiply", reduce("sum", node, axes), 1 / count)
    shape = tuple(1 if axis in axes else side for axis, side in enumerate(node.shape))
    long = tuple(axis for axis in axes if node.shape[axis] > 1)
    return Node(op, [node], shape, long) if long else node


def in_order(roots: Sequence[Node]) -> list[Node]:
    """All that the roots need, each after its inputs, with `users` and `place` filled in."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            node.place, node.users = len(ordered), []
            ordered.append(node)
            for one in dict.fromkeys(node.inputs):
                one.users.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((one, False) for one in reversed(node.inputs))]
    return ordered
