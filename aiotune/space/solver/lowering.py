"""Turns constraints into terms."""

import ast
import contextlib
import itertools
from collections.abc import Iterable, Mapping
from random import Random
from typing import Any

from aiotune.space.constraint import Activation, Call, Constraint
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob
from aiotune.space.solver.layout import Layout
from aiotune.space.solver.logic import all_of, any_of, branch, conjuncts, negation
from aiotune.space.solver.rewriting import apply
from aiotune.space.solver.term import Term, TooLarge, constant
from aiotune.space.solver.tracing import Trace


class Translation:
    """Remembers layouts and rules, so that networks of the same constraints trace them once."""

    def __init__(self, knobs: Mapping[str, Knob]) -> None:
        self.layouts = {name: Layout(name, knob) for name, knob in knobs.items()}
        self._rules: dict[Constraint, list[Term]] = {}
        self.partial: dict[Constraint, Trace] = {}
        """The functions that have too many ways through them to be told by rules."""

    def rules(self, constraint: Constraint) -> list[Term]:
        """Terms that are all true wherever the constraint holds."""
        if constraint not in self._rules:
            self._rules[constraint] = []
            with contextlib.suppress(TooLarge):
                if isinstance(constraint, Activation):
                    self._rules[constraint] = self._activation_rules(constraint)
                else:
                    parts = conjuncts(self._test(constraint))
                    self._rules[constraint] = self._where_it_applies(constraint, parts)
        return self._rules[constraint]

    def random_ways(self, constraints: Iterable[Constraint], rng: Random) -> list[Term]:
        """Rules that hold along one way through each of the partly traced functions."""
        return [
            rule
            for one in constraints
            if one in self.partial
            for rule in self._where_it_applies(one, self.partial[one].random_way(rng))
        ]

    def _where_it_applies(self, constraint: Constraint, parts: Iterable[Term]) -> list[Term]:
        exempt = [negation(self.layouts[name].active) for name in constraint.guards]
        return [any_of([*exempt, part]) for part in parts]

    def _activation_rules(self, activation: Activation) -> list[Term]:
        active, conditions = self.layouts[activation.knob].active, activation.conditions
        parents = [self.layouts[name].active for one in conditions for name in one.guards]
        # A division by zero makes a condition false, where in a term it rules the point out.
        tests = [
            _opaque(one, self.layouts) if _may_divide_by_zero(one) else self._test(one)
            for one in conditions
        ]
        met = all_of([*parents, *tests])
        only_if = [any_of([negation(active), part]) for part in conjuncts(met)]
        return [*only_if, any_of([active, negation(met)])]

    def _test(self, constraint: Constraint) -> Term:
        """Whether the constraint holds, given that it applies."""
        test, opaque = constraint.test, _opaque(constraint, self.layouts)
        if isinstance(test, Call):
            trace = Trace(constraint, test, self.layouts, opaque)
            if trace.is_partial:
                self.partial[constraint] = trace
            return trace.term
        assert isinstance(test, Expression)
        try:
            return _truth(test.tree, self.layouts)
        except TooLarge:
            return opaque


def _may_divide_by_zero(constraint: Constraint) -> bool:
    return isinstance(constraint.test, Expression) and any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod | ast.Pow)
        and not (isinstance(node.right, ast.Constant) and node.right.value)
        for node in ast.walk(constraint.test.tree)
    )


def _opaque(constraint: Constraint, layouts: Mapping[str, Layout]) -> Term:
    """A term that can only be evaluated."""

    def holds(*values: Any) -> bool:
        return constraint.holds(dict(zip(constraint.names, values, strict=True)))

    def argument(name: str) -> Term:
        layout = layouts[name]
        if layout.switch is None or name in constraint.guards:
            return layout.value
        return Term("if", [layout.active, layout.value, constant(None)])

    return Term("call", [argument(name) for name in constraint.names], holds)


def _truth(node: ast.expr, layouts: Mapping[str, Layout]) -> Term:
    """For a node of which only the truth matters."""
    match node:
        case ast.BoolOp():
            parts = [_truth(part, layouts) for part in node.values]
            return any_of(parts) if isinstance(node.op, ast.Or) else all_of(parts)
        case ast.IfExp():
            return branch(*(_truth(part, layouts) for part in (node.test, node.body, node.orelse)))
    return all_of([_value(node, layouts)])


def _value(node: ast.expr, layouts: Mapping[str, Layout]) -> Term:
    def values(*nodes: ast.expr | None) -> list[Term]:
        return [_value(one, layouts) if one else constant(None) for one in nodes]

    match node:
        case ast.Constant():
            return constant(node.value)
        case ast.Name():
            return layouts[node.id].value
        case ast.List() | ast.Tuple():
            return Term("list", values(*node.elts))
        case ast.Set():
            return Term("set", [Term("list", values(*node.elts))])
        case ast.UnaryOp(op=ast.Not()):
            return negation(_truth(node.operand, layouts))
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
            return Term("if", [_truth(node.test, layouts), *values(node.body, node.orelse)])
        case ast.BoolOp():
            *earlier, result = values(*node.values)
            for part in reversed(earlier):
                sides = [part, result] if isinstance(node.op, ast.Or) else [result, part]
                result = Term("if", [part, *sides])
            return result
        case ast.Call(func=ast.Name(id=name)):
            return apply(name, *values(*node.args))
    raise AssertionError(f"Expression let {ast.unparse(node)} through.")
