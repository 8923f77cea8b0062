"""`LocalRunner`: measures candidates on this machine.

A candidate is built in a `BuildPool`, on every core and under the shared CPU lock. It then waits
for a `DeviceSlot` (the CPU to itself, or a GPU), where a `MeasureSession` checks and times it in a
run worker. The best builds stay in an `ArtifactCache`, for the race.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import re
import shutil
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
from aiotune.measure import reproduce
from aiotune.process.child import WorkerSpec
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.offload import offload
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.rwlock import LOCK_FOLDER_VARIABLE, FileRWLock
from aiotune.process.supervisor import UNLIMITED, CpuQuota
from aiotune.runners.local.builds import ArtifactCache, BuildPool, Workspace
from aiotune.runners.local.device_slots import DeviceSlot, DeviceSlots
from aiotune.runners.local.measure_session import GUESSED_SECONDS, MeasureSession
from aiotune.runners.local.step import WorkerTime
from aiotune.runners.protocol import BaselineFailed, MeasureOptions
from aiotune.tasks.task import Plan

_MAX_TIMINGS_PER_WORKER = 2000  # Then it is replaced, which bounds what candidates can leak in it.
_MAX_BUILD_ROUNDS, _BATCH_SECONDS = 4, 1.0
"""A batch has at most this many builds for each worker, and about this much build time."""
_BUILD_SMOOTHING = 0.3  # The latest build's weight in the moving average of build times.
_DUPLICATES_TO_WARN = 8
_MAX_OPENCL_BUILDS = 8  # At once, for a GPU: each building worker holds a context, and its memory.
_REPRODUCERS_KEPT = 20


@dataclass
class _TaskResources:
    """What the runner keeps for one task, for as long as its `Plan` lives."""

    folder: str
    artifacts: ArtifactCache
    sessions: dict[DeviceSlot, MeasureSession]
    free_slots: anyio.Semaphore
    build_limit: anyio.Semaphore
    load_lock: anyio.Lock = field(default_factory=anyio.Lock)
    by_binary: dict[str, Trial] = field(default_factory=dict)
    """The trial of each binary, by digest, so that identical binaries are timed once."""
    duplicate_binaries: int = 0
    successes: int = 0
    build_seconds: float = 0.0

    @property
    def first_slot(self) -> DeviceSlot:
        """Devices of one model differ a little, so all close comparisons use the first."""
        return next(iter(self.sessions))

    @property
    def first_session(self) -> MeasureSession:
        return self.sessions[self.first_slot]

    @contextlib.asynccontextmanager
    async def least_loaded_session(self, options: MeasureOptions) -> AsyncIterator[MeasureSession]:
        # With one slot, its lock is the only queue, which keeps a batch together.
        async with self.free_slots if len(self.sessions) > 1 else contextlib.nullcontext():
            slot = min(self.sessions, key=lambda slot: slot.load)
            async with slot.hold(options.notify):
                yield self.sessions[slot]

    async def load_arg_types(self, options: MeasureOptions) -> Any:
        if self.first_session.arg_types is None:
            async with self.load_lock:
                if self.first_session.arg_types is None:
                    async with self.first_slot.hold(options.notify, timing=False):
                        await self.first_session.load_arg_types(options)
        return self.first_session.arg_types


class LocalRunner:
    """Implements `runners.protocol.Runner`, which documents the methods."""

    def __init__(
        self,
        device: str,
        workers: int,
        scratch: Path,
        locks: Path,
        memory_limit: int | None,
        quota: CpuQuota = UNLIMITED,
    ) -> None:
        def pool(size: int, environment: Mapping[str, str], calls: int | None = None) -> Pool:
            # By default the workers and the host share memory evenly, but each may have an eighth.
            memory = memory_limit or machine.usable_memory() // min(size + 1, 8)
            return Pool(size, WorkerSpec(scratch, environment, memory, quota), calls)

        self.device = device
        self.workers = workers
        self._cpu = FileRWLock(locks)
        self._workspace = Workspace(scratch)
        temporary = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(scratch))
        # PoCL hands machine code from build to run workers through its cache.
        cache = {"POCL_CACHE_DIR": str(scratch / "pocl"), "POCL_KERNEL_CACHE": "1"}
        self._builds = BuildPool(pool(workers, ONE_THREAD | temporary | cache), self._workspace)
        # A candidate that tunes something itself must not wait for the lock that we hold for it.
        nested = {LOCK_FOLDER_VARIABLE: str(scratch)}
        timing_pool = pool(1, nested, _MAX_TIMINGS_PER_WORKER)
        self._exclusive_slot = DeviceSlot(timing_pool, self._cpu, alone=True)
        self._parallel_slot = DeviceSlot(pool(workers, nested), self._cpu, alone=False)
        self._device_slots = DeviceSlots(
            lambda variables: pool(1, nested | cache | dict(variables), _MAX_TIMINGS_PER_WORKER),
            self._cpu,
            locks,
        )
        self._tasks: weakref.WeakKeyDictionary[Plan, _TaskResources] = weakref.WeakKeyDictionary()

    @property
    def pools(self) -> list[Pool]:
        cpu_pools = [self._builds.pool, self._exclusive_slot.pool, self._parallel_slot.pool]
        return cpu_pools + self._device_slots.pools

    def capacity(self, plan: Plan) -> int:
        """More rounds of builds in a batch keep the cores busy, but delay the results."""
        if plan.builder is None:
            return sum(slot.pool.size for slot in self._slots(plan))
        task = self._resources(plan)
        ramp_up = 1 + task.successes // (2 * self.workers)
        affordable = int(_BATCH_SECONDS / max(task.build_seconds, 1e-3))
        timed_meanwhile = sum(slot.device is not None for slot in task.sessions)
        rounds = max(1, min(ramp_up, affordable, _MAX_BUILD_ROUNDS))
        return self.workers * rounds + timed_meanwhile

    def memory_limit(self, plan: Plan) -> int:
        slot = self._exclusive_slot if plan.alone or plan.device else self._parallel_slot
        return slot.pool.spec.memory_limit

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        return self._cpu.hold(notify, exclusive=False)

    def set_environment(self, environment: WorkerEnvironment) -> None:
        self._device_slots.environment = environment
        for pool in self.pools:
            pool.set_environment(environment)

    async def warm(self, plans: Sequence[Plan]) -> None:
        for slot in [slot for plan in plans for slot in self._slots(plan)]:
            await slot.pool.warm(2 * len(plans))
        await self._builds.pool.warm(2 * sum(plan.builder is not None for plan in plans))

    async def measure(self, plan: Plan, config: Config, options: MeasureOptions) -> Trial:
        worker_time = WorkerTime()
        try:
            if plan.builder is None:
                async with self._resources(plan).least_loaded_session(options) as session:
                    trial = await session.measure(config, None, options, worker_time)
            else:
                trial = await self._build_and_run(plan, config, options, worker_time)
        except Failure as failure:
            trial = failure.as_trial(config)
            if canonical(config) == canonical(plan.baseline):
                raise BaselineFailed(trial) from None
        return dataclasses.replace(trial, seconds=round(worker_time.seconds, 6))

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        task = self._resources(plan)
        missing = sum(task.artifacts.get(canonical(config)) is None for config in configs)
        per_build = 0 if plan.builder is None else task.build_seconds or GUESSED_SECONDS
        return task.first_session.start_seconds + missing * per_build / self.workers

    async def resample(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions, *, fresh: bool = False
    ) -> list[Trial]:
        artifacts = await self._artifacts(plan, configs, options)
        task = self._resources(plan)
        session = task.first_session
        samples: list[Trial] = []
        async with task.first_slot.hold(options.notify):
            for config in configs:
                artifact = artifacts[canonical(config)]
                try:
                    if isinstance(artifact, Failure):
                        raise artifact
                    samples.append(await session.resample(config, artifact, options, fresh=fresh))
                    fresh = False
                except Failure as failure:
                    samples.append(failure.as_trial(config))
        return samples

    async def judge(
        self, plan: Plan, trials: Sequence[Trial], options: MeasureOptions
    ) -> list[Trial]:
        task = self._resources(plan)
        async with task.first_slot.hold(options.notify, timing=False):
            return [await task.first_session.judge(trial, options) for trial in trials]

    async def count_agreeing(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions
    ) -> int:
        artifacts, task = await self._artifacts(plan, configs, options), self._resources(plan)
        candidates = []
        for config in configs:
            if isinstance(artifact := artifacts[canonical(config)], Failure):
                return 0
            candidates.append((config, artifact))
        async with task.first_slot.hold(options.notify):
            return await task.first_session.count_agreeing(candidates, options)

    async def verify_repeatedly(
        self, plan: Plan, config: Config, options: MeasureOptions
    ) -> Trial | None:
        task = self._resources(plan)
        async with task.first_slot.hold(options.notify):
            try:
                artifact = await self._artifact(plan, config, options)
                passed = await task.first_session.verify_repeatedly(config, artifact, options)
            except Failure as failure:
                return failure.as_trial(config)
        return passed if passed.warning else None

    async def idle(self, under_way: int) -> None:
        pass

    async def command_to_repeat(self, plan: Plan, trial: Trial, options: MeasureOptions) -> str:
        folder = await offload(_reproducer_folder, plan)
        if plan.builder is None or trial.status is not Status.BUILD_ERROR or not plan.shell_build:
            return await offload(_save_reproducer, plan, trial.config, folder)
        arguments = trial.config, await self._resources(plan).load_arg_types(options), str(folder)
        async with self._builds.pool.lease() as child:
            return str(await child.call(plan.builder, "command_to_repeat", *arguments))

    def _slots(self, plan: Plan) -> list[DeviceSlot]:
        cpu_slot = self._exclusive_slot if plan.alone else self._parallel_slot
        return self._device_slots.slots(plan) or [cpu_slot]

    def _resources(self, plan: Plan) -> _TaskResources:
        if plan not in self._tasks:
            folder = self._workspace.new_folder()
            sessions = {
                slot: MeasureSession(plan, slot.pool, self._artifact) for slot in self._slots(plan)
            }
            on_gpu = not plan.alone and any(device.api == "opencl" for device in plan.devices)
            max_builds = _MAX_OPENCL_BUILDS if on_gpu else sys.maxsize
            free_slots = anyio.Semaphore(len(sessions), fast_acquire=True)
            build_limit = anyio.Semaphore(max_builds, fast_acquire=True)
            artifacts = ArtifactCache(self._workspace)
            self._tasks[plan] = _TaskResources(folder, artifacts, sessions, free_slots, build_limit)
            weakref.finalize(plan, self._workspace.discard, folder)
        return self._tasks[plan]

    async def _build_and_run(
        self, plan: Plan, config: Config, options: MeasureOptions, worker_time: WorkerTime
    ) -> Trial:
        task = self._resources(plan)
        await task.load_arg_types(options)
        async with self.shared_cpu(options.notify):
            artifact, digest = await self._build(plan, config, options, worker_time)
        trial, key = None, canonical(config)
        if key == canonical(plan.default) and task.artifacts.get(key) is None:
            # Other candidates may be checked against its outputs, which would cost a second build.
            task.artifacts.pin(key, artifact)
        try:
            async with task.least_loaded_session(options) as session:
                if plan.by_binary and (original := task.by_binary.get(digest)):
                    task.duplicate_binaries += 1
                    if task.duplicate_binaries == _DUPLICATES_TO_WARN and len(task.by_binary) == 1:
                        options.notify(
                            f"{plan.name}: every config so far builds to the same binary. Check "
                            f"that the task uses the knobs {', '.join(config)}."
                        )
                    return dataclasses.replace(original, config=config, samples=0)
                trial = await session.measure(config, artifact, options, worker_time)
        finally:
            kept = task.artifacts.get(key)
            if kept is None and trial is not None and trial.cost is not None:
                task.artifacts.offer(key, artifact, trial.cost)
            elif kept != artifact:
                self._workspace.discard(os.path.dirname(artifact))
        task.by_binary[digest] = trial
        task.successes += trial.status is Status.OK
        return trial

    async def _build(
        self, plan: Plan, config: Config, options: MeasureOptions, worker_time: WorkerTime
    ) -> tuple[str, str]:
        task = self._resources(plan)
        async with task.build_limit:
            built = await self._builds.build(
                plan, config, task.first_session.arg_types, task.folder, options, worker_time
            )
        seconds = worker_time.seconds * self.workers
        task.build_seconds += _BUILD_SMOOTHING * (seconds - task.build_seconds)
        return built

    async def _artifact(self, plan: Plan, config: Config, options: MeasureOptions) -> str | None:
        """The path of a config's library, which is built if need be and then pinned."""
        if plan.builder is None:
            return None
        artifacts, key = self._resources(plan).artifacts, canonical(config)
        if not (artifact := artifacts.get(key)):
            artifact, _ = await self._build(plan, config, options, WorkerTime())
        artifacts.pin(key, artifact)
        return artifact

    async def _artifacts(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions
    ) -> dict[str, str | Failure | None]:
        """Each config's `_artifact`, or why it failed to build. They are built side by side."""
        wanted = {canonical(config): config for config in configs}
        found: dict[str, str | Failure | None] = {}

        async def fetch(key: str) -> None:
            try:
                found[key] = await self._artifact(plan, wanted[key], options)
            except Failure as failure:
                found[key] = failure

        task = self._resources(plan)
        async with contextlib.AsyncExitStack() as stack:
            if plan.builder is not None and not all(map(task.artifacts.get, wanted)):
                await task.load_arg_types(options)
                await stack.enter_async_context(self.shared_cpu(options.notify))
            builds = await stack.enter_async_context(anyio.create_task_group())
            for key in wanted:
                builds.start_soon(fetch, key)
        return found


def _reproducer_folder(plan: Plan) -> Path:
    """A folder that outlives the run, so that the command in an error message works."""
    parent = machine.user_folder() / "failures"
    version = hashlib.sha256(canonical(dict(plan.fingerprint)).encode()).hexdigest()[:6]
    folder = parent / f"{re.sub(r'[^A-Za-z0-9_]+', '_', plan.name)[:40]}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for old in sorted(parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_REPRODUCERS_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    return folder


def _save_reproducer(plan: Plan, config: Config, folder: Path) -> str:
    """Save a candidate, and return the command that runs it."""
    file = folder / "case.pickle"
    case = reproduce.Reproducer(plan.harness, plan.builder, plan.baseline, config)
    file.write_bytes(pickle.dumps(case))
    return machine.shell_line([sys.executable, "-m", reproduce.__name__, str(file)])
