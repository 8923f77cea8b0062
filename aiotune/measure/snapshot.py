"""Copies a container or object without its arrays. Pickle walks it, so any class will do."""

import copyreg
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

_ALWAYS_SHARED = (type, types.ModuleType, types.FunctionType)


class Snapshot:
    """`leaves` are the parts that `is_leaf` chose, in order. They are referred to, not copied."""

    def __init__(self, value: Any, is_leaf: Callable[[Any], bool]) -> None:
        self.leaves: list[Any] = []
        self.is_copyable = True
        """False if a part cannot be pickled, or may refer to others in a way that a copy breaks."""
        self._shared: list[Any] = []
        file = io.BytesIO()
        pickler = _SnapshotPickler(file)
        pickler.reduce = lambda part: self._reduce(part, is_leaf)
        try:
            pickler.dump(value)
        except Exception:
            self.is_copyable = False
        del pickler.reduce
        self._pickled = file.getvalue()

    def copy(self, replacements: Mapping[int, Any]) -> Any:
        """`replacements` is from the id of a leaf to what stands in its place."""
        unpickler = _Unpickler(io.BytesIO(self._pickled))
        unpickler.shared = [replacements.get(id(part), part) for part in self._shared]
        return unpickler.load()

    def equals(self, other: "Snapshot") -> bool:
        same_parts = [*map(id, self._shared)] == [*map(id, other._shared)]
        return same_parts and self._pickled == other._pickled

    def _reduce(self, part: Any, is_leaf: Callable[[Any], bool]) -> Any:
        if part is _shared_part:
            return NotImplemented
        if is_leaf(part):
            self.leaves.append(part)
        elif isinstance(part, _ALWAYS_SHARED) or type(part) is object:
            self.is_copyable &= not getattr(part, "__closure__", None) or _is_named(part)
        else:
            # A copy of an object with a finaliser would free what the two have in common.
            self.is_copyable &= not hasattr(type(part), "__del__")
            try:
                if type(part) in copyreg.dispatch_table:
                    return NotImplemented
                return part.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            except Exception:
                self.is_copyable = False  # The walk goes on, to find the other leaves.
        self._shared.append(part)
        return _shared_part, (len(self._shared) - 1,)


class _SnapshotPickler(pickle.Pickler):
    reduce: Callable[[Any], Any]

    def reducer_override(self, part: Any) -> Any:
        return self.reduce(part)


class _Unpickler(pickle.Unpickler):
    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _shared_part.__name__):
            return self.shared.__getitem__
        return super().find_class(module, name)


def _shared_part(index: int) -> Any:
    """Stands in a pickle for `_Unpickler.shared`."""


def _is_named(function: Any) -> bool:
    return "<locals>" not in function.__qualname__
