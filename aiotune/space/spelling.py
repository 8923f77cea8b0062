"""Writes the constraints that name a workload's entries as expressions, which records can hold.

A dispatcher tests them where the user's functions are not to be had: in another process, or in C.
A function is lowered by the solver, with its entries as further knobs, and its term is printed.
"""

import ast
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical
from aiotune.space.constraint import Activation, Constraint
from aiotune.space.entries import Entries
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob, as_knob
from aiotune.space.operations import FUNCTIONS
from aiotune.space.solver.encoding import KnobEncoding
from aiotune.space.solver.lowering import Lowering
from aiotune.space.solver.term import Term, all_of
from aiotune.space.space import Space

Workloads = Sequence[Mapping[str, Any]]

_SYMBOLIC_VALUES = 64  # The solver treats a knob with this many values as a symbol.
_SPOT_CHECKS = 200
_SIGNS = {"Add": "+", "sum": "+", "Mult": "*", "Div": "/", "FloorDiv": "//", "Mod": "%"}
_SIGNS |= {"Pow": "**", "BitAnd": "&", "BitOr": "|", "BitXor": "^", "Lt": "<", "LtE": "<="}
_SIGNS |= {"Eq": "==", "In": "in"}
_PREFIXES = {"Not": "not ", "USub": "-", "UAdd": "+", "Invert": "~"}


class _Unspellable(Exception):
    """No expression is known to say the same."""


def spell_constraints(space: Space, workloads: Workloads) -> tuple[str, ...] | None:
    """None if a constraint has no such form. `space` is bound to a workload like `workloads`."""
    try:
        texts = [_spell(rule, space.knobs, workloads) for rule in space.constraints if rule.entries]
        return tuple(ast.unparse(Expression(text).tree) for text in texts)
    except (_Unspellable, InputError):
        return None


def _spell(constraint: Constraint, knobs: Mapping[str, Knob], workloads: Workloads) -> str:
    if isinstance(constraint, Activation):
        parts = [f"{name} is not None" for test in constraint.conditions for name in test.guards]
        parts += [f"({_spell(test, knobs, workloads)})" for test in constraint.conditions]
        candidates = iter([f"({constraint.knob} is None) == (not ({' and '.join(parts)}))"])
    elif isinstance(constraint.given, str):
        exemptions = [f"{name} is None or " for name in constraint.guards]
        return f"{''.join(exemptions)}({constraint.given}\n)"
    else:
        candidates = _spell_function(constraint, knobs, workloads)
    for text in candidates:
        if _agrees(text, constraint, knobs, workloads):
            return text
    raise _Unspellable


def _spell_function(
    constraint: Constraint, knobs: Mapping[str, Knob], workloads: Workloads
) -> Iterator[str]:
    """Yield forms of a function: first for any text in an entry, then for the tuned texts alone."""
    seen = {
        name: [*{canonical(workload[name]): workload[name] for workload in workloads}.values()]
        for name in constraint.entries
    }
    for any_text in (True, False):
        entries = {name: _as_knob(name, values, any_text) for name, values in seen.items()}
        lowering = Lowering(every := {name: knobs[name] for name in constraint.names} | entries)
        printer = _Printer(lowering.encodings)
        with contextlib.suppress(_Unspellable):
            text = printer.text(all_of(lowering.rules(Constraint(constraint.given, every))))
            # Of an entry that was tried value by value, nothing is known at other values.
            single = {name for name, knob in entries.items() if knob.size == 1} - printer.symbolic
            tried = [name for name in entries if name in printer.enumerated | single]
            limits = [f"{name} in {[*entries[name]]!r} and " for name in tried]
            yield "".join([*limits, text])


def _as_knob(name: str, values: list[Any], any_text: bool) -> Knob:
    types = set(map(type, values))
    if types == {bool}:
        return as_knob(name, [False, True])
    if types == {int}:
        return as_knob(name, range(min(values), max(values) + _SYMBOLIC_VALUES))
    if types == {str} and any_text:
        longest = max(values, key=len)
        return as_knob(name, [*values, *(f"{longest}{at}" for at in range(_SYMBOLIC_VALUES))])
    return as_knob(name, values)


def _agrees(
    text: str, constraint: Constraint, knobs: Mapping[str, Knob], workloads: Workloads
) -> bool:
    """Spot-checks an expression against the constraint itself, on the tuned workloads."""
    rng, spelt = Random(0), Constraint(text, knobs)
    if not {*spelt.unbound} <= constraint.entries.keys():
        return False
    spelt.guards = []  # The text must say for itself when it applies.
    for _ in range(_SPOT_CHECKS):
        workload = rng.choice(workloads)
        config = {
            name: knobs[name].value(rng.randrange(knobs[name].size)) for name in constraint.names
        }
        entries = Entries({name: workload[name] for name in constraint.entries}, overrides=True)
        if constraint.bind(knobs, entries).holds(config) != spelt.holds(
            {**config, **entries.values}
        ):
            return False
    return True


class _Printer:
    """Prints the solver's terms as expressions over the names of knobs."""

    def __init__(self, encodings: Mapping[str, KnobEncoding]) -> None:
        self._encodings = encodings
        self.enumerated: set[str] = set()
        """The names that the function's paths were followed for one value at a time."""
        self.symbolic: set[str] = set()
        """The names that were printed in place of their values."""

    def text(self, term: Term) -> str:
        match term:
            case Term(op="constant"):
                return f"({term.payload!r})"
            case Term(op="variable"):
                return self._value_of(term)
            case Term(op="Eq", args=[Term(op="variable") as left, Term(op="constant") as right]):
                if (test := self._test_of_code(left, right.payload)) is not None:
                    return test
            case Term(op="and" | "or"):
                return f"({f' {term.op} '.join(map(self._truth, term.args))})"
        parts = [*map(self.text, term.args)]
        if term.op in _SIGNS:
            return f"({f' {_SIGNS[term.op]} '.join(parts)})"
        if term.op in _PREFIXES:
            return f"({_PREFIXES[term.op]}{parts[0]})"
        if term.op in FUNCTIONS:
            return f"{term.op}({', '.join(parts)})"
        match term.op:
            case "list":
                return f"[{', '.join(parts)}]"
            case "item":
                return f"{parts[0]}[{parts[1]}]"
            case "if":
                return f"({parts[1]} if {parts[0]} else {parts[2]})"
            case "clear_lowest_bit":
                return f"({parts[0]} & ({parts[0]} - 1))"
        raise _Unspellable

    def _truth(self, term: Term) -> str:
        return self.text(term) if term.is_boolean else f"(not not {self.text(term)})"

    def _value_of(self, term: Term) -> str:
        name, _, part = term.payload.key.rpartition("#")
        if term.payload.decode is not self._decoder(term) or part == "active":
            raise _Unspellable  # It stands for a code, and not for a value.
        self.symbolic.add(name)
        return f"{name}[{part}]" if part else name

    def _test_of_code(self, variable: Term, code: Any) -> str | None:
        """A test of the value that a code stands for, or None if the variable is the value."""
        name, _, part = variable.payload.key.rpartition("#")
        if part == "active":
            return f"({name} is not None)"
        if variable.payload.decode is not None or (decode := self._decoder(variable)) is None:
            return None
        if self._encodings[name].types != {bool}:
            self.enumerated.add(name)
        return f"({f'{name}[{part}]' if part else name} == {decode(code)!r})"

    def _decoder(self, variable: Term) -> Any:
        return self._encodings[variable.payload.key.rpartition("#")[0]].parts[0].decode
