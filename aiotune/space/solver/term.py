"""Terms: expression trees over variables, the one form that all constraints are lowered to.

An `op` is the name of an `ast` operator or of a function. `apply` folds constants and rewrites into
the few operations that filtering understands; the result has the original's value wherever that
raises nothing. `all_of` and `any_of` flatten, so that a conjunction can be split into rules.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiotune.space.expression import Evaluator
from aiotune.space.operations import FUNCTIONS, OPERATORS
from aiotune.space.solver.domain import Variable
from aiotune.space.solver.interval import Interval, interval_of, magnitude

COMPARISONS = frozenset({"Lt", "LtE", "Eq"})
BOOLEAN = COMPARISONS | {"Not", "and", "or", "distinct", "call", "In", "Is", "IsNot"}

_MAX_SIZE = 6000
_MAX_DEPTH = 120
_EXACT_IN_A_FLOAT = 2**50

_OPERATIONS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    **{sign.__name__: function for sign, function in OPERATORS.items()},
    "Add": lambda *parts: functools.reduce(operator.add, parts),
    "sum": lambda *parts: sum(parts),
    "total": sum,  # Of one list, where "sum" is of its operands.
    "lcm": math.lcm,
    "clear_lowest_bit": lambda value: value & (value - 1),
    "list": lambda *items: list(items),
    "slice": slice,
    "sorted": lambda *items: sorted(items),
    "index_of": lambda item, *items: items.index(item),
    "item": operator.getitem,
    "distinct": lambda *items: len(set(items)) == len(items),
}


class TermTooLarge(Exception):
    """A term would cost more to reason about than it could save."""


class Term:
    """A node, compared by structure. `payload` is a constant, a `Variable` or a call's function."""

    def __init__(self, op: str, args: Sequence["Term"] = (), payload: Any = None) -> None:
        self.op, self.args, self.payload = op, tuple(args), payload
        self.size: int = 1 + sum(arg.size for arg in args)
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        if self.size > _MAX_SIZE or self.depth > _MAX_DEPTH:
            raise TermTooLarge
        self.interval: Interval | None = interval_of(payload) if op == "constant" else None
        """The bounds of its value, as `filtering.evaluate_interval` last found them."""
        self._identity = op, self.args, _identify(op, payload)
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._identity == other._identity

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        if self.op == "variable":
            return {self.payload.key: self.payload}
        return {key: var for arg in self.args for key, var in arg.variables.items()}

    @property
    def is_integer_variable(self) -> bool:
        return self.op == "variable" and self.payload.decode is None

    @property
    def is_boolean(self) -> bool:
        return self.op in BOOLEAN or (self.op == "constant" and isinstance(self.payload, bool))

    @functools.cached_property
    def evaluate(self) -> Evaluator:
        """A function from the variables' codes to the term's value."""
        payload, parts = self.payload, [arg.evaluate for arg in self.args]
        match self.op:
            case "constant":
                return lambda codes: payload
            case "variable" if payload.decode is None:
                return operator.itemgetter(payload.key)
            case "variable":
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
    if op == "variable":
        return payload.key, payload.decode is None
    # By its text, as 1, 1.0 and True are equal and yet give other results.
    return repr(payload) if op == "constant" and type(payload) is not int else payload


def constant(value: Any) -> Term:
    return Term("constant", payload=value)


def variable(var: Variable) -> Term:
    return Term("variable", payload=var)


TRUE_TERM, FALSE_TERM = constant(True), constant(False)


def negation(term: Term) -> Term:
    if term.op == "constant":
        return constant(not term.payload)
    if term.op == "Not" and term.args[0].is_boolean:
        return term.args[0]
    if term.op in ("and", "or"):
        return (any_of if term.op == "and" else all_of)(map(negation, term.args))
    return Term("Not", [term])


def all_of(terms: Iterable[Term]) -> Term:
    return _connective("and", terms, decisive=False)


def any_of(terms: Iterable[Term]) -> Term:
    return _connective("or", terms, decisive=True)


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "and" else () if term == TRUE_TERM else (term,)


def if_then_else(test: Term, yes: Term, no: Term) -> Term:
    """The truth of `yes if test else no`, with the conjuncts of both sides factored out."""
    if no == FALSE_TERM:
        return all_of([test, yes])
    if yes == FALSE_TERM:
        return all_of([negation(test), no])
    shared = set(conjuncts(yes)) & set(conjuncts(no))
    common = [part for part in conjuncts(yes) if part in shared]
    yes, no = (all_of(part for part in conjuncts(side) if part not in shared) for side in (yes, no))
    return all_of([*common, any_of([negation(test), yes]), any_of([test, no])])


def _connective(op: str, terms: Iterable[Term], *, decisive: bool) -> Term:
    parts: dict[Term, None] = {}
    for term in terms:
        if term.op != "constant":
            parts.update(dict.fromkeys(term.args if term.op == op else [term]))
        elif bool(term.payload) is decisive:
            return constant(decisive)
    if not parts:
        return constant(not decisive)
    first, *others = parts
    return first if first.is_boolean and not others else Term(op, list(parts))


def apply(op: str, *args: Term) -> Term:
    term = _rewrite_on_lists(op, args) or _rewrite_comparison(op, args)
    term = term or _rewrite_arithmetic(op, args) or Term(op, args)
    if term.op != "list" and term.args and all(arg.op == "constant" for arg in term.args):
        with contextlib.suppress(Exception):  # It is reported if a config ever gets this far.
            return constant(term.evaluate({}))
    return term


def _rewrite_on_lists(op: str, args: Sequence[Term]) -> Term | None:
    match op, args:
        case "In", [item, Term(op="set", args=[Term(op="list") as listed])]:
            return apply(op, item, listed)
        case "In", [item, Term(op="list", args=items)]:
            return any_of(apply("Eq", item, other) for other in items)
        case "item", [Term(op="list", args=items), Term(op="constant", payload=index)]:
            with contextlib.suppress(IndexError, TypeError, ValueError):
                return Term("list", items[index]) if isinstance(index, slice) else items[index]
        case "Eq", [Term(op="list", args=left), Term(op="list", args=right)]:
            same = (apply("Eq", *pair) for pair in zip(left, right, strict=True))
            return all_of(same) if len(left) == len(right) else FALSE_TERM
        case "len", [Term(op="list", args=items)]:
            return constant(len(items))
        case "prod", [Term(op="list", args=items)] if items:
            return functools.reduce(functools.partial(apply, "Mult"), items)
        case "sum", [Term(op="list", args=items)] if items:
            return Term(op, items)
        case "sum", _:
            return Term("total", args)
        case "min" | "max", [Term(op="list", args=items)] if len(items) > 1:
            return Term(op, items)
        case "all" | "any", [Term(op="list", args=items)]:
            return all_of(items) if op == "all" else any_of(items)
    return None


def _rewrite_comparison(op: str, args: Sequence[Term]) -> Term | None:
    match op, args:
        case "Not", [operand]:
            return negation(operand)
        case "NotEq" | "NotIn", _:
            return negation(apply(op.removeprefix("Not"), *args))
        case "Gt" | "GtE", [left, right]:
            return apply(op.replace("G", "L"), right, left)
        case ("Eq", [Term(op="len", args=[Term(op="set", args=[listed])]), count]) | (
            "Eq",
            [count, Term(op="len", args=[Term(op="set", args=[listed])])],
        ) if listed.op == "list" and count == constant(len(listed.args)):
            if all(item.is_integer_variable for item in listed.args):
                return Term("distinct", listed.args)
            return all_of(apply("NotEq", *pair) for pair in itertools.combinations(listed.args, 2))
        case "Eq", [left, right] if _is_rounding(left, right) or _is_rounding(right, left):
            quotient = left if left.op == "Div" else right
            return Term(op, [Term("Mod", quotient.args), constant(0)])
        case "BitAnd" | "BitOr", [left, right] if left.is_boolean and right.is_boolean:
            return all_of(args) if op == "BitAnd" else any_of(args)
    if op in COMPARISONS:
        return Term(op, [_as_integer(side) for side in args])
    return None


def _is_rounding(quotient: Term, rounded: Term) -> bool:
    """Whether the two are like `n / tile` and `n // tile`, of integers that fit a float."""
    if quotient.op != "Div" or not all(map(_is_small_integer, quotient.args)):
        return False
    if rounded.op in ("ceil", "floor", "int", "round") and rounded.args == (quotient,):
        return True
    return rounded.op == "FloorDiv" and rounded.args == quotient.args


def _is_small_integer(term: Term) -> bool:
    if term.is_integer_variable:
        return bool(magnitude(term.payload.domain.interval) < _EXACT_IN_A_FLOAT)
    return type(term.payload) is int and abs(term.payload) < _EXACT_IN_A_FLOAT


def _as_integer(term: Term) -> Term:
    """Turns a whole float into an integer: `1e6` compares as `1000000` does."""
    is_whole = term.op == "constant" and type(term.payload) is float and term.payload.is_integer()
    return constant(int(term.payload)) if is_whole else term


def _rewrite_arithmetic(op: str, args: Sequence[Term]) -> Term | None:
    match op, args:
        case "Add", [Term(op="Add", args=earlier), right]:
            return Term(op, [*earlier, right])
        case "Sub", [left, right]:
            return apply("Add", left, apply("USub", right))
        case "Mult", [left, right] if left == right and left.is_integer_variable:
            return Term("Pow", [left, constant(2)])
        case "LShift" | "RShift", [left, right]:
            scale = apply("Pow", constant(2), right)
            return apply("Mult" if op == "LShift" else "FloorDiv", left, scale)
        case "BitAnd", [left, Term(op="constant", payload=int(mask))]:
            if (mask > 1 and mask & (mask + 1) == 0) or (mask == 1 and left.is_integer_variable):
                return Term("Mod", [left, constant(mask + 1)])
        case "BitAnd", [left, right] if left.is_integer_variable:
            if right == apply("Sub", left, constant(1)):
                return Term("clear_lowest_bit", [left])
    return None
