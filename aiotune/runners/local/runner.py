"""Measures on this machine: builds on every core, then timing alone, or on each device."""

import contextlib
import dataclasses
import os
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Failure, Status, Trial
from aiotune.process.cpu_quota import ALL, CpuQuota
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.offload import offload
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.rwlock import LOCK_FOLDER_VARIABLE, FileRWLock
from aiotune.process.worker_spec import WorkerSpec
from aiotune.runners.local import reproducers
from aiotune.runners.local.builds import ArtifactCache, Builds, Built, Workspace
from aiotune.runners.local.device_slots import Devices, DeviceSlot
from aiotune.runners.local.measure_session import GUESSED_SECONDS, MeasureSession
from aiotune.runners.local.step import WorkerTime
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Sample
from aiotune.tasks.task import Plan

_MAX_TIMINGS_PER_WORKER = 2000
_MAX_BUILD_ROUNDS = 4
_GROUP_SECONDS = 1.0
_SUSPICIOUS_TWINS = 8
_MAX_OPENCL_BUILDS = 8
"""On a GPU, where each worker that builds holds a context, and memory with it."""


@dataclass
class _TaskState:
    folder: str
    shelf: ArtifactCache
    rigs: dict[DeviceSlot, MeasureSession]
    turns: anyio.Semaphore
    """One for each station."""
    builders: anyio.Semaphore
    opening: anyio.Lock = field(default_factory=anyio.Lock)
    by_binary: dict[str, Trial] = field(default_factory=dict)
    twins: int = 0
    worked: int = 0
    build_seconds: float = 0.0

    @property
    def station(self) -> DeviceSlot:
        """Like devices differ a little, so all that is compared closely runs on the first."""
        return next(iter(self.rigs))

    @property
    def rig(self) -> MeasureSession:
        return self.rigs[self.station]

    @contextlib.asynccontextmanager
    async def any_rig(self, policy: MeasureOptions) -> AsyncIterator[MeasureSession]:
        # With one station its lock is the only queue, which keeps a batch together.
        async with self.turns if len(self.rigs) > 1 else contextlib.nullcontext():
            station = min(self.rigs, key=lambda station: station.load)
            async with station.hold(policy.notify):
                yield self.rigs[station]

    async def learn_kinds(self, policy: MeasureOptions) -> Any:
        if self.rig.kinds is None:
            async with self.opening:
                if self.rig.kinds is None:
                    async with self.station.hold(policy.notify, timing=False):
                        await self.rig.learn_kinds(policy)
        return self.rig.kinds


class LocalRunner:
    def __init__(
        self,
        device: str,
        workers: int,
        scratch: Path,
        locks: Path,
        memory_limit: int | None,
        share: CpuQuota = ALL,
    ) -> None:
        def pool(size: int, environment: Mapping[str, str], calls: int | None = None) -> Pool:
            memory = memory_limit or machine.usable_memory() // min(size + 1, 8)
            return Pool(size, WorkerSpec(scratch, environment, memory, share), calls)

        self.device = device
        self.workers = workers
        self._cpu = FileRWLock(locks)
        self._workspace = Workspace(scratch)
        temporary = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(scratch))
        # PoCL hands machine code from build to run workers through its cache.
        cache = {"POCL_CACHE_DIR": str(scratch / "pocl"), "POCL_KERNEL_CACHE": "1"}
        self._builds = Builds(pool(workers, ONE_THREAD | temporary | cache), self._workspace)
        # A candidate that tunes something itself must not wait for the lock that we hold for it.
        nested = {LOCK_FOLDER_VARIABLE: str(scratch)}
        self._timer = DeviceSlot(pool(1, nested, _MAX_TIMINGS_PER_WORKER), self._cpu, alone=True)
        self._evaluators = DeviceSlot(pool(workers, nested), self._cpu, alone=False)
        self._devices = Devices(
            lambda own: pool(1, {**nested, **cache, **own}, _MAX_TIMINGS_PER_WORKER),
            self._cpu,
            locks,
        )
        self._states: weakref.WeakKeyDictionary[Plan, _TaskState] = weakref.WeakKeyDictionary()

    @property
    def pools(self) -> list[Pool]:
        return [self._builds.pool, self._timer.pool, self._evaluators.pool, *self._devices.pools]

    def capacity(self, plan: Plan) -> int:
        """Several rounds of builds per group keep the cores busy, but delay results."""
        if plan.builder is None:
            return sum(station.pool.size for station in self._stations(plan))
        state = self._state(plan)
        earned = 1 + state.worked // (2 * self.workers)
        affordable = int(_GROUP_SECONDS / max(state.build_seconds, 1e-3))
        timed_meanwhile = sum(station.device is not None for station in state.rigs)
        return self.workers * max(1, min(earned, affordable, _MAX_BUILD_ROUNDS)) + timed_meanwhile

    def memory_limit(self, plan: Plan) -> int:
        station = self._timer if plan.alone or plan.device else self._evaluators
        return station.pool.launch.memory_limit

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        return self._cpu.hold(notify, alone=False)

    def set_environment(self, setting: WorkerEnvironment) -> None:
        self._devices.setting = setting
        for pool in self.pools:
            pool.set_environment(setting)

    async def warm(self, plans: Sequence[Plan]) -> None:
        for station in [station for plan in plans for station in self._stations(plan)]:
            await station.pool.warm(2 * len(plans))
        await self._builds.pool.warm(2 * sum(plan.builder is not None for plan in plans))

    async def measure(self, plan: Plan, config: Config, policy: MeasureOptions) -> Trial:
        bill = WorkerTime()
        try:
            if plan.builder is None:
                async with self._state(plan).any_rig(policy) as rig:
                    trial = await _run(rig, config, None, policy, bill)
            else:
                trial = await self._build_and_run(plan, config, policy, bill)
        except Failure as failure:
            trial = failure.as_trial(config)
            if canonical(config) == canonical(plan.baseline):
                raise BaselineFailed(trial) from None
        return dataclasses.replace(trial, seconds=round(bill.seconds, 6))

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        state = self._state(plan)
        missing = sum(state.shelf.get(canonical(config)) is None for config in configs)
        each = 0 if plan.builder is None else state.build_seconds or GUESSED_SECONDS
        return state.rig.start_seconds + missing * each / self.workers

    async def resample(
        self, plan: Plan, configs: Sequence[Config], policy: MeasureOptions, *, fresh: bool = False
    ) -> list[Sample]:
        artifacts = await self._fetch_all(plan, configs, policy)
        state = self._state(plan)
        samples: list[Sample] = []
        async with state.station.hold(policy.notify):
            for config in configs:
                artifact = artifacts[canonical(config)]
                try:
                    if isinstance(artifact, Failure):
                        raise artifact
                    samples.append(await state.rig.resample(config, artifact, policy, fresh=fresh))
                    fresh = False
                except Failure as failure:
                    samples.append(failure.as_trial(config))
        return samples

    async def verify_repeatedly(
        self, plan: Plan, config: Config, policy: MeasureOptions
    ) -> Trial | None:
        state = self._state(plan)
        async with state.station.hold(policy.notify):
            try:
                artifact = await self._fetch(plan, config, policy)
                await state.rig.verify_repeatedly(config, artifact, policy)
            except Failure as failure:
                return failure.as_trial(config)
        return None

    async def idle(self, under_way: int) -> None:
        pass

    async def command_to_repeat(self, plan: Plan, trial: Trial, policy: MeasureOptions) -> str:
        folder = await offload(reproducers.new_folder, plan)
        if plan.builder is None or trial.status is not Status.BUILD_ERROR or not plan.shell_build:
            return await offload(reproducers.save_case, plan, trial.config, folder)
        arguments = trial.config, await self._state(plan).learn_kinds(policy), str(folder)
        async with self._builds.pool.lease() as child:
            return str(await child.call(plan.builder, "command_to_repeat", *arguments))

    def _stations(self, plan: Plan) -> list[DeviceSlot]:
        return self._devices.stations(plan) or [self._timer if plan.alone else self._evaluators]

    def _state(self, plan: Plan) -> _TaskState:
        if plan not in self._states:
            folder = self._workspace.new_folder()
            rigs = {
                one: MeasureSession(plan, one.pool, self._fetch) for one in self._stations(plan)
            }
            on_gpu = not plan.alone and any(device.api == "opencl" for device in plan.devices)
            limits = len(rigs), _MAX_OPENCL_BUILDS if on_gpu else sys.maxsize
            turns, builders = (anyio.Semaphore(limit, fast_acquire=True) for limit in limits)
            self._states[plan] = _TaskState(
                folder, ArtifactCache(self._workspace), rigs, turns, builders
            )
            weakref.finalize(plan, self._workspace.discard, folder)
        return self._states[plan]

    async def _build_and_run(
        self, plan: Plan, config: Config, policy: MeasureOptions, bill: WorkerTime
    ) -> Trial:
        state = self._state(plan)
        await state.learn_kinds(policy)
        async with self.shared_cpu(policy.notify):
            built = await self._build(plan, config, policy, bill)
        trial, key = None, canonical(config)
        if key == canonical(plan.default) and state.shelf.get(key) is None:
            state.shelf.pin(key, built.artifact)  # Now, or its outputs would cost a second build.
        try:
            async with state.any_rig(policy) as rig:
                if plan.by_binary and (twin := state.by_binary.get(built.digest)):
                    state.twins += 1
                    if state.twins == _SUSPICIOUS_TWINS and len(state.by_binary) == 1:
                        policy.notify(
                            f"{plan.name}: every config so far builds to the same binary. Check "
                            f"that the source uses the knobs {', '.join(config)}."
                        )
                    return dataclasses.replace(twin, config=config, samples=0)
                trial = await _run(rig, config, built.artifact, policy, bill)
        finally:
            kept = state.shelf.get(key)
            if kept is None and trial is not None and trial.cost is not None:
                state.shelf.offer(key, built.artifact, trial.cost)
            elif kept != built.artifact:
                self._workspace.discard(os.path.dirname(built.artifact))
        state.by_binary[built.digest] = trial
        state.worked += trial.status is Status.OK
        return trial

    async def _build(
        self, plan: Plan, config: Config, policy: MeasureOptions, bill: WorkerTime
    ) -> Built:
        state = self._state(plan)
        async with state.builders:
            built = await self._builds.build(
                plan, config, state.rig.kinds, state.folder, policy, bill
            )
        state.build_seconds += 0.3 * (bill.seconds * self.workers - state.build_seconds)
        return built

    async def _fetch(self, plan: Plan, config: Config, policy: MeasureOptions) -> str | None:
        """A config's library, built if need be, and kept from now on."""
        if plan.builder is None:
            return None
        shelf, key = self._state(plan).shelf, canonical(config)
        artifact = (
            shelf.get(key) or (await self._build(plan, config, policy, WorkerTime())).artifact
        )
        shelf.pin(key, artifact)
        return artifact

    async def _fetch_all(
        self, plan: Plan, configs: Sequence[Config], policy: MeasureOptions
    ) -> dict[str, str | Failure | None]:
        wanted = {canonical(config): config for config in configs}
        found: dict[str, str | Failure | None] = {}

        async def fetch(key: str) -> None:
            try:
                found[key] = await self._fetch(plan, wanted[key], policy)
            except Failure as failure:
                found[key] = failure

        async with contextlib.AsyncExitStack() as stack:
            if plan.builder is not None and not all(map(self._state(plan).shelf.get, wanted)):
                await self._state(plan).learn_kinds(policy)
                await stack.enter_async_context(self.shared_cpu(policy.notify))
            builds = await stack.enter_async_context(anyio.create_task_group())
            for key in wanted:
                builds.start_soon(fetch, key)
        return found


async def _run(
    rig: MeasureSession,
    config: Config,
    artifact: str | None,
    policy: MeasureOptions,
    bill: WorkerTime,
) -> Trial:
    try:
        return await rig.measure(config, artifact, policy, bill)
    except Failure as failure:
        return failure.as_trial(config)
