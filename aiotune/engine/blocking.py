"""Runs a coroutine for synchronous code, whether or not its thread has an event loop running."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from aiotune.core.errors import AiotuneError
from aiotune.process.offload import DAEMON

T = TypeVar("T")

_POLL_SECONDS = 0.05


def run_blocking(function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` on a new event loop in a new thread, and wait for it.

    Ctrl-C cancels it, and is raised once it has cleaned up. A second Ctrl-C does not wait for that.
    """
    thread = LoopThread(function)
    thread.start()
    try:
        _wait(thread.outcome)
    except BaseException:
        thread.is_cancelled = True
        _wait(thread.outcome)
        raise
    thread.join()  # A fork may follow, which is safe only without other threads.
    return thread.outcome.result()


class LoopThread(threading.Thread, Generic[T]):
    """Awaits `function()` on a loop of its own, and cancels it if the program's threads all end.

    It is no daemon, so Python waits for it to end its workers and write its records.
    """

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        super().__init__(name="aiotune", daemon=False)
        self.outcome: Future[T] = Future()
        self.is_cancelled = False
        self._function = function
        self._variables = contextvars.copy_context()

    def run(self) -> None:
        try:
            # `asyncio.run` starts a thread as it ends, which some Pythons refuse while they exit.
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                loop.set_default_executor(_DaemonThreads())
                try:
                    result = self._variables.run(loop.run_until_complete, self._main())
                finally:
                    loop.run_until_complete(loop.shutdown_asyncgens())
            self.outcome.set_result(result)
        except BaseException as error:
            self.outcome.set_exception(error)

    async def _main(self) -> T:
        task = asyncio.ensure_future(self._function())
        while not (task.done() or self.is_cancelled or _is_program_ending()):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        if task.cancel():
            await asyncio.wait([task])
        if task.cancelled() and _is_program_ending():
            raise AiotuneError("Tuning was stopped, as the program is ending.")
        return task.result()


class _DaemonThreads(ThreadPoolExecutor):
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, and this does not."""

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        return DAEMON.submit(function, *args, **keywords)


def _is_program_ending() -> bool:
    threads = (thread for thread in threading.enumerate() if not isinstance(thread, LoopThread))
    return not any(not thread.daemon and thread.is_alive() for thread in threads)


def _wait(outcome: Future[T]) -> None:
    """Under `asyncio.run`, Ctrl-C raises nothing: it cancels the task that is blocked here."""
    caller = None
    with contextlib.suppress(RuntimeError):  # No loop is running.
        caller = asyncio.current_task()
    cancellations = caller.cancelling() if caller else 0
    while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
        if caller and caller.cancelling() > cancellations:
            raise asyncio.CancelledError
