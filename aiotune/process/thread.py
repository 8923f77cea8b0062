"""Blocking work that can be walked away from."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 1.0


class _Turn:
    """Threads go one by one, as eight at once would keep the GIL and the cores from the loop.

    The GIL is the process's, so the queue is too. Work that is slow or stuck is overtaken.
    """

    _lock = threading.Lock()
    _last: "_Turn | None" = None

    def __init__(self) -> None:
        self._begun, self._ended = threading.Event(), threading.Event()
        self._overdue = 0.0
        with _Turn._lock:
            self._ahead, _Turn._last = _Turn._last, self

    def __enter__(self) -> None:
        if self._ahead is not None:
            self._ahead._begun.wait()
            self._ahead._ended.wait(self._ahead._overdue - time.monotonic())
        self._ahead, self._overdue = None, time.monotonic() + _TURN_SECONDS
        self._begun.set()

    def __exit__(self, *_: object) -> None:
        self._ended.set()


async def in_daemon_thread(work: Callable[[], T], *, heavy: bool = False) -> T:
    """Python waits at exit for a pool's threads, so one stuck in user code would block Ctrl-C.

    Work that is `heavy` waits for its turn.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        with _Turn() if heavy else contextlib.nullcontext():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
