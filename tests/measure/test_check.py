import numpy as np
import pytest

from aiotune.core.trial import Failure
from aiotune.measure.check import ExpectedArray, ExpectedValue, Tolerance


def passes(expected, got, **tolerance):
    try:
        ExpectedValue(expected, "it", Tolerance(**tolerance)).check(got)
    except Failure:
        return False
    return True


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_a_sum_in_another_order_passes_and_a_dropped_term_fails(dtype, draw, scale):
    terms = (getattr(np.random.default_rng(0), draw)((64, 4096)) * scale).astype(dtype)
    expected = terms.sum(axis=1, dtype=np.float64)
    assert passes(expected, terms[:, ::-1].cumsum(axis=1)[:, -1])
    assert not passes(expected, terms[:, 1:].sum(axis=1))


@pytest.mark.parametrize(
    ("expected", "got", "should_pass"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.inf, 1.0], [-np.inf, 1.0], False),
        ([np.inf, 1.0], [1e300, 1.0], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([0.0, 0.0], [0.0, 1e-20], False),
        (np.ones(3), np.ones((3, 1)), False),
        (np.ones(3), 1.0, False),
        (np.ones(2), [[1], [1, 1]], False),
        (2**62, 2**62 + 1, False),
        (10**30, 10**30, True),
        (10**30, 10**30 + 1, False),
        (1_000_000, 1_000_001, False),
        (3, 3.0, True),
        (1.0, None, False),
        (1.0, "1.0", False),
        (1 + 2j, 1 + 2.0000000000001j, True),
        ((np.ones(2), "x"), [np.ones(2), "x"], True),
        ((np.ones(2), "x"), (np.ones(2), "y"), False),
        ((np.ones(2), "x"), (np.ones(2),), False),
        ({"a": 1.0, "b": {1, 2}}, {"b": {2, 1}, "a": 1.0 + 1e-13}, True),
        ({"a": 1.0}, {"a": 2.0}, False),
        ([], [], True),
        ([], [1], False),
        ("text", np.ones(2), False),
        ("text", np.ones(0), False),
    ],
)
def test_values_of_any_shape(expected, got, should_pass):
    assert passes(expected, got) is should_pass


def test_given_tolerances_replace_the_defaults():
    assert passes([100.0], [100.9], rtol=0.01, atol=0)
    assert not passes([100.0], [101.1], rtol=0.01, atol=0)
    assert passes(np.uint8([5, 5]), np.uint8([4, 6]), atol=1)
    assert not passes(np.uint8([0]), np.uint8([255]), atol=1)
    assert not passes(np.float32([1]), np.float32([1.00001]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["f2", "f4", "c8", "i1", "u1", "i8", "u8", "?"])
def test_poison_fails_in_every_element(dtype):
    values = np.array([0, 1, np.nan if dtype[0] in "fc" else 127]).astype(dtype)
    expected = ExpectedArray(values, "it", Tolerance(atol=0.5))
    got = np.empty(3, dtype)
    got[...] = expected.poison(got.dtype)
    with pytest.raises(Failure, match="3 of 3 values differ"):
        expected.check(got)
