"""The engine's internal interface: what aiotune.web needs beyond `Engine` and `Run`.

It is kept off those classes, since each of their public members is a promise to users.
"""

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import anyio

from aiotune.core.trial import RaceStats, Trial
from aiotune.engine.job import Job
from aiotune.engine.task_claim import TaskClaim
from aiotune.process.child import Child
from aiotune.records.front import Front
from aiotune.records.record import TaskKey
from aiotune.tasks.task import Task

if TYPE_CHECKING:
    from aiotune.engine.engine import Engine


class EngineControl:
    """A service's access to an engine, which may be open or not."""

    def __init__(self, engine: "Engine") -> None:
        self.engine, self.records = engine, engine._records
        self.record_index = engine._record_index
        self.max_runs, self.max_queued = engine._run_queue.max_runs, engine._run_queue.max_queued
        self.require_room = engine._run_queue.require_room  # Raises `EngineBusy` if there is none.

    def is_open(self) -> bool:
        return self.engine._runner is not None

    def watch(
        self, on_run: Callable[["RunControl"], None], on_close: Callable[[], Awaitable[None]]
    ) -> None:
        """Call `on_run` within each `Engine.start`, and `on_close` after a closing's last run."""
        self.engine._run_queue.on_start.append(on_run)
        self.engine._closers.append(on_close)

    @contextlib.asynccontextmanager
    async def search_worker(self) -> AsyncIterator[Child]:
        """Lease the search worker, where work neither stalls the loop nor disturbs a timing."""
        shared_cpu = self.engine._opened().shared_cpu(logging.getLogger("aiotune").info)
        async with shared_cpu, self.engine._shared.searchers.lease() as child:
            yield child


class TaskProgress(NamedTuple):
    """One workload of a task on one model of device. Until it is prepared, it has no device."""

    task: Task
    device: str | None = None
    trials: Sequence[Trial] = ()  # Not a copy: it grows, and a retraction replaces some.
    leader: Trial | None = None
    race_stats: RaceStats | None = None
    default_cost: float | None = None
    task_key: TaskKey | None = None
    front: Front | None = None


class RunControl:
    """The state of a run under way. Unlike its `Run`, this keeps the tasks' pickles alive."""

    def __init__(self, job: Job, claim: TaskClaim) -> None:
        self._job, self.tasks, self.options, self.events = job, job.tasks, job.options, job.events
        self.claim = claim
        self.scope = anyio.CancelScope()
        self.queued = True
        self.interrupted = False  # Whether it was cancelled because its engine or service stops.
        self.max_seconds = math.inf  # A hard limit, with no time kept to race. Read at the start.

    def interrupt(self) -> None:
        self.interrupted |= not self.scope.cancel_called
        self.scope.cancel()

    def progress(self) -> list[TaskProgress]:
        """The tasks in order, then again for each further device, so that no entry ever moves."""
        first, further = {task.key: TaskProgress(task) for task in self.tasks}, []
        for state in self._job.states:
            results = state.trials, state.leader, state.race_stats, state.default_cost()
            progress = TaskProgress(
                state.task, state.task_key.device, *results, state.task_key, state.front
            )
            if first[state.plan.key].device is None:
                first[state.plan.key] = progress
            else:
                further.append(progress)
        return [*first.values(), *further]
