"""One call of a function with symbols, which takes one way through it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from aiotune.space.constraint import Call, Constraint
from aiotune.space.knobs import Permutation
from aiotune.space.solver.layout import Layout, code_of
from aiotune.space.solver.logic import NO, all_of
from aiotune.space.solver.rewriting import apply
from aiotune.space.solver.stand_ins import only_counts_sets, with_stand_ins
from aiotune.space.solver.symbol import Symbol, term_of
from aiotune.space.solver.symbol_lists import Order
from aiotune.space.solver.term import Term, TooLarge, constant

_STEPS_PER_RUN = 20
_STEPS_PER_VALUE = 4
_MAX_STEPS = 4000
_MAX_DECISIONS = 500
_MAX_ENUMERATED = 32


class _Untraceable(BaseException):
    """Not an `Exception`, which the function might catch."""


class Runner:
    def __init__(self, constraint: Constraint, call: Call, layouts: Mapping[str, Layout]) -> None:
        self._constraint, self._call, self._layouts = constraint, call, layouts
        self._function = with_stand_ins(call.function, self._length)
        self._counts_sets = only_counts_sets(call.function)
        sizes = (layouts[name].knob.size for name in constraint.names if str in layouts[name].types)
        self._many_strings = math.prod(sizes) > _MAX_ENUMERATED
        self.steps = 0
        """The effort of the last run."""
        self.decided: dict[Term, bool] = {}
        """The tests that the last run met, in order, and the way that it took at each."""

    def run(self, script: Sequence[bool], improvise: Callable[[], bool]) -> Term | None:
        """Whether the function is true at the end of this way. None if it cannot be followed."""
        self._script, self._improvise, self._lost = script, improvise, False
        self._hashed: set[Term] = set()
        self.decided, self.steps = {}, _STEPS_PER_RUN
        try:
            config = {name: self._argument(name) for name in self._constraint.names}
            if (verdict := self._call.pass_to(self._function, config)) is None:
                return None
            result = all_of([term_of(verdict) or constant(bool(verdict))])
        except ZeroDivisionError:
            result = NO
        except (_Untraceable, Exception):  # The real call reports an error, if it is a real one.
            return None
        return None if self._lost or self._hashed else result

    def _argument(self, name: str) -> Any:
        layout = self._layouts[name]
        if name not in self._constraint.guards and not self.decide(layout.active):
            return None
        if isinstance(layout.inner, Permutation):
            return Order(self._item(item, layout) for item in layout.value.args)
        if layout.value.op == "list":
            return [self._item(item, layout) for item in layout.value.args]
        if layout.width:
            return [self.build("item", layout.value, constant(at)) for at in range(layout.width)]
        return self._item(layout.value, layout)

    def _item(self, term: Term, layout: Layout) -> Any:
        """`flag is True` leaves no record, so whatever is not a plain number gets real values."""
        if layout.types <= {int, float} or (layout.types == {str} and self._many_strings):
            return Symbol(term, self)
        return self.concrete(term)

    def build(self, op: str, *args: Term) -> Symbol:
        self.steps += 1
        if self.steps > _MAX_STEPS:
            self.give_up()
        try:
            return Symbol(apply(op, *args), self)
        except TooLarge:
            self.give_up()

    def decide(self, test: Term) -> bool:
        if test.op == "constant":
            return bool(test.payload)
        if test not in self.decided:
            depth = len(self.decided)
            if self._lost or self._hashed or depth >= _MAX_DECISIONS:
                self.give_up()
            scripted = depth < len(self._script)
            self.decided[test] = self._script[depth] if scripted else self._improvise()
        return self.decided[test]

    def concrete(self, term: Term) -> Any:
        """Fork on the value of each cell in the term, if they have few."""
        if any(cell.domain.count > _MAX_ENUMERATED for cell in term.cells.values()):
            self.give_up()
        codes = {}
        for key, cell in term.cells.items():
            *others, codes[key] = cell.domain.codes
            self.steps += _STEPS_PER_VALUE
            for code in others:
                if self.decide(self.build("Eq", code_of(cell), constant(code)).term):
                    codes[key] = code
                    break
        return term.evaluate(codes)

    def hash_of(self, term: Term) -> int:
        if not self._counts_sets:
            return hash(self.concrete(term))
        # The set now keeps equal values apart. That is harmless only if `len` takes it next.
        self._hashed.add(term)
        return hash(term)

    def give_up(self) -> NoReturn:
        self._lost = True
        raise _Untraceable

    def _length(self, items: Any) -> Any:
        if type(items) not in (set, frozenset) or all(type(one) is not Symbol for one in items):
            return len(items)
        terms = [term_of(item) or self.give_up() for item in items]
        self._hashed.difference_update(terms)
        terms.sort(key=lambda term: list(term.cells))
        return self.build("len", Term("set", [Term("list", terms)]))
