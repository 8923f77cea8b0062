"""What the benchmarks share."""

import os
import platform
import runpy
import statistics
from pathlib import Path

from aiotune import machine

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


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
