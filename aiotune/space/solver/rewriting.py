"""Builds an operation's term out of the few operations that propagation understands.

A rewritten term has the value of the original wherever the original raises nothing.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence

from aiotune.space.solver.logic import NO, all_of, any_of, negation
from aiotune.space.solver.span import magnitude
from aiotune.space.solver.term import COMPARISONS, Term, constant

_EXACT_IN_A_FLOAT = 2**50


def apply(op: str, *args: Term) -> Term:
    term = _on_lists(op, args) or _comparison(op, args) or _arithmetic(op, args) or Term(op, args)
    if term.op != "list" and term.args and all(arg.op == "constant" for arg in term.args):
        with contextlib.suppress(Exception):  # It is reported if a config ever gets this far.
            return constant(term.evaluate({}))
    return term


def all_different(items: Sequence[Term]) -> Term:
    if all(item.is_integer_cell for item in items):
        return Term("distinct", items)
    return all_of(apply("NotEq", *pair) for pair in itertools.combinations(items, 2))


def _on_lists(op: str, args: Sequence[Term]) -> Term | None:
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
            return all_of(same) if len(left) == len(right) else NO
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


def _comparison(op: str, args: Sequence[Term]) -> Term | None:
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
            return all_different(listed.args)
        case "Eq", [left, right] if quotient := _rounded_from(left, right) or _rounded_from(
            right, left
        ):
            return Term(op, [Term("Mod", quotient.args), constant(0)])
        case "BitAnd" | "BitOr", [left, right] if left.is_boolean and right.is_boolean:
            return all_of(args) if op == "BitAnd" else any_of(args)
    if op in COMPARISONS:
        return Term(op, [_whole(side) for side in args])
    return None


def _rounded_from(quotient: Term, rounded: Term) -> Term | None:
    """`quotient`, if the two are as `n / tile` and `n // tile`, of integers that fit a float."""
    if quotient.op != "Div" or not all(map(_is_small_integer, quotient.args)):
        return None
    if rounded.op in ("ceil", "floor", "int", "round") and rounded.args == (quotient,):
        return quotient
    return quotient if rounded.op == "FloorDiv" and rounded.args == quotient.args else None


def _is_small_integer(term: Term) -> bool:
    if term.is_integer_cell:
        return bool(magnitude(term.payload.domain.span) < _EXACT_IN_A_FLOAT)
    return type(term.payload) is int and abs(term.payload) < _EXACT_IN_A_FLOAT


def _whole(term: Term) -> Term:
    """`1e6` compares as `1000000` does."""
    is_whole = term.op == "constant" and type(term.payload) is float and term.payload.is_integer()
    return constant(int(term.payload)) if is_whole else term


def _arithmetic(op: str, args: Sequence[Term]) -> Term | None:
    match op, args:
        case "Add", [Term(op="Add", args=earlier), right]:
            return Term(op, [*earlier, right])
        case "Sub", [left, right]:
            return apply("Add", left, apply("USub", right))
        case "Mult", [left, right] if left == right and left.is_integer_cell:
            return Term("Pow", [left, constant(2)])
        case "LShift" | "RShift", [left, right]:
            scale = apply("Pow", constant(2), right)
            return apply("Mult" if op == "LShift" else "FloorDiv", left, scale)
        case "BitAnd", [left, Term(op="constant", payload=int(mask))] if (
            mask > 1 and mask & (mask + 1) == 0
        ) or (mask == 1 and left.is_integer_cell):
            return Term("Mod", [left, constant(mask + 1)])
        case "BitAnd", [left, right] if left.is_integer_cell and right == apply(
            "Sub", left, constant(1)
        ):
            return Term("clear_lowest_bit", [left])
    return None
