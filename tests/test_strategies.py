"""One contract for every strategy, and what each promises beyond it."""

import math
import statistics
from random import Random

import pytest

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.strategies import STRATEGIES

every_strategy = pytest.mark.parametrize("name", STRATEGIES)
SMALL = at.Space(
    {"a": range(6), "order": at.permutation("ijk"), "kind": ["x", None, 2.5], "t": at.split(4, 2)},
    "a * t[0] <= 8",
)


def search(name, space, loss, trials, seed=0, batch=5):
    strategy = STRATEGIES[name](space, Random(seed))
    outcomes = []
    while len(outcomes) < trials and (points := strategy.ask(min(batch, trials - len(outcomes)))):
        news = [(point, loss(space.to_config(point))) for point in points]
        strategy.tell(news[::-1])
        outcomes += news
    return outcomes


@every_strategy
@pytest.mark.parametrize("loss", [lambda c: c["a"], lambda c: None, lambda c: c["a"] or None])
def test_proposes_each_valid_config_exactly_once(name, loss):
    space = KnobSpace(SMALL)
    points = [point for point, _ in search(name, space, loss, trials=10_000, batch=17)]
    assert sorted(points) == sorted(space.walk())


def test_guided_search_exhausts_a_space_larger_than_its_pool():
    space = KnobSpace(at.Space({"a": range(50), "b": range(50)}))
    outcomes = search("xgb", space, lambda c: c["a"] - c["b"], trials=10_000, batch=250)
    assert sorted(point for point, _ in outcomes) == sorted(space.walk())


@every_strategy
def test_never_proposes_what_it_was_told_or_what_is_under_way(name):
    space = KnobSpace(SMALL)
    points = list(space.walk())
    strategy = STRATEGIES[name](space, Random(0))
    strategy.tell([(point, float(point[0])) for point in points[:40]])
    strategy.exclude(points[40:60])
    assert strategy.ask(0) == []
    assert sorted(strategy.ask(10_000)) == sorted(points[60:])
    assert strategy.ask(1) == []


@every_strategy
def test_a_seed_repeats_a_search(name):
    first, again = (search(name, KnobSpace(SMALL), lambda c: c["a"], 40, seed=7) for _ in range(2))
    assert first == again


def test_random_order_does_not_depend_on_batch_sizes():
    one, many = (search("random", KnobSpace(SMALL), len, 60, batch=size) for size in (1, 13))
    assert one == many


def test_grid_goes_in_order_but_leaves_a_corner_where_all_fails():
    space = KnobSpace(at.Space({"a": range(10), "b": range(100)}))
    assert [p for p, _ in search("grid", space, len, 3)] == [(0, 0), (0, 1), (0, 2)]
    outcomes = search("grid", space, lambda c: c["a"] or None, trials=12, batch=2)
    assert any(loss is not None for _, loss in outcomes)


def median_best(name, space, loss, trials):
    runs = (search(name, space, loss, trials, seed) for seed in range(5))
    return statistics.median(min(cost for _, cost in run if cost is not None) for run in runs)


def test_the_model_beats_random_search():
    def loss(config):
        if config["a"] * config["b"] > 2048:
            return None
        return sum(
            abs(math.log2(config[knob]) - aim)
            for knob, aim in zip("abcde", range(2, 7), strict=True)
        )

    space = KnobSpace(at.Space({knob: at.pow2(1, 512) for knob in "abcde"}))
    assert median_best("xgb", space, loss, 100) <= 1
    assert median_best("random", space, loss, 100) >= 3
