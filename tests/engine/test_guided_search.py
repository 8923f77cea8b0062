"""What steers a search from outside: earlier records, the user's features, the user's strategy."""

import pytest

import aiotune as at
from aiotune.records.workload_distance import UNLIKE, workload_distance
from tests.helpers import SharedLog, statuses, tune_one

SPACE = dict.fromkeys("abcd", range(30))


def needle(scale=1, **options):
    def cost(a, b, c, d):
        return scale * (1 + abs(a - 7) + abs(b - 21) + abs(c - 13) + abs(d - 2))

    return at.Objective(cost, SPACE, **options)


async def test_records_of_another_shape_or_source_guide_but_are_measured_again():
    first = await tune_one(
        needle(workload={"n": 1}), strategy="xgb", trials=150, seed=0, records="r"
    )
    for n in (2.1, 2.2, 2.3, 2.4):  # Nearer, but too scant to crowd it out.
        await tune_one(needle(workload={"n": n}), trials=1, records="r")
    for scale, n in ((1, 2), (3, 1)):
        events = []
        options = {"strategy": "xgb", "trials": 3, "seed": 0, "on_event": events.append}
        warm = await tune_one(needle(scale, workload={"n": n}), records="r", **options)
        assert (len(warm.trials), events[0].resumed) == (3, {"cost": 0})
        assert events[0].guides["cost"] >= 150
        assert warm.cost <= scale * first.cost
    cold = await tune_one(needle(workload={"n": 3}), records="r", warm_start=False, **options)
    assert cold.cost > first.cost + 5
    assert (await tune_one(needle(name="other"), warm_start="r", **options)).cost <= first.cost


async def test_a_folder_to_start_from_that_is_missing_or_unrelated_is_reported(caplog):
    with pytest.raises(at.InputError, match="nowhere"):
        await tune_one(needle(), warm_start="nowhere")
    await tune_one(at.Objective(lambda x: x, {"x": [1]}), records="r")
    await tune_one(needle(), warm_start="r", trials=1)
    assert "r has no records of a like task" in caplog.text


async def test_best_falls_back_to_the_nearest_valid_shape_only_when_asked(caplog):
    for n, dtype in ((64, "f4"), (96, "f4"), (1024, "f4"), (100, "f8")):
        workload = {"n": n, "dtype": dtype}
        await tune_one(
            at.Objective(lambda tile: 1, {"tile": [n // 2]}, name="k", workload=workload),
            records="r",
        )
    best, wanted = at.Best.load("r"), {"n": 128, "dtype": "f4"}
    caplog.clear()
    assert best.get("k", wanted) is None
    assert best.get("k", wanted, nearest=at.Space({"tile": at.divisors(128)})) == {"tile": 32}
    assert best.get("k", wanted, nearest=True) == {"tile": 48}
    assert (
        best.winner("k", wanted, nearest=lambda config: config["tile"] > 99).workload["n"] == 1024
    )
    assert best.get("k", wanted, "none", nearest={"tile": [7]}) == "none"
    assert best.get("k", {"n": 128, "dtype": "f2"}, nearest=True) is None
    assert (
        caplog.messages[0]
        == "k is not tuned for n=128, dtype='f4': using the winner of n=64, dtype='f4'."
    )


def test_shapes_in_text_are_compared_by_their_numbers():
    assert workload_distance("float32[1,64x56]", "float32[1,128x28]") == pytest.approx(2)
    assert workload_distance("M64N64", "M128N64") == 1
    assert (
        workload_distance("FP16", "FP32")
        == workload_distance("float32[8]", "float16[8]")
        == workload_distance([1], [1, 1])
        == UNLIKE
    )


async def test_the_users_features_reach_the_model_and_the_result_says_what_mattered():
    def scramble(a):
        return a * 7919 % 1009

    task = at.Objective(
        lambda a, idle: scramble(a),
        {"a": range(1009), "idle": range(4)},
        features=lambda config: [scramble(config["a"])],
    )
    assert (await tune_one(task, strategy="xgb", trials=50, seed=0, workers=1)).cost <= 2
    task = at.Objective(
        lambda big, small, idle: 5 * big + small,
        dict.fromkeys(["idle", "small", "big"], range(9)),
        maximize=True,
    )
    importance = (await tune_one(task, strategy="random", trials=100, seed=0)).importance
    assert list(importance) == ["big", "small", "idle"]
    assert importance["big"] > 0.8


async def test_conditional_knobs_are_tuned_without_duplicates():
    space = {"algo": ["direct", "tiled"], "tile": at.when("algo == 'tiled'", range(1, 21))}
    task = at.Objective(lambda algo, tile: 5 if tile is None else abs(tile - 9), space)
    result = await tune_one(task, strategy="xgb")
    assert (result.config, len(result.trials)) == ({"algo": "tiled", "tile": 9}, 21)


class Script:
    def __init__(self, *batches):
        self.batches, self.told = list(batches), []

    def ask(self, n):
        return [{"x": x} for x in self.batches.pop(0)] if self.batches else []

    async def tell(self, trials):
        self.told += trials


async def test_a_users_strategy_never_has_a_repeat_or_an_invalid_config_measured(tmp_path):
    shared_log, script = SharedLog(tmp_path / "calls"), Script([1, 2, 1], [99, 3], [2], [4])
    task = at.Objective(
        lambda x: shared_log.write(x) or x, at.Space({"x": range(9)}, "x != 3"), default={"x": 5}
    )
    result = await tune_one(task, strategy=script, workers=1)
    assert shared_log.lines() == ["5", "1", "2", "4"]
    assert result.config == {"x": 1}
    told = [(trial.config["x"], trial.cost) for trial in script.told]
    assert told == [(5, 5), (1, 1), (2, 2), (1, 1), (99, None), (3, None), (2, 2), (4, 4)]


async def test_a_users_strategy_may_get_a_conditional_knob_wrong():
    space, script = {"x": range(3), "t": at.when("x > 0", [1])}, Script([1, 0])
    result = await tune_one(at.Objective(lambda x, t: x, space), strategy=script)
    assert result.config == {"x": 0, "t": None}
    assert sorted(trial.status for trial in script.told) == ["invalid", "ok"]


async def test_a_default_outside_the_space_does_not_make_a_knob_matter():
    space, default = {"x": range(9), "idle": range(9)}, {"x": 8, "idle": -99}
    task = at.Objective(lambda x, idle: x if idle >= 0 else -50, space, default=default)
    assert (await tune_one(task)).importance["x"] > 0.9


class Generations:
    """Proposes nothing until all that it has proposed is told."""

    def __init__(self, space):
        self.configs, self.out = iter(space), 0

    def ask(self, n):
        configs = (
            [] if self.out else [config for _, config in zip(range(3), self.configs, strict=False)]
        )
        self.out += len(configs)
        return configs

    def tell(self, trials):
        self.out = max(self.out - len(trials), 0)


@pytest.mark.parametrize(("size", "trials"), [(1, None), (7, 1), (7, 99)])
async def test_a_class_makes_a_strategy_for_each_task_and_may_wait_for_results(size, trials):
    tasks = [at.Objective(lambda x: x, {"x": range(size)}, name=name) for name in "ab"]
    result = await at.tune(tasks, strategy=Generations, trials=trials, workers=4)
    assert sum(len(task.trials) for task in result.values()) == min(2 * size, trials or 99)


async def test_a_users_strategy_that_only_repeats_itself_is_stopped(caplog):
    script = Script(*[[1]] * 5000)
    assert statuses(
        await tune_one(at.Objective(lambda x: x, {"x": [1, 2]}), strategy=script, workers=1), "x"
    ) == {1: "ok"}
    assert "repeats or outside the space" in caplog.text


@pytest.mark.parametrize(
    ("ask", "kind", "message"),
    [
        (lambda n: 1 / 0, at.TuningError, "the strategy raised ZeroDivisionError"),
        (lambda n: [3], at.InputError, "ask must return configs"),
        (lambda n: [{"y": 1}], at.InputError, "'y', which is not a knob"),
    ],
)
async def test_a_broken_strategy_is_explained(ask, kind, message):
    script = Script()
    script.ask = ask
    with pytest.raises(kind, match=message):
        await tune_one(at.Objective(lambda x: x, {"x": [1]}), strategy=script)
