"""`skip_padding`: computes a batch's real tokens alone, packed together.

From the first dense layer on, a value over rows and positions is packed. Work on each token by
itself carries over unchanged. Whatever combines tokens must be shown to ignore the masked ones.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from aiotune.core.errors import InputError
from aiotune.models.graph import nodes
from aiotune.models.graph.attention import fuse_attention
from aiotune.models.graph.layer import CONSTANT, EXTRA, Step
from aiotune.models.graph.mask_probe import MaskProbe, NotOfTheMask
from aiotune.models.graph.nodes import Graph, Node, apply, narrow, reshape
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.packed_tokens import COUNT, PackedTokens, TokenAxes
from aiotune.models.graph.sizes import Size
from aiotune.models.graph.strides import Shape, Strided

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
        graph.rewrite(functools.partial(_unflatten_dense, graph.inputs[name].shape))
        try:
            # The first pass finds the positions that are read whether or not they are masked.
            first = _Packer(graph, name, ())
            packed = first.run()
            return _Packer(graph, name, first.picked).run() if first.picked else packed
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _unflatten_dense(mask: Shape, node: Node) -> Node | None:
    """PyTorch's own attention merges positions and rows, in that order, for its last Gemm."""
    if node.op != "reshape" or node.shape[:-1] != mask[::-1]:
        return None
    (used,) = node.inputs
    dense, *biases = used.inputs if used.op == "add" else [used]
    if dense.op != "dense" or dense.shape != used.shape or dense.shape[1:] != node.shape[-1:]:
        return None
    if any(len(bias.shape) > 1 for bias in biases):
        return None
    tokens = reshape(dense.inputs[0], (*node.shape[:-1], dense.inputs[0].shape[-1]))
    result = dataclasses.replace(dense, inputs=[tokens], shape=node.shape, name="")
    return apply("add", result, *biases) if biases else result


@dataclass(frozen=True)
class _Packed:
    node: Node
    axes: TokenAxes


class _Packer:
    def __init__(self, graph: Graph, name: str, picked: Sequence[Size]) -> None:
        self._graph, self._name, self.picked = graph, name, list(picked)
        self._rows, self._length = graph.inputs[name].shape
        self._tokens = PackedTokens(graph.inputs[name], picked)
        self._probes = list(MaskProbe.several(graph, name))
        self._of_mask = {graph.inputs[name]}
        """The nodes that depend on the mask."""
        self._packed: dict[Node, _Packed] = {}
        self._whole: dict[Node, Node] = {}
        self._gathered: dict[tuple[Node, TokenAxes], Node] = {}

    def run(self) -> Graph:
        graph = self._graph
        for node in graph.nodes():
            if not self._of_mask.isdisjoint(node.inputs):
                self._of_mask.add(node)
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
        return Graph(graph.inputs, results, graph.requirements, {COUNT: self._name}, masked)

    def _output(self, node: Node) -> tuple[Node, tuple[int, ...]]:
        """With zeros for masked tokens, or for rows with none; and its axes of rows and tokens."""
        if node in self._packed:
            axes = self._packed[node].axes
            rows = axes.batch
            if rows is None:
                rows = 0 if self._rows == 1 else axes.position
            return self._unpack(node, self._tokens.real), (rows, axes.position)
        whole, rank = self._whole[node], len(node.shape)
        if whole.op == "result" or node.shape[:1] != (self._rows,):
            return whole, ()
        if rank > 2 and node.shape[1] == self._length:
            return apply("where", _leading(self._tokens.real, rank), whole, 0), (0, 1)
        flags = _leading(reshape(self._tokens.has_tokens, (self._rows,)), rank)
        return apply("where", flags, whole, 0), (0,)

    def _after_packed(self, node: Node) -> Node | _Packed:
        found = {self._packed[used].axes: used for used in node.inputs if used in self._packed}
        if node.op == "attention":
            return self._attention(node)
        if node.op in OPERATIONS:
            rank = len(node.shape)
            shifted = {axes.shifted(rank - len(used.shape)) for axes, used in found.items()}
            if len(shifted) > 1:
                self._refuse(node, "combines different positions")
            (axes,) = shifted
            if self._is_masking(node, axes):
                inputs = [self._unpack(used, self._tokens.real) for used in node.inputs]
                return dataclasses.replace(node, inputs=inputs)
            return self._token_by_token(
                node, axes, [self._pack(used, axes, rank) for used in node.inputs]
            )
        axes, *others = found
        if node.op == "fallback":
            self._refuse(node, "runs in ONNX Runtime")
        if others:
            self._refuse(node, "combines different positions")
        if node.op in ("reshape", "permute", "broadcast"):
            return self._view(node, axes)
        if node.op == "take":
            return self._take(node)
        along = _axes_worked_along(node)
        if node.op == "slice" and along == [axes.position] and node.shape[axes.position] == 1:
            return self._pick(node, axes, node.detail[1])
        if any(axis in axes for axis in along):
            self._refuse(node, "combines positions whether or not they are masked")
        return self._token_by_token(node, axes, [self._pack(used, axes) for used in node.inputs])

    def _token_by_token(self, node: Node, axes: TokenAxes, inputs: list[Node]) -> _Packed:
        shape = self._tokens.shape_of(node.shape, axes)
        return _Packed(dataclasses.replace(node, inputs=inputs, shape=shape, name=""), axes)

    def _view(self, node: Node, axes: TokenAxes) -> _Packed:
        (used,) = node.inputs
        if node.op == "broadcast":
            new = axes.shifted(len(node.shape) - len(used.shape))
        elif node.op == "permute":
            batch = None if axes.batch is None else node.detail.index(axes.batch)
            new = TokenAxes(batch, node.detail.index(axes.position))
        else:
            # As strides, each element's token follows a reshape as an address does.
            steps = {axes.batch: self._length, axes.position: 1}
            tokens = Strided(used.shape, tuple(steps.get(at, 0) for at in range(len(used.shape))))
            strides = reshaped.strides if (reshaped := tokens.reshaped(node.shape)) else ()
            if 1 not in strides or not {*strides} <= {0, 1, self._length}:
                self._refuse(node, "reshapes the positions together with other axes")
            batch = strides.index(self._length) if self._length in strides else None
            new = TokenAxes(batch, strides.index(1))
        count = self._length if new.batch is not None else self._rows * self._length
        if node.shape[new.position] != count:
            self._refuse(node, "cuts up the positions")
        return self._token_by_token(node, new, [self._packed[used].node])

    def _take(self, node: Node) -> Node | _Packed:
        data, *indices = node.inputs
        if data not in self._packed or any(index in self._packed for index in indices):
            found = {self._packed[index].axes for index in indices if index in self._packed}
            ranks = {len(index.shape) for index in indices if index in self._packed}
            axes, *others = found
            follows_tokens = any(axis in axes for axis in node.detail)
            if others or ranks != {len(node.shape)} or follows_tokens or data in self._packed:
                self._refuse(node, "looks one position up by another")
            table = self._whole[data]
        else:
            old, table = self._packed[data].axes, self._packed[data].node
            batch = None if old.batch is None else node.detail[old.batch]
            is_single = len(indices) == 1 and indices[0].is_constant and indices[0].detail.size == 1
            if node.detail[old.position] is None and is_single:
                return self._pick(node, old, indices[0].detail.item())
            if node.detail[old.position] is None or (batch is None) != (old.batch is None):
                self._refuse(node, "picks positions that may be masked")
            axes = TokenAxes(batch, node.detail[old.position])
        packed = [self._pack(index, axes, len(node.shape)) for index in indices]
        return self._token_by_token(node, axes, [table, *packed])

    def _pick(self, node: Node, axes: TokenAxes, position: Size) -> Node:
        """One position of every row."""
        if axes.batch is None and self._rows != 1:
            self._refuse(node, "picks a position that may be masked")
        if position not in self.picked:
            self.picked.append(position)
        data = self._unpack(node.inputs[0], self._tokens.needed)
        indices = [self._whole[used] for used in node.inputs[1:]]
        return dataclasses.replace(node, inputs=[data, *indices])

    def _attention(self, node: Node) -> _Packed:
        rank, operands = len(node.shape), node.inputs[3:]
        found = {self._packed[used].axes for used in node.inputs[:3] if used in self._packed}
        is_own = all(used.shape[-2] == self._length for used in node.inputs[:3])
        is_among_tokens = is_own and [axes.position for axes in found] == [rank - 2]
        if not is_among_tokens or self._packed.keys() & operands:
            self._refuse(node, "is not attention among the tokens of one row")
        (axes,), queries = found, self._tokens.needed
        if not self._probe(lambda probe: probe.hides_masked_keys(node, axes.batch, queries)):
            self._refuse(node, f"attends to positions where {self._name!r} is 0")
        extras = {int(step.detail) for step in node.detail.scores if step.op == EXTRA}
        if any(all(_strides(operands[at])[-2:]) for at in extras):
            # A bias for each pair of positions would have to be gathered for every score.
            inputs = [self._unpack(used, queries) for used in node.inputs]
            whole = dataclasses.replace(node, inputs=inputs, name="")
            return _Packed(self._tokens.pack(whole, axes), axes)
        shape = self._tokens.shape_of(node.shape, axes)
        scores = (*shape[:-1], self._tokens.slots)
        inputs = [self._pack(used, axes) for used in node.inputs[:3]]
        for at, operand in enumerate(self._whole[used] for used in operands):
            inputs.append(self._score_operand(operand, axes, scores) if at in extras else operand)
        inputs.append(self._tokens.row_numbers(scores))
        steps = _level_spare_slots(node.detail.scores, len(operands))
        detail = dataclasses.replace(node.detail, scores=steps, segments=len(operands))
        return _Packed(Node("attention", inputs, shape, detail), axes)

    def _score_operand(self, operand: Node, axes: TokenAxes, scores: Shape) -> Node:
        """It varies along the queries or along the keys, but not along both."""
        strides, rank = _strides(operand), len(operand.shape)
        for axis in (axis for axis in range(rank) if not strides[axis]):
            operand = narrow(operand, axis, 0, 1)
        along = TokenAxes(axes.batch, rank - 2 if strides[-2] else rank - 1)
        return nodes.broadcast(self._tokens.pack(operand, along), scores)

    def _is_masking(self, node: Node, axes: TokenAxes) -> bool:
        """Whether it multiplies masked tokens by 0 or replaces them, as before a mean."""

        def is_where_masked(factor: Node, value: object) -> bool:
            def holds(probe: MaskProbe) -> bool:
                real = probe.along(probe.mask, axes.batch, axes.position, len(node.shape))
                return bool((real | (probe.value(factor) == value)).all())

            return factor in self._of_mask and self._probe(holds)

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

    def _guess_axes(self, shape: Shape) -> TokenAxes | None:
        """A wrong guess makes no wrong result: only a refusal, further on."""
        rows, length, leading = self._rows, self._length, shape[:-1]
        if leading[:2] == (rows, length):
            return TokenAxes(None if rows == 1 else 0, 1)
        if leading[:2] == (length, rows):
            return TokenAxes(None if rows == 1 else 1, 0)
        return TokenAxes(None, 0) if leading == (rows * length,) else None

    def _pack(self, node: Node, axes: TokenAxes, rank: int | None = None) -> Node:
        if node in self._packed:
            return self._packed[node].node
        whole, missing = self._whole[node], (rank or len(node.shape)) - len(node.shape)
        shape = (1,) * missing + node.shape
        if all(side == 1 for axis, side in enumerate(shape) if axis in axes):
            return whole
        if (node, axes) not in self._gathered:
            self._gathered[node, axes] = self._tokens.pack(reshape(whole, shape), axes)
        return self._gathered[node, axes]

    def _unpack(self, node: Node, kept: Node) -> Node:
        if node not in self._packed:
            return self._whole[node]
        packed = self._packed[node]
        return self._tokens.unpack(packed.node, packed.axes, node.shape, kept)

    def _refuse(self, node: Node, why: str) -> NoReturn:
        what = ", ".join(node.detail.nodes[:3]) if node.op == "fallback" else node.op
        while not node.name and node.users and node.users[0].op != "output":
            node = node.users[0]
        place = f" at {node.name!r}" if node.name else ""
        raise InputError(
            f"skip_padding cannot be used, since masked positions may affect real ones: the "
            f"{what}{place} {why}."
        )


def _axes_worked_along(node: Node) -> list[int]:
    """Those along which it moves or combines elements. For an unknown operator, that is all."""
    match node.op:
        case "dense":
            return [len(node.shape) - 1]
        case "sum" | "max":
            return list(node.detail)
        case "slice":
            return [node.detail[0]]
        case "concat" | "softmax" | "cumsum":
            return [node.detail]
    return list(range(max(len(used.shape) for used in node.inputs)))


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


def _leading(node: Node, rank: int) -> Node:
    return reshape(node, (*node.shape, *[1] * (rank - len(node.shape))))
