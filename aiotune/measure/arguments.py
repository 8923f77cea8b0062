"""A kernel's arguments inside the run worker: aligned, guarded, and restored between candidates."""

import copy
import math
import pickle
from collections.abc import MutableMapping, MutableSequence, MutableSet, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from aiotune.core.trial import Failure, Status
from aiotune.measure.arg_roles import InOut, Out
from aiotune.measure.harness import Corrupted

_ALIGNMENT = 128  # Bytes. The manual promises kernels this much.
_GUARD_SIZE = 1024  # Bytes on each side of an array, in which an out-of-bounds write is noticed.
GUARD_BYTE = 0xFF  # NaN as a float, so that reading past the end spoils the answer too.
_INTACT_GUARD = bytes([GUARD_BYTE]) * _GUARD_SIZE


class Arguments:
    """Candidates are called with `values`. That list and its arrays keep their addresses."""

    def __init__(self, given: Sequence[Any], *, row_major: bool) -> None:
        self._given = given
        self.values = list(given)
        self.output_indices = [i for i, arg in enumerate(given) if type(arg) in (Out, InOut)]
        self.inout_indices = [i for i, arg in enumerate(given) if isinstance(arg, InOut)]
        self.mutated: list[int] = []
        """The indices of containers that the current candidate changes, as by sorting in place."""
        self._buffers: dict[int, _GuardedBuffer] = {}
        self._originals: dict[int, NDArray[np.uint8]] = {}
        self._containers: dict[int, bytes] = {}
        for i, arg in enumerate(given):
            array = arg.array if isinstance(arg, InOut) else arg
            is_array = isinstance(array, np.ndarray) if row_major else type(array) is np.ndarray
            if isinstance(arg, Out):
                self._buffers[i] = _GuardedBuffer(arg.shape, arg.dtype, "C")
            elif is_array and not array.dtype.hasobject:
                fortran = array.flags.f_contiguous and not row_major
                self._buffers[i] = _GuardedBuffer(array.shape, array.dtype, "F" if fortran else "C")
                self._buffers[i].array[...] = array
                self._originals[i] = self._buffers[i].raw.copy()
            elif isinstance(arg, MutableSequence | MutableMapping | MutableSet) and (
                pickled := _snapshot(arg)
            ):
                self._containers[i] = pickled
                self.values[i] = pickle.loads(pickled)
        for i, buffer in self._buffers.items():
            self.values[i] = buffer.array

    def outputs(self) -> list[NDArray[Any]]:
        return [self.values[i] for i in self.output_indices]

    def inputs(self) -> list[Any]:
        """Copies of the arguments that are not `out`, which a reference is free to change."""
        return [
            copy.deepcopy(value) if i in self._buffers or i in self._containers else value
            for i, value in enumerate(self.values)
            if not isinstance(self._given[i], Out)
        ]

    def originals(self) -> list[NDArray[Any]]:
        """The flat arrays that `reset` restores the inputs from."""
        return [raw.view(self.values[i].dtype) for i, raw in self._originals.items() if raw.size]

    def refresh(self) -> None:
        """Restore only what a correct call changes: `inout` arrays and mutated containers."""
        for i in self.inout_indices:
            self._buffers[i].raw[:] = self._originals[i]
        for i in self.mutated:
            self.values[i] = pickle.loads(self._containers[i])

    def reset(self, poisons: Sequence[Any] | None) -> None:
        """Restore every input, and fill each `out` with its poison values, or with zeros."""
        for i, original in self._originals.items():
            self._buffers[i].raw[:] = original
        for i, pickled in self._containers.items():
            self.values[i] = pickle.loads(pickled)
        for nth_output, i in enumerate(self.output_indices):
            if isinstance(self._given[i], Out):
                self._buffers[i].raw[:] = 0
                if poisons is not None:
                    self._buffers[i].array[...] = poisons[nth_output]

    def check_writes(self) -> None:
        """Raise if a call wrote out of bounds or into an input array. Also update `mutated`."""
        for i, buffer in self._buffers.items():
            if where := buffer.overrun():
                raise Corrupted(Status.WRONG_ANSWER, f"wrote {where} of args[{i}]")
        for i, original in self._originals.items():
            if i not in self.inout_indices and not np.array_equal(self._buffers[i].raw, original):
                raise Failure(
                    Status.WRONG_ANSWER,
                    f"changed args[{i}], which is an input. If it should, mark it with inout() "
                    "or out().",
                )
        self.mutated = [
            i
            for i, pickled in self._containers.items()
            if _snapshot(self.values[i]) != _snapshot(pickle.loads(pickled))
        ]


class _GuardedBuffer:
    def __init__(self, shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"]) -> None:
        size = math.prod(shape) * dtype.itemsize
        memory = np.full(size + 2 * _GUARD_SIZE + _ALIGNMENT, GUARD_BYTE, np.uint8)
        start = _GUARD_SIZE + -(memory.ctypes.data + _GUARD_SIZE) % _ALIGNMENT
        self._before = memory[start - _GUARD_SIZE : start]
        self._after = memory[start + size : start + size + _GUARD_SIZE]
        self.raw = memory[start : start + size]
        self.array: NDArray[Any] = self.raw.view(dtype).reshape(shape, order=order)

    def overrun(self) -> str | None:
        if self._before.tobytes() != _INTACT_GUARD:
            return "before the start"
        return None if self._after.tobytes() == _INTACT_GUARD else "past the end"


def _snapshot(container: object) -> bytes | None:
    try:
        return pickle.dumps(container)
    except Exception:
        return None  # It holds things that cannot be copied, so all candidates share it.
