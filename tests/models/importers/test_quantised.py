"""Files from ONNX Runtime's quantiser run on integer kernels, and the check knows their steps."""

import dataclasses
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from aiotune import AiotuneError, models
from aiotune.models.graph import quantised
from tests.models.compiling import compile_onnx
from tests.models.onnx_models import save

pytestmark = pytest.mark.usefixtures("no_worker")
UNSIGNED = QuantType.QUInt8


def image(seed, side=12):
    return {"x": np.random.default_rng(seed).standard_normal((2, 3, side, side), np.float32)}


def network():
    text = """(float[n,3,h,w] x) => (float[n,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b)  r = Relu(a)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        d = Conv<pads=[1,1,1,1], group=24>(p, w2, b)
        c = Conv(d, w3)  s = Add(c, p)  t = Relu(s)
        g = GlobalAveragePool(t)  f = Flatten(g)  y = MatMul(f, w4)
    }"""
    shapes = {"w1": (24, 3, 3, 3), "w2": (24, 1, 3, 3), "w3": (24, 24, 1, 1), "w4": (24, 10)}
    path = save("plain.onnx", text, b=(24,), **shapes)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    return path


def quantise_statically(**options):
    class Samples(quantization.CalibrationDataReader):
        left = iter(map(image, range(4)))

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(network(), "small.onnx", Samples(), **options)
    return "small.onnx"


def unoptimised(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0]


@pytest.fixture(autouse=True)
def quiet_quantiser(monkeypatch):
    monkeypatch.setattr(logging, "warning", lambda *_: None)  # It would give the root a handler.
    monkeypatch.setattr(logging, "info", lambda *_: None)


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"activation_type": UNSIGNED, "weight_type": UNSIGNED},
        {"quant_format": QuantFormat.QOperator, "activation_type": UNSIGNED, "reduce_range": True},
    ],
    ids=["QDQ", "QDQ with zero points in the weights", "QLinear"],
)
async def test_a_statically_quantised_network_runs_in_integers_and_passes_its_check(options):
    path = quantise_statically(**options)
    report = await models.compile_model(path, "m.so", samples=[image(5)], threads=1)
    assert not report.fallback and report.error is not None
    heavy = [
        kind for name, kind in report.precision.items() if name[:4] in ("conv", "dept", "dens")
    ]
    assert set(heavy) == {"int8"}
    wanted = unoptimised(path, feed := image(6, side=9))
    np.testing.assert_allclose(models.load("m.so")(feed)[0], wanted, atol=3 * np.ptp(wanted) / 255)


def test_rescaling_a_residual_and_a_relu_cost_no_layer():
    layers = compile_onnx(quantise_statically(per_channel=True)).layers
    kinds = [layer.kind for layer in layers if layer.output.dtype == "uint8"]
    assert kinds == ["rows", "conv2d", "max_pool", "conv2d", "conv2d", "rows", "dense"]


async def test_a_dynamically_quantised_network():
    quantization.quantize_dynamic(network(), "small.onnx", weight_type=UNSIGNED)
    report = await models.compile_model("small.onnx", "m.so", samples=[image(5)], threads=1)
    assert not report.fallback and report.error < 1e-4
    assert "int8" in report.precision.values()
    blank = {"x": 0 * image(0)["x"]}
    np.testing.assert_allclose(
        models.load("m.so")(blank)[0], unoptimised("small.onnx", blank), atol=1e-2
    )


@pytest.mark.parametrize("fault", ["scale", "zero"])
async def test_a_slightly_wrong_scale_or_zero_point_fails_the_check(fault, monkeypatch):
    path, right, count = quantise_statically(per_channel=True), quantised.quantise, iter(range(99))

    def wrong_once(x, form):
        changed = {"scale": form.scale * np.float32(1.02), "zero": form.zero + 1}
        is_chosen = x.op == "add" and x.inputs[0].op == "conv2d" and next(count) == 1
        return right(x, dataclasses.replace(form, **{fault: changed[fault]}) if is_chosen else form)

    monkeypatch.setattr(quantised, "quantise", wrong_once)
    with pytest.raises(
        AiotuneError, match=r"first layer that differs .* is depthwise3x3.* steps?\."
    ):
        await models.compile_model(path, "m.so", samples=[image(5)], threads=1)


@pytest.mark.parametrize("zero", [0, 7])
def test_requantising_by_a_simple_fraction_rounds_ties_as_onnx_does(zero):
    text = """(uint8[n] a, uint8[n] b) => (uint8[n] y) {
        p = DequantizeLinear(a, fine, zero)  q = DequantizeLinear(b, fine, zero)
        s = Add(p, q)  y = QuantizeLinear(s, coarse, zero)
    }"""
    path = save("m.onnx", text, fine=np.float32(0.1), coarse=np.float32(0.2), zero=np.uint8(zero))
    feed = dict(
        zip("ab", np.random.default_rng(0).integers(0, 256, (2, 999), np.uint8), strict=True)
    )
    np.testing.assert_array_equal(compile_onnx(path)(feed)[0], unoptimised(path, feed))


def test_a_quantised_embedding_table_stays_in_bytes():
    text = """(int64[n] ids) => (float[n,96] y) {
        whole = DequantizeLinear(table, scale, zero)  y = Gather(whole, ids)
    }"""
    table = np.random.default_rng(0).integers(-128, 128, (4000, 96), np.int8)
    compiled = compile_onnx(
        save("m.onnx", text, table=table, scale=np.float32(0.03), zero=np.int8(5))
    )
    wanted = (table[[3, -1]].astype(np.float32) - 5) * np.float32(0.03)
    np.testing.assert_array_equal(compiled(ids=np.int64([3, -1]))[0], wanted)
    assert compiled.path.stat().st_size < 2 * table.size
