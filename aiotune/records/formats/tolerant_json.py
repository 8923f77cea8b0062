"""Takes entries from JSON one at a time, so that damage to one does not lose the rest."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from aiotune.core import textfile
from aiotune.records.formats.source import ImportSource

_MAX_FAULTS = 200  # The damaged places that are skipped. Each may cost a pass over the whole text.

_decode = json.JSONDecoder().raw_decode
_LINE = re.compile(r"[^\n]+")
_GAP = re.compile(r"[\s,]*+")
_KEY = re.compile(r'"(?:[^"\\\n]|\\.)*+"\s*+:\s*+')
_LAX = re.compile(r"/[/*]|#|,\s*+[\]}]")


def lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor a comment, with their numbers."""
    number, counted = 1, 0
    for found in _LINE.finditer(text):
        number, counted = number + text.count("\n", counted, found.start()), found.end()
        line = found[0].strip().lstrip("\ufeff")
        if line and not line.startswith(("#", "//")):
            yield number, line


def decode(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise ValueError("it is not JSON") from None


class TolerantDocument:
    """An object with one long list or object of entries, which may never have been closed.

    `opening` matches up to the first entry. After damage, reading goes on where `start` matches.
    """

    def __init__(
        self, source: ImportSource, opening: re.Pattern[str], start: re.Pattern[str]
    ) -> None:
        text = textfile.as_strict_json(source.text) if _LAX.search(source.text) else source.text
        self.entries: list[tuple[int, Any]] = []
        found = opening.search(text)
        first = found.end() if found else len(text)
        self._surroundings = text[:first] + text[self._scan(source, text, first, start) :]

    def field(self, name: str, kind: Any) -> Any:
        """A value from before or after the entries, or None."""
        for count, found in enumerate(re.finditer(rf'"{name}"\s*+:\s*+', self._surroundings)):
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(value := _decode(self._surroundings, found.end())[0], kind):
                    return value
            if count > _MAX_FAULTS:
                break
        return None

    def _scan(self, source: ImportSource, text: str, at: int, start: re.Pattern[str]) -> int:
        """Collect the entries from `at` on. Returns where they end."""
        keyed, line, counted, faults = text[at - 1 : at] == "{", 1, 0, 0
        while (at := _GAP.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] in "]}" and (not start.search(text, at) or _ends_document(text[at + 1 :])):
                break
            line, counted = line + text.count("\n", counted, at), at
            try:
                entry, at = _entry(text, at, keyed)
                self.entries.append((line, entry))
                continue
            except (ValueError, RecursionError) as error:
                where = getattr(error, "lineno", line)
            following = start.search(text, at + 1)
            if following is None:
                source.skip(where, "its last entry is damaged or cut short")
                break
            # A quote or a brace that is missing is noticed late, perhaps entries later.
            last_line = line + text.count("\n", at, following.start())
            source.skip(min(where, last_line), "it is not JSON")
            if (faults := faults + 1) == _MAX_FAULTS:
                source.warnings.append(f"{source.path} is too damaged to read past line {line}.")
                return max(text.rfind("]"), at)
            at = following.start()
        return at


def _ends_document(tail: str) -> bool:
    """Whether these are the last members of the whole document."""
    try:
        return bool(json.loads('{"": 0' + tail))
    except (ValueError, RecursionError):
        return False


def _entry(text: str, at: int, keyed: bool) -> tuple[Any, int]:
    key = _KEY.match(text, at) if keyed else None
    entry, end = _decode(text, key.end() if key else at)
    if not isinstance(entry, dict) or (keyed and not key):
        raise ValueError
    # Without its closing brace, an entry takes in all that follow, and is still JSON.
    shared = (entry.keys() & item.keys() for item in entry.values() if keyed and type(item) is dict)
    if any(len(keys) > 1 for keys in shared):
        raise ValueError
    return entry, end
