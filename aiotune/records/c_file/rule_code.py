"""Writes a `Rule` as a C function that takes a workload's entries, and gives its variant."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aiotune.core.errors import InputError
from aiotune.records.c_file.constraint_code import Term, constraint_code, helpers_for, literal
from aiotune.records.dispatch_rule import (
    Feature,
    Leaf,
    Rule,
    TreeSplit,
    Workload,
    flatten,
    is_number,
)

_SHARE = """\
static inline double aiotune_{kind}(long long size, long long tile) {{
    return size > 0 ? (double)({rest}) / (double)size : 0;
}}
"""
_RESTS = {"remainder": "size % tile", "padding": "(tile - size % tile) % tile"}


class RuleWriter:
    def __init__(self, rule: Rule, variables: Mapping[str, bool], example: Workload) -> None:
        """`variables` has the flattened entries that it takes, and whether each is a float.

        Any other entry is always as it is in `example`.
        """
        self._rule, self._example, self._fixed = rule, example, flatten(example)
        self._terms = {
            entry: Term(f"aiotune_entry_{at}", is_float)
            for at, (entry, is_float) in enumerate(variables.items())
        }
        self._leaves: dict[Leaf, int] = {}

    @property
    def parameters(self) -> str:
        kinds = {True: "double", False: "long long"}
        return ", ".join(f"{kinds[x.is_float]} {x.code}" for x in self._terms.values()) or "void"

    def write(self, name: str) -> str:
        """The function `name`, after its helpers. It returns -1 where no variant is valid."""
        rule, count = self._rule, len(self._rule.configs)
        trees = "".join(self._tree(tree, at) for at, tree in enumerate(rule.trees))
        rows = "".join(f"    {{{', '.join(map(str, leaf))}}},\n" for leaf in self._leaves)
        table = f"static const int aiotune_penalties[][{count}] = {{\n{rows}}};\n" if rows else ""
        choices = "".join(map(self._choice, range(count)))
        exact = [(flatten(workload), variant) for workload, variant in rule.exact]
        body = "".join(
            [
                "int aiotune_best = -1, aiotune_least = 0, aiotune_sum;\n",
                "int aiotune_failed = 0, *const failed = &aiotune_failed;\n",
                *(f"const int *aiotune_leaf_{at};\n" for at in range(len(rule.trees))),
                "(void)failed;\n",
                *(f"(void){term.code};\n" for term in self._terms.values()),
                *self._exact(exact, [*self._terms]),
                trees,
                choices,
                "return aiotune_best;\n",
            ]
        )
        parts = [helpers_for(choices) if rule.constraints else "", table]
        parts += [_SHARE.format(kind=k, rest=rest) for k, rest in _RESTS.items() if k in trees]
        function = f"int {name}({self.parameters}) {{\n{_indented(body)}}}\n"
        return "\n".join([*filter(None, parts), function])

    def _exact(
        self, cases: Sequence[tuple[Workload, int | None]], entries: list[str]
    ) -> Iterator[str]:
        """Nested `switch` statements, of which a compiler makes tables and binary searches."""
        if cases and not entries:
            yield f"return {-1 if cases[0][1] is None else cases[0][1]};\n"
        elif cases:
            term, groups = self._terms[entries[0]], dict[float, list[Any]]()
            for case in cases:
                groups.setdefault(case[0][entries[0]], []).append(case)
            yield "" if term.is_float else f"switch ({term.code}) {{\n"
            for value, group in sorted(groups.items()):
                inner = _indented("".join(self._exact(group, entries[1:])))
                if term.is_float:
                    yield f"if ({term.code} == {literal(float(value))}) {{\n{inner}}}\n"
                else:
                    ending = "    break;\n" if entries[1:] else ""
                    yield f"case {literal(value)}:\n{inner}{ending}"
            yield "" if term.is_float else "}\n"

    def _tree(self, node: TreeSplit | Leaf, index: int) -> str:
        if not isinstance(node, TreeSplit):
            row = self._leaves.setdefault(node, len(self._leaves))
            return f"aiotune_leaf_{index} = aiotune_penalties[{row}];\n"
        if self._terms.keys().isdisjoint(node.feature.entries):
            is_low = node.feature(self._fixed) <= node.threshold
            return self._tree(node.low if is_low else node.high, index)
        low, high = (_indented(self._tree(side, index)) for side in (node.low, node.high))
        test = f"{self._feature(node.feature)} <= {literal(float(node.threshold))}"
        return f"if ({test}) {{\n{low}}} else {{\n{high}}}\n"

    def _feature(self, feature: Feature) -> str:
        if feature.kind == "product":
            return " * ".join(
                f"(double){self._terms[entry].code}"
                if entry in self._terms
                else literal(Feature("product", (entry,))(self._fixed))
                for entry in feature.entries
            )
        term, operand = self._terms[feature.entries[0]], feature.operand
        if feature.kind == "equals":
            is_comparable = is_number(operand) or isinstance(operand, bool)
            return f"(double)({term.code} == {literal(operand)})" if is_comparable else "0.0"
        if not term.is_float:
            return f"aiotune_{feature.kind}({term.code}, {operand})"
        rest = f"__builtin_fmod({term.code}, {operand})"
        if feature.kind == "padding":
            rest = f"__builtin_fmod({operand} - {rest}, {operand})"
        return f"({term.code} > 0 ? {rest} / {term.code} : 0)"

    def _choice(self, variant: int) -> str:
        """A variant's constraints are tested only if it would otherwise take the lead."""
        rule = self._rule
        if rule.constraints is None:
            raise InputError(
                "a constraint that names a workload's entries is a function that could not be "
                "recorded. Write it as a string, such as 'MR <= m'."
            )
        values = {key: self._value(key, value) for key, value in self._example.items()}
        tests = [constraint_code(text, values | rule.configs[variant]) for text in rule.constraints]
        tests = [test for test in tests if test != "1"]
        total = " + ".join(f"aiotune_leaf_{at}[{variant}]" for at in range(len(rule.trees)))
        conditions = ["(aiotune_best < 0 || aiotune_sum < aiotune_least)", *tests]
        condition = "\n    && ".join([*conditions, "!aiotune_failed"] if tests else conditions)
        reset = "aiotune_failed = 0;\n" if tests else ""
        return (
            f"aiotune_sum = {total or 0};\n{reset}if ({condition}) {{\n"
            f"    aiotune_best = {variant};\n    aiotune_least = aiotune_sum;\n}}\n"
        )

    def _value(self, name: str, value: Any) -> Any:
        """An entry of the example, with a `Term` in place of each number that varies."""
        if isinstance(value, list):
            return [self._value(f"{name}[{at}]", item) for at, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: self._value(f"{name}[{key!r}]", item) for key, item in value.items()}
        if (term := self._terms.get(name)) is None:
            return value
        return term if term.is_float else Term(f"(aiotune_int){term.code}")


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")
