from collections import Counter
from random import Random

import cloudpickle
import pytest

import aiotune as at
from aiotune.space.knobs import when
from aiotune.space.solver.components import components
from aiotune.space.space import require_config

KNOBS = {
    "algo": ["direct", "tiled"],
    "tile": when("algo == 'tiled'", [8, 16]),
    "unroll": when(lambda tile: tile != 8, [1, 2]),
}
CONFIGS = [("direct", None, None), ("tiled", 8, None), ("tiled", 16, 1), ("tiled", 16, 2)]


def rows(space):
    return [tuple(config.values()) for config in space]


def test_an_inactive_knob_is_none_in_exactly_one_config():
    space = at.Space(KNOBS)
    assert rows(space) == CONFIGS
    assert space.size == 2 * 3 * 3
    assert {"algo": "direct", "tile": 8, "unroll": None} not in space
    assert {"algo": "tiled", "tile": None, "unroll": None} not in space


def test_conditional_configs_are_drawn_uniformly():
    space, rng = at.Space(KNOBS), Random(0)
    (component,) = components(space.knobs, space.constraints)
    counts = Counter(tuple(component.draw(rng, 5).values()) for _ in range(2000))
    assert len(counts) == 4 and min(counts.values()) > 430


@pytest.mark.parametrize("rule", ["unroll > 1", lambda unroll: unroll > 1])
def test_a_constraint_on_an_inactive_knob_does_not_apply(rule):
    assert rows(at.Space(KNOBS, rule)) == [CONFIGS[0], CONFIGS[1], CONFIGS[3]]


def test_a_function_of_all_knobs_sees_inactive_ones_as_none():
    assert rows(at.Space(KNOBS, lambda **config: config["tile"] is not None)) == CONFIGS[1:]


def test_when_inside_when_needs_both_conditions():
    space = at.Space({"c": when("a", when("b", [7])), "a": [0, 1], "b": [0, 1]})
    assert Counter(rows(space)) == Counter([(None, 0, 0), (None, 0, 1), (None, 1, 0), (7, 1, 1)])


def test_conditions_survive_pickling_and_count_in_the_digest():
    def digest(space):
        return at.Objective(lambda **config: 0, space=space).space_digest()

    copy = cloudpickle.loads(cloudpickle.dumps(at.Space(KNOBS)))
    assert rows(copy) == CONFIGS
    assert digest(KNOBS) == digest(dict(KNOBS))
    assert digest(KNOBS) != digest(KNOBS | {"tile": when("algo != 'tiled'", [8, 16])})


def test_a_default_may_leave_out_only_inactive_knobs():
    space = at.Space(KNOBS)
    assert tuple(require_config(space, {"algo": "direct"}, "default").values()) == CONFIGS[0]
    with pytest.raises(at.InputError, match="no value for tile, which needs one when"):
        require_config(space, {"algo": "tiled"}, "default")
    with pytest.raises(at.InputError, match="sets tile, which exists only when"):
        require_config(space, {"algo": "direct", "tile": 8}, "default")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": when("a > 1", [1])}, "reads 'a' itself"),
        (lambda: {"a": when("b", [1]), "b": when("a", [1])}, "cycle: 'a' depends on 'b', which"),
        (lambda: {"algo": [1], "a": when("alog", [1])}, "knob 'a'.*Did you mean 'algo'"),
        (lambda: {"a": when("1 +", [1])}, "knob 'a': Cannot read"),
        (lambda: {"a": when([1], "b")}, "condition first"),
        (lambda: {"a": when("b", [None, 1])}, "lists None"),
        (lambda: {"a": when("b", [])}, "no values"),
    ],
)
def test_bad_conditions_are_named(make, message):
    with pytest.raises(at.InputError, match=message):
        list(at.Space(make()))


def test_repair_switches_dependent_knobs_on_and_off():
    space = at.Space(KNOBS)
    (component,) = components(space.knobs, space.constraints)
    assert component.names == ("algo", "tile", "unroll")
    off = component.repair({"algo": 0, "tile": 2, "unroll": 1}, "algo", Random(0))
    assert off == {"algo": 0, "tile": 0, "unroll": 0}
    on = component.repair({"algo": 0, "tile": 0, "unroll": 2}, "unroll", Random(0))
    assert on == {"algo": 1, "tile": 2, "unroll": 2}


def test_every_branch_is_drawn_among_many_conditional_knobs():
    knobs = {f"k{n}": when(f"mode == {n % 3}", range(9)) for n in range(12)}
    space, rng = at.Space({"mode": [0, 1, 2], **knobs}, "k0 < k3"), Random(0)
    (component,) = components(space.knobs, space.constraints)
    points = [component.draw(rng, 5) for _ in range(300)]
    assert all({key: space.knobs[key][point[key]] for key in point} in space for point in points)
    assert min(Counter(point["mode"] for point in points).values()) > 70
