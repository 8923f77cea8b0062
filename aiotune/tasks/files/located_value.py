"""A value in a task file, which knows its line."""

import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.space.value_expression import StepBudget, ValueExpression
from aiotune.tasks.files.syntax import Place, line_of

_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
# In "src\table.c", the parser took `\t` for a tab.
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


class Located(InputError):
    """Its text names the file already."""


@dataclass(frozen=True)
class Document:
    path: Path
    text: str
    meter: StepBudget = field(default_factory=StepBudget)

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def locate(self, spelt: str) -> Path:
        """A path as this system spells it, from the file's folder."""
        path = self.folder / os.path.expanduser(spelt)
        return path if os.path.exists(path) else self.folder / portable(spelt)


def portable(path: str) -> str:
    return os.path.expanduser(path.translate(_SEPARATORS))


@dataclass(frozen=True)
class Entry:
    value: Any
    document: Document
    place: Place = ()

    @property
    def label(self) -> str:
        """As in `args[2]`."""
        if not self.place:
            return "the file"
        *outer, last = self.place
        return last if isinstance(last, str) else f"{outer[-1]}[{last}]"

    def error(self, message: str) -> Located:
        line = line_of(self.document.text, self.place)
        return Located(f"{self.document.path}{f', line {line}' if line else ''}: {message}")

    def wrong(self, wanted: str) -> Located:
        kinds: dict[type, str] = {dict: "a table", list: "a list"}
        shown = kinds.get(type(self.value)) or repr(self.value)[:80]
        return self.error(f"{self.label} must be {wanted}, not {shown}.")

    @contextlib.contextmanager
    def blame(self, parts: Mapping[str, "Entry"] | None = None) -> Iterator[None]:
        """An error inside gets this entry's line, or that of the first of `parts` that it names."""
        try:
            yield
        except Located:
            raise
        except (InputError, OSError, OverflowError) as error:
            words = re.findall(r"\w+", str(error))
            named = [parts[word] for word in words if parts and word in parts]
            raise (named[0] if named else self).error(str(error)) from None

    def table(self, known: Collection[str] | None = None, *, more: bool = False) -> "Table":
        """With `more`, other keys are passed over, unless they look like slips. Nulls are too."""
        if not isinstance(self.value, dict):
            raise self.wrong("a table of keys and values")
        parts = {key: self._part(key) for key, value in self.value.items() if value is not None}
        if known is not None:
            absent = [one.casefold() for one in known if one not in parts]
            for key in (key for key in parts if key not in known):
                if not more or difflib.get_close_matches(key.casefold(), absent, 1, 0.8):
                    hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
                    raise parts[key].error(f"there is no key {key!r} here.{hint}")
        return Table(self, parts)

    def items(self) -> list["Entry"]:
        """A value that is no list counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [self._part(at) for at in range(len(self.value))]

    def text(self) -> str:
        if not isinstance(self.value, str) or _UNWRITABLE.search(self.value):
            raise self.wrong("text, in quotes")
        return self.value

    def texts(self) -> list[str]:
        return [one.text() for one in self.items()]

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.wrong("true or false")
        return self.value

    def choice(self, choices: Collection[str]) -> str:
        """One of them, in any case."""
        given = self.text().strip()
        for one in choices:
            if one.casefold() == given.casefold():
                return one
        raise self.error(
            f"{self.label} cannot be {given!r}.{did_you_mean(given, choices)} Choose from "
            f"{', '.join(choices)}."
        )

    def file(self) -> Path:
        return self.document.locate(self.text())

    def computed(self, names: Mapping[str, Any]) -> Any:
        """Text is an expression."""
        if not isinstance(self.value, str):
            return self.value
        with self.blame():
            return ValueExpression(self.text(), self.document.meter).value(names)

    def number(self, names: Mapping[str, Any]) -> int | float:
        value = self.computed(names)
        if not isinstance(value, int | float) or not abs(value) < 1e308:
            raise self.wrong("a number")
        return value

    def count(self, names: Mapping[str, Any]) -> int:
        value = self.number(names)
        if isinstance(value, bool) or value < 0 or value % 1:
            raise self.wrong("a whole number, zero or more")
        return int(value)

    def _part(self, key: str | int) -> "Entry":
        return Entry(self.value[key], self.document, (*self.place, key))


class Table(dict[str, Entry]):
    """A key that is not there is an error of the user's."""

    def __init__(self, entry: Entry, parts: Mapping[str, Entry]) -> None:
        super().__init__(parts)
        self.entry = entry

    def __missing__(self, key: str) -> Entry:
        raise self.entry.error(f"{self.entry.label} needs the key {key!r}.")

    def items_of(self, key: str) -> list[Entry]:
        return self[key].items() if key in self else []
