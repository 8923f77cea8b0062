"""A C or C++ source, given as text or as a file, and the files that it draws in."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from aiotune.errors import InputError, missing_file

MAX_SOURCE_BYTES = 64 << 20

_CPLUSPLUS_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".hpp")
_FILE_NAME = re.compile(r"[^\n{};#]+\.(c|h|cpp|cc|cxx|c\+\+|hpp)", re.IGNORECASE)
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\r\n]+)', re.MULTILINE)
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_CPLUSPLUS = re.compile(
    rb"\btemplate\s*<|\bnamespace\s+\w+\s*[{;]|\w::\w|#\s*include\s*<\w+>|_cast\s*<|\bconstexpr\b"
)
# Standard headers only, since they all bear being included twice.
_SYSTEM_INCLUDE = re.compile(
    rb"#\s*include\s*<(\w+|(std\w+|\w+intrin|arm_\w+|assert|float|limits|math|omp|string|time)\.h)>"
)
_HEAVY_HEADER = re.compile(rb"intrin\.h|arm_|<(?!cstd|cstring|cassert)\w+>")


class CSource:
    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.path: Path | None = None
        self._text = b""
        if isinstance(given, os.PathLike) or (
            isinstance(given, str) and len(given) < 4096 and _FILE_NAME.fullmatch(given)
        ):
            self.path = Path(os.path.abspath(os.path.expanduser(given)))
        elif isinstance(given, str):
            self._text = given.encode()
        else:
            raise InputError(f"source must be a Path or C text, not {type(given).__name__}.")
        self.read()

    def read(self) -> bytes:
        """The source as it is now, in a form that a compiler takes."""
        text = self._text if self.path is None else _read(self.path)
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = text.decode("utf-16", errors="replace").encode()
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        if not text.strip():
            raise InputError(f"{self.path or 'The source'} is empty.")
        return text

    def is_cplusplus(self, text: bytes) -> bool:
        if self.path is not None and self.path.suffix in (".c", *_CPLUSPLUS_SUFFIXES):
            return self.path.suffix != ".c"
        code = _COMMENT.sub(b"", text)
        unguarded = b'extern "C"' in code and b"__cplusplus" not in code
        return unguarded or bool(_CPLUSPLUS.search(code))

    def dependencies(self, text: bytes, flags: Sequence[str]) -> list[bytes]:
        """The contents of the user's headers, and of the files that `flags` name.

        Every `#include` counts, whatever condition it stands under, since knobs decide those.
        """
        folders = [*map(Path, _operands(flags, "-I|-iquote|-isystem"))]
        named = [name for name in (*flags, *_libraries(flags)) if os.path.isfile(name)]
        found = {Path(name).resolve(): _summarise(Path(name)) for name in named}
        waiting = [(self.path.parent if self.path else Path(), text)]
        waiting += [(path.parent, content) for path, content in found.items()]
        while waiting:
            home, content = waiting.pop()
            for name in map(os.fsdecode, _INCLUDE.findall(content)):
                places = (Path(folder, name) for folder in (home, *folders))
                path = next(filter(os.path.isfile, places), None)
                if path is not None and (path := path.resolve()) not in found:
                    found[path] = _read(path)
                    waiting.append((path.parent, found[path]))
        return list(found.values())


def heavy_prelude(text: bytes) -> bytes:
    """The system headers that open a source, if one of them takes long to parse."""
    lines = [line.strip() for line in _COMMENT.sub(b" ", text).splitlines()]
    prelude = b"\n".join(takewhile(_SYSTEM_INCLUDE.fullmatch, filter(None, lines)))
    return prelude + b"\n" if _HEAVY_HEADER.search(prelude) else b""


def _operands(flags: Sequence[str], option: str) -> Iterator[str]:
    """What follows an option, be it `-Ifolder` or `-I folder`."""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if match := re.fullmatch(f"(?:{option})(.*)", flag):
            yield match[1] or following


def _libraries(flags: Sequence[str]) -> Iterator[str]:
    """The user's own static libraries, which become part of each candidate."""
    for folder in _operands(flags, "-L"):
        yield from (os.path.join(folder, f"lib{name}.a") for name in _operands(flags, "-l"))


def _summarise(path: Path) -> bytes:
    """A file's contents; or for a large library, which takes long to read, its size and date."""
    found = path.stat()
    large = found.st_size > MAX_SOURCE_BYTES
    return b"%d %d" % (found.st_size, found.st_mtime_ns) if large else _read(path)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SOURCE_BYTES + 1)
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_SOURCE_BYTES:
        raise InputError(f"{path} is larger than {MAX_SOURCE_BYTES >> 20} MB.")
    return content
