"""TVM on an NVIDIA GPU: its CUDA runtime, and the compiler that its generated code goes to."""

import contextlib
import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from aiotune.core.errors import InputError
from aiotune.core.imports import install_command, missing_extra
from aiotune.models.backend.tvm_import import tvm, tvm_ffi
from aiotune.tasks.device import cuda_toolkit, discovery
from aiotune.tasks.device.cuda_flags import architectures_in

_CUDA = 13  # The version that TVM's wheel is linked against.
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_LIBRARY = "tvm_runtime_cuda.dll" if sys.platform == "win32" else "libtvm_runtime_cuda.so"
_COMPILER = "tvm_callback_cuda_compile"
_swapping = threading.RLock()


@functools.cache
def load() -> str | None:
    """Loads the runtime, or says why it cannot. TVM's own attempt misses NVIDIA's wheels."""
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return "this machine has no NVIDIA driver"
    if (major := version.value // 1000) < _CUDA:
        return f"TVM needs a driver for CUDA {_CUDA}, and this machine's is for CUDA {major}"
    if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return None
    if not (library := Path(tvm.__file__).with_name("lib") / _LIBRARY).exists():
        return "this build of TVM has no CUDA runtime"
    try:
        cuda_toolkit.load_from_wheel("cudart", _CUDA)
        ctypes.CDLL(str(library))
    except OSError as error:
        beside_12 = discovery.is_installed("cuda")
        fix = install_command(f"nvidia-cuda-runtime=={_CUDA}.*" if beside_12 else "aiotune[cuda]")
        return f"TVM's CUDA runtime does not load ({error}; to install that, run: {fix})"
    return None


def why_no_gpu(architecture: str | None = None) -> str | None:
    """Why TVM cannot use a GPU here, or run a binary for `architecture` on it, if it cannot."""
    if reason := load():
        return reason
    if not (gpu := tvm.cuda()).exist:
        return "this machine shows no NVIDIA GPU"
    asked = architectures_in(architecture or "")
    if asked and not asked[0].binary_runs_on(_capability()):
        return f"this machine's GPU, {gpu.device_name}, is {own_architecture()}"
    return None


def own_architecture() -> str:
    return f"sm_{_capability()}"


def _capability() -> int:
    return int(tvm.cuda().compute_version.replace(".", ""))


def require_compiler() -> None:
    """Raises `InputError` unless NVRTC is installed, and can compile for the first GPU."""
    _require_extra()
    if (gpu := discovery.all_devices("cuda")[0]).unsupported_reason:
        raise InputError(f"Cannot compile for {gpu.name}: {gpu.unsupported_reason}")


def _require_extra() -> None:
    if not discovery.is_installed("cuda"):
        raise missing_extra("A model on a GPU", "cuda", "cuda-bindings is not installed")


@contextlib.contextmanager
def compiling_for(architecture: str) -> Iterator[None]:
    """Have TVM's CUDA code compiled as a `CudaKernel`'s is, where its runtime loads.

    TVM's own callback needs a toolkit, and passes `--use_fast_math`, whose `tanh` has 11 bits.
    Without the runtime, a library keeps the source, which is compiled when it is loaded.
    """

    def compile_source(source: str) -> bytes:
        _require_extra()
        from aiotune.tasks.device.cuda_compiler import Nvrtc

        return Nvrtc([f"--gpu-architecture={architecture}"]).compile(source.encode())[0]

    load()
    importlib.import_module("tvm.support.nvcc")  # It registers TVM's own, which is put back.
    with _swapping:
        original = tvm_ffi.get_global_func(_COMPILER)
        tvm_ffi.register_global_func(_COMPILER, compile_source, override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_COMPILER, original, override=True)
