"""Finds out whether a function can reach clean-up code: a `finally`, `except` or `with` block."""

import contextlib
import dis
import functools
import importlib.util
import os
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from aiotune.process.closure_vars import closure_of, codes_in, globals_of
from aiotune.process.environment import is_installed
from aiotune.process.trees import GRACE_SECONDS

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_VALUES = 20_000  # Past so many, a function is taken to have clean-up code.
_PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None)))


def grace_for(functions: Iterable[object]) -> int:
    """The seconds to allow these functions before a kill: none if they have nothing to clean up.

    A worker that is stuck in C cannot be asked, so the answer must be known before the call. Of
    installed packages, only those that define one of `functions` are searched.
    """
    waiting, seen = [*functions], dict[int, object]()
    packages = {_package_of(function) for function in waiting}
    while waiting and len(seen) < _MAX_VALUES:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            if isinstance(value, FunctionType) and _is_users(value, packages):
                if any(map(_may_clean_up, codes_in(value.__code__))):
                    return GRACE_SECONDS
                waiting += globals_of(value).values()
            waiting += (part for part in _parts(value, packages) if type(part) not in _PLAIN)
    return GRACE_SECONDS if waiting else 0


@functools.lru_cache(maxsize=4096)  # Each of a task's workloads asks about the same code.
def _may_clean_up(code: CodeType) -> bool:
    """A module of the user's that is imported on the way has not been seen, and so may."""
    return any(
        instruction.opname == "PUSH_EXC_INFO"
        or (instruction.opname == "IMPORT_NAME" and _is_users_module(instruction.argval))
        for instruction in dis.get_instructions(code)
    )


def _is_users_module(name: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name.partition(".")[0]):
            file = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
            return os.path.isabs(file) and _is_users_file(file)
    return True


def _is_users_file(file: str) -> bool:
    return not (file.startswith((_OURS, "<frozen")) or is_installed(file))


def _is_users(function: FunctionType, packages: set[str]) -> bool:
    file = function.__code__.co_filename
    return _is_users_file(file) or (
        _package_of(function) in packages and not file.startswith(_OURS)
    )


def _package_of(function: Any) -> str:
    """The top package of a function, which may be in a `partial` or in a wrapper of aiotune's."""
    if isinstance(function, functools.partial):
        return _package_of(function.func)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    is_wrapper = package == "aiotune" and hasattr(function, "function")
    return _package_of(function.function) if is_wrapper else package


def _parts(value: Any, packages: set[str]) -> Iterator[object]:
    """The values through which more code may be reached."""
    if isinstance(value, FunctionType):
        yield from (*closure_of(value).values(), value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, dict | list | tuple | set | frozenset):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, type):
        # Our wrappers hold the user's functions, but their methods lead to none.
        kinds = (kind for kind in value.__mro__[:-1] if _package_of(kind) != "aiotune")
        methods = (part for kind in kinds for part in vars(kind).values())
        wrappers = FunctionType, staticmethod, classmethod, property
        yield from (method for method in methods if isinstance(method, wrappers))
    else:
        attributes = {}
        with contextlib.suppress(AttributeError):  # A lazy object must not be made to load.
            attributes = object.__getattribute__(value, "__dict__")
        if not isinstance(value, ModuleType):
            yield from (type(value), attributes)
        elif file := attributes.get("__file__"):
            is_searched = str(attributes.get("__name__")).partition(".")[0] in packages - {
                "aiotune"
            }
            if is_searched or _is_users_file(file):
                yield from (part for name, part in attributes.items() if not name.startswith("__"))
