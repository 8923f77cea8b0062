"""The parts of the default strategy: features, the Gaussian process and annealing."""

import math
from random import Random

import numpy as np
import pytest

import aiotune as at
from aiotune.core.errors import InputError
from aiotune.search.knob_space import KnobSpace
from aiotune.search.strategies.bayesian import BayesianSearch
from aiotune.search.surrogate.acquisition import CandidatePool, anneal
from aiotune.search.surrogate.ensemble import Surrogate
from aiotune.search.surrogate.gp import ARDHyperparameters, GPInputs
from aiotune.search.surrogate.target_transform import to_targets
from aiotune.space.knobs import when

GRID = at.Space({"a": range(1, 200), "b": range(1, 200)}, "a != b")


def test_the_target_falls_with_loss_and_is_least_for_a_failure():
    target = to_targets(np.array([-5, 0, 0, 3, 1e300, math.inf]))
    assert target[0] > target[1] == target[2] > target[3] > target[4] > target[5]


def test_a_conditional_number_is_still_a_number():
    space = KnobSpace(at.Space({"on": [False, True], "n": when("on", [1, 3, 9, 27, 81])}))
    configs = [{"on": True, "n": n} for n in (1, 3, 81)] + [{"on": False, "n": None}]
    features = space.features([space.to_point(config) for config in configs])
    assert [1, 3, 81, 0] in features.rows.T.tolist()
    at_1, at_3, at_81, _ = features.gp.coordinates
    assert math.dist(at_1, at_3) < math.dist(at_1, at_81)


def test_ard_tells_the_axis_that_matters():
    coordinates = np.random.default_rng(0).random((60, 2))
    ard = ARDHyperparameters(np.arange(2), np.ones(2))
    ard.fit(GPInputs(coordinates, np.ones((60, 1))), np.sin(8 * coordinates[:, 0]), steps=30)
    matters, idle = ard.scale(GPInputs(np.ones((1, 2)), np.ones((1, 1)))).coordinates[0]
    assert matters > 4 * idle


def test_a_pick_lowers_the_expected_improvement_around_it_as_a_new_fit_would():
    space, rng = KnobSpace(GRID), Random(0)
    losses = {point: math.dist(point, (60, 90)) for point in space.sample(15, rng)}
    model = Surrogate(space, [], rng)
    model.fit(losses, len(losses))
    candidates = space.sample(200, rng)
    features = space.features(candidates)
    running = CandidatePool(model, list(losses), losses)
    running.extend(candidates)
    before = running.score(features)
    picks = [running.pick(set()) for _ in range(3)]
    running.observe(losses)
    after = CandidatePool(model, [*losses, *picks], losses).score(features)
    assert running.score(features) == pytest.approx(after, rel=0.02, abs=0.02)
    assert after[candidates.index(picks[0])] < before[candidates.index(picks[0])]


def test_annealing_climbs_in_a_huge_space_and_keeps_to_its_constraints():
    knobs = {f"k{n}": range(1, 41) for n in range(14)} | {"wide": range(10**25)}
    space = at.Space(knobs, "k0 + k1 <= 30")
    searched, rng = KnobSpace(space, lambda c: [sum(c.values()) - c["wide"]]), Random(0)
    found = anneal(
        searched, lambda features: features.rows[:, 0], searched.sample(16, rng), 400, rng
    )
    assert all(searched.to_config(point) in space for point in found)
    assert max(found.values()) >= 30 + 12 * 40 - 20


def best_found(space, loss, trials, seed):
    strategy, best = BayesianSearch(space, Random(seed)), math.inf
    for _ in range(trials):
        (point,) = strategy.ask(1)
        strategy.tell([(point, found := loss(space.to_config(point)))])
        best = min(best, found)
    return best


def test_a_users_feature_reveals_what_the_knobs_hide():
    def hidden(config):
        return (config["a"] * 37 + config["b"] * 101) % 997

    def total(features):
        return sum(best_found(KnobSpace(GRID, features), hidden, 25, seed) for seed in range(3))

    assert 4 * total(lambda config: {"hidden": hidden(config)}) < total(None)


def test_a_users_features_are_asked_only_of_valid_configs():
    space = KnobSpace(GRID, lambda c: np.array([1 / (c["a"] - c["b"])]))
    assert best_found(space, lambda c: abs(c["a"] - c["b"]), 30, seed=0) <= 2


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (lambda c: c["c"], "KeyError: 'c'"),
        (lambda c: None, "returned None, not a list or a dict of numbers"),
        (lambda c: "12", "returned '12'"),
        (lambda c: {"area": "big"}, "feature 'area' is 'big', not a finite number"),
        (lambda c: [1, math.nan], "feature 1 is nan"),
        (lambda c: [0] * c["a"], r"the features \[0, 1\], but \[0\] for another config"),
    ],
)
def test_a_faulty_features_function_is_blamed(features, cause):
    with pytest.raises(InputError, match=f"features function failed at a=., b=6: .*{cause}"):
        KnobSpace(GRID, features).features([(0, 5), (1, 5)])
