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
from aiotune.core.advice import advice
from aiotune.core.errors import InputError

Meter = Callable[[], float]
"""Returns the joules used so far."""

_POWERCAP = Path("/sys/class/powercap")
_MAX_FLUSH_BYTES = 512 << 20
_POLL_SECONDS = 0.001
_ENERGY_SECONDS = 0.1  # Energy counters step about once a millisecond, and a GPU's far less often.


def return_freed_memory() -> None:
    """Give the system what the C allocator has kept of freed blocks."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def peak_memory(prepare: Callable[[], None], call: Callable[[], object]) -> float:
    """The most bytes that one call holds, beyond what was held before it."""
    prepare()
    gc.collect()
    return_freed_memory()  # Or a call could reuse, unseen, what an earlier one freed.
    # Python's and NumPy's allocations are traced exactly. C's are seen only as resident pages.
    resident = (_linux_rss_growth if sys.platform == "linux" else _polled_rss_growth)(call)
    prepare()
    tracemalloc.start()
    try:
        call()
        return float(max(tracemalloc.get_traced_memory()[1], resident))
    finally:
        tracemalloc.stop()


def energy_per_call(run: Callable[[int], float], meter: Meter) -> float:
    """The mean joules of a call, over growing batches. `run(n)` makes n calls."""
    calls, before, start = 0, meter(), time.perf_counter()
    while time.perf_counter() - start < _ENERGY_SECONDS:
        run(batch := 1 + calls // 2)
        calls += batch
    return float(meter() - before) / calls


def own_meter() -> str:
    """What a user must give to have energy read by other means."""
    meter = "energy_meter=, a function that returns the joules used so far"
    return advice(meter, f"the task in Python, with {meter}")


class RaplMeter:
    """A `Meter` of all the CPU's packages, from Linux's RAPL counters, which wrap around."""

    def __init__(self, powercap: Path = _POWERCAP) -> None:
        try:
            zones = [zone for zone in powercap.glob("intel-rapl:*") if zone.name.count(":") == 1]
            names = {zone: (zone / "name").read_text() for zone in zones}
            self._zones = [zone for zone in zones if names[zone].startswith("package")]
            self._ranges = self._read("max_energy_range_uj")
            self._latest = self._read("energy_uj")
        except OSError as error:
            raise InputError(
                f"energy cannot be measured: {error.filename}: {error.strerror}. Make it readable, "
                f"or give {own_meter()}."
            ) from None
        if not self._zones:
            raise InputError(
                f"energy cannot be measured: there are no RAPL counters in {powercap}. Give "
                f"{own_meter()}."
            )
        self._microjoules = 0

    def __call__(self) -> float:
        earlier, self._latest = self._latest, self._read("energy_uj")
        steps = zip(self._latest, earlier, self._ranges, strict=True)
        self._microjoules += sum((now - then) % wrap for now, then, wrap in steps)
        return self._microjoules / 1e6

    def _read(self, file: str) -> list[int]:
        return [int((zone / file).read_text()) for zone in self._zones]


class PeakMemoryWatcher:
    """Finds the peak resident bytes of a program's largest process."""

    peak = 0

    def wait(self, process: subprocess.Popen[bytes]) -> int:
        while True:
            self.peak = max(self.peak, _peak_rss(process.pid))
            if sys.platform == "win32":
                if (code := process.poll()) is not None:
                    return code
            elif (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                exact = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                # Linux starts a child's count at its parent's peak, so a lower one is hidden.
                if sys.platform != "linux" or exact > 1.05 * _peak_rss(os.getpid()):
                    self.peak = exact
                process.returncode = os.waitstatus_to_exitcode(ended[1])
                return process.returncode
            time.sleep(_POLL_SECONDS)


def evict_caches() -> None:
    """Read twice the largest cache. A write would leave write-backs for the kernel to pay for."""
    _eviction_buffer().max()


@functools.cache
def _eviction_buffer() -> Any:
    import numpy as np  # The worker of a command needs it for nothing else.

    return np.ones(min(2 * machine.largest_cache(), _MAX_FLUSH_BYTES) // 8, np.uint64)


def _peak_rss(pid: int) -> int:
    """A process's peak resident bytes, or 0 if it has ended."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{pid}/status").read_bytes()
            return int(status.partition(b"VmHWM:")[2].split()[0]) << 10
    else:
        import psutil

        with contextlib.suppress(psutil.Error):
            info = psutil.Process(pid).memory_info()
            return int(getattr(info, "peak_wset", info.rss))
    return 0


def _linux_rss_growth(call: Callable[[], object]) -> int:
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    except OSError as error:
        raise InputError(f"memory cannot be measured: {error}") from None
    before = _peak_rss(os.getpid())
    call()
    return _peak_rss(os.getpid()) - before


def _polled_rss_growth(call: Callable[[], object]) -> int:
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
