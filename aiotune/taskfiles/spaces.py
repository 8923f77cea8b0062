"""Knobs, expressions over them, and compiler flags, as both kinds of file write them."""

import ast
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from aiotune.errors import did_you_mean
from aiotune.space.constraint import Constraint
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob, as_knob
from aiotune.space.space import MAX_CONSTRAINTS, MAX_KNOBS, Space
from aiotune.taskfiles.entry import Document, Entry

_FOLDER_FLAG = re.compile(r"(-I|-L|-isystem|-iquote|-include|--include-path=)(.*)")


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

    class Substitution(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            node.args = [self.visit(argument) for argument in node.args]
            return node

        def visit_Name(self, node: ast.Name) -> ast.AST:
            if node.id not in constants:
                return node
            spelt = f"({constants[node.id]!r})"
            entry.document.meter.spend(len(spelt))
            return ast.Name(spelt)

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
    for flag in flags:
        found = _FOLDER_FLAG.fullmatch(flag)
        option, spelt = found.groups() if found else ("", flag)
        path = document.locate(spelt)
        if spelt and os.path.exists(path) and path != type(path)(spelt).absolute():
            flag = f"{option}{path}"
        anchored.append(flag)
    return anchored
