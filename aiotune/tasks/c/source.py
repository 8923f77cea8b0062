"""A C, C++, OpenCL or CUDA source, given as text or as a file, and the files that it includes."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypedDict, Unpack

from aiotune.core import machine
from aiotune.core.errors import InputError, missing_file
from aiotune.core.kernel_source import macros
from aiotune.core.textfile import decode_names, source_code
from aiotune.space.knobs import Knob, Listed
from aiotune.space.space import Space
from aiotune.tasks.c.flags import linked_files, operands
from aiotune.tasks.c.includes import MAX_CONFIGS, Compilation, Included, Macros, find_included
from aiotune.tasks.c.toolchain import CCompiler

MAX_SOURCE_BYTES = 64 << 20

_CPLUSPLUS_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".hpp")
_FILE_NAME = re.compile(r"[^\n{};#]+\.(c|h|cpp|cc|cxx|c\+\+|hpp|cl|cu|cuh)", re.IGNORECASE)
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\r\n]+)', re.MULTILINE)
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_WORD = re.compile(r"\w+")
_STRING_OR_COMMENT = re.compile(
    rb"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|%s""" % _COMMENT.pattern, re.DOTALL
)
_SAMPLED_VALUES = 64  # Of a knob, to find the macros of its lists' and dicts' parts.
_CPLUSPLUS = re.compile(
    rb"\btemplate\s*<|\bnamespace\s+\w+\s*[{;]|\w::\w|#\s*include\s*<\w+>|_cast\s*<|\bconstexpr\b"
)
# Only standard headers are precompiled, since all of them may safely be included twice.
_SYSTEM_INCLUDE = re.compile(
    rb"#\s*include\s*<(\w+|(std\w+|\w+intrin|arm_\w+|assert|float|limits|math|omp|string|time)\.h)>"
)
_HEAVY_HEADER = re.compile(rb"intrin\.h|arm_|<(?!cstd|cstring|cassert)\w+>")


class Toolset(TypedDict, total=False):
    """What compiles a source."""

    compiler: CCompiler | None
    cplusplus: bool
    on_device: bool


class CSource:
    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.path: Path | None = None
        self._text = b""
        if isinstance(given, os.PathLike) or (isinstance(given, str) and is_file_name(given)):
            self.path = Path(os.path.abspath(os.path.expanduser(given)))
        elif isinstance(given, str):
            self._text = given.encode()
        else:
            raise InputError(f"source must be a Path or C text, not {type(given).__name__}.")
        self.read()

    def read(self) -> bytes:
        """The current text of the source, in an encoding that a compiler takes."""
        text = self._text if self.path is None else read_file(self.path)
        text = source_code(text).replace(b"\r\n", b"\n")
        if not text.strip():
            raise InputError(f"{self.path or 'The source'} is empty.")
        return text

    def is_cplusplus(self, text: bytes) -> bool:
        if self.path is not None and self.path.suffix in (".c", *_CPLUSPLUS_SUFFIXES):
            return self.path.suffix != ".c"
        code = _COMMENT.sub(b"", text)
        unguarded = b'extern "C"' in code and b"__cplusplus" not in code
        return unguarded or bool(_CPLUSPLUS.search(code))

    def files(self, space: Space, flags: Sequence[str], **options: Unpack[Toolset]) -> list[Path]:
        """What a cluster's workers need copies of."""
        text = self.read()
        spelt_out = self._spelt_out(text, space, flags)
        included = self._included(text, space, flags, **options).to_send
        return [*dict.fromkeys([*filter(None, [self.path]), *spelt_out, *included])]

    def dependencies(
        self, text: bytes, space: Space, flags: Sequence[str], **options: Unpack[Toolset]
    ) -> dict[Path, bytes]:
        """The user's headers, and the files that `flags` name, with their contents."""
        found = self._spelt_out(text, space, flags)
        others = self._included(text, space, flags, **options).read
        return found | {path: _content_or_stamp(path) for path in others if path not in found}

    def knobs_named(
        self, knobs: Mapping[str, Knob], words: Sequence[str], headers: Iterable[bytes] = ()
    ) -> set[str]:
        """The knobs that the source, the user's headers, or `words` such as flags, could expand.

        `headers` adds to those that plain `#include` lines name. System headers are not read.
        """
        folder = self.path.parent if self.path else Path()
        macro_names = {
            name: {
                macro
                for value in islice(knob, _SAMPLED_VALUES)
                for macro, _ in macros({name: value})
            }
            | {name}
            for name, knob in knobs.items()
        }
        flags, named = [*words, f"-I{folder}"], set[str]()
        forced = [f'"{name}"' for name in operands(words, "-include|-imacros")]
        linked = [path for path in linked_files(words, Path()) if _FILE_NAME.fullmatch(path.name)]
        others = [*headers, *map(read_file, linked), os.fsencode(" ".join(words))]
        while True:  # A knob's text may name a header, or another knob.
            values = [value for name in named for value in string_values(knobs[name])]
            opening = "".join(f"#include {value}\n" for value in (*forced, *values))
            text = os.fsencode(opening) + self.read()
            texts = [text, *_follow([(folder, text)], flags, Path(), {}).values(), *others]
            code = b"\n".join(
                _STRING_OR_COMMENT.sub(rb"\1 ", part.replace(b"\\\n", b"")) for part in texts
            )
            found, pastes = {*_WORD.findall(code.decode(errors="replace"))}, b"##" in code
            now = {
                name
                for name, spellings in macro_names.items()
                if spellings & found or (pastes and _can_be_pasted(name, found))
            }
            if now <= named:
                return named
            named |= now

    def _included(
        self,
        text: bytes,
        space: Space,
        flags: Sequence[str],
        compiler: CCompiler | None = None,
        cplusplus: bool = False,
        on_device: bool = False,
    ) -> Included:
        def knobs() -> list[list[Macros]]:
            return [
                [dict(macros({name: value})) for value in islice(knob, MAX_CONFIGS + 1)]
                for name, knob in space.knobs.items()
            ]

        folder = self.path.parent if self.path else Path.cwd()
        # A device's compiler also looks for `<name>` beside the source, and ignores CPATH.
        flags, environment = ([*flags, f"-I{folder}"], {}) if on_device else (flags, os.environ)
        return find_included(
            Compilation(
                text, folder, flags, Path.cwd(), knobs, True, cplusplus, compiler, environment
            )
        )

    def _spelt_out(self, text: bytes, space: Space, flags: Sequence[str]) -> dict[Path, bytes]:
        found = {path.resolve(): _content_or_stamp(path) for path in linked_files(flags, Path())}
        # A source may say `#include KNOB`, so each string value of a knob may name a header.
        values = [value for knob in space.knobs.values() for value in string_values(knob)]
        text = "".join(f"#include {value}\n" for value in values).encode() + text
        pending = [(self.path.parent if self.path else Path(), text)]
        pending += [(path.parent, content) for path, content in found.items()]
        return _follow(pending, flags, Path(), found)


def is_file_name(text: str) -> bool:
    """Whether text that is given as a source names a file, rather than being code."""
    return len(text) < 4096 and bool(_FILE_NAME.fullmatch(text))


def _can_be_pasted(name: str, words: set[str]) -> bool:
    """Whether `##` could make a name out of these words and numbers."""
    ends = {0}
    for end in range(1, len(name) + 1):
        if any(name[start:end] in words or name[start:end].isdigit() for start in ends):
            ends.add(end)
    return len(name) in ends


def require_macros(space: Space, task: str) -> None:
    for knob in space.knobs:
        if not knob.isidentifier():
            raise InputError(f"{task}: knob {knob!r} cannot be the name of a C macro.")


def read_words(given: Any, what: str) -> list[str]:
    """Read command-line words: from a list, a path, or one string that is split as by a shell."""
    try:
        if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given)):
            return [os.fspath(given)]
        return machine.shell_words(given) if isinstance(given, str) else [*map(os.fspath, given)]
    except (TypeError, ValueError):
        raise InputError(f"{what} must be a list of strings, not {given!r}.") from None


def spelt_out_headers(source: Path, flags: Sequence[str], home: Path) -> list[Path]:
    """The user's headers that a file includes by name, with `flags` given in the folder `home`."""
    return list(_follow([(source.parent, read_file(source))], flags, home, {}))


def string_values(knob: Knob) -> list[str]:
    inner = getattr(knob, "inner", knob)
    return [text for text in inner if isinstance(text, str)] if isinstance(inner, Listed) else []


def _follow(
    pending: list[tuple[Path, bytes]], flags: Sequence[str], home: Path, found: dict[Path, bytes]
) -> dict[Path, bytes]:
    """Add the files that plain `#include` lines name to `found`, even in comments.

    Stored fingerprints hold these files in this order, so it must not change. All that it misses
    comes from `find_included`, and is counted after them.
    """
    folders = [home / folder for folder in operands(flags, "-I|-iquote|-isystem")]
    while pending:
        parent, content = pending.pop()
        for name in map(decode_names, _INCLUDE.findall(content)):
            paths = (Path(folder, name) for folder in (parent, *folders))
            path = next(filter(os.path.isfile, paths), None)
            if path is not None and (path := path.resolve()) not in found:
                found[path] = read_file(path)
                pending.append((path.parent, found[path]))
    return found


def heavy_prelude(text: bytes) -> bytes:
    """The system headers that open a source, if one of them takes long to parse."""
    lines = [line.strip() for line in _COMMENT.sub(b" ", text).splitlines()]
    prelude = b"\n".join(takewhile(_SYSTEM_INCLUDE.fullmatch, filter(None, lines)))
    return prelude + b"\n" if _HEAVY_HEADER.search(prelude) else b""


def _content_or_stamp(path: Path) -> bytes:
    """A file's contents; or for a large library, which takes long to read, its size and date."""
    stat = path.stat()
    large = stat.st_size > MAX_SOURCE_BYTES
    return b"%d %d" % (stat.st_size, stat.st_mtime_ns) if large else read_file(path)


def read_file(path: Path) -> bytes:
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
