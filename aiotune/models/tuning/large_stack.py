"""TVM walks graphs by recursion, and a deep model overflows an ordinary stack."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# This is address space only, until it is used. On Windows, CPython takes less than 256 MiB.
_STACK_BYTES = 255 << 20 if sys.platform == "win32" else 1 << 30
_RECURSION_LIMIT = 1_000_000


def on_large_stack(function: Callable[P, T]) -> Callable[P, T]:
    """A thread's stack, unlike the main one, is not bound by `ulimit -s`."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        outcome: dict[str, Any] = {}

        def run() -> None:
            try:
                outcome["value"] = function(*arguments, **keywords)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # Freeing a graph recurses too.
                outcome["error"] = error

        usual_limit = sys.getrecursionlimit()
        sys.setrecursionlimit(_RECURSION_LIMIT)
        usual = threading.stack_size(_STACK_BYTES)
        thread = threading.Thread(target=run)
        thread.start()
        threading.stack_size(usual)
        thread.join()
        sys.setrecursionlimit(usual_limit)  # On an ordinary stack, ours would end in a segfault.
        if "error" in outcome:
            raise outcome["error"]
        value: T = outcome["value"]
        return value

    return wrapper
