"""Which values can be passed to C, and their bytes. The entry point gets the address of each."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.measure.arg_roles import InOut, Out
from aiotune.measure.dtypes import for_compiled_code, is_ml_dtype

_ALIGNMENT = 64  # Bytes, for a struct that holds vectors.


def arg_types_of(args: Sequence[Any]) -> list[str]:
    arg_types = []
    for index, arg in enumerate(args):
        if (arg_type := arg_type_of(for_compiled_code(arg))) is None:
            raise InputError(
                f"args[{index}] ({type(arg).__name__}) cannot be passed to C. Give an int of up to "
                "64 bits, a float, a complex number, None, or a NumPy array or struct of numbers "
                "in this machine's byte order."
            )
        arg_types.append(arg_type)
    return arg_types


def arg_type_of(arg: Any) -> str | None:
    """How a value is passed, if it can be. The compiler converts a number to its parameter's."""
    if arg is None:
        return "null"
    if isinstance(arg, Out | InOut):
        return "pointer"
    if isinstance(arg, ctypes.Structure | ctypes.Union):
        return f"struct{ctypes.sizeof(arg)}"
    if isinstance(arg, np.ndarray | np.void):
        if arg.dtype.hasobject or not arg.dtype.isnative:
            return None
        return "pointer" if isinstance(arg, np.ndarray) else f"struct{arg.nbytes}"
    if isinstance(arg, complex | np.complexfloating):
        return "complex"
    if isinstance(arg, float | np.floating):
        return "float64"
    if isinstance(arg, np.generic) and is_ml_dtype(arg.dtype):
        return "complex" if "complex" in arg.dtype.name else "float64"
    if isinstance(arg, int | np.integer | np.bool_) and -(2**63) <= int(arg) < 2**64:
        return "int64" if int(arg) < 2**63 else "uint64"
    return None


def packed(value: Any, arg_type: str) -> NDArray[Any]:
    """An array that holds a value which is not itself one."""
    if arg_type in ("int64", "uint64", "float64"):
        return np.array(value, arg_type)
    data = b""
    if arg_type == "complex":  # It is there in each precision, at the offset that is its size.
        for dtype in map(np.dtype, (np.complex64, np.complex128, np.clongdouble)):
            with np.errstate(over="ignore"):
                data = (
                    data[: dtype.itemsize].ljust(dtype.itemsize) + np.array(value, dtype).tobytes()
                )
    elif value is not None:
        data = value.tobytes() if isinstance(value, np.void) else bytes(value)
    memory = np.empty(len(data) + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][: len(data)]
    aligned[:] = np.frombuffer(data, np.uint8)
    return aligned
