"""Facts about the machine that this process runs on."""

import functools
import math
import os
import platform
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from aiotune.errors import InputError

_CPU_FIELDS = ("cpu family", "model", "CPU implementer", "CPU part")


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


@functools.cache
def cpu_name() -> str:
    """The CPU's model. Timings from two different models are never compared."""
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string") or platform.machine()
    fields: dict[str, str] = {}
    try:
        with open("/proc/cpuinfo") as lines:
            for line in iter(lines.readline, ""):
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                fields[key.strip()] = " ".join(value.split())
    except OSError:
        return platform.processor() or platform.machine()
    # Clouds give several generations one model name; the numbers tell them apart.
    numbers = "/".join(fields[key] for key in _CPU_FIELDS if key in fields)
    return f"{fields.get('model name', platform.machine())} ({numbers})"


@functools.cache
def largest_cache() -> int:
    """The size in bytes of the CPU's last cache, or a generous guess."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    try:
        return max(int(size.read_text().strip().removesuffix("K")) for size in sizes) << 10
    except (OSError, ValueError):
        return 64 << 20


def user_folder() -> Path:
    """A private folder that all of this user's aiotune processes share."""
    folder = Path(tempfile.gettempdir(), f"aiotune-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise InputError(f"{folder} is not a folder of yours. Remove it, or set TMPDIR.")
    return folder


def _sysctl(name: str) -> str:
    done = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True)
    return done.stdout.strip()
