"""Digests of code and data that are the same in every process.

Pickle bytes are not: they change with object identity, hash seeds and file paths. So values are
walked. The user's own functions count by their bytecode and all that they refer to; installed
libraries count by name and version, and aiotune's own code by its `released_name`.
"""

import copyreg
import hashlib
import platform
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, cast

from aiotune.process.closure_vars import closure_of, codes_in, globals_of
from aiotune.process.environment import is_installed
from aiotune.tasks.released_names import released_name

_ATOMS = (type(None), bool, int, float, complex, str, range, slice, type(...))
_IGNORED = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "_abc_impl"}


def digest(value: object) -> str:
    sha = hashlib.sha256()
    # Holds each value as well, so that its id is not given to another meanwhile.
    seen: dict[int, tuple[int, object]] = {}
    stack = [iter([value])]
    while stack:
        for item in stack[-1]:
            if type(item) in _ATOMS:
                text = hex(item) if type(item) is int else repr(item)
                sha.update(f"{text};".encode(errors="backslashreplace"))
            elif isinstance(item, bytes | bytearray | memoryview):
                sha.update(b"bytes %d;" % len(item))
                sha.update(item)
            elif id(item) in seen:
                sha.update(b"again %d;" % seen[id(item)][0])
            else:
                # Whether two equal tuples are one object is an accident of how code was loaded.
                if not isinstance(item, tuple | frozenset | types.CodeType):
                    seen[id(item)] = len(seen), item
                sha.update(b"(")
                stack.append(iter(_parts(item)))
                break
        else:
            sha.update(b")")
            stack.pop()
    return sha.hexdigest()[:16]


def python_version() -> str:
    return f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}"


def _parts(value: Any) -> Iterable[object]:
    """The parts of a value that decide how it behaves. Records depend on their order."""
    if type(value) in (tuple, list):
        return cast(Iterable[object], value)
    if type(value) in (set, frozenset):
        return sorted(map(digest, value))
    if type(value) is dict or isinstance(value, types.MappingProxyType):
        return value.items()
    if isinstance(value, types.ModuleType):
        return value.__name__, _version(value.__name__)
    if isinstance(value, types.CodeType):
        code = value.co_code, value.co_exceptiontable, value.co_consts
        return *code, value.co_names, value.co_varnames
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        if _is_library(value.__module__):
            return _library_name(value.__module__, value.__qualname__)
        members = sorted(item for item in vars(value).items() if item[0] not in _IGNORED)
        return value.__name__, value.__bases__, members
    return _object_parts(value)


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    cells = list(closure_of(function).values())
    if _is_library(function.__globals__.get("__name__")):
        module = function.__globals__["__name__"]
        # It may wrap a function of the user's, or hold the numbers that it was made with.
        captured = [cell for cell in cells if callable(cell) or type(cell) in _ATOMS]
        yield *_library_name(module, function.__qualname__), captured
        return
    # Dunder globals, such as `__file__`, say where code lives and not what it does.
    used = {key: value for key, value in globals_of(function).items() if not key.startswith("__")}
    yield function.__code__, function.__defaults__, function.__kwdefaults__, cells, used
    modules = [value for value in (*cells, *used.values()) if _is_users_module(value)]
    names = sorted({name for code in codes_in(function.__code__) for name in code.co_names})
    for module in modules:  # Grows as submodules are met, for `package.module.function`.
        members = [(name, vars(module)[name]) for name in names if name in vars(module)]
        modules += [sub for _, sub in members if _is_users_module(sub) and sub not in modules]
        yield members


def _object_parts(value: Any) -> Iterable[object]:
    kind = type(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.hasobject:
            return value.shape, value.tolist()
        content = numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8)
        return str(value.dtype), value.shape, value.flags.f_contiguous, memoryview(content)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if callable(value) and hasattr(kind, "__get__") and hasattr(value, "__wrapped__"):
        # Numba's and `functools.cache`'s wrappers also hold caches, which change nothing.
        options = getattr(value, "targetoptions", {})
        return kind, value.__wrapped__, sorted(options.items())
    if isinstance(value, classmethod):
        return (value.__func__,)
    if kind.__module__.startswith("torch") and hasattr(kind, "detach"):
        # A tensor's pickle holds the address of its storage.
        return kind, str(value.dtype), value.detach().cpu().double().numpy()
    try:
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return (kind,)
    if isinstance(reduced, str):
        return kind, reduced
    return kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5])


def _is_users_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not _is_library(value.__name__)


def _is_library(module: str | None) -> bool:
    top = str(module).partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    if top == "aiotune" or (file is None and top in sys.stdlib_module_names):
        return True
    return file is not None and is_installed(file)


def _library_name(module: str, qualname: str) -> tuple[str, str, str]:
    if module.partition(".")[0] == "aiotune":
        module, qualname = released_name(qualname)
    return module, qualname, _version(module)


def _version(module: str) -> str:
    top = module.partition(".")[0]
    if top == "aiotune":
        return ""  # Upgrading the tuner does not change what was measured.
    return str(getattr(sys.modules.get(top), "__version__", ""))
