"""The work that a service does behind its callers, and when stored winners make it needless."""

import asyncio
import contextlib
import copy
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, EngineBusy, InputError
from aiotune.core.jsonvalue import canonical
from aiotune.engine.run import Run, RunQueue
from aiotune.engine.serving.tuning_lock import TuningLock
from aiotune.engine.task_claim import TaskClaim
from aiotune.process.offload import DAEMON, offload
from aiotune.records.index import RecordIndex
from aiotune.records.record import Record, TaskId
from aiotune.tasks.task import Task

T = TypeVar("T")
Trust = Literal["ignore", "serve", "final"]
"""What to do with a stored winner: tune without it, serve it while tuning, or only serve it."""

_RETRY_AFTER_BUSY_SECONDS, _RETRY_AFTER_FAILURE_SECONDS = 1.0, 300.0
_CODE_PARTS = "source", "flags", "check_args"
_logger = logging.getLogger("aiotune")


@dataclass
class Background:
    index: RecordIndex | None
    run_queue: RunQueue
    start: Callable[..., Run]
    may_tune: bool
    running: set[asyncio.Task[Any]]
    """What has been spawned and has not ended. Its owner cancels and awaits it."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Work gets a task of its own, so that a cancelled caller takes nothing from the others."""
        background_task = asyncio.create_task(work)
        self.running.add(background_task)
        background_task.add_done_callback(self.running.discard)
        return background_task

    async def tune_once(
        self,
        lock_id: TaskId,
        tasks: Sequence[Task],
        *,
        has_changed: Callable[[], bool],
        use_stored: Callable[[], Awaitable[bool]],
        run: Callable[[], Awaitable[bool]],
    ) -> float:
        """Call `run`, unless a run under way, here or in another process, finds the winners.

        `use_stored` tells whether the records suffice, and `run` whether it finished. Returns when
        a call may next start a run, by `time.monotonic`.
        """
        try:
            wanted, runs = {*map(task_id_of, tasks)}, self.run_queue.runs
            for other in [r for r in runs if not wanted.isdisjoint(map(task_id_of, runs[r].tasks))]:
                with contextlib.suppress(AiotuneError):
                    await other.result()
            if has_changed():
                return math.inf
            if self.index is None:
                await run()
                return math.inf
            lock = TuningLock(self.index.folder, lock_id)
            async with lock.held():
                await TaskClaim(self.index.folder, tasks).wait_until_free()
                if not await use_stored():  # Another process may have tuned it meanwhile.
                    self.run_queue.require_room()
                    await lock.mark(unfinished=True)
                    if await run():
                        await lock.mark(unfinished=False)
        except EngineBusy:
            return time.monotonic() + _RETRY_AFTER_BUSY_SECONDS
        except Exception as error:
            _logger.warning("%s was not tuned in the background: %s", tasks[0].name, error)
            return time.monotonic() + _RETRY_AFTER_FAILURE_SECONDS
        return math.inf


class ServedFunction:
    """A task's `tuned` function. The old one serves until a new one has been built."""

    def __init__(self) -> None:
        self._function: Callable[..., Any] | None = None
        self._built_from: object = None
        self._building: asyncio.Task[None] | None = None

    async def get(self, task: Task, choice: object, background: Background) -> Callable[..., Any]:
        """`choice` is a config or a dispatcher, or None if there is neither."""
        if choice is None:
            raise InputError(f"{task.name} has no winner yet, and no default= to serve until then.")
        if self._built_from is not choice and (not self._building or self._building.done()):
            self._building = background.spawn(self._build(task, choice))
        if self._function is None and self._building:
            await wait_for(self._building)
        assert self._function is not None
        return self._function

    async def _build(self, task: Any, choice: object) -> None:
        try:
            # The function may hold its task, which is the weak key that this object is kept under.
            self._function = await offload(copy.copy(task).tuned, choice, executor=DAEMON)
        except Exception as error:
            if self._function is None:
                raise
            _logger.warning("%s goes on with its earlier config: %s", task.name, error)
        self._built_from = choice


def task_id_of(task: Task) -> TaskId:
    return task.name, canonical(task.workload)


async def wait_for(background_task: asyncio.Task[Any]) -> None:
    """Wait and raise what it raised. Cancelling the caller does not cancel it."""
    if not background_task.done():
        await asyncio.wait([background_task])
    if background_task.cancelled():
        raise AiotuneError("The Engine was closed.")
    background_task.result()


def judge_stored(
    task: Task, winner: Record, records: Path, *, can_tune: bool, confirm: bool
) -> Trust:
    """Decide how far to trust the records' winner, by the table in docs/services.md."""
    if not task.admits(winner.trial.config):
        return "ignore"
    last_resort: Trust = "serve" if task.default is None else "ignore"
    if winner.race_stats is None and TuningLock(records, task_id_of(task)).is_unfinished():
        return last_resort
    if not can_tune:
        return "final"
    try:
        plan = task.plan()
    except AiotuneError:  # No compiler here, perhaps, and so no way to find a better one.
        return "final"
    recorded = winner.task_key.fingerprint
    if any(plan.fingerprint.get(part) != recorded.get(part) for part in _CODE_PARTS):
        return last_resort  # Its answers were never checked with this code.
    from_here = winner.task_key.device == (plan.device or machine.cpu_name())
    unraced = confirm and task.noisy and winner.race_stats is None
    return "final" if from_here and not unraced else "serve"
