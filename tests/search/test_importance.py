"""Which knobs mattered."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import aiotune as at
from aiotune.search.importance import importance
from aiotune.search.knob_space import KnobSpace
from aiotune.search.registry import STRATEGIES

SPACE = at.Space({"a": range(10), "b": range(10), "idle": range(10), "kind": ["x", "y", "z"]})


def trials(loss, count=150, strategy="random", space=SPACE):
    searched = KnobSpace(space)
    search = STRATEGIES[strategy](searched, Random(0))
    configs, losses = [], []
    for _ in range(count):
        (point,) = search.ask(1)
        configs.append(searched.to_config(point))
        losses.append(loss(configs[-1]))
        search.tell([(point, losses[-1])])
    return configs, losses


@pytest.mark.parametrize("strategy", ["random", "xgb", "descent"])
def test_shares_follow_effects_however_the_search_sampled(strategy):
    shares = importance(*trials(lambda c: 3 * c["a"] - c["b"], 100, strategy))
    assert list(shares)[:2] == ["a", "b"]
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["b"] > 0.03
    assert shares["idle"] + shares["kind"] < 0.01


def test_sees_knobs_that_matter_only_together():
    shares = importance(*trials(lambda c: (c["a"] < 5) ^ (c["kind"] == "x") ^ (c["b"] < 5), 300))
    assert min(shares["a"], shares["b"], shares["kind"]) > 0.2
    assert shares["idle"] < 0.02


def test_a_knob_that_only_causes_failures_matters():
    assert importance(*trials(lambda c: None if c["kind"] == "y" else 1.0))["kind"] > 0.95


def test_takes_lists_and_configs_whose_keys_differ():
    space = at.Space({"tile": at.split(64, 3), "order": at.permutation("ijk"), "idle": [0, 1]})
    configs, losses = trials(
        lambda c: c["tile"][0].bit_length() + c["order"].index("k"), space=space
    )
    for index, config in enumerate(configs):
        if index % 3 == 0:
            config["extra"] = "on"
            losses[index] += 3
    shares = importance(configs, losses)
    assert min(shares["tile"], shares["order"], shares["extra"]) > 0.05
    assert shares["idle"] < 0.01


def test_many_trials_are_sampled_the_same_way_each_time():
    configs, losses = trials(lambda c: c["a"] * c["b"], 2000)
    assert importance(configs, losses) == importance(configs, losses) != {}


def test_is_empty_when_there_is_too_little_to_tell():
    rng = Random(0)
    assert importance([], []) == {}
    assert importance(*trials(lambda c: c["a"], 3)) == {}
    assert importance(*trials(lambda c: None)) == {}
    assert importance(*trials(lambda c: 2.0)) == {}
    assert importance(*trials(lambda c: rng.random())) == {}
    assert importance([{"a": 1}] * 20, list(range(20))) == {}


def test_blas_has_one_thread_meanwhile_and_then_the_users_number_again(monkeypatch):
    if not (blas := ThreadpoolController().select(user_api="blas")).info():
        pytest.skip("This NumPy's BLAS has no setting for its threads.")
    sample, seen, cholesky = trials(lambda c: c["a"], count=30), set(), np.linalg.cholesky

    def threads():
        return {library["num_threads"] for library in blas.info()}

    monkeypatch.setattr(np.linalg, "cholesky", lambda k: seen.update(threads()) or cholesky(k))
    before = threads()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: importance(*sample), range(6)))
    assert (seen, threads()) == ({1}, before)
