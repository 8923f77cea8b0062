"""A thread with an event loop of its own, which runs one tuning for synchronous code."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from aiotune.core.errors import AiotuneError
from aiotune.process.offload import DAEMON

T = TypeVar("T")

_POLL_SECONDS = 0.05


class TuningThread(threading.Thread, Generic[T]):
    """Its work is cancelled when the program's own threads have ended.

    It is no daemon, so Python waits for it to end its workers and write its records.
    """

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        super().__init__(name="aiotune", daemon=False)
        self._work = work
        self._outcome: Future[T] = Future()
        self._is_cancelled = False

    def run(self) -> None:
        try:
            # Not `asyncio.run`, which starts a thread to close, as it may not while Python exits.
            loop = asyncio.new_event_loop()
            loop.set_default_executor(_DaemonThreads())
            try:
                result = loop.run_until_complete(self._run_until_cancelled())
            finally:
                loop.run_until_complete(loop.shutdown_asyncgens())
                loop.close()
                del self._work  # It holds a copy of the arguments.
            self._outcome.set_result(result)
        except asyncio.CancelledError:
            self._outcome.set_exception(AiotuneError("Tuning stopped, as the program is ending."))
        except BaseException as error:
            self._outcome.set_exception(error)

    def run_and_wait(self) -> T:
        """If the wait is interrupted, as by Ctrl-C, the workers are ended before that is raised."""
        self.start()
        try:
            while not self._outcome.done():  # On Windows, a wait with no end ignores Ctrl-C.
                concurrent.futures.wait([self._outcome], _POLL_SECONDS)
        finally:
            self._is_cancelled = True
            self.join()
        return self._outcome.result()

    async def _run_until_cancelled(self) -> T:
        work = asyncio.create_task(self._work())
        while not (work.done() or self._is_cancelled or _is_program_ending()):
            await asyncio.wait([work], timeout=_POLL_SECONDS)
        work.cancel()
        return await work


class _DaemonThreads(ThreadPoolExecutor):
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, and this does not."""

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        return DAEMON.submit(function, *args, **keywords)


def _is_program_ending() -> bool:
    threads = (thread for thread in threading.enumerate() if not isinstance(thread, TuningThread))
    return not any(not thread.daemon and thread.is_alive() for thread in threads)
