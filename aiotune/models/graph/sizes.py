"""Sizes that are known only at run time, as polynomials in a canonical form.

A `Size` is an `int` or an `Expr`. Two sizes that compare equal are equal at run time; two that do
not may still be. Every symbol stands for a whole number that is not negative.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

Size: TypeAlias = "int | Expr"
Sizes: TypeAlias = Mapping[str, int]
"""A value for each symbol."""

_NOMINAL = 97


class Call(NamedTuple):
    """A factor that is no polynomial. `op` is `//`, `min` or `max`."""

    op: str
    left: Size
    right: Size

    def __str__(self) -> str:
        if self.op != "//":
            return f"{self.op}({self.left}, {self.right})"
        left, right = (str(s) if str(s).isalnum() else f"({s})" for s in (self.left, self.right))
        return f"({left}//{right})"


Monomial: TypeAlias = tuple[str | Call, ...]


class Expr:
    """A sum of whole multiples of products of symbols and calls. It is never a constant."""

    __slots__ = ("_text", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], str(term[0]))))
        parts = (
            "*".join([str(factor)] * (factor != 1 or not monomial) + [*map(str, monomial)])
            for monomial, factor in self.terms.items()
        )
        self._text = " + ".join(parts).replace("-1*", "-").replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __deepcopy__(self, memo: object) -> "Expr":
        return self

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _sum(
            (tuple(sorted(ours + theirs, key=str)), a * b)
            for ours, a in self.terms.items()
            for theirs, b in _terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_div(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_div(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self


def symbol(name: str) -> Expr:
    """`name` must be an ASCII identifier, and no keyword."""
    return Expr({(name,): 1})


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def ceil_div(whole: Any, part: Any) -> Any:
    return (whole + part - 1) // part


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _call("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _call("max", *sorted((a, b), key=str))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be shown for all values of the symbols."""
    gap = _terms(b - a)
    if all(factor > 0 and all(map(_is_natural, monomial)) for monomial, factor in gap.items()):
        return True
    for monomial, factor in gap.items():
        if len(monomial) == 1 and isinstance(call := monomial[0], Call) and call.op != "//":
            rest = b - a - Expr({monomial: factor})
            holds = (at_most(0, rest + factor * side) for side in (call.left, call.right))
            return any(holds) if (call.op == "max") == (factor > 0) else all(holds)
    return False


def exact_quotient(whole: Size, divisor: Size) -> "Size | None":
    """`whole / divisor` if polynomial division leaves no remainder."""
    if divisor == 0:
        return None
    leading, scale = max(_terms(divisor).items(), key=_graded)
    quotient: Size = 0
    while whole != 0:
        monomial, factor = max(_terms(whole).items(), key=_graded)
        rest = list(monomial)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % scale:
            return None
        term = _sum([(tuple(rest), factor // scale)])
        quotient, whole = quotient + term, whole - term * divisor
    return quotient


def fold(size: Size, leaf: Callable[[str], Any], calls: Mapping[str, Callable[..., Any]]) -> Any:
    """Compute a size in any type that has `+` and `*`. `calls` has `//`, `min` and `max`."""
    total: Any = 0
    for monomial, term in _terms(size).items():
        for atom in monomial:
            if isinstance(atom, Call):
                left, right = fold(atom.left, leaf, calls), fold(atom.right, leaf, calls)
                term = term * calls[atom.op](left, right)
            else:
                term = term * leaf(atom)
        total = total + term
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Symbols that `values` lacks stay open."""
    if isinstance(size, int):
        return size
    calls = {"//": _floor_div, "min": minimum, "max": maximum}
    result: Size = fold(size, lambda name: values[name] if name in values else symbol(name), calls)
    return result


def evaluate(size: Size, values: Sizes) -> int:
    return int(fold(size, values.__getitem__, {"//": _floor_div, "min": min, "max": max}))


def nominal(size: Size) -> int:
    """Its value when every symbol has a middling one. It serves to order sizes, not to prove."""
    return evaluate(size, dict.fromkeys(symbols_of(size), _NOMINAL))


def symbols_of(*sizes: Size) -> list[str]:
    """In the order of their first appearance."""
    names: list[str] = []
    for atom in (atom for size in sizes for monomial in _terms(size) for atom in monomial):
        names += symbols_of(atom.left, atom.right) if isinstance(atom, Call) else [atom]
    return list(dict.fromkeys(names))


def parse(text: str | int) -> Size:
    """The inverse of `str`."""

    def read(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(ast.Name("min" | "max" as name), [left, right]):
                return (minimum if name == "min" else maximum)(read(left), read(right))
        raise ValueError(f"{text!r} is not a size")

    return text if isinstance(text, int) else read(ast.parse(text, mode="eval").body)


def _floor_div(whole: Size, divisor: Size) -> Size:
    """A divisor below 1 counts as 1, here and in the runtime, so that no size traps."""
    if isinstance(divisor, Expr):
        exact = exact_quotient(whole, divisor)
        return _call("//", whole, divisor) if exact is None else exact
    divisor = max(divisor, 1)
    if isinstance(whole, int):
        return whole // divisor
    quotient = _sum((monomial, factor // divisor) for monomial, factor in whole.terms.items())
    rest = whole - quotient * divisor
    if isinstance(rest, int):
        return quotient
    common = math.gcd(divisor, *(factor for monomial, factor in rest.terms.items() if monomial))
    if common > 1:
        smaller = _sum((monomial, factor // common) for monomial, factor in rest.terms.items())
        return quotient + smaller // (divisor // common)
    for monomial, factor in rest.terms.items():
        match monomial, factor:
            # (a // b + c) // d is (a + b * c) // (b * d), which joins a chain of strided layers.
            case (Call("//", inner, int(by)),), 1:
                return quotient + (inner + (rest - Expr({monomial: 1})) * by) // (by * divisor)
    return quotient + _call("//", rest, divisor)


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: _floor_div,
}


def _is_natural(atom: str | Call) -> bool:
    if isinstance(atom, str):
        return True
    left, right = at_most(0, atom.left), at_most(0, atom.right)
    return {"//": left, "min": left and right, "max": left or right}[atom.op]


def _graded(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [*map(str, reversed(term[0]))]


def _call(op: str, left: Size, right: Size) -> Expr:
    return Expr({(Call(op, left, right),): 1})


def _terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, factor in terms:
        totals[monomial] = totals.get(monomial, 0) + factor
    totals = {monomial: factor for monomial, factor in totals.items() if factor}
    return Expr(totals) if any(totals) else totals.get((), 0)
