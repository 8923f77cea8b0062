"""Checks a user's inputs, and generates random ones on which a wrong kernel shows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError, did_you_mean
from aiotune.models.types import Tensor


def make_input(
    tensor: Tensor, rng: np.random.Generator, index_bound: int | None, *, positive: bool = False
) -> NDArray[Any]:
    """Random values: `positive` for roots and logarithms, or else of both signs, as for ReLU."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind == "f":
        values = rng.standard_normal(tensor.shape, np.float32)
        return np.asarray(np.abs(values) + 0.1 if positive else values, dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    # TVM's look-ups have no bounds check, and its integer division traps on zero.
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


def in_order(wanted: Mapping[str, Tensor], given: Mapping[str, Any]) -> list[NDArray[Any]]:
    """The user's arrays as a model takes them, or an error that names the one at fault."""
    listing = ", ".join(f"{name} {tensor}" for name, tensor in wanted.items())
    for name in given.keys() - wanted.keys():
        raise InputError(
            f"The model has no input {name!r}.{did_you_mean(name, wanted)} Its inputs: {listing}."
        )
    arrays = []
    for name, tensor in wanted.items():
        if name not in given:
            raise InputError(f"Input {name!r} is missing. The inputs are: {listing}.")
        array = np.asarray(given[name])
        if array.shape != tensor.shape:
            raise InputError(
                f"Input {name!r} has shape {list(array.shape)}, but the model was compiled for "
                f"{list(tensor.shape)}."
            )
        if array.dtype.name != tensor.dtype:
            raise InputError(
                f"Input {name!r} has dtype {array.dtype}, but the model takes {tensor.dtype}. "
                f"Convert it with .astype({tensor.dtype!r})."
            )
        arrays.append(np.asarray(array, tensor.dtype, order="C"))
    return arrays
