"""Finds the user's files and programs that a command needs."""

import contextlib
import functools
import glob
import os
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, product
from pathlib import Path, PurePath
from typing import Any

from aiotune.core.errors import InputError, missing_file
from aiotune.core.trial import Failure
from aiotune.space.knobs import Knob
from aiotune.tasks.c.flags import expand_response_files
from aiotune.tasks.c.includes import MAX_CONFIGS, Compilation, Macros, find_included
from aiotune.tasks.c.source import read_file, spelt_out_headers, string_values
from aiotune.tasks.command import program
from aiotune.tasks.command.builder import HERE, FileCopy, Invocation, Placeholders, Word
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.dependencies.data_files import files_under
from aiotune.tasks.dependencies.scripts import script_dependencies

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


@dataclass(frozen=True)
class InputFinder:
    """Reads a task's commands, with their placeholders, for the files and programs that they need.

    A method's `entries` are those whose values are settled.
    """

    run: Sequence[Word]
    steps: Sequence[Sequence[Word]]
    variables: Mapping[str, str]
    templates: Mapping[str, Word]
    listed: Sequence[Word]
    output: str | None
    home: Path
    knobs: Mapping[str, Knob]
    entry_names: Collection[str]

    def files_named(
        self, words: Sequence[Word], entries: Mapping[str, Any], known: Collection[str]
    ) -> InputFiles:
        """The files that `words` name, but for products and those that are `known`."""
        found = InputFiles(self.home, {})
        found.add_named(self._command_line(words, entries), {*self._products(entries), *known})
        return found

    def constant_words(self, words: Sequence[Word], entries: Mapping[str, Any]) -> list[str]:
        """The words that `entries` settle, with "" for each that holds a knob or another entry."""
        placeholders = Placeholders([*self.knobs, *self.entry_names, HERE], any_word=True)
        values = {**entries, HERE: str(self.home)}

        def fix(word: str) -> str:
            names = placeholders.names_in(word)
            varies = any(name in self.knobs or name not in values for name in names)
            if varies or placeholders.refers_to_none(word, values):
                return ""
            return placeholders.fill(word, values)

        return [str(word) if isinstance(word, Path) else fix(word) for word in words]

    def _word_variants(self, words: Sequence[Word], entries: Mapping[str, Any]) -> Iterator[str]:
        """Every value of the words that hold exactly one knob, which may choose among files."""
        placeholders = Placeholders([*self.knobs, *self.entry_names, HERE], any_word=True)
        values = {**entries, HERE: str(self.home)}
        for word in words:
            if isinstance(word, Path) or "[" in word:
                continue
            if len(names := {*placeholders.names_in(word)} & self.knobs.keys()) == 1:
                (name,) = names
                for text in string_values(self.knobs[name]):
                    yield placeholders.fill(word, values | {name: text})

    def files(self, entries: Mapping[str, Any]) -> InputFiles:
        """The files in `files=`, and those that the commands name but do not produce."""
        products, found = self._products(entries), InputFiles(self.home, self.templates)
        for listed in self.listed:
            found.add_listed(listed)
        for words in (*self.steps, self.run):
            found.add_named(self._command_line(words, entries), products)
        found.add_included(products)
        return found

    def _products(self, entries: Mapping[str, Any]) -> set[str]:
        """The files that the commands make."""
        words = [word for command in (*self.steps, self.run) for word in command]
        outputs = [after for word, after in pairwise(words) if word == "-o"]
        made = [*self.constant_words(outputs, entries), *self._word_variants(outputs, entries)]
        made += [*self.templates, self.output or ""]
        if self.output and entries:
            made.append(Placeholders(entries).fill(self.output, entries))
        if self.steps:  # An old copy of the program would seem up to date to `make`.
            first = self.run[:1]
            programs = *self.constant_words(first, entries), *self._word_variants(first, entries)
            made += [name for name in programs if not is_code(name)]
        return {PurePath(os.path.normpath(name)).as_posix() for name in made}

    def _command_line(self, words: Sequence[Word], entries: Mapping[str, Any]) -> CommandLine:
        return CommandLine(
            self.constant_words(words, entries),
            [*self._word_variants(words, entries)],
            functools.partial(self._macros, words, entries),
            ChainMap(self._constant_variables(entries), os.environ),
        )

    def _macros(self, words: Sequence[Word], entries: Mapping[str, Any]) -> list[list[Macros]]:
        """For each `-DNAME={knob}` among `words`, the definitions that it may stand for."""
        placeholders, macros = Placeholders([*self.knobs, HERE]), []
        for before, word in pairwise(map(str, words)):
            names = [name for name in dict.fromkeys(placeholders.names_in(word)) if name != HERE]
            if names and "-D" in (before, word[:2]):
                choices = (islice(self.knobs[name], MAX_CONFIGS + 1) for name in names)
                invocation, values = Invocation([word], {}, self.home, entries), list[Macros]()
                for chosen in islice(product(*choices), MAX_CONFIGS + 1):
                    with contextlib.suppress(Failure):  # That config's build reports it.
                        texts = invocation.words_for(dict(zip(names, chosen, strict=True)))
                        parts = (text.removeprefix("-D").partition("=") for text in texts)
                        values.append({name: text if sign else "1" for name, sign, text in parts})
                macros.append(values)
        return macros

    def _constant_variables(self, entries: Mapping[str, Any]) -> dict[str, str]:
        texts = self.constant_words([*self.variables.values()], entries)
        return dict(zip(self.variables, texts, strict=True))

    def scripts(self, found: InputFiles, entries: Mapping[str, Any]) -> Iterator[Dependencies]:
        """What each command that runs Python imports and reads, beyond the files in `found`."""
        variables = self._constant_variables(entries)
        counted = [*found.copied.values(), *found.in_place]
        for words in (*self.steps, self.run):
            # The text after `-c` is still Python with its placeholders in it.
            pairs = zip(self.constant_words(words, entries), words, strict=True)
            texts = [fixed or str(word) for fixed, word in pairs]
            texts += self._word_variants(words, entries)
            if script := script_dependencies(texts, variables, self.home, counted):
                yield script

    def programs(self, copied: Collection[str], entries: Mapping[str, Any]) -> list[str]:
        """The paths of the programs that exist before any build. The first to run must exist."""
        programs = []
        for index, words in enumerate((*self.steps, self.run)):
            name = self.constant_words(words[:1], entries)[0]
            inside = PurePath(os.path.normpath(name)).as_posix()
            if not name or inside in copied or inside in self.templates:
                continue
            relative = os.path.dirname(name) and not os.path.isabs(name)
            if not relative and (path := program.locate(name, os.devnull)):
                programs.append(path)
            elif index == 0 and "PATH" not in self.variables:
                raise InputError(f"The program {name!r} was not found.")
        return programs


def is_code(word: str) -> bool:
    return _is_c(word) or bool(_OTHER_CODE.fullmatch(PurePath(word).suffix))


def _is_c(word: str) -> bool:
    return bool(_C.fullmatch(PurePath(word).suffix))
