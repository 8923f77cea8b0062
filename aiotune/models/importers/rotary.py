"""Readers of rotary position embeddings."""

from aiotune.models.graph import rotary
from aiotune.models.graph.nodes import (
    Node,
    apply,
    broadcast,
    cast,
    concat,
    narrow,
    positions,
    reshape,
)
from aiotune.models.graph.sizes import product
from aiotune.models.importers.indexing import gather
from aiotune.models.importers.reader import MICROSOFT, Decline, Operator, reads


def rotate(op: Operator, x: Node, cos: Node, sin: Node, *, interleaved: bool, axis: int) -> Node:
    """Turn pairs of each head's first features by the angles in [batch, length, pairs] tables.

    `x` has four axes, of which `axis` is the heads'.
    """
    pairs = cos.shape[-1]
    op.require(2 * pairs, "<=", x.shape[3], "heads that are as wide as its tables")
    turned, rest = narrow(x, 3, 0, 2 * pairs), narrow(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)

    def fitted(table: Node) -> Node:
        table = reshape(table, (*table.shape[:axis], 1, *table.shape[axis:]))
        wanted = [side if side == 1 else x.shape[at] for at, side in enumerate(table.shape[:3])]
        return op.fit(table, (*wanted, pairs))

    cos, sin = fitted(cos), fitted(sin)
    if not interleaved:
        return concat([rotary.rotate(turned, _twice(cos), _twice(sin)), rest], 3)
    first, second = (narrow(turned, 3, start, pairs, 2) for start in (0, 1))
    parts = [
        apply("subtract", apply("multiply", first, cos), apply("multiply", second, sin)),
        apply("add", apply("multiply", second, cos), apply("multiply", first, sin)),
    ]
    joined = concat([reshape(part, (*part.shape, 1)) for part in parts], 4)
    return concat([reshape(joined, turned.shape), rest], 3)


def _twice(table: Node) -> Node:
    *outer, pairs = table.shape
    repeated = broadcast(reshape(table, (*outer, 1, pairs)), (*outer, 2, pairs))
    return reshape(repeated, (*outer, 2 * pairs))


def _embed(op: Operator, x: Node, cos: Node, sin: Node, heads: int) -> Node:
    interleaved = bool(op.attribute("interleaved", 0))
    if len(x.shape) == 4:
        return rotate(op, x, cos, sin, interleaved=interleaved, axis=1)
    batch, length, hidden = x.shape
    split = op.reshape(x, (batch, length, heads, hidden // heads))
    return reshape(rotate(op, split, cos, sin, interleaved=interleaved, axis=2), x.shape)


@reads("RotaryEmbedding")
def _rotary(op: Operator, x: Node, cos: Node, sin: Node, ids: Node | None = None) -> Node:
    heads = op.attribute("num_heads", 0)
    width = x.shape[3] if len(x.shape) == 4 else x.shape[2] // heads
    if 2 * cos.shape[-1] != (op.attribute("rotary_embedding_dim", 0) or width):
        raise Decline("its tables do not fit its heads")
    if ids is not None:
        cos, sin = gather(op, cos, ids, 0), gather(op, sin, ids, 0)
    return _embed(op, x, cos, sin, heads)


@reads("RotaryEmbedding", domain=MICROSOFT)
def _microsoft_rotary(op: Operator, x: Node, ids: Node, cos: Node, sin: Node) -> Node:
    op.expect(scale=1.0, is_packed_batching=0)
    turned, given = 2 * cos.shape[1], op.attribute("rotary_embedding_dim", 0)
    heads = op.attribute("num_heads", 0)
    if given:
        cos, sin = (narrow(table, 1, 0, min(given, turned) // 2) for table in (cos, sin))
    elif len(x.shape) == 3:
        heads = x.shape[2] // turned
    if len(ids.shape) < 2 and product(ids.shape) == 1:  # It is the first token's position.
        ids = apply("add", reshape(cast(ids, "int64"), (1, 1)), positions(x.shape[-2]))
    return _embed(op, x, gather(op, cos, ids, 0), gather(op, sin, ids, 0), heads)
