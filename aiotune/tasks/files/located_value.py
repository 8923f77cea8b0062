"""The values of a parsed task file, with typed accessors whose errors name the file and line."""

import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.space.expression import Expression
from aiotune.space.value_expression import StepBudget, ValueExpression
from aiotune.tasks.files.syntax import KeyPath, line_of

_FOLDER_FLAGS = ("-I", "-L", "-isystem", "-iquote", "--include-path=")
_FOLDER_FLAG = re.compile(f"({'|'.join(_FOLDER_FLAGS)})(.*)")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
# In "src\table.c", the parser took `\t` for a tab.
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


class LocatedError(InputError):
    """An error whose message already names the file and the line."""


@dataclass(frozen=True)
class TaskDocument:
    path: Path
    text: str
    budget: StepBudget = field(default_factory=StepBudget)
    """Bounds the work of all the file's expressions together."""

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def locate(self, text: str) -> Path:
        """Resolves a path from the file's folder. It may be in Windows's spelling."""
        path = self.folder / os.path.expanduser(text)
        return path if os.path.exists(path) else self.folder / portable_path(text)

    def resolve_flag_paths(self, flags: Sequence[str]) -> list[str]:
        """Makes paths absolute: they count from the file's folder, where compilers do not run."""
        resolved = []
        for before, flag in pairwise(["", *flags]):
            found = _FOLDER_FLAG.fullmatch(flag)
            option, text = found.groups() if found else ("", flag)
            path = self.locate(text)
            exists = os.path.exists if option or before in _FOLDER_FLAGS else os.path.isfile
            if text and exists(path) and path != Path(text).absolute():
                flag = f"{option}{path}"
            resolved.append(flag)
        return resolved


def portable_path(path: str) -> str:
    """`path` with forward slashes."""
    return os.path.expanduser(path.translate(_SEPARATORS))


@dataclass(frozen=True)
class LocatedValue:
    value: Any
    document: TaskDocument
    key_path: KeyPath = ()

    @property
    def label(self) -> str:
        """What an error calls this value, as in `args[2]`."""
        if not self.key_path:
            return "the file"
        *outer, last = self.key_path
        return last if isinstance(last, str) else f"{outer[-1]}[{last}]"

    def error(self, message: str) -> LocatedError:
        line = line_of(self.document.text, self.key_path)
        return LocatedError(f"{self.document.path}{f', line {line}' if line else ''}: {message}")

    def must_be(self, wanted: str) -> LocatedError:
        kinds: dict[type, str] = {dict: "a table", list: "a list"}
        shown = kinds.get(type(self.value)) or repr(self.value)[:80]
        return self.error(f"{self.label} must be {wanted}, not {shown}.")

    @contextlib.contextmanager
    def locate_errors(self, parts: Mapping[str, "LocatedValue"] | None = None) -> Iterator[None]:
        """An error inside gets this value's line, or that of the first of `parts` that it names."""
        try:
            yield
        except LocatedError:
            raise
        except (InputError, OSError, OverflowError) as error:
            words = re.findall(r"\w+", str(error))
            named = [parts[word] for word in words if parts and word in parts]
            raise (named[0] if named else self).error(str(error)) from None

    def table(
        self, known: Collection[str] | None = None, *, lenient: bool = False
    ) -> "LocatedTable":
        """Nulls are dropped. `lenient` lets unknown keys pass, unless they look like typos."""
        if not isinstance(self.value, dict):
            raise self.must_be("a table of keys and values")
        parts = {key: self._part(key) for key, value in self.value.items() if value is not None}
        if known is not None:
            absent = [key.casefold() for key in known if key not in parts]
            for key in (key for key in parts if key not in known):
                if not lenient or difflib.get_close_matches(key.casefold(), absent, 1, 0.8):
                    hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
                    raise parts[key].error(f"there is no key {key!r} here.{hint}")
        return LocatedTable(self, parts)

    def items(self) -> list["LocatedValue"]:
        """A value that is no list counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [self._part(index) for index in range(len(self.value))]

    def text(self) -> str:
        if not isinstance(self.value, str) or _UNWRITABLE.search(self.value):
            raise self.must_be("text, in quotes")
        return self.value

    def texts(self) -> list[str]:
        return [item.text() for item in self.items()]

    def boolean(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.must_be("true or false")
        return self.value

    def choice(self, choices: Collection[str]) -> str:
        """The one of `choices` that the value names, ignoring case."""
        given = self.text().strip()
        for choice in choices:
            if choice.casefold() == given.casefold():
                return choice
        raise self.error(
            f"{self.label} cannot be {given!r}.{did_you_mean(given, choices)} Choose from "
            f"{', '.join(choices)}."
        )

    def file(self) -> Path:
        return self.document.locate(self.text())

    def evaluate(self, names: Mapping[str, Any]) -> Any:
        """The value, with text evaluated as an expression over `names`."""
        if not isinstance(self.value, str):
            return self.value
        with self.locate_errors():
            return ValueExpression(self.text(), self.document.budget).value(names)

    def number(self, names: Mapping[str, Any]) -> int | float:
        value = self.evaluate(names)
        if not isinstance(value, int | float) or not abs(value) < 1e308:
            raise self.must_be("a number")
        return value

    def count(self, names: Mapping[str, Any]) -> int:
        value = self.number(names)
        if isinstance(value, bool) or value < 0 or value % 1:
            raise self.must_be("a whole number, zero or more")
        return int(value)

    def require_names(self, expression: Expression, known: Collection[str]) -> None:
        for name in (name for name in expression.names if name not in known):
            hint = did_you_mean(name, known) or f" It may use {', '.join(known) or 'no names'}."
            raise self.error(f"{self.label} uses {name!r}, which stands for nothing here.{hint}")

    def _part(self, key: str | int) -> "LocatedValue":
        return LocatedValue(self.value[key], self.document, (*self.key_path, key))


class LocatedTable(dict[str, LocatedValue]):
    """A table's values by key. Looking up a missing key raises an error that names the line."""

    def __init__(self, entry: LocatedValue, parts: Mapping[str, LocatedValue]) -> None:
        super().__init__(parts)
        self.entry = entry

    def __missing__(self, key: str) -> LocatedValue:
        raise self.entry.error(f"{self.entry.label} needs the key {key!r}.")

    def items_of(self, key: str) -> list[LocatedValue]:
        return self[key].items() if key in self else []
