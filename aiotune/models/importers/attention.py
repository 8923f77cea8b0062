"""Readers of attention operators, ONNX's own and Microsoft's.

Each is spelt as two products around a masked softmax, which lowering fuses as it does any
exporter's. Queries, keys and values are [batch, heads, length, width] throughout. The readers
differ in what they add to a masked score, which decides the result of a row that sees no key.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from aiotune.models.graph.attention import softmax_or_zeros
from aiotune.models.graph.nodes import (
    Node,
    apply,
    broadcast,
    cast,
    concat,
    narrow,
    permute,
    positions,
    reshape,
    scalar,
    softmax,
    take,
)
from aiotune.models.graph.sizes import Size
from aiotune.models.importers.contrib import add_bias
from aiotune.models.importers.elementwise import clip
from aiotune.models.importers.indexing import gather
from aiotune.models.importers.products import matmul
from aiotune.models.importers.reader import (
    MICROSOFT,
    Decline,
    Operator,
    along,
    filled,
    reads,
    with_side,
)
from aiotune.models.importers.rotary import rotate

_LOWEST = float(np.finfo(np.float32).min)


def _split_heads(op: Operator, x: Node, heads: int) -> Node:
    batch, length, hidden = x.shape
    return permute(op.reshape(x, (batch, length, heads, hidden // heads)), (0, 2, 1, 3))


def _merge_heads(x: Node) -> Node:
    batch, heads, length, width = x.shape
    return reshape(permute(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _repeat_heads(op: Operator, x: Node, query: Node) -> Node:
    """Give each head of the query its group's keys or values."""
    x = op.fit(x, with_side(x.shape, 0, query.shape[0]))
    groups, heads = x.shape[1], query.shape[1]
    if groups == heads:
        return x
    grouped = reshape(x, with_side(x.shape, 1, groups, 1))
    repeated = broadcast(grouped, with_side(x.shape, 1, groups, heads // groups))
    return op.reshape(repeated, with_side(x.shape, 1, heads))


def _after(op: Operator, past: Node | None, new: Node) -> Node:
    if past is None:
        return new
    return concat([op.fit(past, with_side(new.shape, 2, past.shape[2])), new], 2)


def _scores(op: Operator, query: Node, key: Node) -> Node:
    if not isinstance(width := query.shape[3], int):
        raise Decline("the width of its heads is open")
    columns = permute(_repeat_heads(op, key, query), (0, 1, 3, 2))
    scale = op.attribute("scale", 0.0) or 1 / math.sqrt(width)
    columns = op.fit(columns, with_side(columns.shape, 2, width))
    products = Node("matmul", [query, columns], (*query.shape[:3], key.shape[2]))
    return apply("multiply", products, scale)


def _capped(op: Operator, scores: Node) -> Node:
    if (cap := op.attribute("softcap", 0.0)) <= 0:
        return scores
    return apply("multiply", apply("tanh", apply("divide", scores, cap)), cap)


def _mix(op: Operator, weights: Node, value: Node) -> Node:
    value = op.fit(value, with_side(value.shape, 2, weights.shape[3]))
    rows = _repeat_heads(op, value, weights)
    return Node("matmul", [weights, rows], (*weights.shape[:3], rows.shape[3]))


def _add_to(op: Operator, scores: Node, bias: Node | None) -> Node:
    if bias is None:
        return scores
    fitted = op.expand(bias, scores.shape)
    return apply("add", scores, fitted.inputs[0] if fitted.op == "broadcast" else fitted)


def _hide(
    op: Operator, visible: Sequence[Node], bias: Node | None = None, amount: float = _LOWEST
) -> Node | None:
    """The bias, or zero, where all these conditions hold, and `amount` elsewhere."""
    if not visible:
        return bias
    is_visible = functools.reduce(functools.partial(op.apply, "and"), visible)
    return op.apply("where", is_visible, bias or 0, amount)


def _window(scores: Node, offset: "Node | Size", before: int, after: int) -> list[Node]:
    """The conditions for a key to be near its query, the first of which is at `offset`.

    A negative distance is no limit.
    """
    length, total = scores.shape[2:]

    def query_places(shift: int) -> Node:
        if isinstance(offset, Node):
            return apply("add", offset, along(positions(length, shift), 2, 4))
        return along(positions(length, offset + shift), 2, 4)

    visible = []
    if before >= 0:
        visible.append(apply("less_equal", query_places(-before), positions(total)))
    if after >= 0:
        visible.append(apply("less_equal", positions(total), query_places(after)))
    return visible


def _by_batch(op: Operator, numbers: Node, batch: Size) -> Node:
    return cast(op.reshape(numbers, (batch, 1, 1, 1)), "int64")


@reads("Attention")
def _attention(
    op: Operator,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    key_counts: Node | None = None,
) -> list[Node | None]:
    """A row that sees no key gives zeros."""
    op.ignore("softmax_precision")  # ONNX Runtime does too.
    heads, groups = op.attribute("q_num_heads", 0), op.attribute("kv_num_heads", 0)
    if is_merged := len(query.shape) == 3:
        query = _split_heads(op, query, heads)
        key, value = _split_heads(op, key, groups), _split_heads(op, value, groups)
    key, value = _after(op, past_key, key), _after(op, past_value, value)
    stages = [_scores(op, query, key)]
    stages.append(scores := _capped(op, stages[0]))
    batch, _, length, total = scores.shape
    offset: Node | Size = 0 if past_key is None else past_key.shape[2]
    visible = []
    if key_counts is not None:
        counts = _by_batch(op, key_counts, batch)
        visible.append(apply("less", positions(total), counts))
        offset = apply("subtract", counts, length)
    before, after = (op.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    visible += _window(scores, offset, before, 0 if op.attribute("is_causal", 0) else after)
    if mask is not None:
        mask = op.fit(mask, (*mask.shape[:-1], total))
    if mask is not None and mask.dtype == "bool":
        bias = _hide(op, [*visible, mask])
    else:
        bias = _hide(op, visible, mask)
    stages.append(_add_to(op, scores, bias))
    if bias is not None and (mask is not None or key_counts is not None or before >= 0):
        bias = apply("where", apply("less_equal", bias, _LOWEST), -math.inf, bias)
        stages.append(softmax_or_zeros(_add_to(op, scores, bias)))
    else:
        stages.append(softmax(stages[2], 3))
    result = _mix(op, stages[3], value)
    shown = stages[op.attribute("qk_matmul_output_mode", 0)]
    return [_merge_heads(result) if is_merged else result, key, value, shown]


def _attend(
    op: Operator,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    bias: Node | None,
    past: Size,
) -> Node:
    """What Microsoft's Attention and MultiHeadAttention share."""
    scores, amount = _scores(op, query, key), op.attribute("mask_filter_value", -10000.0)
    scores = _add_to(op, scores, bias)
    penalty = None if mask is None else _hide(op, _unmasked(op, mask, scores), amount=amount)
    if op.attribute("unidirectional", 0):
        if key.shape[2] != past + query.shape[2]:
            raise Decline("it is causal across two sequences")
        penalty = _hide(op, _window(scores, past, -1, 0), penalty)
    return _merge_heads(_mix(op, softmax(_add_to(op, scores, penalty), 3), value))


def _unmasked(op: Operator, mask: Node, scores: Node) -> list[Node]:
    """A mask has a flag for each key or score; or each row's end, and perhaps each row's start."""
    batch, _, length, total = scores.shape
    if len(mask.shape) in (2, 3):
        rows = 1 if len(mask.shape) == 2 else length
        fitted = op.fit(mask, (batch, total) if len(mask.shape) == 2 else (batch, length, total))
        return [apply("less", 0, reshape(fitted, (batch, 1, rows, total)))]
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Decline("the shape of its mask is not understood")
    ends = _by_batch(op, narrow(mask, 0, 0, batch), batch)
    visible = [apply("less", positions(total), ends)]
    if mask.shape != (batch,):
        starts = _by_batch(op, narrow(mask, 0, batch, batch), batch)
        visible.append(apply("less_equal", starts, positions(total)))
    return visible


@reads("Attention", domain=MICROSOFT)
def _projected_attention(
    op: Operator,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    score_bias: Node | None = None,
) -> list[Node]:
    op.expect(do_rotary=0, past_present_share_buffer=0)
    op.ignore("rotary_embedding_dim")
    widths = op.attribute("qkv_hidden_sizes", None) or [weights.shape[1] // 3] * 3
    joined = add_bias(op, matmul(op, x, weights), bias)
    op.require_equal(joined.shape[2], sum(widths), "weights for queries, keys and values")
    query, key, value = (
        _split_heads(op, narrow(joined, 2, sum(widths[:at]), width), op.attribute("num_heads"))
        for at, width in enumerate(widths)
    )
    if past is not None:
        past = op.fit(past, with_side(past.shape, 0, 2))
        past_key, past_value = (reshape(narrow(past, 0, at, 1), past.shape[1:]) for at in (0, 1))
        key, value = _after(op, past_key, key), _after(op, past_value, value)
    result = _attend(op, query, key, value, mask, score_bias, 0 if past is None else past.shape[3])
    if not op.wants(1):
        return [result]
    return [result, concat([reshape(part, (1, *key.shape)) for part in (key, value)], 0)]


@reads("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(
    op: Operator,
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    score_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
) -> list[Node]:
    heads, hidden = op.attribute("num_heads"), query.shape[2]

    def split(x: Node, start: Size) -> Node:
        if len(x.shape) == 4:  # Cached keys and values of cross attention already have their bias.
            return x
        if bias is not None:
            op.require(start + x.shape[2], "<=", bias.shape[0], "a bias for each feature")
            x = apply("add", x, narrow(bias, 0, start, x.shape[2]))
        return _split_heads(op, x, heads)

    if len(key.shape) == 4 and (past_key is not None or op.wants(1) or op.wants(2)):
        raise Decline("it has two caches")
    key = _after(op, past_key, split(key, hidden))
    value = _after(op, past_value, split(value, 2 * hidden))
    past = 0 if past_key is None else past_key.shape[2]
    return [_attend(op, split(query, 0), key, value, mask, score_bias, past), key, value]


@reads("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(
    op: Operator,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_places: Node,
    longest: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    position_ids: Node | None = None,
    score_bias: Node | None = None,
) -> list[Node]:
    """Each row of the batch has a cache of its own length, which `last_places` tells."""
    op.expect(causal=1, qk_output=0, sliding_window_cache=0)
    if op.attribute("smooth_softmax", 0) == 1:
        raise Decline("its softmax is smooth")
    heads, groups = op.attribute("num_heads"), op.attribute("kv_num_heads")
    if key is None or value is None:
        joined = _split_heads(op, query, heads + 2 * groups)
        query = narrow(joined, 1, 0, heads)
        key, value = narrow(joined, 1, heads, groups), narrow(joined, 1, heads + groups, groups)
    else:
        query = _split_heads(op, query, heads)
        shape = with_side(query.shape, 1, groups)
        key, value = (op.fit(_split_heads(op, x, groups), shape) for x in (key, value))
    (batch, _, length, _), (total,) = query.shape, op.sizes(longest)
    op.require(1, "<=", length, "at least one token")
    op.require(length, "<=", total, "a total length that holds its tokens")
    last = op.index(_by_batch(op, last_places, batch), total)
    cached = apply("maximum", apply("subtract", last, length - 1), 0)
    interleaved = bool(op.attribute("rotary_interleaved", 0))
    if op.attribute("do_rotary", 0):
        if cos is None or sin is None:
            raise Decline("it lacks the tables for its rotation")
        op.require_within(total, cos.shape[0])
        places = apply("add", reshape(cached, (batch, 1)), positions(length))
        if position_ids is not None:  # A first prompt counts on from the very first of them.
            first = narrow(narrow(position_ids, 0, 0, 1), 1, 0, 1)
            is_prompt = apply("equal", scalar(total - length, "int64"), 0)
            places = op.apply("where", is_prompt, apply("add", first, places), position_ids)
        tables = gather(op, cos, places, 0), gather(op, sin, places, 0)
        query, key = (rotate(op, x, *tables, interleaved=interleaved, axis=1) for x in (query, key))
    key, value = (
        _write_cache(op, past, new, cached, total)
        for past, new in ((past_key, key), (past_value, value))
    )
    scores = _capped(op, _scores(op, query, narrow(key, 2, 0, total)))
    window = op.attribute("local_window_size", -1)
    if window == 0:
        raise Decline("its window is empty")
    visible = _window(scores, cached, window - 1, 0)
    visible.append(apply("less_equal", positions(total), last))
    scores = _add_to(op, _add_to(op, scores, score_bias), _hide(op, visible, amount=-math.inf))
    # The window of a padding token may hold padding alone.
    result = _mix(op, softmax_or_zeros(scores), narrow(value, 2, 0, total))
    return [_merge_heads(result), key, value]


def _write_cache(op: Operator, past: Node | None, new: Node, cached: Node, total: Size) -> Node:
    """Each row's `cached` old entries, then its new ones, then zeros. A cache never shrinks."""
    old, length = past or new, new.shape[2]
    added = op.constraints.maximum(total - old.shape[2], 0)
    grown = _after(op, old, filled(0, with_side(new.shape, 2, added)))
    if past is None:
        return grown
    at = apply("subtract", along(positions(grown.shape[2]), 2, 4), cached)
    found = take(new, [0, 1, clip(at, 0, length - 1), 3], grown.shape)
    fresh = apply("where", apply("less", at, length), found, 0)
    return apply("where", apply("less", at, 0), grown, fresh)
