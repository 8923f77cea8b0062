"""Rewrites chains of reshapes, transposes and broadcasts so that they merge no axes on the way.

Merging axes that are not neighbours in memory takes a copy, and exporters do it freely: batch with
heads around a transpose, or groups with their repeated heads. Splitting an axis never takes one.
"""

import itertools
from collections.abc import Sequence

from aiotune.models.graph.nodes import Node, broadcast, permute, reshape
from aiotune.models.graph.sizes import Size, exact_quotient
from aiotune.models.graph.strides import Shape


def split_axes(shape: Shape, other: Shape) -> list[list[Size]]:
    """The factors of each side of `shape`, such that `other` is also made of whole factors.

    If there are none such, each side stays whole. A side of 1 has no factors.
    """
    waiting = [side for side in other if side != 1]
    groups: list[list[Size]] = []
    for side in shape:
        groups.append([])
        while side != 1:
            if waiting and (rest := exact_quotient(side, waiting[0])) is not None:
                groups[-1].append(waiting.pop(0))
                side = rest
            elif waiting and (rest := exact_quotient(waiting[0], side)) is not None:
                groups[-1].append(side)
                waiting[0], side = rest, 1
            else:
                return [[side] * (side != 1) for side in shape]
    return groups


def flatten(groups: Sequence[Sequence[Size]]) -> Shape:
    return tuple(itertools.chain(*groups))


def permuted_factors(groups: Sequence[Sequence[Size]], axes: Sequence[int]) -> list[int]:
    """The permutation of the factors that moves their groups to the order `axes`."""
    starts = [0, *itertools.accumulate(map(len, groups))]
    return [at for axis in axes for at in range(starts[axis], starts[axis + 1])]


def unmerged(node: Node) -> Node:
    """The same elements in the same order, in a shape whose axes no view has merged."""
    if node.is_constant:  # A view of it keeps its data from being folded into a second copy.
        return Node("broadcast", [node], node.shape, None, node.dtype)
    if node.op not in ("reshape", "permute", "broadcast") or 0 in node.shape:
        return node
    (used,) = node.inputs
    fine = unmerged(used)
    if node.op == "reshape":
        return fine
    groups = split_axes(used.shape, fine.shape)
    if node.op == "permute":
        return permute(reshape(fine, flatten(groups)), permuted_factors(groups, node.detail))
    groups = [[]] * (len(node.shape) - len(groups)) + groups
    repeated = [group or [side] for group, side in zip(groups, node.shape, strict=True)]
    return broadcast(reshape(fine, flatten([group or [1] for group in groups])), flatten(repeated))


def order_after_reshape(node: Node) -> list[int]:
    """The order in which to store a node so that a reshape and a transpose of it are packed,
    as when attention's heads are joined again."""
    seen = node.users[0] if [user.op for user in node.users] == ["reshape"] else node
    natural, groups = list(range(len(node.shape))), split_axes(seen.shape, node.shape)
    long = [axis for axis in natural if node.shape[axis] != 1]
    is_coarser = flatten(groups) == tuple(node.shape[axis] for axis in long)
    if [user.op for user in seen.users] != ["permute"] or not is_coarser:
        return natural
    order = [axis for axis in natural if axis not in long]
    order += [long[at] for at in permuted_factors(groups, seen.users[0].detail)]
    return order if order[-1] == natural[-1] else natural
