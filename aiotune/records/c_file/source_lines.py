"""A source as one list of code and directives, with the user's headers written into it."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from aiotune.core.errors import InputError
from aiotune.core.kernel_source import KernelSource

MAX_CHARACTERS = 64 << 20
WORD = re.compile(r"[^\W\d]\w*")
CONDITIONS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef")

_MAX_DEPTH = 100
_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_PIECE = re.compile(
    rf"(?P<directive>^[ \t]*#(?:\\\n|{_COMMENT}|{_STRING}|[^\n])*\n?)"
    rf'|{_COMMENT}|R"(?P<fence>\w*)\(.*?\)(?P=fence)"|{_STRING}',
    re.MULTILINE | re.DOTALL,
)
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|{_COMMENT}", re.DOTALL)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*)", re.DOTALL)
_HEADER = re.compile(r'"[^"]+"|<[^>]+>')
_HAS_INCLUDE = re.compile(rf"__has_include\s*\(\s*({_HEADER.pattern})\s*\)")


@dataclass(frozen=True)
class Line:
    """A directive, or all the code between two."""

    text: str
    keyword: str = ""
    """Empty for code. `include` is of a system header, and `computed` of a name not yet known."""
    operand: str = ""
    """The rest of a directive, without comments."""

    @property
    def name(self) -> str:
        """The macro that it defines, removes or tests."""
        match = WORD.match(self.operand)
        return match[0] if match else ""


def directive(keyword: str, operand: str = "") -> Line:
    return Line(f"#{keyword} {operand}".rstrip() + "\n", keyword, operand)


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text).replace("\\\n", "")


def text_of(lines: Iterable[Line]) -> str:
    return "".join(line.text for line in lines)


def source_lines(source: KernelSource, computed: Mapping[int, str]) -> list[Line]:
    """`computed` has the header that the nth `#include MACRO` names, where that is known."""
    return [*_Inliner(source, computed).lines(source.text, source.path, 0)]


class _Inliner:
    def __init__(self, source: KernelSource, computed: Mapping[int, str]) -> None:
        self._source, self._computed = source, computed
        self._numbers = itertools.count()
        self._guarded: set[str] = set()
        """The guarded headers that are certain to have been read by this point."""
        self._characters = 0

    def lines(self, text: str, path: str, depth: int) -> Iterator[Line]:
        self._characters += len(text)
        if depth > _MAX_DEPTH or self._characters > MAX_CHARACTERS:
            raise InputError(f"{path} includes itself, or too much, to be written into one file.")
        lines = [*_split(text)]
        if any(line.keyword == "pragma" and line.operand == "once" for line in lines):
            guard = f"AIOTUNE_ONCE_{hashlib.sha256(path.encode(errors='replace')).hexdigest()[:8]}"
            kept = [line for line in lines if (line.keyword, line.operand) != ("pragma", "once")]
            opening = directive("ifndef", guard), directive("define", guard)
            lines = [*opening, *kept, directive("endif")]
        if _has_guard(lines):
            self._guarded.add(path)
        before: list[set[str]] = []
        for line in lines:
            if line.keyword in CONDITIONS[:3]:
                before.append({*self._guarded})
            elif line.keyword in (*CONDITIONS, "else", "endif") and before:
                self._guarded = before.pop() if line.keyword == "endif" else {*before[-1]}
            if line.keyword in ("include", "import"):
                yield from self._included(line, path, depth)
            elif line.keyword in CONDITIONS and _HAS_INCLUDE.search(line.operand):
                test = _HAS_INCLUDE.sub(
                    lambda match: "1" if self._find(match[1], path) else match[0], line.operand
                )
                yield directive(line.keyword, test)
            else:
                yield line

    def _included(self, line: Line, includer: str, depth: int) -> Iterator[Line]:
        if match := _HEADER.match(line.operand):
            header = match[0]
        elif not (header := self._computed.get(number := next(self._numbers), "")):
            yield Line(line.text, "computed", f"{number} {line.operand}")
            return
        if (path := self._find(header, includer)) is None:
            yield directive("include", header)
        elif path not in self._guarded:
            yield from self.lines(self._source.headers[path], path, depth + 1)

    def _find(self, header: str, includer: str) -> str | None:
        beside = [os.path.dirname(includer)] if header.startswith('"') else []
        for folder in (*beside, os.path.dirname(self._source.path), *self._source.folders):
            if folder in (*beside, *self._source.folders) or beside:
                joined = os.path.join(folder, header[1:-1])
                for path in (os.path.normpath(joined), os.path.realpath(joined)):
                    if path in self._source.headers:
                        return path
        return None


def _split(text: str) -> Iterator[Line]:
    text, start = text.removeprefix("\ufeff").rstrip() + "\n", 0
    for match in _PIECE.finditer(text):
        if match["directive"]:
            if match.start() > start:
                yield Line(text[start : match.start()])
            parts = _DIRECTIVE.match(without_comments(match[0]))
            assert parts is not None
            yield Line(match[0], parts[1] or "#", parts[2].strip())
            start = match.end()
    if text[start:]:
        yield Line(text[start:])


def _has_guard(lines: list[Line]) -> bool:
    lines = [line for line in lines if line.keyword or without_comments(line.text).strip()]
    if len(lines) < 3 or lines[1].keyword != "define":
        return False
    test = re.sub(r"[\s()]", "", f"{lines[0].keyword} {lines[0].operand}")
    depths = itertools.accumulate(map(nesting, lines[:-1]))
    return test in (f"ifndef{lines[1].name}", f"if!defined{lines[1].name}") and all(depths)


def nesting(line: Line) -> int:
    """1 if it opens a conditional group, and -1 if it closes one."""
    return (line.keyword in CONDITIONS[:3]) - (line.keyword == "endif")
