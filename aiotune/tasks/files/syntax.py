"""Parses TOML and JSON, adding what their parsers lack: lenient backslashes, and a key's line."""

import re
import tomllib
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.textfile import MAX_DEPTH, parse_json, require_shallow, too_deep

MAX_WORD = 200

KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a value."""

# Closing quotes are optional and repeats possessive, so that no text is ever scanned twice.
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
    """Parses `text` as JSON if it starts with `{`, or else as TOML. Errors call it `name`."""
    bare = _QUOTED.sub(lambda found: "\n" * found[0].count("\n"), text)
    if long := _LONG_WORD.search(bare):
        line = bare.count("\n", 0, long.start()) + 1
        raise InputError(f"{name}, line {line}: a key or number has over {MAX_WORD} characters.")
    repaired = _QUOTED.sub(_repair_escapes, text)
    if is_json(text):
        return parse_json(repaired, name)
    if _LONG_KEY.search(bare):  # tomllib's memory grows with the square of a key's parts.
        raise too_deep(name)
    try:
        document = tomllib.loads(repaired)
    except RecursionError:
        raise too_deep(name) from None
    except ValueError as error:
        raise _explain(error, text, name) from None
    require_shallow(document, name)
    return document


def line_of(text: str, key_path: KeyPath) -> int | None:
    """The line of a value in a valid document, or else that of the nearest value that holds it."""
    depth, line = 0, None
    for found, offset in _key_paths(text):
        while depth < len(key_path) and found[: depth + 1] == key_path[: depth + 1]:
            depth, line = depth + 1, text.count("\n", 0, offset) + 1
    return line


def _repair_escapes(found: re.Match[str]) -> str:
    """Doubles the backslashes of a string with an invalid escape: a Windows path, or a regex."""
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


def _key_paths(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Each value's path and offset. A JSON object is like an inline table, so this walks both."""
    within: list[tuple[KeyPath, int | None]] = [((), None)]  # With the index, in an array.
    tables: dict[KeyPath, int] = {}
    key: list[str] = []
    value: KeyPath | None = None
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
            words = [match[0] for match in takewhile(lambda match: match[0] != "\n", tokens)]
            within[0] = _header(words, tables), None
            yield within[0][0], token.start()
        elif word in ("[", "{"):
            within.append((value or (), 0 if word == "[" else None))
            key, value = [], None
        elif word in ("=", ":") and value is None:
            yield (value := (*outer, *key)), token.start()
        elif word != "\n":
            key.append(word.strip("\"'"))


def _header(words: list[str], tables: dict[KeyPath, int]) -> KeyPath:
    """The path that a `[heading]` opens. `tables` has the latest index in each array of tables."""
    keys = [word.strip("\"'") for word in words if word not in ("[", "]")]
    key_path: KeyPath = ()
    for depth, key in enumerate(keys, 1):
        key_path = (*key_path, key)
        if depth == len(keys) and words[0] == "[":
            tables[key_path] = tables.get(key_path, -1) + 1
        if key_path in tables:
            key_path = (*key_path, tables[key_path])
    return key_path
