"""`skip_padding`: computes a batch's real tokens alone, packed together.

From the first dense layer on, a value over rows and positions is *packed*: its batch axis has
length 1, and its position axis holds the real tokens of all rows. Work on each token by itself
carries over unchanged. Whatever combines tokens must be shown to ignore the masked ones.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from aiotune.core.errors import InputError
from aiotune.models.graph import nodes
from aiotune.models.graph.attention import fuse_attention
from aiotune.models.graph.layer import CONSTANT, EXTRA, Step
from aiotune.models.graph.mask_probe import MaskProbe, NotOfTheMask
from aiotune.models.graph.nodes import Graph, Node, apply, cast, narrow, reshape, take
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.sizes import Size, maximum, minimum, symbol
from aiotune.models.graph.strides import Shape, Strided

_COUNT = "real_tokens"
_VIEWS = ("reshape", "permute", "broadcast", "slice")


def skip_padding(graph: Graph) -> Graph:
    """The graph over real tokens, or an error that says why masked ones cannot be left out."""
    names = [name for name, node in graph.inputs.items() if len(node.shape) == 2]
    names = [name for name in names if "mask" in name.lower()] or names
    if not names:
        raise InputError("skip_padding needs a mask: an input of rows by positions. It has none.")
    fuse_attention(graph)
    refusals = []
    for name in names:
        try:
            # The first pass finds the positions that are read whether or not they are masked.
            first = _Packer(graph, name, ())
            packed = first.run()
            return _Packer(graph, name, first.picked).run() if first.picked else packed
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


@dataclass(frozen=True)
class _Axes:
    """Where a value has its tokens. With no `batch` axis, `position` runs through all rows."""

    batch: int | None
    position: int

    def __contains__(self, axis: int) -> bool:
        return axis in (self.batch, self.position)


@dataclass(frozen=True)
class _Packed:
    node: Node
    axes: _Axes


class _Packer:
    def __init__(self, graph: Graph, name: str, picked: Sequence[Size]) -> None:
        """`picked` are positions that are computed in every row, as a classifier's first is."""
        self._graph, self._name, self.picked = graph, name, list(picked)
        self._rows, self._length = rows, length = graph.inputs[name].shape
        self._probes = list(MaskProbe.several(graph, name))
        self._real = needed = cast(graph.inputs[name], "bool")
        self._has_tokens = cast(nodes.reduce("max", cast(self._real, "int32"), [1]), "bool")
        for position in picked:
            at = apply("equal", nodes.positions(length), position)
            needed = apply("or", needed, apply("and", at, self._has_tokens))
        self._needed, flat = needed, reshape(needed, (rows * length,))
        # Spare slots repeat the first token. There is always a slot, for look-ups to point at.
        self._slots = minimum(maximum(symbol(_COUNT) + len(picked) * rows, 1), rows * length)
        self._token = Node("nonzero", [flat], (self._slots,), None, "int64")
        self._row = apply("divide", self._token, maximum(length, 1))
        self._position = apply("subtract", self._token, apply("multiply", self._row, length))
        counted = cast(flat, "int64")
        running = Node("cumsum", [counted], flat.shape, 0, "int64")
        self._slot = reshape(apply("maximum", apply("subtract", running, 1), 0), needed.shape)
        is_used = apply("less", nodes.positions(self._slots), nodes.reduce("sum", counted, [0]))
        self._sequence = cast(apply("where", is_used, self._row, -1), "int32")
        self._packed: dict[Node, _Packed] = {}
        self._whole: dict[Node, Node] = {}
        self._gathered: dict[tuple[Node, _Axes], Node] = {}

    def run(self) -> Graph:
        graph = self._graph
        for node in graph.nodes():
            if any(used in self._packed for used in node.inputs):
                result = self._after_packed(node)
            elif node.op == "dense" and (axes := self._guess_axes(node.inputs[0].shape)):
                result = self._token_by_token(node, axes, [self._pack(node.inputs[0], axes)])
            else:
                inputs = [self._whole[used] for used in node.inputs]
                result = node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)
            if isinstance(result, _Packed):
                self._packed[node] = result
            else:
                self._whole[node] = result
        if not self._packed:
            raise InputError(
                f"skip_padding has nothing to skip: no dense layer works on the positions of "
                f"{self._name!r}, {list(graph.inputs[self._name].shape)}."
            )
        outputs = {name: self._output(node) for name, node in graph.outputs.items()}
        masked = {name: axes for name, (_, axes) in outputs.items() if axes}
        results = {name: node for name, (node, _) in outputs.items()}
        return Graph(graph.inputs, results, graph.requirements, {_COUNT: self._name}, masked)

    def _output(self, node: Node) -> tuple[Node, tuple[int, ...]]:
        """With zeros for masked tokens, or for rows with none; and its axes of rows and tokens."""
        if node in self._packed:
            axes = self._packed[node].axes
            if axes.batch is None and self._rows == 1 and axes.position:
                return self._unpack(node, self._real), (0, axes.position)
            if axes.batch is None:
                return self._unpack(node, self._real), (axes.position, axes.position)
            return self._unpack(node, self._real), (axes.batch, axes.position)
        whole, rank = self._whole[node], len(node.shape)
        if whole.op == "result" or node.shape[:1] != (self._rows,):
            return whole, ()
        if rank > 2 and node.shape[1] == self._length:
            return apply("where", _leading(self._real, rank), whole, 0), (0, 1)
        flags = _leading(reshape(self._has_tokens, (self._rows,)), rank)
        return apply("where", flags, whole, 0), (0,)

    def _after_packed(self, node: Node) -> Node | _Packed:
        found = {self._packed[used].axes: used for used in node.inputs if used in self._packed}
        if node.op == "attention":
            return self._attention(node)
        if node.op in OPERATIONS:
            rank = len(node.shape)
            shifted = {_shifted(axes, rank - len(used.shape)) for axes, used in found.items()}
            if len(shifted) > 1:
                self._refuse(node, "combines different positions")
            (axes,) = shifted
            if self._is_masking(node, axes):
                return dataclasses.replace(node, inputs=[*map(self._unpacked, node.inputs)])
            return self._token_by_token(
                node, axes, [self._pack(used, axes, rank) for used in node.inputs]
            )
        (axes, used), *others = found.items()
        if others or node.op == "fallback":
            self._refuse(
                node,
                "runs in ONNX Runtime" if node.op == "fallback" else "combines different positions",
            )
        if node.op in ("reshape", "permute", "broadcast"):
            return self._view(node, axes)
        if node.op == "take":
            return self._take(node)
        if (
            node.op == "slice"
            and node.detail[0] == axes.position
            and node.shape[axes.position] == 1
        ):
            return self._pick(node, axes, node.detail[1])
        along = {"dense": [len(node.shape) - 1], "sum": node.detail, "max": node.detail}
        along |= {"slice": node.op == "slice" and node.detail[:1]}
        along |= {op: [node.detail] for op in ("concat", "softmax", "cumsum")}
        if node.op not in along or any(axis in axes for axis in along[node.op]):
            self._refuse(node, "combines positions whether or not they are masked")
        return self._token_by_token(node, axes, [self._pack(used, axes) for used in node.inputs])

    def _token_by_token(self, node: Node, axes: _Axes, inputs: list[Node]) -> _Packed:
        shape = self._packed_shape(node.shape, axes)
        return _Packed(dataclasses.replace(node, inputs=inputs, shape=shape, name=""), axes)

    def _view(self, node: Node, axes: _Axes) -> _Packed:
        (used,) = node.inputs
        if node.op == "broadcast":
            new = _shifted(axes, len(node.shape) - len(used.shape))
        elif node.op == "permute":
            batch = None if axes.batch is None else node.detail.index(axes.batch)
            new = _Axes(batch, node.detail.index(axes.position))
        else:
            # As strides, each element's token follows a reshape as an address does.
            steps = {axes.batch: self._length, axes.position: 1}
            tokens = Strided(used.shape, tuple(steps.get(at, 0) for at in range(len(used.shape))))
            strides = reshaped.strides if (reshaped := tokens.reshaped(node.shape)) else ()
            if 1 not in strides or not {*strides} <= {0, 1, self._length}:
                self._refuse(node, "reshapes the positions together with other axes")
            batch = strides.index(self._length) if self._length in strides else None
            new = _Axes(batch, strides.index(1))
        if node.shape[new.position] != (
            self._length if new.batch is not None else self._rows * self._length
        ):
            self._refuse(node, "cuts up the positions")
        return self._token_by_token(node, new, [self._packed[used].node])

    def _take(self, node: Node) -> Node | _Packed:
        data, *indices = node.inputs
        if data not in self._packed or any(index in self._packed for index in indices):
            found = {self._packed[index].axes for index in indices if index in self._packed}
            ranks = {len(index.shape) for index in indices if index in self._packed}
            axes, *others = found
            follows_tokens = any(axis is not None and axis in axes for axis in node.detail)
            if others or ranks != {len(node.shape)} or follows_tokens or data in self._packed:
                self._refuse(node, "looks one position up by another")
            table = self._whole[data]
        else:
            old, table = self._packed[data].axes, self._packed[data].node
            batch = None if old.batch is None else node.detail[old.batch]
            if node.detail[old.position] is None and len(indices) == 1 and indices[0].is_constant:
                if indices[0].detail.size == 1:
                    return self._pick(node, old, indices[0].detail.item())
            if node.detail[old.position] is None or (batch is None) != (old.batch is None):
                self._refuse(node, "picks positions that may be masked")
            axes = _Axes(batch, node.detail[old.position])
        packed = [self._pack(index, axes, len(node.shape)) for index in indices]
        return self._token_by_token(node, axes, [table, *packed])

    def _pick(self, node: Node, axes: _Axes, position: Size) -> Node:
        """One position of every row."""
        if axes.batch is None and self._rows != 1:
            self._refuse(node, "picks a position that may be masked")
        self.picked += [position] * (position not in self.picked)
        data = self._unpack(node.inputs[0], self._needed)
        return dataclasses.replace(
            node, inputs=[data, *(self._whole[at] for at in node.inputs[1:])]
        )

    def _attention(self, node: Node) -> _Packed:
        rank, operands = len(node.shape), node.inputs[3:]
        found = {self._packed[used].axes for used in node.inputs[:3] if used in self._packed}
        axes, *others = found
        is_own = all(used.shape[-2] == self._length for used in node.inputs[:3])
        if others or axes.position != rank - 2 or not is_own or self._packed.keys() & operands:
            self._refuse(node, "is not attention among the tokens of one row")
        if not self._probe(
            lambda probe: probe.hides_masked_keys(node, axes.batch, probe.value(self._needed))
        ):
            self._refuse(node, f"attends to positions where {self._name!r} is 0")
        extras = {int(step.detail) for step in node.detail.scores if step.op == EXTRA}
        if any(all(_strides(operands[at])[-2:]) for at in extras):
            # A bias for each pair of positions would have to be gathered for every score.
            whole = dataclasses.replace(node, inputs=[*map(self._unpacked, node.inputs)], name="")
            return _Packed(self._gather(whole, axes), axes)
        shape = self._packed_shape(node.shape, axes)
        scores = (*shape[:-1], self._slots)
        inputs = [self._pack(used, axes) for used in node.inputs[:3]]
        for at, operand in enumerate(self._whole[used] for used in operands):
            inputs.append(self._score_operand(operand, axes, scores) if at in extras else operand)
        inputs.append(nodes.broadcast(_along(self._sequence, rank - 2, rank), scores))
        steps = _level_spare_slots(node.detail.scores, len(operands))
        detail = dataclasses.replace(node.detail, scores=steps, segments=len(operands))
        return _Packed(Node("attention", inputs, shape, detail), axes)

    def _score_operand(self, operand: Node, axes: _Axes, scores: Shape) -> Node:
        """It varies along the queries or along the keys, but not along both."""
        strides, rank = _strides(operand), len(operand.shape)
        for axis in (axis for axis in range(rank) if not strides[axis]):
            operand = narrow(operand, axis, 0, 1)
        along = _Axes(axes.batch, rank - 2 if strides[-2] else rank - 1)
        return nodes.broadcast(self._gather(operand, along), scores)

    def _is_masking(self, node: Node, axes: _Axes) -> bool:
        """Whether it multiplies masked tokens by 0 or replaces them, as before a mean."""

        def is_where_masked(factor: Node, value: object) -> bool:
            def holds(probe: MaskProbe) -> bool:
                real = probe.along(probe.mask, axes.batch, axes.position, len(node.shape))
                return bool((real | (probe.value(factor) == value)).all())

            return not factor.is_constant and self._probe(holds)

        whole = [used not in self._packed for used in node.inputs]
        if node.op == "multiply":
            return any(whole[at] and is_where_masked(node.inputs[at], 0) for at in (0, 1))
        if node.op == "where" and whole[0] and any(whole[1:]):
            return is_where_masked(node.inputs[0], whole[1])
        return False

    def _probe(self, holds: Callable[[MaskProbe], bool]) -> bool:
        try:
            return all(map(holds, self._probes))
        except NotOfTheMask:
            return False

    def _guess_axes(self, shape: Shape) -> _Axes | None:
        """A wrong guess makes no wrong result: only a refusal, further on."""
        rows, length, leading = self._rows, self._length, shape[:-1]
        if leading[:2] == (rows, length):
            return _Axes(None if rows == 1 else 0, 1)
        if leading[:2] == (length, rows):
            return _Axes(None if rows == 1 else 1, 0)
        return _Axes(None, 0) if leading == (rows * length,) else None

    def _pack(self, node: Node, axes: _Axes, rank: int | None = None) -> Node:
        if node in self._packed:
            return self._packed[node].node
        whole, missing = self._whole[node], (rank or len(node.shape)) - len(node.shape)
        if all(
            axis - missing < 0 or node.shape[axis - missing] == 1
            for axis in {axes.batch, axes.position}
            if axis is not None
        ):
            return whole
        if (node, axes) not in self._gathered:
            self._gathered[node, axes] = self._gather(
                reshape(whole, (1,) * missing + node.shape), axes
            )
        return self._gathered[node, axes]

    def _gather(self, whole: Node, axes: _Axes) -> Node:
        rank = len(whole.shape)
        is_merged = axes.batch is None and self._rows != 1
        chosen = {
            axes.batch: self._row,
            axes.position: self._token if is_merged else self._position,
        }
        indices = [
            _along(chosen[axis], axes.position, rank) if axis in axes and side != 1 else axis
            for axis, side in enumerate(whole.shape)
        ]
        return take(whole, indices, self._packed_shape(whole.shape, axes))

    def _unpacked(self, node: Node) -> Node:
        return self._unpack(node, self._real) if node in self._packed else self._whole[node]

    def _unpack(self, node: Node, kept: Node) -> Node:
        """In its own shape again, with zeros where `kept` is false."""
        packed, axes, rank = self._packed[node].node, self._packed[node].axes, len(node.shape)

        def spread(flags: Node) -> Node:
            if axes.batch is None:
                return _along(reshape(flags, (self._rows * self._length,)), axes.position, rank)
            shape = [side if axis in axes else 1 for axis, side in enumerate(node.shape)]
            return reshape(
                flags if axes.batch < axes.position else nodes.permute(flags, (1, 0)), shape
            )

        chosen: dict[Any, Node] = {
            axes.batch: nodes.constant(0, "int64"),
            axes.position: spread(self._slot),
        }
        tokens = take(packed, [chosen.get(axis, axis) for axis in range(rank)], node.shape)
        return apply("where", spread(kept), tokens, 0)

    def _packed_shape(self, shape: Shape, axes: _Axes) -> Shape:
        sides = {axes.batch: 1, axes.position: self._slots}
        return tuple(sides.get(axis, side) for axis, side in enumerate(shape))

    def _refuse(self, node: Node, why: str) -> NoReturn:
        what = ", ".join(node.detail.nodes[:3]) if node.op == "fallback" else node.op
        while not node.name and node.users and node.users[0].op != "output":
            node = node.users[0]
        place = f" at {node.name!r}" if node.name else ""
        raise InputError(
            f"skip_padding cannot be used, since masked positions may affect real ones: the "
            f"{what}{place} {why}."
        )


def _level_spare_slots(steps: tuple[Step, ...], sequence: int) -> tuple[Step, ...]:
    """Spare slots see each other, so that they hold no NaN. `sequence` is that operand."""
    score = len(steps) - 1
    query, zero, is_spare, level = range(score + 1, score + 5)
    return (
        *steps,
        Step(EXTRA, (), str(sequence), "int32"),
        Step(CONSTANT, (), "0", "int32"),
        Step("less", (query, zero), "", "bool"),
        Step(CONSTANT, (), "0.0"),
        Step("where", (is_spare, level, score)),
    )


def _strides(node: Node) -> Shape:
    """They are 0 along the axes where a chain of views repeats its source."""
    packed = Strided.packed(node.shape)
    if node.op not in _VIEWS:
        return packed.strides
    before = Strided(node.inputs[0].shape, _strides(node.inputs[0]))
    if node.op == "slice":
        return before.sliced(node.detail[0], 0, node.shape[node.detail[0]]).strides
    if node.op == "permute":
        return before.permuted(node.detail).strides
    after = before.broadcast(node.shape) if node.op == "broadcast" else before.reshaped(node.shape)
    return (after or packed).strides


def _shifted(axes: _Axes, by: int) -> _Axes:
    return _Axes(None if axes.batch is None else axes.batch + by, axes.position + by)


def _along(vector: Node, axis: int, rank: int) -> Node:
    return reshape(vector, [vector.shape[0] if at == axis else 1 for at in range(rank)])


def _leading(node: Node, rank: int) -> Node:
    return reshape(node, (*node.shape, *[1] * (rank - len(node.shape))))
