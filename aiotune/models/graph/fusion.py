"""Fuses each operator with the element-wise work that follows it."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from aiotune.models.graph.nodes import ELEMENTWISE, Node
from aiotune.models.graph.strides import Shape, Strided

ANCHORS = ("conv2d", "dense", "matmul", "max_pool", "avg_pool")
REDUCTIONS = ("sum", "max")

_MAX_STEPS = 32
_LOOK_UPS = ("take", "index")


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
    for node in sorted(nodes, key=lambda node: node.op not in ANCHORS):
        if node not in taken and (node.op in ELEMENTWISE or node.op in ANCHORS + REDUCTIONS):
            group = _grow(node, taken)
            groups[group.members[-1]] = group
            taken.update(group.members)
    for node in nodes:
        if node in groups and groups[node].members[0].op not in REDUCTIONS:
            groups[node] = _with_producers(groups[node], groups)
    return {last: _with_concat(group) for last, group in groups.items()}


def split_reductions(group: Group) -> list[Group]:
    """The same work with each reduction by itself, for an axis that is not the innermost."""
    outside = {user for member in group.members for user in member.users} - {*group.members}
    groups: list[Group] = []
    reductions = {member for member in group.members if member.op in REDUCTIONS}
    for member in group.members:
        if member in reductions:
            groups.append(Group([member], member.inputs[0].shape, member.detail[0]))
        elif not any(member in earlier.members for earlier in groups):
            taken = {node for earlier in groups for node in earlier.members}
            groups.append(_grow(member, outside | reductions | taken))
    return sorted(groups, key=lambda part: part.members[-1].place)


def _with_concat(group: Group) -> Group:
    """Entries that are written into a growing cache are chosen while that is copied."""
    last = group.members[-1]
    if last.op != "where" or not ELEMENTWISE.issuperset(node.op for node in group.members):
        return group
    kept = last.inputs[1]
    if kept.op != "concat" or kept.users != [last] or kept.shape != group.shape:
        return group
    grows = not isinstance(kept.shape[kept.detail], int)
    return Group([kept, *group.members], group.shape) if grows else group


def _with_producers(group: Group, groups: dict[Node, Group]) -> Group:
    """Take in the look-ups, masks and casts that only this group uses, as in a sum of embeddings or
    with a quantised residual."""
    members, anchors = list(group.members), [node for node in group.members if node.op in ANCHORS]
    stored = [used for anchor in anchors for used in anchor.inputs]
    for used in [used for member in members for used in _operands(member)]:
        producer = groups.get(used)
        if producer is None or used in members + stored or used.shape != group.shape:
            continue
        ops = [member.op for member in producer.members]
        is_cheap = "take" in ops or any(
            node.dtype != "float32"
            for member in producer.members
            for node in (member, *member.inputs)
        )
        is_private = all(user in members and used not in _tables(user) for user in used.users)
        fits = len(ops) + len(members) <= 2 * _MAX_STEPS and ELEMENTWISE.issuperset(ops)
        joins = all(
            member.op not in _LOOK_UPS and _can_be_read(member, anchor, group.shape)
            for anchor in anchors
            for member in producer.members
        )
        if is_cheap and is_private and fits and joins:
            members += groups.pop(used).members
    members.sort(key=lambda node: (node not in anchors, node.place))
    return Group(members, group.shape, group.axis)


def _tables(node: Node) -> list[Node]:
    """The inputs that must be in memory, since it looks them up."""
    return node.inputs[:1] if node.op == "take" else []


def _operands(node: Node) -> list[Node]:
    return node.inputs[len(_tables(node)) :]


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
        if node in taken or unmet.keys() & _tables(node) or not _joins(node, first, shape, axes):
            break
        axes = node.detail if node.op in REDUCTIONS else axes
        members.append(node)
        for used in unmet.keys() & node.inputs:
            unmet[used] -= 1
        # The check must be able to see a model's codes, so they are not made floats again unseen.
        hides_codes = node.dtype != "uint8" and any(_is_codes(member) for member in members)
        best = best if any(unmet.values()) or hides_codes else len(members)
        unmet[node] = len(node.users)
        for user in node.users:
            heapq.heappush(waiting, (user.place, user))
    reduced = [node.detail[0] for node in members[:best] if node.op in REDUCTIONS]
    shape = shape if best > 1 or reduces else first.shape
    return Group(members[:best], shape, reduced[0] if reduced else None)


def _is_codes(node: Node) -> bool:
    return node.dtype == "uint8" and node.op == "cast" and node.inputs[0].op == "round"


def _can_look_past_reshape(node: Node) -> bool:
    """As after a convolution of one dimension, or a product whose rows were flattened."""
    if node.op not in ANCHORS or [user.op for user in node.users] != ["reshape"]:
        return False
    before, after = ([side for side in end.shape if side != 1] for end in (node, node.users[0]))
    return node.op == "dense" or before == after


def _can_be_read(node: Node, first: Node, shape: Shape) -> bool:
    """Whether its operands, repeated to `shape`, still have strides in the shape of `first`."""
    layouts = (Strided.packed(used.shape).broadcast(shape) for used in _operands(node))
    return all(layout.reshaped(first.shape) for layout in layouts)


def _joins(node: Node, first: Node, shape: Shape, axes: Shape | None) -> bool:
    if node.op in REDUCTIONS:
        along_rows = len(node.detail) == 1 and node.inputs[0].shape == shape
        return along_rows and first.op not in ANCHORS and axes in (None, node.detail)
    if node.op not in ELEMENTWISE or (node.op in _LOOK_UPS and first.op in ANCHORS):
        return False
    if axes is None:
        return node.shape == shape and _can_be_read(node, first, shape)
    if len(axes) > 1:  # A global pool takes only the factor that makes it a mean.
        is_scalar = node.inputs[-1].is_constant and not node.inputs[-1].shape
        return node.inputs[0] is first and is_scalar and node.shape == first.shape
    return node.shape in (shape, tuple(1 if at in axes else side for at, side in enumerate(shape)))
