"""A generator is stopped once it cannot win, and a hopeless noisy config gets one sample."""

import math
import random
import time

import pytest

import aiotune as at
from aiotune.core.trial import Status, Trial
from aiotune.engine.task_state import TaskState
from aiotune.measure.curves import Curve
from aiotune.measure.hopeless import is_far_behind, is_far_outside
from aiotune.measure.scoring import Scoring
from tests.helpers import SharedLog, statuses, trial_at, tune_one

STEPS = 60


def training(x):
    for step in range(1, STEPS + 1):
        yield 10 * x + 1 / step


def run(loss_at, leaders=(), steps=STEPS, config=None):
    """The trial of a curve, behind the trials that have finished."""
    best = min((leader.cost for leader in leaders), default=None)
    curve = Curve(config or {}, 1, best, leaders)
    for step in range(1, steps + 1):
        if (estimate := curve.add(loss_at(step))) is not None:
            return Trial(config or {}, Status.STOPPED, curve=curve.points, estimate=estimate)
    return Trial(config or {}, Status.OK, curve.points[-1][1], curve=curve.points)


QUICK = [run(lambda step, end=end: end + math.exp(-step / 3)) for end in (1.0, 1.1)]


@pytest.mark.parametrize(
    "loss_at",
    [
        pytest.param(lambda step: 5 - 4.1 * step / STEPS, id="steady"),
        pytest.param(lambda step: 0.5 + 9 * math.exp(-step / 20), id="slow"),
        pytest.param(lambda step: 7 / math.sqrt(step), id="long tail"),
        pytest.param(lambda step: 0.9 + 4 / (1 + math.exp((step - 30) / 4)), id="S-shaped"),
        pytest.param(lambda step: 5 if step < 18 else 0.9 + 4 / (step - 16), id="late start"),
        pytest.param(lambda step: 3 * math.exp(-step) + 3 - 2.1 * step / STEPS, id="two phases"),
    ],
)
def test_a_late_bloomer_is_not_stopped(loss_at):
    assert run(loss_at, QUICK).cost < QUICK[0].cost


@pytest.mark.parametrize(
    "loss_at",
    [
        pytest.param(lambda step: 3 - 2.2 * step / STEPS, id="steady"),
        pytest.param(lambda step: 2.3 + 1.5 * math.cos(math.pi * step / STEPS), id="cosine"),
        pytest.param(lambda step: 0.2 + 3 * math.exp(-1.6 * step / STEPS), id="slow"),
    ],
)
def test_a_little_noise_seldom_stops_a_late_bloomer(loss_at):
    rng = random.Random(0)

    def noisy(clean):
        return lambda step: clean(step) + rng.gauss(0, 0.01)

    leaders = [run(noisy(lambda step: 1 + math.exp(-step / 3))) for _ in range(2)]
    assert sum(run(noisy(loss_at), leaders).status == "stopped" for _ in range(40)) <= 2


def test_a_late_drop_that_the_leaders_had_is_waited_for_only_if_it_would_do():
    def scheduled(level):
        return lambda step: level + math.exp(-step / 3) - (step > 45)

    leaders = [run(scheduled(2.0)), run(scheduled(2.1))]
    assert run(scheduled(1.9), leaders).status == "ok"
    assert run(scheduled(2.5), leaders).curve[-1][0] < STEPS / 2


@pytest.mark.parametrize("seed", range(20))
def test_noise_stops_no_curve_that_ends_ahead_and_keeps_none_that_is_far_behind(seed):
    rng = random.Random(seed)

    def noisy(end):
        return lambda step: end + 2 * math.exp(-step / rate) + rng.gauss(0, 0.02)

    rate = rng.uniform(3, 15)
    leaders = [run(noisy(1.0)), run(noisy(1.1))]
    assert run(noisy(0.9), leaders).status == "ok"
    stopped = run(noisy(6), leaders)
    assert stopped.curve[-1][0] <= STEPS / 2 and 1.1 < stopped.estimate <= stopped.curve[-1][1]


def test_a_knob_that_sets_the_length_is_noticed():
    short = [run(lambda step: 1 + 1 / step, steps=10, config={"epochs": 10})] * 2
    assert run(lambda step: 3 - step / 200, short, 500, {"epochs": 500}).status == "ok"


def test_a_long_curve_is_kept_short():
    curve = run(lambda step: 1 / step, steps=100_000).curve
    assert len(curve) < 120 and curve[-1] == [100_000, 1e-5]


async def test_stopped_trials_are_no_failures_and_resume_until_their_leader_has_gone(tmp_path):
    log = SharedLog(tmp_path / "log")

    async def train(x):
        try:
            for cost in training(x):
                yield {"accuracy": -cost, "size": 1}
        finally:
            log.write(x)

    def tune(*values):
        task = at.Objective(train, {"x": values}, objective="accuracy", maximize=True)
        return tune_one(task, records="tuning", workers=1)

    first = await tune(0, 1)
    stopped = trial_at(first, x=1)
    assert (first.config, first.cost, first.error) == ({"x": 0}, -1 / STEPS, None)
    assert (stopped.status, stopped.error, stopped.failed) == ("stopped", None, False)
    assert stopped.curve[-1][0] < STEPS / 2 and stopped.estimate == pytest.approx(-10, abs=0.5)
    assert (await tune(0, 1, 2)).trials[:2] == first.trials
    assert statuses(await tune(1, 2), "x") == {1: "ok", 2: "stopped"}
    assert [*map(int, log.lines())] == [0, 1, 2, 1, 2]


async def test_the_search_is_told_a_loss_for_a_stopped_trial(monkeypatch):
    told, feedback = {}, TaskState.feedback

    def spy(state, trial):
        return told.setdefault(trial.config["x"], feedback(state, trial))

    monkeypatch.setattr(TaskState, "feedback", spy)
    result = await tune_one(at.Objective(training, {"x": range(3)}), workers=1)
    assert told[1][0] == trial_at(result, x=1).estimate > 9


async def test_what_a_generator_returns_is_its_cost_and_it_must_give_some():
    def train(x):
        yield from [5, math.nan if x == 2 else 4][: 2 * x]
        return 3 if x == 1 else None

    result = await tune_one(at.Objective(train, {"x": [0, 1, 2]}), workers=1)
    assert result.cost == 3 and "yielded nothing" in trial_at(result, x=0).error
    assert "nan, not a finite number" in trial_at(result, x=2).error


async def test_a_hopeless_noisy_config_gets_one_sample_also_on_resume(tmp_path):
    log = SharedLog(tmp_path / "log")

    def load_test(way):
        log.write(way)
        rps = {"slow": 10, "close": 990}.get(way, 1000) * random.gauss(1, 0.01)
        return {"rps": rps, "p99": 900 if way == "late" else 10}

    for ways in (["good"], ["good", "slow", "late", "close"]):
        options = {"objective": "rps", "maximize": True, "limits": "p99 < 20", "noisy": True}
        task = at.Objective(load_test, {"way": ways}, **options)
        result = await tune_one(task, records="tuning", confirm=False)
    calls = log.lines()
    assert calls.count("slow") == calls.count("late") == 1 and calls.count("close") >= 3
    assert trial_at(result, way="late").status == "invalid"


async def test_a_hopeless_function_with_an_objective_gets_one_sample():
    def work(ms):
        time.sleep(ms / 1e3)

    task = at.Function(work, {"ms": [1, 200]}, objective="1 / time", maximize=True)
    result = await tune_one(task, confirm=False)
    assert trial_at(result, ms=200).samples == 1 < trial_at(result, ms=1).samples


def test_a_large_ratio_within_the_noise_is_not_far_behind():
    assert is_far_behind(-0.1, -0.5, 0.01) and not is_far_behind(-0.1, -0.5, 1.0)
    assert not is_far_behind(2.0, 1.0, 0.001)


@pytest.mark.parametrize(
    ("limit", "value", "is_far"),
    [
        ("m < 20", 60, False),
        ("m < 20", 100, True),
        ("m > 1000", 100, True),
        ("10 < m < 12", 13, False),
        ("m == 0", 1, False),
        ("m < 0", 0.01, False),
    ],
)
def test_a_limit_is_far_only_by_a_large_factor(limit, value, is_far):
    assert is_far_outside(Scoring.parse(None, limit, None, ()), {}, {"m": value}) == is_far
