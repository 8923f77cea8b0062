"""Learns what a function tests, by calling it with symbols once for each way through it.

A way that cannot be followed ends in a plain call of the function, so what came before it is kept.
"""

import contextlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, NoReturn

from aiotune.space.constraint import Call, Constraint
from aiotune.space.knobs import Permutation
from aiotune.space.propagation.layout import Layout, code_of
from aiotune.space.propagation.logic import NO, all_of, branch
from aiotune.space.propagation.rewriting import apply
from aiotune.space.propagation.stand_ins import can_tell_symbols, only_counts_sets, with_stand_ins
from aiotune.space.propagation.symbol import Symbol, term_of
from aiotune.space.propagation.symbol_lists import Order
from aiotune.space.propagation.term import Term, TooLarge, constant

_STEPS = 16_000
_STEPS_PER_VALUE = 4
_STEPS_PER_RUN = 20
_MAX_DECISIONS = 500
_MAX_ENUMERATED = 32
_MAX_PARTIAL_SIZE = 400
_SPOT_CHECKS = 24


class _Untraceable(BaseException):
    """Not an `Exception`, which the function might catch."""


@dataclass
class _Fork:
    """A place that a run reaches: a test with two ways on, or the result."""

    term: Term
    ways: dict[bool, "_Fork"] = field(default_factory=dict)


def trace(constraint: Constraint, call: Call, layouts: Mapping[str, Layout], opaque: Term) -> Term:
    """A term that is true where the function is. `opaque` is one that simply calls it."""
    if can_tell_symbols(call.function):
        return opaque
    tracer = _Tracer(constraint, call, layouts, opaque)
    term = tracer.explore()
    if term.size > _MAX_PARTIAL_SIZE and not tracer.complete:
        small = [part for part in term.args if term.op == "and" and part.size < _MAX_ENUMERATED]
        term = all_of([*small, opaque])
    return term if _agree(term, opaque) else opaque


class _Tracer:
    def __init__(
        self, constraint: Constraint, call: Call, layouts: Mapping[str, Layout], opaque: Term
    ) -> None:
        self._constraint, self._call, self._layouts = constraint, call, layouts
        self._opaque = opaque
        self._function = with_stand_ins(call.function, self._length)
        self._counts_sets = only_counts_sets(call.function)
        self._steps = _STEPS
        self._forks = [_Fork(opaque)]
        self._waiting: deque[tuple[bool, ...]] = deque([()])
        self.complete = True

    def explore(self) -> Term:
        while self._waiting and self._steps > 0:
            self._run(self._waiting.popleft())
        self.complete &= not self._waiting
        for fork in reversed(self._forks):  # Each was made before those that follow it.
            if fork.ways:
                try:
                    fork.term = branch(fork.term, fork.ways[True].term, fork.ways[False].term)
                except TooLarge:
                    fork.term, self.complete = self._opaque, False
        return self._forks[0].term

    def _run(self, script: tuple[bool, ...]) -> None:
        self._script, self._here, self._lost = script, self._forks[0], False
        self._decided: dict[Term, bool] = {}
        self._hashed: set[Term] = set()
        self._steps -= _STEPS_PER_RUN
        result: Term | None = None
        try:
            config = {name: self._argument(name) for name in self._constraint.names}
            result = term_of(verdict := self._call.pass_to(self._function, config))
            if result is None and verdict is not None:
                result = constant(bool(verdict))
        except ZeroDivisionError:
            result = NO
        except (_Untraceable, Exception):  # The real call reports an error, if it is a real one.
            result = None
        if result is None or self._lost or self._hashed or self._here.ways:
            self.complete = False
        else:
            self._here.term = all_of([result])

    def _argument(self, name: str) -> Any:
        layout = self._layouts[name]
        if name not in self._constraint.guards and not self.decide(layout.active):
            return None
        if isinstance(layout.inner, Permutation):
            if all(isinstance(item, str) for item in layout.inner.items):
                return Order(Symbol(item, self) for item in layout.value.args)
            return Order(map(self._item, layout.value.args))
        if layout.value.op == "list":
            return [self._item(item) for item in layout.value.args]
        return self._item(layout.value)

    def _item(self, term: Term) -> Any:
        cell = term.payload
        # `flag is True` cannot be recorded, so a knob that may be a bool is given its real values.
        few = cell.domain.codes[:_MAX_ENUMERATED]
        if cell.ordered and not any(isinstance(cell.value(code), bool) for code in few):
            return Symbol(term, self)
        return self.concrete(term)

    def build(self, op: str, *args: Term) -> Symbol:
        self._steps -= 1
        if self._steps < 0:
            self.give_up()
        try:
            return Symbol(apply(op, *args), self)
        except TooLarge:
            self.give_up()

    def decide(self, test: Term) -> bool:
        if test.op == "constant":
            return bool(test.payload)
        if test not in self._decided:
            depth, fork = len(self._decided), self._here
            if self._lost or self._hashed or depth >= _MAX_DECISIONS:
                self.give_up()
            if depth >= len(self._script):
                fork.term, fork.ways = test, {way: _Fork(self._opaque) for way in (True, False)}
                self._forks += fork.ways.values()
                self._waiting.append((*self._decided.values(), False))
            elif fork.term != test:
                self.give_up()
            self._decided[test] = depth >= len(self._script) or self._script[depth]
            self._here = fork.ways[self._decided[test]]
        return self._decided[test]

    def concrete(self, term: Term) -> Any:
        """Fork on the value of each cell in the term, if they have few."""
        if any(cell.domain.count > _MAX_ENUMERATED for cell in term.cells.values()):
            self.give_up()
        codes = {}
        for key, cell in term.cells.items():
            *others, codes[key] = cell.domain.codes
            self._steps -= _STEPS_PER_VALUE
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


def _agree(term: Term, opaque: Term) -> bool:
    """Catches a function that treats symbols otherwise than numbers, in ways that leave no sign."""
    rng = Random(0)
    for _ in range(_SPOT_CHECKS):
        domains = {key: cell.domain for key, cell in opaque.cells.items()}
        codes = {key: one.codes[rng.randrange(one.count)] for key, one in domains.items()}
        with contextlib.suppress(Exception):
            if bool(term.evaluate(codes)) != opaque.evaluate(codes):
                return False
    return True
