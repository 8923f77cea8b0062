"""Constraints that name entries: bound to a workload, and written as expressions."""

import itertools
import math

import pytest

import aiotune as at
from aiotune.tasks.workloads import member_for, members

KNOBS = {
    "T": [0, 1, 4, 16],
    "v": ["x", "y"],
    "parts": at.split(8, 2),
    "U": at.when("T > 1", [1, 8]),
}
TUNED = [
    {"m": 8, "dtype": "f16", "causal": True, "shape": [4, 8], "share": 0.5},
    {"m": 100, "dtype": "f32", "causal": False, "shape": [2, 64], "share": 0.1},
]
UNSEEN = [
    {"m": m, "dtype": dtype, "causal": m > 9, "shape": [3, m], "share": 1 / m}
    for m, dtype in zip((1, 6, 4096), ("f32", "f16", "bf16"), strict=True)
]
BYTES = {"f16": 2, "f32": 4}


def task_with(where, knobs=KNOBS):
    return at.Objective(lambda **config: 0, at.Space(knobs, where), workloads=TUNED)


def passing(texts, workload, configs):
    """The configs that pass, by Python's own reading of the expressions."""

    def holds(config):
        try:
            return all(eval(text, {"ceil": math.ceil}, workload | config) for text in texts)  # noqa: S307
        except ZeroDivisionError:
            return False

    return [config for config in configs if holds(config)]


def padded_little(T, m, v):
    if v == "x":
        return m % T == 0
    return math.ceil(m / T) * T - m < m / 4


@pytest.mark.parametrize(
    "rule",
    [
        "T <= m  # A comment.",
        "U < m",
        "parts[0] in shape",
        lambda T, m: m >= T,
        lambda T, m=3: min(T, 4) * 2 <= m,
        lambda U, m: m > U,
        lambda T, dtype: dtype != "f16" or T > 2,
        lambda T, causal, share: not causal or T * share < 2,
        lambda parts, shape: shape[1] % parts[0] == 0,
        lambda T, m: m & (m - 1) == 0 or T == 1,
        padded_little,
    ],
)
def test_the_expressions_allow_what_the_constraint_does_at_any_workload(rule):
    task, every = task_with(["T != 0 or v == 'x'", rule]), list(at.Space(KNOBS, "T or v == 'x'"))
    (text,) = task.workload_constraints()
    counts = set()
    for workload in TUNED + UNSEEN:
        valid = list(member_for(task, workload).space)
        assert sorted(map(str, valid)) == sorted(map(str, passing([text], workload, every)))
        counts.add(len(valid))
    assert len(counts) > 1


def test_a_table_by_entry_allows_nothing_at_a_value_that_was_not_seen():
    texts = task_with(lambda T, dtype: BYTES[dtype] * T <= 32).workload_constraints()
    allowed = [passing(texts, workload, [{"T": 4}, {"T": 16}]) for workload in UNSEEN]
    assert allowed == [[{"T": 4}], [{"T": 4}, {"T": 16}], []]


def test_a_knob_may_exist_only_for_some_workloads():
    task = task_with((), {"T": [1, 2], "K": at.when("m > 64 and T > 1", [2, 3])})
    small, large = (list(member.space) for member in members(task))
    assert [config["K"] for config in small + large] == [None, None, None, 2, 3]
    every = [{"T": T, "K": K} for T, K in itertools.product([1, 2], [None, 2, 3])]
    assert passing(task.workload_constraints(), TUNED[1], every) == large


def test_a_function_that_cannot_be_followed_has_no_expression():
    assert task_with(lambda T, m: str(T) in str(m)).workload_constraints() is None
    assert task_with(lambda T: str(T) != "4").workload_constraints() == ()


def test_a_sparse_space_is_solved_with_its_entries():
    knobs = dict.fromkeys("abc", range(1, 10**6))
    for rule in ("a * b * c == m * shape[1]", lambda a, b, c, m, shape: a * b * c == m * shape[1]):
        found = [next(iter(member.space)) for member in members(task_with(rule, knobs))]
        assert [math.prod(config.values()) for config in found] == [64, 6400]
