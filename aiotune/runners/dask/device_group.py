"""The Dask workers that have one model of device, as one `Runner`."""

import asyncio
import contextlib
import math
import platform
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Trial
from aiotune.process.environment import WorkerEnvironment
from aiotune.runners.dask.rpc import WorkerConnection, is_own_wait
from aiotune.runners.dask.wire import unpack_trial
from aiotune.runners.protocol import MeasureOptions, Runner, StopSearch, WorkerLost
from aiotune.tasks.task import Plan

NO_WORKERS = "no_workers"
_MAX_LOSSES = 6  # If so many workers are lost with one candidate, it may be killing them.
_SETTLE_SECONDS = 1.0
"""Workers often go together, and a candidate must not count a loss on each of them in turn."""


@dataclass(eq=False)
class WorkerBuilds:
    """What the host knows of one worker, for all the tasks that share builds there."""

    capacity: float  # From the worker's latest reply.
    configs: set[str] | None = None
    """The configs that the worker has been sent, if its builds can serve other tasks."""


@dataclass(eq=False)
class WorkerSlot:
    """One worker, as a member of one task's `TaskWorkers`."""

    connection: WorkerConnection
    workers: int
    builds: WorkerBuilds

    @property
    def load(self) -> float:
        return (self.connection.under_way + 1) / self.builds.capacity

    def rank(self, config: str) -> tuple[bool, float]:
        """A worker that has built a config comes first, for as long as it has room."""
        return not (config in (self.builds.configs or ()) and self.load <= 1), self.load


@dataclass(eq=False)
class TaskWorkers:
    """The workers whose costs for one task can be compared."""

    plan: Plan  # It lacks the payloads, which stay on the workers.
    memory_limit: int
    capacity_info: dict[str, float]  # From the latest reply of any of them.
    slots: list[WorkerSlot] = field(default_factory=list)
    race_slot: WorkerSlot | None = None  # It takes every resample, so a race is on one machine.
    has_worked: bool = False
    errors: set[str] = field(default_factory=set)
    wait_until: float = math.inf  # While there are no slots, when to stop waiting for one.


class DeviceGroupRunner:
    """Sends a candidate where it is built, or to the least loaded worker; again if that is lost."""

    def __init__(self, tasks: Iterable[TaskWorkers], local: Runner, wait_seconds: float) -> None:
        self._tasks = {task.plan: task for task in tasks}
        self._local = local
        self._wait_seconds = wait_seconds
        self._changed = asyncio.Event()
        self._machines = defaultdict[str, anyio.Lock](anyio.Lock)  # Held by a call with `around`.
        self.outage: str | None = None  # The notice that the scheduler has gone, while it has.
        self.plans = {plan.key: plan for plan in self._tasks}
        self.device = " and ".join(dict.fromkeys(str(plan.device) for plan in self._tasks))

    @property
    def workers(self) -> int:
        return max(sum({slot.connection: slot.workers for slot in self._all_slots()}.values()), 1)

    def add_slot(self, task: TaskWorkers, slot: WorkerSlot) -> None:
        task.slots.append(slot)
        task.wait_until = math.inf
        self._wake_waiters()

    def remove_worker(self, connection: WorkerConnection) -> None:
        for task in self._tasks.values():
            task.slots = [slot for slot in task.slots if slot.connection is not connection]

    def stop_waiting(self) -> None:
        """Wait for no more workers, since none can come."""
        self._wait_seconds = 0
        for task in self._tasks.values():
            task.wait_until = -math.inf
        self._wake_waiters()

    def capacity(self, plan: Plan) -> int:
        return max(int(sum(slot.builds.capacity for slot in self._tasks[plan].slots)), 1)

    def memory_limit(self, plan: Plan) -> int:
        return self._tasks[plan].memory_limit

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """The search runs on the host, which may be one of the workers' machines."""

        def relay(notice: str) -> None:
            workers = (slot.connection for slot in self._all_slots())
            if not is_own_wait(notice, platform.node(), workers):
                notify(notice)

        return self._local.shared_cpu(relay)

    def set_environment(self, environment: WorkerEnvironment) -> None:
        """Nothing to do: candidates have their worker's environment."""

    async def warm(self, plans: Sequence[Plan]) -> None:
        """Nothing to do: a worker warms up as it joins."""

    async def idle(self, under_way: int) -> None:
        pass

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        """Count the builds of finalists that other workers measured. A race has three or more."""
        task = self._tasks[plan]
        unbuilt = max(len(configs), 3) * (1 - 1 / max(len(task.slots), 1))
        return task.capacity_info["start"] + unbuilt * task.capacity_info["build"]

    async def measure(self, plan: Plan, config: Config, options: MeasureOptions) -> Trial:
        task, losses, key = self._tasks[plan], 0, canonical(config)
        while losses < _MAX_LOSSES:
            slots = await self._wait_for_slots(task, options)
            slot = min(slots, key=lambda slot: (self._queue_for(slot, plan), slot.rank(key)))
            if slot.builds.configs is not None:
                slot.builds.configs.add(key)
            try:
                trial = unpack_trial(await self._call(slot, "measure", plan, options, config))
            except WorkerLost:
                losses += 1
            except AiotuneError as error:
                self._drop_or_raise(task, slot, error, options)
            else:
                task.has_worked = True
                return trial
        raise StopSearch(
            NO_WORKERS,
            f"{plan.name}: stopped, as {losses} workers in a row were lost while they had "
            f"{show(config)}. If it exhausts their machines' memory, lower memory_limit "
            "(--memory-limit).",
        )

    async def resample(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions, *, fresh: bool = False
    ) -> list[Trial]:
        samples = await self._call_race_worker("resample", plan, options, list(configs), fresh)
        return [*map(unpack_trial, samples)]

    async def judge(
        self, plan: Plan, trials: Sequence[Trial], options: MeasureOptions
    ) -> list[Trial]:
        verdicts = await self._call_race_worker("judge", plan, options, list(trials))
        return [*map(unpack_trial, verdicts)]

    async def count_agreeing(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions
    ) -> int:
        for slot in self._tasks[plan].slots[:1]:
            return int(await self._call(slot, "count_agreeing", plan, options, list(configs)))
        return 0

    async def verify_repeatedly(
        self, plan: Plan, config: Config, options: MeasureOptions
    ) -> Trial | None:
        failure = await self._call_race_worker("verify_repeatedly", plan, options, config)
        return None if failure is None else unpack_trial(failure)

    async def command_to_repeat(
        self, plan: Plan, trial: Trial, options: MeasureOptions
    ) -> str | None:
        for slot in self._tasks[plan].slots[:1]:
            command = await self._call(slot, "command_to_repeat", plan, options, trial)
            return None if command is None else f"{command}  # on {slot.connection.host}"
        return None

    async def _call_race_worker(
        self, method: str, plan: Plan, options: MeasureOptions, *arguments: Any
    ) -> Any:
        """Call the task's race worker. Raises `WorkerLost`, once, if that has changed."""
        task = self._tasks[plan]
        slot, last = (await self._wait_for_slots(task, options))[0], task.race_slot
        task.race_slot = slot
        try:
            if last not in (None, slot):
                raise WorkerLost("the worker that timed the finalists was lost")
            return await self._call(slot, method, plan, options, *arguments)
        except WorkerLost:
            task.race_slot = None
            raise

    async def _call(
        self, slot: WorkerSlot, method: str, plan: Plan, options: MeasureOptions, *rest: Any
    ) -> Any:
        try:
            async with self._turn_on(slot, options) if plan.around else contextlib.nullcontext():
                arguments = plan.key, (options.best(), options.leaders()), *rest
                reply = await slot.connection.call(method, *arguments, tears_down=bool(plan.around))
        except WorkerLost:
            self.remove_worker(slot.connection)
            await anyio.sleep(_SETTLE_SECONDS)
            raise
        self._tasks[plan].capacity_info = reply["capacity_info"]
        slot.builds.capacity = reply["capacity_info"]["capacity"]
        return reply["value"]

    def _queue_for(self, slot: WorkerSlot, plan: Plan) -> int:
        """How many calls would go before one more of this task's, for the sake of its `around`."""
        if plan.around is None:
            return 0
        state = self._machines[slot.connection.host].statistics()
        return state.locked + state.tasks_waiting

    @contextlib.asynccontextmanager
    async def _turn_on(self, slot: WorkerSlot, options: MeasureOptions) -> AsyncIterator[None]:
        """Calls wait here and not on their machine, so that none follows a failed teardown."""
        async with self._machines[slot.connection.host]:
            try:
                try:
                    yield
                finally:
                    if slot.connection.halted is not None:
                        options.halt(f"On {slot.connection.host}: {slot.connection.halted}")
            except AiotuneError:
                await anyio.lowlevel.checkpoint_if_cancelled()
                raise

    def _drop_or_raise(
        self, task: TaskWorkers, slot: WorkerSlot, error: AiotuneError, options: MeasureOptions
    ) -> None:
        """Drop a worker with an error of its own, such as a full disk. Raise a task's error."""
        if slot in task.slots:
            if len(task.slots) == 1 or (str(error) in task.errors and not task.has_worked):
                raise error
            task.errors.add(str(error))
            task.slots.remove(slot)
            address = slot.connection.address
            options.notify(f"The worker {address} stops work on {task.plan.name}: {error}")

    async def _wait_for_slots(self, task: TaskWorkers, options: MeasureOptions) -> list[WorkerSlot]:
        while not task.slots:
            task.wait_until = min(task.wait_until, anyio.current_time() + self._wait_seconds)
            if anyio.current_time() >= task.wait_until:
                raise StopSearch(
                    NO_WORKERS, self.outage or f"No worker with {task.plan.device} is left."
                )
            limit = "" if self._wait_seconds == math.inf else f" for up to {self._wait_seconds:g} s"
            options.notify(self.outage or f"Waiting{limit} for a worker with {task.plan.device}.")
            with anyio.CancelScope(deadline=task.wait_until):
                await self._changed.wait()
        return task.slots

    def _all_slots(self) -> list[WorkerSlot]:
        return [slot for task in self._tasks.values() for slot in task.slots]

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
