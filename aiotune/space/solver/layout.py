"""How each kind of knob is laid out in cells."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from aiotune.space.knobs import Conditional, Knob, Listed, Permutation, Split, Stepped, divisors
from aiotune.space.solver.domain import Cell, Domain
from aiotune.space.solver.logic import YES, any_of
from aiotune.space.solver.rewriting import apply
from aiotune.space.solver.term import Term, constant, variable

_MAX_PARTS_APART = 64


class Layout:
    """A knob as cells. Each position is exactly one choice of codes that passes `rules`."""

    def __init__(self, name: str, knob: Knob) -> None:
        self.knob = knob
        self.inner = inner = knob.inner if isinstance(knob, Conditional) else knob
        self.rules: list[Term] = []
        self.types: set[type] = {int}
        """Of the cells' values."""
        self.width = 0
        """The length of the values, if the knob lists nothing but equally long lists of numbers."""
        self._ranks: dict[int, int] = {}
        if isinstance(inner, Split) and inner.parts <= _MAX_PARTS_APART:
            domain = Domain(divisors(inner.n))
            self.parts = [Cell(f"{name}#{at}", domain) for at in range(inner.parts)]
            self.value = Term("list", [variable(cell) for cell in self.parts])
            self.rules.append(apply("Eq", apply("prod", self.value), constant(inner.n)))
        elif isinstance(inner, Permutation):
            item = self._whole(name, inner.items)
            self.parts = [replace(item, key=f"{name}#{at}") for at in range(inner.items.size)]
            self.value = Term("list", [variable(cell) for cell in self.parts])
            self.rules.append(Term("distinct", [code_of(cell) for cell in self.parts]))
        else:
            self.parts = [self._whole(name, inner)]
            self.value = variable(self.parts[0])
        self.switch = Cell(f"{name}#active", Domain(range(2))) if inner is not knob else None
        self.active = YES
        if self.switch:
            self.active = apply("Eq", variable(self.switch), constant(1))
            # Cells that nothing reads rest at one value, or a config would be found many times.
            for cell, code in zip(self.parts, self._part_codes(0), strict=True):
                self.rules.append(any_of([self.active, apply("Eq", code_of(cell), constant(code))]))

    @property
    def cells(self) -> list[Cell]:
        return [self.switch, *self.parts] if self.switch else self.parts

    def position(self, codes: Mapping[str, int]) -> int | None:
        if self.switch and not codes[self.switch.key]:
            return 0
        return self.knob.position(self.value.evaluate(codes))

    def codes(self, position: int) -> dict[str, int]:
        if self.switch:
            codes = [min(position, 1), *self._part_codes(max(position - 1, 0))]
        else:
            codes = self._part_codes(position)
        return {cell.key: code for cell, code in zip(self.cells, codes, strict=True)}

    def _part_codes(self, position: int) -> list[int]:
        value = self.inner.value(position)
        if self.parts[0].decode is None:
            return value if self.value.op == "list" else [value]
        positions = [position]
        if isinstance(self.inner, Permutation):
            positions = [self.inner.items.position(item) or 0 for item in value]
        return [self._ranks.get(one, one) for one in positions]

    def _whole(self, name: str, knob: Knob) -> Cell:
        key = f"{name}#"
        if isinstance(knob, Stepped):
            return Cell(key, Domain(knob.values if knob.values.step > 0 else knob.values[::-1]))
        values: list[Any] = list(knob) if isinstance(knob, Listed) else [None]
        self.types, self.width = set(map(type, values)), _width(values)
        if self.types == {int}:
            return Cell(key, Domain(sorted(values)))
        if not self.types <= {bool, int, float}:
            return Cell(key, Domain(range(knob.size)), knob.value, ordered=False)
        rising = sorted(range(knob.size), key=values.__getitem__)
        self._ranks = {position: rank for rank, position in enumerate(rising)}
        return Cell(key, Domain(range(knob.size)), sorted(values).__getitem__)


def _width(values: list[Any]) -> int:
    if all(type(value) is list and len(value) == len(values[0]) for value in values):
        return len(values[0]) * all(type(item) in (int, float) for row in values for item in row)
    return 0


def code_of(cell: Cell) -> Term:
    """The cell's code in place of its value."""
    return variable(Cell(cell.key, cell.domain) if cell.decode else cell)
