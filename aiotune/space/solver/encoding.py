"""Encodes a knob as variables: one for each item of a split or permutation, otherwise one in all.

A conditional knob has one more, which says whether it is active.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from aiotune.space.knobs import Conditional, Knob, Listed, Permutation, Split, Stepped, divisors
from aiotune.space.solver.domain import Domain, Variable
from aiotune.space.solver.term import TRUE_TERM, Term, any_of, apply, constant, variable

_MAX_SPLIT_VARIABLES = 64  # A split into more parts is one opaque variable.


class KnobEncoding:
    """A knob's variables. Each position is exactly one choice of codes that passes `rules`."""

    def __init__(self, name: str, knob: Knob) -> None:
        self.knob = knob
        self.inner = inner = knob.inner if isinstance(knob, Conditional) else knob
        self.rules: list[Term] = []
        self.types: set[type] = {int}
        """The types of the variables' values."""
        self.width = 0
        """The length of the values, if the knob lists nothing but equally long lists of numbers."""
        self._ranks: dict[int, int] = {}
        if isinstance(inner, Split) and inner.parts <= _MAX_SPLIT_VARIABLES:
            domain = Domain(divisors(inner.n))
            self.parts = [Variable(f"{name}#{at}", domain) for at in range(inner.parts)]
            self.value = Term("list", [variable(var) for var in self.parts])
            self.rules.append(apply("Eq", apply("prod", self.value), constant(inner.n)))
        elif isinstance(inner, Permutation):
            item = self._single_variable(name, inner.items)
            self.parts = [replace(item, key=f"{name}#{at}") for at in range(inner.items.size)]
            self.value = Term("list", [variable(var) for var in self.parts])
            self.rules.append(Term("distinct", [code_of(var) for var in self.parts]))
        else:
            self.parts = [self._single_variable(name, inner)]
            self.value = variable(self.parts[0])
        self.active_flag: Variable | None = None
        self.active = TRUE_TERM
        if isinstance(knob, Conditional):
            self.active_flag = Variable(f"{name}#active", Domain(range(2)))
            self.active = apply("Eq", variable(self.active_flag), constant(1))
            # An inactive knob's variables are pinned, or a config would be found many times.
            for var, code in zip(self.parts, self._part_codes(0), strict=True):
                self.rules.append(any_of([self.active, apply("Eq", code_of(var), constant(code))]))
        self.variables = [self.active_flag, *self.parts] if self.active_flag else self.parts

    def position(self, codes: Mapping[str, int]) -> int | None:
        if self.active_flag and not codes[self.active_flag.key]:
            return 0
        return self.knob.position(self.value.evaluate(codes))

    def codes(self, position: int) -> dict[str, int]:
        if self.active_flag:
            codes = [min(position, 1), *self._part_codes(max(position - 1, 0))]
        else:
            codes = self._part_codes(position)
        return {var.key: code for var, code in zip(self.variables, codes, strict=True)}

    def _part_codes(self, position: int) -> list[int]:
        value = self.inner.value(position)
        if self.parts[0].decode is None:
            return value if self.value.op == "list" else [value]
        positions = [position]
        if isinstance(self.inner, Permutation):
            positions = [self.inner.items.position(item) or 0 for item in value]
        return [self._ranks.get(at, at) for at in positions]

    def _single_variable(self, name: str, knob: Knob) -> Variable:
        key = f"{name}#"
        if isinstance(knob, Stepped):
            return Variable(key, Domain(knob.values if knob.values.step > 0 else knob.values[::-1]))
        other = 0.0 if knob.continuous else None  # It stands for the type of unlisted values.
        values: list[Any] = list(knob) if isinstance(knob, Listed) else [other]
        self.types, self.width = set(map(type, values)), _width(values)
        if self.types == {int}:
            return Variable(key, Domain(sorted(values)))
        if knob.continuous or not self.types <= {bool, int, float}:
            return Variable(key, Domain(range(knob.size)), knob.value, ordered=knob.continuous)
        by_value = sorted(range(knob.size), key=values.__getitem__)
        self._ranks = {position: rank for rank, position in enumerate(by_value)}
        return Variable(key, Domain(range(knob.size)), sorted(values).__getitem__)


def _width(values: list[Any]) -> int:
    if not all(type(value) is list and len(value) == len(values[0]) for value in values):
        return 0
    numeric = all(type(item) in (int, float) for row in values for item in row)
    return len(values[0]) if numeric else 0


def code_of(var: Variable) -> Term:
    """A term for the variable's code, in place of its value."""
    return variable(Variable(var.key, var.domain) if var.decode else var)
