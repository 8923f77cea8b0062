"""Looks results up in a recording, and lets them arrive on a virtual clock."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

import anyio

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial
from aiotune.process.environment import WorkerEnvironment
from aiotune.runners.protocol import MeasureOptions, RunnerProvider, StopSearch
from aiotune.tasks.task import Plan


class ReplayProvider(RunnerProvider):
    """Gives a run a `ReplayRunner` of its own, whose clock enforces the budget of seconds."""

    runner: "ReplayRunner"

    def virtual_time(self) -> float:
        return self.runner.now


class ReplayRunner:
    """A discrete-event simulation. Time moves only while the engine waits, so a seed repeats."""

    device = "replay"

    def __init__(self, workers: int, seconds: float | None) -> None:
        self.workers = workers
        self.now = 0.0
        self._end = seconds or math.inf
        self._order = itertools.count()
        self._due: list[tuple[float, int, anyio.Event]] = []

    def capacity(self, plan: Plan) -> int:
        return self.workers

    async def measure(self, plan: Plan, config: Config, options: MeasureOptions) -> Trial:
        assert plan.recorded is not None
        trial, arrived = plan.recorded[canonical(config)], anyio.Event()
        due = self.now + trial.seconds
        heapq.heappush(self._due, (due, next(self._order), arrived))
        await arrived.wait()
        if due > self._end:
            raise StopSearch("seconds")
        return trial

    async def idle(self, under_way: int) -> None:
        while len(self._due) < under_way:  # Some have yet to reach `measure`.
            await anyio.lowlevel.checkpoint()
        due, _, arrived = heapq.heappop(self._due)
        self.now = min(due, self._end)
        arrived.set()

    async def resample(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions, *, fresh: bool = False
    ) -> list[Trial]:
        assert plan.recorded is not None
        return [plan.recorded[canonical(config)] for config in configs]

    async def judge(
        self, plan: Plan, trials: Sequence[Trial], options: MeasureOptions
    ) -> list[Trial]:
        return list(trials)

    async def count_agreeing(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions
    ) -> int:
        return 0  # A recording has no outputs.

    async def verify_repeatedly(
        self, plan: Plan, config: Config, options: MeasureOptions
    ) -> Trial | None:
        return None

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    def memory_limit(self, plan: Plan) -> int:
        return 0

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        return 0.0

    def set_environment(self, environment: WorkerEnvironment) -> None:
        pass

    async def warm(self, plans: Sequence[Plan]) -> None:
        pass

    async def command_to_repeat(
        self, plan: Plan, trial: Trial, options: MeasureOptions
    ) -> str | None:
        return None
