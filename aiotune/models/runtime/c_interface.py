"""c/aiotune.h for ctypes, and the loading of a library's code from memory."""

import _ctypes
import contextlib
import ctypes
import itertools
import os
import sys
import tempfile
import time
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any, BinaryIO

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, InputError

TENSOR_FORMAT = "PPN"
"""`Tensor`, for `struct`, which fills an array of them faster than ctypes does."""

_FALLBACK_FAILED = 5
_DESCRIPTORS = "/proc/self/fd/"
_LOADING_SECONDS = 60
_loads = itertools.count()


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", POINTER(c_int64)), ("rank", c_size_t))


class StepTiming(ctypes.Structure):
    _fields_ = (("task", c_char_p), ("seconds", c_double))


class Value(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("tensor", Tensor),
        ("strides", POINTER(c_int64)),
    )


FallbackCallback = ctypes.CFUNCTYPE(c_int, py_object, c_size_t, POINTER(Tensor), POINTER(Tensor))
TraceCallback = ctypes.CFUNCTYPE(None, py_object, POINTER(Value))


class Options(ctypes.Structure):
    _fields_ = (
        ("threads", c_size_t),
        ("timings", POINTER(StepTiming)),
        ("fallback", FallbackCallback),
        ("trace", TraceCallback),
        ("context", py_object),
        ("choice", c_size_t),
    )


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "aiotune_open_descriptor": (c_int, [c_int, c_char_p, c_void_p]),
    "aiotune_close": (None, [c_void_p]),
    "aiotune_weights": (c_void_p, [c_void_p]),
    "aiotune_step_count": (c_size_t, [c_void_p]),
    "aiotune_output_shapes": (c_int, [c_void_p, c_char_p, c_void_p]),
    "aiotune_run": (c_int, [c_void_p, c_char_p, c_char_p, c_void_p]),
    "aiotune_error": (c_char_p, []),
    "aiotune_time_kernel": (c_int, [c_void_p, c_size_t, c_size_t, c_void_p, c_size_t, c_void_p]),
    "aiotune_release_kernel": (None, [c_void_p]),
}


def load_runtime(code: bytes) -> ctypes.CDLL:
    """Load a library that holds the C runtime."""
    library = load_code(code)
    for name, (result, arguments) in _SIGNATURES.items():
        function = library[name]
        function.restype, function.argtypes = result, arguments
        setattr(library, name, function)
    return library


def load_code(code: bytes) -> ctypes.CDLL:
    """Load a private copy, which a later change to its file cannot harm.

    Each copy has a name of its own, as the system hands back the old code of a name that it knows.
    """
    if sys.platform == "win32":
        return _load_dll(code)
    refusal = None
    if hasattr(os, "memfd_create"):
        try:
            return _load_from_memory(code)
        except OSError as error:  # A system may forbid memory files, or have no /proc.
            refusal = OSError(str(error))
    try:
        with tempfile.NamedTemporaryFile(suffix=f"-{next(_loads)}-model.so") as copy:
            copy.write(code)
            copy.flush()
            return ctypes.CDLL(copy.name)
    except OSError as error:
        raise refusal or error from None


def descriptor_of(file: BinaryIO) -> int:
    """What `aiotune_open_descriptor` takes."""
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(file.fileno())
    return file.fileno()


if sys.platform == "win32":

    def _load_dll(code: bytes) -> ctypes.CDLL:
        """A DLL cannot be deleted while it is loaded, so each load removes what others left."""
        (folder := machine.user_folder() / "loaded").mkdir(exist_ok=True)
        for left in folder.iterdir():
            with contextlib.suppress(OSError):
                if left.stat().st_mtime < time.time() - _LOADING_SECONDS:
                    left.unlink()
        with tempfile.NamedTemporaryFile(suffix=".dll", dir=folder, delete=False) as copy:
            copy.write(code)
        return ctypes.CDLL(copy.name)

    def unload(library: ctypes.CDLL) -> None:
        _ctypes.FreeLibrary(library._handle)
        with contextlib.suppress(OSError):  # A library whose threads have started stays loaded.
            Path(library._name).unlink()

else:

    def _load_from_memory(code: bytes) -> ctypes.CDLL:
        """The descriptor stays open while the code is loaded. Backtraces, such as TVM's, read each
        loaded library by its name, and crash if that has come to mean another file."""
        with open(os.memfd_create("aiotune model"), "wb") as file:
            file.write(code)
            file.flush()
            descriptor = os.dup(file.fileno())
        try:
            return ctypes.CDLL(f"{_DESCRIPTORS}{descriptor}")
        except OSError:
            os.close(descriptor)
            raise

    def unload(library: ctypes.CDLL) -> None:
        _ctypes.dlclose(library._handle)
        if library._name.startswith(_DESCRIPTORS):
            try:
                _ctypes.dlclose(ctypes.CDLL(library._name, os.RTLD_NOLOAD)._handle)
            except OSError:  # It is gone, as nothing else held it.
                os.close(int(library._name.removeprefix(_DESCRIPTORS)))


def failure(library: ctypes.CDLL, status: int) -> AiotuneError:
    """The exception for this thread's last failed call."""
    kind = AiotuneError if status == _FALLBACK_FAILED else InputError
    return kind(library.aiotune_error().decode(errors="replace"))
