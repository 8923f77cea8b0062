"""Finds the user's files that a command needs."""

import glob
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from aiotune.core.errors import InputError, missing_file
from aiotune.tasks.c.flags import expand_response_files
from aiotune.tasks.c.includes import Compilation, Macros, find_included
from aiotune.tasks.c.source import read_file, spelt_out_headers
from aiotune.tasks.command.builder import FileCopy, Word
from aiotune.tasks.dependencies.data_files import files_under

MAX_COPIED_BYTES, MAX_COPIED_FILES = 256 << 20, 10_000
_C = re.compile(r"\.(c|cc|cpp|cxx|cu|cl|h|hpp)", re.IGNORECASE)
_FOLDER_OPTION = re.compile("^-(I|isystem|iquote|idirafter)")
_OTHER_CODE = re.compile(
    r"\.(py|sh|bash|pl|rb|js|mjs|ts|lua|r|jl|java|jar|go|rs|zig|swift|f|f90|s|mk|o|a|sql)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CommandLine:
    """What one command, under any config, may tell a C compiler."""

    words: Sequence[str]
    """Its words, with "" for each that holds a knob."""
    variants: Sequence[str]
    """The texts that those may become."""
    knobs: Callable[[], Sequence[Sequence[Macros]]]
    environment: Mapping[str, str]


class InputFiles:
    """The files that are copied into each candidate's folder, and code that is used in place."""

    def __init__(self, home: Path, templates: Mapping[str, Word]) -> None:
        self._home, self._templates = home, templates
        self._sources: list[tuple[Path, bytes, CommandLine, bool]] = []
        """Each C source with its text, its command, and whether it is built from a copy."""
        self.copied: dict[str, Path] = {}
        self.in_place: list[Path] = []
        self.unsent: set[Path] = set()
        """Headers in `in_place` that a cluster's workers have their own versions of."""
        self.also_sent: list[Path] = []
        """Headers that another machine's compiler may read."""

    def add_listed(self, given: Word) -> None:
        """Add a file, folder or glob. One outside the task's folder keeps only its last name."""
        whole = self._home / os.path.expanduser(given)
        matches = [str(whole)] if whole.exists() else []
        matches = matches or sorted(glob.glob(str(given), root_dir=self._home, recursive=True))
        if not matches:
            raise missing_file(whole)
        for match in (Path(os.path.normpath(self._home / text)) for text in matches):
            root = self._home if match.is_relative_to(self._home) else match.parent
            for path in files_under(match):
                self._copy(path.relative_to(root).as_posix(), path)

    def add_named(self, command: CommandLine, products: Collection[str]) -> None:
        """Add the files that a command's words name, with their C headers, except `products`."""
        texts, responses = [*command.words, *command.variants], list[Path]()
        expanded = expand_response_files(texts, self._home, responses)
        if responses and any(map(_is_c, expanded)):  # To other programs, @ means other things.
            for path in responses:
                self._add_header(path.resolve(), copy=f"@{path}" not in texts)
            texts = expanded
        for word in (text.partition("=")[2] if text.startswith("-") else text for text in texts):
            name = PurePath(os.path.normpath(word))
            if name.as_posix() in products or not os.path.isfile(self._home / word):
                continue
            path = Path(os.path.normpath(self._home / word))
            if name.parts[0] == os.pardir:
                raise InputError(
                    f"{word} would be looked for beside each candidate's own folder. Write "
                    f"{{here}}/{word}."
                )
            if not name.is_absolute():
                self._copy(name.as_posix(), path)
            elif is_code(word):  # Any other may be a log, which changes as tuning goes on.
                self.in_place.append(path)
            if _is_c(word):
                for header in spelt_out_headers(path, texts, self._home):
                    self._add_header(header, copy=not name.is_absolute())
                self._sources.append((path, read_file(path), command, not name.is_absolute()))
        for target, template in self._templates.items():
            if _is_c(target) and Path(target) in map(Path, texts):
                text = read_file(template) if isinstance(template, Path) else os.fsencode(template)
                self._sources.append((self._home / target, text, command, True))

    def add_included(self, products: Collection[str]) -> None:
        """Add all else that the commands' C sources include. Call it last, to keep the order."""
        made = {(self._home / name).resolve() for name in products}
        for path, text, command, copy in self._sources:
            chosen = [self._home / _FOLDER_OPTION.sub("", word) for word in command.variants]
            compilation = Compilation(
                text,
                path.parent,
                command.words,
                self._home,
                command.knobs,
                kernel=False,
                cplusplus=path.suffix not in (".c", ".h", ".cl"),
                environment=command.environment,
                chosen_folders=[*filter(os.path.isdir, chosen)],
            )
            included = find_included(compilation)
            known = made | {file.resolve() for file in (*self.copied.values(), *self.in_place)}
            for header in included.read:
                if header not in known:
                    self._add_header(header, copy=copy)
                    self.unsent |= {header}.difference(included.to_send)
            self.also_sent += [header for header in included.to_send if header not in made]

    def _add_header(self, header: Path, *, copy: bool) -> None:
        if copy and header.is_relative_to(self._home.resolve()):
            self._copy(header.relative_to(self._home.resolve()).as_posix(), header)
        else:
            self.in_place.append(header)

    def read(self) -> dict[str, FileCopy]:
        try:
            sizes = {path: path.stat().st_size for path in self.copied.values()}
            if sum(sizes.values()) > MAX_COPIED_BYTES:
                raise InputError(
                    f"More than {MAX_COPIED_BYTES >> 20} MB would be copied for each candidate. "
                    f"Name {max(sizes, key=sizes.__getitem__)} by its full path instead."
                )
            return {
                name: FileCopy(path.read_bytes(), os.access(path, os.X_OK), path.stat().st_mtime_ns)
                for name, path in sorted(self.copied.items())
            }
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def _copy(self, name: str, path: Path) -> None:
        self.copied[name] = path
        if len(self.copied) > MAX_COPIED_FILES:
            raise InputError(f"files= holds more than {MAX_COPIED_FILES:,} files.")


def is_code(word: str) -> bool:
    return _is_c(word) or bool(_OTHER_CODE.fullmatch(PurePath(word).suffix))


def _is_c(word: str) -> bool:
    return bool(_C.fullmatch(PurePath(word).suffix))
