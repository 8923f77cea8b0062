"""Builds a command's candidate in a build worker: fills its folder, and runs the build steps."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Failure, Status
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.command import program

HERE = "here"
"""The placeholder for the folder that the task was made in."""
Word = str | Path
"""One argument of a command. Only a string can hold placeholders."""


class Placeholders:
    """Puts the values of knobs and entries into the words, variables and templates of a command.

    `{name}` is a value, `{name[1]}` a part of one, and `{{name}}` the text `{name}`.
    Any other brace stays as it is, so that code and JSON need no escaping.

    >>> Placeholders(["n"]).fill('{"size": {n}} {{n}}', {"n": 4})
    '{"size": 4} {n}'
    """

    def __init__(self, names: Iterable[str], *, any_word: bool = False) -> None:
        """With `any_word`, every identifier in braces matches, so that a misspelling is found."""
        choices = [*map(re.escape, names), *([r"(?<!\$\{)[^\W\d]\w*"] if any_word else [])]
        # In a match, group 3 is the name and group 4 its subscripts. An escape has neither.
        inside = rf"({'|'.join(choices)})((?:\[\w+\])*)"
        self._pattern = re.compile(rf"\{{\{{{inside}\}}\}}|\{{{inside}\}}")

    def names_in(self, text: str) -> list[str]:
        return [match[3] for match in self._pattern.finditer(text) if match[3] is not None]

    def fill(self, text: str, values: Mapping[str, Any]) -> str:
        """A placeholder that `values` lacks stays as it is."""

        def replace(match: re.Match[str]) -> str:
            if match[3] is None:
                return match[0][1:-1]
            return _format(_look_up(match, values)) if match[3] in values else match[0]

        return self._pattern.sub(replace, text)

    def refers_to_none(self, text: str, values: Mapping[str, Any]) -> bool:
        found = [match for match in self._pattern.finditer(text) if match[3] in values]
        return any(_look_up(match, values) is None for match in found)


@dataclass(frozen=True)
class FileCopy:
    content: bytes
    executable: bool
    modified: int
    """The modification time in nanoseconds, which is kept because `make` goes by it."""

    def write(self, path: Path) -> None:
        _write(path, self.content, executable=self.executable)
        os.utime(path, ns=(self.modified, self.modified))


@dataclass(frozen=True)
class Invocation:
    """A command with placeholders."""

    words: Sequence[Word]
    variables: Mapping[str, str]
    home: Path
    entries: Mapping[str, Any] = field(default_factory=dict)

    def words_for(self, config: Config) -> list[str]:
        return [word for word in self._fill(self.words, config) if word is not None]

    def variables_for(self, config: Config) -> dict[str, str | None]:
        return dict(zip(self.variables, self._fill(self.variables.values(), config), strict=True))

    def _fill(self, words: Iterable[Word], config: Config) -> Iterator[str | None]:
        """A word that refers to a value that is None becomes None, and so is left out."""
        values = {**self.entries, HERE: str(self.home), **config}
        placeholders = Placeholders(values, any_word=True)
        for word in words:
            if isinstance(word, Path):
                yield str(word)
            elif placeholders.refers_to_none(word, values):
                yield None
            else:
                yield placeholders.fill(word, values)


@dataclass(frozen=True)
class CommandBuilder:
    steps: Sequence[Invocation]
    run: Invocation
    copies: Mapping[str, FileCopy]
    templates: Mapping[str, str]
    """These and `copies` are as they were when tuning began, by name in the candidate's folder."""
    entries: Mapping[str, Any] = field(default_factory=dict)
    """The workload's entries that the templates get."""

    def open(self) -> None:
        """There is nothing to prepare, since builds share nothing."""

    def build(self, config: Config, arg_types: Any, folder: str) -> dict[str, Any]:
        """Candidates have the same digest if their built folders and run commands are equal."""
        work = Path(folder, "work")
        try:
            self._fill_folder(work, config)
            before = sorted(_entries(work)) if self.steps else None
            for step in self.steps:
                _run_step(step, config, work)
            run = [self.run.words_for(config), self.run.variables_for(config)]
        except Failure as failure:
            return {"status": failure.status, "error": str(failure).replace(f"{work}{os.sep}", "")}
        except OSError as error:
            return {"status": Status.BUILD_ERROR, "error": f"cannot fill its folder: {error}"}
        # A build that left nothing here has its products elsewhere, where they cannot be compared.
        after = sorted(_entries(work)) if self.steps else None
        digest = hashlib.sha256(canonical([config] if after == before else [after, run]).encode())
        return {"status": Status.OK, "artifact": str(work), "digest": digest.hexdigest()}

    def _fill_folder(self, work: Path, config: Config) -> None:
        work.mkdir(parents=True)
        for name, copy in self.copies.items():
            copy.write(work / name)
        values = {**self.entries, HERE: str(self.run.home), **config}
        for name, text in self.templates.items():
            filled = Placeholders(values).fill(text, values).encode(errors="surrogateescape")
            _write(work / name, filled, executable=filled.startswith(b"#!"))


def _run_step(step: Invocation, config: Config, work: Path) -> None:
    words, variables = step.words_for(config), step.variables_for(config)
    result = program.run(words, variables, str(work), Status.BUILD_ERROR)
    if result.code != 0:
        message = from_first_error((result.stdout + result.stderr).decode(errors="replace"))
        if message is None or result.crashed:
            raise result.exit_failure(Status.BUILD_ERROR)
        raise result.failure(Status.BUILD_ERROR, shorten(message, lines=12), "")


def _write(path: Path, content: bytes, *, executable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if executable:
        path.chmod(path.stat().st_mode | stat.S_IXUSR)


def _entries(work: Path) -> Iterator[list[str]]:
    """The name of everything in a folder, each with its SHA-256 or its link's target."""
    for folder, folders, files in os.walk(work):
        for path in (Path(folder, name) for name in (*folders, *files)):
            name = str(path.relative_to(work))
            if path.is_symlink():
                yield [name, os.readlink(path)]
            elif path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    yield [name, hashlib.file_digest(file, "sha256").hexdigest()]
            else:
                yield [name, ""]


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


def _format(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format, value))
    return value if isinstance(value, str) else canonical(value)
