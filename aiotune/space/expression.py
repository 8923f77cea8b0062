"""Python-like expressions over knobs, turned into closures without `eval`.

There are no attributes, loops or definitions, and each operator bounds the size of its result, so
an expression from a stranger's file can neither reach the interpreter nor run for long.
"""

import ast
import copy
import functools
import inspect
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from aiotune.core.errors import InputError, did_you_mean
from aiotune.space.entries import Entries
from aiotune.space.operations import FUNCTIONS, OPERATORS

MAX_LENGTH = 10_000
MAX_DEPTH = 100

_NO_BREAK_SPACE = re.compile(r"""('[^']*'|"[^"]*")|\xa0""")

Evaluator = Callable[[Mapping[str, Any]], Any]
FormulaLike = str | Callable[..., Any]


class TranslationError(Exception):
    """A part of an expression cannot be translated. The message says why."""


class Expression:
    """A parsed expression. Calling it with a config gives its value.

    >>> Expression("1 < a * b <= 6")({"a": 2, "b": 3})
    True
    """

    operators: ClassVar[Mapping[type[ast.AST], Callable[..., Any]]] = OPERATORS
    functions: ClassVar[Mapping[str, Callable[..., Any]]] = FUNCTIONS
    remedy = " For this, give a function instead."

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.names: list[str] = []
        self._reads = 0
        if len(text) > MAX_LENGTH:
            raise InputError(f"An expression is longer than {MAX_LENGTH:,} characters.")
        self.text = _NO_BREAK_SPACE.sub(lambda found: found[1] or " ", self.text)
        try:
            with warnings.catch_warnings(action="ignore"):
                # In brackets, an expression may run over several lines.
                tree = ast.parse(f"({self.text}\n)" if self.text else "", mode="eval")
            self.tree = tree.body
            self.evaluate = self._translate_whole(tree.body)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"Cannot read {self.text!r}: {self._explain(error)}") from None
        except (RecursionError, MemoryError):
            raise InputError(f"{self.text[:40]!r}... is nested too deeply.") from None
        except TranslationError as error:
            raise InputError(f"Cannot use {self.text!r}: {error}") from None

    def __call__(self, config: Mapping[str, Any]) -> Any:
        return self.evaluate(config)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text,)

    def _explain(self, error: Exception) -> str:
        if any(sign in self.text for sign in ("&&", "||")):
            return "expressions are written as in Python, with `and`, `or` and `not`."
        cause = str(getattr(error, "msg", error))
        return cause if cause.endswith("?") else f"{cause}."

    def _translate_whole(self, node: ast.expr) -> Evaluator:
        if isinstance(node, ast.Tuple):
            raise TranslationError("it holds several expressions. Join them with `and`.")
        return self._translate(node, 0)

    def _translate(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise TranslationError(f"it is nested more than {MAX_DEPTH} deep.")

        def inner(child: ast.expr) -> Evaluator:
            reads = self._reads
            evaluate = self._translate(child, depth + 1)
            is_constant = reads == self._reads
            return _fold_constant(evaluate) if is_constant and _may_be_huge(child) else evaluate

        operators, functions = self.operators, self.functions
        match node:
            case ast.Constant(value=int() | float() | str() | None):
                constant = node.value
                return lambda config: constant
            case ast.Name(id=name):
                self._reads += 1
                if name not in self.names:
                    self.names.append(name)
                return operator.itemgetter(name)
            case ast.Set(elts=items):
                listed, distinct = inner(ast.List(items)), functions.get("set", list)
                return lambda config: distinct(listed(config))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                # Both are lists, as the values of knobs are, so that `tile == (4, 8)` can be true.
                parts = [inner(item) for item in items]
                return lambda config: [part(config) for part in parts]
            case ast.UnaryOp():
                unary, operand = operators[type(node.op)], inner(node.operand)
                return lambda config: unary(operand(config))
            case ast.BinOp() if type(node.op) in operators:
                return _binary(operators[type(node.op)], inner(node.left), inner(node.right))
            case ast.Subscript():
                return _binary(operator.getitem, inner(node.value), inner(node.slice))
            case ast.Slice():
                ends = (node.lower, node.upper, node.step)
                bounds = [inner(end or ast.Constant(None)) for end in ends]
                return lambda config: slice(*[bound(config) for bound in bounds])
            case ast.BoolOp():
                return _boolean(isinstance(node.op, ast.Or), [inner(part) for part in node.values])
            case ast.Compare():
                tests = [operators[type(sign)] for sign in node.ops]
                return _chain(tests, [inner(side) for side in (node.left, *node.comparators)])
            case ast.IfExp():
                test, yes, no = inner(node.test), inner(node.body), inner(node.orelse)
                return lambda config: yes(config) if test(config) else no(config)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                if name not in functions:
                    raise TranslationError(
                        f"there is no function {name!r}.{did_you_mean(name, functions)} "
                        f"The functions are {', '.join(functions)}."
                    )
                function, arguments = functions[name], [inner(item) for item in node.args]
                return lambda config: function(*[argument(config) for argument in arguments])
        raise TranslationError(f"`{ast.unparse(node)}` is not allowed.{self.remedy}")


class BoundExpression(Expression):
    """An expression in which a workload's entries are constants, so that `names` lacks them.

    >>> BoundExpression(Expression("tile <= n"), {"n": 8}).names
    ['tile']
    """

    def __init__(self, unbound: Expression, entries: Mapping[str, Any]) -> None:
        """Nothing is parsed again, since a task may have thousands of workloads."""
        self.unbound, self._entries, self.text = unbound, entries, unbound.text
        self.names = [name for name in unbound.names if name not in entries]

    @functools.cached_property
    def tree(self) -> ast.expr:  # type: ignore[override]
        substituted: ast.expr = _Substitution(self._entries).visit(Expression(self.text).tree)
        return substituted

    def __call__(self, config: Mapping[str, Any]) -> Any:
        return self.unbound.evaluate({**config, **self._entries})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.unbound, self._entries)


class _Substitution(ast.NodeTransformer):
    """Replaces names by their values in a tree, which the solver reads."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _literal(self._values[node.id]) if node.id in self._values else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        return ast.Call(node.func, [*map(self.visit, node.args)], [])


def _literal(value: Any) -> ast.expr:
    return ast.List([*map(_literal, value)]) if isinstance(value, list) else ast.Constant(value)


def _may_be_huge(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(op=ast.Pow() | ast.LShift()) | ast.Call(func=ast.Name(id="pow" | "range")):
            return True
    return False


def _fold_constant(evaluate: Evaluator) -> Evaluator:
    """Evaluates a constant part in advance, so that one past a limit is refused at once."""
    try:
        value = evaluate({})
    except ValueError as error:
        raise TranslationError(f"{error}.") from None
    except (ArithmeticError, LookupError, TypeError):
        return evaluate
    return lambda config: value


def _binary(function: Callable[..., Any], left: Evaluator, right: Evaluator) -> Evaluator:
    return lambda config: function(left(config), right(config))


def _boolean(decisive: bool, parts: list[Evaluator]) -> Evaluator:
    def evaluate(config: Mapping[str, Any]) -> Any:
        for part in parts:
            value = part(config)
            if bool(value) is decisive:
                break
        return value

    return evaluate


def _chain(tests: list[Callable[..., Any]], sides: list[Evaluator]) -> Evaluator:
    if len(tests) == 1:
        return _binary(tests[0], *sides)

    def evaluate(config: Mapping[str, Any]) -> bool:
        left = sides[0](config)
        for test, side in zip(tests, sides[1:], strict=True):
            right = side(config)
            if not test(left, right):
                return False
            left = right
        return True

    return evaluate


class Formula:
    """A value computed from named ones, by an expression or by a function that names them."""

    entries: Mapping[str, Any] = {}
    """The entries that the formula names. With none it stays unset, as it would be hashed."""

    def __init__(self, given: FormulaLike, what: str) -> None:
        self.source: Expression | Callable[..., Any]
        if isinstance(given, str):
            self.source = expression = Expression(given)
            self.names, self.label = expression.names, expression.text
        elif callable(given):
            try:
                parameters = inspect.signature(given).parameters.values()
            except (TypeError, ValueError):
                raise InputError(f"{what}, {given!r}, does not name its parameters.") from None
            self.source = given
            self.names = [item.name for item in parameters if item.default is item.empty]
            title = getattr(given, "__name__", type(given).__name__).strip("<>")
            self.label = f"{title}({', '.join(self.names)})"
        else:
            raise InputError(f"{what} is an expression or a function, not {given!r}.")

    def bind(self, entries: Entries) -> "Formula":
        """This formula for one workload. A value that it is called with comes before an entry."""
        names = [*self.names, *self.entries]
        if not (named := {name: entries.values[name] for name in names if name in entries.values}):
            return self
        bound = copy.copy(self)
        bound.names, bound.entries = [name for name in names if name not in named], named
        return bound

    def __call__(self, values: Mapping[str, Any]) -> Any:
        if self.entries:
            values = {**self.entries, **values}
        if isinstance(self.source, Expression):
            return self.source(values)
        return self.source(**{name: values[name] for name in (*self.names, *self.entries)})
