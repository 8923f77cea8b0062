"""What `CKernel.tuned` returns: one config's build, called in the user's process on arrays."""

import ctypes
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core import system_faults
from aiotune.core.errors import AiotuneError, InputError, require_count
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Status
from aiotune.measure.arg_roles import InOut, Out
from aiotune.measure.dtypes import for_compiled_code
from aiotune.tasks.c.arguments import arg_type_of, arg_types_of, packed
from aiotune.tasks.c.builder import CBuilder, compiler_folder
from aiotune.tasks.c.harness import EntryPoint, add_dll_directories, load_entry_point
from aiotune.tasks.rival_builder import RivalBuilder
from aiotune.tasks.task import Args

_AS_TUNED = "it was tuned with"

_loaded: dict[str, EntryPoint] = {}
"""A library can never be unloaded safely, so none is loaded twice."""


class TunedKernel:
    """Calls release the GIL, and may come from several threads."""

    def __init__(
        self,
        name: str,
        builder: CBuilder | RivalBuilder,
        build_key: str,
        config: Config,
        args: Args,
        align: int,
        any_shape: bool,
        workload: Mapping[str, Any] | None = None,
    ) -> None:
        """`workload` is given if it was read from a call, and so may never have been tuned."""
        require_count("align", align, 1)
        self._name, self.config = name, config
        self._align, self._any_shape = int(align), any_shape
        self._expectation = f"({show(workload)}) needs" if workload else _AS_TUNED
        try:
            examples = args(np.random.default_rng(0)) if callable(args) else args
        except Exception as error:
            if not workload:
                raise
            raise InputError(
                f"{name}: args fails for ({show(workload)}), so the shapes that it needs are not "
                f"known: {type(error).__name__}: {error}"
            ) from error
        arg_types = arg_types_of(examples)
        self._params = [
            _ArrayParam(example) if arg_type == "pointer" else _ScalarParam(example, arg_type)
            for example, arg_type in zip(examples, arg_types, strict=True)
        ]
        self._input_count = sum(not param.is_out for param in self._params)
        self._written = [i for i, param in enumerate(self._params) if param.is_written]
        self._address_array = ctypes.c_void_p * len(arg_types)
        if (key := canonical([build_key, config, arg_types])) not in _loaded:
            _loaded[key] = _load(name, builder, config, arg_types)
        self._entry = _loaded[key]

    def __repr__(self) -> str:
        return f"<{self._name} with {show(self.config)}>"

    def __call__(self, *given: Any) -> Any:
        values = self._with_outputs(given)
        for i, (param, value) in enumerate(zip(self._params, values, strict=True)):
            if problem := param.problem(value, self._any_shape):
                problem = problem.replace(_AS_TUNED, self._expectation)
                raise InputError(f"{self._name}: args[{i}] {problem}.")
        arrays = [self._prepare(i, values) for i in range(len(values))]
        self._entry(self._address_array(*(array.ctypes.data for array in arrays)), 1)
        for i in self._written:
            if arrays[i] is not values[i]:
                values[i][...] = arrays[i]
        outputs = tuple(values[i] for i in self._written)
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _with_outputs(self, given: Sequence[Any]) -> Sequence[Any]:
        total, input_count = len(self._params), self._input_count
        if len(given) == total:
            return given
        if len(given) != input_count or self._any_shape:
            may_omit = input_count < total and not self._any_shape
            others = f", or the {input_count} that are not out()" if may_omit else ""
            raise InputError(f"{self._name} takes {total} arguments{others}, not {len(given)}.")
        inputs = iter(given)
        return [
            self._empty(param.shape, param.dtype)
            if isinstance(param, _ArrayParam) and param.is_out
            else next(inputs)
            for param in self._params
        ]

    def _prepare(self, index: int, values: Sequence[Any]) -> NDArray[Any]:
        """The argument, or a copy, as it was in tuning: contiguous, aligned and not aliased."""
        param, value = self._params[index], values[index]
        if isinstance(param, _ScalarParam):
            return packed(value, param.arg_type)
        assert isinstance(value, np.ndarray)
        flags = value.flags
        usable = flags.c_contiguous and flags.aligned and value.ctypes.data % self._align == 0
        if usable and param.is_written:
            others = (other for i, other in enumerate(values) if i != index)
            usable = not any(np.may_share_memory(value, other) for other in others)
        if usable:
            return value
        copy = self._empty(value.shape, value.dtype)
        if not param.is_out or self._any_shape:  # With other shapes it may fill only a part.
            copy[...] = value
        return copy

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        size, align = math.prod(shape) * dtype.itemsize, math.lcm(self._align, dtype.alignment)
        memory = np.empty(size + align, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % align)


class _ArrayParam:
    def __init__(self, example: Any) -> None:
        self.is_out = isinstance(example, Out)
        self.is_written = isinstance(example, Out | InOut)
        like = for_compiled_code(example.array if isinstance(example, InOut) else example)
        self.shape, self.dtype = like.shape, like.dtype

    def problem(self, value: Any, any_shape: bool) -> str | None:
        if not isinstance(value, np.ndarray):
            return f"must be a NumPy array, not {type(value).__name__}"
        if value.dtype != self.dtype:
            return f"must hold {self.dtype}, not {value.dtype}"
        if value.ndim != len(self.shape) or (value.shape != self.shape and not any_shape):
            return f"has the shape {value.shape}, but {_AS_TUNED} {self.shape}"
        return "is read-only" if self.is_written and not value.flags.writeable else None


class _ScalarParam:
    is_out = is_written = False

    def __init__(self, example: Any, arg_type: str) -> None:
        self._example, self.arg_type = example, arg_type

    def problem(self, value: Any, any_shape: bool) -> str | None:
        is_int = isinstance(value, int | np.integer | np.bool_)
        if self.arg_type == "null":
            return None if value is None else "must be None, as it was in tuning"
        if self.arg_type.startswith("struct"):
            return self._struct_problem(value, any_shape)
        if self.arg_type in ("float64", "complex"):
            is_number = is_int or arg_type_of(value) in ("float64", self.arg_type)
            return None if is_number else "must be a number"
        limits = np.iinfo(self.arg_type)
        if not is_int or not limits.min <= int(value) <= limits.max:
            return f"must be an integer that fits {self.arg_type}, not {value!r}"
        if not any_shape and value != self._example:  # It may be the size of an array.
            return f"is {value}, but {_AS_TUNED} {self._example}"
        return None

    def _struct_problem(self, value: Any, any_shape: bool) -> str | None:
        kind = getattr(self._example, "dtype", type(self._example))
        if type(value) is not type(self._example) or getattr(value, "dtype", kind) != kind:
            return f"must be one struct of type {kind}"
        tuned = dict(_integer_fields(self._example))
        for name, number in () if any_shape else _integer_fields(value):
            if number != tuned[name]:  # It may be the size of an array.
                return f"has {name} = {number}, but {_AS_TUNED} {tuned[name]}"
        return None


def _integer_fields(struct: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(struct, np.void | np.ndarray):  # It is of ctypes, and may hold pointers.
        fields = ((name, getattr(struct, name)) for name, *_ in struct._fields_)
        yield from ((name, value) for name, value in fields if type(value) is int)
        return
    for name in struct.dtype.names or ():
        if (field := np.asarray(struct[name])).dtype.kind in "iu":
            yield prefix + name, field.tolist()
        yield from _integer_fields(field, f"{prefix}{name}.")


def _load(
    name: str, builder: CBuilder | RivalBuilder, config: Config, arg_types: Sequence[str]
) -> EntryPoint:
    add_dll_directories(compiler_folder(builder))
    with tempfile.TemporaryDirectory(prefix="aiotune-", ignore_cleanup_errors=True) as folder:
        built = builder.build(config, arg_types, os.path.join(folder, "tuned"))
        if built["status"] != Status.OK:
            cause = system_faults.explain(built["error"]) or built["error"]
            raise AiotuneError(f"{name} does not build with {show(config)}:\n{cause}")
        try:
            return load_entry_point(built["artifact"])
        except OSError as error:
            cause = system_faults.explain(str(error)) or error
            raise AiotuneError(f"{name} does not load with {show(config)}: {cause}") from None
