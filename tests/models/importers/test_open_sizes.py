import itertools
import random

import numpy as np
import pytest

from aiotune.models.graph.sizes import symbol
from tests.models.graph_interpreter import UnmetRequirement, interpret
from tests.models.importers.support import assert_same, check, expected, normal, parse, read

NUMBERS = {"zero": [0], "unit": [1], "two": [2], "last": [-1]}


def test_symbols_are_named_after_the_files_dimensions():
    model = parse("(float[a,a,b,c,d,e] x, float[b,f,g] z) => (y) { y = Relu(x) }")
    texts = [
        "batch size",
        "batch size",
        "past + 1",
        "?",
        "class",
        "2d",
        "past + 1",
        "",
        "batch-size",
    ]
    sides = [side for value in model.graph.input for side in value.type.tensor_type.shape.dim]
    for side, text in zip(sides, texts, strict=True):
        side.dim_param = text
    inputs = read(model).graph.inputs
    assert (
        str(inputs["x"].shape) == "(batch_size, batch_size, past_plus_1, x_3, size_class, size_2d)"
    )
    assert str(inputs["z"].shape) == "(past_plus_1, z_1, batch_size_)"


def test_a_given_shape_fixes_the_same_names_in_other_inputs():
    model = parse("(float[n,3] a, float[n,m] b) => (y) { y = Concat<axis=1>(a, b) }")
    assert read(model, {"a": [2, 3]}).graph.outputs["y"].shape == (2, symbol("m") + 3)


def test_two_symbols_broadcast_when_either_is_one():
    model = parse("(float[n,2] a, float[m,2] b) => (y) { s = Add(a, b)\n y = Mul(s, a) }")
    pairs = [(3, 3), (1, 4), (4, 1), (1, 1), (0, 0)]
    imported = check(model, *({"a": normal(n, 2), "b": normal(m, 2, seed=1)} for n, m in pairs))
    for n, m in [(2, 3), (0, 1)]:
        with pytest.raises(UnmetRequirement, match="the Add node 's' needs"):
            interpret(imported.graph, {"a": normal(n, 2), "b": normal(m, 2)})


def test_a_cache_may_be_empty_and_its_mask_must_match():
    text = """(float[past,4] cache, float[n,4] x, float[total,1] mask) => (y) {
        all = Concat<axis=0>(cache, x)
        y = Mul(all, mask)
    }"""
    feeds = [{"cache": normal(p, 4), "x": normal(2, 4), "mask": normal(p + 2, 1)} for p in (0, 3)]
    graph = check(parse(text), *feeds).graph
    assert graph.outputs["y"].shape == (symbol("past") + symbol("n"), 4)
    with pytest.raises(UnmetRequirement, match="equal sides"):
        interpret(graph, feeds[0] | {"mask": normal(3, 1)})


@pytest.mark.parametrize(
    "rows",
    [
        "rows = Slice(table, zero, length)",
        "ids = Slice(all_ids, zero, length)\n rows = Gather(table, ids)",
        "end = Squeeze(length)\n ids = Range(start, end, step)\n rows = Gather(table, ids)",
    ],
)
def test_a_sequence_longer_than_the_position_table_is_refused(rows):
    text = f"""(float[b,n,4] x) => (y) {{
        length = Shape<start=1,end=2>(x)
        {rows}
        y = Add(x, rows)
    }}"""
    model = parse(text, table=normal(8, 4), all_ids=np.arange(8), start=0, step=1, **NUMBERS)
    graph = check(model, {"x": normal(2, 8, 4)}, {"x": normal(1, 1, 4)}).graph
    with pytest.raises(UnmetRequirement, match="n to be at most 8: the sequence is too long"):
        interpret(graph, {"x": normal(1, 9, 4)})


def test_a_computed_side_of_zero_never_gives_a_wrong_shape():
    text = """(float[a,b] x, float[c] z) => (y) {
        side = Shape(z)
        shape = Concat<axis=0>(side, last)
        y = Reshape(x, shape)
    }"""
    graph = check(parse(text, **NUMBERS), {"x": normal(2, 6), "z": normal(4)}).graph
    for side in (0, 5):
        with pytest.raises(UnmetRequirement, match="the Reshape node 'y'"):
            interpret(graph, {"x": normal(2, 6), "z": normal(side)})


def test_torchs_spelling_of_expand_leaves_no_shape_arithmetic():
    text = """(float[b,1,n] x) => (y) {
        length = Shape<start=2>(x)
        wanted = Concat<axis=0>(last, length, length)
        rank = Shape(wanted)
        ones = ConstantOfShape<value=int64[1]{1}>(rank)
        minus = Mul(ones, last)
        kept = Equal(wanted, minus)
        shape = Where(kept, ones, wanted)
        y = Expand(x, shape)
    }"""
    graph = check(parse(text, **NUMBERS), {"x": normal(2, 1, 3)}).graph
    assert [node.op for node in graph.nodes()] == ["input", "broadcast"]


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize(
    ("operator", "number"), [("Mul", 2), ("Mul", 0.5), ("Mul", 0.7), ("Mul", 1.1), ("Div", 14)]
)
def test_sizes_are_followed_through_floats(operator, number, rounding):
    text = f"""(float[n] x) => (y) {{
        side = Shape(x)
        real = Cast<to=1>(side)
        scaled = {operator}(real, number)
        rounded = {rounding}(scaled)
        shape = Cast<to=7>(rounded)
        y = ConstantOfShape(shape)
    }}"""
    model = parse(text, number=np.float32(number))
    imported = read(model)
    assert not imported.declined or number in (0.7, 1.1)
    for side in (0, 1, 9, 10, 14, 50, 90, 170):
        feed = {"x": normal(side)}
        assert_same(interpret(imported.graph, feed), expected(model, feed))


def size_arithmetic(rng):
    """Random arithmetic on two sizes, used both as data and as the bounds of a slice."""
    lines, names = ["a = Shape<end=1>(x)", "b = Shape<start=1>(x)"], ["a", "b", *NUMBERS]
    for at in range(4):
        left, right = rng.choice(names[:2] + names[6:]), rng.choice(names)
        kind = rng.choice(["Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Abs", "Neg", "Where"])
        if kind == "Where":
            comparison = rng.choice(["Equal", "Less", "GreaterOrEqual"])
            lines.append(f"c{at} = {comparison}({left}, {right})")
            operands = f"c{at}, {rng.choice(names)}, {left}"
        else:
            right = "two" if kind in ("Div", "Mod") else right
            operands = left if kind in ("Abs", "Neg") else f"{left}, {right}"
        lines.append(f"v{at} = {kind}({operands})")
        names.append(f"v{at}")
    lines += ["y = Slice(x, v2, v3, unit)", "z = Concat<axis=0>(v0, v1, v2, v3)"]
    body = "\n".join(lines)
    return parse(f"(float[m,n] x) => (y, z) {{ {body} }}", **NUMBERS)


@pytest.mark.parametrize("seed", range(30))
def test_random_arithmetic_on_sizes_is_exact(seed):
    sides = itertools.product((0, 1, 4), (1, 2, 5))
    check(size_arithmetic(random.Random(seed)), *({"x": normal(*shape)} for shape in sides))


def test_a_window_must_fit_its_image():
    model = parse("(float[1,1,h,w] x) => (y) { y = Conv(x, k) }", k=normal(2, 1, 3, 3))
    graph = check(model, {"x": normal(1, 1, 3, 5)}).graph
    with pytest.raises(UnmetRequirement, match="no smaller than its window"):
        interpret(graph, {"x": normal(1, 1, 2, 5)})


def test_the_files_own_shapes_are_not_trusted():
    text = """(float[n] x) => (float[n] y) <float[n] both> {
        both = Concat<axis=0>(x, x)
        y = Asin(both)
    }"""
    graph = read(parse(text)).graph
    assert interpret(graph, {"x": np.zeros(3, np.float32)})[0].shape == (6,)


def test_index_bounds_follow_indices_and_not_masks():
    text = """(int32[n] ids, int64[n] mask) => (y) {
        wide = Unsqueeze(ids, zero)
        words = Gather(table, wide)
        fewer = Gather(short, ids)
        kept = Cast<to=1>(mask)
        y = Sum(words, fewer, kept)
    }"""
    assert read(parse(text, table=normal(9), short=normal(5), **NUMBERS)).index_bounds == {"ids": 5}
