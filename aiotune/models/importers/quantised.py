"""Readers of quantised operators. Each is a float operator between `dequantise` and `quantise`
nodes, which `graph.quantised` then makes an integer layer; or an integer layer from the start."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph import nodes, quantised
from aiotune.models.graph.nodes import Node, Weighted, apply, cast, constant, reduce, reshape
from aiotune.models.graph.quantised import MAX_TERMS, Quantisation, integer_sum, to_codes
from aiotune.models.importers import products, windows
from aiotune.models.importers.indexing import pad
from aiotune.models.importers.reader import (
    MICROSOFT,
    READERS,
    Decline,
    Operator,
    along,
    dtype_name,
    normal_axis,
    reads,
)

_BYTES = frozenset(["int8", "uint8"])
_CONSTANT_CODES = _BYTES | {"int4", "uint4", "int16", "uint16", "int32"}


def _in_both_domains(*names: str, **options: Any) -> Callable[[Any], Any]:
    return lambda read: reads(*names, **options)(reads(*names, domain=MICROSOFT, **options)(read))


def _unsigned(codes: Node) -> Node:
    """As uint8, which is 128 higher for int8."""
    if codes.dtype not in _BYTES:
        raise Decline(f"it works on {codes.dtype}")
    if codes.dtype == "uint8":
        return codes
    if codes.op == "cast" and (flipped := codes.inputs[0]).op == "xor":
        unsigned, bit = flipped.inputs
        if unsigned.dtype == "uint8" and bit.is_constant and np.array_equal(bit.detail, 128):
            return unsigned
    return apply("xor", cast(codes, "uint8"), 128)


def _zero_point(zero: Node | None, dtype: str) -> Node:
    """That of `_unsigned` codes, as int32."""
    whole = constant(0, "int32") if zero is None else cast(zero, "int32")
    return apply("add", whole, 128) if dtype == "int8" else whole


def _spread(parameter: Node, x: Node, axis: int) -> Node:
    """A scale or a zero point, which is one number or one for each index along `axis`."""
    if all(side == 1 for side in parameter.shape):
        return reshape(parameter, ())
    if len(parameter.shape) != 1:
        raise Decline("its scales are not a vector")
    return along(parameter, normal_axis(axis, len(x.shape)), len(x.shape))


def _known(scale: Node, zero: Node) -> Quantisation | None:
    if not (scale.is_constant and zero.is_constant and np.all(scale.detail > 0)):
        return None
    return Quantisation(scale.detail, zero.detail) if np.isfinite(scale.detail).all() else None


def dequantise(op: Operator, x: Node, scale: Node, zero: Node | None, axis: int = 1) -> Node:
    if scale.dtype != "float32":
        raise Decline(f"its scale is {scale.dtype}")
    if x.is_constant and scale.is_constant and (zero is None or zero.is_constant):
        if x.dtype not in _CONSTANT_CODES:
            raise Decline(f"it works on {x.dtype}")
        steps = x.detail.astype(np.int32)
        steps = steps if zero is None else steps - _spread(cast(zero, "int32"), x, axis).detail
        op.context.weight_scales.append(scale.detail)
        return constant(steps.astype(np.float32) * _spread(scale, x, axis).detail)
    scale, offset = _spread(scale, x, axis), _spread(_zero_point(zero, x.dtype), x, axis)
    codes, scale, offset = op.align(_unsigned(x), scale, offset)
    if (known := _known(scale, offset)) is not None:
        return quantised.dequantise(codes, known)
    return apply(
        "multiply", cast(apply("subtract", cast(codes, "int32"), offset), "float32"), scale
    )


def quantise(
    op: Operator, x: Node, scale: Node, zero: Node | None, dtype: str, axis: int = 1
) -> Node:
    if dtype not in _BYTES or scale.dtype != "float32":
        raise Decline(f"it gives {dtype}, with a scale of {scale.dtype}")
    scale, offset = _spread(scale, x, axis), _spread(_zero_point(zero, dtype), x, axis)
    x, scale, offset = op.align(x, scale, offset)
    if (known := _known(scale, offset)) is not None and not x.is_constant:
        codes = quantised.quantise(x, known)
    else:
        codes = to_codes(
            apply("add", apply("round", apply("divide", x, scale)), cast(offset, "float32"))
        )
    codes.name = op.source.outputs[0].name  # The check allows for the shift of int8.
    return codes if dtype == "uint8" else cast(apply("xor", codes, 128), "int8")


@_in_both_domains("QuantizeLinear")
def _quantize_linear(op: Operator, x: Node, scale: Node, zero: Node | None = None) -> Node:
    op.ignore("saturate")  # It is for 8-bit floats.
    op.expect(block_size=0, precision=0)
    declared = op.attribute("output_dtype", 0)
    dtype = zero.dtype if zero else dtype_name(declared) if declared else "uint8"
    return quantise(op, x, scale, zero, dtype, op.attribute("axis", 1))


@_in_both_domains("DequantizeLinear", dtypes=None)
def _dequantize_linear(op: Operator, x: Node, scale: Node, zero: Node | None = None) -> Node:
    op.expect(block_size=0, output_dtype=0)
    return dequantise(op, x, scale, zero, op.attribute("axis", 1))


def _with_none(inputs: Sequence[Any], count: int) -> list[Any]:
    """The inputs, and None for the last ones if those are left out."""
    return [*inputs, *[None] * (count - len(inputs))]


def _requantised(op: Operator, y: Node, scale: Node, zero: Node | None, like: Node) -> Node:
    return quantise(op, y, scale, zero, (zero or like).dtype)


def _bias(op: Operator, bias: Node, x_scale: Node, w_scale: Node) -> Node:
    return op.apply("multiply", cast(bias, "float32"), op.apply("multiply", x_scale, w_scale))


@reads("QLinearConv", dtypes=_BYTES)
def _q_linear_conv(op: Operator, *inputs: Any) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = inputs
    kernel = op.constant(dequantise(op, w, w_scale, w_zero, 0))
    y = windows.convolve(op, dequantise(op, x, x_scale, x_zero), kernel)
    for bias in biases:
        y = op.apply("add", y, along(_bias(op, bias, x_scale, w_scale), 1, len(y.shape)))
    return _requantised(op, y, scale, zero, x)


@reads("QLinearMatMul", dtypes=_BYTES)
def _q_linear_matmul(op: Operator, *inputs: Any) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factors = dequantise(op, a, a_scale, a_zero, -2), dequantise(op, b, b_scale, b_zero, -1)
    return _requantised(op, products.matmul(op, *factors), scale, zero, a)


@reads("QGemm", domain=MICROSOFT, dtypes=_BYTES)
def _q_gemm(op: Operator, *inputs: Any) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _with_none(inputs, 9)
    left = dequantise(op, a, a_scale, a_zero)
    right = dequantise(op, b, b_scale, b_zero, 0 if op.attribute("transB", 0) else 1)
    left = nodes.permute(left, (1, 0)) if op.attribute("transA", 0) else left
    right = nodes.permute(right, (1, 0)) if op.attribute("transB", 0) else right
    y = products.matmul(op, left, right)
    y = y if bias is None else op.apply("add", y, _bias(op, bias, a_scale, b_scale))
    y = y if (alpha := op.attribute("alpha", 1.0)) == 1 else apply("multiply", y, alpha)
    return y if scale is None else _requantised(op, y, scale, zero, a)


@reads("QLinearAdd", "QLinearMul", domain=MICROSOFT, dtypes=_BYTES)
def _q_linear_arithmetic(op: Operator, *inputs: Any) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _with_none(inputs, 8)
    operands = dequantise(op, a, a_scale, a_zero), dequantise(op, b, b_scale, b_zero)
    y = op.apply("add" if op.type == "QLinearAdd" else "multiply", *operands)
    return _requantised(op, y, scale, zero, a)


@reads(
    *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool", "QLinearAveragePool"),
    domain=MICROSOFT,
    dtypes=_BYTES,
)
def _q_linear_unary(op: Operator, *inputs: Any) -> Node:
    x, x_scale, x_zero, scale, zero = _with_none(inputs, 5)
    op.expect(channels_last=0)
    op.type = op.type.removeprefix("QLinear")
    y = READERS["", op.type].read(op, dequantise(op, x, x_scale, x_zero))
    return _requantised(op, y, scale, zero, x)


@reads("QLinearConcat", domain=MICROSOFT)
def _q_linear_concat(op: Operator, scale: Node, zero: Node, *inputs: Node) -> Node:
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    parts = [dequantise(op, *triple) for triple in triples]
    return _requantised(op, READERS["", "Concat"].read(op, *parts), scale, zero, zero)


@reads("MaxPool", dtypes=_BYTES | {"float32"})
def _max_pool(op: Operator, x: Node) -> Node:
    if x.dtype == "float32":
        return windows.pool(op, x)
    unit, zero = constant(1.0), constant(0, x.dtype)
    return quantise(op, windows.pool(op, dequantise(op, x, unit, zero)), unit, zero, x.dtype)


@reads("DynamicQuantizeLinear")
def _dynamic_quantize_linear(op: Operator, x: Node) -> list[Node]:
    def largest(values: Node) -> Node:
        """Rows go first, so that they fuse with what makes the values."""
        for axes in ([-1], range(len(x.shape))) if x.shape else ():
            values = reduce("max", values, axes)
        return apply("maximum", reshape(values, ()), 0)

    above, below = largest(x), largest(apply("multiply", x, -1))
    span = apply("add", above, below)
    scale = apply("where", apply("equal", span, 0), 1, apply("divide", span, constant(255.0)))
    zero = to_codes(apply("divide", below, scale))
    return [quantise(op, x, scale, zero, "uint8"), scale, zero]


def _integer_weights(op: Operator, w: Node, zero: Node | None, axis: int) -> NDArray[Any]:
    codes = op.constant(w)
    if w.dtype not in _BYTES:
        raise Decline(f"its weights are {w.dtype}")
    offset = np.zeros(()) if zero is None else op.constant(_spread(zero, w, axis))
    return np.asarray(codes.astype(np.int16) - offset) if offset.any() else codes


@reads("MatMulInteger", dtypes=_BYTES)
def _matmul_integer(
    op: Operator, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    weights = _integer_weights(op, b, b_zero, -1)
    if weights.ndim != 2 or len(a.shape) < 2 or not 0 < len(weights) <= MAX_TERMS:
        raise Decline("its operands are not matrices whose sums fit in int32")
    codes = op.fit(_unsigned(a), (*a.shape[:-1], len(weights)))
    codes, zero = op.align(codes, _spread(_zero_point(a_zero, a.dtype), a, -2))
    layer = Node("dense", [codes], (*codes.shape[:-1], weights.shape[1]), Weighted(weights))
    return integer_sum(layer, codes, zero, weights)


@reads("ConvInteger", dtypes=_BYTES)
def _conv_integer(
    op: Operator, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    kernel, zero = _integer_weights(op, w, w_zero, 0), op.reshape(_zero_point(x_zero, x.dtype), ())
    is_windowed = op.attribute("auto_pad", "NOTSET").startswith("SAME")
    if kernel[0].size > MAX_TERMS or (
        is_windowed and not all(type(side) is int for side in x.shape[2:])
    ):
        raise Decline("its sums may not fit in int32, or its padding is open")
    result = windows.convolve(op, _unsigned(x), kernel, pad_value=1)
    layer = result if result.op == "conv2d" else result.inputs[0]
    (codes,), window = layer.inputs, layer.detail.window
    if not zero.is_constant:  # The kernels' padding is a constant, so this one is written out.
        for at in (0, 1):
            codes = pad(codes, 2 + at, window.before[at], window.after[at], cast(zero, "uint8"))
        layer.detail.window = dataclasses.replace(window, before=(0, 0), after=(0, 0))
    return reshape(integer_sum(layer, codes, zero, layer.detail.weights), result.shape)


@reads("MatMulIntegerToFloat", domain=MICROSOFT, dtypes=_BYTES)
def _matmul_integer_to_float(op: Operator, *inputs: Any) -> Node:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _with_none(inputs, 7)
    if any(side != 1 for side in a_scale.shape) or a_scale.dtype != "float32":
        raise Decline("its input has several scales")
    total = cast(_matmul_integer(op, a, b, a_zero, b_zero), "float32")
    y = op.apply(
        "multiply", total, apply("multiply", reshape(a_scale, ()), _spread(b_scale, b, -1))
    )
    return y if bias is None else op.apply("add", y, bias)


@reads("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_quantize_matmul(
    op: Operator,
    a: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    codes, scale, zero = _dynamic_quantize_linear(op, a)
    codes.name = ""
    return _matmul_integer_to_float(op, codes, b, scale, b_scale, zero, b_zero, bias)
