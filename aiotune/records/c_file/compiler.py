"""Runs this machine's compiler on the text of a dispatcher, to read it and to check it.

Records may come from anyone, so they cannot name a program to run, nor a flag that would run one.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.kernel_source import KernelSource

_SECONDS = 600.0
_KNOWN_COMPILER = re.compile(
    r"(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|icx|icpx|mpicc|mpicxx)(-[\d.]+)?"
)
_USUAL_NAMES = {False: ("cc", "gcc", "clang"), True: ("c++", "g++", "clang++")}
_HARMLESS_FLAG = re.compile(
    r"-m(?!llvm)[\w=.+,-]+|-O\w*|-std(lib)?=[\w+]+|-pthread|-(I|isystem|idirafter).+"
    r"|-f(openmp(-simd)?|fast-math|permissive|(un)?signed-char|[a-z-]+-(extensions|conversions))"
)


class Compiler:
    def __init__(self, source: KernelSource) -> None:
        variable = "CXX" if source.cplusplus else "CC"
        choices = [[source.compiler]] if _KNOWN_COMPILER.fullmatch(source.compiler) else []
        choices.append(machine.shell_words(os.environ.get(variable, "")))
        choices += [[name] for name in _USUAL_NAMES[source.cplusplus]]
        command = next((words for words in choices if words and shutil.which(words[0])), None)
        if command is None:
            raise InputError(f"no compiler was found. Install GCC or Clang, or set {variable}.")
        flags = re.sub(r"(-isystem|-idirafter)\0", r"\1", "\0".join(source.flags)).split("\0")
        self._command = [*command, *filter(_HARMLESS_FLAG.fullmatch, flags), "-w"]
        self._unit = "dispatch.cpp" if source.cplusplus else "dispatch.c"

    def preprocess(self, text: str) -> tuple[str, str]:
        """The output, with its `#define` lines and as far as it got, and any errors."""
        return self._run(text, "-E", "-dD")

    def errors(self, text: str, *, syntax_only: bool = False) -> str:
        return self._run(text, "-fsyntax-only" if syntax_only else "-c")[1]

    def _run(self, text: str, *mode: str) -> tuple[str, str]:
        with tempfile.TemporaryDirectory(prefix="aiotune-", ignore_cleanup_errors=True) as folder:
            Path(folder, self._unit).write_bytes(text.encode(errors="replace"))
            try:
                done = subprocess.run(
                    [*self._command, *mode, self._unit],
                    cwd=folder,
                    env=os.environ | {"LC_ALL": "C"},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_SECONDS,
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise InputError(f"{self._command[0]} did not finish: {error}") from None
        output, log = (part.decode(errors="replace") for part in (done.stdout, done.stderr))
        return output.replace("\r", ""), (log or "it gave no reason") if done.returncode else ""
