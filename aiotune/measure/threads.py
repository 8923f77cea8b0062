"""Notices a thread that a candidate has left busy, which would slow all that is timed after it."""

import os
import sys
import threading
import time

_LOOK_SECONDS = 0.01
_GRACE_SECONDS = 0.35
"""The idle threads of OpenMP and BLAS spin for up to 0.2 s before they sleep."""


def count() -> int:
    """Outside Linux, only Python's own are seen."""
    if sys.platform == "linux":
        return os.stat("/proc/self/task").st_nlink
    return threading.active_count()


def stay_busy() -> bool:
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_LOOK_SECONDS if sys.platform != "win32" else 4 * _LOOK_SECONDS)
        if time.process_time() - before < _LOOK_SECONDS / 10:
            return False
    return True
