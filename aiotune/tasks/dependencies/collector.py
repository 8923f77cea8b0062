"""Follows code through its imports, to the sources, packages and data files that it depends on."""

import fnmatch
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from aiotune.process.environment import is_installed
from aiotune.process.gil import yielding_gil
from aiotune.tasks.dependencies.bytecode import AbstractValue, CodeFacts, absolute_name
from aiotune.tasks.dependencies.data_files import (
    LARGEST_DIGESTED,
    file_version,
    files_read,
    files_under,
    reads_resource,
)
from aiotune.tasks.dependencies.distributions import installed_version
from aiotune.tasks.dependencies.modules import FoundModule, Statement, find_module, statements_of
from aiotune.tasks.dependencies.strings import WILDCARD, CallSite, StringAnalysis, name_of

_MAX_PARSED_MODULES = 300
"""A package with more takes seconds to parse, so its files count by their bytes."""
_MAX_PACKAGE_FILES = 20_000
_MAX_DIGESTED_BYTES = 256 << 20
"""If files hold more in all, only small ones are read. The rest count by their size and date."""
_MODULE_SUFFIXES = (".py", ".so", ".pyd")
_LOOKS_UP_NAMES = {"getattr", "vars", "globals", "locals", "eval", "exec"}
_REFLECTION = {"__dict__", "__getattribute__", "getmembers", "attrgetter", "methodcaller"}
_IMPORTERS = ("import_module", "__import__", "run_module", "resolve_name")
_RUNS_TEXT = ("eval", "exec", "timeit", "repeat", "Timer")
_IMPORT_IN_TEXT = re.compile(r"""(?:import|from)[ _("']+([\w.]+)""")


class Dependencies:
    """Give it code and modules, then `resolve` it.

    A module counts by its source, which is what a worker imports, so whether the host has loaded it
    makes no difference. Definitions that no code names are left out, unless names are computed.
    """

    def __init__(self, path: Sequence[str], start: str | None, *, hooks: bool = True) -> None:
        """`path` is searched for modules, and relative names of files begin at `start`."""
        self._path, self._start, self._hooks = list(path), start, hooks
        self._found: dict[str, FoundModule | None] = {}
        self._unread: dict[str, list[Statement]] = {}
        self._whole: set[str] = set()
        self._package_files: set[str] = set()
        self._data: set[str] = set()
        self._mains: set[str] = set()
        self._large: dict[str, bool] = {}
        self._computes_names = False
        self._code: dict[int, CodeFacts] = {}
        self._code_files: set[str] = set()
        self._packages_of_code: dict[str, None] = {}
        self.names: set[str] = set()
        """The names and strings in the code so far."""
        self.folders: set[str] = set()
        """Where the user's code is."""
        self.statements: list[Statement] = []
        self.files: set[str] = set()
        """Those that count by their bytes."""
        self.versions: dict[str, str] = {}

    def add_code(self, facts: CodeFacts, module: FoundModule | None = None) -> None:
        if id(facts) in self._code:
            return
        self._code[id(facts)] = facts
        self.names |= facts.names
        roots = {chain[0] for chain in facts.chains}
        self._computes_names |= bool(roots & _LOOKS_UP_NAMES or facts.names & _REFLECTION)
        if module is not None and module.file is not None:
            self._code_files.add(file := os.path.abspath(module.file))
            depth = module.package.count(".") + 1 if module.package else 0
            self.folders.update(map(str, Path(file).parents[: depth + 1]))
            if "import_module" in facts.names:
                self._packages_of_code[module.package] = None
        for name in facts.imports:
            self.add_module(name)

    def add_module(self, name: str, *, whole: bool = False) -> None:
        """Add a module and the packages above it. One that cannot be found adds nothing."""
        if not name or is_exempt(name):
            return
        for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
            module = self.find(prefix)
            if module is None or (module.file and self.add_package(prefix, module.file)):
                return
            if module.file and prefix not in self._unread:
                if self._is_large(module):
                    return
                statements = statements_of(module)
                runs = prefix in self._mains
                self._unread[prefix] = [s for s in statements or () if runs or not s.is_main_block]
                self.files.update([module.file] if statements is None else [])
        self._whole.update([name] if whole else [])

    def add_package(self, name: str, file: str) -> bool:
        """Count a module by its version, if it is installed."""
        if name not in self.versions and (version := installed_version(name, file)) is not None:
            self.versions[name] = version
            self._package_files.add(file)
        return name in self.versions

    def add_script(self, statements: Sequence[Statement]) -> None:
        """Add what a script depends on, but not its own text."""
        for statement in statements:
            self.add_code(statement.facts, statement.module)

    def add_main(self, name: str) -> None:
        """Add a module that is run as a program."""
        self._mains.add(name)
        self.add_module(name, whole=True)

    def find(self, name: str) -> FoundModule | None:
        if name not in self._found:
            path: Sequence[str] = self._path
            if package := name.rpartition(".")[0]:
                path = parent.folders if (parent := self.find(package)) else ()
            self._found[name] = find_module(name, path, hooks=self._hooks) if path else None
        return self._found[name]

    def resolve(
        self, values: Sequence[tuple[object, AbstractValue]], inputs: Mapping[str, Sequence[object]]
    ) -> None:
        """`values` are those of variables and attributes, and `inputs` those of parameters."""
        self._read_sources()
        scripts: set[str] = set()
        while self._code:
            analysis = StringAnalysis([*self._code.values()], values, inputs)
            for site in analysis.library_calls:
                self._follow_import(site, analysis)
            if self._read_sources():
                continue
            start = self._start and os.path.abspath(self._start)
            read = files_read(analysis, self.names, start, sorted(self.folders))
            self._data = {*scripts, *(set(read) - self._code_files)}
            # It may run these, and then depends on what they import.
            new = sorted(file for file in self._data - scripts if file.endswith(".py"))
            scripts.update(new)
            for script in new if len(scripts) <= _MAX_PARSED_MODULES else ():
                self._add_to_path([os.path.dirname(script)])
                self.add_script(statements_of(FoundModule("__main__", script)) or ())
            self._read_sources()
            if not new:
                break
        self.files |= self._data

    def parts(self) -> list[object]:
        """What was found, in a form that does not depend on where the project is."""
        statements = sorted(self.statements, key=lambda s: (s.module.name, s.tree.lineno))
        parts: list[object] = [(s.module.name, s.digest) for s in statements]
        files = sorted(
            (os.path.basename(file), file) for file in filter(os.path.isfile, self.files)
        )
        heavy = sum(os.path.getsize(file) for _, file in files) > _MAX_DIGESTED_BYTES
        largest = 1 << 20 if heavy else LARGEST_DIGESTED
        parts += [(name, file_version(file, largest)) for name, file in files]
        return parts + sorted(self.versions.items())

    def module_files(self) -> dict[str, str]:
        """The file of each of the user's modules that was found."""
        found = {name: self._found[name] for name in (*self._unread, *self._large)}
        return {name: module.file for name, module in found.items() if module and module.file}

    def data_files(self) -> set[str]:
        """Those that are read, and are not compiled for this machine."""
        return {file for file in self._data if not file.endswith((".so", ".pyd", ".dll", ".dylib"))}

    def all_files(self) -> set[str]:
        """Those whose change means that a worker has loaded something outdated."""
        return {*self.module_files().values(), *self.files, *self._package_files}

    def _read_sources(self) -> bool:
        """Add statements until no more are named. Returns whether there were any."""
        before = count = len(self.statements)
        while True:
            for name, statements in list(self._unread.items()):
                unread = self._unread[name] = []
                for statement in yielding_gil(statements):
                    named = not statement.defines or statement.defines & self.names
                    if named or self._computes_names or name in self._whole:
                        self.statements.append(statement)
                        self.add_code(statement.facts, statement.module)
                    else:
                        unread.append(statement)
            if count == (count := len(self.statements)):
                return count > before

    def _follow_import(self, site: CallSite, analysis: StringAnalysis) -> None:
        owner = name_of(site.receiver)
        if site.name in ("insert", "append", "addsitedir") and owner in ("path", "site"):
            added = (path for path in analysis.strings(*site.positional) if os.path.isdir(path))
            self._add_to_path(added)
        elif reads_resource(site):
            found = map(self.find, analysis.strings(*site.positional[:1]))
            folders = (folder for package in found if package for folder in package.folders)
            self.folders.update(folder for folder in folders if not is_installed(folder))
        elif site.name in _IMPORTERS or (site.name == "get" and owner == "modules"):
            packages = analysis.strings(*site.positional[1:2], site.keywords.get("package"))
            for name in analysis.strings(*site.positional[:1], site.keywords.get("name")):
                for package in packages or [""]:
                    self._add_matches(absolute_name(name.partition(":")[0], package))
        elif site.name in _RUNS_TEXT:
            for text in analysis.strings(*site.positional, site.keywords.get("setup")):
                for name in _IMPORT_IN_TEXT.findall(text):
                    self.add_module(name, whole=True)
        elif site.name in ("run_path", "spec_from_file_location", "SourceFileLoader"):
            for file in filter(os.path.isfile, analysis.strings(*site.positional)):
                if (file := os.path.abspath(file)) not in self._code_files:
                    self._unread[file] = list(statements_of(FoundModule("", file)) or ())
                    self._found[file] = FoundModule("", file)
                    self._whole.add(file)

    def _add_to_path(self, folders: Iterable[str]) -> None:
        if new := [path for path in map(os.path.abspath, folders) if path not in self._path]:
            self._path[:0] = new
            self._found = {name: found for name, found in self._found.items() if found}
            for name in [name for facts in self._code.values() for name in facts.imports]:
                self.add_module(name)

    def _add_matches(self, pattern: str) -> None:
        if pattern == WILDCARD:  # As a package that loads its plugins asks for them.
            for package in [*filter(None, self._packages_of_code)]:
                self._add_matches(f"{package}.{WILDCARD}")
        elif WILDCARD not in pattern:
            self.add_module(pattern, whole=True)
        elif re.match(r"\w", pattern):
            package = pattern.partition(WILDCARD)[0].rpartition(".")[0]
            self.add_module(package)
            for name in self._own_modules_in(package):
                if fnmatch.fnmatchcase(name, pattern.replace(WILDCARD, "*")):
                    self.add_module(name, whole=True)

    def _own_modules_in(self, package: str) -> Iterator[str]:
        import pkgutil  # Few tasks need it.

        found = self.find(package) if package else None
        folders: Iterable[str] = found.folders if found else () if package else self._path
        own = [folder for folder in folders if not is_installed(os.path.abspath(folder) + os.sep)]
        for module in pkgutil.iter_modules(own, f"{package}." if package else ""):
            yield module.name
            yield from self._own_modules_in(module.name) if module.ispkg and package else ()

    def _is_large(self, module: FoundModule) -> bool:
        """If it is, its files are added."""
        if module.name not in self._large:
            outermost = module.name.rpartition(".")[0] not in self._large
            folders = module.folders if outermost else ()
            every = (str(file) for folder in folders for file in files_under(Path(folder)))
            first = itertools.islice(every, _MAX_PACKAGE_FILES)
            files = [file for file in first if file.endswith(_MODULE_SUFFIXES)]
            self._large[module.name] = len(files) > _MAX_PARSED_MODULES
            self.files.update(files if self._large[module.name] else ())
        return self._large[module.name]


def is_exempt(module: str) -> bool:
    """Python's version is another part of a fingerprint, and aiotune's changes no measurement."""
    top = module.partition(".")[0]
    return top in ("aiotune", "__main__") or top in sys.stdlib_module_names
