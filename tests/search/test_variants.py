"""The selection of variants, against an exhaustive search."""

import itertools
from math import inf

import numpy as np

from aiotune.search.variants import select_variants


def total(regret, weights, columns):
    return weights @ regret[:, list(columns)].min(axis=1)


def test_it_comes_close_to_the_best_subset():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(40):
        regret, weights = rng.random((20, 10)), rng.random(20)
        for count in (1, 3):
            chosen = select_variants(regret, weights, count)
            subsets = itertools.combinations(range(10), count)
            ratios.append(
                total(regret, weights, chosen) / min(total(regret, weights, s) for s in subsets)
            )
            assert len(set(chosen)) == count
    assert max(ratios[::2]) == 1
    assert np.mean(ratios[1::2]) < 1.02


def test_a_compromise_gives_way_to_two_specialists():
    assert sorted(select_variants([[0.3, 0, 1], [0.3, 1, 0]], [1, 1], 2)) == [1, 2]


def test_serving_a_light_workload_comes_before_any_saving():
    assert select_variants([[0, 50], [inf, 0]], [1e6, 1e-6], 1) == [1]


def test_a_poor_config_that_serves_everywhere_is_dropped_for_a_cover_by_good_ones():
    regret = [[1, 0, 0.1, inf], [1, 0, inf, 0.1], [1, inf, 0.1, inf], [1, inf, inf, 0.1]]
    assert sorted(select_variants(regret, [1] * 4, 2)) == [2, 3]


def test_configs_that_gain_nothing_are_left_out():
    assert select_variants([[0.1, 0, 0], [0.2, 0, 0]], [1, 1], 3) == [1]
    assert select_variants([[inf, inf]], [1], 2) == []
