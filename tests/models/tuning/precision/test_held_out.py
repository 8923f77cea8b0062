"""The split of the samples, and the margin that an error is given."""

import numpy as np
import pytest

from aiotune.models.tuning.precision.held_out import Errors, split_samples
from aiotune.models.tuning.samples import as_samples


def test_no_copy_of_a_calibrating_sample_judges():
    samples = as_samples([{"x": np.float32([at % 6])} for at in range(30)])
    first, second = ([s.feed()["x"].item() for s in half] for half in split_samples(samples))
    assert len(first) == 3 and sorted(first + second) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("count", [2, 4, 32])
def test_the_margin_covers_unseen_inputs(count):
    rng, ones, covered, limits = np.random.default_rng(0), np.ones((count, 1)), [], []
    for _ in range(200):
        limit = Errors(rng.lognormal(0, 0.25, (count, 1)) ** 2, ones, ones).with_margin
        covered.append(np.sqrt(np.mean(rng.lognormal(0, 0.25, 100) ** 2)) <= 1.15 * limit)
        limits.append(limit)
    assert np.mean(covered) > 0.95 and np.median(limits) < 2.5


def test_an_output_that_is_near_zero_once_does_not_forbid_int8():
    norms = np.array([[1.0]] * 15 + [[1e-12]])
    errors = Errors(np.full_like(norms, 1e-4), norms, np.ones_like(norms))
    assert errors.largest < errors.with_margin < 0.02
