"""The typed graph that importers make and passes rewrite. Shapes are the model's own.

| `op` | `inputs` | `detail` |
|---|---|---|
| `input` | | Its name |
| `constant` | | Its array |
| `position` | | `(start, step)`: sizes. Its shape has one axis, or none |
| One of `OPERATIONS` | Operands, whose sides are the node's or 1 | |
| `take` | The data, then indices that are in range | See `take` |
| `reshape`, `broadcast` | One | |
| `permute` | One | The axes |
| `slice` | One | `(axis, start, step)`: the step is a size, and not negative |
| `concat`, `cumsum`, `softmax` | The parts; or one | The axis |
| `sum`, `max` | One: float32, int32 or int64 | The axes, which are kept with length 1 |
| `nonzero` | Bools, along one axis | |
| `dense` | One | `Weighted` |
| `conv2d`, `max_pool`, `avg_pool` | An NCHW image | `Weighted` |
| `packed_weights` | | The `Weighted` of a dense layer, whose panels it shows |
| `quantise`, `dequantise` | One, until `fuse_quantised` | `Quantisation` |
| `matmul` | Two, of two axes or more | |
| `attention` | Q, K, V, then masks | `attention.Attention` |
| `fallback` | What the piece is fed | `Piece` |
| `result` | A `fallback` | Which of the piece's outputs |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.layer import Window
from aiotune.models.graph.operations import COMPARISONS, OPERATIONS
from aiotune.models.graph.program import Piece, Requirement
from aiotune.models.graph.sizes import Expr, Size, product
from aiotune.models.graph.strides import Shape

ELEMENTWISE = frozenset([*OPERATIONS, "take"])


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: list["Node"]
    shape: Shape
    detail: Any = None
    dtype: str = "float32"
    name: str = ""
    """The value in the user's model that this node equals, if any."""
    users: list["Node"] = field(default_factory=list)
    place: int = 0
    """In the order of computing."""

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


@dataclass
class Weighted:
    """The detail of a dense layer, a convolution or a pool. `Layer` explains the fields."""

    weights: NDArray[Any] | None
    """With the outputs last."""
    window: Window | None = None
    groups: int = 1
    pad_value: int = 0
    options: tuple[tuple[str, Any], ...] = ()


@dataclass
class Graph:
    inputs: dict[str, Node]
    """Each side of an input is a number or a plain symbol."""
    outputs: dict[str, Node]
    requirements: list[Requirement] = field(default_factory=list)
    """With these met, no size is negative, no slice passes an end and every reshape fits."""
    counts: dict[str, str] = field(default_factory=dict)
    """Symbols that stand for how many elements of the named input are not zero."""
    masked: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Outputs that `skip_padding` makes zero: at masked positions, with their axes of rows and of
    positions, which may be one; or in rows with no real token, with their axis of rows alone."""

    def nodes(self) -> list[Node]:
        return in_order(list(self.outputs.values()))

    def rewrite(self, change: Callable[[Node], Node | None]) -> None:
        """Replace nodes, inputs first. `change` sees new `inputs`, and the old `users`."""
        replaced: dict[Node, Node] = {}
        for node in self.nodes():
            node.inputs = [replaced.get(used, used) for used in node.inputs]
            if (new := change(node)) is not None:
                replaced[node], new.name = new, new.name or node.name
        self.outputs = {name: replaced.get(node, node) for name, node in self.outputs.items()}


Operand = Node | float | Expr


def constant(value: Any, dtype: str = "float32") -> Node:
    array = np.asarray(value, dtype)
    return Node("constant", [], array.shape, array, dtype)


def positions(length: Size, start: Size = 0, step: Size = 1) -> Node:
    """As `numpy.arange`, in int64. It takes no memory."""
    return Node("position", [], (length,), (start, step), "int64")


def scalar(value: float | Expr, dtype: str) -> Node:
    if isinstance(value, Expr):
        return cast(Node("position", [], (), (value, 0), "int64"), dtype)
    return constant(value, dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sides = [set(column) - {1} or {1} for column in columns]
    if any(len(side) > 1 for side in sides):
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(side.pop() for side in sides)


def apply(op: str, *given: Operand) -> Node:
    """One of `OPERATIONS`. Plain numbers and sizes take the dtype of the nodes beside them."""
    typed = [item for item in given[op == "where" :] if isinstance(item, Node)]
    dtype = typed[0].dtype if typed else "float32"
    if any(node.dtype != dtype for node in typed):
        raise TypeError(f"{op} is given {' and '.join(node.dtype for node in typed)}")
    inputs = [item if isinstance(item, Node) else scalar(item, dtype) for item in given]
    shape = broadcast_shapes(*(node.shape for node in inputs))
    result = "bool" if op in COMPARISONS else dtype
    with np.errstate(all="ignore"):
        if all(node.is_constant for node in inputs):
            return constant(OPERATIONS[op](*(node.detail for node in inputs)), result)
    if op in ("maximum", "minimum") and inputs[0].is_constant:
        inputs.reverse()  # A constant second operand needs no test for NaN.
    return Node(op, inputs, shape, None, result)


def cast(node: Node, dtype: str) -> Node:
    """Floats become integers by dropping their fractions. Out of range, any value may result."""
    if node.dtype == dtype:
        return node
    if node.is_constant:
        with np.errstate(all="ignore"):
            return constant(node.detail.astype(dtype), dtype)
    return Node("cast", [node], node.shape, None, dtype)


def take(data: Node, indices: Sequence[Node | int], shape: Shape) -> Node:
    """Gather. For each axis of `data`, `indices` has the axis of the result that it follows, or
    int64 indices that broadcast to `shape`. `apply("index", ...)` checks those of a user."""
    follows = tuple(None if isinstance(index, Node) else index for index in indices)
    computed = [index for index in indices if isinstance(index, Node)]
    return Node("take", [data, *computed], tuple(shape), follows, data.dtype)


def reshape(node: Node, shape: Sequence[Size]) -> Node:
    if node.is_constant and all(isinstance(side, int) for side in shape):
        return constant(node.detail.reshape(shape), node.dtype)
    node = node.inputs[0] if node.op == "reshape" else node
    same = node.shape == tuple(shape)
    return node if same else Node("reshape", [node], tuple(shape), None, node.dtype)


def broadcast(node: Node, shape: Shape) -> Node:
    """Repeat it along new leading axes and along sides of 1, with no copy."""
    return node if node.shape == shape else Node("broadcast", [node], shape, None, node.dtype)


def permute(node: Node, axes: Sequence[int]) -> Node:
    if node.is_constant:
        return constant(node.detail.transpose(axes), node.dtype)
    shape = tuple(node.shape[axis] for axis in axes)
    return Node("permute", [node], shape, tuple(axes), node.dtype)


def narrow(node: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
    """A slice. With the step `minimum(side - 1, 1)` it also repeats an open side that may be 1."""
    shape = (*node.shape[:axis], length, *node.shape[axis + 1 :])
    if shape == node.shape and start == 0 and step == 1:
        return node
    if node.is_constant and all(isinstance(size, int) for size in (start, length, step)) and step:
        kept = (slice(None),) * axis + (slice(start, start + length * step, step),)
        return constant(node.detail[kept], node.dtype)
    return Node("slice", [node], shape, (axis, start, step), node.dtype)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first, length = parts[0], sum(part.shape[axis] for part in parts)
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    if all(part.is_constant for part in parts):
        return constant(np.concatenate([part.detail for part in parts], axis), first.dtype)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return Node("concat", list(parts), shape, axis, first.dtype)


def reduce(op: str, node: Node, axes: Sequence[int]) -> Node:
    """`sum`, `max` or `mean`. The axes are kept, with length 1."""
    axes = sorted(axis % len(node.shape) for axis in axes)
    if op == "mean":
        count = product(node.shape[axis] for axis in axes)
        if isinstance(count, int) and count:
            return apply("multiply", reduce("sum", node, axes), 1 / count)
        return apply("divide", reduce("sum", node, axes), count)
    shape = tuple(1 if axis in axes else side for axis, side in enumerate(node.shape))
    long = tuple(axis for axis in axes if node.shape[axis] != 1)
    return Node(op, [node], shape, long, node.dtype) if long else node


def softmax(node: Node, axis: int) -> Node:
    """It stays whole until attention has been recognised."""
    return Node("softmax", [node], node.shape, axis % len(node.shape))


def fallback(piece: Piece, inputs: Sequence[Node]) -> list[Node]:
    """A piece's outputs. One of unknown shape may only be an output of the graph."""
    call = Node("fallback", list(inputs), (), piece)
    return [
        Node("result", [call], port.shape or (), at, port.dtype, port.name)
        for at, port in enumerate(piece.outputs)
    ]


def in_order(roots: Sequence[Node]) -> list[Node]:
    """All that the roots need, each after its inputs, with `users` and `place` filled in.

    A root has an `output` node among its users, so that no pass takes it for an inner value.
    """
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(Node("output", [root], ()), False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            node.place, node.users = len(ordered), []
            ordered.append(node)
            for used in dict.fromkeys(node.inputs):
                used.users.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((used, False) for used in reversed(node.inputs))]
    return [node for node in ordered if node.op != "output"]
