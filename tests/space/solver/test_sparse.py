"""Spaces far too sparse for rejection. Patience is generous: only a hopeless search runs out."""

import itertools
import math
import statistics
import subprocess
import sys
import zlib
from collections import Counter
from random import Random

import numpy as np
import pytest

import aiotune as at
from aiotune.space.knobs import when
from aiotune.space.solver.components import TooSparse, components
from aiotune.space.space import require_satisfiable

THOUSAND, BILLION = range(1, 1001), range(10**9)
PATIENCE = 30


def alike(names, values):
    return dict.fromkeys(names, values)


def fits(a, b, c, d, e, mode):
    if mode == "wide" and a < 10:
        return False
    return a * b * c == 7200 and d % a == 0 and e % b == 0


def many_branches(x, y, z, **flags):
    if any(flag and x <= at for at, flag in enumerate(flags.values())):
        return False
    return x * y * z == 720720


SPARSE = {
    "flags": (alike("xyz", BILLION) | alike("abcdefghijkl", [False, True]), many_branches),
    "product": (alike("abcd", range(1, 6000)), "a * b * c * d == 4096"),
    "numpy": (alike("abcde", THOUSAND), lambda **c: np.prod([*c.values()]) == 720720),
    "divisors": (alike("ntv", range(2, 10**9)), "n % t == 0 and t % v == 0 and v < t < n"),
    "quotient": (
        alike("ntv", range(2, 10**9)),
        lambda n, t, v: (n / t).is_integer() and v == t + 1,
    ),
    "sums": (alike("abcde", THOUSAND), ["a + b + c + d + e == 2000", "a + 2*b + 5*c == 3000"]),
    "floats": (alike("abcdefgh", np.linspace(0, 1, 101)), "abs(a+b+c+d+e+f+g+h - 1) < 1e-9"),
    "bound": (alike("xyz", range(1, 10**5)), "x * y * z * 4 / 1024 <= 48"),
    "ordered": (alike("abcdefghijk", BILLION), lambda **c: [*c.values()] == sorted(c.values())),
    "different": (alike("abcdefghijklmnop", range(16)), lambda **c: len(set(c.values())) == 16),
    "either": (alike("abc", range(1, 10**5)), "a * b * c == 4096 or a * b * c == 6000"),
    "powers": (alike("abc", BILLION), ["a & (a - 1) == 0", "a * b == c", "0 < b < 99 < a"]),
    "branches": (alike("abcde", THOUSAND) | {"mode": ["wide", "tall"]}, fits),
    "split": (alike("st", at.split(2**20 * 3**5, 8)), "s[0] * t[0] == 1024 and s[1:3] == t[2:4]"),
    "order": (
        {"p": at.permutation("abcdefghijklmnopqr")},
        lambda p: p[:3] == [*"cab"] and p[-1] == "e" and p.index("q") + 9 < p.index("d"),
    ),
    "conditional": (
        {"on": [0, 1, 2], "a": when("on", BILLION), "b": when("a > 5", BILLION)},
        "a + b == 100000",
    ),
}


def draws(space, count, seed=0):
    rng, parts = Random(seed), components(space.knobs, space.constraints)
    for _ in range(count):
        positions = {key: at for part in parts for key, at in part.draw(rng, PATIENCE).items()}
        yield {name: knob.value(positions[name]) for name, knob in space.knobs.items()}


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_spaces_give_varied_valid_configs_that_a_seed_repeats(name):
    space = at.Space(*SPARSE[name])
    configs = []
    for config in draws(space, 100):
        configs.append(config)
        if len(set(map(str, configs))) == 20:
            break
    assert len(set(map(str, configs))) == 20 and all(config in space for config in configs)
    assert list(draws(space, 4)) == configs[:4]
    walked = list(itertools.islice(space, 5))
    assert len(set(map(str, walked))) == 5 and all(config in space for config in walked)


def test_no_term_of_a_sum_takes_most_of_it():
    configs = draws(at.Space(alike("abcdef", BILLION), "a+b+c+d+e+f == 10**9"), 150)
    # Of six uniform shares, the largest averages (1 + 1/2 + ... + 1/6) / 6.
    largest = statistics.mean(max(config.values()) / 10**9 for config in configs)
    assert largest == pytest.approx(0.408, abs=0.06)


def test_a_walk_that_turns_to_propagation_midway_gives_each_config_once():
    space = at.Space(alike("abc", range(1, 5000)), "a * b * c == 720 or a + b + c == 4")
    found = [tuple(config.values()) for config in space]
    assert len(found) == len(set(found)) == at.split(720, 3).size + 3


def test_a_path_that_cannot_be_followed_keeps_its_earlier_tests():
    def rule(a, b, c):
        return a * b * c == 720720 and zlib.crc32(f"{a} {b}".encode()) % 3 == 0

    space = at.Space(alike("abc", range(1, 10**6)), rule)
    assert all(rule(**config) for config in draws(space, 10))


@pytest.mark.parametrize(
    "rule",
    [
        lambda a, b: isinstance(a, int) and a == b + 60,
        lambda a, b: type(a) is int and a == b + 60,
        lambda a, b: a in {98, 99} and b in {1: 2} and len([a, b]) == 2,
        lambda a, b: len({a, b} - {99}) == 0,
        lambda a, b: str(a) == "77" and math.log2(b + 1) == 3,
    ],
)
def test_symbolic_execution_is_not_fooled(rule):
    pairs = [pair for pair in itertools.product(range(100), range(100)) if rule(*pair)]
    space = at.Space(alike("ab", range(100)), rule)
    assert sorted(tuple(config.values()) for config in space) == pairs


def test_repair_solves_for_a_knob_of_a_huge_range():
    space = at.Space(alike("abc", BILLION), "a + b == 2 * c")
    (component,) = components(space.knobs, space.constraints)
    before = {"a": 12_345_678, "b": 1000, "c": 1000}
    after = component.repair(before, "a", Random(0))
    assert after in space and after["a"] == before["a"] and 1000 in after.values()


@pytest.mark.parametrize(
    ("knobs", "core"),
    [
        (alike("ab", range(2, 1001)), ["a * b == 1000003"]),
        (alike("ab", BILLION), ["a + b < 0"]),
        (alike("ab", BILLION), ["a < b", "b < a"]),
        (alike("abc", BILLION), ["2 * a + 4 * b == 2 * c + 1"]),
        (alike("abc", BILLION), ["(a + b) % 2 == 0", "(b + c) % 2 == 0", "(a + c) % 2 == 1"]),
        (alike("ab", BILLION), ["a * (a + 1) % 2 == 1"]),
        (alike("abc", BILLION), ["a == b", "b == c", "a != c"]),
        (alike("abc", BILLION), ["a < b or a < c", "b < a", "c < a"]),
        (alike("ab", range(1, 10**9)), ["a % b == 0", "b > a"]),
        (alike("abcdefghijklm", range(12)), ["len({a,b,c,d,e,f,g,h,i,j,k,l,m}) == 13"]),
        (alike("ab", BILLION) | {"p": at.permutation(range(20))}, ["p[0] == 3", "p[1] == 3"]),
    ],
)
def test_a_huge_empty_space_names_only_its_unsat_core(knobs, core):
    space = at.Space(knobs, ["a != 7", *core, "a + b < 10**9"])
    with pytest.raises(at.InputError, match="is unsatisfiable") as caught:
        require_satisfiable(space, PATIENCE)
    assert str(caught.value).endswith(" " + " and ".join(map(repr, core)) + ".")
    assert "a != 7" not in str(caught.value)
    assert list(space) == []


def test_functions_that_contradict_each_other_are_proved_to():
    space = at.Space(alike("ab", BILLION), [lambda a, b: a < b, lambda a, b: b < a])
    with pytest.raises(at.InputError, match=r"is unsatisfiable.*lambda.*lambda"):
        require_satisfiable(space, PATIENCE)


def test_a_function_that_is_never_true_is_suspected():
    def never(a, b):
        return str(a + b) == "x"

    space = at.Space(alike("ab", BILLION), ["a < b", never])
    with pytest.raises(TooSparse, match=r"looks unsatisfiable.*never\(a, b\)"):
        require_satisfiable(space, 2)


def test_an_error_in_a_constraint_is_not_taken_for_an_empty_space():
    space = at.Space(alike("ab", BILLION) | {"c": ["x"]}, ["a == b", "a != b or c > 1"])
    with pytest.raises(at.InputError, match=r"failed at.*TypeError"):
        require_satisfiable(space, PATIENCE)


def test_an_ordinary_space_imports_neither_propagation_nor_numpy():
    code = (
        "import sys; from aiotune.space.space import Space, require_satisfiable;"
        "space = Space({'a': range(999), 'b': range(999)}, 'a < b');"
        "require_satisfiable(space, 9); next(iter(space));"
        "print([name for name in sys.modules if 'numpy' in name or 'solver.term' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_sparse_space_that_is_quick_to_list_is_sampled_uniformly():
    space = at.Space(alike("abcde", range(20)), ["a == b", "b == c", "c + d == 3", "e <= a"])
    counts = Counter(map(str, draws(space, 5000)))
    assert len(counts) == 10 and min(counts.values()) > 430


def test_a_lone_config_that_only_calls_can_find_is_found():
    space = at.Space(alike("ab", range(400)), lambda a, b: f"{a} {b}" == "321 123")
    assert list(draws(space, 2)) == [{"a": 321, "b": 123}] * 2
