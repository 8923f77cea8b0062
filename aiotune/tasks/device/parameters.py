"""Matches a task's arguments with the parameters that a kernel declares."""

import math
import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotune.core.advice import advice
from aiotune.core.errors import InputError
from aiotune.core.trial import Failure, Status

Argument = dict[str, Any]
"""An argument, as JSON: an array's `bytes` and `dtype`, or a scalar's `number` and `raw` hex."""
Binding = tuple[str, Any]
"""What a parameter gets: `array` and its index in args, `value` and its hex, or `local` bytes."""


@dataclass(frozen=True)
class Parameter:
    kind: str
    """`global`, `constant` or `local` for a pointer, or else `value`."""
    dtype: str | None
    """The type of the value, or of what it points to, if that is a plain number."""
    size: int | None = None


def describe(value: Any, what: str) -> Argument:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.isnative:
        return {"bytes": value.nbytes, "dtype": value.dtype.name}
    raw: Argument = {}
    if isinstance(value, np.number | np.bool_ | np.void):
        raw = {"raw": value.tobytes().hex()}
    if isinstance(value, numbers.Integral | np.bool_):
        return raw | {"number": int(value)}
    if isinstance(value, float | np.floating):
        return raw | {"number": float(value)}
    if not raw:
        raise InputError(
            f"{what} ({type(value).__name__}) cannot be passed to a kernel. Give a number, a NumPy "
            "scalar, or a NumPy array of numbers in this machine's byte order."
        )
    return raw


def bind(
    function: str,
    parameters: Sequence[Parameter],
    arguments: Sequence[Argument],
    local: Sequence[int],
    optional: Collection[int],
) -> list[Binding]:
    """`local` has the bytes of each `__local` parameter. The arguments at the indices in `optional`
    fill constant memory, so the kernel may have no parameters for them."""
    indices = list(range(len(arguments)))
    passed = sum(parameter.kind != "local" for parameter in parameters)
    if passed != len(indices):
        indices = [index for index in indices if index not in optional]
    try:
        if passed != len(indices):
            raise ValueError(f"it takes {passed} argument(s), but args has {len(arguments)}")
        if (wanted := len(parameters) - passed) != len(local):
            raise ValueError(
                f"it has {wanted} __local parameter(s), but local_memory has {len(local)} size(s)"
            )
        sizes, unbound = iter(local), ((arguments[index], index) for index in indices)
        return [
            ("local", max(next(sizes), 1))
            if parameter.kind == "local"
            else _bind_one(parameter, *next(unbound))
            for parameter in parameters
        ]
    except ValueError as error:
        raise Failure(Status.BUILD_ERROR, f"cannot call {function}: {error}") from None


def _bind_one(parameter: Parameter, argument: Argument, index: int) -> Binding:
    if (parameter.kind == "value") == ("bytes" in argument):
        given, wanted = ("an array", "a value") if "bytes" in argument else ("a value", "a pointer")
        raise ValueError(f"args[{index}] is {given}, but its parameter is {wanted}")
    if parameter.kind != "value":
        if {parameter.dtype, argument["dtype"]} == {"float32", "float64"}:
            raise ValueError(
                f"args[{index}] holds {argument['dtype']}, but the kernel takes {parameter.dtype}"
            )
        return "array", index
    if parameter.dtype is not None and "number" in argument:
        return "value", _convert(argument["number"], np.dtype(parameter.dtype), index).hex()
    if "raw" not in argument or parameter.size not in (None, len(argument["raw"]) // 2):
        size = f" of {parameter.size} bytes" if parameter.size else ""
        scalar = advice(
            f"a NumPy scalar{size} with its layout, such as np.float32(1)",
            f'it a type{size} with its layout, as in {{ type = "float32", value = 1 }}',
            f"it a Type{size} with its layout",
        )
        cause = f"the parameter for args[{index}] is of a type of the kernel's own"
        raise ValueError(f"{cause}. Give {scalar}")
    return "value", argument["raw"]


def _convert(number: float, dtype: np.dtype[Any], index: int) -> bytes:
    if dtype.kind in "iu":
        whole = isinstance(number, int) or (math.isfinite(number) and number % 1 == 0)
        if not (whole and np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max):
            raise ValueError(
                f"args[{index}], {number}, does not fit its parameter, of type {dtype}"
            )
        number = int(number)
    with np.errstate(over="ignore"):
        return np.array(number, dtype).tobytes()
