"""Finds what a graph makes of its padding mask, by computing that part of it for a few masks.

Exporters spell a mask in too many ways to be matched by patterns.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE
from aiotune.models.graph.nodes import Graph, Node
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.sizes import evaluate, symbols_of

_ROWS, _POSITIONS = 3, 11
_HIDING_GAP = 1000
"""A score this far below the greatest has no share of a softmax, whatever its product adds."""


class NotOfTheMask(Exception):
    """A value comes of weights or of ONNX Runtime, or cannot be computed at these sizes."""


class MaskProbe:
    """The values of nodes for one mask. Other integer inputs are 1, and floats are random."""

    def __init__(self, graph: Graph, name: str, mask: NDArray[np.bool_]) -> None:
        self.mask, self._name = mask, name
        sides = [side for node in graph.inputs.values() for side in node.shape]
        self._sizes = dict.fromkeys(symbols_of(*sides), _POSITIONS)
        self._sizes.update(zip(map(str, graph.inputs[name].shape), mask.shape, strict=True))
        self._values: dict[Node, NDArray[Any]] = {}

    @classmethod
    def several(cls, graph: Graph, name: str) -> Iterator["MaskProbe"]:
        """Padding on the right, on the left and in between. Every row has a real token."""
        sides = zip(graph.inputs[name].shape, (_ROWS, _POSITIONS), strict=True)
        rows, length = (side if isinstance(side, int) else usual for side, usual in sides)
        rng, at = np.random.default_rng(0), np.arange(length)
        ends = rng.integers(0, max(length - 1, 1), (rows, 1))
        holes = (rng.random((rows, length)) < 0.5) | (at == ends)
        for mask in (at <= ends, at >= length - 1 - ends, holes):
            yield cls(graph, name, mask)

    def value(self, root: Node) -> NDArray[Any]:
        waiting = [root]
        while waiting:
            node = waiting[-1]
            if node.op in ("dense", "conv2d", "matmul", "attention", "result"):
                raise NotOfTheMask
            if missing := [used for used in node.inputs if used not in self._values]:
                waiting += missing
            elif waiting.pop() not in self._values:
                try:
                    with np.errstate(all="ignore"):
                        self._values[node] = np.asarray(self._compute(node), node.dtype)
                except (ValueError, LookupError):
                    raise NotOfTheMask from None
        return self._values[root]

    def hides_masked_keys(self, attention: Node, batch: int | None, queries: Node) -> bool:
        """Whether these queries, flagged as in the mask, give no weight to any masked key."""
        scores = self._scores(attention)
        rank = len(attention.shape)
        real = self.along(self.mask, batch, rank - 1, rank)
        best_real, best_masked = (
            np.where(keys, scores, -np.inf).astype(float).max(-1, keepdims=True)
            for keys in (real, ~real)
        )
        is_hidden = best_masked < best_real - _HIDING_GAP
        return bool((is_hidden | ~self.along(self.value(queries), batch, rank - 2, rank)).all())

    def _scores(self, attention: Node) -> NDArray[Any]:
        """What the softmax is given where every product of a query and a key is 0."""
        operands = [self.value(node) for node in attention.inputs[3:]]
        values: list[NDArray[Any]] = []
        for step in attention.detail.scores:
            used = [values[at] for at in step.uses]
            if step.op == EXTRA:
                value = _without_repeats(operands[int(step.detail)])
            elif step.op == TAKE:
                value = operands[int(step.detail)][used[0]]
            elif step.op in (RESULT, CONSTANT):
                dtype = "int64" if step.dtype == "bool" else step.dtype
                value = np.array(step.detail or "0").astype(dtype)
            else:
                with np.errstate(all="ignore"):
                    value = OPERATIONS[step.op](*used)
            values.append(np.asarray(value).astype(step.dtype))
        return values[-1]

    @staticmethod
    def along(flags: NDArray[Any], batch: int | None, position: int, rank: int) -> NDArray[Any]:
        """Flags for each row and position, ready to broadcast. With no `batch` axis they merge."""
        shape = [1] * rank
        if batch is None:
            shape[position] = flags.size
            return flags.reshape(shape)
        shape[batch], shape[position] = flags.shape
        return (flags if batch < position else flags.T).reshape(shape)

    def _compute(self, node: Node) -> Any:
        shape = tuple(map(self._size, node.shape))
        inputs = [self._values[used] for used in node.inputs]
        match node.op:
            case "constant":
                return node.detail
            case "input" if node.detail == self._name:
                return self.mask
            case "input":
                is_float = node.dtype.startswith("float")
                return np.random.default_rng(0).random(shape) if is_float else np.ones(shape)
            case "position":
                start, step = map(self._size, node.detail)
                return (start + step * np.arange(np.prod(shape, dtype=int))).reshape(shape)
            case "reshape":
                return inputs[0].reshape(shape)
            case "broadcast":
                return np.broadcast_to(inputs[0], shape)
            case "permute":
                return inputs[0].transpose(node.detail)
            case "slice":
                axis, start, step = map(self._size, node.detail)
                return inputs[0].take(start + step * np.arange(shape[axis]), axis)
            case "concat":
                return np.concatenate(inputs, node.detail)
            case "cumsum":
                return inputs[0].cumsum(node.detail)
            case "sum" | "max":
                return getattr(inputs[0], node.op)(node.detail, keepdims=True)
            case "take":
                own, indices = np.indices(shape, sparse=True), iter(inputs[1:])
                places = tuple(next(indices) if axis is None else own[axis] for axis in node.detail)
                return np.broadcast_to(inputs[0][places], shape)
        return OPERATIONS[node.op](*inputs)

    def _size(self, size: Any) -> int:
        return evaluate(size, self._sizes)


def _without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]
