"""Checks that the `models` extra is installed, without importing it."""

import functools
import sys
from importlib import metadata

from aiotune.errors import InputError
from aiotune.machine import shell_line

TVM_VERSION = "0.27.0.post1"
_WANTED = {"apache-tvm": TVM_VERSION, "apache-tvm-ffi": "0.1.14.post1", "onnx": None}


@functools.cache
def require_extra() -> None:
    for package, wanted in _WANTED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or wanted not in (None, found):
            lack = "is not installed" if found is None else f"is {found}, not {wanted}"
            pins = [f"{name}=={pin}" if pin else name for name, pin in _WANTED.items()]
            raise InputError(
                f"Models need the extra aiotune[models], but {package} {lack}. In a clone of "
                f'aiotune, run: pip install ".[models]". Or anywhere: '
                f"{shell_line([sys.executable, '-m', 'pip', 'install', *pins])}"
            )
