"""What the readers of TOML and T1 share: their result, and how they read a space."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiotune.core.errors import InputError
from aiotune.space.constraint import Constraint
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob, as_knob
from aiotune.space.space import MAX_CONSTRAINTS, MAX_KNOBS, Space, require_known
from aiotune.tasks.files.located_value import LocatedValue
from aiotune.tasks.task import Task


@dataclass(frozen=True)
class TaskFile:
    tasks: list[Task]
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `tune`, and fields of `Timing`."""
    notes: list[str] = field(default_factory=list)
    """What the file asks for and does not get."""
    unsupported_reason: InputError | None = None
    """Why its tasks can be listed, but not tuned."""


def read_knob(name: str, values: LocatedValue, constants: Mapping[str, Any]) -> Knob:
    found = values.evaluate(constants)
    with values.locate_errors():
        return as_knob(name, found)


def make_space(
    whole: LocatedValue,
    knobs: Mapping[str, Knob],
    rules: Sequence[LocatedValue],
    constants: Mapping[str, Any],
    entries: Collection[str] = (),
) -> Space:
    """`constants` are written into the constraints. `entries` stay there, as names."""
    if len(knobs) > MAX_KNOBS or len(rules) > MAX_CONSTRAINTS:
        raise whole.error(
            f"a space has at most {MAX_KNOBS} knobs and {MAX_CONSTRAINTS} constraints."
        )
    constants = {name: value for name, value in constants.items() if name not in knobs}
    texts = [with_constants(rule, constants) for rule in rules]
    for rule, text in zip(rules, texts, strict=True):
        with rule.locate_errors():
            Constraint(text, knobs).require_known(knobs, entries)
    with whole.locate_errors():
        space = Space(knobs, texts)
        require_known(space, entries)
    return space


def with_constants(entry: LocatedValue, constants: Mapping[str, Any]) -> str:
    """An expression over knobs, with the values of `constants` written into it."""
    with entry.locate_errors():
        expression = Expression(re.sub(r"\bmath\.(?=\w+\()", "", entry.text()))
    if not constants.keys() & expression.names:
        return expression.text

    def literal(value: Any) -> ast.AST:
        entry.document.budget.spend(len(text := repr(value)))
        return ast.Name(f"({text})" if text.startswith("-") else text)

    class Substitution(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            node.args = [self.visit(argument) for argument in node.args]
            return node

        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            match node:
                case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int(index))):
                    if isinstance(items := constants.get(name), list) and index < len(items):
                        return literal(items[index])
            return self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> ast.AST:
            return literal(constants[node.id]) if node.id in constants else node

    try:
        return ast.unparse(Substitution().visit(expression.tree))
    except ValueError as error:
        raise entry.error(f"{error}.") from None
