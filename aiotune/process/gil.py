"""Lets a long loop in a thread share the GIL with the event loop."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.001
_PAUSE_SECONDS = 1e-5


def yielding_gil(items: Iterable[T]) -> Iterator[T]:
    """Iterate, releasing the GIL every millisecond. Else each system call waits 5 ms for it."""
    due = time.perf_counter() + _SLICE_SECONDS
    for item in items:
        yield item
        if time.perf_counter() > due:
            time.sleep(_PAUSE_SECONDS)
            due = time.perf_counter() + _SLICE_SECONDS
