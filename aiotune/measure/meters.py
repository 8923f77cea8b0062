"""Measures the memory and the energy that calls take, and empties caches between them."""

import contextlib
import ctypes
import functools
import gc
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import InputError

Meter = Callable[[], float]
"""Joules so far."""

_POWERCAP = Path("/sys/class/powercap")
_MAX_FLUSH = 512 << 20
_WATCH_SECONDS = 0.001
_ENERGY_SECONDS = 0.1
"""Energy counters step about once a millisecond, and a GPU's far less often."""


def memory_of(prepare: Callable[[], None], call: Callable[[], object]) -> float:
    """The most bytes that one call holds, beyond what was held before it."""
    prepare()
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # Or a call could reuse, unseen, what an earlier one freed.
    # Python's and NumPy's allocations are traced exactly. C's are seen only as resident pages.
    resident = (_resident_peak if sys.platform == "linux" else _sampled_peak)(call)
    prepare()
    tracemalloc.start()
    try:
        call()
        return float(max(tracemalloc.get_traced_memory()[1], resident))
    finally:
        tracemalloc.stop()


def energy_of(run: Callable[[int], float], meter: Meter) -> float:
    """Joules per call. `run(n)` makes n calls."""
    calls, before, start = 0, meter(), time.perf_counter()
    while time.perf_counter() - start < _ENERGY_SECONDS:
        run(batch := 1 + calls // 2)
        calls += batch
    return float(meter() - before) / calls


class RaplMeter:
    """The energy of all the CPU's packages, as Linux reports it."""

    def __init__(self, powercap: Path = _POWERCAP) -> None:
        try:
            zones = [one for one in powercap.glob("intel-rapl:*") if one.name.count(":") == 1]
            self._zones = [one for one in zones if (one / "name").read_text().startswith("package")]
            self._ranges = [int((one / "max_energy_range_uj").read_text()) for one in self._zones]
            self._latest = self._read()
        except OSError as error:
            raise InputError(
                f"energy cannot be measured: {error.filename}: {error.strerror}. Make it readable, "
                "or give energy_meter=."
            ) from None
        if not self._zones:
            raise InputError(
                f"energy cannot be measured: there are no RAPL counters in {powercap}. Give "
                "energy_meter=, a function that returns the joules used so far."
            )
        self._microjoules = 0

    def __call__(self) -> float:
        earlier, self._latest = self._latest, self._read()
        steps = zip(self._latest, earlier, self._ranges, strict=True)
        self._microjoules += sum((now - then) % wrap for now, then, wrap in steps)
        return self._microjoules / 1e6

    def _read(self) -> list[int]:
        return [int((zone / "energy_uj").read_text()) for zone in self._zones]


class ProgramWatch:
    """Finds the peak resident bytes of a program's largest process."""

    peak = 0

    def wait(self, process: subprocess.Popen[bytes]) -> int:
        while True:
            self.peak = max(self.peak, _peak_of(process.pid))
            if sys.platform == "win32":
                if (code := process.poll()) is not None:
                    return code
            elif (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                exact = ended[2].ru_maxrss << (0 if sys.platform == "darwin" else 10)
                # Linux starts a child's count at its parent's peak, so a lower one is hidden.
                if sys.platform != "linux" or exact > 1.05 * _peak_of(os.getpid()):
                    self.peak = exact
                process.returncode = os.waitstatus_to_exitcode(ended[1])
                return process.returncode
            time.sleep(_WATCH_SECONDS)


def evict_caches() -> None:
    _eviction_buffer().max()  # Only read, so that the kernel does not pay for our write-backs.


@functools.cache
def _eviction_buffer() -> Any:
    import numpy as np  # The worker of a command needs it for nothing else.

    return np.ones(min(2 * machine.largest_cache(), _MAX_FLUSH) // 8, np.uint64)


def _peak_of(pid: int) -> int:
    """Zero if it has ended."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{pid}/status").read_bytes()
            return int(status.partition(b"VmHWM:")[2].split()[0]) << 10
    else:
        import psutil

        with contextlib.suppress(psutil.Error):
            found = psutil.Process(pid).memory_info()
            return int(getattr(found, "peak_wset", found.rss))
    return 0


def _resident_peak(call: Callable[[], object]) -> int:
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Brings the peak down to the present.
    except OSError as error:
        raise InputError(f"memory cannot be measured: {error}") from None
    before = _peak_of(os.getpid())
    call()
    return _peak_of(os.getpid()) - before


def _sampled_peak(call: Callable[[], object]) -> int:
    import psutil

    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.0005):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return int(max(*sizes, process.memory_info().rss) - sizes[0])
