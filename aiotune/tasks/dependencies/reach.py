"""All that a live value can reach beyond what `ValueWalk` hashes of it."""

import ctypes
import functools
import inspect
import io
import os
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from aiotune.process.closure_vars import closure_of
from aiotune.tasks.dependencies.bytecode import (
    AbstractValue,
    CodeFacts,
    cell_key,
    facts_of,
    function_key,
)
from aiotune.tasks.dependencies.collector import Dependencies, is_exempt
from aiotune.tasks.dependencies.distributions import states_version
from aiotune.tasks.dependencies.hidden_state import hidden_state, members_of
from aiotune.tasks.dependencies.modules import FoundModule, edits_since_import
from aiotune.tasks.dependencies.strings import CallSite
from aiotune.tasks.dependencies.value_walk import (
    ValueWalk,
    declared_version,
    is_library,
    is_users_function,
    is_users_module,
)

_STATELESS = ("lock", "RLock", "SimpleQueue", "ReferenceType", "KeyedRef", "writer")
"""The types of objects that cannot be read, and do not matter."""
_PLAIN = (list, dict, set, frozenset, types.CodeType)


class Reach:
    """Inspects each value of a walk, and extends the walk by what it finds."""

    def __init__(
        self, walk: ValueWalk, inputs: Mapping[str, Sequence[object]], counted: Collection[str] = ()
    ) -> None:
        """`counted` are packages whose versions are in the fingerprint already."""
        self._walk = walk
        self._inspected = 0
        self._loaded: set[str] = set()
        self._whole: set[types.ModuleType] = set()
        self._users_modules: dict[FoundModule, None] = {}
        self._users_classes: list[type] = []
        self.hidden: list[object] = []
        """Live values that count too."""
        self.dependencies = found = Dependencies(sys.path, os.curdir)
        while self._inspect_new_values():
            pass
        for value, function in walk.opaque:
            self._add_origin(value, function)
        for module in self._users_modules:
            edits = (edit for edit in edits_since_import(module) if not edit.is_main_block)
            if any(not edit.defines or edit.defines & found.names for edit in edits):
                found.add_module(module.name)
        found.resolve([*self._bindings()] if found.names else [], inputs)
        for name, version in list(found.versions.items()):
            top = name.partition(".")[0]
            hashed = top in self._loaded and states_version(declared_version(top), version)
            if hashed or top in counted:
                del found.versions[name]

    @property
    def values(self) -> Sequence[Any]:
        """Every live value that was met."""
        return self._walk.values

    def relocate(self, text: str) -> str:
        """A path in the project as a relative one, so that the project may move."""
        found = self.dependencies
        if not os.path.isabs(text) or text in found.names or len((path := Path(text)).parts) < 3:
            return text
        for folder in sorted(found.folders, key=len, reverse=True):
            if path.is_relative_to(folder):
                return f"<project>/{path.relative_to(folder).as_posix()}"
        if any(Path(folder).is_relative_to(path) for folder in found.folders):
            return "<above the project>"
        holds_data = any(Path(file).is_relative_to(path) for file in found.files)
        return f"<data>/{path.name}" if holds_data else text

    def _inspect_new_values(self) -> bool:
        walk, start = self._walk, self._inspected
        while self._inspected < len(walk.values):
            value = walk.values[self._inspected]
            self._inspected += 1
            if type(value) not in _PLAIN:
                self._add_hidden(hidden_state(value, walk))
                self._inspect(value)
        for module, count in list(walk.modules.items()):
            if is_users_module(module) and (count > 0 or "__getattr__" in vars(module)):
                self._add_whole(module)
        if "__subclasses__" in self.dependencies.names:
            subclasses: Iterator[list[type]] = map(type.__subclasses__, self._users_classes)
            self._add_hidden([kind for kinds in subclasses for kind in kinds if kind not in walk])
        return len(walk.values) > start

    def _add_hidden(self, values: Sequence[object]) -> None:
        if values:
            self.hidden.append(values)
            self._walk.add(values)

    def _inspect(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            self._add_loaded(value.__name__)
        elif isinstance(value, types.FunctionType):
            name = str(value.__globals__.get("__name__"))
            if not self._add_loaded(name) and is_users_function(value):
                self._add_function(value, name)
        elif isinstance(value, type):
            if not self._add_loaded(value.__module__) and not is_library(value.__module__):
                self._users_classes.append(value)
                self.dependencies.names.add(value.__name__)
        elif isinstance(value, functools.partial):
            self._add_partial(value)
        elif isinstance(value, ctypes.CDLL):
            if os.path.isfile(file := str(value._name)):
                self.dependencies.files.add(os.path.abspath(file))
        elif callable(value) and is_library(type(value).__module__) | inspect.isroutine(value):
            self._add_loaded(_home_of_compiled(value), hashed=False)

    def _add_loaded(self, name: object, *, hashed: bool = True) -> bool:
        """Count a package by its version, or an extension by its file. True if that is all."""
        if not isinstance(name, str) or is_exempt(name):
            return False
        prefix = ""
        for part in name.split("."):
            prefix = f"{prefix}.{part}".lstrip(".")
            file = getattr(sys.modules.get(prefix), "__dict__", {}).get("__file__")
            if not isinstance(file, str):
                continue
            if self.dependencies.add_package(prefix, file):
                self._loaded.update([prefix] if hashed else [])
                return True
            if file.endswith((".so", ".pyd")):
                self.dependencies.files.add(os.path.abspath(file))
            elif getattr(sys.modules[prefix], "__spec__", None):
                self._users_modules[FoundModule(prefix, file)] = None
        return False

    def _add_function(self, function: types.FunctionType, name: str) -> None:
        code, variables = function.__code__, function.__globals__
        package = variables.get("__package__") or ""
        facts = facts_of(code, name, package)
        file = None if code.co_filename.startswith("<") else code.co_filename
        self.dependencies.names.add(code.co_name)
        self.dependencies.add_code(facts, FoundModule(f"{package}._".lstrip("."), file))
        variables = variables | closure_of(function)
        every_global = _reads_any_global(facts)
        for first, *attributes in facts.chains:
            held = variables.get(first)
            while is_users_module(held) and attributes and attributes[0] in vars(held):
                owner, held = held, vars(held)[attributes.pop(0)]
                if every_global:
                    self._add_whole(owner)
            if is_users_module(held):  # It is passed on, or asked for what it does not hold.
                self._add_whole(held)
        # A function that travels by value takes only the globals that it names.
        if every_global and self._is_importable(name, function.__globals__):
            self.dependencies.add_module(name, whole=True)

    def _add_whole(self, module: types.ModuleType) -> None:
        if module in self._whole or is_exempt(module.__name__):
            return
        self._whole.add(module)
        if self._is_importable(module.__name__, vars(module)):
            self.dependencies.add_module(module.__name__, whole=True)
        else:
            self._add_hidden(members_of(module))

    def _is_importable(self, name: str, variables: Mapping[str, Any]) -> bool:
        if is_exempt(name) or (found := self.dependencies.find(name)) is None:
            return False
        theirs = variables.get("__file__")
        return os.path.realpath(found.file or "") == os.path.realpath(theirs or "")

    def _add_origin(self, value: object, function: types.FunctionType) -> None:
        """An object that cannot be read counts by the source of the module that made it."""
        streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
        stateless = type(value).__name__ in _STATELESS or inspect.isdatadescriptor(value)
        is_file = isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.FileIO)
        is_log = is_file and "r" not in getattr(value, "mode", "r")
        if stateless or is_log or any(value is stream for stream in streams):
            return
        variables = function.__globals__ | closure_of(function)
        names = *function.__code__.co_names, *function.__code__.co_freevars
        held = [vars(variables[name]) for name in names if is_users_module(variables.get(name))]
        for module in (function.__globals__, *held):
            if self._is_importable(name := str(module.get("__name__")), module):
                self.dependencies.add_module(name)

    def _add_partial(self, partial: functools.partial[Any]) -> None:
        """Its arguments are passed on as those of a call are."""
        name = str(getattr(partial.func, "__name__", ""))
        arguments = (
            AbstractValue("constant", item) for item in (*partial.args, *partial.keywords.values())
        )
        call = AbstractValue(
            "call", tuple(partial.keywords), (AbstractValue("variable", name), *arguments)
        )
        bindings: list[tuple[object, AbstractValue]] = [
            (name, AbstractValue("constant", partial.func))
        ]
        self.dependencies.add_code(CodeFacts({name}, calls=[("", call)], bindings=bindings))

    def _bindings(self) -> Iterator[tuple[object, AbstractValue]]:
        """The live values of the variables, attributes and items that the code names."""
        codes = (value.__code__ for value in self._walk.values if is_users_function(value))
        # `**` passes an item to the parameter of its name.
        parameters = (c.co_varnames[: c.co_argcount + c.co_kwonlyargcount] for c in codes)
        names = self.dependencies.names.union(*parameters)
        for value in self._walk.values:
            for key, held in _named_values(value, names):
                yield key, AbstractValue("constant", held)


def _named_values(value: Any, names: set[str]) -> Iterator[tuple[object, object]]:
    members: Mapping[Any, object] = {}
    kind = value if isinstance(value, type) else type(value)
    if type(value) is dict:
        members = value
    elif is_users_function(value):
        code, key = value.__code__, function_key(value.__code__)
        yield from ((cell_key(code, name), cell) for name, cell in closure_of(value).items())
        positional = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(positional, (value.__defaults__ or ())[::-1], strict=False))
        defaults |= value.__kwdefaults__ or {}
        yield from (((key, name), default) for name, default in defaults.items())
        members = vars(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        members = value._asdict()
    elif is_users_module(value) or (kind not in _PLAIN and not is_library(kind.__module__)):
        members = getattr(value, "__dict__", {})
    for name in members.keys() & names:
        yield name, members[name]
        yield from (((base.__name__, name), members[name]) for base in kind.__mro__[:-1])


def _reads_any_global(facts: CodeFacts) -> bool:
    """Whether code may read a global whose name it does not spell."""
    if facts.names & {"__globals__", "f_globals"} or ["globals"] in facts.chains:
        return True
    sites = (CallSite.of(call) for _, call in facts.calls)
    return any(
        site.name in ("eval", "exec") and site.receiver is None and len(site.positional) == 1
        for site in sites
    )


def _home_of_compiled(function: Any) -> object:
    """The name of the module that a function written in C is from."""
    if isinstance(function, types.BuiltinFunctionType):
        owner = function.__self__
        return owner.__name__ if isinstance(owner, types.ModuleType) else function.__module__
    if type(function).__name__ == "ufunc" and not hasattr(function, "__module__"):
        # Modules are listed as they finish loading, so the one that defines it comes first.
        for name, module in list(sys.modules.items()):
            members = object.__getattribute__(module, "__dict__") if module else {}
            if members.get(function.__name__) is function and is_library(name):
                return name
    return getattr(function, "__module__", None) if inspect.isroutine(function) else None
