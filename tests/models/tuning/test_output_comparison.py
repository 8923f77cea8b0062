"""What counts as the same output."""

import numpy as np
import pytest

from aiotune.models.tuning.output_comparison import compare

RNG = np.random.default_rng(0)


def detections(rows, scores):
    boxes = 640 * RNG.random((rows, 4), np.float32) + 1e-3
    return np.concatenate([boxes, RNG.uniform(0.2, 0.9, (rows, scores)).astype("f4")], 1)


@pytest.mark.parametrize(("rows", "scores"), [(1, 16), (100, 1), (100, 80)])
def test_a_wrong_score_is_not_hidden_by_the_boxes(rows, scores):
    wanted = detections(rows, scores)
    got = wanted * np.float32(1 + 2e-7)
    assert compare(got, wanted).problem is None
    got[0, -1] += 0.02
    assert f"small values: at [0, {3 + scores}]" in compare(got, wanted).problem


def test_noise_that_the_large_values_share_is_no_fault_in_the_small_ones():
    wanted = (RNG.normal(size=(50, 64)) * np.geomspace(0.01, 30, 64)).astype("f4")
    assert compare(wanted + RNG.normal(0, 0.005, (50, 64)).astype("f4"), wanted).problem is None


def test_a_masks_huge_value_hides_nothing():
    wanted = np.where(RNG.random((40, 40)) < 0.7, -3e38, RNG.normal(size=(40, 40))).astype("f4")
    wanted[0] = RNG.normal(size=40)
    got = wanted.copy()
    got[0, 0] += 0.1
    assert "small values" in compare(got, wanted).problem


@pytest.mark.parametrize("shape", [(1000,), (1, 1000), (1, 64, 7, 7), (3, 2)])
@pytest.mark.parametrize("activation", [lambda x: x, lambda x: np.maximum(x - 2, 0), np.exp])
def test_the_rounding_of_long_sums_passes(shape, activation):
    for _ in range(20):
        sums = RNG.standard_normal(shape, np.float32)
        rounded = sums + 1e-5 * RNG.standard_normal(shape, np.float32)
        assert compare(activation(rounded), activation(sums)).problem is None


@pytest.mark.parametrize(
    ("got", "wanted", "problem"),
    [
        (np.zeros((1, 2)), np.zeros(2), "in shape: [1, 2], not [2]"),
        (np.int32([1]), np.int64([1]), "in dtype: int32, not int64"),
        (np.float32([1, np.nan]), np.float32([1, 2]), "NaN or infinity: at [1] it is nan, not 2"),
        (np.float32([-np.inf]), np.float32([np.inf]), "NaN or infinity"),
        (np.float32([3e38]), np.float32([np.inf]), "NaN or infinity"),
        (np.array(1.01), np.array(1.0), "by 0.01 of its largest value"),
        (np.int64([1, 2]), np.int64([1, 3]), "in 50% of its values"),
        ([{"cat": 0.5}], [{"cat": 0.6}], "of its largest value"),
        ([np.ones(1)], [], "in kind or in length"),
    ],
)
def test_differences_are_described(got, wanted, problem):
    assert problem in compare(got, wanted).problem
    assert compare(wanted, wanted).problem is None


def test_nan_and_infinities_in_the_same_places_agree():
    wanted = np.float32([np.nan, np.inf, -np.inf, 2])
    found = compare(wanted + np.float32(1e-6), wanted)
    assert found.problem is None and 0 < found.error < 1e-6
