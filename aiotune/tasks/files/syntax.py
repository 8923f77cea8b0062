"""What the parsers of TOML and JSON leave undone: mending backslashes, and finding a key's line."""

import re
import tomllib
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.textfile import MAX_DEPTH, parse_json, require_shallow, too_deep

MAX_WORD = 200

Place = tuple[str | int, ...]
"""The keys and indices that lead to a value."""

# No part needs its closing mark, so that none is ever scanned twice.
_STRING = (
    r'"""(?:[^"\\]|\\.|"{1,2}+(?!"))*+"{0,5}'
    r"|'''(?:[^']|'{1,2}+(?!'))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\[^\n])*+"?'
    r"|'[^'\n]*+'?"
)
_COMMENT = r"(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)"
_QUOTED = re.compile(rf"{_STRING}|{_COMMENT}|\xa0", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|(?P<comment>{_COMMENT})|[\w+-]+|[\n\[\]{{}},=:]", re.DOTALL)
_ESCAPE = re.compile(r'\\(?:([btnfr"\\/]|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[ \t]*\n)|.)')
_LONG_WORD = re.compile(rf"(?<!\w)\w{{{MAX_WORD + 1}}}")
_LONG_KEY = re.compile(rf"(?:^|[{{,])(?:[^.=,{{\n]*+\.){{{MAX_DEPTH}}}", re.MULTILINE)
_POSITION = re.compile(r"(.*) \(at (?:line (\d+), column (\d+)|end of document)\)", re.DOTALL)


def is_json(text: str) -> bool:
    words = (token[0] for token in _tokens(text) if token[0] != "\n")
    return next(words, "") == "{"


def parse(text: str, name: str) -> Any:
    """A JSON object, or else TOML."""
    bare = _QUOTED.sub(lambda found: "\n" * found[0].count("\n"), text)
    if long := _LONG_WORD.search(bare):
        line = bare.count("\n", 0, long.start()) + 1
        raise InputError(f"{name}, line {line}: a key or number has over {MAX_WORD} characters.")
    mended = _QUOTED.sub(_mend, text)
    if is_json(text):
        return parse_json(mended, name)
    if _LONG_KEY.search(bare):  # tomllib's memory grows with the square of a key's parts.
        raise too_deep(name)
    try:
        document = tomllib.loads(mended)
    except RecursionError:
        raise too_deep(name) from None
    except ValueError as error:
        raise _explain(error, text, name) from None
    require_shallow(document, name)
    return document


def line_of(text: str, place: Place) -> int | None:
    """Where a value of a valid document stands, or else the nearest that holds it."""
    depth, line = 0, None
    for found, offset in _places(text):
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(found, place, strict=False))])
        if shared > depth:
            depth, line = shared, text.count("\n", 0, offset) + 1
    return line


def _mend(found: re.Match[str]) -> str:
    """A string with an escape that does not exist is a Windows path or a regular expression."""
    text = found[0]
    if text == "\xa0":  # Pasted from a web page.
        return " "
    if not text.startswith('"') or all(escape[1] for escape in _ESCAPE.finditer(text)):
        return text
    return re.sub(r'\\([\\"])?', lambda slash: slash[0] if slash[1] else "\\\\", text)


def _explain(error: ValueError, text: str, name: str) -> InputError:
    position = _POSITION.fullmatch(str(error))
    cause = position[1] if position else str(error)
    number = int(position[2]) if position and position[2] else text.rstrip().count("\n") + 1
    line = text.split("\n")[number - 1].strip()
    hint = ""
    if cause == "Invalid value":
        hint = " Text and expressions stand in quotes, and booleans are true and false."
    elif cause.startswith(("Cannot overwrite", "Cannot declare")):
        hint = " It is given twice."
    elif "inline table" in cause or (line.endswith(("{", ",")) and "key part" in cause):
        hint = " Write {key = value, key = value}, on one line."
    return InputError(
        f"{name}, line {number}: it is not valid TOML. {cause}.{hint}\n  {line[:100]}"
    )


def _tokens(text: str) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(text) if not token["comment"])


def _places(text: str) -> Iterator[tuple[Place, int]]:
    """A JSON object is much like an inline table, so one walk does for both."""
    within: list[tuple[Place, int | None]] = [((), None)]  # With the index, in an array.
    tables: dict[Place, int] = {}
    key: list[str] = []
    value: Place | None = None
    tokens = _tokens(text)
    for token in tokens:
        word, (outer, index) = token[0], within[-1]
        if value is None and index is not None and word not in ("\n", ",", "]"):
            yield (value := (*outer, index)), token.start()
        if word == "," or (word == "\n" and len(within) == 1):
            within[-1], key, value = (outer, None if index is None else index + 1), [], None
        elif word in ("]", "}"):
            value = within.pop()[0] if len(within) > 1 else None
        elif word == "[" and value is None:
            words = [one[0] for one in takewhile(lambda one: one[0] != "\n", tokens)]
            within[0] = _header(words, tables), None
            yield within[0][0], token.start()
        elif word in ("[", "{"):
            within.append((value or (), 0 if word == "[" else None))
            key, value = [], None
        elif word in ("=", ":") and value is None:
            yield (value := (*outer, *key)), token.start()
        elif word != "\n":
            key.append(word.strip("\"'"))


def _header(words: list[str], tables: dict[Place, int]) -> Place:
    """`tables` has the latest index in each array of tables."""
    keys = [word.strip("\"'") for word in words if word not in ("[", "]")]
    place: Place = ()
    for at, key in enumerate(keys, 1):
        place = (*place, key)
        if at == len(keys) and words[0] == "[":
            tables[place] = tables.get(place, -1) + 1
        if place in tables:
            place = (*place, tables[place])
    return place
