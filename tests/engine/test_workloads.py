"""Runs in which one name has several workloads."""

import asyncio
import pickle
from types import SimpleNamespace

import pytest

import aiotune as at
from aiotune.engine.race.confirmation import Confirmation
from aiotune.engine.search_client import SearchClient
from aiotune.engine.task_state import TaskState
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.records import log
from aiotune.records.record import TaskKey

TILES = [1, 2, 4, 8, 16, 32]
SIZES = [3, 4, 8, 12, 16, 24, 32, 48, 64, 96]


def cost(tile, unroll, n):
    return 1 + (n % tile) / n + 1 / tile + abs(unroll - 2) / 10


def gemm(sizes=SIZES, function=cost, **options):
    space = at.Space({"tile": TILES, "unroll": [1, 2, 3]}, where=["tile <= n"])
    workloads = [{"n": n} for n in sizes]
    return at.Objective(function, space, name="gemm", workloads=workloads, **options)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def notices(events, text):
    return [event.message for event in of_kind(events, at.Notice) if text in event.message]


def recorded_pairs(folder):
    trials = [record for record in log.read(folder, pytest.fail) if record.kind == "trial"]
    return [(r.task_key.workload["n"], *r.trial.config.values()) for r in trials]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder, events = tmp_path_factory.mktemp("records"), []
    options = {"trials": 30, "seed": 0, "confirm": False, "on_event": events.append}
    return at.tune_sync(gemm(), records=folder, **options), events, folder


def test_trials_counts_pairs_and_every_workload_has_one_before_any_has_two(tuned):
    result, events, _ = tuned
    order = [event.workload["n"] for event in of_kind(events, at.TrialFinished)]
    assert len(order) == sum(len(each.trials) for each in result.values()) == 30
    assert set(order[: len(SIZES) + 2]) == set(SIZES)  # Two workers may finish out of order.
    (start,) = of_kind(events, at.RunStarted)
    assert (start.resumed, start.best) == ({"gemm": 0}, {"gemm": None})
    assert start.workloads == {"gemm": [{"n": n} for n in SIZES]}


def test_a_result_is_a_mapping_by_name_and_workload(tuned):
    result = tuned[0]
    assert list(result) == [("gemm", {"n": n}) for n in SIZES]
    assert [each.workload["n"] for each in dict(result).values()] == SIZES
    for (name, workload), each in result.items():
        assert each is result[name, dict(workload)]
        assert each.cost == cost(**each.config, **workload)
    assert ("gemm", {"n": 5}) not in result
    assert "10 workloads, 10 with a winner" in repr(result)
    assert pickle.loads(pickle.dumps(result))["gemm", {"n": 8}] == result["gemm", {"n": 8}]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("gemm", r"has 10 workloads.*result\['gemm', \{'n': 3\}\]"),
        (("gemm", {}), "lacks the key 'n'"),
        (("gemm", {"n": 8, "m": 1}), "unknown key 'm'"),
        (("gemm", {"n": 5}), r"\(n=5\) was not tuned"),
        (("gemm", 8), "a workload is a dict"),
        (("gem", {"n": 8}), "Did you mean 'gemm'"),
    ],
)
def test_a_wrong_key_says_what_is_wrong(tuned, key, message):
    with pytest.raises(KeyError, match=message):
        tuned[0][key]


async def test_dispatch_inside_a_loop_measures_and_records_the_missing_pairs(tmp_path):
    task = gemm(default=lambda n: {"tile": 1 if n < 96 else 2, "unroll": 2})
    result = await at.tune(task, trials=10, records=tmp_path)
    before = recorded_pairs(tmp_path)
    dispatch = result.dispatch("gemm", variants=1)
    after = recorded_pairs(tmp_path)
    served = {(n, *dispatch.get({"n": n}).values()) for n in SIZES}
    assert not served <= set(before)
    assert served <= set(after)
    assert len(set(after)) == len(after)
    assert len(dispatch.configs) == 1


async def test_dispatch_does_not_measure_a_task_that_has_changed(tmp_path, caplog):
    source = tmp_path / "f.c"
    source.write_text("void f(float *y, int n) { for (int i = 0; i < n; i++) y[i] = U; }")
    workloads = [{"n": n} for n in (8, 16, 32)]
    task = at.CKernel(
        source,
        function="f",
        space={"U": range(100)},
        default=lambda n: {"U": n},
        workloads=workloads,
        args=lambda rng, n: (at.out(n, "f4"), n),
    )
    result = await at.tune(task, trials=3, strategy="random", confirm=False, records="r")
    source.write_text(source.read_text().replace("= U", "= U + 1"))
    before = sorted(path.name for path in tmp_path.rglob("*.jsonl"))
    assert len(result.dispatch("f", variants=1).configs) == 1
    assert before == sorted(path.name for path in tmp_path.rglob("*.jsonl"))
    assert "has changed since the run" in caplog.text


@pytest.mark.parametrize("sizes", [[*SIZES, 80], [80]])
async def test_a_new_workload_starts_from_the_records_of_the_others(tuned, tmp_path, sizes):
    for file in tuned[2].glob("*.jsonl"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    events, resumed = [], 30 if len(sizes) > 1 else 0
    options = {"trials": resumed + 1, "seed": 0, "confirm": False, "on_event": events.append}
    result = await at.tune(gemm(sizes), records=tmp_path, **options)
    (start,), (trial,) = of_kind(events, at.RunStarted), of_kind(events, at.TrialFinished)
    assert (start.resumed["gemm"], start.guides["gemm"]) == (resumed, 30 - resumed)
    assert trial.workload == {"n": 80}
    costs = sorted(cost(tile, unroll, 80) for tile in TILES for unroll in (1, 2, 3))
    assert result["gemm", {"n": 80}].cost <= costs[len(costs) // 2]


async def test_workloads_that_fail_do_not_stop_the_others_and_share_their_notices():
    def arguments(rng, n):
        if n in (5, 6, 7):
            raise RuntimeError("no such size")
        return (n,)

    def kernel(n, *, tile):
        if n == 9:
            raise RuntimeError("never works")
        return n

    events, workloads = [], [{"n": n} for n in (-1, 0, 5, 6, 7, 8, 9)]
    space = at.Space({"tile": [1, 2]}, where=["tile <= n"])
    task = at.Function(kernel, space, args=arguments, workloads=workloads)
    result = await at.tune(task, confirm=False, on_event=events.append)
    errors = {each.workload["n"]: each.error for each in result.values()}
    assert errors.pop(8) is None
    assert len(result["kernel", {"n": 8}].trials) == 2
    for n, cause in {0: "No config is valid", 6: "no such size", 9: "never works"}.items():
        assert errors[n].startswith(f"kernel (n={n}): ")
        assert cause in errors[n]
    assert len(notices(events, "no such size")) == 1
    assert len(notices(events, "and 1 more workload: No config is valid")) == 1
    assert len(notices(events, "no winner for 6 of its 7 workloads")) == 1


async def test_a_fault_of_every_workload_is_raised_and_said_once():
    def arguments(rng):
        raise RuntimeError("no arguments")

    workloads = [{"n": n} for n in range(12)]
    task = at.Function(lambda x, *, tile: x, {"tile": [1]}, args=arguments, workloads=workloads)
    with pytest.raises(at.InputError, match="and 11 more workloads") as raised:
        await at.tune(task, strategy="grid")
    assert str(raised.value).count("more workloads") == 1
    with pytest.raises(at.InputError, match="and 1 more workload: No config is valid"):
        await at.tune(gemm([0, -1]))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"workload": {"n": 1}}, {"workload": {"m": 1}}, "same keys"),
        ({"workload": {"n": 1}}, {"workloads": [{"n": 2}, {"n": 1}]}, "duplicate workload"),
        ({"workload": {"x": 1}}, {"workload": {"x": 2}}, "both a knob and a key"),
        ({"workload": {"n": 1}}, {"workload": {"n": 2}, "maximize": True}, "one kind of cost"),
        ({}, {}, "Duplicate task name"),
    ],
)
def test_tasks_of_one_name_must_be_workloads_of_one_task(first, second, message):
    tasks = [at.Objective(lambda x: x, {"x": [1]}, name="f", **each) for each in (first, second)]
    with pytest.raises(at.InputError, match=message):
        at.tune_sync(tasks)


async def test_each_workload_gets_a_users_strategy_with_its_own_space_and_a_share_by_weight():
    class Walk:
        def __init__(self, space):
            self.configs = iter(space)

        def ask(self, n):
            return [next(self.configs)]

        def tell(self, trials):
            assert all(trial.status == "ok" for trial in trials)

    task = gemm([4, 64], lambda tile, unroll, n: 1000 / n, weight=[1, 3])
    result = await at.tune(task, trials=16, strategy=Walk, confirm=False)
    assert [len(each.trials) for each in result.values()] == [4, 12]


async def test_early_stopping_closes_each_workload_of_a_joint_search():
    task = gemm([32, 64], lambda tile, unroll: 1.0)
    result = await at.tune(task, early_stopping=3, confirm=False)
    assert result.reason == "early_stopping"
    assert [len(each.trials) for each in result.values()] == [4, 4]


async def test_a_group_goes_on_apart_if_the_cost_model_keeps_failing(monkeypatch):
    async def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(SearchClient, "_exchange_jointly", time_out)
    result = await at.tune(gemm([2, 4]), confirm=False)
    assert [len(each.trials) for each in result.values()] == [6, 9]


async def test_no_time_is_held_back_until_every_task_has_a_trial(clock):
    clock.charge_samples(10)
    space = {"x": range(9)}
    tasks = [at.Objective(lambda x: x, space, name=f"t{n}", noisy=True) for n in range(50)]
    options = {"workers": 1, "strategy": "grid", "records": "r", "timing": at.Timing(repeat=1)}
    await at.tune(tasks[:5], trials=10, confirm=False, **options)  # Each has a race to hold.
    result = await at.tune(tasks, seconds=500, **options)
    assert all(each.trials for each in result.values())


def reserve(count, costs, *, grouped=False):
    """The seconds of 100 that are held back for so many tasks, each with trials of these costs."""
    task, key = at.Function(lambda x: x, {"x": [0]}), TaskKey("f", {}, "", {})
    states = [TaskState(task, SimpleNamespace(rivals=()), key, ()) for _ in range(count)]
    if grouped:
        WorkloadGroup(states)
    for state in states:
        for x, seconds in enumerate(costs):
            state.restore(str(x), at.Trial({"x": x}, at.Status.OK, seconds, samples=1))
    runner = SimpleNamespace(seconds_to_start=lambda *_: 0.5)
    return Confirmation(runner, dict.fromkeys(states), None).seconds_to_reserve(100, states)


def test_time_is_held_back_only_for_rivals_and_little_of_it_for_a_large_group():
    assert reserve(100, [0.01]) == 0
    assert reserve(100, [0.011, 0.01]) == 40
    assert reserve(100, [0.011, 0.01], grouped=True) == pytest.approx(5)
    assert reserve(100, [0.05, 0.01], grouped=True) == 0
    assert reserve(3, [0.05, 0.01], grouped=True) == reserve(3, [0.05, 0.01]) > 0


async def test_a_large_group_spends_little_on_races_unless_it_is_asked_to(clock):
    clock.charge_samples(1)
    events, task = [], gemm(range(40, 52), noisy=True)
    options = {"workers": 1, "strategy": "random", "records": "r", "on_event": events.append}
    result = await at.tune(task, trials=200, timing=at.Timing(repeat=1), **options)
    assert 0 < len(of_kind(events, at.RaceFinished)) < 4
    assert sum(each.drift is not None for each in result.values()) == 1
    assert len(notices(events, "not confirmed")) == 1
    result = await at.tune(task, trials=0, **options)
    assert all(each.interval for each in result.values())


async def test_dispatch_from_a_thread_while_the_engine_is_open():
    async with at.Engine() as engine:
        result = await engine.start(gemm([4, 64]), trials=2, strategy="random", seed=0).result()
        dispatch = await asyncio.to_thread(result.dispatch, "gemm", variants=1)
    assert dispatch.get({"n": 1000}) == dispatch.get({"n": 4})
    assert not dispatch.unchecked
