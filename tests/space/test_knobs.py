import enum
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.space.factors import prime_powers


def test_pow2_includes_both_ends_and_rounds_inwards():
    assert at.pow2(8, 64) == [8, 16, 32, 64]
    assert at.pow2(3, 20) == [4, 8, 16]


@given(st.integers(1, 5000))
def test_divisors(n):
    assert at.divisors(n) == [d for d in range(1, n + 1) if n % d == 0]


@given(st.lists(st.sampled_from([2, 3, 43, 47, 1009, 999_983, 1_000_003]), max_size=4))
def test_prime_powers(primes):
    assert prime_powers(math.prod(primes)) == {prime: primes.count(prime) for prime in primes}


@given(st.integers(1, 120), st.integers(1, 4))
def test_split_holds_each_ordered_factorisation_once(n, parts):
    knob = at.split(n, parts)
    products = itertools.product(at.divisors(n), repeat=parts)
    assert sorted(knob) == [list(factors) for factors in products if math.prod(factors) == n]
    assert [knob.position(value) for value in knob] == list(range(knob.size))


def test_permutation_holds_each_order_once():
    assert list(at.permutation("ijkl")) == [list(p) for p in itertools.permutations("ijkl")]


@given(st.data())
def test_huge_knobs_are_addressed_without_being_listed(data):
    knob = data.draw(st.sampled_from([at.permutation(range(25)), at.split(2**20 * 3**10, 12)]))
    position = data.draw(st.integers(0, knob.size - 1))
    assert knob.position(knob.value(position)) == position
    assert all(near != position and 0 <= near < knob.size for near in knob.near(position))


@pytest.mark.parametrize("value", [[2, 2], [4, 1, 1], [-1, -8], [2.0, 4], "24", None])
def test_split_rejects_foreign_values(value):
    assert value not in at.split(8, 2)


def test_values_become_json():
    class Order(str, enum.Enum):  # noqa: UP042
        ROWS = "rows"

    space = at.Space({"a": np.arange(2), "b": [(1, 2)], "c": [np.float32(0.5)], "d": list(Order)})
    config = next(iter(space))
    assert config == {"a": 0, "b": [1, 2], "c": 0.5, "d": "rows"}
    assert [type(value) for value in config.values()] == [int, list, float, str]


def test_repeats_are_dropped_but_equal_values_of_other_types_are_not():
    assert repr(list(at.Space({"a": [1, 1, 1.0, True]}).knobs["a"])) == "[1, 1.0, True]"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: at.Space({"a": []}), "'a' has no values"),
        (lambda: at.Space({"a": range(3, 3)}), "'a' has no values"),
        (lambda: at.Space({"a": 4}), r"write \[4\]"),
        (lambda: at.Space({"a": "abc"}), r"write \['abc'\]"),
        (lambda: at.Space({"a": {1, 2}}), "no order"),
        (lambda: at.Space({"a": [print]}), "not a JSON value"),
        (lambda: at.Space({"a": [math.nan]}), "JSON cannot store"),
        (lambda: at.Space({"a": itertools.count()}), "more than 1,000,000"),
        (lambda: at.pow2(5, 7), "empty"),
        (lambda: at.divisors(0), "at least 1"),
        (lambda: at.divisors(10**30), "too large"),
        (lambda: at.split(8, 0), "at least 1"),
        (lambda: at.permutation("aab"), "distinct"),
    ],
)
def test_bad_knobs_are_named(make, message):
    with pytest.raises(at.InputError, match=message):
        make()
