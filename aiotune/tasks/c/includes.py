"""Finds the user's files that the compiler may read for a source, under any config.

The compiler is asked, but it follows only one side of each `#if`, and a cluster's host may have
none. So the files are also scanned for the `#include` lines of every branch. A computed include,
such as `#include NAME(TILE)`, is preprocessed under each value of the knobs that bear on it.
"""

import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice, product
from pathlib import Path

from aiotune.core.errors import InputError
from aiotune.core.textfile import decode_names
from aiotune.tasks.c import toolchain
from aiotune.tasks.c.flags import expand_response_files, linked_files, operands, without_outputs
from aiotune.tasks.c.preprocessor import Preprocessor, path_variables, read_cached

Macros = Mapping[str, str]

MAX_CONFIGS = 128
"""How many configs are preprocessed at most."""
_SAMPLED_CONFIGS = 32
_MAX_PREPROCESSED_BYTES = 16 << 20  # In all configs together, which takes about a second.
_MAX_SCANNED_BYTES, _MAX_NEIGHBOURS = 64 << 20, 2000
_UNDEFINED = "\0"
_INSTALLED = ("/usr/include/", "/usr/lib/", "/usr/lib64/")
_FOLDER_OPTIONS = ("-I|--include-directory(?!-)|--include-path", "-isystem", "-idirafter")
_FORCED = "-include(?!-)|-imacros|--include(?!-)|--pre-include"
_DEFINE = "-D|--define-macro"
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t\f]*(?:#|%:|\?\?=)[ \t]*(\w+)[ \t]*(.*)", re.MULTILINE)
_HEADER_NAME = re.compile(r'"[^"]+"|<[^>]+>')
_HAS_INCLUDE = re.compile(rf"__has_(?:include|embed)\w*\s*\(\s*({_HEADER_NAME.pattern})")
_INCBIN = re.compile(r'\.incbin\s+\\?"([^"\\]+)')
_WORD, _CALL = re.compile(r"\w+"), re.compile(r"(\w+)\s*\(")


@dataclass(frozen=True)
class Compilation:
    text: bytes
    folder: Path
    """The source's folder, where its quoted includes are looked for first."""
    flags: Sequence[str]
    home: Path
    """The folder that the compiler runs in."""
    knobs: Callable[[], Sequence[Sequence[Macros]]]
    """For each knob, the macros of its values. `MAX_CONFIGS + 1` of them are enough."""
    kernel: bool
    """Whether the files that `flags` name are built into it. A command's words may be anything."""
    cplusplus: bool = False
    compiler: toolchain.CCompiler | None = None
    """If it is not known to be GCC or Clang, None: then the system's preprocessor stands in."""
    environment: Mapping[str, str] = field(default_factory=dict)
    chosen_folders: Sequence[Path] = ()
    """Include folders among which a knob chooses."""


@dataclass(frozen=True)
class Included:
    read: list[Path]
    """The files that results depend on, in an order that stays the same if the project moves."""
    to_send: list[Path]
    """The files that another machine needs copies of, whatever its compiler is."""


def find_included(compilation: Compilation) -> Included:
    responses: list[Path] = []
    flags = without_outputs(expand_response_files(compilation.flags, compilation.home, responses))
    scan = _Scan(compilation, flags)
    if compilation.compiler:  # A wrapper, such as mpicc, may add folders and files of its own.
        plain = [flag for flag in scan.own_flags() if not re.match("-[DU].", flag)]
        if probe := _preprocessor(compilation, plain):
            folders, files = read_cached(probe, b"", b"", None) or ([], [])
            scan.machine_folders += [path for path in folders if path not in scan.folders]
            scan.folders += [path for path in folders if path not in scan.folders]
            scan.follow(files)
    scan.start([*responses, *linked_files(flags, compilation.home)] if compilation.kernel else [])
    complete = not (scan.files or scan.computed) or _ask_compiler(compilation, scan)
    neighbours = scan.neighbours()
    read = {*scan.files, *(() if complete else neighbours)}
    read = {path for path in read if not str(path).startswith(_INSTALLED)}
    to_send = {*filter(scan.is_in_project, read), *neighbours}
    return Included(*(sorted(paths, key=lambda p: p.parts[::-1]) for paths in (read, to_send)))


def _ask_compiler(compilation: Compilation, scan: "_Scan") -> bool:
    """Add what the compiler reads. Returns whether every computed name has been tried."""
    flags = ["-iquote", str(compilation.folder), *scan.own_flags()]
    if (preprocessor := _preprocessor(compilation, flags)) is None:
        return False
    forced = os.fsencode("".join(f'#include "{path}"\n' for path in scan.forced))
    if not scan.computed:
        version = hash(frozenset(scan.files.items()))
        scan.follow((read_cached(preprocessor, compilation.text, forced, version) or ([], []))[1])
        return True
    tried: set[bytes] = set()
    while True:  # A file that is found may hold further computed includes.
        size = 1 + len(compilation.text) + sum(map(len, scan.files.values()))
        limit = min(max(_MAX_PREPROCESSED_BYTES // size, 4), MAX_CONFIGS)
        naming, deciding = scan.relevant_knobs()
        complete = math.prod(map(len, naming)) <= limit
        limit = limit if complete else min(limit, _SAMPLED_CONFIGS)  # The neighbours will count.
        defaults = {name: text for knob in scan.knobs for name, text in knob[0].items()}
        configs = ({**defaults, **macros} for macros in _configs(naming, deciding, limit))
        openings = [*dict.fromkeys(_define_lines(macros) + forced for macros in configs)]
        known = len(scan.files)
        new = [opening for opening in openings if opening not in tried]
        with_system = new if scan.calls_unknown_macro() else [] if tried else new[:1]
        for system, batch in ((False, new), (True, with_system)):
            if batch:
                if not (answer := preprocessor.read(compilation.text, batch, system=system)):
                    return False
                scan.follow(answer[1])
        tried.update(new)
        if len(scan.files) == known or len(tried) > 2 * MAX_CONFIGS:
            return complete


def _preprocessor(compilation: Compilation, flags: Sequence[str]) -> Preprocessor | None:
    try:
        compiler = compilation.compiler or toolchain.find(None, cplusplus=False)
        if not compiler.version:
            return None
    except InputError:
        return None
    variables = path_variables(compilation.environment, cplusplus=compilation.cplusplus)
    # The stand-in may have no C++ front end, and C's preprocessor differs little.
    cplusplus = compilation.cplusplus and compilation.compiler is not None
    return Preprocessor(compiler, (*flags,), cplusplus, compilation.home, (*variables.items(),))


def _configs(
    naming: Sequence[Sequence[Macros]], deciding: Sequence[Sequence[Macros]], limit: int
) -> Iterator[Macros]:
    """Every combination if there are few. Otherwise each name and value, randomly paired."""
    combinations: Iterable[Sequence[Macros]] = product(*naming, *deciding)
    if math.prod(map(len, (*naming, *deciding))) > limit:
        rng, names = random.Random(0), [*islice(product(*naming), limit)]
        count = min(max(_SAMPLED_CONFIGS, len(names), *map(len, deciding)), limit)
        columns = [rng.sample([*islice(cycle(knob), count)], count) for knob in deciding]
        combinations = ([*first, *rest] for first, *rest in zip(cycle(names), *columns))
        combinations = islice(combinations, count)
    for combination in combinations:
        # A value such as None defines nothing, so the knob's other macros are undefined.
        undefined = {name: _UNDEFINED for knob in (*naming, *deciding) for name in knob[0]}
        yield undefined | {name: text for macros in combination for name, text in macros.items()}


def _define_lines(macros: Macros) -> bytes:
    defined = ((name, text) for name, text in macros.items() if text != _UNDEFINED)
    return os.fsencode("".join(f"#define {n} {' '.join(t.splitlines())}\n" for n, t in defined))


class _Scan:
    """The files that `#include` lines name in any branch, and the macros that they define."""

    def __init__(self, compilation: Compilation, flags: Sequence[str]) -> None:
        self._compilation, self._given_flags = compilation, flags
        self._flags = [*(compilation.compiler.command[1:] if compilation.compiler else ()), *flags]
        home = compilation.home
        plain, system, last = (self._paths(option) for option in _FOLDER_OPTIONS)
        variables = path_variables(compilation.environment, cplusplus=compilation.cplusplus)
        listed = {n: [home / part for part in t.split(os.pathsep)] for n, t in variables.items()}
        self.machine_folders = [*chain(*listed.values())]
        """The folders that this machine's set-up adds, and that another sets up for itself."""
        self.folders = [*plain, *listed.pop("CPATH", ()), *system, *chain(*listed.values()), *last]
        self._quoted_folders = self._paths("-iquote")
        self.files: dict[Path, bytes] = {}
        self.forced: list[Path] = []
        self.computed: set[tuple[Path, str]] = set()
        """The operand of each computed include, with the folder of its file."""
        self.knobs: Sequence[Sequence[Macros]] = []
        self._conditions: set[str] = set()
        self._definitions: defaultdict[str, set[str]] = defaultdict(set)
        for definition in operands(self._flags, _DEFINE):
            self._define(definition)

    def start(self, others: Iterable[Path]) -> None:
        home = self._compilation.home
        for name in filter(None, operands(self._flags, _FORCED)):
            self.forced += self._locate(f'"{name}"', home)
        first = self._scan(self._compilation.text, self._compilation.folder)
        self.follow([*others, *self.forced, *first])

    def follow(self, paths: Iterable[Path]) -> None:
        pending = list(paths)
        while True:
            while pending:
                if (real := (path := pending.pop()).resolve()) not in self.files:
                    self.files[real] = _text_of(real)
                    pending += self._scan(self.files[real], path.parent)
            pending = [path for path in self._named_by_macros() if path.resolve() not in self.files]
            if not pending:
                return

    def own_flags(self) -> list[str]:
        """The flags for the preprocessor, less forced includes, which must follow the knobs."""
        if self._compilation.compiler is None:
            folders = [*self._paths("|".join(_FOLDER_OPTIONS)), *self._compilation.chosen_folders]
            words = [*(f"-I{p}" for p in folders), *(f"-iquote{p}" for p in self._quoted_folders)]
            words += ["-D__cplusplus=201703L"] if self._compilation.cplusplus else []
            return [*words, *(f"-D{text}" for text in operands(self._flags, _DEFINE) if text)]
        flags = self._given_flags
        return [
            flag
            for before, flag in zip(["", *flags], flags, strict=False)
            if not re.match(_FORCED, flag) and not re.fullmatch(_FORCED, before)
        ]

    def relevant_knobs(self) -> tuple[list[Sequence[Macros]], list[Sequence[Macros]]]:
        """The knobs that computed names are made from, and the others that decide an `#if`."""
        naming = self._expand(operand for _, operand in self.computed)
        # An include of a macro that nothing defines, as for a library's plug-in, is never reached.
        deciding = self._expand(self._conditions) if naming & self._definitions.keys() else set()
        first = [knob for knob in self.knobs if any(naming.intersection(m) for m in knob)]
        second = [knob for knob in self.knobs if any(deciding.intersection(m) for m in knob)]
        return first, [knob for knob in second if knob not in first]

    def calls_unknown_macro(self) -> bool:
        """Whether a computed name needs a macro that only a system header can have defined."""
        called = (name for text in self._naming_texts() for name in _CALL.findall(text))
        return not all(name in self._definitions for name in called)

    def neighbours(self) -> list[Path]:
        """If macros piece a name together: the project's files nearby that have its suffix."""
        if not any("(" in text for text in self._naming_texts()):
            return []
        suffixes = self._expand(operand for _, operand in self.computed)
        folders = {*(folder for folder, _ in self.computed), *self._quoted_folders, *self.folders}
        folders = {*(folder.resolve() for folder in folders), *self._compilation.chosen_folders}
        patterns = product(sorted(filter(self._is_at_home, folders)), ("*.*", "[!.]*/*.*"))
        paths = chain.from_iterable(sorted(folder.glob(pattern)) for folder, pattern in patterns)
        matches = (path for path in paths if path.suffix[1:] in suffixes and os.path.isfile(path))
        return [path.resolve() for path in islice(matches, _MAX_NEIGHBOURS)]

    def is_in_project(self, path: Path) -> bool:
        folders = (folder.resolve() for folder in self.machine_folders)
        return self._is_at_home(path) or not any(map(path.is_relative_to, folders))

    def _is_at_home(self, path: Path) -> bool:
        roots = self._compilation.home, self._compilation.folder
        return any(path.is_relative_to(root.resolve()) for root in roots)

    def _paths(self, option: str) -> list[Path]:
        return [self._compilation.home / name for name in operands(self._flags, option) if name]

    def _scan(self, content: bytes, folder: Path) -> list[Path]:
        text = decode_names(re.sub(rb"\\\r?\n", b"", content.removeprefix(b"\xef\xbb\xbf")))
        text = _COMMENT.sub(lambda match: match[1] or " ", text.replace("\r", "\n"))
        binaries = (self._compilation.home / name for name in _INCBIN.findall(text))
        found = [*filter(os.path.isfile, binaries)]
        for directive, rest in _DIRECTIVE.findall(text):
            if directive == "define":
                self._define(rest)
            elif directive.startswith(("if", "elif")):
                self._conditions.add(rest)
                found += chain(*(self._locate(name, folder) for name in _HAS_INCLUDE.findall(rest)))
            elif directive in ("include", "include_next", "import", "embed"):
                if name := _HEADER_NAME.match(rest):
                    found += self._locate(name[0], folder, every=directive == "include_next")
                else:
                    self._add_computed(folder, rest)
        return found

    def _add_computed(self, folder: Path, operand: str) -> None:
        if not self.computed:
            self.knobs = [knob for knob in self._compilation.knobs() if knob]
            for macros in chain(*self.knobs):
                for name, text in macros.items():
                    self._definitions[name].add(text)
        self.computed.add((folder, operand))

    def _define(self, definition: str) -> None:
        if name := _WORD.match(definition):
            self._definitions[name[0]].add(definition[name.end() :])

    def _expand(self, texts: Iterable[str]) -> set[str]:
        """The words in `texts`, in all definitions of those words, and so on."""
        words: set[str] = set()
        pending = list(texts)
        while pending:
            new = {*_WORD.findall(pending.pop())} - words
            words |= new
            pending += (text for word in new for text in self._definitions.get(word, ()))
        return words

    def _naming_texts(self, given: Iterable[str] | None = None) -> list[str]:
        texts = [operand for _, operand in self.computed] if given is None else list(given)
        return [*texts, *chain(*(self._definitions.get(word, ()) for word in self._expand(texts)))]

    def _named_by_macros(self) -> Iterator[Path]:
        """The files whose whole names stand in a definition that a computed include may use."""
        for folder, operand in list(self.computed):
            for name in {*_HEADER_NAME.findall("\n".join(self._naming_texts([operand])))}:
                yield from self._locate(name, folder)

    def _locate(self, name: str, folder: Path, *, every: bool = False) -> list[Path]:
        """The file that `"name"` or `<name>` stands for, and its like in each chosen folder."""
        first = [folder, *self._quoted_folders] if name.startswith('"') else []
        paths = filter(os.path.isfile, (place / name[1:-1] for place in (*first, *self.folders)))
        chosen = (place / name[1:-1] for place in self._compilation.chosen_folders)
        return [*islice(paths, None if every else 1), *filter(os.path.isfile, chosen)]


def _text_of(path: Path) -> bytes:
    """Nothing, for a library or a file that cannot be read: whoever needs it reports that."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
            return b"" if b"\0" in start else start + file.read(_MAX_SCANNED_BYTES)
    except OSError:
        return b""
