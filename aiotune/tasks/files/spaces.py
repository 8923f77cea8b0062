"""Knobs, expressions over them, and compiler flags, as both kinds of file write them."""

import ast
import os
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from aiotune.core.errors import did_you_mean
from aiotune.space.constraint import Constraint
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob, as_knob
from aiotune.space.space import MAX_CONSTRAINTS, MAX_KNOBS, Space
from aiotune.tasks.files.located_value import Document, Entry

_FOLDER_FLAGS = ("-I", "-L", "-isystem", "-iquote", "--include-path=")
_FOLDER_FLAG = re.compile(f"({'|'.join(_FOLDER_FLAGS)})(.*)")


def read_knob(name: str, values: Entry, constants: Mapping[str, Any]) -> Knob:
    found = values.computed(constants)
    with values.blame():
        return as_knob(name, found)


def make_space(
    whole: Entry, knobs: Mapping[str, Knob], rules: Sequence[Entry], constants: Mapping[str, Any]
) -> Space:
    if len(knobs) > MAX_KNOBS or len(rules) > MAX_CONSTRAINTS:
        raise whole.error(
            f"a space has at most {MAX_KNOBS} knobs and {MAX_CONSTRAINTS} constraints."
        )
    constants = {name: value for name, value in constants.items() if name not in knobs}
    texts = [with_constants(rule, constants) for rule in rules]
    for rule, text in zip(rules, texts, strict=True):
        with rule.blame():
            Constraint(text, knobs)
    with whole.blame():
        return Space(knobs, texts)


def with_constants(entry: Entry, constants: Mapping[str, Any]) -> str:
    """An expression over knobs, with the values of `constants` written into it."""
    with entry.blame():
        expression = Expression(re.sub(r"\bmath\.(?=\w+\()", "", entry.text()))
    if not constants.keys() & expression.names:
        return expression.text

    def literal(value: Any) -> ast.AST:
        entry.document.meter.spend(len(spelt := repr(value)))
        return ast.Name(f"({spelt})" if spelt.startswith("-") else spelt)

    class Substitution(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            node.args = [self.visit(argument) for argument in node.args]
            return node

        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            match node:
                case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int(at))):
                    if isinstance(items := constants.get(name), list) and at < len(items):
                        return literal(items[at])
            return self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> ast.AST:
            return literal(constants[node.id]) if node.id in constants else node

    try:
        return ast.unparse(Substitution().visit(expression.tree))
    except ValueError as error:
        raise entry.error(f"{error}.") from None


def require_names(entry: Entry, expression: Expression, known: Collection[str]) -> None:
    for name in (name for name in expression.names if name not in known):
        hint = did_you_mean(name, known) or f" It may use {', '.join(known) or 'no names'}."
        raise entry.error(f"{entry.label} uses {name!r}, which stands for nothing here.{hint}")


def anchor_flags(flags: Sequence[str], document: Document) -> list[str]:
    """Paths in flags count from the file's folder, but compilers run in the current one."""
    anchored = []
    for before, flag in pairwise(["", *flags]):
        found = _FOLDER_FLAG.fullmatch(flag)
        option, spelt = found.groups() if found else ("", flag)
        path = document.locate(spelt)
        exists = os.path.exists if option or before in _FOLDER_FLAGS else os.path.isfile
        if spelt and exists(path) and path != Path(spelt).absolute():
            flag = f"{option}{path}"
        anchored.append(flag)
    return anchored
