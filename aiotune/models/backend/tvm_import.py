"""Imports TVM's compiler quickly. Only workers may import this module."""

from aiotune.core.imports import hide_packages

with hide_packages("torch", "ml_dtypes"):  # tvm_ffi would import them, which takes seconds.
    import tvm
    import tvm_ffi

__all__ = ["tvm", "tvm_ffi"]
