"""Blocking work that can be walked away from."""

import asyncio
import collections
import concurrent.futures
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 1.0
_LINGER_SECONDS = 1.0
_NUDGE_SECONDS = 0.1


class _Queue:
    """One thread does the work in turn. If a piece is slow or stuck, a new thread takes the rest.

    Eight threads at once would keep the GIL and the cores from the loop. Even in turn, each would
    get a malloc arena of its own, which stays as large as the largest piece that it has seen.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._overdue = math.inf

    def add(self, work: Callable[[], None], urgent: bool) -> None:
        with self._changed:
            (self._waiting.appendleft if urgent else self._waiting.append)(work)
            self._changed.notify()

    def nudge(self) -> None:
        with self._changed:
            attended = self._thread is not None and self._thread.is_alive()
            if self._waiting and (not attended or time.monotonic() > self._overdue):
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._overdue = math.inf
                self._thread.start()

    def _serve(self) -> None:
        while work := self._next():
            work()
            del work  # It holds the result.

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            if self._thread is not threading.current_thread():
                return None
            self._overdue = math.inf
            if not self._changed.wait_for(lambda: self._waiting, _LINGER_SECONDS):
                self._thread = None
                return None
            self._overdue = time.monotonic() + _TURN_SECONDS
            return self._waiting.popleft()


_heavy = _Queue()
"""The GIL is the process's, so the queue is too."""


async def in_daemon_thread(
    work: Callable[[], T], *, heavy: bool = False, urgent: bool = False
) -> T:
    """Python waits at exit for a pool's threads, so one stuck in user code would block Ctrl-C.

    Work that is `heavy` waits for its turn, which is the next if it is `urgent`.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    outcome = asyncio.wrap_future(future)
    try:
        if heavy:
            _heavy.add(run, urgent)
            while not (future.running() or future.done()):
                _heavy.nudge()
                await asyncio.wait([outcome], timeout=_NUDGE_SECONDS)
        else:
            threading.Thread(target=run, daemon=True).start()
        return await outcome
    finally:
        outcome.cancel()
