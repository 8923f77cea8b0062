"""`Payload`: an object pickled once with cloudpickle, to be sent at most once to each worker."""

import ctypes
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from aiotune.core.errors import InputError
from aiotune.process import triton_kernels
from aiotune.process.closure_vars import closure_of, globals_of
from aiotune.process.cuda_tensors import reduce_cuda_tensor
from aiotune.process.torch_compiled import compile_again, compile_arguments
from aiotune.process.worker_main import unpickle

_LARGE_BYTES = 1 << 20
_MAX_DIAGNOSIS_DEPTH = 12
_PUBLIC_ATTRIBUTES = ("args", "reference", "constraints")  # Those of ours that an error may name.
_LRU_CACHE = type(functools.cache(len))
_registry_lock = threading.Lock()  # cloudpickle's list of modules to pickle by value is global.


@dataclass(frozen=True, eq=False)
class Payload:
    pickled: bytes
    folder: str
    path: list[str]
    """The host's working folder and `sys.path`, which the pickle may need in order to load."""
    shared: "Payload | None" = None
    """The `SharedParts` that it refers to."""

    def load(self) -> Any:
        return unpickle(self.pickled, self.shared.load() if self.shared else {})

    @classmethod
    def of(cls, value: object, what: str, shared: "SharedParts | None" = None) -> "Payload":
        """Pickle `value`. This may take long, so call it off the event loop."""
        try:
            pickled = _dumps(value, shared)
        except Exception as error:
            part, cause = _find_unpicklable(value, error)
            raise InputError(
                f"{what} cannot be sent to a worker process, because {part} cannot be pickled: "
                f"{cause}. Create it inside the function that uses it, or move that function to a "
                "module that can be imported."
            ) from error
        path = [os.path.abspath(entry) for entry in sys.path]
        return cls(pickled, os.getcwd(), path, shared.payload if shared else None)


class SharedParts:
    """Objects that many payloads refer to. A closure may be large, so each process has it once."""

    def __init__(self, parts: Mapping[str, object], what: str) -> None:
        self._parts = dict(parts)  # Holding them keeps their ids from being given to others.
        self._names = {id(part): name for name, part in parts.items()}
        self.payload = Payload.of(self._parts, what)
        self.importable: dict[str, bool] = {}
        """By top-level module. Finding that out anew would double the cost of each payload."""

    def name_of(self, value: object) -> str | None:
        return self._names.get(id(value))


class _ChunkWriter:
    """A file to pickle into. BytesIO would hold the GIL, and so the loop, to copy an array."""

    def __init__(self) -> None:
        self._chunks: list[memoryview] = []

    def write(self, data: Any) -> None:
        self._chunks.append(pickle.PickleBuffer(data).raw())

    def joined(self) -> bytes:
        if (size := sum(map(len, self._chunks))) < _LARGE_BYTES:
            return b"".join(self._chunks)
        import numpy as np  # It copies without the GIL.

        whole, start = io.BytesIO(bytes(size)), 0
        with whole.getbuffer() as view:
            for chunk in self._chunks:
                np.frombuffer(view, np.uint8, len(chunk), start)[:] = chunk
                start += len(chunk)
        return whole.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: _ChunkWriter) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []
        self._examined = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._importable: dict[str, bool] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):  # It would dump, and then fail to load.
            raise TypeError("a loaded library belongs to one process")
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType):
            self._examine(value.__name__)
            if _is_imported_subclass(value):  # cloudpickle goes by the exact type.
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, types.FunctionType | type | _LRU_CACHE):
            self._examine(value.__module__)
        if isinstance(value, _LRU_CACHE) and self._is_pickled_by_value(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if on_gpu := reduce_cuda_tensor(value):
            return on_gpu
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and (arguments := compile_arguments(value)):
            return compile_again, arguments
        return reduced

    def _is_pickled_by_value(self, function: Any) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return function.__module__ in by_value or "<locals>" in function.__qualname__

    def _examine(self, name: str | None) -> None:
        """Pickle a module by value if a worker cannot import it, as when loaded from a file."""
        top = str(name).partition(".")[0]
        if top not in self._examined:
            self._examined.add(top)
            module = sys.modules.get(top)
            if module is None or top in sys.stdlib_module_names:
                return
            if top not in self._importable:
                self._importable[top] = is_importable(module)
            if not self._importable[top]:
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)


class _SharingPickler(_Pickler):
    def __init__(self, file: _ChunkWriter, shared: SharedParts) -> None:
        super().__init__(file)
        self._shared, self._importable = shared, shared.importable

    def persistent_id(self, value: object) -> str | None:
        return self._shared.name_of(value)


def is_importable(module: types.ModuleType) -> bool:
    origin = getattr(module, "__file__", None)
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(module.__name__, None)):
            return not origin or os.path.realpath(spec.origin or "") == os.path.realpath(origin)
    return bool(origin) and not str(origin).endswith(".py")


def _is_imported_subclass(module: types.ModuleType) -> bool:
    """Whether a module has a class of its own, as `torch.backends` and lazy modules do."""
    top = module.__name__.partition(".")[0]
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    is_imported = sys.modules.get(module.__name__) is module and top not in by_value
    return is_imported and type(module) is not types.ModuleType


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dumps(value: object, shared: SharedParts | None = None) -> bytes:
    writer = _ChunkWriter()
    triton_kernels.make_picklable()
    with _registry_lock:
        pickler = _SharingPickler(writer, shared) if shared else _Pickler(writer)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return writer.joined()


def _find_unpicklable(value: object, error: Exception) -> tuple[str, Exception]:
    """Descend to the smallest part that cannot be pickled. Returns the path to it and its error."""
    steps: list[str] = []
    trail = [value]
    while len(trail) < _MAX_DIAGNOSIS_DEPTH:
        for step, part in _parts(trail[-1]):
            if any(part is visited for visited in trail):
                continue
            try:
                _dumps(part)
            except Exception as failure:
                if step:
                    steps.append(step)
                trail.append(part)
                error = failure
                break
        else:
            break
    kind = type(trail[-1])
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return f"{' > '.join(steps) or 'it'} (a {name})", error


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """The objects that `value` refers to, each with a label for the path, which may be empty."""
    if isinstance(value, types.FunctionType):
        func = value.__name__.strip("<>")
        yield from ((f"{func}'s variable `{key}`", part) for key, part in closure_of(value).items())
        yield from ((f"{func}'s global `{key}`", part) for key, part in globals_of(value).items())
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from ((f"a default argument of {func}", part) for part in defaults)
    elif triton_kernels.is_definition(value):
        yield "", value.fn
    elif isinstance(value, types.MethodType):
        yield f"the object of method `{value.__name__}`", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("", part) for part in (value.func, *value.args, value.keywords))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"item {index}", part) for index, part in enumerate(value))
    elif not isinstance(value, ctypes.CDLL | type | types.ModuleType):
        ours = type(value).__module__.startswith("aiotune.")
        for name, part in getattr(value, "__dict__", {}).items():
            yield (f"`{name}`" if not ours or name in _PUBLIC_ATTRIBUTES else ""), part
