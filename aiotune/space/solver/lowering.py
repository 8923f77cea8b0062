"""Lowers constraints to rules: an expression by its syntax, a function by symbolic execution."""

import ast
import contextlib
import itertools
from collections.abc import Iterable, Mapping
from random import Random
from typing import Any

from aiotune.space.constraint import Activation, Call, Constraint
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob
from aiotune.space.solver.encoding import KnobEncoding
from aiotune.space.solver.symbolic_execution import PathExecutor, SymbolicExecution
from aiotune.space.solver.term import (
    Term,
    TermTooLarge,
    all_of,
    any_of,
    apply,
    conjuncts,
    constant,
    if_then_else,
    negation,
)


class Lowering:
    """Caches encodings and rules, so that networks with the same constraints lower them once."""

    def __init__(self, knobs: Mapping[str, Knob]) -> None:
        self.encodings = {name: KnobEncoding(name, knob) for name, knob in knobs.items()}
        self._rules: dict[Constraint, list[Term]] = {}
        self._partly_explored: dict[Constraint, SymbolicExecution] = {}
        """The functions that have too many paths for their rules to describe them."""

    def rules(self, constraint: Constraint) -> list[Term]:
        """Terms that are all true wherever the constraint holds."""
        if constraint not in self._rules:
            self._rules[constraint] = []
            with contextlib.suppress(TermTooLarge):
                if isinstance(constraint, Activation):
                    self._rules[constraint] = self._activation_rules(constraint)
                else:
                    parts = conjuncts(self._lower(constraint))
                    self._rules[constraint] = self._where_it_applies(constraint, parts)
        return self._rules[constraint]

    def random_path_rules(self, constraints: Iterable[Constraint], rng: Random) -> list[Term]:
        """The conditions of one random path through each partly explored function."""
        rules = []
        for constraint in constraints:
            if execution := self._partly_explored.get(constraint):
                rules += self._where_it_applies(constraint, execution.random_path(rng))
        return rules

    def _where_it_applies(self, constraint: Constraint, parts: Iterable[Term]) -> list[Term]:
        exempt = [negation(self.encodings[name].active) for name in constraint.guards]
        return [any_of([*exempt, part]) for part in parts]

    def _activation_rules(self, activation: Activation) -> list[Term]:
        active, conditions = self.encodings[activation.knob].active, activation.conditions
        parents = [self.encodings[name].active for test in conditions for name in test.guards]
        # A division by zero makes a condition false, where in a term it rules the point out.
        tests = [
            _opaque(test, self.encodings) if _may_divide_by_zero(test) else self._lower(test)
            for test in conditions
        ]
        met = all_of([*parents, *tests])
        only_if = [any_of([negation(active), part]) for part in conjuncts(met)]
        return [*only_if, any_of([active, negation(met)])]

    def _lower(self, constraint: Constraint) -> Term:
        """A term for whether the constraint holds, given that it applies."""
        test, opaque = constraint.test, _opaque(constraint, self.encodings)
        if isinstance(test, Call):
            execution = SymbolicExecution(PathExecutor(constraint, test, self.encodings), opaque)
            if execution.is_partial:
                self._partly_explored[constraint] = execution
            return execution.term
        assert isinstance(test, Expression)
        try:
            return _lower_truth(test.tree, self.encodings)
        except TermTooLarge:
            return opaque


def _may_divide_by_zero(constraint: Constraint) -> bool:
    return isinstance(constraint.test, Expression) and any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod | ast.Pow)
        and not (isinstance(node.right, ast.Constant) and node.right.value)
        for node in ast.walk(constraint.test.tree)
    )


def _opaque(constraint: Constraint, encodings: Mapping[str, KnobEncoding]) -> Term:
    """A term that calls the constraint. It can be evaluated, but not reasoned about."""

    def holds(*values: Any) -> bool:
        return constraint.holds(dict(zip(constraint.names, values, strict=True)))

    def argument(name: str) -> Term:
        encoding = encodings[name]
        if encoding.active_flag is None or name in constraint.guards:
            return encoding.value
        return Term("if", [encoding.active, encoding.value, constant(None)])

    return Term("call", [argument(name) for name in constraint.names], holds)


def _lower_truth(node: ast.expr, encodings: Mapping[str, KnobEncoding]) -> Term:
    """Lowers a node of which only the truth matters."""
    match node:
        case ast.BoolOp():
            parts = [_lower_truth(part, encodings) for part in node.values]
            return any_of(parts) if isinstance(node.op, ast.Or) else all_of(parts)
        case ast.IfExp():
            operands = node.test, node.body, node.orelse
            return if_then_else(*(_lower_truth(part, encodings) for part in operands))
    return all_of([_lower_value(node, encodings)])


def _lower_value(node: ast.expr, encodings: Mapping[str, KnobEncoding]) -> Term:
    def values(*nodes: ast.expr | None) -> list[Term]:
        return [_lower_value(part, encodings) if part else constant(None) for part in nodes]

    match node:
        case ast.Constant():
            return constant(node.value)
        case ast.Name():
            return encodings[node.id].value
        case ast.List() | ast.Tuple():
            return Term("list", values(*node.elts))
        case ast.Set():
            return Term("set", [Term("list", values(*node.elts))])
        case ast.UnaryOp(op=ast.Not()):
            return negation(_lower_truth(node.operand, encodings))
        case ast.UnaryOp():
            return apply(type(node.op).__name__, *values(node.operand))
        case ast.BinOp():
            return apply(type(node.op).__name__, *values(node.left, node.right))
        case ast.Subscript():
            return apply("item", *values(node.value, node.slice))
        case ast.Slice():
            return apply("slice", *values(node.lower, node.upper, node.step))
        case ast.Compare():
            pairs = itertools.pairwise(values(node.left, *node.comparators))
            signs = (type(sign).__name__ for sign in node.ops)
            return all_of(apply(sign, *pair) for sign, pair in zip(signs, pairs, strict=True))
        case ast.IfExp():
            return Term("if", [_lower_truth(node.test, encodings), *values(node.body, node.orelse)])
        case ast.BoolOp():
            *earlier, result = values(*node.values)
            for part in reversed(earlier):
                sides = [part, result] if isinstance(node.op, ast.Or) else [result, part]
                result = Term("if", [part, *sides])
            return result
        case ast.Call(func=ast.Name(id=name)):
            return apply(name, *values(*node.args))
    raise AssertionError(f"Expression let {ast.unparse(node)} through.")
