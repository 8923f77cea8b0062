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

ALIGNMENT = 128
_GUARD = 1024
GUARD_BYTE = 0xFF  # NaN as a float, so that reading past the end spoils the answer too.
_INTACT = bytes([GUARD_BYTE]) * _GUARD


class Buffer:
    """An aligned array between two guard zones."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"]) -> None:
        size = math.prod(shape) * dtype.itemsize
        memory = np.full(size + 2 * _GUARD + ALIGNMENT, GUARD_BYTE, np.uint8)
        start = _GUARD + -(memory.ctypes.data + _GUARD) % ALIGNMENT
        self._before = memory[start - _GUARD : start]
        self._after = memory[start + size : start + size + _GUARD]
        self.raw = memory[start : start + size]
        self.array: NDArray[Any] = self.raw.view(dtype).reshape(shape, order=order)

    def trespass(self) -> str | None:
        if self._before.tobytes() != _INTACT:
            return "before the start"
        return None if self._after.tobytes() == _INTACT else "past the end"


class Arguments:
    """`values` are what a candidate is called with. The objects in it never move."""

    def __init__(self, given: Sequence[Any], *, row_major: bool) -> None:
        self._given = given
        self.values = list(given)
        self.output_places = [at for at, one in enumerate(given) if type(one) in (Out, InOut)]
        self._buffers: dict[int, Buffer] = {}
        self._originals: dict[int, NDArray[np.uint8]] = {}
        self._containers: dict[int, bytes] = {}
        self.changing = [at for at, one in enumerate(given) if isinstance(one, InOut)]
        for at, one in enumerate(given):
            array = one.array if isinstance(one, InOut) else one
            if isinstance(one, Out):
                self._buffers[at] = Buffer(one.shape, one.dtype, "C")
            elif _is_plain_array(array, row_major):
                by_column = array.flags.f_contiguous and not row_major
                self._buffers[at] = Buffer(array.shape, array.dtype, "F" if by_column else "C")
                self._buffers[at].array[...] = array
                self._originals[at] = self._buffers[at].raw.copy()
            elif isinstance(one, MutableSequence | MutableMapping | MutableSet) and (
                pickled := _snapshot(one)
            ):
                self._containers[at] = pickled
                self.values[at] = pickle.loads(pickled)
        for at, buffer in self._buffers.items():
            self.values[at] = buffer.array
        self.spent: list[int] = []
        """Lists and the like that the current candidate changes, as an in-place sort does."""

    @property
    def need_refreshing(self) -> bool:
        return bool(self.changing or self.spent)

    def outputs(self) -> list[NDArray[Any]]:
        return [self.values[at] for at in self.output_places]

    def inputs(self) -> list[Any]:
        """Copies of the arguments that are not `out`, which a reference is free to change."""
        return [
            copy.deepcopy(value) if at in self._buffers or at in self._containers else value
            for at, value in enumerate(self.values)
            if not isinstance(self._given[at], Out)
        ]

    def originals(self) -> list[NDArray[Any]]:
        """The flat arrays that `reset` restores the inputs from."""
        return [raw.view(self.values[at].dtype) for at, raw in self._originals.items() if raw.size]

    def refresh(self) -> None:
        """Undo what a well-behaved call does to its inputs."""
        for at in self.changing:
            self._buffers[at].raw[:] = self._originals[at]
        for at in self.spent:
            self.values[at] = pickle.loads(self._containers[at])

    def reset(self, poisons: Sequence[Any] | None) -> None:
        """Restore every input, and fill each `out` with its poison, or with zeros."""
        for at, original in self._originals.items():
            self._buffers[at].raw[:] = original
        for at, pickled in self._containers.items():
            self.values[at] = pickle.loads(pickled)
        for index, at in enumerate(self.output_places):
            if isinstance(self._given[at], Out):
                self._buffers[at].raw[:] = 0
                if poisons is not None:
                    self._buffers[at].array[...] = poisons[index]

    def audit(self) -> None:
        """Raise if the last call wrote anywhere but into its outputs."""
        for at, buffer in self._buffers.items():
            if where := buffer.trespass():
                raise Corrupted(Status.WRONG_ANSWER, f"wrote {where} of args[{at}]")
        for at, original in self._originals.items():
            if at not in self.changing and not np.array_equal(self._buffers[at].raw, original):
                raise Failure(
                    Status.WRONG_ANSWER,
                    f"changed args[{at}], which is an input. If it should, mark it with inout() "
                    "or out().",
                )
        self.spent = [
            at
            for at, pickled in self._containers.items()
            if _snapshot(self.values[at]) != _snapshot(pickle.loads(pickled))
        ]


def _is_plain_array(value: Any, subclasses_too: bool) -> bool:
    is_array = isinstance(value, np.ndarray) if subclasses_too else type(value) is np.ndarray
    return is_array and not value.dtype.hasobject


def _snapshot(container: object) -> bytes | None:
    try:
        return pickle.dumps(container)
    except Exception:
        return None  # It holds things that cannot be copied, so all candidates share it.
