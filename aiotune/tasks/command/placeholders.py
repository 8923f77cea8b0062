"""Puts a config's values into the words, variables and files of a command."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Failure, Status


class Placeholders:
    """`{name}` is a value, `{name[1]}` a part of one, and `{{name}}` the text `{name}`.

    Any other brace stays as it is, so that code and JSON need no escaping.

    >>> Placeholders(["n"]).fill('{"size": {n}} {{n}}', {"n": 4})
    '{"size": 4} {n}'
    """

    def __init__(self, names: Iterable[str], *, any_word: bool = False) -> None:
        """With `any_word`, a word that is no name counts too, so that a misspelling shows."""
        choices = [*map(re.escape, names), *([r"(?<!\$\{)[^\W\d]\w*"] if any_word else [])]
        field = rf"({'|'.join(choices)})((?:\[\w+\])*)"
        self._pattern = re.compile(rf"\{{\{{{field}\}}\}}|\{{{field}\}}")

    def names_in(self, text: str) -> list[str]:
        return [match[3] for match in self._pattern.finditer(text) if match[3] is not None]

    def fill(self, text: str, values: Mapping[str, Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            return match[0][1:-1] if match[3] is None else _spell(_look_up(match, values))

        return self._pattern.sub(replace, text)

    def is_void(self, text: str, values: Mapping[str, Any]) -> bool:
        """Whether it holds a value that is None, so that it should be left out."""
        found = [match for match in self._pattern.finditer(text) if match[3] is not None]
        return any(_look_up(match, values) is None for match in found)


def _look_up(match: re.Match[str], values: Mapping[str, Any]) -> Any:
    value = whole = values[match[3]]
    for key in re.findall(r"\w+", match[4]):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        elif value is not None:
            raise Failure(Status.BUILD_ERROR, f"{match[0]} is no part of {canonical(whole)}")
    return value


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_spell, value))
    return value if isinstance(value, str) else canonical(value)
