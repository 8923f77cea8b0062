"""Checks on the functions that users hand to a task."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from aiotune.core.errors import InputError


def name_of(function: object) -> str:
    if not callable(function):
        raise InputError(f"The first argument must be the function to tune, not {function!r}.")
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def require_parameters(
    function: Callable[..., Any], what: str, positional: int | None, knobs: Iterable[str] = ()
) -> None:
    """Refuse a function that cannot take so many arguments (None: unknown) and these knobs."""
    try:
        # A decorator may supply arguments itself, so only the outermost signature counts.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    keywords = dict.fromkeys(knobs)
    try:
        signature.bind_partial(**keywords)
        if positional is not None:
            signature.bind(*[None] * positional, **keywords)
    except TypeError as error:
        parts = [f"{positional} argument(s)"] if positional else []
        parts += [f"the knobs {', '.join(keywords)}"] if keywords else []
        raise InputError(
            f"{what} is called with {' and '.join(parts) or 'no arguments'}, but its parameters "
            f"are ({', '.join(signature.parameters)}): {error}."
        ) from None
