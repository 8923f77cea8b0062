"""What the benchmarks share."""

import os
import platform
import runpy
import statistics
import time
from pathlib import Path

import numpy as np

from aiotune.core import machine

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TURN_SECONDS = 0.15
IDLE_SECONDS = 0.2  # Each side's idle threads spin for a while, and would slow the next.


def load_example(name):
    return runpy.run_path(str(EXAMPLES / name))


def print_machine():
    cores, load = machine.usable_cores(), os.getloadavg()[0]
    print(
        f"{machine.cpu_name()}, {cores} cores, load {load:.2f}, Python {platform.python_version()}"
    )


def spread(values, digits=2):
    """The median, then the least and the greatest."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def verdict(met):
    return "met" if met else "MISSED"


def aligned(values):
    memory = np.empty(values.size + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    array[...] = values
    return array


def turn(call):
    """The median seconds of a call, over one side's turn in a race."""
    time.sleep(IDLE_SECONDS)
    times = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
