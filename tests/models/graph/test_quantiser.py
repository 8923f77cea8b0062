"""The int8 copies of a float32 graph, judged against ONNX Runtime's float32."""

import numpy as np
import onnxruntime
import pytest

from aiotune.models.backend import targets
from aiotune.models.graph.calibration import CALIBRATED, PER_ROW, Statistics
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.quantiser import Quantiser, switched_on, usual_mode
from aiotune.models.importers.model import read_model
from aiotune.models.runtime.native import NativeModel
from tests.models.compiling import compile_graph
from tests.models.graph_interpreter import interpret
from tests.models.onnx_models import save

SIX = {"low": np.float32(0), "high": np.float32(6)}
RESIDUAL = """(float[1,3,12,12] x) => (float[1,16,6,6] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b)  r = Relu(a)
    p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
    c = Conv<pads=[1,1,1,1]>(p, w2, b)  s = Clip(c, low, high)
    d = Conv<pads=[1,1,1,1], group=16>(s, w3, b)
    e = Conv(d, w4)  f = Add(e, p)  g = Relu(f)
    y = Conv(g, w4)
}"""
RESIDUAL_WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 1, 3, 3), "b": (16,)}
RESIDUAL_WEIGHTS |= {"w4": (16, 16, 1, 1)} | SIX
BRANCHES = """(float[1,8,6,6] x) => (float[1,8,4,4] y) {
    a = Conv(x, w1)  r = Relu(a)
    b = Conv<pads=[1,1,1,1], group=2>(x, w2)  s = Clip(b, low, high)
    c = Concat<axis=1>(r, s)
    y = Conv(c, w3)
}"""
BRANCHES_WEIGHTS = {"w1": (8, 8, 1, 1), "w2": (8, 4, 3, 3), "w3": (8, 16, 3, 3)} | SIX
AUDIO = """(float[1,8,30] x) => (float[1,8,26] y) {
    a = Conv(x, w, b)  r = Relu(a)  y = Conv(r, w, b)
}"""
DENSE = """(float[rows,32] x) => (float[rows,8] y) {
    a = Gemm(x, w1, b)  r = Relu(a)  y = MatMul(r, w2)
}"""
DENSE_WEIGHTS = {"w1": (32, 48), "b": (48,), "w2": (48, 8)}


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def calibrated(path, arrays):
    quantiser = Quantiser(read_model(path, {}).graph)
    seen = [Statistics(site, len(arrays)) for site in quantiser.sites]
    observed = compile_graph(quantiser.observed())
    for array in arrays:
        NativeModel(observed.path).trace({"x": array}, lambda at, value: seen[int(at)].add(value))
    quantiser.statistics = dict(zip(quantiser.sites, seen, strict=True))
    return quantiser


def all_int8(quantiser, mode=None):
    return quantiser.mixed({site: mode or usual_mode(site) for site in quantiser.sites})


def error(path, x, got):
    (wanted,) = onnxruntime.InferenceSession(str(path)).run(None, {"x": x})
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def layers_of(graph):
    return [call.layer for call in lower(graph, targets.resolve(None, 1).cpu).calls]


@pytest.mark.parametrize(
    ("text", "weights", "shape", "calls"),
    [
        (RESIDUAL, RESIDUAL_WEIGHTS, (1, 3, 12, 12), 8),
        (BRANCHES, BRANCHES_WEIGHTS, (1, 8, 6, 6), 7),
        (AUDIO, {"w": (8, 8, 3), "b": (8,)}, (1, 8, 30), 5),
    ],
    ids=["residual", "branches", "audio"],
)
def test_between_convolutions_activations_stay_bytes(text, weights, shape, calls):
    path = save("m.onnx", text, **weights)
    quantiser = calibrated(path, [normal(shape, seed) for seed in range(1, 9)])
    compiled, x = compile_graph(all_int8(quantiser)), normal(shape)
    assert 0 < error(path, x, compiled(x=x)[0]) < 0.04
    # The last two are the last convolution, and the copy that puts its channels first.
    assert [layer.output.dtype for layer in compiled.layers[:-2]] == ["uint8"] * (calls - 2)


def test_a_switch_gives_what_the_mix_would():
    path, shape = save("m.onnx", RESIDUAL, **RESIDUAL_WEIGHTS), (1, 3, 12, 12)
    quantiser, x = calibrated(path, [normal(shape, 1), normal(shape, 2)]), normal(shape)
    options = [(site, CALIBRATED) for site in quantiser.sites]
    for at, option in enumerate(options):
        feed = {"x": x} | switched_on(at, len(options))
        (switched,) = interpret(quantiser.switched(options), feed)
        (mixed,) = interpret(quantiser.mixed(dict([option])), {"x": x})
        assert error(path, x, switched) == pytest.approx(error(path, x, mixed), rel=0.1)
        assert error(path, x, mixed) > 1e-3


@pytest.mark.parametrize(
    ("text", "weights", "shape"),
    [(RESIDUAL, RESIDUAL_WEIGHTS, (1, 3, 12, 12)), (DENSE, DENSE_WEIGHTS, (64, 32))],
    ids=["convolutions", "dense"],
)
def test_the_layers_do_not_depend_on_the_samples(text, weights, shape):
    path = save("m.onnx", text, **weights)
    blank = layers_of(all_int8(Quantiser(read_model(path, {}).graph)))
    assert layers_of(all_int8(calibrated(path, [5 + 3 * normal(shape)]))) == blank


def test_rows_of_zeros_and_of_any_size_are_scaled_on_their_own():
    path = save("m.onnx", DENSE, **DENSE_WEIGHTS)
    compiled = compile_graph(all_int8(calibrated(path, [normal((8, 32))]), PER_ROW))
    x = normal((5, 32), 1) * np.float32([[0], [1e-30], [1], [1e4], [1e15]])
    (got,) = compiled(x=x)
    assert all(error(path, x[at : at + 1], got[at]) < 0.03 for at in range(len(x)))
    assert len(compiled.layers) == 6


def test_a_value_beyond_the_calibrated_range_saturates():
    text = "(float[rows,16] x) => (float[rows,16] y) { y = MatMul(x, w) }"
    path = save("m.onnx", text, w=np.eye(16, dtype=np.float32))
    compiled = compile_graph(all_int8(calibrated(path, [normal((200, 16))]), CALIBRATED))
    x = np.float32([-np.inf, -1e30, -300, -2, 0, 2, 300, 1e30, np.inf]).repeat(16).reshape(-1, 16)
    (got,) = compiled(x=x)
    np.testing.assert_allclose(got[3:6], x[3:6], atol=0.05)
    assert (got[:3] == got[0]).all() and (got[0] < -3).all()
    assert (got[6:] == got[6]).all() and (got[6] > 3).all()


@pytest.mark.parametrize("mode", [PER_ROW, CALIBRATED])
def test_a_channel_with_a_large_offset_or_range_does_not_drown_the_others(mode):
    weights, spread, offset = normal((32, 32), 9), np.ones(32, "f4"), np.zeros(32, "f4")
    spread[3], offset[7] = 100, 300
    weights[[3, 7]] /= 200
    path = save("m.onnx", "(float[100,32] x) => (float[100,32] y) { y = MatMul(x, w) }", w=weights)
    quantiser = calibrated(path, [normal((100, 32), 1) * spread + offset])
    x = normal((100, 32)) * spread + offset
    assert error(path, x, compile_graph(all_int8(quantiser, mode))(x=x)[0]) < 0.03
