"""Reads ONNX Runtime's operators whose weights are quantised in blocks. They stay packed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph import nodes
from aiotune.models.graph.block_weights import BlockFormat, pack_codes, unpack_codes
from aiotune.models.graph.nodes import Node, Weighted, apply, cast, constant
from aiotune.models.graph.sizes import ceil_div
from aiotune.models.importers.indexing import take_along
from aiotune.models.importers.reader import MICROSOFT, Decline, Operator, normal_axis, reads

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` that allows them. Those of float16 and bfloat16 get float32."""


@reads("MatMulNBits", domain=MICROSOFT)
def _matmul_nbits(
    op: Operator,
    x: Node,
    codes: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
) -> Node:
    depth, columns, (bits, block) = op.attribute("K"), op.attribute("N"), _bits_and_block(op)
    if not depth or not x.shape:
        raise Decline("its input has no terms to sum")
    if groups is not None and not np.array_equal(op.constant(groups), np.arange(depth) // block):
        raise Decline("its blocks are not runs of neighbouring weights")
    shape = columns, ceil_div(depth, block)
    factors = op.constant(scales).reshape(shape)
    points = None if zeros is None else op.constant(zeros).reshape(columns, -1)
    if points is not None and points.dtype == np.uint8:
        points = unpack_codes(points, bits)[:, : shape[1]]
    form = BlockFormat(
        bits,
        block,
        "float16" if _are_halves(factors) else "float32",
        "" if points is None else "uint8" if points.dtype == np.uint8 else "float32",
        op.attribute("accuracy_level", 0) == _INT8_ACTIVATIONS,
    )
    weights = form.join(op.constant(codes).reshape(*shape, form.code_bytes), factors, points)
    x, detail = op.fit(x, (*x.shape[:-1], depth)), Weighted(weights, options=form.options)
    result = Node("dense", [x], (*x.shape[:-1], columns), detail)
    return result if bias is None else op.apply("add", result, bias)


@reads("GatherBlockQuantized", domain=MICROSOFT, dtypes=("uint8", "uint4", "int4"))
def _gather_block_quantized(
    op: Operator, data: Node, indices: Node, scales: Node, zeros: Node | None = None
) -> Node:
    """The rows are looked up while they are packed, and only those are dequantised."""
    (bits, block), last = _bits_and_block(op, block=128), len(data.shape) - 1
    axis = normal_axis(op.attribute("gather_axis", 0), last + 1)
    if axis == last or normal_axis(op.attribute("quantize_axis", 1), last + 1) != last:
        raise Decline("its blocks do not lie along the last axis of what it looks up")
    table, factors = op.constant(data), op.constant(scales)
    points = None if zeros is None else op.constant(zeros)
    if data.dtype == "uint8":
        width, default = table.shape[-1] * 8 // bits, 1 << bits - 1
        points = None if points is None else unpack_codes(points, bits)
    else:
        bits, width, default = 4, table.shape[-1], 8 if data.dtype == "int4" else 0
        unsigned = (table.astype(np.int8) + default).view(np.uint8)
        table = pack_codes(np.pad(unsigned, [(0, 0)] * last + [(0, width % 2)]), bits)
        points = None if points is None else (points.astype(np.int8) + default).view(np.uint8)
    rows = op.index(indices, data.shape[axis])

    def look_up(values: NDArray[Any], repeats: int) -> Node:
        """Each value along the last axis serves so many weights."""
        found = take_along(constant(values, values.dtype.name), rows, axis)
        places = constant(np.arange(width) // repeats, "int64")
        return cast(take_along(found, places, len(found.shape) - 1), "float32")

    shifts = constant(0.5 ** (np.arange(width) % (8 // bits) * bits))
    shifted = cast(apply("multiply", look_up(table, 8 // bits), shifts), "int32")
    codes = cast(apply("and", shifted, 2**bits - 1), "float32")
    zero = nodes.scalar(default, "float32") if points is None else look_up(points, block)
    return apply("multiply", apply("subtract", codes, zero), look_up(factors, block))


def _bits_and_block(op: Operator, block: int = 0) -> tuple[int, int]:
    bits, block = op.attribute("bits", 4), op.attribute("block_size", block)
    if bits not in (2, 4, 8):
        raise Decline(f"its weights have {bits} bits, not 2, 4 or 8")
    if block < 16 or block.bit_count() != 1:
        raise Decline("its block size is not a power of two from 16 up")
    return bits, block


def _are_halves(scales: NDArray[Any]) -> bool:
    """Whether float16 holds them exactly, as it does those of a float16 model."""
    with np.errstate(over="ignore", under="ignore"):
        return bool((scales.astype(np.float16) == scales).all())
