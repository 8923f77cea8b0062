"""Saves and restores a thread's floating-point mode: rounding, flush-to-zero and traps.

Loading a library that was linked with -ffast-math changes the mode, and so may any call. C's
<fenv.h> covers every CPU's registers: MXCSR and the x87 control word on x86, and FPCR on Arm.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_Environment = ctypes.c_uint64 * 16  # Larger than any system's `fenv_t`.
_libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
if not hasattr(_libm, "fegetenv"):  # The interpreter may be linked without it.
    _libm = ctypes.CDLL("libm.so.6")

_DEFAULT: Any
if sys.platform == "linux":
    _DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV.
elif sys.platform == "darwin":
    _DEFAULT = _Environment.in_dll(_libm, "_FE_DFL_ENV")
else:
    _libm.fegetenv(_DEFAULT := _Environment())


def reset() -> None:
    """Put this thread in the mode that a program starts in, after code that may have left it.

    New threads inherit the mode, so if it was left, GCC's OpenMP threads are reset too.
    """
    if _reset_thread() and (openmp := _loaded_gomp()):
        _in_every_thread(openmp, _libm.fesetenv)


def _loaded_gomp() -> ctypes.CDLL | None:
    """GCC's OpenMP runtime, if this process has it."""
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return ctypes.CDLL("libgomp-1.dll") if find("libgomp-1.dll") else None
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD) if sys.platform == "linux" else None
    return None


def call_in_default_mode(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in the default mode, and then put this thread's own mode back."""
    _libm.fegetenv(saved := _Environment())
    try:
        _libm.fesetenv(_DEFAULT)
        return function(*arguments)
    finally:
        _libm.fesetenv(saved)


def _reset_thread(tiny: float = sys.float_info.min, small: float = 2.0**-60) -> bool:
    """Reset this thread's mode. Returns whether it flushed to zero or rounded another way."""
    _libm.feholdexcept(_Environment())  # So that the arithmetic below cannot trap.
    is_default = tiny / 2 * 2 == tiny and 1 + small == 1 - small
    _libm.fesetenv(_DEFAULT)
    return not is_default


class OpenMPThreads:
    """Resets the threads of a library's OpenMP runtime, which outlive calls and serve others too.

    That takes a parallel region, so it follows only each thread's first call, until the library
    has been seen to change a mode. GCC's, LLVM's and Intel's runtimes all have `GOMP_parallel`.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        if sys.platform == "win32":  # A DLL does not give the functions of those that it needs.
            library = _loaded_gomp() or library
        self._library = library
        self._present = all(hasattr(library, f) for f in ("GOMP_parallel", "omp_get_max_threads"))
        self._changes_mode = False
        self._caller = threading.local()

    def reset_after_call(self) -> None:
        if not self._present:
            return
        if self._changes_mode or _reset_thread():
            self._changes_mode = True
            _in_every_thread(self._library, _libm.fesetenv)
        elif not hasattr(self._caller, "inspected"):
            self._caller.inspected = True
            _in_every_thread(self._library, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._inspect))

    def _inspect(self, _: object) -> None:
        if _reset_thread():
            self._changes_mode = True


def _in_every_thread(openmp: ctypes.CDLL, function: Any) -> None:
    # A team of two or more ends the pool's other threads; a team of one leaves them be.
    openmp.GOMP_parallel(function, _DEFAULT, max(openmp.omp_get_max_threads(), 2), 0)
