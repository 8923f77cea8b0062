import itertools
import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.search.strategies.random_grid import shuffled
from aiotune.space.space import require_satisfiable

RULES = {
    "a <= b": lambda a, b, c, d: a <= b,
    "b * c < 12": lambda a, b, c, d: b * c < 12,
    "c % d == 0": lambda a, b, c, d: d != 0 and c % d == 0,
    "a != 2": lambda a, b, c, d: a != 2,
    "a + d == 7": lambda a, b, c, d: a + d == 7,
}
small_knobs = st.fixed_dictionaries(
    dict.fromkeys("abcd", st.lists(st.integers(0, 6), min_size=1, max_size=4, unique=True))
)


@given(small_knobs, st.lists(st.sampled_from(list(RULES)), unique=True), st.integers(0, 99))
def test_every_view_of_a_space_agrees_with_brute_force(knobs, where, seed):
    knobs = dict(sorted(knobs.items()))
    space = at.Space(knobs, where)
    product = list(itertools.product(*knobs.values()))
    valid = sorted(point for point in product if all(RULES[rule](*point) for rule in where))
    assert space.size == len(product)
    assert sorted(tuple(config.values()) for config in space) == valid
    assert sorted(p for p in product if dict(zip(knobs, p, strict=True)) in space) == valid
    if not valid:
        with pytest.raises(at.InputError, match="unsatisfiable"):
            require_satisfiable(space, 5)
        return
    require_satisfiable(space, 5)
    search = KnobSpace(space)
    points = list(shuffled(search, Random(seed)))
    assert sorted(tuple(search.to_config(point).values()) for point in points) == valid
    assert set(search.mutate(points[:3], Random(seed))) <= set(points)
    assert len(search.features(points).rows) == len(points)


def test_size_is_exact_at_any_magnitude():
    space = at.Space({"order": at.permutation(range(30)), "n": range(10**30)})
    assert space.size == math.factorial(30) * 10**30
    search = KnobSpace(space)
    points = search.sample(20, Random(0))
    assert all(search.to_config(point) in space for point in points)
    assert len(search.features(points).rows) == 20


def test_sampling_is_uniform_over_the_valid_configs():
    search = KnobSpace(at.Space({"a": range(4), "b": range(4)}, "a <= b"))
    counts = Counter(search.sample(10_000, Random(0)))
    assert len(counts) == 10
    assert all(850 < count < 1150 for count in counts.values())


def test_a_space_with_one_valid_config_in_a_billion_is_sampled():
    knobs = {name: range(100) for name in "abcdefgh"}
    space = at.Space(knobs, ["a == b", "b == c", "c + d == 99", "e == f * 2", "g == h"])
    search = KnobSpace(space)
    configs = [search.to_config(point) for point in search.sample(50, Random(0))]
    assert len(configs) == 50
    assert all(config in space for config in configs)


def test_function_constraints_take_knobs_by_name():
    limit = 3
    where = [lambda b, a, most=limit: a + b <= most, lambda a, /: a > 0, lambda **all: all["b"]]
    assert list(at.Space({"a": range(3), "b": range(3)}, where)) == [
        {"a": 1, "b": 1},
        {"a": 1, "b": 2},
        {"a": 2, "b": 1},
    ]


def test_only_the_constraints_that_clash_are_blamed():
    space = at.Space({"a": range(9), "b": range(9)}, ["a > 0", "a > b", "b < 8", "b > a"])
    with pytest.raises(at.InputError, match=r"at once, 'a > b' and 'b > a'\.$"):
        require_satisfiable(space, 5)


@pytest.mark.parametrize(
    ("knobs", "where", "message"),
    [
        ({}, (), "no knobs"),
        ([1, 2], (), "dict from knob names"),
        ({"tile": [1]}, "tlie > 1", "'tlie', which is not a knob. Did you mean 'tile'"),
        ({"tile": [1]}, lambda config: True, "'config', which is not a knob"),
        ({"tile": [1]}, [True], "string.*or a function"),
        ({"tile": [1]}, "1 > 2", "never true"),
        ({"tile": ["x"]}, "tile > 1", "failed at tile='x': TypeError"),
        ({"tile": [1]}, lambda tile: None, "returned None"),
    ],
)
def test_bad_spaces_are_named(knobs, where, message):
    with pytest.raises(at.InputError, match=message):
        list(at.Space(knobs, where))
