"""Numeric types that NumPy lacks, such as bfloat16 and the float8s of ml_dtypes and PyTorch.

They are compared in a wider type of NumPy's, whose metadata keeps the precision that they had.
PyTorch and CuPy are never imported here: only a library that is loaded can have made a value.
"""

import importlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.measure.arg_roles import Out, is_tensor

_MANTISSA_BITS = {"bfloat16": 7, "bcomplex32": 7, "complex32": 10}


def to_numpy(value: Any) -> NDArray[Any]:
    """An array, tensor or number on the host, in a type that NumPy can compute with."""
    if is_tensor(value):
        tensor = value.detach().cpu().resolve_conj()
        if (wide := _wider_type(str(value.dtype).removeprefix("torch."))) is None:
            return np.asarray(tensor.numpy())
        return np.asarray((tensor.cfloat() if wide.kind == "c" else tensor.float()).numpy()).view(
            wide
        )
    if (cupy := sys.modules.get("cupy")) is not None and isinstance(value, cupy.ndarray):
        value = value.get()
    array = np.asarray(value)
    if not is_ml_dtype(array.dtype):
        return array
    wide = _wider_type(array.dtype.name) or np.dtype(np.int8)  # The others are int4 and its like.
    return array.astype(wide).view(wide)


def for_compiled_code(arg: Any) -> Any:
    """A tensor, or an `out` of a PyTorch type, in NumPy's terms. Anything else stays as it is."""
    if isinstance(arg, Out) and not isinstance(arg.dtype, np.dtype):
        empty = sys.modules["torch"].empty(0, dtype=arg.dtype)
        return Out(arg.shape, for_compiled_code(empty).dtype)
    if not is_tensor(arg):
        return arg
    if not (array := to_numpy(arg)).dtype.metadata:
        return array
    name = str(arg.dtype).removeprefix("torch.")
    try:
        return array.astype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise InputError(f"A compiled kernel needs the package ml_dtypes to take {name}.") from None


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


def mantissa_bits(dtype: np.dtype[Any]) -> int | None:
    """The precision of a float or complex type, or of the narrowest such field in a struct."""
    dtype = dtype.base
    if dtype.names:
        fields = (mantissa_bits(dtype[name]) for name in dtype.names)
        return min(filter(None, fields), default=None)
    if is_ml_dtype(dtype):
        dtype = _wider_type(dtype.name) or np.dtype(np.int8)
    if dtype.kind not in "fc":
        return None
    metadata: Mapping[str, int] = dtype.metadata or {}
    return metadata.get("mantissa_bits", np.finfo(dtype).nmant)


def _wider_type(name: str) -> np.dtype[Any] | None:
    spelt = re.fullmatch(r"float\d_e\dm(\d)[a-z]*|float8_e4m(3)b11fnuz", name)
    bits = max(int(spelt[1] or spelt[2]), 1) if spelt else _MANTISSA_BITS.get(name)
    if bits is None:
        return None
    return np.dtype("c8" if "complex" in name else "f4", metadata={"mantissa_bits": bits})
