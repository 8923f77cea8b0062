"""Keeps what a function returns from holding an earlier call's answer.

That answer may lie in freed memory, which an `empty` of NumPy, PyTorch or CuPy hands out again, or
in an array that the function keeps between calls.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiotune.measure.arg_roles import is_tensor
from aiotune.measure.arguments import Arguments
from aiotune.measure.buffers import GUARD_BYTE, Buffer, is_buffer
from aiotune.measure.harness import Corrupted

_M_PERTURB = -6  # The option of glibc's mallopt that fills new memory with its value's complement.
_CUPY = object()  # Stands for a device, in a block of CuPy's memory pool.
_FREED_BLOCKS = 3  # Of one size. A batch of calls leaves two, and the reference one.


class Leftovers:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._blocks: set[tuple[int, Any]] = set()
        """The size of each array that was last returned, and its device if it was a tensor."""
        self._returned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Arrays that the function keeps, and that a right candidate has filled from zeros."""

    def note(self, returned: list[Any], cupy_arrays: list[Any]) -> None:
        owners = [_owner(array) for array in returned]
        owners = [owner for owner in owners if not self._arguments.holds(owner)]
        self._blocks = {(a.nbytes, a.device if is_tensor(a) else None) for a in owners}
        self._blocks |= {(array.nbytes, _CUPY) for array in cupy_arrays}
        self._returned.clear()
        for owner in owners:
            if is_tensor(owner) or (type(owner) is np.ndarray and owner.flags.writeable):
                self._returned[id(owner)] = owner

    def find_kept(self, verify: Callable[[], object]) -> None:
        """Call this once a right result has been dropped, so that only kept arrays are alive.

        One may be a constant, so it is cleared from now on only if `verify` passes from zeros.
        """
        for key, array in [*self._returned.items()]:
            if key in self._kept:
                continue
            buffer = Buffer.in_place(array)
            buffer.raw[:] = 0
            try:
                verify()
                self._kept[key] = array
            except Corrupted:
                raise
            except Exception:
                buffer.restore()

    def clear(self) -> None:
        """Zero the kept arrays, and spoil the freed blocks that an allocator would reuse first."""
        for array in self._kept.values():
            Buffer.in_place(array).raw[:] = 0
        for size, device in self._blocks:
            with contextlib.suppress(MemoryError, RuntimeError):
                _ = [_spoilt_block(size, device) for _ in range(_FREED_BLOCKS)]


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """With glibc, all memory that is allocated meanwhile starts as NaN."""
    _mallopt()(_M_PERTURB, 0x100 | (GUARD_BYTE ^ 0xFF))  # The ninth bit keeps it from being off.
    try:
        yield
    finally:
        _mallopt()(_M_PERTURB, 0)


@functools.cache
def _mallopt() -> Callable[[int, int], object]:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return getattr(libc, "mallopt", lambda option, value: None)


def _spoilt_block(size: int, device: Any) -> Any:
    if device is None or device is _CUPY:
        library = np if device is None else sys.modules["cupy"]
        return library.full(size, GUARD_BYTE, np.uint8)
    torch = sys.modules["torch"]
    return torch.full((size,), GUARD_BYTE, dtype=torch.uint8, device=device)


def _owner(array: Any) -> Any:
    """The array that this one is a view of, or itself."""
    while is_buffer(base := getattr(array, "_base" if is_tensor(array) else "base", None)):
        array = base
    return array
