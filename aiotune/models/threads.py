"""The threads of TVM's runtime."""

import os
import sys
import threading

_SHARE_ALL_CORES = -3
_local = threading.local()


def use_threads(count: int) -> None:
    """TVM has a pool for each calling thread. Left alone it takes half the cores, and pins them."""
    if getattr(_local, "count", None) != count:
        import tvm_ffi

        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        configure = tvm_ffi.get_global_func("runtime.config_threadpool")
        configure(_SHARE_ALL_CORES, min(count, len(cores)), [str(core) for core in cores])
        _local.count = count
