"""Lets `@triton.jit` kernels travel to a worker, though they hold locks and compiled code."""

import copyreg
import functools
import sys
from typing import Any

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def make_picklable() -> None:
    """As the function that was decorated, which is also all that a fingerprint should count."""
    kind = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
    if kind is not None and kind not in copyreg.dispatch_table:
        copyreg.pickle(kind, _reduce)


def _reduce(kernel: Any) -> tuple[Any, tuple[Any]]:
    options = {name: value for name in _OPTIONS if (value := getattr(kernel, name, None))}
    kind: Any = type(kernel)
    return functools.partial(kind, **options), (kernel.fn,)
