"""Makes a rotary embedding one layer, in place of a negation, a concatenation and a sum."""

import itertools

from aiotune.models.graph.nodes import Node, apply, broadcast, constant, reshape, take
from aiotune.models.graph.sizes import Size


def rotate(x: Node, cos: Node, sin: Node) -> Node:
    """`x * cos + concat(-second half, first half) * sin`, along the last axis.

    With the halves as an axis, swapping them is a look-up that still reads whole vectors.
    """
    width = x.shape[-1]

    def in_halves(node: Node) -> Node:
        whole = broadcast(node, (*node.shape[:-1], width))
        return reshape(whole, (*node.shape[:-1], 2, width // 2))

    halves, rank = in_halves(x), len(x.shape)
    swapped = take(halves, [*range(rank - 1), constant([[1], [0]], "int64"), rank], halves.shape)
    turned = apply("multiply", apply("multiply", swapped, constant([[-1], [1]])), in_halves(sin))
    return reshape(apply("add", apply("multiply", halves, in_halves(cos)), turned), x.shape)


def fuse_rotation(node: Node) -> Node | None:
    """`rotate`, if the node is that sum."""
    if node.op != "add" or node.dtype != "float32":
        return None
    if any(used.op != "multiply" for used in node.inputs):
        return None
    for straight, turned in itertools.permutations(node.inputs):
        factors = (itertools.permutations(term.inputs) for term in (straight, turned))
        for (x, cos), (swapped, sin) in itertools.product(*factors):
            if x.shape == node.shape and _is_half_turn(swapped, x):
                return rotate(x, cos, sin)
    return None


def _is_half_turn(node: Node, x: Node) -> bool:
    last = len(x.shape) - 1
    if node.op != "concat" or node.detail != last or len(node.inputs) != 2:
        return False
    (negated, first), half = node.inputs, x.shape[-1] // 2

    def is_half(part: Node, start: Size) -> bool:
        is_slice = part.op == "slice" and part.detail == (last, start, 1)
        return is_slice and part.inputs[0] is x and 2 * part.shape[-1] == x.shape[-1]

    if negated.op != "multiply" or not is_half(first, 0):
        return False
    second, sign = negated.inputs
    return is_half(second, half) and sign.is_constant and bool((sign.detail == -1).all())
