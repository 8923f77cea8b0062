"""Expressions that make values, such as a knob's: they may loop, so their steps are counted.

Every part is charged the size of its result, and no operation does much more work than the size of
its operands. So the steps bound both time and memory.
"""

import ast
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from aiotune.core.errors import InputError, did_you_mean
from aiotune.space import continuous, knobs
from aiotune.space.expression import Evaluator, Expression, TranslationError
from aiotune.space.operations import FUNCTIONS, OPERATORS, multiply, short_range

MAX_STEPS = 300_000


class StepBudget:
    """The steps that are left to all the expressions of one file."""

    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _too_long()

    def charge_for(self, value: Any) -> Any:
        if isinstance(value, list):
            self.spend(1)
            for item in value:
                self.charge_for(item)
        elif isinstance(value, int):
            self.spend(1 + value.bit_length() // 64)
        elif isinstance(value, range):
            words = 1 + max(abs(value.start), abs(value.stop)).bit_length() // 64
            self.spend((1 + len(value)) * words)
        elif isinstance(value, str):
            self.spend(1 + len(value))
        elif isinstance(value, dict):
            self.charge_for([*value.values()])
        elif isinstance(value, knobs.Knob):
            self.spend(value.size)
            for item in value:
                self.charge_for(item)
                self.spend(len(item) ** 2 // 8 if isinstance(item, list) else 0)
        else:
            self.spend(1)
        return value


def _too_long() -> ValueError:
    return ValueError(f"a file's expressions may take {MAX_STEPS:,} steps in all")


def _repeat(left: Any, right: Any) -> Any:
    items, times = (left, right) if isinstance(left, list) else (right, left)
    if not (isinstance(items, list) and isinstance(times, int)):
        return multiply(left, right)
    if len(items) * times > MAX_STEPS:
        raise _too_long()
    return items * times


def _distinct(values: Any) -> list[Any]:
    return list({repr(value): value for value in values}.values())


class ValueExpression(Expression):
    """An expression that may also hold comprehensions, ranges and the helpers that make knobs.

    >>> ValueExpression("[1] + [2**i for i in range(n) if i > 1]", StepBudget()).value({"n": 4})
    [1, 4, 8]
    """

    operators: ClassVar = OPERATORS | {ast.Mult: _repeat}
    functions: ClassVar[Mapping[str, Callable[..., Any]]] = FUNCTIONS | {
        "bool": bool,
        "divisors": knobs.divisors,
        "list": list,
        "log_uniform": continuous.log_uniform,
        "permutation": knobs.permutation,
        "pow2": knobs.pow2,
        "range": functools.partial(short_range, knobs.MAX_LISTED_VALUES),
        "reversed": lambda values: list(values)[::-1],
        "set": _distinct,
        "sorted": sorted,
        "split": knobs.split,
        "str": lambda value: str(value),
        "tuple": list,
        "uniform": continuous.uniform,
    }
    remedy = ""

    def __init__(self, text: str, budget: StepBudget) -> None:
        self._budget = budget
        super().__init__(text)

    def value(self, names: Mapping[str, Any]) -> Any:
        try:
            return self(names)
        except KeyError as error:
            name = str(error.args[0])
            cause = f"{name!r} stands for nothing here.{did_you_mean(name, names)}"
        except (ArithmeticError, IndexError, RecursionError, TypeError, ValueError) as error:
            cause = f"{str(error).rstrip('.')}."
        shown = self.text if len(self.text) <= 80 else f"{self.text[:77]}..."
        raise InputError(f"Cannot work out {shown!r}: {cause}")

    def _translate_whole(self, node: ast.expr) -> Evaluator:
        evaluate, charge_for = self._translate_uncharged(node, 0), self._budget.charge_for

        def whole(names: Mapping[str, Any]) -> Any:
            value = evaluate(names)  # As a knob, these are never listed.
            return value if isinstance(value, range | knobs.Knob) else charge_for(value)

        return whole

    def _translate(self, node: ast.expr, depth: int) -> Evaluator:
        evaluate, charge_for = self._translate_uncharged(node, depth), self._budget.charge_for
        return lambda names: charge_for(evaluate(names))

    def _translate_uncharged(self, node: ast.expr, depth: int) -> Evaluator:
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.SetComp):
            return self._comprehension(node, depth + 1)
        match node:
            case ast.Call(
                func=ast.Name(id="uniform" | "log_uniform" as name),
                keywords=[ast.keyword(arg="integer", value=flag)],
            ):
                integer, *bounds = (self._translate(part, depth + 1) for part in (flag, *node.args))
                make = self.functions[name]
                return lambda names: make(*(at(names) for at in bounds), integer=integer(names))
        evaluate = super()._translate(node, depth)
        match node:
            case ast.Call(func=ast.Name(id="divisors" | "split")):

                def factorise(names: Mapping[str, Any]) -> Any:
                    values = evaluate(names)
                    number = values[-1] if isinstance(values, list) else values.n
                    self._budget.spend(10 * math.isqrt(math.isqrt(number)))  # Pollard's rho's cost.
                    return values

                return factorise
        return evaluate

    def _comprehension(
        self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp, depth: int
    ) -> Evaluator:
        loops = [
            (
                _targets(loop),
                self._translate(loop.iter, depth + at),
                [self._translate(test, depth + at) for test in loop.ifs],
            )
            for at, loop in enumerate(node.generators)
        ]
        item = self._translate(node.elt, depth + len(loops))

        def items(names: dict[str, Any], level: int) -> Iterator[Any]:
            targets, values, tests = loops[level]
            for value in values(names):
                if isinstance(targets, str):
                    names[targets] = value
                else:
                    names.update(zip(targets, value, strict=True))
                if all(test(names) for test in tests):
                    yield from items(names, level + 1) if level + 1 < len(loops) else [item(names)]

        def evaluate(names: Mapping[str, Any]) -> list[Any]:
            self._budget.spend(len(names) // 16)
            found = items(dict(names), 0)
            return _distinct(found) if isinstance(node, ast.SetComp) else list(found)

        return evaluate


def _targets(loop: ast.comprehension) -> str | list[str]:
    if isinstance(loop.target, ast.Name) and not loop.is_async:
        return loop.target.id
    parts = getattr(loop.target, "elts", [None])
    if loop.is_async or not all(isinstance(part, ast.Name) for part in parts):
        raise TranslationError("a loop takes `for name in`, or `for name, name in`.")
    return [part.id for part in parts]
