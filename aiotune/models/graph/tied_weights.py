"""Looks an embedding up in the packed weights of the dense layer that is tied to it, so that a
language model's largest array is held once."""

import numpy as np

from aiotune.models.graph.nodes import Graph, Node, Weighted, apply, take
from aiotune.models.graph.sizes import ceil_div, symbol

_WORTH_SHARING = 1 << 16
"""Elements. A smaller table is held twice, since its own copy is quicker to read."""
_BLOCK = 256
"""Rows that are compared at a time, so that unlike arrays are told apart at once."""


def share_tied_weights(graph: Graph, lanes: int) -> dict[str, Weighted]:
    """Returns the symbol that stands for the panel width of each dense layer that is shared."""
    dense = [node.detail for node in graph.nodes() if node.op == "dense"]
    widths: dict[str, Weighted] = {}

    def change(node: Node) -> Node | None:
        if node.op != "take" or node.detail != (None, len(node.shape) - 1):
            return None
        table, row = node.inputs
        if not table.is_constant or table.detail.size < _WORTH_SHARING or len(table.detail) < lanes:
            return None
        tied = next((detail for detail in dense if _is_transpose(detail, table)), None)
        if tied is None:
            return None
        name = f"panel_width_{[*map(id, dense)].index(id(tied))}"
        widths[name], width, (rows, depth) = tied, symbol(name), table.shape
        if spare := -rows % lanes:  # The last vector of a panel starts early: see `Panels`.
            row = apply(
                "where", apply("less", row, rows - rows % lanes), row, apply("add", row, spare)
            )
        packed = Node("packed_weights", [], (ceil_div(rows, width), depth, width), tied)
        places = apply("divide", row, width), len(node.shape) - 1, apply("remainder", row, width)
        return take(packed, places, node.shape)

    graph.rewrite(change)
    return widths


def _is_transpose(detail: Weighted, table: Node) -> bool:
    weights = detail.weights
    if weights is None or not weights.dtype == table.dtype == "float32":
        return False
    if weights.shape != table.shape[::-1]:
        return False
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(table.detail), _BLOCK))
    return all(np.array_equal(weights.T[block], table.detail[block]) for block in blocks)
