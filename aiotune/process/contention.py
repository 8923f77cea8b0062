"""Tells a run when it has waited long for something that another run holds."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Tell = Callable[[], None]

tenant: ContextVar[Tell | None] = ContextVar("tenant", default=None)
"""Stands for the run that a task works for, and is called to tell that run of a long wait."""

_QUIET_SECONDS = 2.0


class ContentionMonitor:
    """Who holds one pool's workers, or one lock."""

    def __init__(self) -> None:
        self._holders: list[Tell | None] = []

    def __bool__(self) -> bool:
        return bool(self._holders)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        tell, loop = tenant.get(), asyncio.get_running_loop()
        if tell is None or not self._holders:
            yield
            return

        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if any(holder is not tell for holder in self._holders):
                tell()
            else:
                timer = loop.call_later(_QUIET_SECONDS, look)

        timer = loop.call_later(_QUIET_SECONDS, look)
        try:
            yield
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._holders.append(holder := tenant.get())
        try:
            yield
        finally:
            self._holders.remove(holder)
