"""`out` and `inout` mark the arguments that a kernel writes. NumPy is imported only on use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError, require_count

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray


@dataclass(frozen=True)
class Out:
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True, eq=False)
class InOut:
    array: "NDArray[Any]"


class Scratch(InOut):
    """An array that the kernel may change, and that is not checked."""


def out(shape: int | Sequence[int], dtype: "DTypeLike") -> Out:
    """An array that the kernel fills. It starts as garbage, so every element must be written."""
    import numpy as np

    sides = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    for side in sides:
        require_count("Each side of out's shape", side, 0)
    try:
        element_type = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"out needs a NumPy dtype: {error}") from None
    if element_type.hasobject:
        raise InputError("out cannot hold Python objects.")
    return Out(tuple(map(int, sides)), element_type)


def inout(array: "ArrayLike") -> InOut:
    """An array that the kernel reads and changes. Each call gets a fresh copy, untimed."""
    import numpy as np

    values = np.asarray(array)
    if values.dtype.hasobject:
        raise InputError("inout needs an array of numbers, not of Python objects.")
    return InOut(values)
