"""Long work in a thread, done so that the event loop hardly notices."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.001
_PAUSE_SECONDS = 1e-5


def yielding_gil(items: Iterable[T]) -> Iterator[T]:
    """Hands over the GIL every millisecond. Left to Python, each system call would wait 5 ms."""
    due = time.perf_counter() + _TURN_SECONDS
    for item in items:
        yield item
        if time.perf_counter() > due:
            time.sleep(_PAUSE_SECONDS)
            due = time.perf_counter() + _TURN_SECONDS
