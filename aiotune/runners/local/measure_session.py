"""One task in a pool of run workers: loads it, and takes its candidates through their steps."""

import statistics
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status, Trial
from aiotune.measure.sampling import SamplingBudget
from aiotune.process.child import Child
from aiotune.process.pool import Pool
from aiotune.runners.local.step import WorkerTime, open_parcel, reserve, take_step
from aiotune.runners.protocol import BaselineFailed, MeasureOptions
from aiotune.tasks.task import Plan

T = TypeVar("T")
Fetch = Callable[[Plan, Config, MeasureOptions], Awaitable[str | None]]

GUESSED_SECONDS = 0.3
_MAY_COME_AND_GO = (Status.WRONG_ANSWER, Status.CRASHED)


class MeasureSession:
    """The caller holds its station. A candidate's failure is raised as a `Failure`."""

    def __init__(self, plan: Plan, pool: Pool, fetch: Fetch) -> None:
        self._held = weakref.ref(plan)  # The runner drops a rig when its plan goes.
        self._pool = pool
        self._fetch = fetch
        self._ready: weakref.WeakSet[Child] = weakref.WeakSet()
        self._noted: set[str] = set()
        self.kinds: Any = None
        """What the bench has to tell the builder."""
        self._open_seconds, self._calibrate_seconds = GUESSED_SECONDS, 0.0

    @property
    def start_seconds(self) -> float:
        return self._open_seconds + self._calibrate_seconds

    async def learn_kinds(self, policy: MeasureOptions) -> None:
        """Arguments may be made in the run worker, so a builder has to wait for that."""
        await self._in_worker(lambda child, _: self._open(child, policy), policy)

    async def measure(
        self, config: Config, artifact: str | None, policy: MeasureOptions, bill: WorkerTime
    ) -> Trial:
        async def measure(child: Child, suspect: bool) -> Any:
            await self._prepare(child, config, artifact, policy, suspect)
            with bill.share_of(self._pool):
                return await self._step(
                    child, "measure", (config, artifact, _allow(policy)), policy
                )

        reply = await self._in_worker(measure, policy)
        if (note := reply["note"]) and note not in self._noted:
            self._noted.add(note)
            policy.notify(f"{self._plan.name}: {note}")
        cost, samples = statistics.median(reply["samples"]), len(reply["samples"])
        return Trial(
            config, Status.OK, cost, None, samples, reply["checked"], 0.0, reply["metrics"]
        )

    async def resample(
        self, config: Config, artifact: str | None, policy: MeasureOptions, *, fresh: bool
    ) -> float:
        async def sample(child: Child, suspect: bool) -> float:
            await self._prepare(child, config, artifact, policy, suspect)
            while True:  # A first step only loads and checks it, under a timeout of its own.
                reply = await self._step(
                    child, "resample", (config, artifact, policy.timing), policy
                )
                if reply["samples"]:
                    return float(reply["samples"][0])

        return await self._in_worker(sample, policy, fresh=fresh)

    async def verify_repeatedly(
        self, config: Config, artifact: str | None, policy: MeasureOptions
    ) -> None:
        async def check(child: Child, suspect: bool) -> None:
            await self._prepare(child, config, artifact, policy, suspect)
            await self._step(
                child, "verify_repeatedly", (config, artifact, _allow(policy), False), policy
            )

        await self._in_worker(check, policy)

    @property
    def _plan(self) -> Plan:
        plan = self._held()
        assert plan is not None
        return plan

    async def _in_worker(
        self,
        work: Callable[[Child, bool], Awaitable[T]],
        policy: MeasureOptions,
        *,
        fresh: bool = False,
    ) -> T:
        """An earlier candidate may have damaged a worker, so only a fresh one's failure stands."""
        async with self._pool.lease(fresh=fresh, apart=policy.apart) as child:
            used = child.used
            try:
                return await work(child, False)
            except (Failure, BaselineFailed, InputError) as error:
                status = error.status if isinstance(error, Failure) else None
                if not used or status is Status.INVALID:
                    raise
                child.kill()
        async with self._pool.lease(fresh=True, apart=policy.apart) as child:
            return await work(child, status in _MAY_COME_AND_GO)

    async def _prepare(
        self,
        child: Child,
        config: Config,
        artifact: str | None,
        policy: MeasureOptions,
        suspect: bool,
    ) -> None:
        """No candidate's timeout counts this. One that has just failed must earn its pardon."""
        if child not in self._ready:
            if not child.holds(self._plan.harness):
                await self._open(child, policy)
            if self._plan.baseline is not None:
                await self._calibrate(child, self._plan.baseline, policy)
            self._ready.add(child)
        if suspect:
            await self._step(
                child, "verify_repeatedly", (config, artifact, _allow(policy), True), policy
            )

    async def _open(self, child: Child, policy: MeasureOptions) -> None:
        doing = "loading the task, making args and running reference"
        plan, start = self._plan, time.time()
        self.kinds = await open_parcel(child, plan.name, plan.harness, doing, policy)
        # This worker may have booted ahead of need, as a fresh one will not.
        booting, opening = child.booted - child.born, time.time() - max(start, child.booted)
        self._open_seconds = max(booting, 0) + max(opening, 0)

    async def _calibrate(self, child: Child, baseline: Config, policy: MeasureOptions) -> None:
        try:
            arguments = baseline, await self._fetch(self._plan, baseline, policy)
            start = time.perf_counter()
            await self._step(child, "calibrate", arguments, policy)
            self._calibrate_seconds = time.perf_counter() - start
        except Failure as failure:
            raise BaselineFailed(failure.as_trial(baseline)) from None

    async def _step(
        self, child: Child, method: str, arguments: Sequence[Any], policy: MeasureOptions
    ) -> Any:
        if self._plan.reserves and method != "calibrate":
            await reserve(child, self._plan.harness, policy)
        child.used, before = True, child.offspring
        try:
            return await take_step(child, self._plan.harness, method, arguments, "run", policy)
        finally:
            # What it left running would disturb later timings, and only goes with its worker.
            child.tainted |= not child.offspring <= before


def _allow(policy: MeasureOptions) -> SamplingBudget:
    return SamplingBudget(policy.timing, policy.best(), policy.run_timeout)
