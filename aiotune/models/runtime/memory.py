"""Aligned arrays, and outputs whose memory is used again once the caller has dropped them."""

import collections
import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
RECYCLED_BYTES = 64 << 10
"""Below this, `malloc` keeps freed memory itself. Above, fresh memory costs a fault each page."""

_CLASSES_PER_DOUBLING = 4
_IDLE_CALLS = 8
_LARGE_BYTES = 64 << 20

_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

_Block = tuple[NDArray[Any], int]


def aligned(shape: Sequence[int], dtype: Any = np.float32) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % ALIGNMENT)


def address(array: NDArray[Any]) -> int:
    try:
        # This takes a third of the time of `array.ctypes`, but needs a writable array with data.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def array_at(start: int, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
    """A view of memory that C owns. It must not outlive that memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, _memory_view(start, size, _WRITABLE) if size else None)


class _Lease:
    """The base of an output and of all its views. When the last is gone, it returns its block."""

    __slots__ = ("__array_interface__", "_block", "_free")

    def __init__(
        self, block: _Block, free: collections.deque[_Block], shape: tuple[int, ...], typestr: str
    ) -> None:
        self._block, self._free = block, weakref.ref(free)
        data = (block[1], False)
        self.__array_interface__ = {"shape": shape, "typestr": typestr, "data": data, "version": 3}

    def __del__(self) -> None:
        if (free := self._free()) is not None:
            free.append(self._block)


class OutputPool:
    """Free lists by size class. It takes no lock, as each step is atomic and any may be lost."""

    def __init__(self, outputs: int) -> None:
        self._most_kept = 2 * outputs
        self._free: dict[int, collections.deque[_Block]] = {}
        self._last_used: dict[int, int] = {}
        self._calls = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
        """An array of `size` bytes, whose memory nothing else refers to."""
        step = (1 << size.bit_length() - 1) // _CLASSES_PER_DOUBLING
        size += -size % step
        self._last_used[size] = self._calls
        if (free := self._free.get(size)) is None:
            free = self._free[size] = collections.deque(maxlen=self._most_kept)
        try:
            block = free.pop()
        except IndexError:
            memory = aligned([size], np.uint8)
            block = memory, address(memory)
        return np.asarray(_Lease(block, free, shape, dtype.str))

    def end_call(self) -> None:
        """Give up the sizes that recent calls have not used, and large ones that this has not."""
        for size in self._free.copy():
            if self._calls - self._last_used[size] > (_IDLE_CALLS if size < _LARGE_BYTES else 0):
                self._free.pop(size, None)
        self._calls += 1
