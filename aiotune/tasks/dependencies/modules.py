"""Finds a module without importing it, and splits its source into top-level statements."""

import ast
import contextlib
import functools
import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from aiotune.tasks.dependencies.bytecode import CodeFacts, facts_of
from aiotune.tasks.dependencies.data_files import file_version, stamp

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_first_seen: dict["FoundModule", tuple[object, bytes]] = {}
"""Each loaded module's spec, which a reload replaces, and its source."""


@dataclass(frozen=True)
class FoundModule:
    name: str
    file: str | None
    """None for a namespace package."""
    folders: tuple[str, ...] = ()
    """Where its submodules are, if it is a package."""

    @property
    def package(self) -> str:
        return self.name if self.folders else self.name.rpartition(".")[0]


@dataclass(eq=False)
class Statement:
    tree: ast.stmt
    module: FoundModule

    @functools.cached_property
    def is_main_block(self) -> bool:
        tree = self.tree
        return (
            isinstance(tree, ast.If) and not tree.orelse and ast.unparse(tree.test) in _MAIN_GUARDS
        )

    @functools.cached_property
    def defines(self) -> set[str]:
        """The names that it binds, if that is all that it does. Else it always counts."""
        match self.tree:
            case ast.FunctionDef(name=name, decorator_list=[]) if not name.startswith("__"):
                return {name}
            case ast.ClassDef(name=name, decorator_list=[], bases=[], keywords=[]):
                return {name}
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
                return {name}
            case ast.Expr(value=ast.Constant()):
                return {"__doc__"}
        return set()

    @functools.cached_property
    def digest(self) -> str:
        """It leaves out comments and layout."""
        try:
            text = ast.dump(self.tree)
        except RecursionError:  # A generated formula, say.
            text = file_version(self.module.file) if self.module.file else ""
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()

    @functools.cached_property
    def facts(self) -> CodeFacts:
        try:
            code = compile(ast.Module([self.tree], []), self.module.file or "<string>", "exec")
        except (SyntaxError, RecursionError):
            return CodeFacts()
        return facts_of(code, self.module.name, self.module.package)


def find_module(name: str, path: Sequence[str], *, hooks: bool) -> FoundModule | None:
    """`path` is its package's folders. Editable installs are found by the `hooks` of imports."""
    spec: ModuleSpec | None = None
    for finder in sys.meta_path if hooks else [PathFinder]:
        with contextlib.suppress(Exception):  # A hook may need the package to be loaded.
            if finder is PathFinder:
                spec = PathFinder.find_spec(name.rpartition(".")[2], path)
            else:
                spec = finder.find_spec(name, path if "." in name else None)
        if spec is not None:
            file = spec.origin if spec.has_location else None
            return FoundModule(name, file, tuple(spec.submodule_search_locations or ()))
    return None


def statements_of(module: FoundModule) -> list[Statement] | None:
    """None if it has no source that this Python can read."""
    if module.file is None or not module.file.endswith(".py"):
        return None
    try:
        return _parse_file(module, stamp(module.file))
    except OSError:
        return None


@functools.lru_cache(1024)
def _parse_file(module: FoundModule, stamp: object) -> list[Statement] | None:
    return parse(Path(module.file or "").read_bytes(), module)


def edits_since_import(module: FoundModule) -> list[Statement]:
    """The statements of a loaded module that were changed since it was first asked about.

    The host still has the old ones, unless it has reloaded the module, but workers get the new.
    """
    spec = getattr(sys.modules.get(module.name), "__spec__", None)
    try:
        source = _read(module.file or "", stamp(module.file or ""))
    except OSError:
        return []
    if _first_seen.get(module, (object(),))[0] is not spec:
        _first_seen[module] = spec, source
    if source == (original := _first_seen[module][1]):
        return []
    old, new = ({s.digest: s for s in parse(text, module) or ()} for text in (original, source))
    return [(old | new)[digest] for digest in old.keys() ^ new.keys()]


@functools.lru_cache(1024)
def _read(file: str, stamp: object) -> bytes:
    return Path(file).read_bytes()


def parse(source: str | bytes, module: FoundModule) -> list[Statement] | None:
    try:
        tree = ast.parse(source, module.file or "<string>")
    except (SyntaxError, ValueError, RecursionError):
        return None
    return [Statement(node, module) for node in tree.body]
