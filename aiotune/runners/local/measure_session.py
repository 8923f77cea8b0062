"""`MeasureSession`: loads one task into a pool's run workers, and measures its candidates there."""

import contextlib
import dataclasses
import math
import statistics
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import KEEPS_STATE, ONE_INPUT_ONLY, Failure, Status, Trial
from aiotune.measure.harness import Finding, Probe
from aiotune.measure.sampling import SamplingBudget
from aiotune.process.child import Child
from aiotune.process.offload import uninterrupted
from aiotune.process.pool import Pool
from aiotune.runners.local.around import AroundSlot, Durations, HeldAround, SetUpFailed
from aiotune.runners.local.audit import Audit, RunProbe
from aiotune.runners.local.shared_artifacts import SharedArtifacts
from aiotune.runners.local.step import WorkerTime, open_payload, reserve_device, run_step
from aiotune.runners.protocol import BaselineFailed, MeasureOptions
from aiotune.tasks.task import Plan

T = TypeVar("T")
GetBaseline = Callable[[Plan, MeasureOptions], Awaitable[str | None]]

GUESSED_SECONDS = 0.3  # For a build, or for starting a worker, until one has been measured.
_INTERMITTENT = (Status.WRONG_ANSWER, Status.CRASHED)
_PROBE_TIMEOUTS = 4  # A probe calls `args`, the reference and, twice, the candidate.
# A second input may never end, so a probe gets only some seconds, and a multiple of what loading
# the task and its longest step took. The figures were chosen by hand.
_PROBE_SECONDS, _PROBE_STEPS = 3.0, 12
_CHEAP_CALL_SECONDS, _LARGE_GAIN = 0.5e-3, 1.5  # Both were chosen by hand.
_NOTABLE_PROFIT = 2  # A smaller gain from repetition may be noise, so it gets no notice.


class MeasureSession:
    """The caller must hold the pool's `DeviceSlot`. `measure` returns a failure; others raise.

    Those others that run candidates are called inside `holding_around`.
    """

    def __init__(
        self,
        plan: Plan,
        pool: Pool,
        audit: Audit,
        get_baseline: GetBaseline,
        shared: SharedArtifacts,
        around_slot: AroundSlot,
    ) -> None:
        self._plan_ref = weakref.ref(plan)  # The runner drops a session when its plan goes.
        self._pool = pool
        self._get_baseline = get_baseline
        self._shared = shared
        self._around_slot, self._around_durations = around_slot, Durations()
        self._around: HeldAround | None = None
        self._follows_another = False  # Whether the latest step's library had run another workload.
        self._ready: weakref.WeakSet[Child] = weakref.WeakSet()
        self._notes_shown: set[str] = set()
        self._audit = audit
        self._finalists: dict[str, Any] = {}
        """Each raced config's latest reply."""
        self.arg_types: Any = None  # What the harness tells the builder about the arguments.
        self._open_seconds, self._baseline_seconds = GUESSED_SECONDS, 0.0
        self._longest_step = 0.0
        self._best_probed = math.inf

    @property
    def start_seconds(self) -> float:
        """About how long a fresh worker takes to be ready for its first candidate."""
        return self._open_seconds + self._baseline_seconds

    async def load_arg_types(self, options: MeasureOptions) -> None:
        """Open the harness, which may make the arguments whose types the builder needs."""
        await self._with_retry(lambda child, _: self._open(child, options), options)

    @contextlib.asynccontextmanager
    async def holding_around(self, options: MeasureOptions) -> AsyncIterator[HeldAround | None]:
        """In this block, each config is set up before it runs. At its end, none is."""
        if self._plan.around is None:
            yield None
            return
        async with self._around_slot.hold(self._plan, options, self._around_durations) as held:
            self._around = held
            try:
                yield held
            finally:
                self._around = None

    async def measure(
        self, config: Config, artifact: str | None, options: MeasureOptions, worker_time: WorkerTime
    ) -> Trial:
        async with self.holding_around(options) as held:
            trial = await self._measure(config, artifact, options, worker_time)
        if held is None:
            return trial
        worker_time.seconds += held.seconds
        return dataclasses.replace(trial, around_seconds=round(held.seconds, 6))

    async def _measure(
        self, config: Config, artifact: str | None, options: MeasureOptions, worker_time: WorkerTime
    ) -> Trial:
        async def measure(child: Child, suspect: bool) -> Any:
            await self._prepare(child, config, artifact, options, suspect)
            with worker_time.charge(self._pool):
                arguments = config, artifact, _budget(options)
                return await self._step(child, "measure", arguments, options)

        try:
            reply, doubt = await self._time(config, measure, options), None
            probing = reply["probing"]
            now = probing == "now"
            if probing in ("rival", "cheap_rival"):
                now = self._audit.wants_rival(config, cheap=probing == "cheap_rival")
            if probing == "too_slow":
                doubt = f"{ONE_INPUT_ONLY}, as a slow kernel gets a second input only in the race."
            elif now and self._can_leave_to_race(reply, options):
                doubt = f"{ONE_INPUT_ONLY}, as a small gain gets a second input only in the race."
            elif now or (probing and self._audit.wants_witness):
                run = self._prober(config, artifact, options, worker_time)
                doubt = await self._audit.check_answers(config, run)
                if await self._profits_from_repetition(config, run, options):
                    reply = await self._time(config, measure, options)
                self._best_probed = min(self._best_probed, statistics.median(reply["samples"]))
        except Failure as failure:
            return failure.as_trial(config)
        if (note := reply["note"]) and note not in self._notes_shown:
            self._notes_shown.add(note)
            options.notify(f"{self._plan.name}: {note}")
        trial = _trial_of(config, reply)
        return _with_warnings(
            trial, reply["warning"], doubt if trial.checked else None, self._state_warning
        )

    async def resample(
        self, config: Config, artifact: str | None, options: MeasureOptions, *, fresh: bool
    ) -> Trial:
        async def sample(child: Child, suspect: bool) -> Trial:
            await self._prepare(child, config, artifact, options, suspect)
            while True:  # A first step only loads and checks it, under a timeout of its own.
                arguments = config, artifact, options.timing
                reply = await self._step(child, "resample", arguments, options)
                if reply["samples"]:
                    self._finalists[canonical(config)] = reply
                    cost, metrics = float(reply["samples"][0]), reply["metrics"]
                    return Trial(config, Status.OK, cost, samples=1, metrics=metrics)

        sampled = await self._time(config, sample, options, fresh=fresh)
        if self._finalists[canonical(config)]["probing"]:
            run = self._prober(config, artifact, options, WorkerTime())
            if await self._profits_from_repetition(config, run, options):
                return await self._time(config, sample, options)
        return sampled

    async def judge(self, trial: Trial, options: MeasureOptions) -> Trial:
        """Limits may be the user's functions, so a worker evaluates them."""

        async def judge(child: Child, suspect: bool) -> Trial:
            if not child.holds(self._plan.harness):
                await self._open(child, options)
            await self._step(child, "judge", (trial.config, trial.metrics), options)
            return trial

        try:
            return await self._with_retry(judge, options)
        except Failure as failure:
            return failure.as_trial(trial.config)

    async def count_agreeing(
        self, candidates: Sequence[tuple[Config, str | None]], options: MeasureOptions
    ) -> int:
        count = 0
        async with self._pool.lease(fresh=True, secondary=options.apart) as child:
            child.tainted = True  # It will hold another config's outputs as the right ones.
            await self._open(child, options)
            with contextlib.suppress(Failure):
                await self._set_up(candidates[0][0])
                await self._step(child, "record_baseline", candidates[0], options)
                for candidate in candidates:
                    await self._set_up(candidate[0])
                    await self._step(child, "resample", (*candidate, options.timing), options)
                    count += 1
        return count

    async def verify_repeatedly(
        self, config: Config, artifact: str | None, options: MeasureOptions
    ) -> Trial:
        """Returns a trial with no cost, which holds the warnings that remain."""

        async def check(child: Child, suspect: bool) -> Any:
            await self._prepare(child, config, artifact, options, suspect)
            arguments = config, artifact, _budget(options), False
            return await self._step(child, "verify_repeatedly", arguments, options)

        checked = (await self._with_retry(check, options))["checked"]
        latest, doubt = self._finalists.get(canonical(config), {}), None
        if checked and latest.get("probing"):
            run = self._prober(config, artifact, options, WorkerTime())
            doubt = await self._audit.check_answers(config, run)
        warnings = latest.get("warning"), doubt, self._state_warning
        return _with_warnings(Trial(config, Status.OK), *warnings)

    @property
    def _state_warning(self) -> str | None:
        """The warning is recorded with the trial, so that a later process's dispatcher sees it."""
        if not self._shared.keep_state:
            return None
        return f"{KEEPS_STATE}, so it was checked in a library that ran no other workload."

    def _can_leave_to_race(self, reply: Any, options: MeasureOptions) -> bool:
        """Probing each new leader slows a search by a fifth, and the race probes its winner anyway.

        A large gain is probed at once, or a cheat would get the honest candidates dropped early.
        """
        if not options.ends_in_race or reply["metrics"] or self._audit.wants_witness:
            return False
        if self._audit.has_other_workloads:  # The races of many workloads may not all be held.
            return False
        seconds = statistics.median(reply["samples"])
        return bool(seconds > _CHEAP_CALL_SECONDS and seconds * _LARGE_GAIN > self._best_probed)

    async def _time(
        self,
        config: Config,
        work: Callable[[Child, bool], Awaitable[T]],
        options: MeasureOptions,
        *,
        fresh: bool = False,
    ) -> T:
        """As `_with_retry`, but a failure counts only if it happens on the task's own input."""
        try:
            return await self._with_retry(work, options, fresh=fresh)
        except Failure:
            if not self._audit.keep_to_own_input(config):
                raise
        return await self._with_retry(work, options, fresh=True)

    async def _profits_from_repetition(
        self, config: Config, run: RunProbe, options: MeasureOptions
    ) -> bool:
        """Whether that has just been found, so that its samples so far do not count."""
        finding = await self._audit.check_timing(config, run)
        if finding is not None and finding.ratio > _NOTABLE_PROFIT:
            options.notify(
                f"{self._plan.name}: {show(config)} is {finding.ratio:.1f}x as fast when a call is "
                "repeated, so it seems to reuse results. It is timed on new inputs instead."
            )
        return finding is not None

    def _prober(
        self, config: Config, artifact: str | None, options: MeasureOptions, worker_time: WorkerTime
    ) -> RunProbe:
        usual = _PROBE_SECONDS + _PROBE_STEPS * (self._open_seconds + self._longest_step)
        limit = min(usual, _PROBE_TIMEOUTS * options.run_timeout)
        patient = dataclasses.replace(options, run_timeout=limit)

        async def run(probe: Probe, covered: list[int], as_first_call: bool) -> Finding:
            async def step(child: Child, suspect: bool) -> Finding | Failure:
                await self._prepare(child, config, artifact, options, suspect and not as_first_call)
                arguments = config, artifact, _budget(options), probe, covered, as_first_call
                try:
                    with worker_time.charge(self._pool):
                        reply = await self._step(child, "probe", arguments, patient)
                except Failure as failure:
                    if failure.status is Status.WRONG_ANSWER:
                        raise
                    return failure  # The second input may be to blame, so it is not tried again.
                fields = dataclasses.fields(Finding)
                return Finding(**{field.name: reply[field.name] for field in fields})

            outcome = await self._with_retry(step, options, fresh=as_first_call)
            if isinstance(outcome, Failure):
                raise outcome
            return outcome

        return run

    @property
    def _plan(self) -> Plan:
        plan = self._plan_ref()
        assert plan is not None
        return plan

    @property
    def _label(self) -> str:
        plan = self._plan
        is_one_of_many = plan.workload and self._audit.has_other_workloads
        return f"{plan.name} ({show(plan.workload)})" if is_one_of_many else plan.name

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
                of_baseline = error.trial.status if isinstance(error, BaselineFailed) else None
                is_certain = Status.INVALID in (status, of_baseline) or type(error) is SetUpFailed
                if not used or is_certain:
                    raise
                is_wrong = status in _INTERMITTENT or isinstance(error, BaselineFailed)
                after_another = is_wrong and self._follows_another and self._plan.alone
                child.kill()
        async with self._pool.lease(fresh=True, secondary=options.apart) as child:
            outcome = await work(child, status in _INTERMITTENT)
        if after_another and not self._shared.keep_state and not isinstance(outcome, Failure):
            self._shared.keep_state = True
            options.notify(
                f"{self._label}: a candidate failed after its library had run another workload, "
                "but works in a fresh process. If the kernel keeps state, such as a static buffer "
                "that its first call sizes, one variant cannot serve several workloads. From now "
                "on, each workload loads a copy of its own."
            )
        return outcome

    async def _prepare(
        self,
        child: Child,
        config: Config,
        artifact: str | None,
        options: MeasureOptions,
        suspect: bool,
    ) -> None:
        """Load the task, outside any candidate's timeout. A `suspect` must pass many checks."""
        if not child.holds(self._plan.harness):
            await self._open(child, options)
        if self._shared.keep_state:
            await self._step(child, "load_own_copies", (), options)
        if child not in self._ready:
            await self._record_baseline(child, options)
            self._ready.add(child)
        await self._set_up(config)
        if probe := self._audit.profit_of(config):
            await self._step(child, "time_first_calls_of", (config, probe), options)
        if suspect:
            arguments = config, artifact, _budget(options), True
            await self._step(child, "verify_repeatedly", arguments, options)

    async def _set_up(self, config: Config) -> None:
        if self._around is not None:
            await self._around.enter(config)

    async def _open(self, child: Child, options: MeasureOptions) -> None:
        doing = "loading and preparing the task"
        plan, start = self._plan, time.time()
        self._ready.discard(child)  # The worker may have dropped an earlier copy, to make room.
        self.arg_types = await open_payload(child, self._label, plan.harness, doing, options)
        # This worker may have booted ahead of need, as a fresh one will not.
        booting = child.ready_at - child.spawned_at
        opening = time.time() - max(start, child.ready_at)
        self._open_seconds = max(booting, 0) + max(opening, 0)

    async def _record_baseline(self, child: Child, options: MeasureOptions) -> None:
        if (baseline := self._plan.baseline) is None:
            return
        try:
            arguments = baseline, await self._get_baseline(self._plan, options)
            start = time.perf_counter()
            await self._set_up(baseline)
            await self._step(child, "record_baseline", arguments, options)
            self._baseline_seconds = time.perf_counter() - start
        except Failure as failure:
            raise BaselineFailed(failure.as_trial(baseline)) from None

    async def _step(
        self, child: Child, method: str, arguments: Sequence[Any], options: MeasureOptions
    ) -> Any:
        artifact = next((argument for argument in arguments if type(argument) is str), None)
        if artifact is not None:
            self._follows_another = self._shared.use(child, artifact, self._plan.key)
        if artifact is None or self._plan.alone:
            return await self._run_step(child, method, arguments, options)
        async with self._shared.lock(artifact):
            return await self._run_step(child, method, arguments, options)

    async def _run_step(
        self, child: Child, method: str, arguments: Sequence[Any], options: MeasureOptions
    ) -> Any:
        if self._plan.reserves and method != "record_baseline":
            await reserve_device(child, self._plan.harness, options)
        if self._around is not None and (variables := self._around.variables):
            method, arguments = "call_with_variables", ((method, variables), *arguments)
        child.used, before, start = True, child.descendants, time.perf_counter()
        try:
            reply = await run_step(child, self._plan.harness, method, arguments, "run", options)
            self._longest_step = max(self._longest_step, time.perf_counter() - start)
            return reply
        finally:
            # A process that it left running would disturb timings, and ends only with its worker.
            child.tainted |= not child.descendants <= before
            if self._around is not None and not child.usable:
                await uninterrupted(child.wait())  # The candidate ends before its teardown.


def _trial_of(config: Config, reply: Any) -> Trial:
    if reply["estimate"] is not None:
        return Trial(config, Status.STOPPED, curve=reply["curve"], estimate=reply["estimate"])
    fields = {name: reply[name] for name in ("checked", "metrics", "curve", "spread")}
    samples = reply["samples"]
    return Trial(config, Status.OK, statistics.median(samples), samples=len(samples), **fields)


def _with_warnings(trial: Trial, *warnings: str | None) -> Trial:
    text = "\n".join(filter(None, warnings))
    return dataclasses.replace(trial, warning=text) if text else trial


def _budget(options: MeasureOptions) -> SamplingBudget:
    return SamplingBudget(options.timing, options.best(), options.run_timeout, options.leaders())
