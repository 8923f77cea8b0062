"""One run's local runner on one Dask worker. Each public method answers a letter, in JSON."""

import asyncio
import contextlib
import os
import pickle
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import anyio

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.offload import offload
from aiotune.process.pool import Pool
from aiotune.process.rwlock import lock_folder
from aiotune.process.scratch import ScratchFolder
from aiotune.process.shield import uninterrupted
from aiotune.process.worker_spec import WorkerSpec
from aiotune.runners.dask import bundle
from aiotune.runners.dask.wire import SessionConfig, pack_trial
from aiotune.runners.local.runner import LocalRunner
from aiotune.runners.protocol import MeasureOptions
from aiotune.tasks.task import Plan

NAME_VARIABLE = "AIOTUNE_DEVICE_NAME"

_PLANNING_SECONDS = 300.0


@contextlib.asynccontextmanager
async def open_agent(
    terms: SessionConfig, dask_worker: Any, notify: Callable[[str], None]
) -> AsyncIterator["WorkerAgent"]:
    """However the block ends, no process or file of the outpost's outlasts it."""
    stack = contextlib.AsyncExitStack()
    opened: list[WorkerAgent] = []

    async def open_() -> None:
        scratch = await offload(ScratchFolder)
        stack.push_async_callback(offload, scratch.remove)
        workers = terms.workers or dask_worker.state.nthreads
        runner = LocalRunner(
            machine.cpu_name(), workers, scratch.path, lock_folder(), terms.memory_limit
        )
        planners = Pool(1, WorkerSpec(scratch.path, {}, machine.usable_memory()))

        async def end_workers() -> None:
            await asyncio.gather(*(pool.aclose() for pool in (planners, *runner.pools)))

        stack.push_async_callback(end_workers)
        setting = WorkerEnvironment(_environment(dask_worker), {})
        runner.set_environment(setting)
        planners.set_environment(setting)
        opened.append(WorkerAgent(runner, planners, scratch.path, terms, notify))

    try:
        await uninterrupted(open_())
        yield opened[0]
    finally:
        await uninterrupted(stack.aclose())


def _environment(dask_worker: Any) -> dict[str, str]:
    """Without what Dask's nanny adds, such as `OMP_NUM_THREADS=1`, which would skew timings."""
    import dask.config

    added = dask.config.get("distributed.nanny.pre-spawn-environ", {}) if dask_worker.nanny else {}
    return {name: value for name, value in os.environ.items() if str(added.get(name)) != value}


class WorkerAgent:
    def __init__(
        self,
        runner: LocalRunner,
        planners: Pool,
        scratch: Path,
        terms: SessionConfig,
        notify: Callable[[str], None],
    ) -> None:
        self._runner = runner
        self._planners = planners
        self._scratch = scratch
        self._terms = terms
        self._notify = notify
        self._luggage = bytearray()
        self._uses_copies = False
        self._plans: dict[str, Plan] = {}
        self._bests: dict[str, float | None] = {}

    async def carry(self, piece: bytes) -> None:
        self._luggage += piece

    async def unpack(self) -> dict[str, dict[str, Any]]:
        """Plan each task. Returns what the host must know of it, or why it cannot run here."""
        packed, self._luggage = self._luggage, bytearray()
        root = self._scratch / "host"
        planner, copies = await offload(bundle.unpack, packed, root)
        self._uses_copies = copies is not None
        file, offers = self._scratch / "plan.pickle", {}

        async def ask(method: str, *arguments: Any) -> Any:
            try:
                async with self._planners.lease() as child:
                    with anyio.fail_after(_PLANNING_SECONDS):
                        return await child.call(planner, method, *arguments)
            except RemoteError as error:
                raise InputError(error.explain()) from None
            except (ChildDied, TimeoutError) as error:
                raise InputError(f"loading it failed: {str(error) or 'it took too long'}") from None

        async with self._runner.shared_cpu(self._notify):
            for name in await ask("names"):
                try:
                    await ask("plan", name, copies, str(file))
                    self._plans[name] = await offload(_read_plan, file)
                    offers[name] = self._offer(self._plans[name])
                except AiotuneError as error:
                    offers[name] = {"obstacle": str(error)}
        await self._planners.aclose()
        return offers

    async def warm(self, names: Sequence[str]) -> None:
        async with self._runner.shared_cpu(self._notify):
            await self._runner.warm([self._plans[name] for name in names])

    async def measure(self, name: str, best: float | None, config: Config) -> dict[str, Any]:
        trial = await self._runner.measure(self._plans[name], config, self._policy(name, best))
        return self._reply(name, pack_trial(trial))

    async def resample(
        self, name: str, best: float | None, configs: Sequence[Config], fresh: bool
    ) -> dict[str, Any]:
        policy = self._policy(name, best)
        samples = await self._runner.resample(self._plans[name], configs, policy, fresh=fresh)
        packed = [pack_trial(one) if isinstance(one, Trial) else one for one in samples]
        return self._reply(name, packed)

    async def verify_repeatedly(
        self, name: str, best: float | None, config: Config
    ) -> dict[str, Any]:
        failure = await self._runner.verify_repeatedly(
            self._plans[name], config, self._policy(name, best)
        )
        return self._reply(name, failure and pack_trial(failure))

    async def command_to_repeat(
        self, name: str, best: float | None, trial: Trial
    ) -> dict[str, Any]:
        if self._uses_copies:  # The command would name files that are about to go.
            return self._reply(name, None)
        policy = self._policy(name, best)
        command = await self._runner.command_to_repeat(self._plans[name], trial, policy)
        return self._reply(name, command)

    def _policy(self, name: str, best: float | None) -> MeasureOptions:
        """A candidate that waits its turn is held to the best of the host's latest letter."""
        self._bests[name] = best
        limits = self._terms.timing, self._terms.build_timeout, self._terms.run_timeout
        return MeasureOptions(*limits, lambda: self._bests[name], self._notify)

    def _offer(self, plan: Plan) -> dict[str, Any]:
        device = os.environ.get(NAME_VARIABLE) or plan.device or self._runner.device
        outline = {name: getattr(plan, name) for name in ("default", "baseline", "alone", "notes")}
        return {
            "outline": outline | {"device": device, "fingerprint": dict(plan.fingerprint)},
            "workers": self._runner.workers,
            "memory_limit": self._runner.memory_limit(plan),
            "pace": self._pace(plan),
        }

    def _reply(self, name: str, value: Any) -> dict[str, Any]:
        return {"value": value, "pace": self._pace(self._plans[name])}

    def _pace(self, plan: Plan) -> dict[str, float]:
        """What a `Runner` must know without asking, so it goes with each reply."""
        start = self._runner.seconds_to_start(plan, [])
        build = self._runner.seconds_to_start(plan, [{"": "never built"}]) - start
        return {"capacity": self._runner.capacity(plan), "start": start, "build": build}


def _read_plan(file: Path) -> Plan:
    plan: Plan = pickle.loads(file.read_bytes())
    file.unlink()
    return plan
