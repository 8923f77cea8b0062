"""TVM's runtime without its compiler, which would take a second and 150 MB to import."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiotune.core.imports import hide_packages

_ONE_CORE_EACH, _SHARE_ALL_CORES = -2, -3  # Affinity modes of TVM's thread pool.
_LIBRARY = {"win32": "tvm_runtime.dll", "darwin": "libtvm_runtime.dylib"}
_local = threading.local()


@functools.cache
def runtime() -> Any:
    """The `tvm_ffi` module, with the runtime's functions in its registry."""
    # By default its idle threads spin for 150 ms, on cores that other work needs.
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "20000")
    with hide_packages("torch", "ml_dtypes"):
        import tvm_ffi
    spec = importlib.util.find_spec("tvm")
    assert spec is not None and spec.origin is not None
    library = Path(spec.origin).with_name("lib") / _LIBRARY.get(sys.platform, "libtvm_runtime.so")
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return tvm_ffi


def use_threads(count: int) -> None:
    """Size this calling thread's own pool. By default TVM takes half the cores, and pins them."""
    if getattr(_local, "count", None) != count:
        _configure(_SHARE_ALL_CORES, count)
        _local.count = count


@contextlib.contextmanager
def pinned_threads(count: int) -> Iterator[None]:
    """Pin a thread to each core, for a short timing on all the cores.

    With no core idle, Linux wakes a thread on its waker's core, and moves it only after the timing.
    """
    cores = _cores()
    if sys.platform != "linux" or not 1 < len(cores) <= count:
        yield
        return
    _configure(_ONE_CORE_EACH, count)
    _local.count = None
    os.sched_setaffinity(0, cores[:1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _cores() -> list[int]:
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    return sorted(cores)


def _configure(mode: int, count: int) -> None:
    cores, configure = _cores(), runtime().get_global_func("runtime.config_threadpool")
    configure(mode, min(count, len(cores)), [str(core) for core in cores])
