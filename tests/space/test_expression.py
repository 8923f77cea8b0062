import contextlib
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotune import InputError
from aiotune.space.expression import Expression

SIGNS = ["+", "-", "*", "/", "//", "%", "<", "<=", "==", "!=", ">", "and", "or"]
expressions = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "7", "2.5"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(SIGNS), inner),
        st.builds("({} < {} <= {})".format, inner, inner, inner),
        st.builds("({} if {} else {})".format, inner, inner, inner),
        st.builds("({} in [{}, {}])".format, inner, inner, inner),
        st.builds("max({}, abs({}))".format, inner, inner),
        st.builds("(not {})".format, inner),
        st.builds("(-{})".format, inner),
    ),
    max_leaves=12,
)


def outcome(compute):
    try:
        return repr(compute())
    except ZeroDivisionError:
        return "division by zero"


@given(expressions, st.integers(-9, 9), st.integers(-9, 9))
def test_agrees_with_python(text, a, b):
    config = {"a": a, "b": b}
    assert outcome(lambda: Expression(text)(config)) == outcome(lambda: eval(text, {}, config))  # noqa: S307


@given(st.text("ab01 +-*/%<>=()[],.:'\n\\#\0é_", max_size=30))
def test_any_text_is_parsed_or_refused_clearly(text):
    with contextlib.suppress(InputError):
        assert all(name.isidentifier() for name in Expression(text).names)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("tile[0] * tile[-1]", 16),
        ("prod(tile[1:])", 32),
        ("tile == (2, 4, 8)", True),
        ("order in {'ijk', 'ikj'}", True),
        ("2 ** 3 << 1", 16),
        ("len({tile[0], 2, 4}) + len(set(tile + tile))", 5),
        ("  len(tile) == 3 and\n order != 'kij'  # why not", True),
    ],
)
def test_lists_strings_and_layout(text, value):
    expression = pickle.loads(pickle.dumps(Expression(text)))
    assert expression({"tile": [2, 4, 8], "order": "ijk"}) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "no function '__import__'"),
        ("a.__class__", "not allowed"),
        ("[x for x in a]", "not allowed"),
        ("(lambda: 1)()", "not allowed"),
        ("(b := 1)", "not allowed"),
        ("mxa(a, 1)", "Did you mean 'max'"),
        ("a > 1 && a < 4", "`and`"),
        ("a > 1, a < 4", "several expressions"),
        ("a = 1", "Cannot read"),
        ("", "Cannot read"),
        ("-" * 5000 + "1", "nested"),
        ("1+" * 4000 + "1", "nested"),
        ("1" + " " * 20000, "longer than"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        Expression(text)


@pytest.mark.parametrize(
    "text", ["9**9**9", "1 << 10**12", "'a' * 10**12", "[0] * 10**12", "'%999999999999d' % 1"]
)
def test_results_are_bounded(text):
    with pytest.raises((ValueError, TypeError)):
        Expression(text)({})
