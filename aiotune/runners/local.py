"""Measures on this machine: builds on every core, then timing alone."""

import contextlib
import dataclasses
import os
import statistics
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import anyio

from aiotune import machine
from aiotune.errors import InputError
from aiotune.jsonvalue import Config, canonical
from aiotune.process.child import Child
from aiotune.process.launch import Launch
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.setting import Setting
from aiotune.runners import keepsakes
from aiotune.runners.artifacts import Shelf, Workspace
from aiotune.runners.builds import Builds, Built
from aiotune.runners.cpu_lock import LOCK_FOLDER_VARIABLE, CpuLock
from aiotune.runners.runner import BaselineFailed, Policy, Sample
from aiotune.runners.step import Bill, open_parcel, take_step
from aiotune.tasks.task import Plan
from aiotune.trial import Failure, Status, Trial
from aiotune.worker.sampling import Allowance

T = TypeVar("T")

_MAX_TIMINGS_PER_WORKER = 2000
_MAX_BUILD_ROUNDS = 4
_GROUP_SECONDS = 1.0
_SUSPICIOUS_TWINS = 8
_GUESSED_SECONDS = 0.3


@dataclass
class _TaskState:
    folder: str
    shelf: Shelf
    opening: anyio.Lock = field(default_factory=anyio.Lock)
    ready: "weakref.WeakSet[Child]" = field(default_factory=weakref.WeakSet)
    kinds: Any = None
    """What the bench told the builder."""
    by_binary: dict[str, Trial] = field(default_factory=dict)
    twins: int = 0
    worked: int = 0
    build_seconds: float = 0.0
    open_seconds: float = _GUESSED_SECONDS
    calibrate_seconds: float = 0.0


class LocalRunner:
    def __init__(
        self, device: str, workers: int, scratch: Path, locks: Path, memory_limit: int | None
    ) -> None:
        def pool(size: int, environment: Mapping[str, str], calls: int | None = None) -> Pool:
            share = machine.usable_memory() // min(size + 1, 8)
            return Pool(size, Launch(scratch, environment, memory_limit or share), calls)

        self.device = device
        self.workers = workers
        self._cpu = CpuLock(locks)
        self._workspace = Workspace(scratch)
        temporary = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(scratch))
        self._builds = Builds(pool(workers, ONE_THREAD | temporary), self._workspace)
        # A candidate that tunes something itself must not wait for the lock that we hold for it.
        nested = {LOCK_FOLDER_VARIABLE: str(scratch)}
        self._timer = pool(1, nested, _MAX_TIMINGS_PER_WORKER)
        self._evaluators = pool(workers, nested)
        self.pools = (self._builds.pool, self._timer, self._evaluators)
        self._states: weakref.WeakKeyDictionary[Plan, _TaskState] = weakref.WeakKeyDictionary()
        self._veterans: weakref.WeakSet[Child] = weakref.WeakSet()
        """Workers that have run a candidate."""

    def capacity(self, plan: Plan) -> int:
        """Several rounds of builds per group keep the cores busy, but delay results."""
        if plan.builder is None:
            return 1 if plan.alone else self.workers
        state = self._state(plan)
        earned = 1 + state.worked // (2 * self.workers)
        affordable = int(_GROUP_SECONDS / max(state.build_seconds, 1e-3))
        return self.workers * max(1, min(earned, affordable, _MAX_BUILD_ROUNDS))

    def memory_limit(self, plan: Plan) -> int:
        return self._pool(plan).launch.memory_limit

    def beside_builds(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        return self._cpu.hold(notify, alone=False)

    def adopt(self, setting: Setting) -> None:
        for pool in self.pools:
            pool.adopt(setting)

    async def warm(self, plans: Sequence[Plan]) -> None:
        await self._timer.warm(sum(plan.alone for plan in plans))
        await self._evaluators.warm(2 * sum(not plan.alone for plan in plans))
        await self._builds.pool.warm(2 * sum(plan.builder is not None for plan in plans))

    async def measure(self, plan: Plan, config: Config, policy: Policy) -> Trial:
        bill = Bill()
        try:
            if plan.builder is None:
                async with self._cpu.hold(policy.notify, alone=plan.alone):
                    trial = await self._run(plan, config, None, policy, bill)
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
        each = 0 if plan.builder is None else state.build_seconds or _GUESSED_SECONDS
        return state.open_seconds + state.calibrate_seconds + missing * each / self.workers

    async def resample(
        self, plan: Plan, configs: Sequence[Config], policy: Policy, *, fresh: bool = False
    ) -> list[Sample]:
        artifacts = await self._fetch_all(plan, configs, policy)
        samples: list[Sample] = []
        async with self._cpu.hold(policy.notify, alone=True):
            for config in configs:
                artifact = artifacts[canonical(config)]
                try:
                    if isinstance(artifact, Failure):
                        raise artifact
                    samples.append(await self._resample(plan, config, artifact, policy, fresh))
                    fresh = False
                except Failure as failure:
                    samples.append(failure.as_trial(config))
        return samples

    async def idle(self, under_way: int) -> None:
        pass

    async def command_to_repeat(self, plan: Plan, trial: Trial, policy: Policy) -> str:
        folder = await anyio.to_thread.run_sync(keepsakes.new_folder, plan)
        if plan.builder is None or trial.status is not Status.BUILD_ERROR or not plan.shell_build:
            return await anyio.to_thread.run_sync(keepsakes.save_case, plan, trial.config, folder)
        await self._learn_kinds(plan, policy)
        async with self._builds.pool.lease() as child:
            arguments = trial.config, self._state(plan).kinds, str(folder)
            return str(await child.call(plan.builder, "command_to_repeat", *arguments))

    def _pool(self, plan: Plan) -> Pool:
        return self._timer if plan.alone else self._evaluators

    def _state(self, plan: Plan) -> _TaskState:
        if plan not in self._states:
            folder = self._workspace.new_folder()
            self._states[plan] = _TaskState(folder, Shelf(self._workspace))
            weakref.finalize(plan, self._workspace.discard, folder)
        return self._states[plan]

    async def _build_and_run(self, plan: Plan, config: Config, policy: Policy, bill: Bill) -> Trial:
        state = self._state(plan)
        async with self.beside_builds(policy.notify):
            await self._learn_kinds(plan, policy)
            built = await self._build(plan, config, policy, bill)
        trial = None
        try:
            async with self._cpu.hold(policy.notify, alone=True):
                if plan.by_binary and (twin := state.by_binary.get(built.digest)):
                    state.twins += 1
                    if state.twins == _SUSPICIOUS_TWINS and len(state.by_binary) == 1:
                        policy.notify(
                            f"{plan.name}: every config so far builds to the same binary. Check "
                            f"that the source uses the knobs {', '.join(config)}."
                        )
                    return dataclasses.replace(twin, config=config, samples=0)
                trial = await self._run(plan, config, built.artifact, policy, bill)
        finally:
            if trial is None or trial.cost is None or state.shelf.get(canonical(config)):
                self._workspace.discard(os.path.dirname(built.artifact))
            elif canonical(config) == canonical(plan.default):
                state.shelf.pin(canonical(config), built.artifact)
            else:
                state.shelf.offer(canonical(config), built.artifact, trial.cost)
        state.by_binary[built.digest] = trial
        state.worked += trial.status is Status.OK
        return trial

    async def _build(self, plan: Plan, config: Config, policy: Policy, bill: Bill) -> Built:
        state = self._state(plan)
        built = await self._builds.build(plan, config, state.kinds, state.folder, policy, bill)
        state.build_seconds += 0.3 * (bill.seconds * self.workers - state.build_seconds)
        return built

    async def _fetch(self, plan: Plan, config: Config, policy: Policy) -> str | None:
        """A config's library, built if need be, and kept from now on."""
        if plan.builder is None:
            return None
        shelf, key = self._state(plan).shelf, canonical(config)
        artifact = shelf.get(key) or (await self._build(plan, config, policy, Bill())).artifact
        shelf.pin(key, artifact)
        return artifact

    async def _fetch_all(
        self, plan: Plan, configs: Sequence[Config], policy: Policy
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
                await stack.enter_async_context(self.beside_builds(policy.notify))
                await self._learn_kinds(plan, policy)
            builds = await stack.enter_async_context(anyio.create_task_group())
            for key in wanted:
                builds.start_soon(fetch, key)
        return found

    async def _learn_kinds(self, plan: Plan, policy: Policy) -> None:
        """Arguments may be made in the run worker, so a builder has to wait for that."""
        state = self._state(plan)
        if state.kinds is None:
            async with state.opening:
                if state.kinds is None:
                    await self._in_worker(plan, lambda child: self._open(plan, child, policy))

    async def _run(
        self, plan: Plan, config: Config, artifact: str | None, policy: Policy, bill: Bill
    ) -> Trial:
        async def measure(child: Child) -> Any:
            await self._prepare(plan, child, policy)
            arguments = (
                config,
                artifact,
                Allowance(policy.timing, policy.best(), policy.run_timeout),
            )
            with bill.share_of(self._pool(plan)):
                return await self._step(plan, child, "measure", arguments, policy)

        try:
            reply = await self._in_worker(plan, measure)
        except Failure as failure:
            return failure.as_trial(config)
        samples = reply["samples"]
        cost = statistics.median(samples)
        return Trial(
            config, Status.OK, cost, None, len(samples), reply["checked"], 0.0, reply["metrics"]
        )

    async def _resample(
        self, plan: Plan, config: Config, artifact: str | None, policy: Policy, fresh: bool
    ) -> float:
        async def sample(child: Child) -> float:
            await self._prepare(plan, child, policy)
            arguments = config, artifact, policy.timing
            while True:  # Some steps only load or check it, under a timeout of their own.
                reply = await self._step(plan, child, "resample", arguments, policy)
                if reply["samples"]:
                    return float(reply["samples"][0])

        return await self._in_worker(plan, sample, fresh=fresh)

    async def _in_worker(
        self, plan: Plan, work: Callable[[Child], Awaitable[T]], *, fresh: bool = False
    ) -> T:
        """An earlier candidate may have damaged a worker, so only a fresh one's failure stands."""
        async with self._pool(plan).lease(fresh=fresh) as child:
            used = child in self._veterans
            try:
                return await work(child)
            except (Failure, BaselineFailed, InputError) as error:
                if not used or (isinstance(error, Failure) and error.status is Status.INVALID):
                    raise
                child.kill()
        return await self._in_worker(plan, work, fresh=True)

    async def _step(
        self, plan: Plan, child: Child, method: str, arguments: Sequence[Any], policy: Policy
    ) -> Any:
        self._veterans.add(child)
        before = child.offspring
        try:
            return await take_step(child, plan.bench, method, arguments, "run", policy)
        finally:
            # What it left running would disturb later timings, and only goes with its worker.
            child.tainted |= not child.offspring <= before

    async def _prepare(self, plan: Plan, child: Child, policy: Policy) -> None:
        """Bring a worker to where it can measure this task. No candidate's timeout counts this."""
        state = self._state(plan)
        if child in state.ready:
            return
        if not child.holds(plan.bench):
            await self._open(plan, child, policy)
        if plan.baseline is not None:
            try:
                arguments = plan.baseline, await self._fetch(plan, plan.baseline, policy)
                start = time.perf_counter()
                await self._step(plan, child, "calibrate", arguments, policy)
                state.calibrate_seconds = time.perf_counter() - start
            except Failure as failure:
                raise BaselineFailed(failure.as_trial(plan.baseline)) from None
        state.ready.add(child)

    async def _open(self, plan: Plan, child: Child, policy: Policy) -> None:
        doing = "loading the task, making args and running reference"
        state, start = self._state(plan), time.perf_counter()
        state.kinds = await open_parcel(child, plan.name, plan.bench, doing, policy)
        state.open_seconds = time.perf_counter() - start
