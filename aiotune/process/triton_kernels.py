"""Recognises Triton's functions and errors, and pickles functions that hold locks and binaries.

Triton is never imported here: only a process that has loaded it can hold one of its values.
"""

import ast
import copyreg
import hashlib
import inspect
import linecache
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

from aiotune.process.closure_vars import globals_of
from aiotune.process.environment import is_installed

_HASHED_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_CLASSES = (
    ("triton.runtime.jit", "JITCallable"),  # The base of `jit` and `constexpr_function`, from 3.5.
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)


def is_kernel(value: object) -> bool:
    """Whether it is launched on a grid: a kernel, compiled or interpreted, or its heuristics."""
    return isinstance(value, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))


def python_function(value: Any) -> Any:
    """The function that a kernel was made from. Anything else is returned as it is."""
    while is_kernel(value):
        value = value.fn
    return value


def is_definition(value: object) -> bool:
    """Whether `triton.jit`, `gluon.jit` or `constexpr_function` made it from a Python function."""
    if "triton" not in sys.modules:
        return False
    return issubclass(type(value), _classes()) and "fn" in vars(value)


def text_of(definition: Any) -> str:
    """The source that Triton compiles. The interpreter keeps none, so its file is read, if any."""
    if hasattr(definition, "src"):
        return str(definition.src)
    return _text_in_file(definition.fn)


def spelt(value: Any) -> Any:
    """The name of one of Triton's types or functions, for records. Other values are kept."""
    if is_definition(value):
        return value.fn.__qualname__
    if not type(value).__module__.startswith("triton."):
        return value
    return spelt(value.value) if type(value).__name__ == "constexpr" else str(value)


def refusal(error: BaseException | None) -> str | None:
    """Why a config cannot work on this GPU, if an error says so. Triton's tuner skips those too."""
    while error is not None:
        kind, text = type(error), str(error).strip()
        if kind.__module__.startswith("triton."):
            if kind.__name__ == "OutOfResources":
                return text
            if kind.__name__ == "CompileTimeAssertionFailure":
                return f"a static_assert failed {text}"
            if kind.__name__ == "PTXASError" and (lines := _lines_on_resources(text)):
                return f"out of resource: {lines[0]}"
        elif kind.__module__.startswith("cupy") and "out_of_resources" in text.lower():
            return text
        elif kind is AssertionError and _is_interpreted_static_assert(error):
            return f"a static_assert failed: {text}".removesuffix(": ")
        error = error.__cause__  # An error in a called function comes wrapped in its caller's.
    return None


def hashed_parts(definition: Any) -> tuple[Any, ...]:
    """What a fingerprint counts of a definition. Released records depend on its form."""
    kind, given = type(definition), _options(definition)
    options = {name: given[name] for name in _HASHED_OPTIONS if given.get(name)}
    return kind, _revive, (kind, definition.fn, text_of(definition), options)


def hidden_parts(definition: Any) -> list[object]:
    """What else a definition depends on: its hooks, and values that only its text names."""
    named = sorted(_globals_beyond_bytecode(definition).items())
    values = [item for item in named if not isinstance(item[1], types.ModuleType)]
    return [] if _library_name(definition) else [*values, *_hooks(definition)]


def make_picklable() -> None:
    """Register every class of definition that has been imported so far."""
    for kind in _with_subclasses(_classes()):
        if kind.__name__ != "BoundConstexprFunction":  # It only refers to a definition.
            copyreg.pickle(kind, _reduce)


def _classes() -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES)
    return tuple(kind for kind in found if kind is not None)


def _with_subclasses(kinds: tuple[type, ...]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(tuple(kind.__subclasses__()))


def _lines_on_resources(log: str) -> list[str]:
    signs = "insufficient registers", "register allocation failed", "uses too much"
    return [line for line in log.splitlines() if any(sign in line.lower() for sign in signs)]


def _is_interpreted_static_assert(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_new_static_assert" for frame, _ in frames)


def _options(definition: Any) -> dict[str, Any]:
    own = vars(definition)
    given = own.get("kwargs") or own | {"repr": own.get("_repr")}  # The interpreter has `kwargs`.
    names = *_HASHED_OPTIONS, "repr", "launch_metadata"
    return {name: given[name] for name in names if given.get(name) is not None}


def _hooks(definition: Any) -> list[Any]:
    return [*getattr(definition, "pre_run_hooks", ())]


def _library_name(definition: Any) -> str | None:
    """The name under which a worker can import a definition of an installed package."""
    function = definition.fn
    module = sys.modules.get(function.__module__)
    file = getattr(module, "__file__", None)
    if function.__module__ == "__main__" or file is None:
        return None
    is_library = function.__module__.startswith("triton.") or is_installed(file)
    is_there = getattr(module, function.__qualname__, None) is definition
    return f"{function.__module__}:{function.__qualname__}" if is_library and is_there else None


def _globals_beyond_bytecode(definition: Any) -> dict[str, Any]:
    """Triton evaluates annotations and defaults from the text, and its interpreter needs `tl`."""
    function = definition.fn
    tree = ast.parse(text_of(definition))
    names = _names_in(tree) - {*function.__code__.co_varnames}
    names.update(*(_names_in(node) for node in ast.walk(tree) if isinstance(node, ast.arguments)))
    in_bytecode, language = globals_of(function), sys.modules.get("triton.language")
    return {
        name: value
        for name, value in list(function.__globals__.items())
        if name not in in_bytecode and (name in names or value is language)
    }


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _reduce(definition: Any) -> tuple[Any, ...]:
    if name := _library_name(definition):
        return pkgutil.resolve_name, (name,)
    # The function goes in the state, since its globals may lead back to this definition.
    state = definition.fn, text_of(definition), _options(definition)
    extras = _globals_beyond_bytecode(definition), _hooks(definition)
    return object.__new__, (type(definition),), (*state, *extras), None, None, _revive


def _revive(definition: Any, state: tuple[Any, ...]) -> None:
    """Initialise a definition. Its line numbers are kept, since they are in Triton's cache key."""
    function, text, options, named_globals, hooks = state
    make_picklable()  # A cluster's worker pickles it again.
    function.__globals__.update(named_globals)
    if text and not _is_in_its_file(function, text):
        _read_from_memory(function, text)
    type(definition).__init__(definition, function, **options)
    for hook in hooks:
        definition.add_pre_run_hook(hook)


def _text_in_file(function: Any) -> str:
    try:
        return str(sys.modules["triton.runtime.jit"].JITFunction(function).src)
    except Exception:  # There is no file, or it now holds something else there.
        return ""


def _is_in_its_file(function: Any, text: str) -> bool:
    """If so the binary names that file, which profilers need. The host will use that binary too."""
    first_line: int = function.__code__.co_firstlineno
    return _text_in_file(function) == text and inspect.getsourcelines(function)[1] == first_line


def _read_from_memory(function: Any, text: str) -> None:
    """For a function whose file has been edited, is a notebook's, or is on another machine."""
    code, digest = function.__code__, hashlib.sha256(text.encode()).hexdigest()[:8]
    name = f"<triton kernel {function.__name__} {code.co_firstlineno} {digest}>"
    lines = ["\n"] * (code.co_firstlineno - 1) + text.splitlines(keepends=True)
    linecache.cache[name] = len(text), None, lines, name
    function.__code__ = code.replace(co_filename=name)
