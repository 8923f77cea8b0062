"""An object pickled once, to be sent at most once to each worker."""

import ctypes
import functools
import io
import marshal
import os
import pickle
import sys
import threading
import types
from dataclasses import dataclass
from typing import Any

import cloudpickle

from aiotune.core.errors import InputError
from aiotune.process.pickle_diagnostics import find_culprit

_LARGE = 1 << 20
_LRU_CACHE = type(functools.cache(len))
# cloudpickle's list of modules to pickle by value is global.
_registry_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Payload:
    pickled: bytes
    folder: str
    path: list[str]
    """The host's working folder and `sys.path`, which the pickle may need in order to load."""

    @classmethod
    def of(cls, value: object, what: str) -> "Payload":
        """Pickle `value`. This may take long, so call it off the event loop."""
        try:
            pickled = _dumps(value)
        except Exception as error:
            culprit, cause = find_culprit(value, error, _dumps)
            raise InputError(
                f"{what} cannot be sent to a worker process, because {culprit} cannot be pickled: "
                f"{cause}. Create it inside the function that uses it, or move that function to a "
                "module that can be imported."
            ) from error
        return cls(pickled, os.getcwd(), [os.path.abspath(entry) for entry in sys.path])


class _Pieces:
    """A file for a pickle. BytesIO holds the GIL, and so the loop, while it copies an array."""

    def __init__(self) -> None:
        self._pieces: list[memoryview] = []

    def write(self, data: Any) -> None:
        self._pieces.append(pickle.PickleBuffer(data).raw())

    def joined(self) -> bytes:
        if (size := sum(map(len, self._pieces))) < _LARGE:
            return b"".join(self._pieces)
        import numpy as np  # It copies without the GIL.

        whole, start = io.BytesIO(bytes(size)), 0
        with whole.getbuffer() as view:
            for piece in self._pieces:
                np.frombuffer(view, np.uint8, len(piece), start)[:] = piece
                start += len(piece)
        return whole.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: _Pieces) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []
        self._examined = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):  # It would dump, and then fail to load.
            raise TypeError("a loaded library belongs to one process")
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType):
            self._examine(value.__name__)
        elif isinstance(value, types.FunctionType | type | _LRU_CACHE):
            self._examine(value.__module__)
        if isinstance(value, _LRU_CACHE) and self._travels_by_value(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _travels_by_value(self, function: Any) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return function.__module__ in by_value or "<locals>" in function.__qualname__

    def _examine(self, name: str | None) -> None:
        """A module that was loaded straight from a file cannot be imported by a worker."""
        top = str(name).partition(".")[0]
        if top not in self._examined:
            self._examined.add(top)
            module = sys.modules.get(top)
            if module is not None and top not in sys.stdlib_module_names and not _findable(module):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)


def _findable(module: types.ModuleType) -> bool:
    origin = getattr(module, "__file__", None)
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(module.__name__, None)):
            return not origin or os.path.realpath(spec.origin or "") == os.path.realpath(origin)
    return bool(origin) and not str(origin).endswith(".py")


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dumps(value: object) -> bytes:
    pieces = _Pieces()
    with _registry_lock:
        pickler = _Pickler(pieces)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return pieces.joined()
