"""From a graph to a program: the passes, in their order."""

from aiotune.models.graph.attention import fuse_attention
from aiotune.models.graph.folding import (
    add_bias_after_reshape,
    fold_scales,
    multiply_by_reciprocals,
)
from aiotune.models.graph.fusion import fuse
from aiotune.models.graph.layout import Layout
from aiotune.models.graph.nodes import Graph, Node, apply, permute, reduce, reshape
from aiotune.models.graph.program import Buffer, Port, Program
from aiotune.models.graph.tied_weights import share_tied_weights
from aiotune.models.types import Cpu


def simplify(graph: Graph) -> None:
    """The passes that settle each layer's weights. They may be run again."""
    multiply_by_reciprocals(graph.nodes())
    fold_scales(graph.nodes())
    fuse_attention(graph)
    graph.rewrite(add_bias_after_reshape)


def lower(graph: Graph, cpu: Cpu, *, share_tables: bool = True) -> Program:
    """The graph is changed on the way. Without `share_tables`, a tied embedding is held twice, as
    it must be if a user's template may pack its dense layer."""
    simplify(graph)
    graph.rewrite(_expand_softmax)
    graph.rewrite(_sum_single_row)
    shared = share_tied_weights(graph, cpu.lanes) if share_tables else {}
    nodes, layout = graph.nodes(), Layout()
    groups = fuse(nodes)
    fused = {member for group in groups.values() for member in group.members}
    for node in graph.inputs.values():
        layout.place(node)
    for node in nodes:
        if node in groups:
            layout.place_group(groups[node])
        elif node not in fused and node.op != "input":
            layout.place(node)
    inputs = [(_port(name, node), _buffer(layout, node)) for name, node in graph.inputs.items()]
    outputs = _outputs(graph, layout, {buffer for _, buffer in inputs})
    widths = {name: layout.layer_of(detail) for name, detail in shared.items()}
    return Program(inputs, outputs, layout.calls, graph.requirements, graph.counts, widths)


def _expand_softmax(node: Node) -> Node | None:
    if node.op != "softmax":
        return None
    (x,), axes = node.inputs, [node.detail]
    powers = apply("exp", apply("subtract", x, reduce("max", x, axes)))
    return apply("divide", powers, reduce("sum", powers, axes))


def _sum_single_row(node: Node) -> Node | None:
    """For one row, packing a transposed operand would cost far more than the product."""
    if node.op != "matmul" or node.shape[-2] != 1:
        return None
    left, right = node.inputs
    rank = len(right.shape)
    if right.op != "permute" or right.detail[-2] != rank - 1:
        return None
    lines = permute(right, (*range(rank - 2), rank - 1, rank - 2))
    return reshape(reduce("sum", apply("multiply", lines, left), [-1]), node.shape)


def _outputs(graph: Graph, layout: Layout, taken: set[Buffer]) -> list[tuple[Port, Buffer | None]]:
    """Each is written in place by its layer, unless it is also an input, a constant or another."""
    outputs: list[tuple[Port, Buffer | None]] = []
    for name, node in graph.outputs.items():
        if node.op == "result" and layout.views[node].buffer is None:
            outputs.append((Port(name, node.dtype, None), None))
            continue
        order = range(len(node.shape))
        buffer = layout.packed(node, order).buffer
        if buffer is None or buffer in taken or buffer.data is not None:
            buffer = layout.copy(node, order).buffer
        assert buffer is not None
        taken.add(buffer)
        outputs.append((_port(name, node), buffer))
    return outputs


def _port(name: str, node: Node) -> Port:
    return Port(name, node.dtype, None if node.dtype == "object" else node.shape)


def _buffer(layout: Layout, node: Node) -> Buffer:
    buffer = layout.views[node].buffer
    assert buffer is not None
    return buffer
