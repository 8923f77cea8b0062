"""TVM's runtime without its compiler, which would take a second and 150 MB to import."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from aiotune.core.imports import hide_packages

T = TypeVar("T")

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


def call_with_threads(count: int, work: Callable[[], T]) -> T:
    """Call `work` with a pool of `count` threads, from any thread.

    On Windows, a thread that has a pool deadlocks as it ends: it joins the pool under the loader's
    lock. So there, the pool belongs to a thread that never ends.
    """

    def call() -> T:
        use_threads(count)
        return work()

    if sys.platform != "win32":
        return call()
    future: Future[T] = Future()
    _lasting_thread().put((call, future))
    return future.result()


@functools.cache
def _lasting_thread() -> SimpleQueue[tuple[Callable[[], Any], Future[Any]]]:
    """Start it, and give its queue. An executor's thread would be ended at exit."""
    calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()

    def answer(call: Callable[[], Any], future: Future[Any]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    def serve() -> None:
        while True:
            answer(*calls.get())

    threading.Thread(target=serve, name="aiotune-tvm", daemon=True).start()
    return calls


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
