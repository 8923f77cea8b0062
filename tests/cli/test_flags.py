import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotune import InputError
from aiotune.cli import main
from aiotune.cli.flags import parse_shapes
from aiotune.cli.parser import make_parser
from aiotune.cli.tune import select_tasks

names = st.from_regex(r"[a-zA-Z_][\w./:-]{0,8}", fullmatch=True)


@given(st.dictionaries(names, st.lists(st.integers(1, 10**6), max_size=5), max_size=4))
def test_shapes_read_back(shapes):
    assert parse_shapes(" ".join(f"{name}:{shape}" for name, shape in shapes.items())) == shapes


@given(st.text("a1:[](), x-'", max_size=20))
def test_any_text_is_read_or_refused_clearly(text):
    with contextlib.suppress(InputError):
        assert all(dim >= 0 for shape in parse_shapes(text).values() for dim in shape)


@pytest.mark.parametrize("text", ["a:[1,2] b:[3]", " a: [1, 2], b=(3,) ", "'a:[1x2];b:[3]'"])
def test_shapes_as_people_type_them(text):
    assert parse_shapes(text) == {"a": [1, 2], "b": [3]}


@pytest.mark.parametrize("text", ["a", "a:[1,?]", "a:[-1]", "a:[1.5]", "a:[1] a:[2]", "[1,2]"])
def test_bad_shapes(text):
    with pytest.raises(InputError, match="--input-shapes"):
        parse_shapes(text)


def test_task_selection():
    picks = [select_tasks("abcdef", text) for text in ("all", "0,2", "3-5", "4-", "1, 0-1")]
    assert ["".join(pick) for pick in picks] == ["abcdef", "ac", "def", "ef", "ab"]
    for text in ("6", "3-1", "x", "", "-"):
        with pytest.raises(InputError, match="--tasks"):
            select_tasks("abcdef", text)


def test_tvmcs_flags_map_onto_ours():
    words = "tune m.onnx -o r --tuner gridsearch --timeout 5 --parallel 3 --desired-layout nhwc"
    flags = make_parser().parse_args([*words.split(), "--enable-autoscheduler"])
    assert (flags.records, flags.strategy, flags.layout) == (["r"], "grid", "NHWC")
    assert (flags.run_timeout, flags.workers) == (5, 3)


@pytest.mark.parametrize(
    ("words", "instead"),
    [
        (["--num-cores", "4"], "Use --threads"),
        (["--log-estimated-latency"], "always shows"),
    ],
)
def test_the_rest_are_refused_with_what_to_use(words, instead, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "m.onnx", *words])
    assert instead in capsys.readouterr().err
