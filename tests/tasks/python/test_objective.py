import asyncio
import os
import random
import sys

import pytest

import aiotune as at
from tests.helpers import SharedLog, run_shown_command, trial_at, tune_one, wait_until


@pytest.mark.both_loops
async def test_the_default_search_finds_the_bottom_of_a_large_space():
    def bowl(x, y, z):
        return abs(x - 7) + abs(y - 21) + abs(z - 13)

    space = dict.fromkeys("xyz", range(30))
    result = await at.tune(at.Objective(bowl, space), trials=250, seed=0)
    assert result["bowl"].cost <= 1
    assert len({str(trial.config) for trial in result["bowl"].trials}) == 250
    assert result.reason == "trials"


async def test_maximize_keeps_the_sign_and_steers_the_search():
    task = at.Objective(lambda x, y: x + y - 500, dict.fromkeys("xy", range(100)), maximize=True)
    result = (await at.tune(task, trials=120, seed=0, records="r"))["<lambda>"]
    assert result.cost == max(trial.cost for trial in result.trials) >= -308
    assert at.Best.load("r").get("<lambda>") == result.config


async def test_each_config_is_called_once_and_several_at_a_time(tmp_path):
    log = SharedLog(tmp_path / "calls")

    def meet(x):
        log.write(x)
        wait_until(lambda: len(log.lines()) >= 3)
        return x

    result = await at.tune(at.Objective(meet, {"x": range(9)}), workers=3)
    assert sorted(log.lines()) == list("012345678")
    assert all(trial.status == "ok" for trial in result["meet"].trials)
    assert result.reason == "exhausted"


async def test_a_noisy_objective_is_sampled_the_more_the_closer_it_is():
    noise = random.Random(0)
    task = at.Objective(
        lambda x: x + noise.gauss(0, 0.5), {"x": [0, 50, 3, -3]}, noisy=True, name="noisy"
    )
    result = (await at.tune(task, strategy="grid"))["noisy"]
    assert result.config == {"x": -3}
    assert trial_at(result, x=50).samples == 1
    assert trial_at(result, x=3).samples == 3 < trial_at(result, x=-3).samples


async def test_an_objectives_worker_starts_without_asyncio_or_numpy():
    task = at.Objective(lambda name: name in sys.modules, {"name": ["asyncio", "numpy"]})
    assert [trial.cost for trial in (await tune_one(task)).trials] == [0, 0]


async def test_an_async_objective_is_awaited():
    async def later(x):
        await asyncio.sleep(0)
        return x

    assert (await at.tune(at.Objective(later, {"x": [2, 1]})))["later"].cost == 1


@pytest.mark.both_loops
async def test_failures_are_data():
    def faulty(way):
        match way:
            case "raise":
                raise KeyError("no such tile")
            case "refuse":
                raise at.InvalidConfig("too wide")
            case "exit":
                sys.exit(3)
            case "_exit":
                os._exit(0)
            case "abort":
                print("last words")
                os.abort()
            case "chatter":
                os.write(1, bytes(range(256)) * 4096)
                os.write(2, b"x" * 5_000_000)
                return len(sys.stdin.read())
        return {"nan": float("nan"), "none": None, "text": "1"}[way]

    expected = {
        "raise": ("run_error", "KeyError: 'no such tile'"),
        "refuse": ("invalid", "too wide"),
        "exit": ("run_error", "SystemExit: 3"),
        "_exit": ("crashed", "exited with status 0"),
        "abort": ("crashed", "last words"),
        "nan": ("run_error", "returned nan"),
        "none": ("run_error", "returned None"),
        "text": ("run_error", "returned '1'"),
    }
    result = (await at.tune(at.Objective(faulty, {"way": [*expected, "chatter"]})))["faulty"]
    assert (result.config, result.cost) == ({"way": "chatter"}, 0)
    for way, (status, words) in expected.items():
        trial = trial_at(result, way=way)
        assert (trial.status, trial.cost) == (status, None)
        assert words in trial.error


async def test_one_reason_stops_the_task_though_its_numbers_differ():
    def broken(x):
        raise ValueError(f"cannot use {x} here")

    with pytest.raises(at.TuningError, match=r"all of the first 1\d candidates") as caught:
        await at.tune(at.Objective(broken, {"x": range(10**6)}), workers=2)
    assert "ValueError: cannot use" in run_shown_command(caught.value).stderr


async def test_several_reasons_are_grouped():
    task = at.Objective(lambda x: [][0] if x % 3 else 1 / 0, {"x": range(30)}, name="mixed")
    with pytest.raises(at.TuningError) as caught:
        await at.tune(task, strategy="grid")
    assert "20 failed to run:\n  IndexError" in str(caught.value)
    assert "10 failed to run:\n  ZeroDivisionError" in str(caught.value)


async def test_declared_invalid_configs_never_stop_a_task():
    def picky(x):
        if x != 57:
            raise at.InvalidConfig
        return 1

    assert (await at.tune(at.Objective(picky, {"x": range(100)})))["picky"].config == {"x": 57}


async def test_a_hopeless_task_leaves_its_budget_to_the_others():
    space = {"x": range(1000)}
    tasks = [at.Objective(lambda x: 1 / 0, space, name="bad"), at.Objective(abs_of, space)]
    result = await at.tune(tasks, trials=100, strategy="random", workers=2)
    assert result["bad"].config is result["bad"].cost is None
    assert "ZeroDivisionError" in result["bad"].error
    assert len(result["abs_of"].trials) > 80


def abs_of(x):
    return abs(x)
