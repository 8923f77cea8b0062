"""Finds which part of an object cannot be pickled."""

import ctypes
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from aiotune.process.closure_vars import closure_of, globals_of

_MAX_DEPTH = 12
_USERS_ATTRIBUTES = ("args", "reference", "constraints")


def find_culprit(
    value: object, error: Exception, dumps: Callable[[object], bytes]
) -> tuple[str, Exception]:
    """Follow whichever part fails, down to the smallest. Returns the way there, and its error."""
    steps: list[str] = []
    trail = [value]
    while len(trail) < _MAX_DEPTH:
        for step, part in _parts(trail[-1]):
            if any(part is visited for visited in trail):
                continue
            try:
                dumps(part)
            except Exception as failure:
                steps += [step] if step else []
                trail.append(part)
                error = failure
                break
        else:
            break
    kind = type(trail[-1])
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return f"{' > '.join(steps) or 'it'} (a {name})", error


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        title = value.__name__.strip("<>")
        yield from ((f"{title}'s variable `{key}`", one) for key, one in closure_of(value).items())
        yield from ((f"{title}'s global `{key}`", one) for key, one in globals_of(value).items())
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from ((f"a default argument of {title}", part) for part in defaults)
    elif isinstance(value, types.MethodType):
        yield f"the object of method `{value.__name__}`", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("", part) for part in (value.func, *value.args, value.keywords))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"item {at}", part) for at, part in enumerate(value))
    elif not isinstance(value, ctypes.CDLL | type | types.ModuleType):
        ours = type(value).__module__.startswith("aiotune.")
        for name, part in getattr(value, "__dict__", {}).items():
            yield (f"`{name}`" if not ours or name in _USERS_ATTRIBUTES else ""), part
