"""One contract for every strategy, and what each promises beyond it."""

import math
import statistics
from random import Random

import numpy as np
import pytest

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import Features
from aiotune.search.registry import STRATEGIES
from aiotune.search.strategies.evolutionary import EvolutionarySearch, SharedModel
from aiotune.space.knobs import when

every_strategy = pytest.mark.parametrize("name", STRATEGIES)
every_learner = pytest.mark.parametrize("name", ["xgb", "ga", "sa", "descent"])
SMALL = at.Space(
    {"a": range(6), "order": at.permutation("ijk"), "kind": ["x", None, 2.5], "t": at.split(4, 2)},
    "a * t[0] <= 8",
)


class Opaque:
    """A space that shows nothing of its points, as one of generated schedules does."""

    def __init__(self, space):
        self._inner = inner = KnobSpace(space)
        self.sample, self.walk = inner.sample, inner.walk
        self.to_config, self.to_point = inner.to_config, inner.to_point

    def mutate(self, parents, rng):
        steps = (self._inner.moves.step(parent, rng) for parent in parents)
        return [step for step in steps if step is not None]

    def features(self, points):
        return Features(self._inner.features(points).rows)


def search(name, space, loss, trials, seed=0, batch=5, hints=()):
    strategy = STRATEGIES[name](space, Random(seed), hints)
    observations = []
    while len(observations) < trials and (
        points := strategy.ask(min(batch, trials - len(observations)))
    ):
        results = [(point, loss(space.to_config(point))) for point in points]
        strategy.tell(results[::-1])
        observations += results
    return observations


@every_strategy
@pytest.mark.parametrize("loss", [lambda c: c["a"], lambda c: None, lambda c: c["a"] or None])
def test_proposes_each_valid_config_exactly_once(name, loss):
    space = KnobSpace(SMALL)
    points = [point for point, _ in search(name, space, loss, trials=10_000, batch=17)]
    assert sorted(points) == sorted(space.walk())


@every_strategy
def test_exhausts_a_space_of_opaque_points(name):
    space = Opaque(SMALL)
    points = [point for point, _ in search(name, space, lambda c: c["a"], trials=10_000, batch=17)]
    assert sorted(points) == sorted(space.walk())


@every_strategy
def test_a_space_of_one_point(name):
    space = KnobSpace(at.Space({"a": [3], "b": ["x"]}))
    assert search(name, space, len, trials=5) == [((0, 0), 2)]


@every_strategy
@pytest.mark.parametrize("budget", [0, 1])
def test_gives_no_more_than_it_is_asked_for(name, budget):
    assert len(STRATEGIES[name](KnobSpace(SMALL), Random(0)).ask(budget)) == budget


@every_strategy
def test_takes_results_late_and_in_any_order(name):
    space, rng = KnobSpace(SMALL), Random(1)
    strategy = STRATEGIES[name](space, Random(0))
    under_way, done = strategy.ask(16), []
    while under_way:
        done.append(point := under_way.pop(rng.randrange(len(under_way))))
        strategy.tell([(point, rng.choice([None, 0.0, -point[0], 1e308, -1e308, math.nan]))])
        under_way += strategy.ask(1)
    assert sorted(done) == sorted(space.walk())


@every_strategy
@pytest.mark.parametrize(
    "space",
    [
        at.Space({"order": at.permutation(range(22)), "n": range(10**30), "a": range(9)}, "n > a"),
        at.Space({knob: range(100) for knob in "abcdef"}, ["a == b", "b + c == 99", "d == e * 2"]),
        at.Space({"a": range(3), "b": when("a == 1", range(300)), "c": when("a", [*"uvwxyz"])}),
        at.Space({"a": range(60), "s": [f"s{n}" for n in range(300)], "m": [[1], [1, 2], {}, 0]}),
    ],
    ids=["huge", "sparse", "conditional", "odd values"],
)
def test_proposes_only_valid_and_distinct_configs(name, space):
    searched = KnobSpace(space)
    points = [point for point, _ in search(name, searched, lambda c: len(str(c)), 40, batch=10)]
    assert len(set(points)) == 40
    assert all(searched.to_config(point) in space for point in points)


def test_bayesian_search_exhausts_a_space_larger_than_its_pool():
    space = KnobSpace(at.Space({"a": range(50), "b": range(50)}))
    observations = search("xgb", space, lambda c: c["a"] - c["b"], trials=10_000, batch=250)
    assert sorted(point for point, _ in observations) == sorted(space.walk())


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
    singly, batched = (search("random", KnobSpace(SMALL), len, 60, batch=size) for size in (1, 13))
    assert singly == batched


def test_grid_goes_in_order_but_leaves_a_corner_where_all_fails():
    space = KnobSpace(at.Space({"a": range(10), "b": range(100)}))
    assert [p for p, _ in search("grid", space, len, 3)] == [(0, 0), (0, 1), (0, 2)]
    observations = search("grid", space, lambda c: c["a"] or None, trials=12, batch=2)
    assert any(loss is not None for _, loss in observations)


def median_best(name, space, loss, trials, batch=5):
    runs = (search(name, space, loss, trials, seed, batch) for seed in range(3))
    return statistics.median(min(cost for _, cost in run if cost is not None) for run in runs)


POWERS = at.Space({knob: at.pow2(1, 512) for knob in "abcde"})


def valley(config):
    if config["a"] * config["b"] > 2048:
        return None
    aims = zip("abcde", range(2, 7), strict=True)
    return sum(abs(math.log2(config[knob]) - aim) for knob, aim in aims)


@pytest.mark.parametrize(
    ("name", "trials"), [("xgb", 60), ("ga", 150), ("sa", 150), ("descent", 100)]
)
def test_learning_beats_random_search(name, trials):
    assert median_best(name, KnobSpace(POWERS), valley, trials) <= 1
    assert median_best("random", KnobSpace(POWERS), valley, trials) >= 2


@every_learner
def test_learns_in_a_space_of_opaque_points(name):
    assert median_best(name, Opaque(POWERS), valley, 120) <= 2


@every_learner
def test_moves_through_a_space_where_no_knob_can_change_alone(name):
    space = at.Space({knob: range(20) for knob in "abcdef"}, ["a == b", "c + d == 19", "e == f"])

    def loss(config):
        return abs(config["a"] - 13) + abs(config["c"] - 5) + abs(config["e"] - 9)

    assert median_best(name, KnobSpace(space), loss, 100) <= 2


def test_the_model_copes_with_sixteen_configs_under_way():
    assert median_best("xgb", KnobSpace(POWERS), valley, 96, batch=16) <= 1


def test_the_model_ignores_the_scale_and_sign_of_losses():
    space = KnobSpace(at.Space({"a": range(200), "b": range(200)}))

    def tried(scale, shift):
        def loss(config):
            return (abs(config["a"] - 71) + abs(config["b"] - 150)) * scale + shift

        return [point for point, _ in search("xgb", space, loss, 30)]

    assert tried(1, 0) == tried(2**-30, 0) == tried(4, -1000)


class Numbered:
    """A space whose points are integers, as a layer's are. Every mutation gives the point 0."""

    work, initial_points = 1.0, ()

    def __init__(self, size):
        self._size, self.parents = size, set()

    def sample(self, n, rng):
        return [rng.randrange(1, self._size) for _ in range(n)]

    sample_unchecked = sample

    def mutate(self, parents, rng):
        return [0]

    def mutate_unchecked(self, parents, n, rng):
        self.parents.update(parents)
        return [0]

    def validate(self, unchecked):
        return unchecked

    def walk(self):
        return iter(range(self._size))

    def features(self, points):
        return Features(np.array(points, np.float32)[:, None])

    def to_config(self, point):
        return {"number": point}


@every_learner
def test_a_move_to_the_point_0_is_taken(name):
    observations = search(name, Numbered(10**6), lambda c: c["number"], trials=20, batch=1)
    assert (0, 0) in observations


def test_descent_restarts_through_the_point_0():
    space = Numbered(10**6)
    space.mutate = lambda parents, rng: [0 if parents[0] else -1]
    strategy = STRATEGIES["descent"](space, Random(0))
    strategy.tell([(0, None), *((point, float(point)) for point in range(1, 9))])
    assert strategy.ask(1) == [-1]


def test_evolution_proposes_the_point_0():
    strategy = EvolutionarySearch(Numbered(5), Random(0), SharedModel(0))
    assert sorted(strategy.ask(10)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("least", [0.0, -1.0])
def test_evolution_takes_a_loss_of_0_or_less_as_the_best(least):
    space, model = Numbered(100), SharedModel(0)
    strategy = EvolutionarySearch(space, Random(0), model)
    strategy.tell([(point, 1.0 if point < 20 else least) for point in range(10, 30)])
    strategy.ask(1)
    assert 20 in space.parents
    slow, fast = model.predict(space.features([15, 25]))
    assert slow < fast
