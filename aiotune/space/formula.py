"""A value worked out from named ones, by an expression or by a function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from aiotune.errors import InputError
from aiotune.space.expression import Expression

FormulaLike = str | Callable[..., Any]


class Formula:
    """A function gets the values that its parameters name."""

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
            self.names = [one.name for one in parameters if one.default is one.empty]
            title = getattr(given, "__name__", type(given).__name__).strip("<>")
            self.label = f"{title}({', '.join(self.names)})"
        else:
            raise InputError(f"{what} is an expression or a function, not {given!r}.")

    def __call__(self, values: Mapping[str, Any]) -> Any:
        if isinstance(self.source, Expression):
            return self.source(values)
        return self.source(**{name: values[name] for name in self.names})
