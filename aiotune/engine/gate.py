"""`check_pinned`: checks each pinned config's outputs, and samples it in turns with its default.

It records nothing. `race/regression.py` judges the samples.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

import anyio

from aiotune.core.errors import InputError, TuningError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.messages import summary_of
from aiotune.core.trial import Status, Trial, median_metrics
from aiotune.engine.engine import Engine
from aiotune.engine.options import Options, groups_of
from aiotune.engine.preparation import plan_tasks
from aiotune.engine.race.lead import take_turns
from aiotune.engine.race.regression import MIN_BLOCKS, Block, Comparison, RegressionTest
from aiotune.engine.task_state import TaskState
from aiotune.process.offload import HEAVY, offload
from aiotune.records.record import Record
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Placement, RunCallbacks, Runner
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.task import Task

DEFAULT_SECONDS = 10.0
_BLOCK_SECONDS, _MAX_ROUNDS = 0.15, 15
_ATTEMPTS = 3  # A timeout, or a broken limit, may be the machine's doing.
_CONDITIONS = "arguments", "threads", "caches"  # Parts of a fingerprint that bear on any cost.
_CERTAIN = Status.WRONG_ANSWER, Status.CRASHED, Status.BUILD_ERROR


@dataclass(frozen=True)
class Pin:
    config: Config
    records: Sequence[Record] = ()
    """What it won with, on each device. A dispatcher's choice has none."""


@dataclass
class Verdict:
    task: Task
    config: Config
    failure: Trial | None = None
    checked: bool = False
    cost: float | None = None
    default_cost: float | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def regression(self) -> Comparison | None:
        return next((found for found in self.comparisons if found.has_regressed), None)

    @property
    def passed(self) -> bool:
        return self.failure is None and self.regression is None


async def check_pinned(
    engine: Engine,
    pins: Mapping[Task, Callable[[str], Pin]],
    options: Options,
    max_regression: float,
    notify: Callable[..., None],
) -> list[Verdict]:
    """`pins` gives each task's pin for a device. A doubt is sampled for `options.seconds`."""
    tasks, arrived = list(pins), list[Placement]()
    callbacks = RunCallbacks(notify, arrived.append, lambda: None)
    async with engine._provider(tasks, Options()).open(tasks, callbacks):
        checks: dict[Task, _Check] = {}
        for runner, plans in list(arrived):
            left = [task for task in tasks if task not in checks]
            arguments = left, groups_of(tasks), options, runner, engine._shared.cores, plans
            planned = await offload(plan_tasks, *arguments, executor=HEAVY)
            for message in planned.refused.values():
                raise InputError(message.text)
            runner.set_environment(planned.environment)
            await runner.warm([state.plan for state in planned.states])
            limits = options.timing, options.build_timeout, options.run_timeout
            measuring = MeasureOptions(*limits, lambda: None, notify)
            for state in planned.states:
                pin = pins[state.task](state.task_key.device)
                checks[state.task] = _Check(state, pin, runner, measuring, max_regression)
        for task in tasks:
            if task not in checks:
                raise TuningError(f"{task.name}: no worker of the cluster can run it.")
            await checks[task].start()
        await _sample_until_settled([*checks.values()], options.seconds or DEFAULT_SECONDS)
        return [await checks[task].finish() for task in tasks]


async def _sample_until_settled(checks: Sequence["_Check"], seconds: float) -> None:
    """The tasks take turns, so that one fresh worker serves a block of each."""
    end = anyio.current_time() + seconds
    while waiting := [c for c in checks if c.wants_samples(has_time=anyio.current_time() < end)]:
        renewed = set()
        for check in waiting:
            plan = check.state.plan
            await check.sample_block(fresh=(plan.device, plan.alone) not in renewed)
            renewed.add((plan.device, plan.alone))


class _Check:
    """One task's check: `start`, then `sample_block` while it `wants_samples`, then `finish`."""

    def __init__(
        self,
        state: TaskState,
        pin: Pin,
        runner: Runner,
        options: MeasureOptions,
        max_regression: float,
    ) -> None:
        self.state, self._runner, self._options = state, runner, options
        task, key = state.task, state.task_key
        self._verdict = verdict = Verdict(task, pin.config)
        self._rng, self._failures = Random(0), 0
        self._trials: list[Trial] = []  # The pinned config's first, and then the default's.
        comparable = (r for r in pin.records if r.task_key.device == key.device or not task.noisy)
        record = next(comparable, None)
        if pin.records and record is None:
            verdict.notes.append(f"It was tuned on {pin.records[-1].task_key.device}, not here.")
        then, now = record.task_key.fingerprint if record else {}, key.fingerprint
        if changed := [part for part in _CONDITIONS if then.get(part) not in (None, now.get(part))]:
            verdict.notes.append(f"Its record is of other {' and '.join(changed)}.")
        self._default = task.default
        if record and (recorded := record.task_key.default) != task.default:
            if recorded is not None and task.admits(recorded):
                self._default = recorded  # The lead was over this one.
            elif record.race_stats is not None:
                stats = dataclasses.replace(record.race_stats, default_cost=None, lead=None)
                record = dataclasses.replace(record, race_stats=stats)
        if canonical(self._default) == canonical(pin.config):
            self._default = None
            verdict.notes.append("It is the default, so nothing is raced against it.")
        elif self._default is None and task.noisy:
            verdict.notes.append("With a default to race it against, smaller changes would show.")
        traits = task.maximize, task.noisy, task.measures_time, bool(key.objectives)
        self._test = RegressionTest(record, *traits, max_regression)

    def wants_samples(self, *, has_time: bool) -> bool:
        """Noise cannot be judged from under `MIN_BLOCKS` blocks, so those are always taken."""
        test = self._test
        can_compare = self._default is not None or test.record is not None
        may_go_on = has_time or len(test.blocks) < MIN_BLOCKS
        return can_compare and may_go_on and self._verdict.failure is None and not test.is_settled

    async def start(self) -> None:
        verdict = self._verdict
        if isinstance(task := self.state.task, KnobTask):
            try:  # Another implementation's knobs may be new.
                verdict.config = task._require_valid(verdict.config)
            except InputError as error:
                verdict.notes.append(str(error))
        if not task.admits(verdict.config):
            verdict.failure = Trial(verdict.config, Status.INVALID, error="it is not in the space")
            return
        pinned, default = await self._measure(verdict.config), None
        if pinned.cost is None:
            verdict.failure = pinned
            return
        verdict.cost, verdict.checked = pinned.cost, pinned.checked
        if self._test.record and not _costs_alike(self._test.record, self.state, pinned):
            verdict.notes.append("Its record is of another objective or timer.")
            self._test.record = None
        if self._default is not None and (default := await self._measure(self._default)).failed:
            self._drop_default(default)
        self._trials = [pinned, *filter(None, [default])]
        if not self.state.task.noisy:
            self._test.blocks.append([(pinned, default if self._default is not None else None)])

    async def sample_block(self, *, fresh: bool) -> None:
        block, end = Block(), None
        while len(block) < _MAX_ROUNDS and (end is None or anyio.current_time() < end):
            trials = self._trials[: 1 if self._default is None else 2]
            order = self._rng.sample(range(len(trials)), len(trials))
            shuffled, is_first = [trials[at] for at in order], fresh and not block
            taken = await take_turns(
                self.state, shuffled, self._runner, self._options, fresh=is_first
            )
            pinned, *default = (taken[order.index(at)] for at in range(len(trials)))
            if failure := next((t for t in (pinned, *default) if t.cost is None), None):
                self._failures += 1
                if failure.status in _CERTAIN or self._failures >= _ATTEMPTS:
                    if failure is pinned:
                        self._verdict.failure = failure
                    else:
                        self._drop_default(failure)
                    return
                continue
            block.append((pinned, default[0] if default else None))
            end = end or anyio.current_time() + _BLOCK_SECONDS  # The first round also loads them.
        self._test.blocks.append(block)

    async def finish(self) -> Verdict:
        verdict, test, plan = self._verdict, self._test, self.state.plan
        if verdict.failure is None:
            outcome = await self._runner.verify_repeatedly(plan, verdict.config, self._options)
            verdict.failure = outcome if outcome and outcome.status is not Status.OK else None
        if verdict.failure is None and test.blocks:
            verdict.cost, verdict.default_cost = test.cost, test.default_cost
            verdict.comparisons = test.comparisons()
            samples = [pinned for block in test.blocks for pinned, _ in block]
            if metrics := median_metrics([sample.metrics for sample in samples]):
                typical = dataclasses.replace(samples[0], metrics=metrics)
                (judged,) = await self._runner.judge(plan, [typical], self._options)
                verdict.failure = None if judged.status is Status.OK else judged
        bases = {found.basis for found in verdict.comparisons if found.metric == "cost"}
        if verdict.passed and not bases:
            verdict.notes.append("Its cost was compared with nothing.")
        elif verdict.passed and self._default is not None and not bases & {"lead", "cost"}:
            verdict.notes.append("With a recorded lead, smaller changes would show.")
        return verdict

    async def _measure(self, config: Config) -> Trial:
        for _ in range(_ATTEMPTS if self.state.task.noisy else 1):
            try:
                trial = await self._runner.measure(self.state.plan, config, self._options)
            except BaselineFailed as failed:
                trial = failed.trial
                if trial.config != config:
                    cause = f"the config that outputs are checked against fails: {trial.error}"
                    trial = dataclasses.replace(trial, config=config, error=cause)
            if trial.status in (Status.OK, *_CERTAIN):
                break
        return trial

    def _drop_default(self, failure: Trial) -> None:
        self._default, self._failures, self._test.blocks = None, 0, []
        self._verdict.notes.append(f"The default cannot be raced: {summary_of(failure)}")


def _costs_alike(record: Record, state: TaskState, trial: Trial) -> bool:
    """Whether the recorded cost is the quantity that `trial`, which is new, has as its cost."""
    then, now = record.task_key, state.task_key
    if (then.timed, then.maximize) != (now.timed, now.maximize):
        return False
    if then.fingerprint.get("timer") != now.fingerprint.get("timer"):
        return False
    if then.fingerprint.get("metrics") == now.fingerprint.get("metrics"):
        return True
    was, has = (
        {name for name, x in t.metrics.items() if x == t.cost} for t in (record.trial, trial)
    )
    return bool(was & has) or not (record.trial.metrics and trial.metrics and (was or has))
