"""`MeasureSession`: loads one task into a pool's run workers, and measures its candidates there."""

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
from aiotune.runners.local.step import WorkerTime, open_payload, reserve_device, run_step
from aiotune.runners.protocol import BaselineFailed, MeasureOptions
from aiotune.tasks.task import Plan

T = TypeVar("T")
GetArtifact = Callable[[Plan, Config, MeasureOptions], Awaitable[str | None]]

GUESSED_SECONDS = 0.3  # For a build, or for starting a worker, until one has been measured.
_INTERMITTENT = (Status.WRONG_ANSWER, Status.CRASHED)


class MeasureSession:
    """The caller must hold the pool's `DeviceSlot`. `measure` returns a failure; others raise."""

    def __init__(self, plan: Plan, pool: Pool, get_artifact: GetArtifact) -> None:
        self._plan_ref = weakref.ref(plan)  # The runner drops a session when its plan goes.
        self._pool = pool
        self._get_artifact = get_artifact
        self._ready: weakref.WeakSet[Child] = weakref.WeakSet()
        self._notes_shown: set[str] = set()
        self.arg_types: Any = None  # What the harness tells the builder about the arguments.
        self._open_seconds, self._baseline_seconds = GUESSED_SECONDS, 0.0

    @property
    def start_seconds(self) -> float:
        """About how long a fresh worker takes to be ready for its first candidate."""
        return self._open_seconds + self._baseline_seconds

    async def load_arg_types(self, options: MeasureOptions) -> None:
        """Open the harness, which may make the arguments whose types the builder needs."""
        await self._with_retry(lambda child, _: self._open(child, options), options)

    async def measure(
        self, config: Config, artifact: str | None, options: MeasureOptions, worker_time: WorkerTime
    ) -> Trial:
        async def measure(child: Child, suspect: bool) -> Any:
            await self._prepare(child, config, artifact, options, suspect)
            with worker_time.charge(self._pool):
                arguments = config, artifact, _budget(options)
                return await self._step(child, "measure", arguments, options)

        try:
            reply = await self._with_retry(measure, options)
        except Failure as failure:
            return failure.as_trial(config)
        if (note := reply["note"]) and note not in self._notes_shown:
            self._notes_shown.add(note)
            options.notify(f"{self._plan.name}: {note}")
        cost, samples = statistics.median(reply["samples"]), len(reply["samples"])
        checked, metrics = reply["checked"], reply["metrics"]
        return Trial(config, Status.OK, cost, samples=samples, checked=checked, metrics=metrics)

    async def resample(
        self, config: Config, artifact: str | None, options: MeasureOptions, *, fresh: bool
    ) -> float:
        async def sample(child: Child, suspect: bool) -> float:
            await self._prepare(child, config, artifact, options, suspect)
            while True:  # A first step only loads and checks it, under a timeout of its own.
                arguments = config, artifact, options.timing
                reply = await self._step(child, "resample", arguments, options)
                if reply["samples"]:
                    return float(reply["samples"][0])

        return await self._with_retry(sample, options, fresh=fresh)

    async def verify_repeatedly(
        self, config: Config, artifact: str | None, options: MeasureOptions
    ) -> None:
        async def check(child: Child, suspect: bool) -> None:
            await self._prepare(child, config, artifact, options, suspect)
            arguments = config, artifact, _budget(options), False
            await self._step(child, "verify_repeatedly", arguments, options)

        await self._with_retry(check, options)

    @property
    def _plan(self) -> Plan:
        plan = self._plan_ref()
        assert plan is not None
        return plan

    async def _with_retry(
        self,
        work: Callable[[Child, bool], Awaitable[T]],
        options: MeasureOptions,
        *,
        fresh: bool = False,
    ) -> T:
        """Run `work(child, suspect)`, and again in a fresh worker if it fails in a used one.

        An earlier candidate may have damaged a worker, so only a failure in a fresh one counts.
        `suspect` is true if the first failure was of a kind that may be intermittent.
        """
        async with self._pool.lease(fresh=fresh, secondary=options.apart) as child:
            used = child.used
            try:
                return await work(child, False)
            except (Failure, BaselineFailed, InputError) as error:
                status = error.status if isinstance(error, Failure) else None
                if not used or status is Status.INVALID:
                    raise
                child.kill()
        async with self._pool.lease(fresh=True, secondary=options.apart) as child:
            return await work(child, status in _INTERMITTENT)

    async def _prepare(
        self,
        child: Child,
        config: Config,
        artifact: str | None,
        options: MeasureOptions,
        suspect: bool,
    ) -> None:
        """Load the task, outside any candidate's timeout. A `suspect` must pass many checks."""
        if child not in self._ready:
            if not child.holds(self._plan.harness):
                await self._open(child, options)
            await self._record_baseline(child, options)
            self._ready.add(child)
        if suspect:
            arguments = config, artifact, _budget(options), True
            await self._step(child, "verify_repeatedly", arguments, options)

    async def _open(self, child: Child, options: MeasureOptions) -> None:
        doing = "loading the task, making args and running reference"
        plan, start = self._plan, time.time()
        self.arg_types = await open_payload(child, plan.name, plan.harness, doing, options)
        # This worker may have booted ahead of need, as a fresh one will not.
        booting = child.ready_at - child.spawned_at
        opening = time.time() - max(start, child.ready_at)
        self._open_seconds = max(booting, 0) + max(opening, 0)

    async def _record_baseline(self, child: Child, options: MeasureOptions) -> None:
        if (baseline := self._plan.baseline) is None:
            return
        try:
            arguments = baseline, await self._get_artifact(self._plan, baseline, options)
            start = time.perf_counter()
            await self._step(child, "record_baseline", arguments, options)
            self._baseline_seconds = time.perf_counter() - start
        except Failure as failure:
            raise BaselineFailed(failure.as_trial(baseline)) from None

    async def _step(
        self, child: Child, method: str, arguments: Sequence[Any], options: MeasureOptions
    ) -> Any:
        if self._plan.reserves and method != "record_baseline":
            await reserve_device(child, self._plan.harness, options)
        child.used, before = True, child.descendants
        try:
            return await run_step(child, self._plan.harness, method, arguments, "run", options)
        finally:
            # A process that it left running would disturb timings, and ends only with its worker.
            child.tainted |= not child.descendants <= before


def _budget(options: MeasureOptions) -> SamplingBudget:
    return SamplingBudget(options.timing, options.best(), options.run_timeout)
