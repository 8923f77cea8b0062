"""The choice among options, against an exhaustive search."""

import itertools

import numpy as np

from aiotune.models.tuning.precision.knapsack import Offer, fastest_within


def totals(offers):
    squares = sum((offer.errors**2 for offer in offers), np.zeros(2))
    return sum(offer.seconds_saved for offer in offers), np.sqrt(squares.max())


def test_the_choice_is_within_the_limit_for_every_output_and_near_the_best():
    rng, shares = np.random.default_rng(0), []
    for _ in range(40):
        groups = [
            [Offer(group, mode, rng.uniform(-0.2, 1), rng.uniform(0, 1, 2)) for mode in "ab"]
            for group in range(5)
        ]
        limit = rng.uniform(0.5, 1.5)
        taken = fastest_within([*itertools.chain(*groups)], limit)
        picks = itertools.product(*([None, *own] for own in groups))
        every = (totals([*filter(None, pick)]) for pick in picks)
        best = max(saved for saved, error in every if error <= limit)
        saved, error = totals(taken)
        assert error <= limit and len({offer.group for offer in taken}) == len(taken)
        shares.append(saved / best if best else 1)
    assert min(shares) > 0.5 and np.mean(shares) > 0.9


def test_what_is_slower_or_ruins_the_output_is_never_taken():
    offers = [Offer(0, "a", -1.0, np.zeros(1)), Offer(1, "a", 1.0, np.array([np.inf]))]
    assert fastest_within(offers, np.inf) == []
