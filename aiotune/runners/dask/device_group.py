"""The workers that have one model of device, as a `Runner`."""

import asyncio
import math
import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, show
from aiotune.core.trial import Trial
from aiotune.process.environment import WorkerEnvironment
from aiotune.runners.dask.rpc_client import WorkerConnection
from aiotune.runners.dask.wire import unpack_trial
from aiotune.runners.protocol import MeasureOptions, Runner, Sample, StopSearch, WorkerLost
from aiotune.tasks.task import Plan

NO_WORKERS = "no_workers"
_MAX_LOSSES = 6
_SETTLE_SECONDS = 1.0
"""Workers often go together, and a candidate must not count a loss on each of them in turn."""


@dataclass(eq=False)
class WorkerSlot:
    """One worker's part in one task."""

    line: WorkerConnection
    workers: int
    pace: dict[str, float]
    """As `Outpost` last gave it."""

    @property
    def load(self) -> float:
        return (self.line.under_way + 1) / self.pace["capacity"]


@dataclass(eq=False)
class TaskWorkers:
    """The workers whose costs for one task can be compared."""

    plan: Plan
    """An outline: the parcels are on the workers."""
    memory_limit: int
    pace: dict[str, float]
    """The latest from any seat."""
    seats: list[WorkerSlot] = field(default_factory=list)
    home: WorkerSlot | None = None
    """The one that times configs again, so that a race is held on one machine."""
    has_worked: bool = False
    faults: set[str] = field(default_factory=set)
    patient_until: float = math.inf
    """While it has no seats, when to stop waiting for one."""


class DeviceGroupRunner:
    """Has at most one team for each task."""

    def __init__(self, teams: Iterable[TaskWorkers], here: Runner, patience: float) -> None:
        self._teams = {team.plan: team for team in teams}
        self._here = here
        self._patience = patience
        self._changed = asyncio.Event()
        self.plans = {plan.name: plan for plan in self._teams}
        self.device = " and ".join(dict.fromkeys(str(plan.device) for plan in self._teams))
        self.on_growth: Callable[[], None] = lambda: None

    @property
    def workers(self) -> int:
        lines = {seat.line: seat.workers for team in self._teams.values() for seat in team.seats}
        return max(sum(lines.values()), 1)

    def seat(self, team: TaskWorkers, seat: WorkerSlot) -> None:
        team.seats.append(seat)
        team.patient_until = math.inf
        self._announce()
        self.on_growth()

    def unseat(self, line: WorkerConnection) -> None:
        for team in self._teams.values():
            team.seats = [seat for seat in team.seats if seat.line is not line]

    def despair(self) -> None:
        """No worker can come any more."""
        self._patience = 0
        for team in self._teams.values():
            team.patient_until = -math.inf
        self._announce()

    def capacity(self, plan: Plan) -> int:
        return max(int(sum(seat.pace["capacity"] for seat in self._teams[plan].seats)), 1)

    def memory_limit(self, plan: Plan) -> int:
        return self._teams[plan].memory_limit

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """The search runs on the host, which may be one of the workers' machines."""
        hosts = {seat.line.host for team in self._teams.values() for seat in team.seats}
        return self._here.shared_cpu((lambda _: None) if platform.node() in hosts else notify)

    def set_environment(self, setting: WorkerEnvironment) -> None:
        pass

    async def warm(self, plans: Sequence[Plan]) -> None:
        """Nothing to do: a worker warms up as it joins."""

    async def idle(self, under_way: int) -> None:
        pass

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        """Most finalists were built by other workers, and the smallest race has three."""
        team = self._teams[plan]
        unbuilt = max(len(configs), 3) * (1 - 1 / max(len(team.seats), 1))
        return team.pace["start"] + unbuilt * team.pace["build"]

    async def measure(self, plan: Plan, config: Config, policy: MeasureOptions) -> Trial:
        team, losses = self._teams[plan], 0
        while losses < _MAX_LOSSES:
            seat = min(await self._seats(team, policy), key=lambda seat: seat.load)
            try:
                trial = unpack_trial(await self._call(seat, "measure", plan, policy, config))
            except WorkerLost:
                losses += 1
            except AiotuneError as error:
                self._dismiss(team, seat, error, policy)
            else:
                team.has_worked = True
                return trial
        raise StopSearch(
            NO_WORKERS,
            f"{plan.name}: stopped, as {losses} workers in a row were lost while they had "
            f"{show(config)}. If it exhausts their machines' memory, lower memory_limit.",
        )

    async def resample(
        self, plan: Plan, configs: Sequence[Config], policy: MeasureOptions, *, fresh: bool = False
    ) -> list[Sample]:
        samples = await self._at_home("resample", plan, policy, list(configs), fresh)
        return [unpack_trial(one) if isinstance(one, dict) else one for one in samples]

    async def verify_repeatedly(
        self, plan: Plan, config: Config, policy: MeasureOptions
    ) -> Trial | None:
        failure = await self._at_home("verify_repeatedly", plan, policy, config)
        return None if failure is None else unpack_trial(failure)

    async def command_to_repeat(
        self, plan: Plan, trial: Trial, policy: MeasureOptions
    ) -> str | None:
        for seat in self._teams[plan].seats[:1]:
            command = await self._call(seat, "command_to_repeat", plan, policy, trial)
            return None if command is None else f"{command}  # on {seat.line.host}"
        return None

    async def _at_home(
        self, method: str, plan: Plan, policy: MeasureOptions, *arguments: Any
    ) -> Any:
        """Raises `WorkerLost`, once, when this is another worker than last time."""
        team = self._teams[plan]
        seat, last = (await self._seats(team, policy))[0], team.home
        team.home = seat
        try:
            if last not in (None, seat):
                raise WorkerLost("the worker that timed the finalists was lost")
            return await self._call(seat, method, plan, policy, *arguments)
        except WorkerLost:
            team.home = None
            raise

    async def _call(
        self, seat: WorkerSlot, method: str, plan: Plan, policy: MeasureOptions, *rest: Any
    ) -> Any:
        try:
            reply = await seat.line.call(method, plan.name, policy.best(), *rest)
        except WorkerLost:
            self.unseat(seat.line)
            await anyio.sleep(_SETTLE_SECONDS)
            raise
        seat.pace = self._teams[plan].pace = reply["pace"]
        return reply["value"]

    def _dismiss(
        self, team: TaskWorkers, seat: WorkerSlot, error: AiotuneError, policy: MeasureOptions
    ) -> None:
        """One worker's trouble, such as a full disk, ends only its part. A task's is raised."""
        if seat in team.seats:
            if len(team.seats) == 1 or (str(error) in team.faults and not team.has_worked):
                raise error
            team.faults.add(str(error))
            team.seats.remove(seat)
            policy.notify(f"The worker {seat.line.address} stops work on {team.plan.name}: {error}")

    async def _seats(self, team: TaskWorkers, policy: MeasureOptions) -> list[WorkerSlot]:
        while not team.seats:
            team.patient_until = min(team.patient_until, anyio.current_time() + self._patience)
            if anyio.current_time() >= team.patient_until:
                raise StopSearch(NO_WORKERS, f"No worker with {team.plan.device} is left.")
            limit = "" if self._patience == math.inf else f" for up to {self._patience:g} s"
            policy.notify(f"Waiting{limit} for a worker with {team.plan.device}.")
            with anyio.CancelScope(deadline=team.patient_until):
                await self._changed.wait()
        return team.seats

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
