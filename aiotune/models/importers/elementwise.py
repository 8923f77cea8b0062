"""Readers of element-wise operators: arithmetic, comparisons, logic, casts and activations.

The order of operations and operands is part of a layer's digest, and so of stored records.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiotune.models.graph.nodes import Node, Operand, apply, broadcast, cast, constant, reshape
from aiotune.models.importers.reader import (
    FLOAT,
    INTEGERS,
    NUMBERS,
    STORABLE,
    Decline,
    Operator,
    constant_value,
    dtype_name,
    filled,
    reads,
)

_BOOL = frozenset(["bool"])


def negative(x: Node) -> Node:
    return apply("multiply", x, -1) if x.dtype == "float32" else apply("subtract", 0, x)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    return apply("minimum", apply("maximum", x, low), high)


def gelu(x: Node) -> Node:
    return _gate(x, apply("erf", apply("multiply", x, 0.5**0.5)))


def gelu_tanh(x: Node) -> Node:
    scale = math.sqrt(2 / math.pi)
    square = apply("multiply", x, x)
    slope = apply("add", apply("multiply", square, 0.044715 * scale), scale)
    return _gate(x, apply("tanh", apply("multiply", x, slope)))


def _gate(x: Node, between_ones: Node) -> Node:
    return apply("multiply", x, apply("add", apply("multiply", between_ones, 0.5), 0.5))


def _leaky(op: Operator, x: Node, slope: Operand) -> Node:
    below = op.apply("multiply", apply("minimum", x, 0), slope)
    return op.apply("add", apply("maximum", x, 0), below)


def _softplus(x: Node) -> Node:
    tail = apply("log1p", apply("exp", negative(apply("abs", x))))
    return apply("add", apply("maximum", x, 0), tail)


def _elu(x: Node, alpha: float) -> Node:
    below = apply("maximum", apply("subtract", 1, apply("exp", x)), 0)
    return apply("add", apply("multiply", -alpha, below), apply("maximum", x, 0))


def _with_sign(magnitude: Node, x: Node) -> Node:
    return apply("where", apply("less", x, 0), negative(magnitude), magnitude)


def _half_exp(x: Node) -> Node:
    """exp(|x|) / 2, which is finite wherever cosh(x) is."""
    root = apply("exp", apply("multiply", apply("abs", x), 0.5))
    return apply("multiply", apply("multiply", root, 0.5), root)


def _sinh(x: Node) -> Node:
    rest = apply("expm1", apply("multiply", apply("abs", x), -2))
    return _with_sign(apply("multiply", _half_exp(x), negative(rest)), x)


def _cosh(x: Node) -> Node:
    half = _half_exp(x)
    return apply("add", half, apply("divide", 0.25, half))


def _atanh(x: Node) -> Node:
    return apply("multiply", apply("subtract", apply("log1p", x), apply("log1p", negative(x))), 0.5)


_FORMULAS: dict[str, Callable[[Node], Node]] = {
    **{
        name: functools.partial(apply, name.lower())
        for name in "Sqrt Exp Expm1 Log Log1p Sin Cos Tanh Sigmoid Erf Floor Ceil Round".split()  # noqa: SIM905
    },
    "Reciprocal": lambda x: apply("divide", 1, x),
    "Tan": lambda x: apply("divide", apply("sin", x), apply("cos", x)),
    "Sinh": _sinh,
    "Cosh": _cosh,
    "Atanh": _atanh,
    "Softplus": _softplus,
    "Softsign": lambda x: apply("divide", x, apply("add", apply("abs", x), 1)),
    "Mish": lambda x: apply("multiply", x, apply("tanh", _softplus(x))),
    "HardSwish": lambda x: apply("multiply", x, apply("divide", clip(apply("add", x, 3), 0, 6), 6)),
    "IsNaN": lambda x: apply("not", apply("equal", x, x)),
}
_OPERATIONS = {
    "Abs": ("abs", NUMBERS),
    "Add": ("add", NUMBERS),
    "Sub": ("subtract", NUMBERS),
    "Mul": ("multiply", NUMBERS),
    "Div": ("divide", NUMBERS),
    "Equal": ("equal", NUMBERS | _BOOL),
    "Less": ("less", NUMBERS),
    "LessOrEqual": ("less_equal", NUMBERS),
    **{name: (name.lower(), _BOOL) for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": (name.lower(), INTEGERS) for name in ("And", "Or", "Xor", "Not")},
}


@reads(*_FORMULAS)
def _formula(op: Operator, x: Node) -> Node:
    return _FORMULAS[op.type](x)


@reads(*_OPERATIONS, dtypes=None)
def _operation(op: Operator, *operands: Node) -> Node:
    operation, dtypes = _OPERATIONS[op.type]
    if operands[0].dtype not in dtypes or len(operands) != 1 + (operation not in ("abs", "not")):
        raise Decline(f"it is given {len(operands)} of {operands[0].dtype}")
    is_integer_division = operation == "divide" and operands[0].dtype in INTEGERS
    if is_integer_division:
        _decline_zero(operands[1])
    return op.apply(operation, *operands)


def _decline_zero(divisor: Node) -> None:
    if divisor.is_constant and not divisor.detail.all():
        raise Decline("it divides by zero")


@reads("Greater", "GreaterOrEqual", dtypes=NUMBERS)
def _greater(op: Operator, a: Node, b: Node) -> Node:
    return op.apply("less" if op.type == "Greater" else "less_equal", b, a)


@reads("Neg", dtypes=NUMBERS)
def _negative(op: Operator, x: Node) -> Node:
    return negative(x)


@reads("Sign", dtypes=NUMBERS)
def _sign(op: Operator, x: Node) -> Node:
    above = apply("where", apply("less", 0, x), 1, x)
    return above if x.dtype[0] == "u" else apply("where", apply("less", x, 0), -1, above)


@reads("Max", "Min", "Sum", "Mean", dtypes=NUMBERS)
def _variadic(op: Operator, *operands: Node) -> Node:
    operation = {"Max": "maximum", "Min": "minimum"}.get(op.type, "add")
    result = functools.reduce(functools.partial(op.apply, operation), operands)
    return apply("divide", result, len(operands)) if op.type == "Mean" else result


@reads("Mod", dtypes=NUMBERS)
def _mod(op: Operator, a: Node, b: Node) -> Node:
    a, b = op.align(a, b)
    if a.dtype in INTEGERS:
        _decline_zero(b)
    rest = apply("remainder", a, b)
    if op.attribute("fmod", 0) or a.dtype[0] == "u":
        return rest
    if a.dtype in FLOAT and op.opset < 28:
        raise Decline("floats need fmod")
    signs_differ = apply("xor", apply("less", rest, 0), apply("less", b, 0))
    wraps = apply("and", signs_differ, apply("not", apply("equal", rest, 0)))
    return apply("where", wraps, apply("add", rest, b), rest)


@reads("Pow", dtypes=NUMBERS)
def _power(op: Operator, x: Node, exponent: Node) -> Node:
    is_single = exponent.is_constant and exponent.detail.size == 1
    power = exponent.detail.item() if is_single and len(exponent.shape) <= len(x.shape) else None
    if power in (1, 2, 3, 4):
        return functools.reduce(functools.partial(apply, "multiply"), [x] * int(power))
    if x.dtype not in FLOAT or exponent.dtype not in STORABLE:
        raise Decline("it raises integers to a power")
    if power in (-1, -0.5, 0.5):
        root = x if power == -1 else apply("sqrt", x)
        return root if power > 0 else apply("divide", 1, root)
    return op.apply("power", x, cast(exponent, "float32"))


@reads("IsInf")
def _is_infinite(op: Operator, x: Node) -> Node:
    above, below = op.attribute("detect_positive", 1), op.attribute("detect_negative", 1)
    if above and below:
        return apply("equal", apply("abs", x), math.inf)
    if above or below:
        return apply("equal", x, math.inf if above else -math.inf)
    return filled(False, x.shape, "bool")


@reads("Where", dtypes=_BOOL)
def _where(op: Operator, condition: Node, a: Node, b: Node) -> Node:
    if a.dtype not in STORABLE:
        raise Decline(f"it chooses among {a.dtype}")
    result = op.apply("where", condition, a, b)
    known = constant_value(condition)
    if known is not None and not result.is_constant and (known.all() or not known.any()):
        return broadcast(result.inputs[1 if known.all() else 2], result.shape)
    return result


@reads("Cast", "CastLike", dtypes=STORABLE)
def _cast(op: Operator, x: Node, like: Node | None = None) -> Node:
    op.ignore("saturate", "round_mode")  # They are for 8-bit floats.
    dtype = dtype_name(op.attribute("to")) if like is None else like.dtype
    if dtype not in STORABLE:
        raise Decline(f"it casts to {dtype}")
    return cast(x, dtype)


@reads("Clip", dtypes=NUMBERS)
def _clip(op: Operator, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    bounds: list[Any] = [low, high]
    if op.opset < 11:
        bounds = [op.attribute("min", None), op.attribute("max", None)]
    for operation, bound in zip(("maximum", "minimum"), bounds, strict=True):
        if bound is None:
            continue
        bound = op.reshape(bound, ()) if isinstance(bound, Node) else constant(bound)
        if x.dtype in FLOAT:  # A bound that is NaN is no bound.
            unbounded = -math.inf if operation == "maximum" else math.inf
            bound = apply("where", apply("equal", bound, bound), bound, unbounded)
        x = apply(operation, x, bound)
    return x


@reads("Relu", dtypes=NUMBERS)
def _relu(op: Operator, x: Node) -> Node:
    return apply("maximum", x, 0)


@reads("LeakyRelu")
def _leaky_relu(op: Operator, x: Node) -> Node:
    return _leaky(op, x, op.attribute("alpha", 0.01))


@reads("PRelu")
def _parametric_relu(op: Operator, x: Node, slope: Node) -> Node:
    if slope.is_constant and np.isfinite(slope.detail).all():
        return _leaky(op, x, slope)
    return op.apply("where", apply("less", 0, x), x, op.apply("multiply", x, slope))


@reads("ThresholdedRelu")
def _thresholded_relu(op: Operator, x: Node) -> Node:
    return apply("where", apply("less", op.attribute("alpha", 1.0), x), x, 0)


@reads("Elu")
def _exponential_linear(op: Operator, x: Node) -> Node:
    return _elu(x, op.attribute("alpha", 1.0))


@reads("Selu")
def _scaled_exponential_linear(op: Operator, x: Node) -> Node:
    alpha, gamma = op.attribute("alpha", 1.67326319), op.attribute("gamma", 1.05070102)
    return apply("multiply", gamma, _elu(x, alpha))


@reads("Celu")
def _continuous_exponential_linear(op: Operator, x: Node) -> Node:
    alpha = op.attribute("alpha", 1.0)
    below = apply("multiply", apply("expm1", apply("divide", x, alpha)), alpha)
    return apply("add", apply("maximum", x, 0), apply("minimum", below, 0))


@reads("HardSigmoid")
def _hard_sigmoid(op: Operator, x: Node) -> Node:
    sloped = apply("multiply", op.attribute("alpha", 0.2), x)
    return clip(apply("add", sloped, op.attribute("beta", 0.5)), 0, 1)


@reads("Swish")
def _swish(op: Operator, x: Node) -> Node:
    alpha = op.attribute("alpha", 1.0)
    return apply("multiply", x, apply("sigmoid", x if alpha == 1 else apply("multiply", x, alpha)))


@reads("Gelu")
def _gelu(op: Operator, x: Node) -> Node:
    return {"none": gelu, "tanh": gelu_tanh}[op.attribute("approximate", "none")](x)


@reads("Shrink")
def _shrink(op: Operator, x: Node) -> Node:
    bias, limit = op.attribute("bias", 0.0), op.attribute("lambd", 0.5)
    above = apply("where", apply("less", limit, x), apply("subtract", x, bias), 0)
    return apply("where", apply("less", x, -limit), apply("add", x, bias), above)


@reads("Identity", dtypes=None)
def _identity(op: Operator, x: Node) -> Node:
    return x


@reads("Dropout", dtypes=STORABLE)
def _dropout(
    op: Operator, x: Node, ratio: Node | None = None, training: Node | None = None
) -> list[Node | None]:
    op.ignore("ratio", "seed", "is_test")
    if training is not None and op.constant(reshape(training, ())):
        raise Decline("it is training")
    return [x, filled(True, x.shape, "bool") if op.opset >= 12 else None]
