"""Every strategy on continuous knobs, with several objectives, and under limits."""

import functools
import itertools
import math
from random import Random

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import aiotune as at
from aiotune.search.importance import importance
from aiotune.search.knob_space import KnobSpace
from aiotune.search.registry import STRATEGIES
from aiotune.search.surrogate.hypervolume import HypervolumeImprovement, undominated_boxes
from aiotune.search.surrogate.warped_gp import Warp
from aiotune.search.worker import SearchWorker

every_strategy = pytest.mark.parametrize("name", STRATEGIES)
CUBE = at.Space(dict.fromkeys("xyz", at.uniform(0, 1)))
MIXED = at.Space(
    {
        "algo": ["a", "b", "c"],
        "x": at.when("algo != 'c'", at.uniform(-1, 1)),
        "n": at.when("algo == 'b'", at.log_uniform(1, 1e5, integer=True)),
        "y": at.log_uniform(0.01, 100),
    },
    "x + y <= 20",
)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def search(name, space, measure, trials, *, batch=1, trade_offs=False, hints=()):
    """`measure` gives a loss, or with `trade_offs` a pair of the losses and the excesses."""
    worker = SearchWorker({"task": functools.partial(KnobSpace, space)}, 0)
    worker.start("task", name, [], hints, trade_offs)
    results, latest = [], []
    while len(results) < trials and (configs := worker.exchange("task", latest, batch)):
        latest = [(c, *(measure(**c) if trade_offs else [measure(**c)])) for c in configs[::-1]]
        results += latest
    return results


def bowl(x, y, z):
    return (x - 0.8) ** 2 + (y - 0.7) ** 2 + (z - 0.3) ** 2


def mixed(algo, x, n, y):
    own = {"a": 1, "b": math.log((n or 1) / 777) ** 2 / 20, "c": 2}[algo]
    return own + ((x or 0) - 0.3) ** 2 + math.log(y / 3) ** 2 / 10


def zdt2(x, y, z):
    """The front is hollow. Its hypervolume from (1, 1) is a third."""
    distance = 1 + 4.5 * (y + z)
    return [x, distance * (1 - (x / distance) ** 2)], []


def area(points, reference=1):
    total, level = 0, reference
    for first, second in sorted(points):
        total += max(reference - first, 0) * max(level - second, 0)
        level = min(level, second)
    return total


@every_strategy
@pytest.mark.parametrize("objectives", [1, 3])
def test_proposes_valid_and_distinct_configs_whatever_it_is_told(name, objectives):
    rng, odd = Random(0), [0.0, 0.0, 1.0, 1e-320, 1e308, -1e308, math.inf, math.nan]

    def measure(**_):
        numbers = [rng.choice([*odd, *[rng.random()] * 16]) for _ in range(objectives + 1)]
        return rng.choice([None, *[numbers[1:]] * 5]), rng.choice([[], [numbers[0] - 0.7]])

    configs = [result[0] for result in search(name, MIXED, measure, 32, batch=4, trade_offs=True)]
    assert all(config in MIXED for config in configs)
    assert len({repr(config) for config in configs}) == 32


@every_strategy
def test_exhausts_a_small_space_with_two_objectives(name):
    space = at.Space({"a": at.log_uniform(1, 9, integer=True), "b": [*"uvwx"]}, "a != 4")
    results = search(name, space, lambda a, b: ([a, ord(b) - a], []), 99, batch=3, trade_offs=True)
    assert sorted(repr(result[0]) for result in results) == sorted(map(repr, space))


@pytest.mark.parametrize(
    ("name", "trials"), [("xgb", 50), ("ga", 400), ("sa", 400), ("descent", 400)]
)
def test_finds_a_mixed_optimum(name, trials):
    assert min(loss for _, loss in search(name, MIXED, mixed, trials)) < 2e-3


@pytest.mark.parametrize(
    ("name", "trials"), [("xgb", 40), ("ga", 400), ("sa", 400), ("descent", 400)]
)
def test_finds_a_hollow_front(name, trials):
    found, by_chance = (
        area(losses for _, losses, _ in search(strategy, CUBE, zdt2, trials, trade_offs=True))
        for strategy in (name, "random")
    )
    assert found > 0.27 > 2 * by_chance


def test_a_seed_repeats_a_search():
    assert search("xgb", MIXED, mixed, 16, batch=2) == search("xgb", MIXED, mixed, 16, batch=2)


def test_the_model_finds_an_optimum_on_a_constraint():
    space = at.Space(CUBE.knobs, "x + y <= 1")
    assert min(loss for _, loss in search("xgb", space, bowl, 30)) < 0.125 + 1e-3


def test_the_model_finds_the_small_region_that_a_limit_allows():
    def measure(x, y, z):  # One point in 1,500 passes.
        return x, [bowl(x, y, z) - 0.003]

    results = search("xgb", CUBE, measure, 36, trade_offs=True)
    assert min(x for _, x, (excess,) in results if excess <= 0) < 0.8 - 0.003**0.5 + 0.005


def test_the_model_learns_a_limit_on_discrete_knobs():
    def measure(x, y, z):  # One point in 1,500 passes.
        return x, [bowl(x / 50, y / 50, z / 50) - 0.003]

    results = search("xgb", at.Space(dict.fromkeys("xyz", range(50))), measure, 36, trade_offs=True)
    assert min(x for _, x, (excess,) in results if excess <= 0) == 38


@pytest.mark.parametrize("name", ["xgb", "ga"])
def test_a_limit_that_is_never_broken_changes_nothing(name):
    space = at.Space(dict.fromkeys("xyz", range(9)))
    limited = search(name, space, lambda **c: (bowl(**c), [-1.0]), 20, batch=2, trade_offs=True)
    assert [result[:2] for result in limited] == search(name, space, bowl, 20, batch=2)


@pytest.mark.parametrize("bad", [None, 1e9])
def test_the_model_keeps_out_of_a_bad_region(bad):
    results = search("xgb", CUBE, lambda x, y, z: bad if y > 0.8 else bowl(x, y, z), 50)
    losses = [loss for _, loss in results if loss != bad]
    assert len(losses) > 35 and min(losses) < 2e-3


def test_hints_from_a_wider_range_are_tried_first():
    rng = Random(0)
    configs = [{name: rng.uniform(0, 2) for name in "xyz"} for _ in range(40)]
    hints = [({"x": 0.8, "y": 0.7, "z": -1 / 3}, -1.0), *((c, bowl(**c)) for c in configs)]
    results = search("xgb", CUBE, bowl, 24, hints=[hints])
    assert results[0][0] == {"x": 0.8, "y": 0.7, "z": 0}
    assert min(loss for _, loss in results) < 0.01


def test_importance_tells_continuous_knobs_apart():
    results = search("random", CUBE, lambda x, y, z: 3 * x + y, 60)
    shares = importance(*zip(*results, strict=True))
    assert shares["x"] > 0.7 and shares["y"] > 0.03 > shares["z"]


@pytest.mark.parametrize("objectives", [2, 3, 5])
def test_the_boxes_hold_each_undominated_cell_once(objectives):
    random = np.random.default_rng(objectives)
    centres = np.array(list(itertools.product(np.arange(-1, 4) + 0.5, repeat=objectives)))[:, None]
    for _ in range(10):
        front = random.integers(0, 5, (6, objectives))
        lower, upper = undominated_boxes(front, np.full(objectives, 4))
        holders = ((lower < centres) & (centres < upper)).all(axis=2).sum(axis=1)
        assert (holders == ~(front < centres).all(axis=2).any(axis=1)).all()


def test_expected_hypervolume_improvement_agrees_with_sampling():
    front, means, stds = [[0.0, 0.8], [0.3, 0.3], [0.8, 0.0]], (0.2, 0.4), (0.2, 0.3)
    improvement = HypervolumeImprovement(np.array(front), [Warp(0.0, 1.0)] * 2, far=False)
    predictions = [
        (np.array([mean]), np.array([std])) for mean, std in zip(means, stds, strict=True)
    ]
    drawn = np.random.default_rng(0).normal(means, stds, (20_000, 2)).tolist()
    reference = 0.8 * 1.15
    gains = [area([*front, point], reference) - area(front, reference) for point in drawn]
    assert math.exp(improvement.log_expected(predictions)[0]) == pytest.approx(np.mean(gains), 0.03)
