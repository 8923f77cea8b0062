"""Works out which strings, such as paths and names of modules, a symbolic value may stand for.

This is constant propagation that tells variables apart by name alone, across all the code given.
"""

import enum
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

from aiotune.tasks.dependencies.bytecode import UNKNOWN, AbstractValue, CodeFacts, function_key

WILDCARD = "\2"
"""Stands for the part of a string that is not known."""

_FUNCTION = "\1"  # Marks the key of a function, so that calls through other names are followed.
_MAX_VALUES, _MAX_DEPTH, _MAX_LENGTH = 1000, 50, 4096
_ANY = frozenset([WILDCARD])
_FIELD = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-\d.]*[sdifgr]")
_JOINS = {"join", "joinpath", "Path", "PurePath", "PosixPath", "WindowsPath"}
_PASSES_ON = re.compile(
    r"str|fspath|fsencode|encode|(abs|real|norm)path|resolve|absolute|as_posix|as_file|strip|lower|"
    r"sorted|list|tuple|set|reversed|enumerate|zip|next|iter|values|items|choice"
)
_LIBRARY_NAMES = re.compile(r"open|load|save|dump|connect|read_\w+|write_(text|bytes)")
"""Functions of libraries that use files, and whose names the user's functions often share."""
_CALLS_ARGUMENT = dict.fromkeys(("submit", "to_thread", "partial", "map", "imap"), 0)
_CALLS_ARGUMENT["run_in_executor"] = 1
"""Functions that call their argument at this position with the ones after it."""

Strings = frozenset[str]


@dataclass(frozen=True)
class CallSite:
    name: str
    receiver: AbstractValue | None
    positional: Sequence[AbstractValue]
    keywords: Mapping[str, AbstractValue]
    caller: str = ""

    @classmethod
    def of(cls, call: AbstractValue, caller: str = "") -> "CallSite":
        callee, *arguments = call.parts
        split = max(len(arguments) - len(call.value), 0)
        keywords = dict(zip(call.value, arguments[split:], strict=False))
        receiver = callee.parts[0] if callee.kind == "attribute" else None
        return cls(name_of(callee), receiver, arguments[:split], keywords, caller)


def _with_indirect_call(call: AbstractValue) -> Iterator[AbstractValue]:
    """A call, and the one that it has a thread or a pool make."""
    yield call
    site = CallSite.of(call)
    if "target" in site.keywords:
        given = (site.keywords.get(name, UNKNOWN) for name in ("target", "args", "args", "kwargs"))
        yield AbstractValue("call", ("*", "**"), tuple(given))
    elif (position := _CALLS_ARGUMENT.get(site.name, len(site.positional))) < len(site.positional):
        yield AbstractValue("call", call.value, call.parts[position + 1 :])


def _may_call_library(site: CallSite) -> bool:
    """`np.load` is NumPy's, even where the user has a function called `load`."""
    if site.receiver is None:
        return site.name == "open"
    if site.receiver.kind == "parameter" and site.receiver.value[1] < 0:  # It is `self`.
        return False
    return name_of(site.receiver) == "subprocess" or bool(_LIBRARY_NAMES.fullmatch(site.name))


def name_of(term: AbstractValue | None) -> str:
    """The last name in `a.b.c`."""
    if term is None or term.kind not in ("variable", "attribute"):
        return ""
    return str(term.value if isinstance(term.value, str) else term.value[-1])


class StringAnalysis:
    def __init__(
        self,
        code: Sequence[CodeFacts],
        bindings: Iterable[tuple[object, AbstractValue]],
        inputs: Mapping[str, Sequence[object]],
    ) -> None:
        """`bindings` are those of live objects, and `inputs` the values of parameters by name."""
        self._bound: dict[object, list[AbstractValue]] = defaultdict(list)
        self._values: dict[AbstractValue, Strings] = {}
        self._depth = 0
        self._inputs = {
            name: AbstractValue("constant", tuple(values)) for name, values in inputs.items()
        }
        self._functions = {key for facts in code for key in facts.functions}
        own = (pair for facts in code for pair in facts.bindings)
        for key, term in (*bindings, *own, *self._inputs.items()):
            self._bound[key].append(term)
        direct = (pair for facts in code for pair in facts.calls)
        calls = [(caller, made) for caller, call in direct for made in _with_indirect_call(call)]
        self._callees: dict[AbstractValue, list[str]] = defaultdict(list)
        self.library_calls: list[CallSite] = []
        """The calls to other code than that which was given."""
        for caller, call in calls:
            site, keys = CallSite.of(call, caller), self._own_callees(caller, call)
            self._callees[call] = keys
            self.library_calls += [site] if not keys or _may_call_library(site) else []
            for key in keys:
                for place, term in (*enumerate(site.positional), *site.keywords.items()):
                    self._bound[key, place].append(term)
                self._bound[key, "all*"] += site.positional
                self._bound[key, "all**"] += site.keywords.values()
            if site.name in ("append", "add", "extend") and name_of(site.receiver) != "path":
                self._bound[name_of(site.receiver)] += site.positional
            if site.name[:1].isupper() or site.name == "dict":  # They become attributes or items.
                for keyword, term in site.keywords.items():
                    self._bound[keyword].append(term)
        self._values.clear()

    def strings(self, *terms: AbstractValue | None) -> list[str]:
        found = self._any_of(filter(None, terms))
        return sorted(text for text in found if _FUNCTION not in text)

    def _own_callees(self, caller: str, call: AbstractValue) -> list[str]:
        callee = call.parts[0]
        values = () if callee.kind == "call" else self._evaluate(callee)
        keys = {text[1:] for text in values if text.startswith(_FUNCTION)} | {name_of(callee)}
        # In `def load(path): np.load(path)`, the name is another's.
        return sorted(keys.intersection(self._functions) - {caller})

    def _any_of(self, terms: Iterable[AbstractValue]) -> Strings:
        return frozenset().union(*map(self._evaluate, terms))

    def _evaluate(self, term: AbstractValue) -> Strings:
        if term not in self._values and self._depth < _MAX_DEPTH:
            self._values[term] = frozenset()  # What a value that is defined by itself adds.
            self._depth += 1
            found = frozenset(itertools.islice(self._compute(term), _MAX_VALUES + 1))
            self._depth -= 1
            self._values[term] = found if 0 < len(found) <= _MAX_VALUES else _ANY
        return self._values.get(term, _ANY)

    def _compute(self, term: AbstractValue) -> Iterable[str]:
        match term.kind:
            case "constant":
                return _strings_in(term.value)
            case "variable":
                return self._any_of(self._bound.get(term.value, ()))
            case "parameter":
                key, index, name = term.value
                given = *self._bound.get((key, index), ()), *self._bound.get((key, name), ())
                if index > 0:
                    given += tuple(self._bound.get((key, "*"), ()))
                if any(term is not UNKNOWN for term in self._bound.get((key, "**"), ())):
                    given += tuple(self._bound.get(name, ()))  # The items of that name.
                return self._any_of(given) | self._any_of(filter(None, [self._inputs.get(name)]))
            case "attribute":
                return self._attribute(term.value, term.parts[0])
            case "call":
                returned = (self._bound.get(("return", key), ()) for key in self._callees[term])
                own = self._any_of(itertools.chain(*returned))
                return own or self._library_call(CallSite.of(term))
            case "+":
                joined = self._map(lambda *texts: "".join(texts), *term.parts)
                lists = any(part.kind == "union" for part in term.parts)
                return {*joined, *self._any_of(term.parts)} if lists else joined
            case "/":
                return self._map(os.path.join, *term.parts)
            case "%":
                return self._formatted(term.parts[0], term.parts[1:])
        return self._any_of(term.parts)

    def _attribute(self, keys: Sequence[Any], owner: AbstractValue) -> Iterable[str]:
        name = keys[-1]
        if name == "parent":
            return self._map(os.path.dirname, owner)
        if name_of(owner) == "parents" and isinstance(name, int):
            steps = [os.pardir] * (name + 1)
            return self._map(
                lambda path: os.path.normpath(os.path.join(path, *steps)), *owner.parts
            )
        if not isinstance(name, str) or name == "value":
            return self._evaluate(owner)
        if name in ("O_WRONLY", "O_RDWR"):
            return ["w"]
        held: Sequence[AbstractValue] = next(filter(None, map(self._bound.get, keys)), ())
        returned = self._bound.get(("return", name), ())  # It may be a property.
        return self._any_of([*held, *returned])

    def _library_call(self, site: CallSite) -> Iterable[str]:
        receiver, arguments = site.receiver or UNKNOWN, site.positional
        first = arguments[0] if arguments else receiver
        match site.name:
            case "join" if receiver.kind == "constant":
                return self._any_of(arguments) if receiver.value == " " else ()
            case name if name in _JOINS:
                start = receiver if name == "joinpath" else AbstractValue("constant", "")
                return self._map(os.path.join, start, *arguments)
            case "dirname":
                return self._map(os.path.dirname, first)
            case "expanduser":
                return self._map(lambda path: re.sub("^~", lambda _: _home(), path), first)
            case "home":
                return [_home()]
            case "cwd" | "getcwd":
                return [os.curdir]
            case "with_name":
                return self._map(lambda a, b: os.path.join(os.path.dirname(a), b), receiver, first)
            case "with_suffix":
                return self._map(lambda a, b: os.path.splitext(a)[0] + b, receiver, first)
            case "replace" if len(arguments) == 2:
                return self._map(str.replace, receiver, *arguments)
            case "format":
                return self._formatted(receiver, [*arguments, *site.keywords.values()])
            case "get" | "getenv" if arguments:
                held = self._attribute([first.value if first.kind == "constant" else 0], receiver)
                return {*held, *self._any_of(arguments[1:])}
            case "iterdir" | "scandir":
                return self._map(os.path.join, first, UNKNOWN)
            case "glob" | "iglob" | "rglob":
                folder = (
                    AbstractValue("constant", "") if name_of(receiver) in ("", "glob") else receiver
                )
                depth = AbstractValue("constant", "**" * (site.name == "rglob"))
                found = self._map(os.path.join, folder, depth, first)
                return {re.sub(r"[*?]|\[.*?\]", WILDCARD, path) for path in found}
        return self._evaluate(first) if _PASSES_ON.fullmatch(site.name) else ()

    def _formatted(
        self, template: AbstractValue, arguments: Sequence[AbstractValue]
    ) -> Iterable[str]:
        def fill(text: str, *values: str) -> str:
            exact = len(_FIELD.findall(text)) == len(values)
            remaining = iter(values if exact else ())
            return _FIELD.sub(lambda _: next(remaining, WILDCARD), text)

        return self._map(fill, template, *arguments)

    def _map(self, function: Callable[..., str], *terms: AbstractValue) -> list[str]:
        choices = [self._evaluate(term) or _ANY for term in terms]
        results = itertools.starmap(function, itertools.product(*choices))
        return [text[:_MAX_LENGTH] for text in itertools.islice(results, _MAX_VALUES + 1)]


def _home() -> str:
    return os.path.expanduser("~")


def _strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    kind = type(value)
    if issubclass(kind, enum.Enum):
        yield from _strings_in(value.value, depth + 1)
    elif issubclass(kind, str | PurePath):
        yield str(value)[:_MAX_LENGTH]
    elif kind in (CodeType, FunctionType, MethodType):
        if code := value if kind is CodeType else getattr(value, "__code__", None):
            yield _FUNCTION + function_key(code)
    elif issubclass(kind, type):
        yield from (_FUNCTION + base.__name__ for base in value.__mro__)
    elif issubclass(kind, list | tuple | set | frozenset | dict) and depth < 4:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item, depth + 1)
    else:
        yield WILDCARD
