"""Arrays side by side in one block of memory, aligned as TVM's kernels need them.

NumPy asks Linux for huge pages for a large block, so weights stream without TLB misses.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64


def aligned(shape: Sequence[int], dtype: Any = np.float32) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start: int = -memory.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)


def padded_size(floats: int) -> int:
    """Round a count of floats up to the alignment."""
    return floats + -floats % (ALIGNMENT // 4)


class Arena:
    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        sizes = [math.prod(shape) for shape in shapes]
        starts = [0, *itertools.accumulate(map(padded_size, sizes))]
        self.whole = aligned([starts.pop()])
        self.arrays = [
            self.whole[start : start + size].reshape(shape)
            for start, size, shape in zip(starts, sizes, shapes, strict=True)
        ]

    @classmethod
    def holding(cls, arrays: Sequence[NDArray[Any]]) -> "Arena":
        arena = cls([array.shape for array in arrays])
        arena.whole[:] = 0
        for place, array in zip(arena.arrays, arrays, strict=True):
            place[...] = array
        return arena
