"""A C kernel with one config, called in the user's own process on NumPy arrays."""

import ctypes
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import AiotuneError, InputError, require_count
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Status
from aiotune.measure.arg_roles import InOut, Out
from aiotune.tasks.c.builder import CBuilder
from aiotune.tasks.c.harness import allow_libraries, kind_of
from aiotune.tasks.checked_task import Args

Entry = Callable[[Any, int], None]

_loaded: dict[str, Entry] = {}
"""A library can never be unloaded safely, so none is loaded twice."""


class _Array:
    def __init__(self, example: Any) -> None:
        self.is_out = isinstance(example, Out)
        self.is_written = isinstance(example, Out | InOut)
        like = example.array if isinstance(example, InOut) else example
        self.shape, self.dtype = like.shape, like.dtype

    def check(self, value: Any, any_shape: bool) -> str | None:
        """What is wrong with it."""
        if not isinstance(value, np.ndarray):
            return f"must be a NumPy array, not {type(value).__name__}"
        if value.dtype != self.dtype:
            return f"must hold {self.dtype}, not {value.dtype}"
        if value.ndim != len(self.shape) if any_shape else value.shape != self.shape:
            return f"has the shape {value.shape}, but it was tuned with {self.shape}"
        return "is read-only" if self.is_written and not value.flags.writeable else None


class _Scalar:
    is_out = is_written = False

    def __init__(self, example: Any, kind: str) -> None:
        self._example, self.kind = example, kind

    def check(self, value: Any, any_shape: bool) -> str | None:
        whole = isinstance(value, int | np.integer | np.bool_)
        if self.kind == "float64":
            return None if whole or isinstance(value, float | np.floating) else "must be a number"
        if not whole or not np.iinfo(self.kind).min <= int(value) <= np.iinfo(self.kind).max:
            return f"must be an integer that fits {self.kind}, not {value!r}"
        if not any_shape and value != self._example:  # It may be the size of an array.
            return f"is {value}, but it was tuned with {self._example}"
        return None


class TunedKernel:
    """Calls release the GIL, and may come from several threads."""

    def __init__(
        self,
        name: str,
        builder: CBuilder,
        recipe: str,
        config: Config,
        args: Args,
        align: int,
        any_shape: bool,
    ) -> None:
        require_count("align", align, 1)
        self._name, self.config = name, config
        self._align, self._any_shape = int(align), any_shape
        examples = args(np.random.default_rng(0)) if callable(args) else args
        kinds = [
            "pointer" if isinstance(one, Out | InOut) else kind_of(one, at)
            for at, one in enumerate(examples)
        ]
        self._parameters = [
            _Array(one) if kind == "pointer" else _Scalar(one, kind)
            for one, kind in zip(examples, kinds, strict=True)
        ]
        self._inputs = sum(not one.is_out for one in self._parameters)
        self._written = [at for at, one in enumerate(self._parameters) if one.is_written]
        self._table = ctypes.c_void_p * len(kinds)
        if (key := canonical([recipe, config, kinds])) not in _loaded:
            _loaded[key] = _load(name, builder, config, kinds)
        self._entry = _loaded[key]

    def __repr__(self) -> str:
        return f"<{self._name} with {show(self.config)}>"

    def __call__(self, *given: Any) -> Any:
        values = self._complete(given)
        for at, (parameter, value) in enumerate(zip(self._parameters, values, strict=True)):
            if fault := parameter.check(value, self._any_shape):
                raise InputError(f"{self._name}: args[{at}] {fault}.")
        cells = [self._cell(at, values) for at in range(len(values))]
        self._entry(self._table(*(cell.ctypes.data for cell in cells)), 1)
        for at in self._written:
            if cells[at] is not values[at]:
                values[at][...] = cells[at]
        outputs = tuple(values[at] for at in self._written)
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _complete(self, given: Sequence[Any]) -> Sequence[Any]:
        total = len(self._parameters)
        if len(given) == total:
            return given
        if len(given) != self._inputs or self._any_shape:
            short = self._inputs < total and not self._any_shape
            others = f", or the {self._inputs} that are not out()" if short else ""
            raise InputError(f"{self._name} takes {total} arguments{others}, not {len(given)}.")
        inputs = iter(given)
        return [
            self._empty(one.shape, one.dtype)
            if isinstance(one, _Array) and one.is_out
            else next(inputs)
            for one in self._parameters
        ]

    def _cell(self, at: int, values: Sequence[Any]) -> NDArray[Any]:
        """An argument as the kernel had it when it was checked: in a row, aligned, and unshared."""
        parameter, value = self._parameters[at], values[at]
        if isinstance(parameter, _Scalar):
            return np.array(value, parameter.kind)
        assert isinstance(value, np.ndarray)
        flags = value.flags
        fit = flags.c_contiguous and flags.aligned and value.ctypes.data % self._align == 0
        if fit and parameter.is_written:
            others = (one for place, one in enumerate(values) if place != at)
            fit = not any(np.may_share_memory(value, one) for one in others)
        if fit:
            return value
        cell = self._empty(value.shape, value.dtype)
        if not parameter.is_out or self._any_shape:  # Then the kernel may fill only a part.
            cell[...] = value
        return cell

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        size, align = math.prod(shape) * dtype.itemsize, math.lcm(self._align, dtype.alignment)
        memory = np.empty(size + align, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % align)


def _load(name: str, builder: CBuilder, config: Config, kinds: Sequence[str]) -> Entry:
    allow_libraries(os.path.dirname(builder.compiler[0]))
    with tempfile.TemporaryDirectory(prefix="aiotune-", ignore_cleanup_errors=True) as folder:
        built = builder.build(config, kinds, os.path.join(folder, "tuned"))
        if built["status"] != Status.OK:
            raise AiotuneError(f"{name} does not build with {show(config)}:\n{built['error']}")
        try:
            entry = ctypes.CDLL(built["artifact"]).aiotune_call
        except OSError as error:
            raise AiotuneError(f"{name} does not load with {show(config)}: {error}") from None
    entry.argtypes, entry.restype = (ctypes.c_void_p, ctypes.c_long), None
    return entry
