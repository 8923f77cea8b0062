import numpy as np
import pytest
from onnx import helper, numpy_helper

from aiotune.core.errors import InputError
from tests.models.graph_interpreter import interpret
from tests.models.importers.support import check, normal, parse, read, single

X = {"x": normal(3, 4)}
W = normal(4, 4)


def kinds(imported):
    return [node.op for node in imported.graph.nodes()]


def test_cheap_nodes_between_two_declined_ones_join_their_piece():
    text = """(float[n,4] x) => (y, b) {
        first = Relu(x)
        a = Atan(first)
        b = Add(a, x)
        c = Asinh(b)
        y = Neg(c)
    }"""
    imported = check(parse(text), X, pieces=1)
    assert imported.fallback == ["Atan a", "Add b", "Asinh c"]
    assert list(imported.declined) == ["Atan a", "Asinh c"]


def test_views_after_a_heavy_node_are_cheap():
    text = """(float[3,4] x) => (y) {
        product = MatMul(x, w)
        flat = Reshape(product, row)
        a = Atan(product)
        square = Reshape(flat, shape)
        b = Add(a, square)
        again = Reshape(b, row)
        back = Reshape(again, shape)
        y = Atan(back)
    }"""
    check(parse(text, w=W, row=[12], shape=[3, 4]), X, pieces=1)


def test_a_heavy_node_parts_two_pieces_and_parallel_nodes_share_one():
    text = """(float[n,4] x) => (y) {
        a = Atan(x)
        other = Asinh(x)
        b = MatMul(a, w)
        c = Add(b, other)
        y = Atan(c)
    }"""
    assert "dense" in kinds(check(parse(text, w=W), X, pieces=2))


def test_values_of_unknown_shape_stay_inside_until_shapes_are_known_again():
    text = """(float[n,4] x) => (found, y) {
        positive = Greater(x, zero)
        found = NonZero(positive)
        real = Cast<to=1>(found)
        total = ReduceSum(real, last)
        y = MatMul(total, w)
    }"""
    model = parse(text, zero=np.float32(0), last=[1], w=normal(1, 4))
    imported = check(model, X, {"x": -np.abs(X["x"])}, pieces=1)
    assert "dense" in kinds(imported)


def test_a_heavy_node_between_a_hidden_value_and_its_user_joins_them():
    text = """(float[3,4] x) => (y) {
        rows = Compress<axis=0>(x, keep)
        total = ReduceSum(rows, first)
        mixed = MatMul(total, w)
        y = Add(rows, mixed)
    }"""
    model = parse(text.replace("x) =>", "x, bool[3] keep) =>"), first=[0], w=W)
    imported = check(model, X | {"keep": np.array([True, False, True])}, pieces=1)
    assert imported.heavy_fallback == []


def test_a_hidden_value_waits_for_the_piece_of_its_user():
    text = """(float[3,4] x, bool[3] keep) => (y) {
        rows = Compress<axis=0>(x, keep)
        a = Atan(x)
        b = MatMul(a, w)
        c = ReduceSum(b, first)
        y = Add(rows, c)
    }"""
    feed = X | {"keep": np.array([True, False, True])}
    assert "dense" in kinds(check(parse(text, first=[0], w=W), feed, pieces=2))


def test_lengths_that_are_inputs_are_not_guessed():
    model = parse("(float[6] x, int64[2] parts) => (a, b) { a, b = Split(x, parts) }")
    check(model, {"x": normal(6), "parts": np.array([2, 4])}, pieces=1)


def test_shapes_after_a_piece_follow_computed_sizes():
    text = """(float[1,1,h,w] x) => (y) {
        shape = Shape(x)
        sizes = Div(shape, by)
        small = Resize<mode="linear", antialias=1>(x, , , sizes)
        y = Conv(small, k)
    }"""
    model = parse(text, by=[1, 1, 2, 2], k=normal(2, 1, 1, 1))
    assert "conv2d" in kinds(check(model, {"x": normal(1, 1, 9, 6)}, pieces=1))


BRANCHES = """y = If(condition) <
    then_branch = a () => (float[n,4] out) <float[1] bias = {0.5}> {
        inner = MatMul(outer, w)
        out = Add(inner, bias)
    },
    else_branch = b () => (float[n,4] out) { out = Neg(outer) }
>"""


def test_subgraphs_get_the_values_that_they_capture():
    text = f"(float[n,4] x, bool condition) => (y) {{ outer = Tanh(x)\n {BRANCHES} }}"
    feeds = [X | {"condition": np.array(value)} for value in (True, False)]
    check(parse(text, w=W), *feeds, pieces=1)


def test_a_branch_that_the_shapes_decide_is_read_in_place():
    text = f"""(float[n,4] x) => (z) {{
        outer = Tanh(x)
        width = Shape<start=1>(x)
        condition = Equal(width, four)
        {BRANCHES}
        {BRANCHES.replace("y =", "again =").replace("outer", "y")}
        z = Add(y, again)
    }}"""
    assert kinds(check(parse(text, w=W, four=[4]), X)).count("dense") == 2


def test_what_a_loop_carries_may_grow():
    text = """(float[3,4] x, int64 turns) => (y) {
        grown = Loop(turns, , x) <
            body = b (int64 i, bool go, float[n,4] rows) => (bool on, float[m,4] more) {
            on = Identity(go)
            more = Concat<axis=0>(rows, x)
        }>
        y = Relu(grown)
    }"""
    check(parse(text), X | {"turns": np.array(2)}, pieces=1)


def test_functions_are_inlined():
    function = """<domain: "local", opset_import: ["": 18]>
        Twice <slope: float = 0.5> (a) => (c) {
            b = LeakyRelu<alpha: float = @slope>(a)
            c = Add(b, b)
        }"""
    text = "(float[n,4] x) => (y) { t = local.Twice(x)\n y = local.Twice<slope=0.25>(t) }"
    imported = check(parse(text, functions=function), X)
    assert {node.name for node in imported.graph.nodes()} <= {"", "x", "t", "y"}


def test_large_weights_of_a_piece_are_kept_apart():
    imported = check(
        single("Conv", [1, 8, 3, 3, 3], normal(8, 8, 3, 3, 3)),
        {"x": normal(1, 8, 3, 3, 3)},
        pieces=1,
    )
    (piece,) = (node.detail for node in imported.graph.nodes() if node.op == "fallback")
    assert list(piece.weights) == ["c0"] and len(piece.model) < 1000
    assert imported.heavy_fallback == ["Conv y"]


def test_random_operators_are_not_folded_and_others_are():
    text = """(float[4] x) => (y) {
        noise = RandomNormalLike(c)
        angle = Atan(c)
        y = Sum(x, noise, angle)
    }"""
    assert read(parse(text, c=normal(4))).fallback == ["RandomNormalLike noise"]


def test_strings_and_sequences_pass_through_pieces():
    text = """(string[2] words, float[3,4] x) => (string[2] joined, seq(float[1,4]) rows, y) {
        joined = StringConcat(words, words)
        rows = SplitToSequence(x)
        y = SequenceAt(rows, second)
    }"""
    imported = check(
        parse(text, opset=20, second=1), X | {"words": np.array(["a", "b"], object)}, pieces=1
    )
    assert imported.graph.inputs["words"].dtype == imported.graph.outputs["rows"].dtype == "object"
    assert imported.graph.outputs["y"].op == "slice"


def test_an_input_that_is_no_tensor_of_numbers_may_be_an_output():
    model = parse("(string[1] words, float[3,4] x) => (string[1] words, y) { y = Relu(x) }")
    check(model, X | {"words": np.array(["a"], object)}, pieces=1)


def test_a_model_that_cannot_be_taken_apart_is_one_piece():
    model = parse("(float[3,4] x) => (float[3,4] y) { y = Add(x, sparse) }")
    values, at = (
        numpy_helper.from_array(normal(2), "sparse"),
        numpy_helper.from_array(np.array([0, 3])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [4]))
    check(model, X, pieces=1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Frobnicate(x)", "Frobnicate"),
        ("y = Relu<slope=2>(x)", "slope"),
        ("y = MatMul(x, x)", "Incompatible dimensions"),
        ("y = Add(x, nothing)", "nothing"),
        ("a = Add(x, y)\n y = Relu(a)", "cycl"),
    ],
)
def test_a_model_that_onnx_runtime_refuses_gets_its_reason(body, reason):
    with pytest.raises(InputError, match=f"(?s)ONNX Runtime cannot run it either.*{reason}"):
        read(parse(f"(float[3,4] x) => (y) {{ {body} }}"))


def test_float16_is_summed_in_float32_also_inside_pieces():
    text = """(float16[n] x) => (float16 mean, float16[m] kept) {
        angles = Atan(x)
        mean = ReduceMean<keepdims=0>(angles)
        kept = Unique(angles)
    }"""
    model = parse(text)
    mean, kept = interpret(read(model).graph, {"x": np.ones(20_000, np.float16)})
    assert mean.dtype == kept.dtype == np.float16
    assert mean == kept == np.float16(np.pi / 4)


def test_a_cast_to_float16_rounds_in_a_float32_model():
    text = "(float[3,4] x) => (y) { half = Cast<to=10>(x)\n y = Cast<to=1>(half) }"
    (got,) = interpret(read(parse(text)).graph, X)
    np.testing.assert_array_equal(got, X["x"].astype(np.float16))
