"""Asks GCC or Clang where it looks for headers, and which files it reads for a source."""

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.textfile import decode_names
from aiotune.process.transport import DETACHED
from aiotune.tasks.c import toolchain

_SECONDS = 60.0
_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_SEARCH_LIST = re.compile(r"search starts here:\n(.*?)^End of search list", re.DOTALL | re.M)
_MAKE_WORD = re.compile(r"(?:\\[ #]|\S)+")


@dataclass(frozen=True)
class Preprocessor:
    compiler: toolchain.CCompiler
    flags: tuple[str, ...]
    cplusplus: bool
    home: Path
    variables: tuple[tuple[str, str], ...]
    """The environment variables that name include folders."""

    def read(
        self, text: bytes, openings: Sequence[bytes], *, system: bool = False
    ) -> tuple[list[Path], list[Path]] | None:
        """The user's include folders, and the files read for `text` after each of `openings`.

        Errors and missing headers do not stop it. Standard headers, which take most of the time,
        are left out unless `system` asks for their macros. Returns None if there is no answer.
        """
        with tempfile.TemporaryDirectory(prefix="aiotune-", ignore_cleanup_errors=True) as folder:
            Path(folder, "aiotune-source").write_bytes(text + b"\n")
            units = [Path(folder, f"aiotune-{index}") for index in range(len(openings))]
            for unit, opening in zip(units, openings, strict=True):
                unit.write_bytes(opening + b'#include "aiotune-source"\n')
            mode = ["-MM"] if system else ["-M", "-nostdinc"]
            inputs = ["-x", "c++" if self.cplusplus else "c", *map(str, units), "-x", "none"]
            rules, log = self._run([*inputs, *self.flags, *mode, "-MG", "-v", "-w"], Path(folder))
        # Before version 8, GCC writes no rule for a unit that has an error.
        answered = all(f"{unit.name}.o:" in rules for unit in units)
        if not answered or not (listing := _SEARCH_LIST.search(log)):
            return None
        folders = [Path(line[1:]) for line in listing[1].splitlines() if line.startswith(" ")]
        words = _MAKE_WORD.findall(rules.replace("\\\n", " "))
        paths = {Path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)) for word in words}
        # A missing header is listed as it was spelt, and an unrelated file may have that name.
        found = (p for p in paths if p.is_absolute() or any(map(p.is_relative_to, folders)))
        files = filter(os.path.isfile, (self.home / path for path in sorted(found)))
        return [self.home / folder for folder in folders], [*files]

    def _run(self, words: list[str], folder: Path) -> tuple[str, str]:
        kept = {name: text for name, text in os.environ.items() if name not in _PATH_VARIABLES}
        outputs = folder / "aiotune-rules", folder / "aiotune-log"
        with outputs[0].open("wb") as rules, outputs[1].open("wb") as log:
            try:
                process = subprocess.Popen(
                    [*self.compiler.command, *words],
                    stdin=subprocess.DEVNULL,
                    stdout=rules,
                    stderr=log,
                    cwd=self.home,
                    env=kept | dict(self.variables) | {"LC_ALL": "C"},
                    **DETACHED,
                )
            except ValueError:  # A flag holds a null character, which each build will report.
                return "", ""
            with process:
                try:
                    process.wait(_SECONDS)
                except subprocess.TimeoutExpired:
                    toolchain.kill_tree(process.pid)
                    return "", ""
        rules_text, log_text = (decode_names(p.read_bytes()).replace("\r", "") for p in outputs)
        return rules_text, log_text


def path_variables(environment: Mapping[str, str], *, cplusplus: bool) -> dict[str, str]:
    names = "CPATH", "CPLUS_INCLUDE_PATH" if cplusplus else "C_INCLUDE_PATH"
    return {name: environment[name] for name in names if environment.get(name)}


@functools.lru_cache(maxsize=64)
def read_cached(
    preprocessor: Preprocessor, text: bytes, opening: bytes, version: object
) -> tuple[list[Path], list[Path]] | None:
    """`read`, for tasks that share a source. `version` stands for the headers' contents."""
    return preprocessor.read(text, [opening])
