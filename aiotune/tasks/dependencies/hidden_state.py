"""The parts of functions, classes and wrappers that `ValueWalk` passes over.

Most values have none, and so keep the digest that version 0.1 gave them.
"""

import sys
import types
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from aiotune.process import triton_kernels
from aiotune.process.closure_vars import closure_of, globals_of
from aiotune.process.torch_compiled import compile_arguments
from aiotune.tasks.dependencies.value_walk import (
    is_library,
    is_users_function,
    is_users_module,
    is_wrapper,
)

_LOCATION = {"__name__", "__file__", "__cached__", "__path__", "__package__", "__spec__"}
_LOCATION |= {"__loader__", "__builtins__", "__doc__", "__annotations__"}
_CONTAINERS = (list, tuple, dict, types.MappingProxyType)
_BINDINGS = ("_cython_", "pybind11", "nanobind")
"""The modules that extensions' helper types claim. No file shows that these are libraries."""
_MAX_DEPTH = 3


def hidden_state(value: Any, walked: Container[object]) -> Sequence[object]:
    kind = type(value)
    if compile_arguments(value):
        return []
    if isinstance(value, types.FunctionType):
        # A decorator made with `wrapt` passes for the function that it wraps.
        proxied = [] if kind is types.FunctionType else [getattr(value, "_self_wrapper", None)]
        return [*proxied, *_of_function(value, walked)]
    if isinstance(value, type):
        if value.__module__ in ("types", "abc") and _is_made_at_run_time(value):
            return sorted(item for item in vars(value).items() if item[0] != "_abc_impl")
        return [kind] if not is_library(value.__module__) and _is_users(kind) else []
    if isinstance(value, property):
        return [*filter(None, [value.fdel]), *([kind, _attributes(value)] * _is_users(kind))]
    if triton_kernels.is_definition(value):
        return triton_kernels.hidden_parts(value)
    if is_wrapper(value):
        return list(_of_wrapper(value, walked))
    if kind.__name__ == "MaskedArray":
        return [value.mask]
    if issubclass(kind, weakref.ref):
        return list(_users_within(value(), walked))
    if hasattr(kind, "__array_finalize__") and _is_users(kind):
        return [kind, _attributes(value)]
    return []


def members_of(module: types.ModuleType) -> list[tuple[str, object]]:
    return sorted(item for item in vars(module).items() if item[0] not in _LOCATION)


def _of_function(function: types.FunctionType, walked: Container[object]) -> Iterator[object]:
    attributes = _attributes(function)
    if is_users_function(function):
        yield from attributes.items()
        if any(name[:2] == "__" for name in function.__code__.co_names):
            used = globals_of(function).items()
            yield from (item for item in used if item[0][:2] == "__" and item[0] not in _LOCATION)
        return
    home = function.__globals__["__name__"].partition(".")[0]
    if home in ("aiotune", "attr"):  # The methods that attrs makes only repeat a class's fields.
        return
    cells = {name: cell for name, cell in closure_of(function).items() if not callable(cell)}
    is_local = "<locals>" in function.__qualname__ and home not in sys.stdlib_module_names
    made_for_user = is_local or not is_library(function.__module__)
    for name, held in (cells | attributes).items():
        if made_for_user and (_is_data(held) or (name in attributes and not callable(held))):
            yield name, held
        else:
            yield from _users_within(held, walked)


def _of_wrapper(wrapper: Any, walked: Container[object]) -> Iterator[object]:
    attributes = _attributes(wrapper)
    if type(wrapper).__module__ == "functools" or _is_users(type(wrapper)):
        yield from (item for item in attributes.items() if item[1] is not wrapper.__wrapped__)
        return
    yield from _users_within(attributes, walked)
    if getattr(wrapper, "_can_compile", True) is False:  # Numba was given the signatures.
        yield sorted(map(str, wrapper.signatures))


def _attributes(value: object) -> dict[str, Any]:
    """Without those that `functools` sets."""
    items = getattr(value, "__dict__", {}).items()
    return {name: held for name, held in items if name[:2] != "__" and name != "cache_parameters"}


def _users_within(value: Any, walked: Container[object], depth: int = 0) -> Iterator[object]:
    """What the user has put into a library's registry, without the library's own state."""
    if type(value) not in _CONTAINERS:
        yield from [value] if _is_users(value) and value not in walked else []
    elif depth < _MAX_DEPTH:
        items = value.items() if isinstance(value, Mapping) else ((None, item) for item in value)
        for key, item in list(items):
            yield from ((key, found) for found in _users_within(item, walked, depth + 1))


def _is_users(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    module: object = kind.__module__
    ours = isinstance(module, str) and not is_library(module) and not module.startswith(_BINDINGS)
    return ours or is_users_function(value) or is_users_module(value)


def _is_data(value: Any) -> bool:
    return type(value).__name__ == "ndarray" or (type(value) in _CONTAINERS and len(value) > 0)


def _is_made_at_run_time(kind: type) -> bool:
    """`make_dataclass` and `ABCMeta(...)` give their own module as that of the class."""
    return getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind
