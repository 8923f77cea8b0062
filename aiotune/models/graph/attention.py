"""Recognises attention: a product, element-wise work on its scores, a softmax and a second product.

The `attention` node's inputs are Q, K and V, with the same leading axes and the head's size last,
then the operands of its score program. An operand has the shape of the scores, or is a flat table.
"""

import math
from dataclasses import dataclass, replace

from aiotune.models.graph import nodes
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Step
from aiotune.models.graph.nodes import (
    ELEMENTWISE,
    Graph,
    Node,
    apply,
    broadcast,
    constant,
    permute,
    positions,
    reduce,
    reshape,
)
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.rotary import fuse_rotation
from aiotune.models.graph.sizes import Size, exact_quotient, nominal, product
from aiotune.models.graph.strides import Shape
from aiotune.models.graph.views import flatten, split_axes, unmerged

_VIEWS = ("reshape", "permute", "broadcast", "slice")
_CALLS_LIBM = ("log", "power", "sin", "cos", "remainder")
_MAX_INLINED = 48


@dataclass(frozen=True)
class Attention:
    scores: tuple[Step, ...]
    """From the product of a query and a key, its `result`, to what the softmax is given."""
    guard: str = ""
    """Which queries give 0 in place of NaN: none; the `blind` ones, whose scores are all -inf; or
    with `nan`, any whose probabilities are NaN."""
    segments: int | None = None
    """As `Layer.segments`. That operand varies along the queries alone."""


def fuse_attention(graph: Graph) -> None:
    graph.rewrite(fuse_rotation)
    graph.rewrite(_fuse)
    graph.rewrite(_join_reshapes)


def _join_reshapes(node: Node) -> Node | None:
    """The shape between two reshapes might take a copy."""
    if node.op == "reshape" and node.inputs[0].op == "reshape":
        return reshape(node.inputs[0], node.shape)
    return None


def _fuse(second: Node) -> Node | None:
    if second.op != "matmul" or (found := _softmax_before(second)) is None:
        return None
    softmax, guard, readers = found
    if (members := _score_nodes(softmax, readers)) is None:
        return None
    first, keys = members[0], softmax.shape[-1]
    depth, width = first.inputs[0].shape[-1], second.shape[-1]
    shapes = [node.shape for node in (*members, second)]
    queries = min((shape[-2] for shape in shapes), key=nominal)
    if not isinstance(depth, int) or not isinstance(width, int) or 0 in (*first.shape, width):
        return None
    if any(exact_quotient(shape[-2], queries) is None for shape in shapes):
        return None

    (q, q_scale), (k, k_scale) = map(_without_scale, first.inputs)
    rank = len(k.shape)
    k = permute(k, (*range(rank - 2), rank - 1, rank - 2))
    q = reshape(broadcast(q, (*first.shape[:-1], depth)), (*_lead(first, queries), queries, depth))
    inputs = [q, _for_each(k, first, queries), _for_each(second.inputs[1], second, queries)]
    program = _ScoreProgram(members, q_scale * k_scale)

    # The leading axes are split as finely as any input's are, so that none has to be copied.
    batch = q.shape[:-2]
    views = [reshape(node, (*_lead(node, queries), queries, keys)) for node in program.views()]
    for node in (*inputs, *views):
        factors = split_axes(node.shape, unmerged(node).shape)[:-2]
        batch = flatten(split_axes(batch, flatten(factors)))
    for node in (*members, second):
        batch = flatten(split_axes(batch, _lead(node, queries)))
    inputs = [reshape(unmerged(node), (*batch, *node.shape[-2:])) for node in inputs]
    inputs += program.operands((*batch, queries, keys))
    detail = Attention(tuple(program.steps), guard)
    return reshape(Node("attention", inputs, (*batch, queries, width), detail), second.shape)


def _lead(node: Node, queries: Size) -> Shape:
    """Its axes before the queries. Some models fold heads into the rows of a product."""
    return *node.shape[:-2], exact_quotient(node.shape[-2], queries)


def _for_each(matrix: Node, matmul: Node, queries: Size) -> Node:
    """The keys or the values, repeated for every matrix of queries that meets them."""
    spaced = reshape(matrix, (*matrix.shape[:-2], 1, *matrix.shape[-2:]))
    return broadcast(spaced, (*_lead(matmul, queries), *matrix.shape[-2:]))


def _softmax_before(matmul: Node) -> tuple[Node, str, set[Node]] | None:
    """The softmax that only this product uses, its guard, and the nodes that read its scores."""
    node, users, guard, readers = matmul.inputs[0], {matmul}, "", set[Node]()
    if node is matmul.inputs[1] or product(node.shape[:-1]) != product(matmul.shape[:-1]):
        return None
    while {*node.users} == users and node.shape[-1:] == matmul.inputs[0].shape[-1:]:
        if node.op == "softmax":
            return (node, guard, {node, *readers}) if node.detail == len(node.shape) - 1 else None
        if node.op == "reshape":
            node, users = node.inputs[0], {node}
        elif (guarded := _nan_guard(node)) is not None:
            (node, users), guard = guarded, "nan"
        elif (reader := _blind_guard(node)) is not None:
            node, users, guard, readers = node.inputs[2], {node}, guard or "blind", {reader}
        else:
            break
    return None


def softmax_or_zeros(scores: Node) -> Node:
    """A softmax along the last axis that gives 0 for a row of -inf, in the form that is fused."""
    is_blind = apply("equal", reduce("max", scores, [-1]), -math.inf)
    return apply("where", is_blind, 0, nodes.softmax(scores, -1))


def _blind_guard(node: Node) -> Node | None:
    """If this is `softmax_or_zeros`, the node beside the softmax that reads the scores."""
    if node.op != "where" or [used.op for used in node.inputs[::2]] != ["equal", "softmax"]:
        return None
    test, zero, softmax = node.inputs
    (best, bound), (scores,) = test.inputs, softmax.inputs
    if _uniform(zero) != 0 or _uniform(bound) != -math.inf or len(test.users) != 1:
        return None
    if best is scores and scores.shape[-1] == 1:
        return test
    is_best = best.op == "max" and best.inputs == [scores] and best.detail == (softmax.detail,)
    return best if is_best and len(best.users) == 1 else None


def _nan_guard(node: Node) -> tuple[Node, set[Node]] | None:
    """`x`, and the nodes here that use it, if this is `where(isnan(x), 0, x)`."""
    if node.op != "where":
        return None
    test, kept, zero = node.inputs
    if test.op == "not" and len(test.users) == 1:
        test, kept, zero = test.inputs[0], zero, kept
    is_test = test.op == "equal" and test.inputs == [kept, kept] and len(test.users) == 1
    return (kept, {node, test}) if is_test and _uniform(zero) == 0 else None


def _score_nodes(softmax: Node, readers: set[Node]) -> list[Node] | None:
    """A product and all that is made of it up to the softmax, if only `readers` also use them."""
    count, keys = product(softmax.shape), softmax.shape[-1]
    found: set[Node] = set()
    waiting = list(softmax.inputs)
    while waiting:
        node = waiting.pop()
        fits = len(node.shape) > 1 and node.shape[-1] == keys and product(node.shape) == count
        if fits and node not in found and node.op in ("matmul", "reshape", *OPERATIONS):
            found.add(node)
            waiting += node.inputs if node.op != "matmul" else []
    ordered = sorted(found, key=lambda node: node.place)
    for first in (node for node in ordered if node.op == "matmul"):
        members = [first]
        for node in ordered:
            if node.op != "matmul" and any(used in members for used in node.inputs):
                members.append(node)
        if all(user in members or user in readers for node in members for user in node.users):
            return members
    return None


def _without_scale(node: Node) -> tuple[Node, float]:
    """A constant factor of Q or K moves to the scores, where it costs no pass over memory."""
    if node.op in _VIEWS and node.op != "slice":
        used, scale = _without_scale(node.inputs[0])
        return (node if used is node.inputs[0] else replace(node, inputs=[used])), scale
    if node.op == "multiply":
        for used, other in (node.inputs, node.inputs[::-1]):
            factor = _uniform(other)
            if used.shape == node.shape and factor is not None and 1e-6 < abs(factor) < 1e6:
                used, scale = _without_scale(used)
                return used, scale * factor
    return node, 1.0


def _uniform(node: Node) -> float | None:
    """The value of all its elements, if it is a constant that has only one."""
    while node.op in _VIEWS:
        node = node.inputs[0]
    if not node.is_constant or not node.detail.size:
        return None
    first: float = node.detail.flat[0].item()
    return first if (node.detail == first).all() else None


@dataclass(frozen=True)
class _Seen:
    """How a node that a mask is made of lines up with the scores."""

    views: tuple[Node, ...]
    """Applied to the node in this order, they give it the shape of the scores."""
    axes: tuple[int | None, ...]
    """Its axes that the queries and the keys run along, or None where it is repeated."""

    def through(self, view: Node) -> "_Seen":
        """The same for the input of a view."""
        return _Seen((view, *self.views), tuple(_axis_before(view, axis) for axis in self.axes))


def _axis_before(view: Node, axis: int | None) -> int | None:
    before = view.inputs[0].shape
    if axis is None or view.op == "slice":
        return axis
    if view.op == "permute":
        return int(view.detail[axis])
    if view.op == "broadcast":
        axis -= len(view.shape) - len(before)
        return axis if axis >= 0 and before[axis] != 1 else None
    wanted = view.shape[axis], product(view.shape[axis:])
    matches = (at for at, side in enumerate(before) if (side, product(before[at:])) == wanted)
    return next(matches, None)


class _ScoreProgram:
    """Takes in the work that would otherwise fill an array of queries by keys.

    What varies along only one of the two is small, so other layers compute it, once for all.
    """

    def __init__(self, members: list[Node], scale: float) -> None:
        self.steps: list[Step] = []
        self._operands: list[tuple[Node, bool]] = []
        """Each with whether it is a table."""
        self._inlined: dict[tuple[object, ...], int] = {}
        self._budget = _MAX_INLINED
        lines = {members[0]: self._line(RESULT)}
        if scale != 1:
            lines[members[0]] = self._line("multiply", (0, self._line(CONSTANT, (), scale)))
        for node in members[1:]:
            kept = [used for used in node.inputs if node.op != "add" or _uniform(used) != 0]
            if node.op == "reshape" or len(kept) < len(node.inputs):
                lines[node] = lines[kept[0]]
                continue
            last = len(node.shape) - 1
            seen = _Seen((), tuple(at if node.shape[at] != 1 else None for at in (last - 1, last)))
            uses = [
                lines[used] if used in lines else self._inline(broadcast(used, node.shape), seen)
                for used in node.inputs
            ]
            lines[node] = self._line(node.op, tuple(uses), "", node.dtype)

    def views(self) -> list[Node]:
        return [node for node, is_table in self._operands if not is_table]

    def operands(self, shape: Shape) -> list[Node]:
        return [
            node if is_table else reshape(unmerged(node), shape)
            for node, is_table in self._operands
        ]

    def _line(
        self, op: str, uses: tuple[int, ...] = (), detail: object = "", dtype: str = "float32"
    ) -> int:
        self.steps.append(Step(op, uses, str(detail), dtype))
        return len(self.steps) - 1

    def _inline(self, node: Node, seen: _Seen) -> int:
        if node.op in _VIEWS:
            return self._inline(node.inputs[0], seen.through(node))
        key = node, *((view.op, view.shape, view.detail) for view in seen.views)
        if key not in self._inlined:
            self._inlined[key] = self._compute(node, seen)
        return self._inlined[key]

    def _compute(self, node: Node, seen: _Seen) -> int:
        if (value := _uniform(node)) is not None:
            return self._line(CONSTANT, (), value + 0, node.dtype)
        is_square = None not in seen.axes and node.op in ELEMENTWISE
        if not is_square or not self._budget or _is_costly(node):
            for view in seen.views:
                node = replace(view, inputs=[node], dtype=node.dtype, name="")
            self._operands.append((node, False))
            return self._line(EXTRA, (), len(self._operands) - 1, node.dtype)
        self._budget -= 1
        if node.op == "take":
            offset = self._inline(broadcast(_offsets(node), node.shape), seen)
            table = node.inputs[0]
            self._operands.append((reshape(table, (product(table.shape),)), True))
            return self._line(TAKE, (offset,), len(self._operands) - 1, node.dtype)
        uses = tuple(self._inline(broadcast(used, node.shape), seen) for used in node.inputs)
        return self._line(node.op, uses, "", node.dtype)


def _is_costly(node: Node) -> bool:
    """Whether it is better computed once for all heads and layers, as T5's biases are."""
    waiting, found = node.inputs[1:] if node.op == "take" else [], {node}
    while waiting:
        used = waiting.pop()
        if used not in found and sum(side != 1 for side in used.shape) > 1:
            found.add(used)
            waiting += used.inputs if used.op in (*OPERATIONS, *_VIEWS) else []
    return any(used.op in _CALLS_LIBM for used in found)


def _offsets(take: Node) -> Node:
    """Where each element of a look-up lies in its flattened table."""
    (table, *indices), total = take.inputs, constant(0, "int64")
    for axis, follows in enumerate(take.detail):
        if follows is None:
            index = indices.pop(0)
        else:
            side, later = take.shape[follows], len(take.shape) - 1 - follows
            index = reshape(positions(side), (side, *[1] * later))
        total = apply("add", total, apply("multiply", index, product(table.shape[axis + 1 :])))
    return total
