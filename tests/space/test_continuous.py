"""`uniform` and `log_uniform`: their values, their errors, and the spaces that hold them."""

import itertools
import json
import math
import statistics
from random import Random

import pytest
import scipy.stats

import aiotune as at
from aiotune.search.knob_space import KnobSpace
from aiotune.space.value_expression import StepBudget, ValueExpression


def sample(space, count):
    search_space = KnobSpace(space)
    return [search_space.to_config(point) for point in search_space.sample(count, Random(0))]


def random_ranges(rng):
    for _ in range(150):
        lo = 10 ** rng.uniform(-290, 290) if rng.random() < 0.3 else 10 ** rng.uniform(-6, 6)
        hi = lo * (1 + 10 ** rng.uniform(-15, 8))
        yield at.log_uniform(lo, hi), lo, hi
        yield at.uniform(lo, hi), lo, hi
        yield at.uniform(-hi, lo), -hi, lo
        lo, hi = sorted(rng.sample(range(1, 10 ** rng.randint(1, 18)), 2))
        yield at.uniform(-lo, hi, integer=True), -lo, hi
        yield at.log_uniform(lo, hi, integer=True), lo, hi


def test_values_rise_within_the_bounds_and_survive_json():
    rng = Random(0)
    for knob, lo, hi in random_ranges(rng):
        assert (knob[0], knob[-1]) == (lo, hi)
        for position in (0, knob.size - 2, *(knob.draw(rng) % (knob.size - 1) for _ in range(8))):
            value, following = knob.value(position), knob.value(position + 1)
            assert lo <= value < following <= hi, knob
            assert type(value) is type(lo)
            assert knob.position(json.loads(json.dumps(value))) == position, knob
            assert all(0 <= near < knob.size for near in knob.near(position))


def test_any_number_in_the_range_belongs_to_it():
    knob = at.uniform(0, 1)
    assert all(value in knob for value in (0, 1, 1 / 3, 1e-12))
    assert not any(value in knob for value in (-1e-12, 1.5, math.nan, True, "0.5", None, [0.5]))
    assert list(at.uniform(0.5, 3.5, integer=True)) == [1, 2, 3]


@pytest.mark.parametrize("integer", [False, True])
def test_each_decade_of_a_logarithmic_range_is_drawn_as_often(integer):
    space = at.Space({"on": [1], "x": at.when("on", at.log_uniform(10, 1e5, integer=integer))})
    decades = [int(math.log10(config["x"])) for config in sample(space, 2000)]
    assert all(420 < decades.count(decade) < 580 for decade in (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("uniform(1, 1)", "empty range"),
        ("uniform(2, 1)", "reversed"),
        ("uniform(0.2, 0.8, integer=True)", "no whole number"),
        ("log_uniform(0, 1)", "reaches zero"),
        ("log_uniform(-2, -1)", "reaches zero"),
        ("log_uniform(0, 8, integer=True)", "reaches zero"),
        ("uniform(0, 1e999)", "finite numbers"),
        ("uniform(float('nan'), 1)", "finite numbers"),
        ("uniform(0, 10**400)", "finite numbers"),
        ("uniform('0', 1)", "finite numbers"),
        ("uniform(0, 1, integer='yes')", "True or False"),
    ],
)
def test_a_bad_range_is_refused(text, message):
    with pytest.raises(at.InputError, match=message):
        ValueExpression(text, StepBudget()).value({})


def test_a_task_file_spells_a_range_as_python_does():
    knob = ValueExpression("log_uniform(1, 4 * n, integer=True)", StepBudget()).value({"n": 8})
    assert repr(knob) == "log_uniform(1, 32, integer=True)"


@pytest.mark.parametrize("given", [scipy.stats.loguniform(1e-5, 0.1), [scipy.stats.randint(1, 9)]])
def test_a_distribution_is_refused_with_the_way_to_write_it(given):
    with pytest.raises(at.InputError, match=r"'lr' is a distribution.*log_uniform\(lo, hi\)"):
        at.Space({"lr": given})


def test_a_pair_of_floats_stays_two_values_and_gets_a_hint(caplog):
    at.Space({"a": [0.1, 0.5], "b": (1, 8), "c": (0.1, 0.2, 0.3), "d": (False, 0.5)})
    assert not caplog.text
    assert list(at.Space({"lr": (0.001, 0.1)})) == [{"lr": 0.001}, {"lr": 0.1}]
    assert "log_uniform(0.001, 0.1)" in caplog.text


def test_a_branch_without_a_range_is_drawn_as_often_as_one_with():
    space = at.Space({"algo": ["a", "b"], "x": at.when("algo == 'a'", at.uniform(0, 1))})
    assert 0.4 < statistics.mean(config["x"] is None for config in sample(space, 400)) < 0.6


def test_a_sparse_constraint_on_floats_is_solved():
    names = "abcdefghij"  # One point in 3.6 million is valid.
    space = at.Space(dict.fromkeys(names, at.uniform(0, 1)), f"{' + '.join(names)} <= 1")
    assert all(sum(config.values()) <= 1 + 1e-9 for config in sample(space, 5))


def test_a_walk_goes_from_coarse_to_fine_and_misses_nothing():
    walked = itertools.islice(at.Space({"x": at.log_uniform(1, 1e4)}), 5)
    assert [config["x"] for config in walked] == [1, 100, 1e4, 10, 1000]
    knob = at.when("on", at.log_uniform(1, 40, integer=True))
    values = [config["n"] or 0 for config in at.Space({"on": [0, 1], "n": knob}, "n != 7")]
    assert sorted(values) == [n for n in range(41) if n != 7]


def test_a_config_between_two_steps_is_not_rounded_across_a_constraint():
    space = at.Space({"x": at.uniform(0, 1), "y": at.uniform(0, 1)}, "3 * x >= y")
    search_space = KnobSpace(space)
    config = search_space.to_config(search_space.to_point({"x": 1 / 3, "y": 1.0}))
    assert config in space and config == pytest.approx({"x": 1 / 3, "y": 1}, abs=1e-3)
