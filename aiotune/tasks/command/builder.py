"""The build worker's object for a command: fills a candidate's folder, and runs its build."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Failure, Status
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.command import program
from aiotune.tasks.command.placeholders import Placeholders

HERE = "here"
"""The placeholder for the folder that the task was made in."""

Word = str | Path
"""A path holds no placeholders."""


@dataclass(frozen=True)
class Copy:
    content: bytes
    executable: bool
    modified: int
    """In nanoseconds. `make` goes by it."""


@dataclass(frozen=True)
class Invocation:
    """A command with placeholders."""

    words: Sequence[Word]
    variables: Mapping[str, str]
    home: Path

    def words_for(self, config: Config) -> list[str]:
        values, marks = self._values(config)
        return [
            str(word) if isinstance(word, Path) else marks.fill(word, values)
            for word in self.words
            if isinstance(word, Path) or not marks.is_void(word, values)
        ]

    def variables_for(self, config: Config) -> dict[str, str | None]:
        values, marks = self._values(config)
        return {
            name: None if marks.is_void(text, values) else marks.fill(text, values)
            for name, text in self.variables.items()
        }

    def _values(self, config: Config) -> tuple[Config, Placeholders]:
        values = {HERE: str(self.home)} | config
        return values, Placeholders(values, any_word=True)


@dataclass(frozen=True)
class CommandBuilder:
    steps: Sequence[Invocation]
    run: Invocation
    copies: Mapping[str, Copy]
    templates: Mapping[str, str]
    """Both as they were when tuning began, by their names in the candidate's folder."""

    def open(self) -> None:
        """Builds share nothing."""

    def build(self, config: Config, kinds: Any, folder: str) -> dict[str, Any]:
        private = Path(folder, "work")
        try:
            self._furnish(private, config)
            before = _contents(private) if self.steps else None
            for step in self.steps:
                _take(step, config, private)
            run = [self.run.words_for(config), self.run.variables_for(config)]
        except Failure as failure:
            return {
                "status": failure.status,
                "error": str(failure).replace(f"{private}{os.sep}", ""),
            }
        except OSError as error:
            return {"status": Status.BUILD_ERROR, "error": f"cannot fill its folder: {error}"}
        # A build that left nothing here has its products elsewhere, where they cannot be compared.
        after = _contents(private) if self.steps else None
        digest = hashlib.sha256(canonical([config] if after == before else [after, run]).encode())
        return {"status": Status.OK, "artifact": str(private), "digest": digest.hexdigest()}

    def _furnish(self, private: Path, config: Config) -> None:
        private.mkdir(parents=True)
        for name, copy in self.copies.items():
            path = _write(private / name, copy.content, executable=copy.executable)
            os.utime(path, ns=(copy.modified, copy.modified))
        values = {HERE: str(self.run.home)} | config
        for name, text in self.templates.items():
            filled = Placeholders(values).fill(text, values).encode(errors="surrogateescape")
            _write(private / name, filled, executable=filled.startswith(b"#!"))


def _take(step: Invocation, config: Config, private: Path) -> None:
    words, variables = step.words_for(config), step.variables_for(config)
    ended = program.run(words, variables, str(private), Status.BUILD_ERROR)
    if ended.code != 0:
        said = from_first_error((ended.stdout + ended.stderr).decode(errors="replace"))
        if said is None or ended.crashed:
            raise ended.failure(Status.BUILD_ERROR, ended.how)
        raise ended.failure(Status.BUILD_ERROR, "\n".join(said.splitlines()[:6]), "")


def _write(path: Path, content: bytes, *, executable: bool) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if executable:
        path.chmod(path.stat().st_mode | stat.S_IXUSR)
    return path


def _contents(private: Path) -> list[list[str]]:
    return sorted(_entries(private))


def _entries(private: Path) -> Iterator[list[str]]:
    for folder, folders, files in os.walk(private):
        for path in (Path(folder, name) for name in (*folders, *files)):
            name = str(path.relative_to(private))
            if path.is_symlink():
                yield [name, os.readlink(path)]
            elif path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    yield [name, hashlib.file_digest(file, "sha256").hexdigest()]
            else:
                yield [name, ""]
