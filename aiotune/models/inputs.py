"""Made-up inputs that are safe to run, and that let a wrong kernel show."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.facts import Tensor


def make_input(
    tensor: Tensor, rng: np.random.Generator, index_bound: int | None, *, positive: bool = False
) -> NDArray[Any]:
    """`positive` is for roots and logarithms. Otherwise both signs are wanted, as for ReLU."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind == "f":
        values = rng.standard_normal(tensor.shape, np.float32)
        return np.asarray(np.abs(values) + 0.1 if positive else values, dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    # TVM's look-ups have no bounds check, and its integer division traps on zero.
    low, high = (1, 8) if index_bound is None else (0, min(index_bound, np.iinfo(dtype).max))
    return np.asarray(rng.integers(low, high, tensor.shape), dtype)
