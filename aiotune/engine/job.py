"""The stages of one run: prepare, tune, conclude."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio

from aiotune.core.errors import AiotuneError, TuningError, first_leaf
from aiotune.engine.device_session import DeviceSession
from aiotune.engine.events import EventLog, RunStarted
from aiotune.engine.options import Options
from aiotune.engine.preparation import prepare
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.result import Result, without_trials
from aiotune.engine.task_state import TaskState
from aiotune.engine.user_strategy import is_ready_made
from aiotune.process.offload import HEAVY, offload
from aiotune.process.pool import Pool
from aiotune.records.index import RecordIndex
from aiotune.runners.dask.runner import DaskRunner
from aiotune.runners.protocol import Runner
from aiotune.runners.replay.runner import ReplayRunner
from aiotune.tasks.task import Plan, Task

if TYPE_CHECKING:
    from aiotune.runners.dask.device_group import DeviceGroupRunner

_WIND_DOWN_SECONDS, _CLUSTER_WIND_DOWN_SECONDS = 0.15, 0.4


@dataclass(frozen=True)
class SharedResources:
    """What the jobs of one engine share."""

    records: RecordIndex | None
    searchers: Pool
    cores: int
    """How many a candidate may use."""
    is_shared: Callable[[], bool]
    """Whether the engine serves more than this one run."""


@dataclass(frozen=True)
class ClusterConfig:
    """A cluster to measure on, and the engine's options for each of its workers."""

    runner: DaskRunner
    workers: int | None
    memory_limit: int | None


class Job:
    """Has one campaign; or on a cluster, one for each model of device."""

    def __init__(
        self,
        tasks: Sequence[Task],
        options: Options,
        runner: Runner,
        commons: SharedResources,
        remote: ClusterConfig | None = None,
    ) -> None:
        self.tasks = tasks
        self.options = options
        self._runner = runner
        self._commons = commons
        self._remote = remote
        self.events = EventLog()
        self._campaigns: list[DeviceSession] = []
        self.journal = RecordWriter(
            commons.records.folder if commons.records else None, self.events
        )
        self._deadline = math.inf

    @property
    def states(self) -> list[TaskState]:
        return [state for campaign in self._campaigns for state in campaign.states]

    async def tune(self) -> str:
        # Time in the queue is not counted, and a replay's seconds are on its runner's clock.
        if (seconds := self.options.seconds) and not isinstance(self._runner, ReplayRunner):
            wind_down = _CLUSTER_WIND_DOWN_SECONDS if self._remote else _WIND_DOWN_SECONDS
            self._deadline = anyio.current_time() + seconds - min(wind_down, seconds / 10)
        with anyio.CancelScope(deadline=self._deadline):
            if self._remote is None:
                campaign = await self._prepare(self._runner, None)
                self._announce_start()
                await campaign.run(self._deadline, apart=self._commons.is_shared)
            else:
                await self._tune_on_cluster(self._remote)
        for campaign in self._campaigns:
            campaign.report_omissions()
        return self._campaigns[0].reason if self._campaigns else "seconds"

    async def conclude(self, reason: str) -> Result:
        results, cancelled = [], reason == "cancelled"
        for campaign in self._campaigns:
            if not cancelled:
                await campaign.find_commands(self._deadline)
            results += campaign.results(cancelled=cancelled)
        early = "its tasks and records were still being read"
        if self._remote is not None:
            early = "it was still waiting for the cluster's scheduler or workers"
        begun = {result.name for result in results}
        results += [
            without_trials(task, f"{task.name}: the run ended while {early}.")
            for task in self.tasks
            if task.name not in begun
        ]
        order = {task.name: at for at, task in enumerate(self.tasks)}
        results.sort(key=lambda result: order[result.name])
        if not cancelled and all(result.config is None for result in results):
            raise TuningError("\n\n".join(dict.fromkeys(str(result.error) for result in results)))
        virtual = self._runner.now if isinstance(self._runner, ReplayRunner) else None
        return Result(results, reason, self.events.elapsed if virtual is None else virtual)

    async def _prepare(self, runner: Runner, plans: Mapping[str, Plan] | None) -> DeviceSession:
        tasks = [task for task in self.tasks if plans is None or task.name in plans]
        arguments = tasks, self.options, runner, self._commons.records, self._commons.cores, plans
        prepared = await offload(lambda: prepare(*arguments), executor=HEAVY)
        campaign = DeviceSession(
            prepared, self.options, runner, self._commons.searchers, self.journal
        )
        self._campaigns.append(campaign)
        return campaign

    def _announce_start(self) -> None:
        firsts: dict[str, TaskState] = {}
        for state in self.states:
            firsts.setdefault(state.task.name, state)
        resumed = {name: len(state.trials) for name, state in firsts.items()}
        best = {name: state.best_cost() for name, state in firsts.items()}
        guides = {name: sum(map(len, state.hints)) for name, state in firsts.items()}
        devices = {name: state.subject.device for name, state in firsts.items()}
        self.events.emit(RunStarted, resumed, best, guides, devices)

    async def _tune_on_cluster(self, remote: ClusterConfig) -> None:
        from aiotune.runners.dask.cluster import open_cluster
        from aiotune.runners.dask.wire import SessionConfig

        limits = self.options.timing, self.options.build_timeout, self.options.run_timeout
        terms = SessionConfig(remote.workers, remote.memory_limit, *limits)
        place = open_cluster(remote.runner, self.tasks, terms, self._runner, self.journal.notify)
        async with place as cluster:
            first, *others = await cluster.wait_for_workers()
            cluster.on_crew = others.append
            campaigns = {first: await self._prepare(first, first.plans)}
            while others:
                if self._admits(crew := others.pop(0)):
                    campaigns[crew] = await self._prepare(crew, crew.plans)
            self._announce_start()
            try:
                async with anyio.create_task_group() as group:
                    cluster.on_crew = lambda late: group.start_soon(self._run_further, late, None)
                    for crew in list(campaigns)[1:]:
                        group.start_soon(self._run_further, crew, campaigns[crew])
                    await self._run_crew(first, campaigns[first])
            finally:
                cluster.on_crew = lambda _: None

    def _admits(self, crew: "DeviceGroupRunner") -> bool:
        if is_ready_made(self.options.strategy):
            self.journal.notify(
                f"The workers with {crew.device} are not used, since one strategy object cannot "
                "search for two devices. Give a class, or a function, that makes one from a space."
            )
            return False
        self.journal.notify(f"Tuning for {crew.device} too, apart from the rest.", warn=False)
        return True

    async def _run_crew(self, crew: "DeviceGroupRunner", campaign: DeviceSession) -> None:
        crew.on_growth = campaign.scheduler.wake
        await campaign.run(self._deadline, apart=lambda: False)
        await campaign.find_commands(self._deadline)

    async def _run_further(self, crew: "DeviceGroupRunner", campaign: DeviceSession | None) -> None:
        """What goes wrong on one more kind of machine must not end the others' work."""
        try:
            if campaign is not None or self._admits(crew):
                await self._run_crew(crew, campaign or await self._prepare(crew, crew.plans))
        except* AiotuneError as errors:
            self.journal.notify(f"Tuning for {crew.device} has stopped: {first_leaf(errors)}")
