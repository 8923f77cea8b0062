"""Finds the C or C++ compiler, and probes its version and the flags that it accepts."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from aiotune.core import machine, system_faults
from aiotune.core.errors import AiotuneError, InputError
from aiotune.process.transport import DETACHED
from aiotune.tasks.c.builder import CODE_FLAGS

USES_OPENMP = re.compile(rb'#[ \t]*pragma[ \t]+omp\b|_Pragma\("omp|<omp\.h>')

_PROBE_SECONDS = 20.0 if sys.platform == "win32" else 5.0
_PROBE_BYTES = 64 << 10
_USUAL_NAMES = {False: ("cc", "gcc", "clang"), True: ("c++", "g++", "clang++")}
_UNALIGNED_MOVES = "-Wa,-muse-unaligned-vector-move"
_OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"


@dataclass(frozen=True)
class CCompiler:
    command: tuple[str, ...]
    mtime: float
    """When its file last changed, so that an upgraded compiler is probed again."""

    @property
    def version(self) -> str:
        return (_probe(self, ("--version",), "") or "").partition("\n")[0].strip()

    @property
    def identity(self) -> tuple[str, ...]:
        """What a fingerprint counts: the same on every machine that has this compiler."""
        return (self.version or f"{self.command[0]} {self.mtime}", *self.command[1:])

    @property
    def is_gcc(self) -> bool:
        return "Free Software Foundation" in (_probe(self, ("--version",), "") or "")

    def default_flags(self, *, openmp: bool) -> list[str]:
        natives = filter(self._accepts, ("-march=native", "-mcpu=native"))
        flags = ["-O3", *islice(natives, 1)]
        if sys.platform == "win32" and self.is_gcc:
            # MinGW's GCC spills AVX registers to a stack that it has not aligned, and crashes.
            safe = self.builds("int probe;", _UNALIGNED_MOVES)
            flags = [*flags, _UNALIGNED_MOVES] if safe else ["-O3"]
        return [*flags, "-fopenmp"] if openmp and self.has_openmp else flags

    @property
    def has_openmp(self) -> bool:
        return self.builds(_OPENMP_PROBE, "-fopenmp")

    def builds(self, source: str, *flags: str) -> bool:
        words = ("-shared", *CODE_FLAGS, "-x", "c", "-", "-o", "probe.so", *flags)
        return _probe(self, words, source) is not None

    def _accepts(self, flag: str) -> bool:
        return _probe(self, ("-Werror", flag, "-E", "-x", "c", "-"), "") is not None


def find(given: Sequence[str] | None, *, cplusplus: bool) -> CCompiler:
    """The compiler that was asked for, or else that of `CC` (`CXX` for C++), or the system's."""
    variable = "CXX" if cplusplus else "CC"
    origin = "compiler=" if given else f"the {variable} environment variable"
    named = os.environ.get(variable, "").strip()
    words = list(given or ([named] if os.path.isfile(named) else machine.shell_words(named)))
    choices = words[:1] or _USUAL_NAMES[cplusplus]
    if path := next(filter(None, map(shutil.which, choices)), None):
        return CCompiler((os.path.abspath(path), *words[1:]), os.stat(path).st_mtime)
    if words:
        raise InputError(f"The compiler {words[0]!r}, named by {origin}, was not found.")
    raise InputError(
        f"No {'C++' if cplusplus else 'C'} compiler was found: none of {', '.join(choices)} is on "
        f"PATH. Set {variable}, or install one: {install_hint()}"
    )


def install_hint() -> str:
    if sys.platform == "darwin":
        return "xcode-select --install"
    if sys.platform == "win32":
        return "install MinGW-w64's GCC or Clang, as from MSYS2 (cl is not supported)"
    return "sudo dnf install gcc-c++" if shutil.which("dnf") else "sudo apt install build-essential"


@functools.lru_cache(maxsize=64)
def _probe(compiler: CCompiler, words: tuple[str, ...], source: str) -> str | None:
    """Run the compiler on `source`. Returns what it prints, or None if it fails or hangs."""
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with scratch as folder, tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [*compiler.command, *words],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.DEVNULL,
                cwd=folder if "-o" in words else None,
                env=os.environ | {"LC_ALL": "C", "TMPDIR": folder},
                **DETACHED,
            )
        except OSError as error:
            if system_faults.advice(error):
                raise
            raise InputError(f"Cannot run {compiler.command[0]}: {error.strerror}.") from None
        with process:
            try:
                process.communicate(source.encode(), timeout=_PROBE_SECONDS)
            except subprocess.TimeoutExpired:
                kill_tree(process.pid)
                return None
        disk = shutil.disk_usage(folder)
        if process.returncode != 0 and disk.free < _PROBE_BYTES < disk.total:
            raise AiotuneError(system_faults.disk_full())  # Or the flag would pass for unsupported.
        output.seek(0)
        return output.read(4096).decode(errors="replace") if process.returncode == 0 else None


def kill_tree(pid: int) -> None:
    if sys.platform == "win32":
        import psutil

        with contextlib.suppress(psutil.Error):
            for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
