"""Checks that the `models` extra is installed, without importing it."""

import functools
import importlib.util
from importlib import metadata

from aiotune.core.imports import missing_extra

TVM_VERSION = "0.27.0.post1"
_WANTED = {"apache-tvm": TVM_VERSION, "apache-tvm-ffi": "0.1.14.post1", "onnx": None}
_WANTED |= dict.fromkeys(["onnx-ir", "onnx-shape-inference", "onnxruntime", "onnxscript"])


@functools.cache
def require_extra() -> None:
    for package, wanted in _WANTED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or wanted not in (None, found):
            lack = "is not installed" if found is None else f"is {found}, not {wanted}"
            raise missing_extra("A model", "models", f"{package} {lack}")
    if importlib.util.find_spec("onnxruntime") is None:  # Its metadata can outlive its files.
        raise missing_extra("A model", "models", "onnxruntime cannot be imported")
