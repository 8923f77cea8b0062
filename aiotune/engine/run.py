"""`Run`, the caller's handle on one job, and `RunQueue`, which admits an engine's runs."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable

import anyio

from aiotune.core.errors import AiotuneError, EngineBusy, first_leaf, require_count
from aiotune.engine.events import Event, EventCursor, RunFinished
from aiotune.engine.job import Job
from aiotune.engine.result import Result
from aiotune.process.contention import wait_notifier
from aiotune.process.offload import uninterrupted

_WAITING = "Waiting for workers that another run of this Engine is using."


class Run:
    """A job that `Engine.start` began. It goes on whether or not anyone waits for it."""

    def __init__(self, job: Job, slots: anyio.Semaphore) -> None:
        self._job: Job | None = job  # Dropped at the end, since it holds the tasks' pickles.
        self._events = job.events
        self._scope = anyio.CancelScope()
        self._outcome: Result | BaseException | None = None
        self._queued = True
        self._interrupted = False  # Whether it was cancelled by its engine's closing.
        self._most_seconds = math.inf
        """A web service's hard limit. Unlike a budget of seconds, it leaves no time for a race."""
        self._callbacks: list[Callable[[Run], None]] = []
        # Not in a task group of the caller's, which would tie the engine to one task and wrap the
        # caller's own exceptions in a group. The engine owns it, and waits for it when it closes.
        self._task = asyncio.create_task(self._drive(job, slots))

    @property
    def done(self) -> bool:
        return self._events.finished

    def events(self, after: int = 0) -> AsyncIterator[Event]:
        """The events numbered above `after`, past and to come, through to `RunFinished`."""
        require_count("after", after, 0)
        return EventCursor(self._events, after)

    def cancel(self) -> None:
        """Stop soon. Finished trials are kept, and `result` gives the best of them."""
        self._scope.cancel()

    async def result(self) -> Result:
        """Wait for the end. Cancelling this wait does not cancel the run."""
        await asyncio.wait([self._task])
        if isinstance(self._outcome, Result):
            return self._outcome
        raise self._outcome or AiotuneError("The run was stopped with its event loop.")

    def _when_done(self, callback: Callable[["Run"], None]) -> None:
        """Call back after the last event, before any reader sees it, with `_job` still set."""
        self._callbacks.append(callback)

    def _interrupt(self) -> None:
        self._interrupted |= not self._scope.cancel_called
        self.cancel()

    async def _drive(self, job: Job, slots: anyio.Semaphore) -> None:
        reason, error = "cancelled", None
        wait_notifier.set(functools.partial(job.writer.notify, _WAITING, warn=False))
        try:
            try:
                with self._scope:
                    async with slots:
                        self._queued = False
                        with anyio.move_on_after(self._most_seconds) as limit:
                            reason = await job.tune()
                        reason = "seconds" if limit.cancelled_caught else reason
            finally:
                await uninterrupted(job.writer.flush())
            self._outcome = await job.conclude(reason)
        except Exception as failure:
            self._outcome = first_leaf(failure)
            reason, error = "failed", str(self._outcome)
            if isinstance(self._outcome, AiotuneError):
                # Its text says all, and the frames would keep the tasks' pickles.
                self._outcome.__traceback__ = self._outcome.__context__ = None
        finally:
            self._events.emit(RunFinished, reason, error)
            while self._callbacks:
                self._callbacks.pop(0)(self)
            self._job = None


class RunQueue:
    """An engine's runs: `max_runs` go at once, and `max_queued` more may wait for a slot."""

    def __init__(self, max_runs: int, max_queued: int) -> None:
        require_count("max_runs", max_runs, 1)
        require_count("max_queued", max_queued, 0)
        self.max_runs, self.max_queued = int(max_runs), int(max_queued)
        self.watchers: list[Callable[[Run], None]] = []  # Each is called with every new run.
        self.runs: list[Run] = []  # Those that have not ended.
        self._started = 0
        self._slots = anyio.Semaphore(self.max_runs, fast_acquire=True)

    def is_shared(self) -> bool:
        return self._started > 1

    def require_room(self, reserved: int = 0) -> None:
        """Raise `EngineBusy` unless one more run fits, beside so many about to be added."""
        if len(self.runs) + reserved >= self.max_runs + self.max_queued:
            raise EngineBusy(
                f"The queue is full: {self.max_runs} runs are under way (max_runs) and "
                f"{self.max_queued} are waiting (max_queued). Try again when one has ended."
            )

    def add(self, job: Job) -> Run:
        self.require_room()
        if len(self.runs) >= self.max_runs:
            message = f"Queued, as {self.max_runs} runs are under way (max_runs)."
            job.writer.notify(message, warn=False)
        run = Run(job, self._slots)
        run._when_done(self.runs.remove)
        self.runs.append(run)
        self._started += 1
        for watcher in self.watchers:
            watcher(run)
        return run

    def interrupt(self) -> None:
        for run in self.runs:
            run._interrupt()

    async def wait(self) -> None:
        for run in list(self.runs):
            with contextlib.suppress(Exception):  # Its error is for whoever asks for its result.
                await run.result()
