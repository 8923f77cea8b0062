"""Keeps a knob's macro out of the system headers that use its name for something else.

<random> has a member `block_size`, so it does not compile with `-Dblock_size=4`. Such a knob is
hidden by a wrapper for each header that the user's files include, which undefines it, includes the
real header, and defines it again. A knob that a system header tests in an `#if` is meant for it.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from aiotune.core.atomic import atomic_write
from aiotune.core.textfile import decode_names

PREPROCESS_FLAGS = ("-E", "-dI", "-dD", "-w")
"""They make GCC and Clang keep `#include` and `#define` lines in the preprocessed text."""

_EVENT = re.compile(
    rb'^(?:# \d+ "(?P<file>.*)"(?P<flags>[ \d]*)|#include\w* [<"](?P<header>[^>"]+).*'
    rb"|(?P<define>#define (?P<macro>\w+).*))$",
    re.MULTILINE,
)
_COMMENT_OR_STRING = re.compile(rb'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
_CONDITION = re.compile(rb"^[ \t]*#[ \t]*(?:el)?if.*", re.MULTILINE)
_FEATURE_TEST = re.compile(rb"\w*_has_\w+\s*\([^)]*\)", re.IGNORECASE)
_UNDECLARED = re.compile(rb"error: (.*(?:undeclared|not declared).*)")
_WORD = re.compile(rb"\w+")


@dataclass(frozen=True)
class NameClash:
    macros: tuple[str, ...]
    """The knobs' macros that the system headers must not see."""
    headers: tuple[str, ...]
    """The system headers that the user's files include, in order."""
    settings: tuple[str, ...]
    """The user's own `#define` lines that come before those headers, and that they test."""

    def without_undeclared(self, errors: bytes) -> "NameClash | None":
        """Less the macros that were missed while hidden: an installed header reads those."""
        missed = {*_WORD.findall(b" ".join(_UNDECLARED.findall(errors)))}
        macros = tuple(name for name in self.macros if name.encode() not in missed)
        return replace(self, macros=macros) if macros else None

    def wrapper_flags(self, parent: Path) -> list[str]:
        """Write the wrappers under `parent`. The flags must follow the user's own."""
        folder = parent / f"system-{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"
        hide = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in self.macros)
        restore = "".join(f'#pragma pop_macro("{name}")\n' for name in self.macros)
        for header in self.headers:
            if not (path := folder / header).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(PermissionError), atomic_write(path) as temporary:
                    temporary.write_bytes(f"{hide}#include_next <{header}>\n{restore}".encode())
        return ["-isystem", str(folder)]


def find_clash(
    preprocessed: bytes, macros: Collection[str], own_folders: Iterable[str]
) -> NameClash | None:
    """Which `macros` the system headers use as names. Those in `own_folders` are the user's."""
    own = tuple(os.path.join(os.path.abspath(folder), "") for folder in own_folders)
    files: set[str] = set()
    headers: dict[str, None] = {}
    defines: list[tuple[bytes, bytes]] = []
    in_system, in_file, included, defined_before = False, False, "", 0
    for event in _EVENT.finditer(preprocessed.replace(b"\r", b"")):
        if event["file"] is not None:
            name = decode_names(re.sub(rb"\\(.)", rb"\1", event["file"]))
            in_file = not name.startswith("<")
            in_system = b"3" in event["flags"] and not os.path.abspath(name).startswith(own)
            if b"1" in event["flags"]:  # The file is being entered.
                if in_system:
                    files.add(name)
                    if included and not os.path.isabs(included) and ".." not in included:
                        headers[included], defined_before = None, len(defines)
                included = ""
        elif event["header"]:
            included = "" if in_system else decode_names(event["header"])
        elif in_file and not in_system:
            defines.append((event["macro"], event["define"]))
    defines = defines[:defined_before]
    used, tested = names_in(files, {*map(str.encode, macros), *(name for name, _ in defines)})
    hidden = [name for name in macros if name.encode() in used - tested]
    settings = [line.decode(errors="replace").rstrip() for name, line in defines if name in tested]
    return NameClash((*hidden,), (*headers,), (*settings,)) if hidden and headers else None


def names_in(files: Iterable[str], names: set[bytes]) -> tuple[set[bytes], set[bytes]]:
    """The names that occur in these files, and those that occur in their `#if` lines."""
    used, tested = set[bytes](), set[bytes]()
    for file in filter(os.path.isfile, files):
        text = Path(file).read_bytes()
        if any(name in text for name in names):
            code = _COMMENT_OR_STRING.sub(b" ", re.sub(rb"\\\r?\n", b"", text))
            used |= names.intersection(_WORD.findall(code))
            conditions = _FEATURE_TEST.sub(b"", b"\n".join(_CONDITION.findall(code)))
            tested |= names.intersection(_WORD.findall(conditions))
    return used, tested
