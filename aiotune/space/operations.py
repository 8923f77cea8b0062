"""The operators and functions of expressions. Each bounds the size of its result."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

MAX_BITS = 4096
MAX_RANGE = 10_000


def _check_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise ValueError(f"the result would have more than {MAX_BITS} bits")


def multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    elif isinstance(left, str | list) or isinstance(right, str | list):
        raise TypeError("only numbers can be multiplied")
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits((abs(base).bit_length() - 1) * exponent if base else 0)
    return base**exponent


def _shift(value: int, by: int) -> int:
    _check_bits(int.bit_length(value) + by)
    return value << by


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        raise TypeError("strings cannot be formatted")
    return left % right


def short_range(max_length: int, *bounds: int) -> range:
    values = range(*bounds)
    if values[max_length:]:
        raise ValueError(f"a range has at most {max_length:,} values")
    return values


def _sum(values: Any, start: Any = 0) -> Any:
    if isinstance(start, list):  # Each step would copy all that came before.
        raise TypeError("only numbers can be summed")
    return sum(values, start)


def _distinct(values: Any) -> list[Any]:
    """Implements `set` by a list, as values may be lists, which cannot be hashed."""
    values = list(values)
    if all(type(value) is int for value in values):
        return list(dict.fromkeys(values))
    return [value for at, value in enumerate(values) if values.index(value) == at]


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _modulo,
    ast.Pow: _power,
    ast.LShift: _shift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "all": all,
    "any": any,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "gcd": math.gcd,
    "int": int,
    "len": len,
    "log2": math.log2,
    "max": max,
    "min": min,
    "pow": _power,
    "prod": lambda values: functools.reduce(multiply, values, 1),
    "range": lambda *bounds: list(short_range(MAX_RANGE, *bounds)),
    "round": lambda value: round(value),
    "set": _distinct,
    "sqrt": math.sqrt,
    "sum": _sum,
}
