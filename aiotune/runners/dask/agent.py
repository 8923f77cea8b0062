"""One run's agent on one Dask worker: it plans the tasks there, and holds a local runner."""

import asyncio
import contextlib
import os
import pickle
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
from aiotune.process.pool import Pool
from aiotune.process.rwlock import lock_folder
from aiotune.process.scratch import ScratchFolder
from aiotune.runners.dask import bundle
from aiotune.runners.dask.wire import SessionConfig
from aiotune.runners.local.runner import LocalRunner
from aiotune.runners.protocol import MeasureOptions
from aiotune.tasks.task import Plan

Reply = dict[str, Any]

NAME_VARIABLE = "AIOTUNE_DEVICE_NAME"
_PLANNING_SECONDS = 300.0


@contextlib.asynccontextmanager
async def open_agent(
    config: SessionConfig, dask_worker: Any, notify: Callable[[str], None]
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
        return WorkerAgent(runner, planners, scratch.path, config, notify)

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

    def __post_init__(self) -> None:
        self._bundle = bytearray()
        self._uses_copies = False
        self._plans: dict[str, Plan] = {}
        self._bests: dict[str, float | None] = {}

    async def upload_chunk(self, chunk: bytes) -> None:
        self._bundle += chunk

    async def unpack(self) -> dict[str, dict[str, Any]]:
        """Plan each task. Returns its `_offer`, or an error that says why it cannot run here."""
        packed, self._bundle = self._bundle, bytearray()
        planner, copies = await offload(bundle.unpack, packed, self.scratch / "host")
        self._uses_copies = copies is not None
        file, offers = self.scratch / "plan.pickle", {}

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
            for name in await ask("names"):
                try:
                    await ask("plan", name, copies, str(file))
                    self._plans[name] = await offload(_read_plan, file)
                    offers[name] = self._offer(self._plans[name])
                except AiotuneError as error:
                    offers[name] = {"error": str(error)}
        await self.planners.aclose()
        return offers

    async def warm(self, names: Sequence[str]) -> None:
        async with self.runner.shared_cpu(self.notify):
            await self.runner.warm([self._plans[name] for name in names])

    async def measure(self, name: str, best: float | None, config: Config) -> Reply:
        trial = await self.runner.measure(self._plans[name], config, self._options(name, best))
        return self._reply(name, asdict(trial))

    async def resample(
        self, name: str, best: float | None, configs: Sequence[Config], fresh: bool
    ) -> Reply:
        options = self._options(name, best)
        samples = await self.runner.resample(self._plans[name], configs, options, fresh=fresh)
        return self._reply(name, [*map(asdict, samples)])

    async def judge(self, name: str, best: float | None, trials: Sequence[Trial]) -> Reply:
        verdicts = await self.runner.judge(self._plans[name], trials, self._options(name, best))
        return self._reply(name, [*map(asdict, verdicts)])

    async def count_agreeing(self, name: str, best: float | None, configs: list[Config]) -> Reply:
        plan, options = self._plans[name], self._options(name, best)
        return self._reply(name, await self.runner.count_agreeing(plan, configs, options))

    async def verify_repeatedly(self, name: str, best: float | None, config: Config) -> Reply:
        options = self._options(name, best)
        failure = await self.runner.verify_repeatedly(self._plans[name], config, options)
        return self._reply(name, failure and asdict(failure))

    async def command_to_repeat(self, name: str, best: float | None, trial: Trial) -> Reply:
        if self._uses_copies:  # The command would name files that are about to go.
            return self._reply(name, None)
        options = self._options(name, best)
        command = await self.runner.command_to_repeat(self._plans[name], trial, options)
        return self._reply(name, command)

    def _options(self, name: str, best: float | None) -> MeasureOptions:
        """A candidate that waits its turn is compared with `best` of the host's latest request."""
        self._bests[name] = best
        limits = self.config.timing, self.config.build_timeout, self.config.run_timeout
        return MeasureOptions(*limits, lambda: self._bests[name], self.notify)

    def _offer(self, plan: Plan) -> dict[str, Any]:
        """What the host must know of a task that can run here, with the plan less its payloads."""
        device = os.environ.get(NAME_VARIABLE) or plan.device or self.runner.device
        fields = {name: getattr(plan, name) for name in ("default", "baseline", "alone", "notes")}
        return {
            "plan": fields | {"device": device, "fingerprint": dict(plan.fingerprint)},
            "workers": self.runner.workers,
            "memory_limit": self.runner.memory_limit(plan),
            "capacity_info": self._capacity_info(plan),
        }

    def _reply(self, name: str, value: Any) -> Reply:
        return {"value": value, "capacity_info": self._capacity_info(self._plans[name])}

    def _capacity_info(self, plan: Plan) -> dict[str, float]:
        """The host's `Runner` needs these without a round trip, so they go with each reply."""
        start = self.runner.seconds_to_start(plan, [])
        build = self.runner.seconds_to_start(plan, [{"": "never built"}]) - start
        return {"capacity": self.runner.capacity(plan), "start": start, "build": build}


def _read_plan(file: Path) -> Plan:
    plan: Plan = pickle.loads(file.read_bytes())
    file.unlink()
    return plan
