"""Measures on this machine: builds on every core, then timing alone."""

import dataclasses
import itertools
import statistics
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from aiotune.jsonvalue import Config, canonical
from aiotune.process.child import Child
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.setting import Setting
from aiotune.runners import keepsakes
from aiotune.runners.cpu_lock import LOCK_FOLDER_VARIABLE, CpuLock
from aiotune.runners.runner import BaselineFailed, Policy
from aiotune.runners.step import Bill, WorkerDied, open_parcel, take_step
from aiotune.tasks.task import Plan
from aiotune.trial import Failure, Status, Trial
from aiotune.worker.sampling import Allowance

_MAX_TIMINGS_PER_WORKER = 2000
_MAX_BUILD_ROUNDS = 4
_GROUP_SECONDS = 1.0
_SUSPICIOUS_TWINS = 8


@dataclass
class _TaskState:
    folder: Path
    opening: anyio.Lock = field(default_factory=anyio.Lock)
    ready: "weakref.WeakSet[Child]" = field(default_factory=weakref.WeakSet)
    kinds: Any = None
    """What the bench told the builder."""
    baseline_artifact: str | None = None
    by_binary: dict[str, Trial] = field(default_factory=dict)
    twins: int = 0
    worked: int = 0
    build_seconds: float = 0.0


class LocalRunner:
    def __init__(self, device: str, workers: int, scratch: Path, locks: Path) -> None:
        self.device = device
        self.workers = workers
        self._scratch = scratch
        self._cpu = CpuLock(locks)
        # A candidate that tunes something itself must not wait for the lock that we hold for it.
        nested = {LOCK_FOLDER_VARIABLE: str(scratch)}
        self._builders = Pool(workers, scratch, ONE_THREAD | {"TMPDIR": str(scratch)})
        self._timer = Pool(1, scratch, nested, max_calls=_MAX_TIMINGS_PER_WORKER)
        self._evaluators = Pool(workers, scratch, nested)
        self.pools = (self._builders, self._timer, self._evaluators)
        self._states: weakref.WeakKeyDictionary[Plan, _TaskState] = weakref.WeakKeyDictionary()
        self._veterans: weakref.WeakSet[Child] = weakref.WeakSet()
        """Workers that have run a candidate."""
        self._names = itertools.count()
        self._spent: list[str] = []
        """Folders for the next build to remove, which keeps file work off the event loop."""

    def capacity(self, plan: Plan) -> int:
        """Several rounds of builds per group keep the cores busy, but delay results."""
        if plan.builder is None:
            return 1 if plan.alone else self.workers
        state = self._state(plan)
        earned = 1 + state.worked // (2 * self.workers)
        affordable = int(_GROUP_SECONDS / max(state.build_seconds, 1e-3))
        return self.workers * max(1, min(earned, affordable, _MAX_BUILD_ROUNDS))

    def beside_builds(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        return self._cpu.hold(notify, alone=False)

    def adopt(self, setting: Setting) -> None:
        for pool in self.pools:
            pool.adopt(setting)

    async def warm(self, plans: Sequence[Plan]) -> None:
        await self._timer.warm(sum(plan.alone for plan in plans))
        await self._evaluators.warm(2 * sum(not plan.alone for plan in plans))
        await self._builders.warm(2 * sum(plan.builder is not None for plan in plans))

    async def measure(self, plan: Plan, config: Config, policy: Policy) -> Trial:
        bill = Bill()
        try:
            if plan.builder is None:
                async with self._cpu.hold(policy.notify, alone=plan.alone):
                    trial = await self._run(plan, config, None, policy, bill)
            else:
                trial = await self._build_and_run(plan, config, policy, bill)
        except Failure as failure:
            trial = Trial(config, failure.status, error=str(failure))
            if canonical(config) == canonical(plan.baseline):
                raise BaselineFailed(trial) from None
        return dataclasses.replace(trial, seconds=round(bill.seconds, 6))

    async def command_to_repeat(self, plan: Plan, trial: Trial, policy: Policy) -> str:
        folder = await anyio.to_thread.run_sync(keepsakes.new_folder, plan)
        if plan.builder is None or trial.status is not Status.BUILD_ERROR or not plan.shell_build:
            return await anyio.to_thread.run_sync(keepsakes.save_case, plan, trial.config, folder)
        await self._learn_kinds(plan, policy)
        async with self._builders.lease() as child:
            arguments = trial.config, self._state(plan).kinds, str(folder)
            return str(await child.call(plan.builder, "command_to_repeat", *arguments))

    def _state(self, plan: Plan) -> _TaskState:
        if plan not in self._states:
            state = self._states[plan] = _TaskState(self._scratch / f"task-{next(self._names)}")
            weakref.finalize(plan, self._spent.append, str(state.folder))
        return self._states[plan]

    def _new_folder(self, state: _TaskState) -> str:
        return str(state.folder / str(next(self._names)))

    async def _build_and_run(self, plan: Plan, config: Config, policy: Policy, bill: Bill) -> Trial:
        state = self._state(plan)
        folder = self._new_folder(state)
        try:
            async with self.beside_builds(policy.notify):
                await self._learn_kinds(plan, policy)
                built = await self._build(plan, config, folder, policy, bill)
            async with self._cpu.hold(policy.notify, alone=True):
                if twin := state.by_binary.get(built["digest"]):
                    state.twins += 1
                    if state.twins == _SUSPICIOUS_TWINS and len(state.by_binary) == 1:
                        policy.notify(
                            f"{plan.name}: every config so far builds to the same binary. Check "
                            f"that the source uses the knobs {', '.join(config)}."
                        )
                    return dataclasses.replace(twin, config=config, samples=0)
                trial = await self._run(plan, config, built["artifact"], policy, bill)
        finally:
            self._spent.append(folder)
        state.by_binary[built["digest"]] = trial
        state.worked += trial.status is Status.OK
        return trial

    async def _learn_kinds(self, plan: Plan, policy: Policy) -> None:
        """Arguments may be made in the run worker, so a builder has to wait for that."""
        state = self._state(plan)
        if state.kinds is None:
            async with state.opening:
                if state.kinds is None:
                    async with self._timer.lease() as child:
                        await self._open(plan, child, policy)

    async def _build(
        self, plan: Plan, config: Config, folder: str, policy: Policy, bill: Bill
    ) -> Any:
        assert plan.builder is not None
        state = self._state(plan)
        spent, self._spent[:] = self._spent.copy(), []
        arguments = config, state.kinds, folder, spent
        for fresh in (False, True):
            async with self._builders.lease(fresh=fresh) as child:
                if not child.holds(plan.builder):
                    await open_parcel(child, plan.name, plan.builder, "loading its builder", policy)
                try:
                    with bill.share_of(self._builders):
                        built = await take_step(
                            child, plan.builder, "build", arguments, "build", policy
                        )
                except WorkerDied as death:
                    if fresh:
                        raise Failure(Status.BUILD_ERROR, str(death)) from None
                else:
                    break
        state.build_seconds += 0.3 * (bill.seconds * self.workers - state.build_seconds)
        return built

    async def _run(
        self, plan: Plan, config: Config, artifact: str | None, policy: Policy, bill: Bill
    ) -> Trial:
        pool = self._timer if plan.alone else self._evaluators
        fresh = False
        while True:
            async with pool.lease(fresh=fresh) as child:
                used = child in self._veterans
                await self._prepare(plan, child, policy)
                self._veterans.add(child)
                allowance = Allowance(policy.timing, policy.best(), policy.run_timeout)
                arguments = config, artifact, allowance
                try:
                    with bill.share_of(pool):
                        reply = await take_step(
                            child, plan.bench, "measure", arguments, "run", policy
                        )
                except Failure as failure:
                    # An earlier candidate may have damaged the worker; a fresh one settles it.
                    if fresh := used and not fresh and isinstance(failure, WorkerDied):
                        continue
                    return Trial(config, failure.status, error=str(failure))
            samples = reply["samples"]
            cost = statistics.median(samples)
            return Trial(config, Status.OK, cost, None, len(samples), reply["checked"])

    async def _prepare(self, plan: Plan, child: Child, policy: Policy) -> None:
        """Bring a worker to where it can measure this task. No candidate's timeout counts this."""
        state = self._state(plan)
        if child in state.ready:
            return
        if not child.holds(plan.bench):
            await self._open(plan, child, policy)
        if plan.baseline is not None:
            try:
                if plan.builder is not None and state.baseline_artifact is None:
                    built = await self._build(
                        plan, plan.baseline, self._new_folder(state), policy, Bill()
                    )
                    state.baseline_artifact = built["artifact"]
                arguments = plan.baseline, state.baseline_artifact
                await take_step(child, plan.bench, "calibrate", arguments, "run", policy)
            except Failure as failure:
                trial = Trial(plan.baseline, failure.status, error=str(failure))
                raise BaselineFailed(trial) from None
        state.ready.add(child)

    async def _open(self, plan: Plan, child: Child, policy: Policy) -> None:
        doing = "loading the task, making args and running reference"
        self._state(plan).kinds = await open_parcel(child, plan.name, plan.bench, doing, policy)
