"""Recognises `@triton.jit` kernels, and pickles them though they hold locks and compiled code."""

import copyreg
import linecache
import sys
from typing import Any

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def is_kernel(value: object) -> bool:
    """Whether it is launched on a grid: a kernel, compiled or interpreted, or its heuristics."""
    return isinstance(value, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))


def python_function(value: Any) -> Any:
    """The function that a kernel was made from. Anything else is returned as it is."""
    while is_kernel(value):
        value = value.fn
    return value


def make_picklable() -> None:
    """Pickle a kernel as its plain function, text and options: all that a fingerprint counts."""
    kind = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
    if kind is not None and kind not in copyreg.dispatch_table:
        copyreg.pickle(kind, _reduce)


def _reduce(kernel: Any) -> tuple[Any, tuple[Any, ...]]:
    options = {name: value for name in _OPTIONS if (value := getattr(kernel, name, None))}
    return _revive, (type(kernel), kernel.fn, kernel.src, options)


def _revive(kind: Any, function: Any, text: str, options: dict[str, Any]) -> Any:
    """Rebuild a kernel. Triton reads its text from `linecache`, since its file may be edited,
    a notebook's, or on another machine."""
    make_picklable()  # A cluster's worker pickles it again.
    name, code = f"<triton kernel {function.__name__}>", function.__code__
    lines = ["\n"] * (code.co_firstlineno - 1) + text.splitlines(keepends=True)
    linecache.cache[name] = len(text), None, lines, name
    function.__code__ = code.replace(co_filename=name)
    return kind(function, **options)
