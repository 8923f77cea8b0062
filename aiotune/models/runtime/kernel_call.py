"""Runs and times one kernel, through the thread pool that serves models."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from aiotune.models.runtime import c_interface
from aiotune.models.runtime.memory import address


class _Candidate(ctypes.Structure):
    """`aio_candidate`, of c/kernel.c."""

    _fields_ = (
        ("kernel", c_void_p),
        ("arrays", c_void_p),
        ("sizes", c_void_p),
        ("threads", c_size_t),
        ("arena_and_turn", c_size_t * 5),
    )


class KernelCall:
    """A kernel with its arguments. `runtime` and `library` come from `backend.link`."""

    def __init__(
        self,
        runtime: Path,
        library: Path,
        symbol: str,
        arrays: Sequence[NDArray[Any] | None],
        sizes: Sequence[int],
        threads: int,
    ) -> None:
        self._runtime = _load_runtime(runtime)
        code = c_interface.load_code(library.read_bytes())
        self._arrays = list(arrays)  # C holds only their addresses.
        self._pointers, self._sizes = _pointers_to(arrays), (c_int64 * len(sizes))(*sizes)
        kernel = ctypes.cast(code[symbol], c_void_p)
        arguments = ctypes.addressof(self._pointers), ctypes.addressof(self._sizes)
        self._candidate = ctypes.pointer(_Candidate(kernel, *arguments, threads))
        self._finalizer = weakref.finalize(self, _release, self._runtime, self._candidate, code)

    def run(self) -> None:
        self.time(1)

    def time(self, calls: int, rotate: tuple[int, Sequence[NDArray[Any]]] | None = None) -> float:
        """The seconds of so many calls in all.

        `rotate` is a position among the arrays and copies of that array. Each call gets the next
        copy, so that it finds its weights as cold as it would in a model.
        """
        if not self._finalizer.alive:
            raise ValueError("The kernel is closed.")
        if (output := self._arrays[-1]) is not None and output.size == 0:
            return 0.0
        position, copies = rotate or (0, ())
        seconds = ctypes.c_double()
        if status := self._runtime.aiotune_time_kernel(
            self._candidate,
            calls,
            range(len(self._arrays))[position],
            _pointers_to(copies),
            len(copies),
            ctypes.byref(seconds),
        ):
            raise c_interface.failure(self._runtime, status)
        return seconds.value

    def close(self) -> None:
        self._finalizer()


@functools.cache
def _load_runtime(path: Path) -> ctypes.CDLL:
    return c_interface.load_runtime(path.read_bytes())


def _pointers_to(arrays: Sequence[NDArray[Any] | None]) -> "ctypes.Array[c_void_p]":
    addresses = [None if array is None else address(array) for array in arrays]
    return (c_void_p * len(arrays))(*addresses)


def _release(runtime: ctypes.CDLL, candidate: Any, code: ctypes.CDLL) -> None:
    runtime.aiotune_release_kernel(candidate)
    c_interface.unload(code)
