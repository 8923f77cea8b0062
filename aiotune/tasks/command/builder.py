"""Builds a command's candidate in a build worker: fills its folder, and runs the build steps."""

import hashlib
import json
import os
import re
import shutil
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
from aiotune.tasks.command.reuse import copy_build, untouched_files

HERE = "here"
"""The placeholder for the folder that the task was made in."""
Word = str | Path
"""One argument of a command. Only a string can hold placeholders."""

_BUILT, _COPY = "work", "copy"  # `copy_build` needs names of one length.
_NOTE = "reuse.json"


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
    run_knobs: Sequence[str] = ()
    """The knobs that no step, variable or template holds."""
    template_knobs: Sequence[str] = ()
    """The knobs that a template holds, but no step or variable."""

    def open(self) -> None:
        """There is nothing to prepare, since builds share only files."""

    def build(
        self, config: Config, arg_types: Any, folder: str, other: str | None = None
    ) -> dict[str, Any]:
        """`other` is the artifact of a config that differs only in knobs that its build never read.

        Candidates have the same digest if their built folders and run commands are equal.
        """
        work = Path(folder, _BUILT)
        try:
            run = [self.run.words_for(config), self.run.variables_for(config)]
            if other is not None and (copy := self._copy(Path(other).parent, Path(folder), config)):
                reply: dict[str, Any] = {"copied": True}
                work, left_nothing = copy
            else:
                work, left_nothing, read = self._make(work, config)
                reply = {"read": read, "displaces": left_nothing}
        except Failure as failure:
            error = str(failure).replace(f"{work}{os.sep}", "")
            is_shared = isinstance(failure, _StepFailed)
            return {"status": failure.status, "error": error, "compile_failed": is_shared}
        except OSError as error:
            return {"status": Status.BUILD_ERROR, "error": f"cannot fill its folder: {error}"}
        # A build that left nothing here has its products elsewhere, where they cannot be compared.
        identity = [config] if left_nothing else [sorted(_entries(work)), run]
        digest = hashlib.sha256(canonical(identity).encode())
        return {"status": Status.OK, "artifact": str(work), "digest": digest.hexdigest(), **reply}

    def _make(self, work: Path, config: Config) -> tuple[Path, bool, list[str]]:
        """Returns the folder to run in, whether the steps left it as it was, and the knobs read.

        If another config may use this build, nothing is ever run in `work` but the steps.
        """
        work.mkdir(parents=True)
        for name, copy in self.copies.items():
            copy.write(work / name)
        self._write_templates(self.templates, work, config)
        if not self.steps:
            return work, True, []
        before = sorted(_entries(work))
        held = {name: self._knobs_in(text) for name, text in self.templates.items()}
        with untouched_files(work, [name for name in held if held[name]]) as unread:
            for step in self.steps:
                _run_step(step, config, work)
        left_nothing = sorted(_entries(work)) == before
        read = sorted({knob for name in held.keys() - unread for knob in held[name]})
        if self.run_knobs or len(read) < len(self.template_knobs):
            note = work.with_name(_NOTE)
            note.write_text(json.dumps([unread, left_nothing]), "utf-8")
            if copied := self._copy(work.parent, work.parent, config):
                return copied[0], left_nothing, read
            note.unlink()
        return work, left_nothing, read

    def _copy(self, source: Path, folder: Path, config: Config) -> tuple[Path, bool] | None:
        """Give a config its own copy of a build, since a run may write there. None if it cannot."""
        try:
            unread, left_nothing = json.loads((source / _NOTE).read_bytes())
            copy_build(source / _BUILT, folder / _COPY)
            self._write_templates(unread, folder / _COPY, config)
        except OSError:  # The build may have left a pipe, or a file that cannot be read.
            shutil.rmtree(folder / _COPY, ignore_errors=True)
            return None
        return folder / _COPY, left_nothing

    def _knobs_in(self, text: str) -> list[str]:
        return Placeholders(self.template_knobs).names_in(text) if self.template_knobs else []

    def _write_templates(self, names: Iterable[str], work: Path, config: Config) -> None:
        values = {**self.entries, HERE: str(self.run.home), **config}
        for name in names:
            text = Placeholders(values).fill(self.templates[name], values)
            filled = text.encode(errors="surrogateescape")
            _write(work / name, filled, executable=filled.startswith(b"#!"))


class _StepFailed(Failure):
    """A step ended with an error, as it would for every config that gives it the same input."""


def _run_step(step: Invocation, config: Config, work: Path) -> None:
    words, variables = step.words_for(config), step.variables_for(config)
    result = program.run(words, variables, str(work), Status.BUILD_ERROR)
    if result.code != 0:
        message = from_first_error((result.stdout + result.stderr).decode(errors="replace"))
        failure = result.exit_failure(Status.BUILD_ERROR)
        if result.crashed:  # The machine may have run out of memory, so others may try again.
            raise failure
        if message is not None:
            failure = result.failure(Status.BUILD_ERROR, shorten(message, lines=12), "")
        raise _StepFailed(failure.status, str(failure))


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
