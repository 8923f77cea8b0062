"""Reads a C compiler's flags: response files, and the operands of options."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from aiotune.core.textfile import decode_names

_OUTPUT_WITH_OPERAND = ("-o", "-MF", "-MT", "-MQ", "-MJ")
_OUTPUT = re.compile(r"-M|-Wp,-M|--?save-temps|-Wfatal-errors|-fmax-errors|-[cSEP]$")


def expand_response_files(
    flags: Sequence[str], home: Path = Path(), read: list[Path] | None = None
) -> list[str]:
    """`flags` with the words of each `@file` in its place. The files are added to `read`."""
    read = [] if read is None else read
    words = []
    for flag in flags:
        if not flag.startswith("@") or not os.path.isfile(path := home / flag[1:]):
            words.append(flag)
        elif path not in read:
            read.append(path)
            try:
                words += expand_response_files(
                    shlex.split(decode_names(path.read_bytes())), home, read
                )
            except (OSError, ValueError):  # The compiler will say what it makes of the file.
                words.append(flag)
    return words


def operands(flags: Sequence[str], option: str) -> Iterator[str]:
    """The values of an option, written as `-Ifolder`, `-I folder` or `--option=folder`."""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if match := re.fullmatch(f"(?:{option})=?(.*)", flag, re.DOTALL):
            yield match[1] or following


def without_outputs(flags: Sequence[str]) -> list[str]:
    """`flags` less those that make the compiler write files, or stop early."""
    return [
        flag
        for before, flag in zip(["", *flags], flags, strict=False)
        if not _OUTPUT.match(flag) and flag != "-o" and before not in _OUTPUT_WITH_OPERAND
    ]


def linked_files(flags: Sequence[str], home: Path) -> list[Path]:
    """The files that `flags` name, and the user's static libraries, which join each candidate."""
    folders, names = ([*operands(flags, option)] for option in ("-L", "-l"))
    libraries = (os.path.join(folder, f"lib{name}.a") for folder in folders for name in names)
    return [home / name for name in (*flags, *libraries) if os.path.isfile(home / name)]
