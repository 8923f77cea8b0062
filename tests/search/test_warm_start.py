"""Warm starts: results of similar tasks guide a search, and are never taken for its own."""

import functools
import subprocess
import sys
from random import Random

import numpy as np
import pytest

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import Features
from aiotune.search.registry import STRATEGIES
from aiotune.search.surrogate.ensemble import TransferModel
from aiotune.search.warm_start import adapt_hints
from aiotune.search.worker import SearchWorker

SPACE = at.Space({knob: range(12) for knob in "abcde"}, "a + b < 20")
AIM = dict(zip("abcde", [3, 9, 5, 10, 7], strict=True))


def loss(config):
    return sum(abs(config[knob] - AIM[knob]) for knob in config)


def records(measure, count=200):
    space = KnobSpace(SPACE)
    configs = map(space.to_config, space.sample(count, Random(9)))
    return [(config, measure(config)) for config in configs]


def tried(strategy, hints, trials, space=SPACE, seed=0):
    worker = SearchWorker({"task": functools.partial(KnobSpace, space)}, seed)
    worker.start("task", strategy, [], hints)
    configs, results = [], []
    while len(configs) < trials and (asked := worker.exchange("task", results, 1)):
        configs += asked
        results = [(config, loss(config)) for config in asked]
    return configs


@pytest.mark.parametrize("strategy", ["xgb", "ga", "sa", "descent"])
def test_the_best_of_each_source_is_measured_first(strategy):
    near, far = records(loss), records(lambda config: -loss(config))
    firsts = [min(source, key=lambda record: record[1])[0] for source in (near, far)]
    assert tried(strategy, [near, far], 2) == firsts


@pytest.mark.parametrize("strategy", ["random", "grid"])
def test_blind_strategies_ignore_hints(strategy):
    assert tried(strategy, [records(loss)], 20) == tried(strategy, [], 20)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_hinted_configs_are_still_measured_once_each(strategy):
    space = at.Space({"a": range(6), "b": range(5)})
    hints = [[(config, config["a"] or None) for config in space]]
    assert sorted(map(str, tried(strategy, hints, 100, space))) == sorted(map(str, space))


def test_hints_lead_beyond_their_own_best():
    hints = [records(lambda config: 50 + 3 * loss(config))]

    def total(hints):
        return sum(min(map(loss, tried("xgb", hints, 15, seed=seed))) for seed in range(3))

    assert total(hints) < 3 * min(loss(config) for config, _ in hints[0])
    assert total(hints) < total([])


def test_results_overrule_misleading_hints():
    assert min(map(loss, tried("xgb", [records(lambda config: -loss(config))], 80))) <= 2


def test_a_source_that_is_only_noise_is_dropped():
    space, rng = KnobSpace(SPACE), Random(0)
    noise, sense = adapt_hints(space, [records(lambda _: rng.random()), records(loss)], rng)
    assert TransferModel(space, [noise, sense], rng).sources == [sense]


def adapted(space, *hints):
    searched = KnobSpace(space)
    sources = adapt_hints(searched, [list(hints)], Random(0))
    return [searched.to_config(point) for source in sources for point, _ in source]


def test_a_value_outside_the_space_becomes_the_nearest():
    space = at.Space({"n": at.pow2(1, 64), "tile": at.split(64, 2), "big": range(0, 10**30, 2)})
    hint = {"n": 30, "tile": [128, 2], "big": 10**40, "gone": 1}
    assert adapted(space, (hint, 1.0)) == [{"n": 32, "tile": [64, 1], "big": 10**30 - 2}]


def test_a_hint_that_lacks_knobs_or_breaks_a_constraint_is_completed():
    first, second = adapted(SPACE, ({"c": 4}, 1.0), (AIM | {"a": 11, "b": 11}, 2.0))
    assert first in SPACE and first["c"] == 4
    assert second in SPACE and second["d"] == AIM["d"]


def test_useless_hints_change_nothing():
    junk = [({}, 1.0), ({"z": 1}, 1.0), ({"a": "x", "b": [[None]]}, 1.0), (None, 1.0)]
    failures = [(AIM, None), (AIM | {"a": 0}, float("nan"))]
    assert tried("xgb", [junk, failures, []], 12) == tried("xgb", [], 12)


class EvenNumbers:
    """A minimal `MultiTaskSpace`, whose valid points are the even numbers below 50."""

    work = 1.0
    initial_points = ()

    def sample_unchecked(self, n, rng):
        return [rng.randrange(100) for _ in range(n)]

    def mutate_unchecked(self, parents, n, rng):
        return self.sample_unchecked(n, rng)

    def validate(self, point):
        return point - point % 2 if point < 50 else None

    def features(self, points):
        return Features(np.array(points, np.float32)[:, None])

    def to_config(self, point):
        return {"n": point}

    def to_point(self, config):
        return config["n"]

    sample = mutate = walk = NotImplemented


def test_hints_for_generated_schedules_are_validated_before_use():
    worker = SearchWorker({"task": EvenNumbers}, 0)
    hints = [({"n": 70}, 1.0), ({"m": 1}, 2.0), ({"n": 13}, 3.0), ({"n": 40}, 4.0)]
    worker.start("task", "xgb", [], [hints])
    assert worker.exchange("task", [], 3)[:2] == [{"n": 12}, {"n": 40}]


def test_the_first_configs_come_before_numpy_is_loaded():
    program = """
import sys
from aiotune import Space
from aiotune.search.knob_space import KnobSpace
from aiotune.search.worker import SearchWorker

worker = SearchWorker({"task": lambda: KnobSpace(Space({"a": range(99)}), list)}, 0)
worker.start("task", "xgb", [], [[({"a": a}, a) for a in range(50)]])
print(len(worker.exchange("task", [], 16)), {"numpy", "xgboost"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "16 set()\n"
