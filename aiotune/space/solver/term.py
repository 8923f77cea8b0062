"""A tree of operations over cells: the one form that expressions and functions are given."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from aiotune.space.expression import Evaluator
from aiotune.space.operations import OPERATIONS
from aiotune.space.solver.domain import Cell
from aiotune.space.solver.span import Span, span_of

COMPARISONS = frozenset({"Lt", "LtE", "Eq"})
BOOLEAN = COMPARISONS | {"Not", "and", "or", "distinct", "call", "In", "Is", "IsNot"}

_MAX_SIZE = 6000
_MAX_DEPTH = 120

_OPERATIONS: dict[str, Callable[..., Any]] = OPERATIONS | {
    "Add": lambda *parts: functools.reduce(operator.add, parts),
    "sum": lambda *parts: sum(parts),
    "total": sum,
    "lcm": math.lcm,
    "clear_lowest_bit": lambda value: value & (value - 1),
    "list": lambda *items: list(items),
    "slice": slice,
    "sorted": lambda *items: sorted(items),
    "place": lambda item, *items: items.index(item),
    "item": operator.getitem,
    "distinct": lambda *items: len(set(items)) == len(items),
}


class TooLarge(Exception):
    """A term would cost more to reason about than it could save."""


class Term:
    """Equal if built alike. `payload` is a constant's value, a `Cell`, or a call's function."""

    def __init__(self, op: str, args: Sequence["Term"] = (), payload: Any = None) -> None:
        self.op, self.args, self.payload = op, tuple(args), payload
        self.size: int = 1 + sum(arg.size for arg in args)
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        if self.size > _MAX_SIZE or self.depth > _MAX_DEPTH:
            raise TooLarge
        self.span: Span | None = span_of(payload) if op == "constant" else None
        """As last measured."""
        self._identity = op, self.args, _identify(op, payload)
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._identity == other._identity

    @functools.cached_property
    def cells(self) -> dict[str, Cell]:
        if self.op == "cell":
            return {self.payload.key: self.payload}
        return {key: cell for arg in self.args for key, cell in arg.cells.items()}

    @property
    def is_integer_cell(self) -> bool:
        return self.op == "cell" and self.payload.decode is None

    @property
    def is_boolean(self) -> bool:
        return self.op in BOOLEAN or (self.op == "constant" and isinstance(self.payload, bool))

    @functools.cached_property
    def evaluate(self) -> Evaluator:
        """Gives the value, from each cell's code."""
        payload, parts = self.payload, [arg.evaluate for arg in self.args]
        match self.op:
            case "constant":
                return lambda codes: payload
            case "cell" if payload.decode is None:
                return operator.itemgetter(payload.key)
            case "cell":
                return lambda codes: payload.decode(codes[payload.key])
            case "and":
                return lambda codes: all(part(codes) for part in parts)
            case "or":
                return lambda codes: any(part(codes) for part in parts)
            case "if":
                return lambda codes: parts[1 if parts[0](codes) else 2](codes)
        function = payload or _OPERATIONS[self.op]
        if len(parts) == 2:
            left, right = parts
            return lambda codes: function(left(codes), right(codes))
        return lambda codes: function(*[part(codes) for part in parts])


def _identify(op: str, payload: Any) -> object:
    if op == "cell":
        return payload.key, payload.decode is None
    # By its text, as 1, 1.0 and True are equal and yet give other results.
    return repr(payload) if op == "constant" and type(payload) is not int else payload


def constant(value: Any) -> Term:
    return Term("constant", payload=value)


def variable(cell: Cell) -> Term:
    return Term("cell", payload=cell)
