"""Hashes a value in a way that is the same in every process.

Pickle bytes are not: they change with object identity, hash seeds and file paths. So values are
walked. The user's own functions count by their bytecode and all that they refer to; installed
libraries count by name and version, and aiotune's own code by its `released_name`.

Stored records hold these hashes, so what is hashed here cannot change. `reach` adds the rest.
"""

import copyreg
import ctypes
import hashlib
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any, TypeGuard, cast

from aiotune.measure.arg_roles import without_tensor
from aiotune.process import triton_kernels
from aiotune.process.closure_vars import closure_of, codes_in, globals_of
from aiotune.process.environment import is_installed
from aiotune.process.torch_compiled import compile_arguments
from aiotune.tasks.released_names import released_name

ATOMS = (type(None), bool, int, float, complex, str, range, slice, type(...))
_IGNORED = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "_abc_impl"}
# From Python 3.14, the first leads to the class's line number, and the second comes with any use.
_IGNORED |= {"__annotate_func__", "__annotations_cache__"}
# These hold the class's address, and follow from its fields and validators.
_IGNORED |= {f"__pydantic_{part}__" for part in ("core_schema", "validator", "serializer")}


class ValueWalk:
    def __init__(self, relocate: Callable[[str], str] | None = None) -> None:
        """With `relocate`, which rewrites paths, it also skips what differs between processes.

        That is not the default, since version 0.1 hashed all of it.
        """
        self._relocate = relocate
        self._sha = hashlib.sha256()
        self._numbers: dict[int, int] = {}
        self.values: list[Any] = []
        """All that was met. Holding them also keeps their ids from being given to others."""
        self.modules: Counter[types.ModuleType] = Counter()
        """How often each was met, other than as a function's variable or that one's attribute."""
        self.opaque: list[tuple[object, types.FunctionType]] = []
        """Each object whose state cannot all be read, with the function that refers to it."""

    def __contains__(self, value: object) -> bool:
        return id(value) in self._numbers

    def hexdigest(self) -> str:
        return self._sha.hexdigest()[:16]

    def add(self, value: object) -> "ValueWalk":
        sha, numbers = self._sha, self._numbers
        stack: list[tuple[Iterator[object], Any]] = [(iter([value]), None)]
        while stack:
            parts, function = stack[-1]
            for item in parts:
                if self._relocate and issubclass(type(item), PurePath):
                    sha.update(b"path " + _encode_atom(self._relocate(str(item))))
                elif type(item) in ATOMS:
                    relocated = self._relocate and type(item) is str and self._relocate(item)
                    sha.update(_encode_atom(relocated or item))
                elif isinstance(item, bytes | bytearray | memoryview):
                    sha.update(b"bytes %d;" % len(item))
                    sha.update(item)
                else:
                    if isinstance(item, types.ModuleType):
                        self.modules[item] += 1
                    if id(item) in numbers:
                        sha.update(b"again %d;" % numbers[id(item)])
                        continue
                    # Whether two equal tuples are one object is an accident of how code was loaded.
                    if not isinstance(item, tuple | frozenset | types.CodeType):
                        numbers[id(item)] = len(numbers)
                    if type(item) is not tuple:
                        self.values.append(item)
                    sha.update(b"(")
                    owner = item if is_users_function(item) else function
                    stack.append((iter(self._parts(item, owner)), owner))
                    break
            else:
                sha.update(b")")
                stack.pop()
        return self

    def _parts(self, value: Any, function: types.FunctionType | None) -> Iterable[object]:
        """The parts of a value that decide how it behaves. Records depend on their order."""
        if type(value) in (tuple, list):
            return cast(Iterable[object], value)
        if type(value) in (set, frozenset):
            return self._set_parts(value)
        if type(value) is dict or isinstance(value, types.MappingProxyType):
            return value.items()
        if isinstance(value, types.ModuleType):
            return value.__name__, declared_version(value.__name__)
        if isinstance(value, types.CodeType):
            code = value.co_code, value.co_exceptiontable, value.co_consts
            return *code, value.co_names, value.co_varnames
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            if is_library(value.__module__):
                return _library_name(value.__module__, value.__qualname__)
            # Pickling an instance adds `__slotnames__` to its class.
            ignored = _IGNORED | {"__slotnames__"} if self._relocate else _IGNORED
            members = sorted(item for item in vars(value).items() if item[0] not in ignored)
            return value.__name__, value.__bases__, members
        parts = _object_parts(without_tensor(value))
        picklers = (getattr(type(value), name, None) for name in ("__getstate__", "__reduce__"))
        if function is not None and (parts is None or any(map(is_users_function, picklers))):
            self.opaque.append((value, function))
        return (type(value),) if parts is None else parts

    def _set_parts(self, members: Iterable[object]) -> list[str]:
        digests, walks = [], []
        for member in members:
            digests.append((walk := ValueWalk(self._relocate).add(member)).hexdigest())
            walks += [walk] if walk.values else []
        for walk in sorted(walks, key=ValueWalk.hexdigest):
            self.values += walk.values
            self.modules.update(walk.modules)
            self.opaque += walk.opaque
        return sorted(digests)

    def _function_parts(self, function: types.FunctionType) -> Iterator[object]:
        if arguments := compile_arguments(function):  # Its state differs in every process.
            yield "torch.compile", declared_version("torch"), arguments
            return
        variables = closure_of(function)
        if is_library(module := function.__globals__.get("__name__")):
            if self._relocate and module == "functools":
                variables.pop("cache_token", None)  # It counts the process's abstract classes.
            # It may wrap a function of the user's, or hold the numbers that it was made with.
            captured = [
                cell for cell in variables.values() if callable(cell) or type(cell) in ATOMS
            ]
            yield *_library_name(str(module), function.__qualname__), captured
            return
        cells = list(variables.values())
        # Dunder globals, such as `__file__`, say where code lives and not what it does.
        used = {key: value for key, value in globals_of(function).items() if key[:2] != "__"}
        yield function.__code__, function.__defaults__, function.__kwdefaults__, cells, used
        modules = [value for value in (*cells, *used.values()) if is_users_module(value)]
        self.modules.subtract(modules)
        names = sorted({name for code in codes_in(function.__code__) for name in code.co_names})
        for module in modules:  # Grows as submodules are met, for `package.module.function`.
            if self._relocate and "__getattr__" in vars(module):
                continue  # What it holds depends on what the host has asked of it.
            members = [(name, vars(module)[name]) for name in names if name in vars(module)]
            submodules = [sub for _, sub in members if is_users_module(sub)]
            self.modules.subtract(submodules)
            modules += [sub for sub in submodules if sub not in modules]
            yield members


def _encode_atom(atom: object) -> bytes:
    return f"{hex(atom) if type(atom) is int else repr(atom)};".encode(errors="backslashreplace")


def _object_parts(value: Any) -> Iterable[object] | None:
    """None if its state cannot be read."""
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
    if isinstance(value, ctypes.CDLL):  # Its handle is an address.
        return None
    if triton_kernels.is_definition(value):
        return triton_kernels.hashed_parts(value)
    if is_wrapper(value):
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
        return None
    if isinstance(reduced, str):
        return kind, reduced
    return kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5])


def is_wrapper(value: object) -> bool:
    return callable(value) and hasattr(type(value), "__get__") and hasattr(value, "__wrapped__")


def is_users_function(value: object) -> TypeGuard[types.FunctionType]:
    return isinstance(value, types.FunctionType) and not is_library(
        value.__globals__.get("__name__")
    )


def is_users_module(value: object) -> TypeGuard[types.ModuleType]:
    return isinstance(value, types.ModuleType) and not is_library(value.__name__)


def is_library(module: str | None) -> bool:
    top = str(module).partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    if top == "aiotune" or (file is None and top in sys.stdlib_module_names):
        return True
    return file is not None and is_installed(file)


def _library_name(module: str, qualname: str) -> tuple[str, str, str]:
    if module.partition(".")[0] == "aiotune":
        module, qualname = released_name(qualname)
    return module, qualname, declared_version(module)


def declared_version(module: str) -> str:
    top = module.partition(".")[0]
    if top == "aiotune":
        return ""  # Upgrading the tuner does not change what was measured.
    return str(getattr(sys.modules.get(top), "__version__", ""))
