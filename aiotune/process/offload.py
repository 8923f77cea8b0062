"""Work outside the caller's task: `offload` for blocking calls, `uninterrupted` for clean-up."""

import asyncio
import collections
import contextvars
import functools
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, TypeVar, TypeVarTuple

import anyio

T = TypeVar("T")
Args = TypeVarTuple("Args")

_STALL_SECONDS = 1.0  # A `HEAVY` job that runs for longer stops holding up those behind it.
_IDLE_SECONDS = 1.0  # The queue's thread ends after this long without a job.
_POLL_SECONDS = 0.1


async def offload(
    function: Callable[[*Args], T], *args: *Args, executor: Executor | None = None
) -> T:
    """Call `function` in a thread. This is the one way to block without stalling the event loop.

    With no executor, this is for our own short work, such as writing a file. It runs in the loop's
    default pool, and a cancelled anyio scope waits for it. With an executor, cancellation returns
    at once and abandons a call that has started. The executors are `DAEMON`, `HEAVY`,
    `HEAVY_URGENT`, or a pool of the caller's own.
    """
    call = functools.partial(contextvars.copy_context().run, function, *args)
    if executor is not None:
        return await _run_in(executor, call)
    with anyio.CancelScope(shield=True):
        outcome = asyncio.get_running_loop().run_in_executor(None, call)
        await outcome
    return outcome.result()


async def uninterrupted(cleanup: Coroutine[Any, Any, T]) -> T:
    """Run `cleanup` to its end, then re-raise any cancellation that came meanwhile.

    An anyio shield alone gives way to a second `Task.cancel()`, and `asyncio.shield` alone spins
    under an anyio scope, which cancels again at every await. Together they hold.
    """
    task = asyncio.create_task(cleanup)
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    result = task.result()
    if cancelled is not None:
        raise cancelled
    return result


async def _run_in(executor: Executor, call: Callable[[], T]) -> T:
    future = executor.submit(call)
    outcome = asyncio.wrap_future(future)
    try:
        # Nothing else watches the queue, so those who wait start its thread, or replace it.
        queue = executor.queue if isinstance(executor, _DaemonExecutor) else None
        while queue and not (future.running() or future.done()):
            queue.ensure_thread()
            await asyncio.wait([outcome], timeout=_POLL_SECONDS)
        return await outcome
    finally:
        outcome.cancel()


class _SerialQueue:
    """One thread runs the jobs in order. If a job stalls, a new thread takes the rest.

    Eight threads at once would keep the GIL and the cores from the loop. Even in turn, each would
    get a malloc arena of its own, which stays as large as the largest job that it has seen.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._stalled_at = math.inf

    def add(self, job: Callable[[], None], urgent: bool) -> None:
        with self._changed:
            (self._jobs.appendleft if urgent else self._jobs.append)(job)
            self._changed.notify()

    def ensure_thread(self) -> None:
        with self._changed:
            alive = self._thread is not None and self._thread.is_alive()
            if self._jobs and (not alive or time.monotonic() > self._stalled_at):
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._stalled_at = math.inf
                self._thread.start()

    def _serve(self) -> None:
        while job := self._next_job():
            job()
            del job  # It holds the result.

    def _next_job(self) -> Callable[[], None] | None:
        with self._changed:
            if self._thread is not threading.current_thread():
                return None
            self._stalled_at = math.inf
            if not self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                self._thread = None
                return None
            self._stalled_at = time.monotonic() + _STALL_SECONDS
            return self._jobs.popleft()


class _DaemonExecutor(Executor):
    """Runs calls in daemon threads. Python joins others at exit, so a stuck one blocks Ctrl-C."""

    def __init__(self, queue: _SerialQueue | None = None, *, urgent: bool = False) -> None:
        self.queue = queue
        self._urgent = urgent

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        if self.queue is None:
            threading.Thread(target=job, daemon=True).start()
        else:
            self.queue.add(job, self._urgent)
        return future


DAEMON = _DaemonExecutor()
"""A thread for each call. It is for users' code, which may never return."""
HEAVY = _DaemonExecutor(_SerialQueue())
"""One call at a time in the whole process, for work that holds the GIL."""
HEAVY_URGENT = _DaemonExecutor(HEAVY.queue, urgent=True)
"""As `HEAVY`, but at the front of the queue."""
