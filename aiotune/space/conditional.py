"""Knobs that exist only for some values of other knobs."""

from collections.abc import Callable, Iterable
from typing import Any

from aiotune.errors import InputError
from aiotune.space.knobs import Knob, as_knob

Condition = str | Callable[..., Any]


class Conditional(Knob):
    """Position 0 is None, for an inactive knob. The values of `inner` follow."""

    def __init__(self, conditions: tuple[Condition, ...], inner: Knob) -> None:
        self.conditions = conditions
        self.inner = inner
        self.size = inner.size + 1

    def value(self, position: int) -> Any:
        return self.inner.value(position - 1) if position else None

    def position(self, value: Any) -> int | None:
        if value is None:
            return 0
        position = self.inner.position(value)
        return None if position is None else position + 1

    def near(self, position: int) -> list[int]:
        if not position:
            return super().near(position)
        return [near + 1 for near in self.inner.near(position - 1)]

    def __repr__(self) -> str:
        text = repr(self.inner)
        for condition in reversed(self.conditions):
            text = f"when({condition!r}, {text})"
        return text


def when(condition: Condition, values: Iterable[Any]) -> Knob:
    """A knob that takes one of `values` where `condition` holds, and is None elsewhere.

    >>> from aiotune import Space
    >>> space = Space({"algo": ["direct", "tiled"], "tile": when("algo == 'tiled'", [8, 16])})
    >>> [tuple(config.values()) for config in space]
    [('direct', None), ('tiled', 8), ('tiled', 16)]
    """
    if not isinstance(condition, str) and not callable(condition):
        raise InputError(
            "when takes a condition first: a string, such as \"algo == 'tiled'\", or a function, "
            f"not {condition!r}."
        )
    call = f"when({getattr(condition, '__name__', condition)}, ...)"
    inner = as_knob(call, values)
    if isinstance(inner, Conditional):
        return Conditional((condition, *inner.conditions), inner.inner)
    if None in inner:
        raise InputError(
            f"{call} lists None, which stands for an inactive knob. Use another value."
        )
    return Conditional((condition,), inner)
