"""Checks a user's inputs, and generates random ones on which a wrong kernel shows."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError, did_you_mean
from aiotune.models.graph.sizes import evaluate, parse, symbols_of
from aiotune.models.types import Tensor

UNKNOWN_SHAPE = (...,)
"""The shape of an input that only ONNX Runtime reads, such as strings or a sequence."""

_EXAMPLE_SIZE = 2


def make_input(
    tensor: Tensor, rng: "np.random.Generator", index_bound: int | None, *, positive: bool = False
) -> NDArray[Any]:
    """Random values: `positive` for roots and logarithms, or else of both signs, as for ReLU."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind == "f":
        values = rng.standard_normal(tensor.shape, np.float32)
        return np.asarray(np.abs(values) + 0.1 if positive else values, dtype)
    if dtype.kind == "O":
        return np.full(tensor.shape, "example", dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    # An index must be in range, and a divisor must not be zero.
    low, high = (1, 8) if index_bound is None else (0, min(index_bound, np.iinfo(dtype).max))
    return np.asarray(rng.integers(low, high, tensor.shape), dtype)


def make_model_inputs(
    tensors: Iterable[Tensor], index_bound: int | None, *, positive: bool = False
) -> dict[str, NDArray[Any]]:
    """Integers are 1 or 2 where possible, since a model may scale an index or divide by it."""
    rng = np.random.default_rng(0)
    use_1_or_2 = index_bound is not None and index_bound > 2
    inputs = {}
    for tensor in tensors:
        array = make_input(tensor, rng, 2 if use_1_or_2 else index_bound, positive=positive)
        is_shifted = use_1_or_2 and array.dtype.kind in "iu"
        inputs[tensor.name] = np.asarray(array + 1) if is_shifted else array
    return inputs


def at_example_sizes(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """The tensor with a number for each open size. A symbol that `sizes` lacks is small."""
    shape = [parse(side) for side in tensor.shape if side is not ...]
    values = {name: sizes.get(name, _EXAMPLE_SIZE) for name in symbols_of(*shape)}
    return dataclasses.replace(tensor, shape=tuple(evaluate(side, values) for side in shape))


def in_order(wanted: Mapping[str, Tensor], given: Mapping[str, Any]) -> list[Any]:
    """The user's arrays as a model takes them, or an error that names the one at fault.

    An array is copied only if it is not contiguous, aligned and in this machine's byte order.
    """
    for name in given.keys() - wanted.keys():
        hint = did_you_mean(str(name), wanted)
        raise InputError(f"The model has no input {name!r}.{hint} Its inputs: {_list(wanted)}.")
    arrays = []
    for name, tensor in wanted.items():
        if name not in given:
            raise InputError(f"Input {name!r} is missing. The inputs are: {_list(wanted)}.")
        is_checked_later = tensor.shape == UNKNOWN_SHAPE or tensor.dtype == "object"
        arrays.append(given[name] if is_checked_later else _as_declared(name, tensor, given[name]))
    return arrays


def with_lists_as_arrays(wanted: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Any]:
    """A list that cannot be converted stays, for `in_order` to refuse."""
    converted = dict(given)
    for name, tensor in wanted.items():
        if isinstance(given.get(name), list) and tensor.shape != UNKNOWN_SHAPE:
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                converted[name] = np.array(given[name], tensor.dtype)
    return converted


def _as_declared(name: str, tensor: Tensor, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"Input {name!r} is not an array: {error}") from None
    if array.ndim != len(tensor.shape) or any(
        side != declared and not isinstance(declared, str)
        for side, declared in zip(array.shape, tensor.shape, strict=True)
    ):
        raise InputError(
            f"Input {name!r} has shape {list(array.shape)}, but the model was compiled for "
            f"[{', '.join(map(str, tensor.shape))}]."
        )
    if array.dtype != tensor.dtype and array.dtype.name != tensor.dtype:
        raise InputError(
            f"Input {name!r} has dtype {array.dtype}, but the model takes {tensor.dtype}. "
            f"Convert it with .astype({tensor.dtype!r})."
        )
    try:
        array = np.asarray(array, tensor.dtype, order="C")
        return array if array.flags.aligned else array.copy()
    except MemoryError:
        shape = list(array.shape)
        raise InputError(f"Cannot allocate a copy of input {name!r} of shape {shape}.") from None


def _list(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(
        f"{name} {tensor.dtype if tensor.shape == UNKNOWN_SHAPE else tensor}"
        for name, tensor in tensors.items()
    )
