"""A stand-in for a number or a string, which records what a function does with it."""

import numbers
from collections.abc import Callable
from typing import Any, Protocol

from aiotune.space.solver.rewriting import apply
from aiotune.space.solver.term import Term, constant


class Path(Protocol):
    """One run of the function."""

    def build(self, op: str, *args: Term) -> "Symbol": ...

    def decide(self, test: Term) -> bool: ...

    def concrete(self, term: Term) -> Any: ...

    def hash_of(self, term: Term) -> int: ...

    def give_up(self) -> Any: ...


def _binary(op: str, *, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        is_label = type(other) is str and self.term.op == "cell" and not self.term.payload.ordered
        if (operand := constant(other) if is_label else term_of(other)) is None:
            is_plain = other is None or type(other) in (str, list, tuple)
            return NotImplemented if is_plain else self.path.give_up()
        left, right = (operand, self.term) if reflected else (self.term, operand)
        if op in ("Div", "FloorDiv", "Mod") and not self.path.decide(apply("NotEq", right, _ZERO)):
            raise ZeroDivisionError
        if op == "Pow" and self.path.decide(apply("Lt", right, _ZERO)):
            self.path.give_up()
        return self.path.build(op, left, right)

    return method


def _both_ways(op: str) -> tuple[Callable[["Symbol", Any], Any], ...]:
    return _binary(op), _binary(op, reflected=True)


def _unary(op: str) -> Callable[["Symbol"], Any]:
    return lambda self: self.path.build(op, self.term)


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: function(self.path.concrete(self.term), *more)


_ZERO = constant(0)


class Symbol:
    """Arithmetic gives another symbol. Whatever needs a real value makes the path choose one."""

    def __init__(self, term: Term, path: Path) -> None:
        self.term, self.path = term, path

    __add__, __radd__ = _both_ways("Add")
    __sub__, __rsub__ = _both_ways("Sub")
    __mul__, __rmul__ = _both_ways("Mult")
    __truediv__, __rtruediv__ = _both_ways("Div")
    __floordiv__, __rfloordiv__ = _both_ways("FloorDiv")
    __mod__, __rmod__ = _both_ways("Mod")
    __pow__, __rpow__ = _both_ways("Pow")
    __lshift__, __rlshift__ = _both_ways("LShift")
    __rshift__, __rrshift__ = _both_ways("RShift")
    __and__, __rand__ = _both_ways("BitAnd")
    __or__, __ror__ = _both_ways("BitOr")
    __xor__, __rxor__ = _both_ways("BitXor")
    __lt__, __gt__ = _both_ways("Lt")
    __le__, __ge__ = _both_ways("LtE")
    __neg__, __pos__, __invert__, __abs__ = map(_unary, ("USub", "UAdd", "Invert", "abs"))
    __ceil__, __floor__, __trunc__ = map(_unary, ("ceil", "floor", "int"))
    __int__, __float__, __format__ = _on_value(int), _on_value(float), _on_value(format)
    __index__ = _on_value(lambda value: value.__index__())

    def __eq__(self, other: object) -> Any:
        return _binary("Eq")(self, other)

    def __ne__(self, other: object) -> Any:
        return _binary("NotEq")(self, other)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self.path.build("round", self.term)
        return round(self.path.concrete(self.term), digits)

    def is_integer(self) -> Any:
        return self == self.path.build("floor", self.term)

    def __bool__(self) -> bool:
        return self.path.decide(self.term)

    def __hash__(self) -> int:
        return self.path.hash_of(self.term)

    def __repr__(self) -> str:
        return repr(self.path.concrete(self.term))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for their own protocols.
            raise AttributeError(name)
        return getattr(self.path.concrete(self.term), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` falls back on."""
        return type(self.path.concrete(self.term))


def term_of(value: Any) -> Term | None:
    """None unless the value is a symbol, an integer or a float."""
    if type(value) is Symbol:
        return value.term
    if type(value) in (bool, int, float):
        return constant(value)
    if isinstance(value, float):
        return constant(float(value))
    return constant(int(value)) if isinstance(value, numbers.Integral) else None
