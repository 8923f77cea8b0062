"""Measures on this machine: builds on every core, then timing alone."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from aiotune import machine
from aiotune.jsonvalue import Config, canonical
from aiotune.process.launch import Launch
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.setting import Setting
from aiotune.process.share import ALL, Share
from aiotune.runners import keepsakes
from aiotune.runners.artifacts import Shelf, Workspace
from aiotune.runners.builds import Builds, Built
from aiotune.runners.cpu_lock import LOCK_FOLDER_VARIABLE, CpuLock
from aiotune.runners.rig import GUESSED_SECONDS, Rig
from aiotune.runners.runner import BaselineFailed, Policy, Sample
from aiotune.runners.step import Bill
from aiotune.tasks.task import Plan
from aiotune.trial import Failure, Status, Trial

_MAX_TIMINGS_PER_WORKER = 2000
_MAX_BUILD_ROUNDS = 4
_GROUP_SECONDS = 1.0
_SUSPICIOUS_TWINS = 8


@dataclass
class _TaskState:
    folder: str
    shelf: Shelf
    rig: Rig
    by_binary: dict[str, Trial] = field(default_factory=dict)
    twins: int = 0
    worked: int = 0
    build_seconds: float = 0.0


class LocalRunner:
    def __init__(
        self,
        device: str,
        workers: int,
        scratch: Path,
        locks: Path,
        memory_limit: int | None,
        share: Share = ALL,
    ) -> None:
        def pool(size: int, environment: Mapping[str, str], calls: int | None = None) -> Pool:
            memory = memory_limit or machine.usable_memory() // min(size + 1, 8)
            return Pool(size, Launch(scratch, environment, memory, share), calls)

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
        each = 0 if plan.builder is None else state.build_seconds or GUESSED_SECONDS
        return state.rig.start_seconds + missing * each / self.workers

    async def resample(
        self, plan: Plan, configs: Sequence[Config], policy: Policy, *, fresh: bool = False
    ) -> list[Sample]:
        artifacts = await self._fetch_all(plan, configs, policy)
        rig = self._state(plan).rig
        samples: list[Sample] = []
        async with self._cpu.hold(policy.notify, alone=True):
            for config in configs:
                artifact = artifacts[canonical(config)]
                try:
                    if isinstance(artifact, Failure):
                        raise artifact
                    samples.append(await rig.resample(config, artifact, policy, fresh=fresh))
                    fresh = False
                except Failure as failure:
                    samples.append(failure.as_trial(config))
        return samples

    async def scrutinise(self, plan: Plan, config: Config, policy: Policy) -> Trial | None:
        async with self._cpu.hold(policy.notify, alone=True):
            try:
                artifact = await self._fetch(plan, config, policy)
                await self._state(plan).rig.scrutinise(config, artifact, policy)
            except Failure as failure:
                return failure.as_trial(config)
        return None

    async def idle(self, under_way: int) -> None:
        pass

    async def command_to_repeat(self, plan: Plan, trial: Trial, policy: Policy) -> str:
        folder = await anyio.to_thread.run_sync(keepsakes.new_folder, plan)
        if plan.builder is None or trial.status is not Status.BUILD_ERROR or not plan.shell_build:
            return await anyio.to_thread.run_sync(keepsakes.save_case, plan, trial.config, folder)
        await self._state(plan).rig.learn_kinds(policy)
        async with self._builds.pool.lease() as child:
            arguments = trial.config, self._state(plan).rig.kinds, str(folder)
            return str(await child.call(plan.builder, "command_to_repeat", *arguments))

    def _pool(self, plan: Plan) -> Pool:
        return self._timer if plan.alone else self._evaluators

    def _state(self, plan: Plan) -> _TaskState:
        if plan not in self._states:
            folder = self._workspace.new_folder()
            self._states[plan] = _TaskState(
                folder, Shelf(self._workspace), Rig(plan, self._pool(plan), self._fetch)
            )
            weakref.finalize(plan, self._workspace.discard, folder)
        return self._states[plan]

    async def _build_and_run(self, plan: Plan, config: Config, policy: Policy, bill: Bill) -> Trial:
        state = self._state(plan)
        async with self.beside_builds(policy.notify):
            await self._state(plan).rig.learn_kinds(policy)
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
        built = await self._builds.build(plan, config, state.rig.kinds, state.folder, policy, bill)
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
                await self._state(plan).rig.learn_kinds(policy)
            builds = await stack.enter_async_context(anyio.create_task_group())
            for key in wanted:
                builds.start_soon(fetch, key)
        return found

    async def _run(
        self, plan: Plan, config: Config, artifact: str | None, policy: Policy, bill: Bill
    ) -> Trial:
        try:
            return await self._state(plan).rig.measure(config, artifact, policy, bill)
        except Failure as failure:
            return failure.as_trial(config)
