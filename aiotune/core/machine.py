"""Facts about this machine (cores, CPU, caches, memory), its shell's quoting, and byte sizes."""

import functools
import math
import numbers
import os
import platform
import re
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aiotune.core import cgroups
from aiotune.core.errors import InputError

_CPU_FIELDS = ("cpu family", "model", "CPU implementer", "CPU part")
_THREADED_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "NUMBA")


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cpu_quota()))


def thread_limits(cores: int) -> str:
    """The limits on a candidate's threads, as text for its fingerprint: `8 OMP=4`."""
    counts = {name: os.environ.get(f"{name}_NUM_THREADS") for name in _THREADED_LIBRARIES}
    return " ".join([str(cores), *(f"{name}={count}" for name, count in counts.items() if count)])


@functools.cache
def cpu_name() -> str:
    """The CPU's model. Timings from two different models are never compared."""
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(query, capture_output=True, text=True).stdout.strip()
        return name or platform.machine()
    if sys.platform == "win32":
        return _windows_cpu_name()
    fields: dict[str, str] = {}
    try:
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                fields[key.strip()] = " ".join(value.split())
    except OSError:
        return platform.processor() or platform.machine()
    # Clouds give several generations one model name; the numbers tell them apart.
    model_ids = "/".join(fields[key] for key in _CPU_FIELDS if key in fields)
    return f"{fields.get('model name', platform.machine())} ({model_ids})"


@functools.cache
def cache_sizes() -> dict[int, int]:
    """The bytes of each level of the CPU's data cache, where the system tells."""

    def read(cache: Path) -> tuple[str, int, int]:
        kind, level, size = ((cache / name).read_text() for name in ("type", "level", "size"))
        return kind.strip(), int(level), int(size.strip().removesuffix("K")) << 10

    try:
        caches = list(map(read, Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")))
    except (OSError, ValueError):
        return {}
    return {level: size for kind, level, size in caches if kind != "Instruction" and size}


def largest_cache() -> int:
    """The size in bytes of the CPU's last cache, or a generous guess."""
    return max(cache_sizes().values(), default=64 << 20)


@functools.cache
def usable_memory() -> int:
    """The bytes of this machine's memory, or of its container's quota."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(total, cgroups.memory_limit()))


def user_folder(*, create: bool = True) -> Path:
    """A private folder that all of this user's aiotune processes share."""
    # On Windows the temporary folder is the user's own already.
    user = "" if sys.platform == "win32" else f"-{os.getuid()}"
    folder = Path(tempfile.gettempdir(), f"aiotune{user}")
    if create:
        folder.mkdir(mode=0o700, exist_ok=True)
    if sys.platform != "win32" and os.path.lexists(folder):
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise InputError(f"{folder} is not a folder of yours. Remove it, or set TMPDIR.")
    return folder


def shell_line(words: Sequence[str]) -> str:
    """Quote and join a command's words for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


_QUOTED_OR_BACKSLASH = re.compile(r"""('[^']*+'?|"(?:[^"\\]|\\.)*+"?|\\[^\w.])|\\""", re.DOTALL)


def shell_words(line: str) -> list[str]:
    """Split a command into words. A backslash is literal on Windows, or before a name or a dot."""
    if sys.platform == "win32":
        return shlex.split(line.replace("\\", "\\\\"))
    return shlex.split(_QUOTED_OR_BACKSLASH.sub(lambda found: found[1] or "\\\\", line))


if sys.platform == "win32":

    def _windows_cpu_name() -> str:
        import winreg

        key_path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key_path) as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
                model_ids = re.findall(r" (\d+)", winreg.QueryValueEx(key, "Identifier")[0])
        except OSError:
            return platform.processor() or platform.machine()
        return f"{' '.join(name.split())} ({'/'.join(model_ids[:2])}), on Windows"


_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{0,18})?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
_MAX_BYTES = 1 << 62


def parse_bytes(name: str, given: object, minimum: int) -> int:
    """Parse a number of bytes, or text such as `512MB` or `1.5 GiB`. Units are powers of 1,024."""
    amount = float("nan")
    if isinstance(given, numbers.Real) and not isinstance(given, bool):
        amount = float(min(given, _MAX_BYTES))  # type: ignore[arg-type]
    elif isinstance(given, str) and (match := _SIZE.fullmatch(given)):
        amount = float(match[1]) * _UNITS[(match[2] or "").lower()]
    if not amount >= minimum:
        raise InputError(
            f"{name} must be at least {show_bytes(minimum)}, in bytes or with a unit as in '4GB', "
            f"not {given!r}."
        )
    return int(min(amount, _MAX_BYTES))


def show_bytes(count: int) -> str:
    return f"{count / (1 << 30):.3g} GB" if count >= 1 << 30 else f"{count / (1 << 20):.0f} MB"
