import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotune import InputError, Space
from aiotune.space.value_expression import StepBudget, ValueExpression


def compute(text, **names):
    return ValueExpression(text, StepBudget()).value(names)


lists = st.recursive(
    st.sampled_from(["[n, 2]", "[]", "list(range(n))", "list(range(1, 9, 3))"]),
    lambda inner: st.one_of(
        st.builds("({} + {})".format, inner, inner),
        st.builds("({} * 2)".format, inner),
        st.builds("[i * n for i in {} if i % 2]".format, inner),
        st.builds("[n - i for i in {} for n in {}]".format, inner, inner),
        st.builds("([n for n in {}] + [n])".format, inner),
        st.builds("sorted({{i // 2 for i in {}}})".format, inner),
        st.builds("[sum(i**2 for i in {})]".format, inner),
    ),
    max_leaves=4,
)


@given(lists, st.integers(0, 4))
def test_agrees_with_python(text, n):
    with contextlib.suppress(UnboundLocalError):  # Python binds a later loop's name from the start.
        assert compute(text, n=n) == eval(text, {"n": n})  # noqa: S307


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2, 4", [1, 2, 4]),
        ("[a for a, b in split(12, 2) if b > 3]", [1, 2, 3]),
        ("pow2(2, 8) + divisors(9)", [2, 4, 8, 1, 3, 9]),
        ("['-O' + str(level) for level in reversed(range(2))] + [None]", ["-O1", "-O0", None]),
        ("range(10**6)", range(10**6)),
    ],
)
def test_values(text, values):
    assert compute(text) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("9**9**9", "4096 bits"),
        ("[pow(9, n**99)]", "4096 bits"),
        ("range(10**12)", "at most 1,000,000 values"),
        ("list(range(10**100))", "at most 1,000,000 values"),
        ("list(range(2**4000, 2**4000 + 10**5))", "steps"),
        ("[0] * 10**12", "steps"),
        ("[[[0] * 999] * 999] * 999", "steps"),
        ("[0 for a in range(999) for b in range(999) if False]", "steps"),
        ("[divisors(999983 * 999979) for i in range(9999)]", "steps"),
        ("list(permutation(range(20)))", "steps"),
        ("sum([[0]] * 9999, [])", "only numbers"),
        ("[x for x in [1]" + " for x in [x + x]" * 500 + "]", "nested"),
        ("__import__('os')", "no function"),
        ("[x.real for x in [1]]", "not allowed"),
        ("[1 for n[0] in [1]]", "a loop takes"),
        ("[nn]", "Did you mean 'n'"),
        ("[1][2]", "out of range"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        compute(text, n=9)


def test_one_budget_covers_many_expressions():
    budget = StepBudget()
    first, second = (ValueExpression("list(range(90_000))", budget) for _ in range(2))
    assert len(first.value({})) == 90_000
    with pytest.raises(InputError, match="steps in all"):
        second.value({})


def test_a_constraint_may_use_a_short_range_and_is_refused_at_once_past_a_limit():
    space = Space({"a": range(100)}, "a in range(0, pow(2, 6), 32)")
    assert list(space) == [{"a": 0}, {"a": 32}]
    for text in ("a < 9**9**9", "a in range(10**12)"):
        with pytest.raises(InputError, match="Cannot use"):
            Space({"a": [1]}, text)
