"""Calls the shared libraries that `CBuilder` makes, through ctypes, in a run worker."""

import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from aiotune.core import machine
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import Reply
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.process.float_mode import OpenMPThreads, call_in_default_mode
from aiotune.tasks.c.arguments import arg_types_of, packed
from aiotune.tasks.c.over_reads import OverReadSearch

T = TypeVar("T")

_copies = itertools.count()
_usable_cores = functools.cache(machine.usable_cores)  # It reads files, so workloads share it.


class EntryPoint:
    """The function that `CBuilder` adds. It takes the arguments' addresses and a count of calls.

    It is called in the default floating-point mode, and leaves the caller's mode as it was.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self.function = library.aiotune_call
        self.function.argtypes, self.function.restype = (ctypes.c_void_p, ctypes.c_long), None
        self._threads = OpenMPThreads(library)

    def __call__(self, addresses: Any, calls: int) -> None:
        self.guard(self.function, addresses, calls)

    def guard(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work`, which calls the bare function, and undo its changes to any thread's mode."""

        def run() -> T:
            result = work(*arguments)
            self._threads.reset_after_call()
            return result

        return call_in_default_mode(run)


class CHarness(KernelHarness):
    compiled = True
    _own_copies: dict[str | None, Candidate] | None = None

    def __init__(self, spec: CheckSpec, compiler_folder: str) -> None:
        super().__init__(spec)
        self._compiler_folder = compiler_folder

    def open(self) -> list[str]:
        """Returns the type of each argument, from which the builder writes the call."""
        add_dll_directories(self._compiler_folder)
        super().open()
        values = self.arguments.values
        arg_types = arg_types_of(values)
        # Every argument is passed by its address, so a scalar is kept in an array of its own.
        self._arrays = [
            value if arg_type == "pointer" else packed(value, arg_type)
            for value, arg_type in zip(values, arg_types, strict=True)
        ]
        self._pointers = [at for at, arg_type in enumerate(arg_types) if arg_type == "pointer"]
        addresses = [array.ctypes.data for array in self._arrays]
        self._addresses = (ctypes.c_void_p * len(values))(*addresses)
        return arg_types

    @property
    def cpu_cores(self) -> int:
        return _usable_cores()

    def check_reads(self, artifact: str | None, seconds: float) -> None:
        assert artifact is not None
        self.arguments.reset(None)
        folders = [*os.get_exec_path(), self._compiler_folder]
        arguments = [array.tobytes() for array in self._arrays]
        index = OverReadSearch(artifact, folders, arguments, self._pointers, seconds).find()
        if index is not None:
            raise Failure(Status.WRONG_ANSWER, f"it reads past the end of args[{index}]")

    def load_own_copies(self) -> Reply:
        self._own_copies = self._own_copies or {}
        return super().load_own_copies()

    def load(self, config: Config, artifact: str | None) -> Candidate:
        if self._own_copies is None:
            return self._load(artifact)
        if artifact not in self._own_copies:
            self._own_copies[artifact] = self.load_afresh(config, artifact)
        return self._own_copies[artifact]

    def load_afresh(self, config: Config, artifact: str | None) -> Candidate:
        """A copy of the library has static variables of its own."""
        assert artifact is not None
        folder, name = os.path.split(artifact)
        # The system knows a loaded library by its path, so no path may be used twice.
        own = tempfile.mkdtemp(prefix=f"{next(_copies)}-", dir=folder)
        try:
            return self._load(shutil.copy(artifact, f"{own}/{name}"))
        finally:
            shutil.rmtree(own, ignore_errors=True)  # Windows keeps it until its build goes.

    def _load(self, artifact: str | None) -> Candidate:
        # Never unloaded: OpenMP's idle threads may still be running its code. The pool replaces the
        # worker before libraries pile up.
        try:
            return functools.partial(load_entry_point(artifact), self._addresses)
        except OSError as error:
            reason = str(error).replace(f"{artifact}: ", "")
            if "symbol" in reason:
                reason += "\nAdd its library to flags= (-lNAME, or -fopenmp for OpenMP)."
            elif "failed to map" in reason:
                reason += "\nSet TMPDIR to a folder that is not mounted noexec."
            raise Failure(Status.BUILD_ERROR, f"the library does not load: {reason}") from None

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        """Only the bare function is timed, since restoring the mode is no part of its cost."""
        assert isinstance(candidate, functools.partial) and isinstance(candidate.func, EntryPoint)
        entry = candidate.func
        bare = functools.partial(entry.function, *candidate.args)
        return entry.guard(super().clock, bare, calls)


def load_entry_point(library: str | None) -> EntryPoint:
    # A library that was linked with -ffast-math turns flush-to-zero on as it loads.
    return EntryPoint(call_in_default_mode(ctypes.CDLL, library))


def add_dll_directories(compiler_folder: str) -> None:
    """On Windows, Python does not look along PATH, nor beside MinGW for its OpenMP and C++."""
    if sys.platform == "win32":
        for folder in (*os.get_exec_path(), compiler_folder):
            with contextlib.suppress(OSError):
                os.add_dll_directory(folder)
