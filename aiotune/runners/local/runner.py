"""`LocalRunner`: measures candidates on this machine.

A candidate is built in a `BuildPool`, on every core and under the shared CPU lock. It then waits
for a `DeviceSlot` (the CPU to itself, or a GPU), where a `MeasureSession` checks and times it in a
run worker. Builds stay in an `ArtifactCache`, for the race, and for other workloads and configs.
"""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path

import anyio

from aiotune.core import machine
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Failure, Status, Trial
from aiotune.process.child import WorkerSpec
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.offload import offload
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.rwlock import LOCK_FOLDER_VARIABLE, FileRWLock
from aiotune.process.scratch import SCRATCH_VARIABLE
from aiotune.process.supervisor import UNLIMITED, CpuQuota
from aiotune.runners.local.around import AroundSlot
from aiotune.runners.local.audit import Audit, AuditHistory
from aiotune.runners.local.builds import (
    ArtifactCache,
    Build,
    BuildPool,
    BuildRequest,
    Built,
    Finalists,
    Workspace,
)
from aiotune.runners.local.device_slots import DeviceSlot, DeviceSlots
from aiotune.runners.local.measure_session import GUESSED_SECONDS, MeasureSession
from aiotune.runners.local.reproducers import reproducer_folder, save_reproducer
from aiotune.runners.local.step import WorkerTime
from aiotune.runners.local.task_resources import SharedBuilds, TaskResources
from aiotune.runners.protocol import BaselineFailed, MeasureOptions
from aiotune.tasks.task import Plan

_MAX_TIMINGS_PER_WORKER = 2000  # Then it is replaced, which bounds what candidates can leak in it.
_MAX_BUILD_ROUNDS, _BATCH_SECONDS = 4, 1.0
"""A batch has at most this many builds for each worker, and about this much build time."""
_BUILD_SMOOTHING = 0.3  # The latest build's weight in the moving average of build times.
_MAX_TRIALS_PER_BUILD = 4  # A batch grows at most so many times, as its trials need no builds.
_HIT_SMOOTHING = 0.1  # The latest trial's weight in the share of trials that need a build.
_MAX_PAYLOAD_BYTES = 1 << 30  # Of the harnesses in one worker; or a quarter of its limit, if less.
_PLANS_AT_ONCE = 32  # Setting so many up holds the event loop for about a millisecond.
_DUPLICATES_TO_WARN = 8
_MAX_GPU_BUILDS = 8  # At once, if each building worker holds a context, and its memory.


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
            payloads = min(_MAX_PAYLOAD_BYTES, memory // 4)
            return Pool(size, WorkerSpec(scratch, environment, memory, quota, payloads), calls)

        self.device = device
        self.workers = workers
        self._cpu = FileRWLock(locks)
        self._workspace = Workspace(scratch)
        temporary = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(scratch))
        # PoCL hands machine code from build to run workers through its cache.
        cache = {"POCL_CACHE_DIR": str(scratch / "pocl"), "POCL_KERNEL_CACHE": "1"}
        self._builds = BuildPool(pool(workers, ONE_THREAD | temporary | cache), self._workspace)
        # A candidate that tunes something itself must not wait for the lock that we hold for it.
        nested = dict.fromkeys((LOCK_FOLDER_VARIABLE, SCRATCH_VARIABLE), str(scratch))
        timing_pool = pool(1, nested, _MAX_TIMINGS_PER_WORKER)
        self._exclusive_slot = DeviceSlot(timing_pool, self._cpu, alone=True)
        self._parallel_slot = DeviceSlot(pool(workers, nested), self._cpu, alone=False)
        self._device_slots = DeviceSlots(
            lambda variables: pool(1, nested | cache | dict(variables), _MAX_TIMINGS_PER_WORKER),
            self._cpu,
            locks,
        )
        # A server that a set-up starts is no candidate, so `memory_limit` does not hold for it.
        holders = Pool(1, WorkerSpec(scratch, nested, machine.usable_memory(), quota))
        self._around_slot = AroundSlot(holders, locks)
        self._tasks: weakref.WeakKeyDictionary[Plan, TaskResources] = weakref.WeakKeyDictionary()
        self._shared_builds = weakref.WeakValueDictionary[str, SharedBuilds]()
        self._histories = weakref.WeakValueDictionary[str, AuditHistory]()  # By a task's name.
        self._searches: set[anyio.Event] = set()  # Each is set when a `shared_cpu` block ends.

    @property
    def pools(self) -> list[Pool]:
        cpu_pools = [self._builds.pool, self._exclusive_slot.pool, self._parallel_slot.pool]
        return [*cpu_pools, *self._device_slots.pools, self._around_slot.pool]

    def capacity(self, plan: Plan) -> int:
        """More rounds of builds in a batch keep the cores busy, but delay the results."""
        if plan.builder is None:
            return 1 if plan.around else sum(slot.pool.size for slot in self._slots(plan))
        task = self._resources(plan)
        builds = task.builds
        ramp_up = 1 + builds.successes // (2 * self.workers)
        affordable = int(_BATCH_SECONDS / max(builds.seconds, 1e-3))
        timed_meanwhile = sum(slot.device is not None for slot in task.sessions)
        batch = self.workers * max(1, min(ramp_up, affordable, _MAX_BUILD_ROUNDS))
        # Trials of other workloads fill the batch up, until enough of it needs building.
        filled = int(batch / max(builds.built_share, 1 / _MAX_TRIALS_PER_BUILD))
        return max(batch, min(filled, len(builds.artifacts.plans))) + timed_meanwhile

    def memory_limit(self, plan: Plan) -> int:
        slot = self._exclusive_slot if plan.alone or plan.device else self._parallel_slot
        return slot.pool.spec.memory_limit

    @contextlib.asynccontextmanager
    async def shared_cpu(self, notify: Callable[[str], None]) -> AsyncIterator[None]:
        async with self._cpu.hold(notify, exclusive=False):
            self._searches.add(ended := anyio.Event())
            try:
                yield
            finally:
                self._searches.remove(ended)
                ended.set()

    def set_environment(self, environment: WorkerEnvironment) -> None:
        # A library or a variable may have changed, so later plans share nothing with earlier ones.
        self._shared_builds.clear()
        self._histories.clear()
        self._device_slots.environment = environment
        for pool in self.pools:
            pool.set_environment(environment)

    async def warm(self, plans: Sequence[Plan]) -> None:
        slots: dict[DeviceSlot, MeasureSession] = {}
        for count, plan in enumerate(plans, 1):  # Each must be known, for builds to be kept for it.
            slots |= self._resources(plan).sessions
            if count % _PLANS_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
        for slot in slots:
            await slot.pool.warm(2 * len(plans))
        await self._around_slot.pool.warm(sum(plan.around is not None for plan in plans))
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
        missing = sum(not task.has_built(plan, config) for config in configs)
        per_build = 0 if plan.builder is None else task.builds.seconds or GUESSED_SECONDS
        return task.first_session.start_seconds + missing * per_build / self.workers

    async def resample(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions, *, fresh: bool = False
    ) -> list[Trial]:
        task = self._resources(plan)
        session = task.first_session
        samples: list[Trial] = []
        async with (
            self._artifacts(plan, configs, options) as artifacts,
            task.first_slot.hold(options.notify),
            session.holding_around(options),
        ):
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
        task, candidates = self._resources(plan), []
        session = task.first_session
        async with self._artifacts(plan, configs, options) as artifacts:
            for config in configs:
                if isinstance(artifact := artifacts[canonical(config)], Failure):
                    return 0
                candidates.append((config, artifact))
            async with task.first_slot.hold(options.notify), session.holding_around(options):
                return await session.count_agreeing(candidates, options)

    async def verify_repeatedly(
        self, plan: Plan, config: Config, options: MeasureOptions
    ) -> Trial | None:
        task = self._resources(plan)
        async with (
            self._artifacts(plan, [config], options) as artifacts,
            task.first_slot.hold(options.notify),
            task.first_session.holding_around(options),
        ):
            try:
                if isinstance(artifact := artifacts[canonical(config)], Failure):
                    raise artifact
                passed = await task.first_session.verify_repeatedly(config, artifact, options)
            except Failure as failure:
                return failure.as_trial(config)
        return passed if passed.warning else None

    async def idle(self, under_way: int) -> None:
        pass

    async def command_to_repeat(
        self, plan: Plan, trial: Trial, options: MeasureOptions
    ) -> str | None:
        if plan.around and trial.status is not Status.BUILD_ERROR:
            return None  # The candidate would run with nothing set up.
        folder = await offload(reproducer_folder, plan)
        if plan.builder is None or trial.status is not Status.BUILD_ERROR or not plan.shell_build:
            return await offload(save_reproducer, plan, trial.config, folder)
        task = self._resources(plan)
        async with task.ready_to_build(options), self._builds.pool.lease() as child:
            builder = task.builds.builders[plan.build_key]
            arguments = trial.config, task.first_session.arg_types, str(folder)
            return str(await child.call(builder, "command_to_repeat", *arguments))

    def _slots(self, plan: Plan) -> list[DeviceSlot]:
        cpu_slot = self._exclusive_slot if plan.alone else self._parallel_slot
        return self._device_slots.slots(plan) or [cpu_slot]

    def _resources(self, plan: Plan) -> TaskResources:
        if plan not in self._tasks:
            history = self._histories.setdefault(plan.name, AuditHistory())
            history.workloads += 1
            builds = self._builds_for(plan)
            shared = self._baseline, builds.in_workers, self._around_slot
            sessions = {
                slot: MeasureSession(plan, slot.pool, Audit(plan.origin, history), *shared)
                for slot in self._slots(plan)
            }
            free_slots = anyio.Semaphore(len(sessions), fast_acquire=True)
            finalists = Finalists(builds.artifacts)
            self._tasks[plan] = TaskResources(builds, finalists, sessions, free_slots)
        return self._tasks[plan]

    def _builds_for(self, plan: Plan) -> SharedBuilds:
        key = plan.compile_key or plan.build_key
        if key is None or (builds := self._shared_builds.get(key)) is None:
            # A JIT, whose plan has no `build_key`, launches on the device as it compiles.
            opens_device = any(key is None or device.api == "opencl" for device in plan.devices)
            opens_device &= not plan.builds_without_device
            max_builds = _MAX_GPU_BUILDS if opens_device and not plan.alone else sys.maxsize
            limit = anyio.Semaphore(max_builds, fast_acquire=True)
            builds = SharedBuilds(ArtifactCache(self._workspace), limit)
            if key is not None:
                self._shared_builds[key] = builds
        builds.artifacts.plans.add(plan)
        if plan.builder is not None:
            builds.builders.setdefault(plan.build_key, plan.builder)
        return builds

    async def _build_and_run(
        self, plan: Plan, config: Config, options: MeasureOptions, worker_time: WorkerTime
    ) -> Trial:
        task = self._resources(plan)
        builds = task.builds
        with contextlib.ExitStack() as stack:
            async with task.ready_to_build(options):
                build = await self._acquire(plan, config, options, worker_time, remember=True)
                stack.callback(builds.artifacts.release, build)
                builds.built_share += _HIT_SMOOTHING * (
                    bool(worker_time.seconds) - builds.built_share
                )
                # To queue for the CPU now would hold up the builds that the search has yet to add.
                for ended in list(self._searches if plan.alone else ()):
                    await ended.wait()
            if canonical(config) == canonical(plan.default):
                task.finalists.pin(build)  # Others are checked against it, and it is raced.
            async with task.least_loaded_session(options) as session:
                if plan.by_binary and (original := task.by_binary.get(build.digest)):
                    task.duplicate_binaries += 1
                    if task.duplicate_binaries == _DUPLICATES_TO_WARN and len(task.by_binary) == 1:
                        options.notify(
                            f"{plan.name}: every config so far builds to the same binary. Check "
                            f"that the task uses the knobs {', '.join(config)}."
                        )
                    return dataclasses.replace(original, config=config, samples=0)
                trial = await session.measure(config, build.artifact, options, worker_time)
            if trial.cost is not None:
                task.finalists.offer(build, trial.cost)
        task.by_binary[build.digest] = trial
        builds.successes += trial.status is Status.OK
        return trial

    async def _acquire(
        self,
        plan: Plan,
        config: Config,
        options: MeasureOptions,
        worker_time: WorkerTime,
        *,
        remember: bool = False,
    ) -> Build:
        """A config's build, which is made if need be. The caller releases it.

        Only a trial's failure is one to `remember`: a finalist has built before, and may again.
        """
        task = self._resources(plan)
        builds, build_id = task.builds, task.build_id(plan, config)

        async def make(other: Build | None) -> Built:
            compiled = (other.artifact,) if other else ()
            parent = builds.artifacts.folder(build_id.binding)
            request = BuildRequest(config, task.first_session.arg_types, parent, compiled)
            arguments = plan.name, builds.builders[plan.build_key], request, options, worker_time
            try:
                async with builds.limit:
                    built = await self._builds.build(*arguments)
            except Failure as failure:
                if remember:
                    builds.artifacts.remember(plan, build_id.binding, config, failure)
                raise
            seconds = worker_time.seconds * self.workers
            builds.seconds += _BUILD_SMOOTHING * (seconds - builds.seconds)
            return built

        return await builds.artifacts.acquire(plan, build_id.binding, config, make)

    async def _baseline(self, plan: Plan, options: MeasureOptions) -> str | None:
        """The path of the library that others are checked against. The caller holds a slot."""
        if plan.builder is None or plan.baseline is None:
            return None
        if (task := self._resources(plan)).baseline is None:
            task.baseline = await self._acquire(plan, plan.baseline, options, WorkerTime())
        return task.baseline.artifact

    @contextlib.asynccontextmanager
    async def _artifacts(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions
    ) -> AsyncIterator[dict[str, str | Failure | None]]:
        """The path of each config's library, or why it failed. They are built side by side."""
        wanted = {canonical(config): config for config in configs}
        found: dict[str, str | Failure | None] = dict.fromkeys(wanted)
        task = self._resources(plan)

        def use(key: str, build: Build) -> None:
            stack.callback(task.builds.artifacts.release, build)
            task.finalists.pin(build)
            found[key] = build.artifact

        async def fetch(key: str) -> None:
            try:
                use(key, await self._acquire(plan, wanted[key], options, WorkerTime()))
            except Failure as failure:
                found[key] = failure

        with contextlib.ExitStack() as stack:
            missing = []
            for key, config in wanted.items() if plan.builder is not None else ():
                if build := task.builds.artifacts.acquire_built(task.build_id(plan, config)):
                    use(key, build)
                else:
                    missing.append(key)
            if missing:
                async with task.ready_to_build(options), anyio.create_task_group() as builds:
                    for key in missing:
                        builds.start_soon(fetch, key)
            yield found
