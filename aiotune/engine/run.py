"""`Run`, the caller's handle on one job, and `RunQueue`, which admits an engine's runs."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable

import anyio

from aiotune.core import system_faults
from aiotune.core.errors import AiotuneError, EngineBusy, first_leaf, require_count
from aiotune.engine.control import RunControl
from aiotune.engine.events import Event, EventCursor, RunFinished
from aiotune.engine.job import Job
from aiotune.engine.result import Result
from aiotune.engine.task_claim import Rival, TaskClaim
from aiotune.process.contention import wait_notifier
from aiotune.process.offload import offload, uninterrupted

_WAITING = "Waiting for workers that another run of this Engine is using."
_QUEUED = "Queued, as {} is being tuned by {}. This run will resume from its records."


class Run:
    """A job that `Engine.start` began. It goes on whether or not anyone waits for it."""

    def __init__(self, job: Job, control: RunControl, queue: "RunQueue") -> None:
        self._events, self._scope = control.events, control.scope
        self._outcome: Result | BaseException | None = None
        # Not in a task group of the caller's, which would tie the engine to one task and wrap the
        # caller's own exceptions in a group. The engine owns it, and waits for it when it closes.
        self._task = asyncio.create_task(self._drive(job, control, queue))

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

    async def _drive(self, job: Job, control: RunControl, queue: "RunQueue") -> None:
        reason, error = "cancelled", None
        wait_notifier.set(functools.partial(job.writer.notify, _WAITING, warn=False))
        try:
            try:
                with self._scope:
                    async with queue.turn_of(self, job):
                        if skipped := await offload(system_faults.skipped_temporary_folder):
                            job.writer.notify(skipped)
                        with anyio.move_on_after(control.max_seconds) as limit:
                            reason = await job.tune()
                        reason = "seconds" if limit.cancelled_caught else reason
            finally:
                await uninterrupted(_flush_and_release(job, control.claim))
            self._outcome = await job.conclude(reason)
        except Exception as failure:
            self._outcome = first_leaf(failure)
            if isinstance(self._outcome, OSError) and system_faults.advice(self._outcome):
                self._outcome = AiotuneError(system_faults.describe(self._outcome))
            reason, error = "failed", str(self._outcome)
            if isinstance(self._outcome, AiotuneError):
                # Its text says all, and the frames would keep the tasks' pickles.
                self._outcome.__traceback__ = self._outcome.__context__ = None
        finally:
            self._events.emit(RunFinished, reason, error)
            del queue.runs[self]
            if isinstance(self._outcome, Result):
                queue.on_result(control, self._outcome)


async def _flush_and_release(job: Job, claim: TaskClaim) -> None:
    """The next run of these tasks resumes from the records, so those must be whole first."""
    try:
        await job.writer.flush()
    finally:
        await claim.release()


class RunQueue:
    """An engine's runs: `max_runs` go at once, and `max_queued` more may wait for their turn."""

    def __init__(self, max_runs: int, max_queued: int) -> None:
        require_count("max_runs", max_runs, 1)
        require_count("max_queued", max_queued, 0)
        self.max_runs, self.max_queued = int(max_runs), int(max_queued)
        self.on_start: list[Callable[[RunControl], None]] = []
        self.on_result: Callable[[RunControl, Result], None] = lambda control, result: None
        """Called after a run's last event, before any reader sees that event."""
        self.runs: dict[Run, RunControl] = {}  # Those that have not ended.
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

    @contextlib.asynccontextmanager
    async def turn_of(self, run: Run, job: Job) -> AsyncIterator[None]:
        """Wait for the earlier runs of the same tasks, for a slot, and then for other processes.

        In that order no wait is circular: a run that holds a claim waits for nothing more.
        """
        control = self.runs[run]
        # The latest goes first, since it has most often waited for the others.
        for earlier in reversed([*itertools.takewhile(lambda other: other is not run, self.runs)]):
            if shared := self._shared_task(earlier, control):
                job.writer.notify(_QUEUED.format(shared, "another run"), warn=False)
                await asyncio.wait([earlier._task])

        def wait_for_process(rival: Rival) -> None:
            control.queued = True
            job.writer.notify(_QUEUED.format(rival.task, f"a run of process {rival.pid}"))

        async with self._slots:
            control.queued = False
            await control.claim.acquire(wait_for_process)
            control.queued = False
            yield

    def _shared_task(self, other: Run, control: RunControl) -> str | None:
        """The name of a task that `other` has too, unless that run has ended."""
        shared = other in self.runs and self.runs[other].claim.tasks & control.claim.tasks
        return min(shared)[0] if shared else None

    def add(self, job: Job, claim: TaskClaim) -> Run:
        self.require_room()
        if len(self.runs) >= self.max_runs:
            message = f"Queued, as {self.max_runs} runs are under way (max_runs)."
            job.writer.notify(message, warn=False)
        run = Run(job, control := RunControl(job, claim), self)
        self.runs[run] = control
        self._started += 1
        for callback in self.on_start:
            callback(control)
        return run
