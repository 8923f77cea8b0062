"""Loads a shared library, built by `CBuilder`, as a candidate."""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

import numpy as np

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness


class CHarness(KernelHarness):
    compiled = True

    def __init__(self, checking: CheckSpec, compiler_folder: str) -> None:
        super().__init__(checking)
        self._compiler_folder = compiler_folder

    def open(self) -> list[str]:
        """Returns the kind of each argument, from which the builder writes the call."""
        allow_libraries(self._compiler_folder)
        super().open()
        values = self.arguments.values
        kinds = [kind_of(value, at) for at, value in enumerate(values)]
        self._cells = [
            value if kind == "pointer" else np.array(value, kind)
            for value, kind in zip(values, kinds, strict=True)
        ]
        self._addresses = (ctypes.c_void_p * len(values))(*(one.ctypes.data for one in self._cells))
        return kinds

    def load(self, config: Config, artifact: str | None) -> Candidate:
        # Never unloaded: that would pull the code from under OpenMP's idle threads. The pool
        # replaces the worker before libraries pile up.
        try:
            entry = ctypes.CDLL(artifact).aiotune_call
        except OSError as error:
            reason = str(error).replace(f"{artifact}: ", "")
            if "symbol" in reason:
                reason += "\nAdd its library to flags= (-lNAME, or -fopenmp for OpenMP)."
            elif "failed to map" in reason:
                reason += "\nSet TMPDIR to a folder that is not mounted noexec."
            raise Failure(Status.BUILD_ERROR, f"the library does not load: {reason}") from None
        entry.argtypes, entry.restype = (ctypes.c_void_p, ctypes.c_long), None
        return functools.partial(entry, self._addresses)


def allow_libraries(compiler_folder: str) -> None:
    """On Windows, Python does not look along PATH, nor beside MinGW for its OpenMP and C++."""
    if sys.platform == "win32":
        for folder in (*os.get_exec_path(), compiler_folder):
            with contextlib.suppress(OSError):
                os.add_dll_directory(folder)


def kind_of(value: Any, at: int) -> str:
    """How an argument crosses into C. The compiler converts a scalar to the parameter's type."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.isnative:
        return "pointer"
    if isinstance(value, float | np.floating):
        return "float64"
    if isinstance(value, int | np.integer | np.bool_) and -(2**63) <= int(value) < 2**64:
        return "int64" if int(value) < 2**63 else "uint64"
    raise InputError(
        f"args[{at}] ({type(value).__name__}) cannot be passed to C. Give an int of up to 64 bits, "
        "a float, or a NumPy array of numbers in this machine's byte order."
    )
