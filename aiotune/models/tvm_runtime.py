"""TVM's runtime without its compiler, which would take a second and 150 MB to import."""

import ctypes
import functools
import importlib.util
import os
import sys
import threading
from pathlib import Path
from typing import Any

from aiotune.imports import hidden

_SHARE_ALL_CORES = -3
_local = threading.local()


@functools.cache
def runtime() -> Any:
    """The `tvm_ffi` module, with the runtime's functions in its registry."""
    # By default its idle threads spin for 150 ms, on cores that other work needs.
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "20000")
    with hidden("torch", "ml_dtypes"):
        import tvm_ffi
    spec = importlib.util.find_spec("tvm")
    assert spec is not None and spec.origin is not None
    (library,) = Path(spec.origin).parent.glob("lib/libtvm_runtime.*")
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return tvm_ffi


def use_threads(count: int) -> None:
    """TVM has a pool for each calling thread. Left alone it takes half the cores, and pins them."""
    if getattr(_local, "count", None) != count:
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        configure = runtime().get_global_func("runtime.config_threadpool")
        configure(_SHARE_ALL_CORES, min(count, len(cores)), [str(core) for core in cores])
        _local.count = count
