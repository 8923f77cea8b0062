"""Propagation against brute force, on spaces small enough that a component would not use it."""

import contextlib
import itertools
import math
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotune as at
from aiotune.space.expression import Expression
from aiotune.space.knobs import when
from aiotune.space.solver.components import components
from aiotune.space.solver.domain import Domain
from aiotune.space.solver.lowering import Lowering
from aiotune.space.solver.network import THOROUGH, ConstraintNetwork
from aiotune.space.solver.propagation import PropagationSolver
from aiotune.space.space import require_satisfiable

ARITHMETIC = ["+", "+", "-", "*", "*", "*", "//", "%", "%", "/", "&", "|", ">>", "and", "or"]
COMPARISONS = ["==", "==", "==", "!=", "<", "<=", ">", ">="]
CONSTANTS = ["0", "1", "1", "2", "2", "3", "4", "6", "7", "12", "-1", "-3", "0.1", "2.0", "True"]
UNARY = ["-", "abs", "ceil", "floor", "int", "round", "float", "sqrt", "log2"]
SCOPE = {name: getattr(math, name) for name in ("ceil", "floor", "gcd", "log2", "prod", "sqrt")}
ODD_KNOBS = [
    [0.1, 0.30000000000000004, 0.2, -1.5],
    [True, False],
    [1, 1.0, True, 0, 2.5],
    ["x", "y", 2],
    [None, 0, 3],
    [2**70, -(2**70), 2**70 + 1, 1e22],
]


def random_knob(rng):
    start, step = rng.choice([-6, -2, 0, 0, 1, 1, 2, 5]), rng.choice([1, 1, 1, 2, 3, -1])
    stepped = range(start, start + step * rng.randint(1, 7), step)
    listed = rng.sample(range(-4, 17), rng.randint(1, 5))
    return rng.choice([stepped, stepped, stepped, listed, listed, rng.choice(ODD_KNOBS)])


def random_number(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(leaves if rng.random() < 0.7 else CONSTANTS)
    x, y = (random_number(rng, leaves, depth - 1) for _ in range(2))
    if rng.random() < 0.7:
        return f"({x} {rng.choice(ARITHMETIC)} {y})"
    leaf, test = rng.choice(leaves), random_test(rng, leaves, 0)
    return rng.choice(
        [
            f"{rng.choice(UNARY)}({x})",
            f"{rng.choice(UNARY)}({x})",
            f"{rng.choice(['min', 'max', 'gcd'])}({x}, {y})",
            f"{rng.choice(['min', 'max', 'sum', 'prod'])}([{x}, {y}, {leaf}])",
            f"({x} ** {rng.randint(0, 3)})",
            f"(2 ** ({x} % 5))",
            f"({leaf} & {leaf} - 1)",
            f"({x} if {test} else {y})",
            test,
        ]
    )


def random_test(rng, leaves, depth):
    x, y, z = (random_number(rng, leaves, rng.randint(0, depth)) for _ in range(3))
    sign, other_sign = rng.choices(COMPARISONS, k=2)
    if depth == 0 or rng.random() < 0.55:
        return f"({x} {sign} {y})"
    p, q = (random_test(rng, leaves, depth - 1) for _ in range(2))
    return rng.choice(
        [
            f"({p} and {q})",
            f"({p} or {q})",
            f"(not {p} or {q})",
            f"(not ({p} and {q}))",
            f"({p} if {x} else {q})",
            f"({x} {sign} {y} {other_sign} {z})",
            f"({x} {rng.choice(['in', 'not in'])} [{y}, {z}, 'x', None])",
            f"(len({{{x}, {y}, {z}}}) == 3)",
            f"({rng.choice(leaves)} is None or {p})",
            f"({x} != 0 and {y} % {x} == 0)",
            f"({x} / {y} == {rng.choice([f'{x} // {y}', f'ceil({x} / {y})'])})",
        ]
    )


def random_space(rng):
    """Its constraints and conditions are expressions, or the same text as functions."""

    def condition(leaves):
        text = random_test(rng, leaves, rng.randint(1, 2))
        names = ", ".join(Expression(text).names)
        return rng.choice([text, eval(f"lambda {names}: bool({text})", SCOPE)])  # noqa: S307

    knobs, leaves = {name: random_knob(rng) for name in "abc"}, ["a", "b", "c"]
    if rng.random() < 0.2:
        knobs["c"] = rng.choice([at.split(12, 2), at.permutation([3, 0, 1]), [[1, 2], [4, 0]]])
        leaves[2:] = ["c[0]", "c[-1]"]
    if rng.random() < 0.25 and None not in knobs["c"]:
        knobs["c"] = when(condition(["a", "b"]), knobs["c"])
    return at.Space(knobs, [condition(leaves) for _ in range(rng.randint(1, 3))])


def valid_points(space):
    """None if the space is refused because a constraint raises."""
    valid = []
    for point in itertools.product(*(range(knob.size) for knob in space.knobs.values())):
        config = {name: space.knobs[name][at] for name, at in zip("abc", point, strict=True)}
        try:
            if all([constraint.holds(config) for constraint in space.constraints]):  # noqa: C419
                valid.append(point)
        except at.InputError:
            return None
    return valid


def random_case(rng):
    while True:
        try:
            space = random_space(rng)
        except at.InputError:
            continue
        if (valid := valid_points(space)) is not None:
            return space, valid


def as_point(positions):
    return tuple(positions[name] for name in "abc")


@settings(max_examples=500)
@given(st.integers(0, 2**32))
def test_propagation_finds_exactly_the_valid_points(seed):
    rng = Random(seed)
    space, valid = random_case(rng)
    solver = PropagationSolver(space.knobs, [test for test in space.constraints if test.names])
    assert sorted(as_point(found) for found in solver.walk() if found) == valid
    drawn = [as_point(found) for _ in range(2) for found in solver.attempts(rng) if found]
    assert len(drawn) == 2 * bool(valid) and set(drawn) <= set(valid)
    start = {name: rng.randrange(knob.size) for name, knob in space.knobs.items()}
    keep = rng.choice("abc")
    if near := solver.nearby(start, keep, rng):
        assert as_point(near) in valid and near[keep] == start[keep]


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_repair_is_valid_keeps_the_moved_knob_and_repeats(seed):
    rng = Random(seed)
    space, valid = random_case(rng)
    if not valid:
        return
    parent = dict(zip("abc", rng.choice(valid), strict=True))
    for component in components(space.knobs, space.constraints):
        keep = rng.choice(component.names)
        moved = parent | {keep: rng.randrange(space.knobs[keep].size)}
        repaired = component.repair(moved, keep, Random(seed))
        assert repaired == component.repair(moved, keep, Random(seed))
        if as_point(moved) in valid:
            assert moved | repaired == moved
        elif repaired:
            assert as_point(moved | repaired) in valid and repaired[keep] == moved[keep]


@given(st.integers(0, 2**32))
def test_a_space_is_refused_exactly_if_it_is_empty(seed):
    space, valid = random_case(Random(seed))
    refusal = pytest.raises(at.InputError, match="is unsatisfiable")
    with contextlib.nullcontext() if valid else refusal:
        require_satisfiable(space, 30)


@pytest.mark.parametrize(
    "rule",
    [
        lambda p, n: p.index("b") + n == p.index("d"),
        lambda p, n: p[n] == "a" and p.index("c") < p.index("b"),
        lambda p, n: p == sorted(p) or p[0].upper() + p[1] == "Ea",
        lambda p, n: p[0] in "bc" and p[1] > p[2] and len({p[3], "a"}) == n,
        lambda p, n: (p.reverse(), p.index("e"))[1] == n,
    ],
)
def test_symbolic_execution_on_a_permutation_finds_exactly_the_valid_points(rule):
    space = at.Space({"p": at.permutation("dbeac"), "n": range(3)}, rule)
    pairs = itertools.product(range(120), range(3))
    valid = [(order, n) for order, n in pairs if rule(space.knobs["p"][order], n)]
    walk = PropagationSolver(space.knobs, space.constraints).walk()
    assert sorted(tuple(found.values()) for found in walk if found) == valid


def random_wide_knob(rng):
    width, step = rng.choice([40, 1000, 10**5, 10**9, 10**20]), rng.choice([1, 1, 1, 2, 6])
    start = rng.choice([0, 1, 1, 7, -width // 2, -width])
    return range(start, start + width * step, step)


def planted_case(rng):
    """A huge space, with constraints made to hold at one known point."""
    knobs = {name: random_wide_knob(rng) for name in "abc"}
    point = {name: knob[rng.randrange(rng.choice([8, 40]))] for name, knob in knobs.items()}
    where = []
    while len(where) < 3:
        text = random_number(rng, list("abc"), rng.randint(1, 3))
        try:
            value = Expression(text)(point)
        except (ArithmeticError, TypeError, ValueError):
            continue
        test = random_test(rng, list("abc"), 1)
        rule = rng.choice([f"{text} {sign} {value}" for sign in ("==", "==", "<=", ">=")] + [test])
        with contextlib.suppress(at.InputError):
            where += [rule] * (point in at.Space(knobs, rule))
    return at.Space(knobs, where), point


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_filtering_huge_domains_never_drops_a_valid_point(seed):
    rng = Random(seed)
    space, point = planted_case(rng)
    network = ConstraintNetwork(space.knobs, space.constraints, Lowering(space.knobs))
    codes = {network.encodings[name].variables[0].key: value for name, value in point.items()}
    domains = dict(network.root)
    for key in rng.choices(list(codes), k=8):
        assert all(code in domains[other] for other, code in codes.items())
        rank, reach = domains[key].rank(codes[key]), rng.choice([0, 0, 3, 1000])
        domains[key] = Domain(domains[key].codes[max(rank - reach, 0) : rank + reach + 1])
        assert network.propagate(domains, [key], THOROUGH)
