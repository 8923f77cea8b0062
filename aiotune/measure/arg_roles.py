"""`out` and `inout` mark the arguments that a kernel writes. NumPy is imported only on use."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError, require_count

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True)
class Out:
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True, eq=False)
class InOut:
    array: Any
    """A NumPy array, or a PyTorch tensor."""


class Scratch(InOut):
    """An array that the kernel may change, and that is not checked."""


def out(shape: int | Sequence[int], dtype: "DTypeLike | Any") -> Out:
    """An array that the kernel fills. It starts as garbage, so every element must be written.

    With a PyTorch `dtype`, a `Function` gets a tensor on PyTorch's default device.
    """
    import numpy as np

    sides = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    for side in sides:
        require_count("Each side of out's shape", side, 0)
    if type(dtype).__module__ == "torch":
        return Out(tuple(map(int, sides)), dtype)
    try:
        element_type = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"out needs a NumPy dtype: {error}") from None
    if element_type.hasobject:
        raise InputError("out cannot hold Python objects.")
    return Out(tuple(map(int, sides)), element_type)


def inout(array: "ArrayLike | Any") -> Any:
    """An array or tensor that the kernel reads and changes. Each call gets a fresh copy.

    Of a container that NumPy cannot stack into one array, a copy is returned, its arrays marked.
    """
    import numpy as np

    from aiotune.measure.snapshot import Snapshot

    if is_tensor(array):
        return InOut(array)
    if (values := as_one_array(array)) is not None:
        return InOut(values)
    snapshot = Snapshot(array, lambda part: is_tensor(part) or isinstance(part, np.ndarray))
    if isinstance(array, np.ndarray) or not snapshot.leaves or not snapshot.is_copyable:
        raise InputError("inout needs an array of numbers, not of Python objects.")
    return snapshot.copy({id(leaf): inout(leaf) for leaf in snapshot.leaves})


def as_one_array(value: Any) -> Any:
    """What `np.asarray` makes of a value, or None unless that is an array of numbers."""
    import numpy as np

    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # PyTorch raises the last two.
        if not (array := np.asarray(value)).dtype.hasobject:
            return array
    return None


def without_tensor(arg: Any) -> Any:
    """An `inout` of a tensor as one of an array, if NumPy can take it. Anything else as it is."""
    if type(arg) is InOut and is_tensor(arg.array):
        return arg if (array := as_one_array(arg.array)) is None else InOut(array)
    return arg


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_out(arg: Any) -> bool:
    """Whether an argument is an `out`, or a tuple, list or dict of nothing else."""
    if isinstance(arg, tuple | list | Mapping):
        return bool(arg) and all(map(is_out, arg.values() if isinstance(arg, Mapping) else arg))
    return isinstance(arg, Out)
