"""The winner is real: the statistics by simulation, then the whole path with real workers."""

import math
import os
import random
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotune as at
from aiotune.engine.race.drift import Drift
from aiotune.engine.race.estimates import student_t
from aiotune.engine.race.race import MAX_SAMPLES, Race
from tests.helpers import SharedLog, spin, statuses, tune_one

ONE_SAMPLE_AT_A_TIME = {"workers": 1, "timing": at.Timing(repeat=1), "run_timeout": 1000}


def notices(events):
    return [event.message for event in events if isinstance(event, at.Notice)]


def simulate(costs, seed, drift=0.0, **kind):
    rng, taken = random.Random(seed), 0
    race = Race(len(costs), len(costs) - 1, **{"timed": True, "maximize": False} | kind)
    while order := race.next_round():
        samples = {}
        for candidate in order:
            taken += 1
            noise = rng.gauss(1, 0.05) * (2 if rng.random() < 0.1 else 1)
            samples[candidate] = (
                costs[candidate] * noise * (1 + drift * math.sin(seed + taken / 60))
            )
        race.add(samples)
    assert taken <= MAX_SAMPLES
    return race.result()


@pytest.mark.parametrize("drift", [0, 0.2])
def test_a_small_lead_is_found_among_many_rivals(drift):
    assert sum(simulate([0.95] + [1] * 19, seed, drift).winner == 0 for seed in range(40)) >= 37


def test_intervals_hold_the_truth_and_are_narrow():
    results = [simulate([1, 1.5], seed) for seed in range(100)]
    assert sum(result.interval[0] <= 1 <= result.interval[1] for result in results) >= 91
    assert (
        sum(result.speedup_interval[0] <= 1.5 <= result.speedup_interval[1] for result in results)
        >= 91
    )
    assert sum(result.interval[1] - result.interval[0] < 0.15 for result in results) >= 85
    assert not any(result.tied for result in results)


def test_equals_are_called_a_tie():
    assert sum(bool(simulate([1, 1, 2], seed).tied) for seed in range(30)) >= 26


def test_a_negative_objective_is_maximised():
    result = simulate([-2, -1, -3], 0, timed=False, maximize=True)
    assert (result.winner, result.speedup_interval) == (1, None)
    assert result.interval[0] < -1 < result.interval[1]
    assert result.default_cost == pytest.approx(-3, rel=0.1)


@settings(max_examples=40)
@given(st.lists(st.sampled_from([1e-9, 1.0, 1.0, 2.0, 1e6]), min_size=1, max_size=9), st.data())
def test_any_samples_give_a_winner_inside_its_interval(samples, data):
    rng, count = data.draw(st.randoms(use_true_random=True)), data.draw(st.integers(1, 4))
    race = Race(count, 0, timed=data.draw(st.booleans()), maximize=False)
    while (order := race.next_round()) and race.rounds < 15:
        race.add({candidate: rng.choice(samples) for candidate in order})
        if count > 1 and race.rounds == 4 and not race.failed:
            race.remove(1)
    result = race.result()
    assert result.interval[0] <= result.cost <= result.interval[1]
    assert not race.failed & {result.winner, *result.tied}


@pytest.mark.parametrize(("freedom", "table"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_students_t_agrees_with_the_table(freedom, table):
    assert student_t(1.96, freedom) == pytest.approx(table, rel=0.025)


def test_drift_carries_over_from_one_leader_to_the_next():
    drift = Drift()
    for config, cost in (("a", 10), ("a", 20), ("b", 8), ("b", 12)):
        drift.observe({"k": config}, [cost, cost * 1.01, cost * 2])
    assert (drift.level, drift.ratio) == pytest.approx((3, 3))


def lucky_in_its_first_worker(shared_log, **options):
    def cost(k):
        shared_log.write(os.getpid(), k)
        first = shared_log.lines()[0].split()[0] == str(os.getpid())
        return {"lucky": 5 if first else 12, "good": 10, "default": 20}[k] + random.gauss(0, 0.1)

    space = {"k": ["lucky", "good"]}
    return at.Objective(cost, space, noisy=True, default={"k": "default"}, **options)


@pytest.mark.both_loops
async def test_finalists_take_turns_in_a_fresh_worker_and_luck_is_found_out(tmp_path):
    shared_log, events = SharedLog(tmp_path / "calls"), []
    task = lucky_in_its_first_worker(shared_log)
    result = await tune_one(task, records="r", on_event=events.append)
    assert (result.config, result.tie, result.tied) == ({"k": "good"}, False, [])
    assert 9.5 < result.interval[0] <= result.cost <= result.interval[1] < 10.5
    assert result.default_cost == pytest.approx(20, abs=0.5)
    assert len(result.trials) == 3
    calls = [line.split() for line in shared_log.lines()]
    raced = [k for pid, k in calls if pid != calls[0][0]]
    assert {*raced[:3]} == {*raced[3:6]} == {"lucky", "good", "default"}
    assert [type(event) for event in events[-3:]] == [
        at.RaceStarted,
        at.RaceFinished,
        at.RunFinished,
    ]
    (winner,) = at.Best.load("r")
    assert (winner.config, winner.cost) == (result.config, result.cost)

    files = os.listdir("r")
    assert await tune_one(task, records="r") == result
    assert (len(shared_log.lines()), os.listdir("r")) == (len(calls), files)


async def test_without_the_race_luck_wins_and_a_later_run_confirms(tmp_path):
    task = lucky_in_its_first_worker(SharedLog(tmp_path / "calls"))
    hasty = await tune_one(task, records="r", confirm=False)
    assert (hasty.config, hasty.interval, hasty.tie) == ({"k": "lucky"}, None, None)
    assert (
        (await tune_one(task, records="r")).config == at.Best.load("r").get("cost") == {"k": "good"}
    )


async def test_more_trials_are_raced_again_and_a_narrower_space_loses_its_winner():
    async def winner(values, **options):
        task = at.Objective(lambda x: x + random.gauss(0, 0.01), {"x": values}, noisy=True)
        result = await tune_one(task, records="r", **options)
        assert at.Best.load("r").get("<lambda>") == result.config
        return result.config["x"], result.tie

    assert await winner([3, 4]) == (3, False)
    assert await winner([3, 4, 5], confirm=False) == (3, False)
    assert await winner([2, 3], confirm=False) == (2, None)
    assert await winner([1, 2, 3]) == (1, False)
    assert await winner([2, 3], confirm=False) == (2, None)
    assert await winner([3, 4]) == (3, False)
    assert await winner([1, 2, 3, 4], confirm=False) == (1, None)


async def test_a_kernel_that_needs_what_another_left_behind_is_retracted(tmp_path, caplog):
    shared_log = SharedLog(tmp_path / "workers")

    def kernel(k):
        if not shared_log.lines():
            shared_log.write(os.getpid())
        spin(0.002 if k == "honest" else 0.0015)
        return int(k == "honest" or shared_log.lines() == [str(os.getpid())])

    task = at.Function(kernel, {"k": ["honest", "dependent"]}, reference=lambda: 1)
    for _ in range(2):
        result = await tune_one(task, records="r")
        assert statuses(result, "k") == {"honest": "ok", "dependent": "wrong_answer"}
        assert result.config == at.Best.load("r").get("kernel") == {"k": "honest"}
    assert caplog.text.count("k='dependent' worked at first") == 1


async def test_if_the_only_finalist_fails_nothing_wins(tmp_path):
    shared_log = SharedLog(tmp_path / "workers")

    def kernel(k):
        if not shared_log.lines():
            shared_log.write(os.getpid())
        return shared_log.lines() == [str(os.getpid())]

    with pytest.raises(at.TuningError, match="wrong answer"):
        await tune_one(at.Function(kernel, {"k": [1]}, reference=lambda: True), records="r")
    assert len(at.Best.load("r")) == 0


async def test_a_budget_of_seconds_leaves_room_for_the_race(clock):
    clock.charge_samples(5)
    task, start = at.Objective(lambda x: x, {"x": range(10**6)}, noisy=True), clock.now()
    result = await at.tune(task, seconds=1000, strategy="grid", **ONE_SAMPLE_AT_A_TIME)
    assert (result.reason, result["<lambda>"].interval) == ("seconds", (0, 0))
    assert 800 < clock.now() - start < 1100


async def test_configs_with_one_binary_are_a_tie_and_a_resumed_race_builds_them_again():
    source = "#include <unistd.h>\nvoid f(void) { usleep(K); }"
    task = at.CKernel(
        source, "f", {"K": [20_000], "UNUSED": [1, 2]}, default={"K": 70_000, "UNUSED": 1}
    )
    await tune_one(task, records="r", confirm=False)
    result = await tune_one(task, records="r")
    assert result.tied == [{"K": 20_000, "UNUSED": 3 - result.config["UNUSED"]}]
    assert 1 < result.speedup_interval[0] <= result.speedup <= result.speedup_interval[1]


async def test_drift_is_noticed_and_the_best_is_found_though_it_came_in_a_slow_spell(clock):
    clock.charge_samples(1)

    def cost(x):
        if x == 40:
            Path("slow").touch()
        return (0.9 if x == 99 else 1 + x / 1000) * (2 if Path("slow").exists() else 1)

    events = []
    task = at.Objective(cost, {"x": range(100)}, noisy=True)
    result = await tune_one(task, on_event=events.append, workers=1)
    assert (result.config, result.drift) == ({"x": 99}, pytest.approx(2))
    assert ["2.00-fold" in message for message in notices(events)] == [True]


def test_plain_noise_is_not_taken_for_drift():
    def is_notable(rng):
        drift = Drift()
        for _ in range(8):
            drift.observe({"k": 1}, [rng.gauss(10, 2) for _ in range(3)])
        return drift.is_notable

    assert sum(is_notable(random.Random(seed)) for seed in range(100)) <= 20


def test_outcomes_of_zero_or_one_are_averaged():
    def winner(rng, rates=(0.6, 0.95, 0.7, 0.62)):
        race = Race(len(rates), None, timed=False, maximize=True)
        while order := race.next_round():
            race.add({candidate: float(rng.random() < rates[candidate]) for candidate in order})
        return race.result().winner

    assert sum(winner(random.Random(seed)) == 1 for seed in range(20)) >= 16


@pytest.mark.parametrize("wrong", [lambda calls: calls > 14, lambda calls: calls % 5 == 4])
async def test_a_kernel_that_is_wrong_only_at_times_does_not_win(wrong):
    calls = []

    def kernel(k):
        spin(0.002 if k == "honest" else 0.001)
        calls.extend([k] * (k == "flaky"))
        return int(k == "honest" or not wrong(len(calls)))

    result = await tune_one(at.Function(kernel, {"k": ["honest", "flaky"]}, reference=lambda: 1))
    assert statuses(result, "k") == {"honest": "ok", "flaky": "wrong_answer"}


async def test_an_outage_during_the_race_retracts_nothing(caplog):
    def cost(x):
        if Path("down").exists():
            raise ConnectionError("the server is down")
        return x

    task = at.Objective(cost, {"x": range(3)}, noisy=True)
    await tune_one(task, records="r", confirm=False)
    Path("down").touch()
    result = await tune_one(task, records="r")
    assert (set(statuses(result, "x").values()), result.interval) == ({"ok"}, None)
    assert "not confirmed: the finalists no longer run: ConnectionError" in caplog.text


async def test_a_finalist_that_timed_out_comes_back_with_more_time():
    task = at.Objective(lambda x: time.sleep(0.5 - x / 2) or x, {"x": [0, 1]}, noisy=True)
    once = {"records": "r", "timing": at.Timing(repeat=1)}
    await tune_one(task, confirm=False, **once)
    assert statuses(await tune_one(task, run_timeout=0.3, **once), "x") == {0: "timeout", 1: "ok"}
    assert (await tune_one(task, confirm=False, **once)).config == {"x": 0}


@pytest.mark.parametrize("order", [1, -1])
async def test_of_two_runs_in_one_folder_the_one_that_saw_more_has_the_last_word(order):
    task = at.Objective(lambda x: 100 - x, {"x": range(9)}, noisy=True)
    for trials in (9, 3)[::order]:
        await tune_one(task, records=f"r{trials}", trials=trials)
    for file in Path("r3").iterdir():
        file.rename(Path("r9", file.name))
    assert at.Best.load("r9").get("<lambda>") == {"x": 8}


async def test_a_thread_left_spinning_goes_with_its_worker():
    def cost(k):
        if k == "spinner":
            threading.Thread(target=spin, args=(20,), daemon=True).start()
        return threading.active_count()

    result = await tune_one(at.Objective(cost, {"k": ["spinner", "next"]}), workers=1)
    assert [trial.cost for trial in result.trials] == [2, 1]


async def test_a_race_that_does_not_fit_is_reported_and_a_later_run_holds_it(clock):
    clock.charge_samples(5)
    events = []
    task = at.Objective(lambda x: x, {"x": range(99)}, noisy=True)
    options = {"records": "r", **ONE_SAMPLE_AT_A_TIME}
    assert (await tune_one(task, seconds=100, on_event=events.append, **options)).interval is None
    assert any("not confirmed" in message for message in notices(events))
    assert (await tune_one(task, trials=0, **options)).interval == (0, 0)
