"""Notifies a run that has waited long for a pool or a lock that another run holds."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Notify = Callable[[], None]

wait_notifier: ContextVar[Notify | None] = ContextVar("wait_notifier", default=None)
"""The callback that notifies the current task's run of a long wait. It also identifies that run."""

_QUIET_SECONDS = 2.0  # A shorter wait is not reported.


class ContentionMonitor:
    """Tracks which runs hold one pool's workers, or one lock. It is true while any does."""

    def __init__(self) -> None:
        self._holders: list[Notify | None] = []

    def __bool__(self) -> bool:
        return bool(self._holders)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        notify, loop = wait_notifier.get(), asyncio.get_running_loop()
        if notify is None or not self._holders:
            yield
            return
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if any(holder is not notify for holder in self._holders):
                notify()
            else:
                timer = loop.call_later(_QUIET_SECONDS, check)

        timer = loop.call_later(_QUIET_SECONDS, check)
        try:
            yield
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._holders.append(holder := wait_notifier.get())
        try:
            yield
        finally:
            self._holders.remove(holder)
