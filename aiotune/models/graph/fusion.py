"""Fuses each operator with the element-wise work that follows it."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from aiotune.models.codegen.network.nodes import ELEMENTWISE, Node
from aiotune.models.layers.strides import Shape, Strided

ANCHORS = ("conv2d", "dense", "matmul", "max_pool", "avg_pool")
REDUCTIONS = ("sum", "max")

_MAX_STEPS = 32


@dataclass(frozen=True)
class Group:
    """Only the last member's value is needed outside."""

    members: list[Node]
    shape: Shape
    """That of its element-wise work."""
    axis: int | None = None
    """Along which some members reduce."""


def fuse(nodes: Sequence[Node]) -> dict[Node, Group]:
    """Each group, by its last member."""
    groups: dict[Node, Group] = {}
    taken: set[Node] = set()
    # Anchors choose first: their epilogues cost no pass over memory.
    for node in sorted(nodes, key=lambda one: one.op not in ANCHORS):
        if node not in taken and (node.op in ELEMENTWISE or node.op in ANCHORS + REDUCTIONS):
            group = _grow(node, taken)
            groups[group.members[-1]] = group
            taken.update(group.members)
    return groups


def _grow(first: Node, taken: set[Node]) -> Group:
    """Take the users in order, and keep the most that leave a single value to be used outside.

    No path can then leave the group and come back into it.
    """
    reduces = first.op in REDUCTIONS
    shape = first.inputs[0].shape if reduces else first.shape
    axes: Shape | None = first.detail if reduces else None
    members, best = [first], 1
    if _can_look_past_reshape(first):
        members.append(first.users[0])
        shape = members[-1].shape
    waiting = [(user.place, user) for user in members[-1].users]
    unmet = {members[-1]: len(members[-1].users)}
    heapq.heapify(waiting)
    while waiting and len(members) < _MAX_STEPS:
        _, node = heapq.heappop(waiting)
        if node in unmet:
            continue
        if node in taken or not _joins(node, first, shape, axes):
            break
        axes = node.detail if node.op in REDUCTIONS else axes
        members.append(node)
        for used in unmet.keys() & node.inputs:
            unmet[used] -= 1
        best = best if any(unmet.values()) else len(members)
        unmet[node] = len(node.users)
        for user in node.users:
            heapq.heappush(waiting, (user.place, user))
    reduced = [one.detail[0] for one in members[:best] if one.op in REDUCTIONS]
    shape = shape if best > 1 or reduces else first.shape
    return Group(members[:best], shape, reduced[0] if reduced else None)


def _can_look_past_reshape(node: Node) -> bool:
    """As after a convolution of one dimension, or a product whose rows were flattened."""
    if node.op not in ANCHORS or [user.op for user in node.users] != ["reshape"]:
        return False
    before, after = ([side for side in one.shape if side > 1] for one in (node, node.users[0]))
    return node.op == "dense" or before == after


def _joins(node: Node, first: Node, shape: Shape, axes: Shape | None) -> bool:
    if node.op in REDUCTIONS:
        along_rows = len(node.detail) == 1 and node.inputs[0].shape == shape
        return along_rows and first.op not in ANCHORS and axes in (None, node.detail)
    if node.op not in ELEMENTWISE:
        return False
    if axes is None:
        operands = (Strided.packed(one.shape).broadcast(shape) for one in node.inputs)
        return node.shape == shape and all(one.reshaped(first.shape) for one in operands)
    if len(axes) > 1:  # A global pool takes only the factor that makes it a mean.
        return node.inputs[0] is first and node.inputs[-1].is_constant and not node.inputs[-1].shape
    return node.shape in (shape, tuple(1 if at in axes else side for at, side in enumerate(shape)))
