import numpy as np
import pytest

from tests.models.graph_interpreter import UnmetRequirement, interpret
from tests.models.importers.support import check, expected, normal, parse, read, single

EXTREMES = np.array([np.nan, np.inf, -np.inf, 0, 1e-6, -1e-6, 0.5, -0.5, 20, -20, 89, -80], "f4")
UNARY = """Relu LeakyRelu ThresholdedRelu Elu Selu Celu Softplus Softsign Mish HardSigmoid HardSwish
Gelu Sign Neg Reciprocal Sinh Cosh Atanh Tan Shrink IsNaN IsInf Round"""


@pytest.mark.parametrize("op_type", UNARY.split())
def test_special_values_behave_as_in_onnx_runtime(op_type):
    check(single(op_type, [len(EXTREMES)], opset=20), {"x": EXTREMES}, atol=2e-7)


def test_the_tail_of_softplus_keeps_its_digits():
    check(single("Softplus", [3]), {"x": np.array([-10, -20, -60], np.float32)}, atol=0)


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_the_position_of_an_extreme_is_in_range_among_nans(op_type):
    (got,) = interpret(read(single(op_type, [3])).graph, {"x": np.full(3, np.nan, np.float32)})
    assert got == 0


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax(x)"),
        (9, "y = LogSoftmax<axis=2>(x)"),
        (9, "y = Clip<min=-0.5>(x)"),
        (9, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,3]>(x)"),
        (9, "y = Pad<pads=[0,0,1,0,0,1,0,2], value=2.0>(x)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
        (11, "a, y = Split<axis=1, split=[1,3]>(x)"),
        (11, "a = Unsqueeze<axes=[-1,0]>(x)\n y = Squeeze<axes=[0]>(a)"),
        (12, "y = ReduceSum<axes=[1,-1], keepdims=0>(x)"),
        (9, "y = Dropout<ratio=0.3>(x)"),
        (9, "y = LRN<size=3, alpha=0.5>(x)"),
        (9, "y = LRN<size=5, alpha=0.5, beta=0.6>(x)"),
        (18, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
    ],
)
def test_old_opsets_are_read_by_their_own_meaning(opset, body):
    model = parse(f"(float[n,4,h,5] x) => (y) {{ {body} }}", opset, pair=normal(2))
    check(model, {"x": normal(2, 4, 3, 5)})


def test_zero_padding_joins_the_convolution_after_it():
    text = "(float[1,2,h,w] x) => (y) { p = Pad(x, pads)\n y = Conv<pads=[1,0,0,0]>(p, k) }"
    model = parse(text, pads=[0, 0, 1, 2, 0, 0, 0, 1], k=normal(3, 2, 3, 3))
    graph = check(model, {"x": normal(1, 2, 4, 5)}).graph
    assert [node.op for node in graph.nodes()] == ["input", "conv2d"]


@pytest.mark.parametrize(
    ("indices", "pieces"),
    [([[[1, 1], [1, 2]], [[2, 1], [2, 2]]], 0), ([[[0, 0], [2, 1]], [[0, 1], [2, 2]]], 1)],
)
def test_scatter_is_ours_when_it_assigns_a_slice(indices, pieces):
    model = single("ScatterND", [3, 4, "n"], indices, normal(2, 2, 2, seed=1))
    check(model, {"x": normal(3, 4, 2)}, pieces=pieces)


def test_a_slice_of_open_length_is_assigned():
    text = """(float[m,2] x, float[n,2] rows) => (y) {
        length = Shape<end=1>(rows)
        count = Squeeze(length)
        end = Add(count, unit)
        places = Range(unit, end, unit)
        indices = Unsqueeze(places, last)
        y = ScatterND(x, indices, rows)
    }"""
    feeds = [{"x": normal(4, 2), "rows": normal(n, 2, seed=1)} for n in (0, 2, 3)]
    graph = check(parse(text, unit=1, last=[-1]), *feeds).graph
    with pytest.raises(UnmetRequirement, match="indices that are in range"):
        interpret(graph, {"x": normal(4, 2), "rows": normal(4, 2)})


def test_one_row_of_an_open_axis_is_repeated():
    text = "(float[n,2] x) => (y) { row = Slice(x, start, end)\n y = Sub(x, row) }"
    check(parse(text, start=[1], end=[2]), {"x": normal(2, 2)}, {"x": normal(5, 2)})


def test_a_window_far_larger_than_its_image_averages_it():
    wide = {"kernel_shape": [320, 320], "strides": [320, 320], "ceil_mode": 1}
    check(
        single("AveragePool", [1, 2, 7, 5], count_include_pad=1, **wide), {"x": normal(1, 2, 7, 5)}
    )


def test_an_index_out_of_range_raises():
    model = parse("(int64[2] x) => (y) { y = Gather(table, x) }", table=normal(5, 2))
    graph = check(model, {"x": np.array([-5, 4])}).graph
    with pytest.raises(IndexError):
        interpret(graph, {"x": np.array([0, 5])})


def test_weights_are_folded_but_huge_repeats_are_not():
    text = """(float[2,4] x) => (y, huge) {
        norm = ReduceL2(v, first)
        w = Div(v, norm)
        y = MatMul(x, w)
        ones = ConstantOfShape(shape)
        huge = Exp(ones)
    }"""
    model = parse(text, v=normal(4, 3), first=[0], shape=[1 << 20, 1 << 20])
    graph = read(model).graph
    assert graph.outputs["y"].op == "dense"
    assert max(node.detail.size for node in graph.nodes() if node.is_constant) == 1
    del graph.outputs["huge"], model.graph.output[1], model.graph.node[3:]
    feed = {"x": normal(2, 4)}
    np.testing.assert_allclose(interpret(graph, feed), expected(model, feed), atol=1e-6)
