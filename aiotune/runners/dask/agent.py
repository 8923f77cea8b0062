"""One run's agent on one Dask worker: it plans the tasks there, and holds a local runner."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import anyio

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial
from aiotune.process.child import ChildDied, RemoteError, WorkerSpec
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.offload import offload, uninterrupted
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.process.rwlock import lock_folder
from aiotune.process.scratch import ScratchFolder
from aiotune.runners.dask import bundle
from aiotune.runners.dask.wire import SessionConfig, Standing
from aiotune.runners.local.runner import LocalRunner
from aiotune.runners.protocol import MeasureOptions
from aiotune.tasks.task import Plan

Reply = dict[str, Any]

NAME_VARIABLE = "AIOTUNE_DEVICE_NAME"
_PLANNING_SECONDS = 300.0


@contextlib.asynccontextmanager
async def open_agent(
    config: SessionConfig,
    dask_worker: Any,
    notify: Callable[[str], None],
    halt: Callable[[str], None],
) -> AsyncIterator["WorkerAgent"]:
    """However the block ends, no process or file of the agent's outlasts it."""
    stack = contextlib.AsyncExitStack()

    async def open_() -> WorkerAgent:
        scratch = await offload(ScratchFolder)
        stack.push_async_callback(offload, scratch.remove)
        workers = config.workers or dask_worker.state.nthreads
        device = machine.cpu_name()
        runner = LocalRunner(device, workers, scratch.path, lock_folder(), config.memory_limit)
        planners = Pool(1, WorkerSpec(scratch.path, {}, machine.usable_memory()))
        stack.push_async_callback(
            lambda: asyncio.gather(*(pool.aclose() for pool in (planners, *runner.pools)))
        )
        environment = WorkerEnvironment(_environment(dask_worker), {})
        runner.set_environment(environment)
        planners.set_environment(environment)
        return WorkerAgent(runner, planners, scratch.path, config, notify, halt)

    try:
        yield await uninterrupted(open_())
    finally:
        await uninterrupted(stack.aclose())


def _environment(dask_worker: Any) -> dict[str, str]:
    """The worker's environment, less what its nanny adds: `OMP_NUM_THREADS=1` skews timings."""
    import dask.config

    added = dask.config.get("distributed.nanny.pre-spawn-environ", {}) if dask_worker.nanny else {}
    return {name: value for name, value in os.environ.items() if str(added.get(name)) != value}


@dataclass
class WorkerAgent:
    """The host calls each public method by name (`rpc.py`), and gets its result as JSON."""

    runner: LocalRunner
    planners: Pool
    scratch: Path
    config: SessionConfig
    notify: Callable[[str], None]
    halt: Callable[[str], None]

    def __post_init__(self) -> None:
        self._bundle = bytearray()
        self._uses_copies = False
        self._plans: dict[str, Plan] = {}
        self._standings: dict[str, Standing] = {}

    async def upload_chunk(self, chunk: bytes) -> None:
        self._bundle += chunk

    async def unpack(self) -> dict[str, dict[str, Any]]:
        """Plan each task. Returns its `_offer`, or an error that says why it cannot run here."""
        packed, self._bundle = self._bundle, bytearray()
        planner, copies = await offload(bundle.unpack, packed, self.scratch / "host")
        self._uses_copies = copies is not None
        file, offers = self.scratch / "plan.pickle", {}
        received: dict[int, Payload] = {}

        async def ask(method: str, *arguments: Any) -> Any:
            try:
                async with self.planners.lease() as child:
                    with anyio.fail_after(_PLANNING_SECONDS):
                        return await child.call(planner, method, *arguments)
            except RemoteError as error:
                raise InputError(error.explain()) from None
            except (ChildDied, TimeoutError) as error:
                raise InputError(f"loading it failed: {str(error) or 'it took too long'}") from None

        async with self.runner.shared_cpu(self.notify):
            for key in await ask("keys"):
                try:
                    await ask("plan", key, copies, str(file))
                    plan = await offload(bundle.read_plan, file, received)
                    self._plans[key], offers[key] = plan, self._offer(plan)
                except AiotuneError as error:
                    offers[key] = {"error": str(error)}
        await self.planners.aclose()
        return offers

    async def warm(self, keys: Sequence[str]) -> None:
        async with self.runner.shared_cpu(self.notify):
            await self.runner.warm([self._plans[key] for key in keys])

    async def measure(self, key: str, standing: Standing, config: Config) -> Reply:
        trial = await self.runner.measure(self._plans[key], config, self._options(key, standing))
        return self._reply(key, asdict(trial))

    async def resample(
        self, key: str, standing: Standing, configs: Sequence[Config], fresh: bool
    ) -> Reply:
        options = self._options(key, standing)
        samples = await self.runner.resample(self._plans[key], configs, options, fresh=fresh)
        return self._reply(key, [*map(asdict, samples)])

    async def judge(self, key: str, standing: Standing, trials: Sequence[Trial]) -> Reply:
        verdicts = await self.runner.judge(self._plans[key], trials, self._options(key, standing))
        return self._reply(key, [*map(asdict, verdicts)])

    async def count_agreeing(self, key: str, standing: Standing, configs: list[Config]) -> Reply:
        plan, options = self._plans[key], self._options(key, standing)
        return self._reply(key, await self.runner.count_agreeing(plan, configs, options))

    async def verify_repeatedly(self, key: str, standing: Standing, config: Config) -> Reply:
        options = self._options(key, standing)
        failure = await self.runner.verify_repeatedly(self._plans[key], config, options)
        return self._reply(key, failure and asdict(failure))

    async def command_to_repeat(self, key: str, standing: Standing, trial: Trial) -> Reply:
        if self._uses_copies:  # The command would key files that are about to go.
            return self._reply(key, None)
        options = self._options(key, standing)
        command = await self.runner.command_to_repeat(self._plans[key], trial, options)
        return self._reply(key, command)

    def _options(self, key: str, standing: Standing) -> MeasureOptions:
        """A candidate that waits its turn is compared with what the host has sent last."""
        self._standings[key] = standing
        limits = self.config.timing, self.config.build_timeout, self.config.run_timeout
        return MeasureOptions(
            *limits,
            lambda: self._standings[key][0],
            self.notify,
            leaders=lambda: self._standings[key][1],
            halt=self.halt,
        )

    def _offer(self, plan: Plan) -> dict[str, Any]:
        """What the host must know of a task that can run here, with the plan less its payloads."""
        device = os.environ.get(NAME_VARIABLE) or plan.device or self.runner.device
        names = "name", "workload", "default", "baseline", "alone", "notes"
        fields = {name: getattr(plan, name) for name in names}
        return {
            "plan": fields | {"device": device, "fingerprint": dict(plan.fingerprint)},
            "has_around": plan.around is not None,
            "shares_builds": plan.compile_key or plan.build_key,
            "workers": self.runner.workers,
            "memory_limit": self.runner.memory_limit(plan),
            "capacity_info": self._capacity_info(plan),
        }

    def _reply(self, key: str, value: Any) -> Reply:
        return {"value": value, "capacity_info": self._capacity_info(self._plans[key])}

    def _capacity_info(self, plan: Plan) -> dict[str, float]:
        """The host's `Runner` needs these without a round trip, so they go with each reply."""
        start = self.runner.seconds_to_start(plan, [])
        build = self.runner.seconds_to_start(plan, [{"": "never built"}]) - start
        return {"capacity": self.runner.capacity(plan), "start": start, "build": build}
