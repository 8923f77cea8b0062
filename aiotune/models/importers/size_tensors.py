"""Partial evaluation of the small tensors that exporters compute from shapes.

Their elements are `Size`s, with 0 and 1 for bools, or `_Real`s on the way through floats. Each also
has a node that computes it, which is part of the graph only if something uses it as data.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.nodes import Node, concat, constant, reshape, scalar
from aiotune.models.graph.sizes import Expr, Size, product
from aiotune.models.importers.reader import (
    READERS,
    STORABLE,
    Decline,
    Operator,
    constant_value,
    dtype_name,
    is_fixed,
    reads,
)

_MOST_ELEMENTS = 64
_SIZE_TYPES = ("int64", "int32", "float32", "float64", "bool")
_MOVES = {"Gather", "Slice", "Concat", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Split"}
_MOVES |= {"Flatten", "Expand", "Tile", "Identity"}
_TESTED_SIZES = 1 << 18
"""A formula for a rounded float is compared with float arithmetic at all sizes below this."""
_LEAST_RANGE = 1 << 14
"""It is used if they agree at least this far, and larger sizes are then refused."""


def from_sizes(op: Operator, elements: Any, dtype: str = "int64") -> Node:
    """A tensor of these sizes, which later readers can know by `Operator.sizes`."""
    array = np.array(elements, object)
    if not any(isinstance(element, Expr) for element in array.flat):
        return constant(array.astype(dtype), dtype)
    parts = [scalar(element, dtype) for element in array.flat]
    node = reshape(concat([reshape(part, (1,)) for part in parts], 0), array.shape)
    op.context.elements[node] = array
    return node


@reads("Shape", dtypes=None)
def _shape(op: Operator, x: Node) -> Node:
    return from_sizes(op, _sides(x)[op.attribute("start", 0) : op.attribute("end", None)])


@reads("Size", dtypes=None)
def _size(op: Operator, x: Node) -> Node:
    return from_sizes(op, product(_sides(x)))


def _sides(x: Node) -> list[Size]:
    if x.dtype not in STORABLE and not x.is_constant:
        raise Decline("its input is no tensor of numbers")
    return list(x.shape)


@dataclass(frozen=True)
class _Real:
    """A float that is about `slope * base + offset`. `compute` gives it exactly, from the base."""

    base: Size
    slope: Fraction
    offset: Fraction
    compute: Callable[[NDArray[Any]], NDArray[Any]]

    @classmethod
    def of(cls, size: Size, dtype: str) -> "_Real":
        return cls(size, Fraction(1), Fraction(0), lambda base: base.astype(dtype))

    def then(self, op_type: str, number: float) -> "_Real":
        """With that arithmetic operator applied to it and a number."""
        function, by = _ARITHMETIC[op_type], Fraction(number).limit_denominator(1000)
        if not math.isclose(by, number, rel_tol=1e-6):
            by = Fraction(number)
        slope = function(self.slope, by) if op_type in ("Mul", "Div") else self.slope
        return _Real(
            self.base,
            slope,
            function(self.offset, by),
            lambda base: function(self.compute(base), number),
        )

    def rounded(self, op: Operator, rounding: Callable[..., Any]) -> Size:
        """By `numpy.floor`, `numpy.ceil` or `numpy.trunc`."""
        divisor = math.lcm(self.slope.denominator, self.offset.denominator)
        if divisor > 1 << 32 or max(abs(self.slope), abs(self.offset)) > 1 << 10:
            raise Decline("a size is scaled by an awkward number")

        def formula(base: Any) -> Any:
            whole = base * int(self.slope * divisor) + int(self.offset * divisor)
            return (whole + (divisor - 1 if rounding is np.ceil else 0)) // divisor

        # Small sizes are left out where they make it negative, as no model runs with those.
        least = max(math.ceil(-self.offset / self.slope), 0) if self.slope > 0 else 0
        least = least if rounding is np.trunc else 0
        op.require(least, "<=", self.base, "a size that is not negative")
        bases = np.arange(least, _TESTED_SIZES)
        differing = bases[rounding(self.compute(bases)) != formula(bases)]
        if differing.size:
            if differing[0] < _LEAST_RANGE:
                raise Decline("a size depends on how floats round")
            op.require(self.base, "<=", int(differing[0]) - 1, "a size that floats scale exactly")
        result: Size = formula(self.base)
        return result


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}


def scaled_size(op: Operator, size: Size, factor: float) -> Size:
    """The size times the factor in float32, rounded down."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))
    if factor == int(factor):
        return size * int(factor)
    return _Real.of(size, "float32").then("Mul", factor).rounded(op, np.floor)


def evaluate(op: Operator, inputs: Sequence[Node | None]) -> list[Node] | None:
    """The operator's outputs, if they follow from open sizes. It may raise `Decline`."""
    if op.source.domain or not any(node in op.context.elements for node in inputs):
        return None
    if op.type in _MOVES:
        return _move(op, inputs)
    given = [node for node in inputs if node is not None]
    arrays = [_elements(op, node) for node in given]
    dtype = given[-1].dtype
    if op.type in ("ReduceProd", "ReduceSum") and arrays[0].ndim == 1:
        axes = op.attribute("axes", []) if len(given) == 1 else op.integers(given[1])
        op.expect(noop_with_empty_axes=0)
        if axes not in ([], [0], [-1]):
            return None
        total = (product if op.type == "ReduceProd" else sum)(op.sizes(given[0]))
        return [from_sizes(op, [total] if op.attribute("keepdims", 1) else total, given[0].dtype)]
    if op.type == "Cast":
        dtype = dtype_name(op.attribute("to"))
        op.ignore("saturate", "round_mode")
    elif op.type == "CastLike":
        arrays = arrays[:1]
    elif op.type in _COMPARISONS:
        dtype = "bool"
    if dtype not in _SIZE_TYPES:
        return None
    function = functools.partial(_compute, op, dtype)
    computed: Any = np.frompyfunc(function, len(arrays), 1)(*arrays)
    result = np.array(computed, object)
    if not any(isinstance(element, _Real) for element in result.flat):
        return [from_sizes(op, result, dtype)]
    node = READERS["", op.type].read(op, *inputs)
    op.context.elements[node] = result
    return [node]


def _elements(op: Operator, node: Node) -> NDArray[Any]:
    if node in op.context.elements:
        return op.context.elements[node]
    array = op.constant(node)
    if array.size > _MOST_ELEMENTS or node.dtype not in _SIZE_TYPES or not np.isfinite(array).all():
        raise Decline("it is no tensor of sizes")
    plain = [int(value) if value == int(value) else value for value in array.ravel().tolist()]
    return np.array(plain, object).reshape(array.shape)


def _move(op: Operator, inputs: Sequence[Node | None]) -> list[Node]:
    """The operator's own reader moves numbers that stand for the elements."""
    count = len(inputs) if op.type == "Concat" else 1
    pool: list[Any] = []
    data, numbered = [node for node in inputs[:count] if node is not None], []
    for node in data:
        numbers = np.arange(len(pool), len(pool) + (elements := _elements(op, node)).size)
        numbered.append(constant(numbers.reshape(elements.shape), "int64"))
        pool += elements.flat
    if any(isinstance(element, _Real) for element in pool):
        raise Decline("it moves a float that is not whole")
    moved = READERS["", op.type].read(op, *numbered, *inputs[count:])
    results = []
    for node in moved if isinstance(moved, list) else [moved]:
        if (chosen := constant_value(node)) is None or chosen.size > _MOST_ELEMENTS:
            raise Decline("its result is no tensor of sizes")
        results.append(from_sizes(op, np.array(pool, np.object_)[chosen], data[0].dtype))
    return results


_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def _compute(op: Operator, dtype: str, *operands: Any) -> Any:
    """One element of an element-wise operator's result."""
    is_whole = all(isinstance(operand, int | Expr) for operand in operands)
    if dtype.startswith("float") and op.type in _ARITHMETIC and (op.type == "Div" or not is_whole):
        return _compute_real(op.type, dtype, *operands)
    if is_whole:
        return _compute_size(op, dtype, *operands)
    is_cast = op.type.startswith("Cast") and dtype.startswith("int")
    rounding: Any = np.trunc if is_cast else {"Floor": np.floor, "Ceil": np.ceil}[op.type]
    (real,) = operands
    return real.rounded(op, rounding) if isinstance(real, _Real) else int(rounding(real))


def _compute_real(op_type: str, dtype: str, a: Any, b: Any) -> Any:
    if isinstance(b, Expr | _Real) and op_type in ("Add", "Mul"):
        a, b = b, a
    if isinstance(b, Expr | _Real) or (op_type == "Div" and b == 0):
        raise Decline("it is not linear in one size")
    if isinstance(a, Expr | _Real):
        return (a if isinstance(a, _Real) else _Real.of(a, dtype)).then(op_type, b)
    value = float(_ARITHMETIC[op_type](*np.array([a, b], dtype)))
    return int(value) if value.is_integer() else value


def _compute_size(op: Operator, dtype: str, *operands: Size) -> Size:
    known, a, b = op.constraints, operands[0], operands[-1]

    def is_zero(size: Size) -> Size:
        return 1 - known.is_positive(size) - known.is_positive(-size)

    match op.type:
        case "Add" | "Sub" | "Mul":
            result: Size = _ARITHMETIC[op.type](a, b)
            return result
        case "Div":
            return _divide(op, a, b)
        case "Mod" if not op.attribute("fmod", 0) or known.at_most(0, a):
            op.require(1, "<=", b, "a positive divisor")
            known.assume(rest := a % b)
            known.assume(b - 1 - rest)
            return rest
        case "Neg":
            return -a
        case "Abs":
            return known.maximum(a, -a)
        case "Min" | "And":
            return functools.reduce(known.minimum, operands)
        case "Max" | "Or":
            return functools.reduce(known.maximum, operands)
        case "Not":
            return 1 - a
        case "Equal":
            return is_zero(a - b)
        case "Less" | "LessOrEqual":
            return known.is_positive(b - a + (op.type == "LessOrEqual"))
        case "Greater" | "GreaterOrEqual":
            return known.is_positive(a - b + (op.type == "GreaterOrEqual"))
        case "Where":
            return b + a * (operands[1] - b)
        case "Cast" | "CastLike" | "Floor" | "Ceil" | "Round":
            return 1 - is_zero(a) if dtype == "bool" else a
    raise Decline("it is not arithmetic on sizes")


def _divide(op: Operator, a: Size, b: Size) -> Size:
    """Rounding towards zero."""
    known = op.constraints
    if is_fixed([b]) and known.at_most(b, -1):
        return -_divide(op, a, -b)
    op.require(1, "<=", b, "a positive divisor")
    if known.at_most(0, a):
        known.assume(a // b)
        return a // b
    return known.maximum(a, 0) // b - known.maximum(-a, 0) // b
