"""The check of a written library: what it catches, and what it says."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.graph.layer import Step
from aiotune.models.runtime import extra
from aiotune.models.tuning import lowered_model
from tests.models.onnx_models import save, text_model

pytestmark = pytest.mark.usefixtures("no_worker")

TWO_LAYERS = """(float[batch,8] x) => (float[batch,4] y) {
    p = MatMul(x, w1)  hidden = Tanh(p)  y = MatMul(hidden, w2)
}"""


def miscompile(monkeypatch, old, new):
    """Makes the compiler take one element-wise operation for another."""
    lower = lowered_model.lower

    def wrongly(*arguments, **options):
        program = lower(*arguments, **options)
        for call in program.calls:
            if layer := getattr(call, "layer", None):
                steps = (Step(new, *s[1:]) if s.op == old else s for s in layer.epilogue)
                call.layer = dataclasses.replace(layer, epilogue=tuple(steps))
                for buffer in filter(None, call.arrays):
                    buffer.packed_for = buffer.packed_for and call.layer
        return program

    monkeypatch.setattr(lowered_model, "lower", wrongly)


async def test_a_wrong_library_names_its_first_wrong_layer_and_is_written_only_if_asked(
    monkeypatch,
):
    miscompile(monkeypatch, "tanh", "erf")
    path = save("m.onnx", TWO_LAYERS, w1=(8, 16), w2=(16, 4))
    message = (
        r"on random inputs at batch 1, output 'y' differs from that of ONNX Runtime by .*\n"
        r"The first layer that differs is dense_erf, which computes 'hidden'.*\n.*--no-check"
    )
    with pytest.raises(at.AiotuneError, match=message):
        await models.compile_model(path, "m.so", threads=1)
    assert not Path("m.so").exists()
    report = await models.compile_model(path, "m.so", threads=1, check=False)
    assert (report.error, report.checked_against, report.path.exists()) == (None, None, True)


async def test_a_fault_at_a_size_that_no_sample_has_is_found(monkeypatch):
    miscompile(monkeypatch, "row_max", "row_sum")
    path = save("m.onnx", "(float[1,n] x) => (float[1,1] y) { y = ReduceMax<axes=[1]>(x) }")
    with pytest.raises(at.AiotuneError, match=r"on samples\[0\], cut or repeated to be n 13"):
        await models.compile_model(path, "m.so", samples=[{"x": np.float32([[2]])}])


async def test_a_sample_that_onnx_runtime_refuses_is_named():
    feeds = [
        {"ids": np.full((1, 6), token), "mask": np.ones((1, 6), np.int32)} for token in (3, 11)
    ]
    with pytest.raises(at.InputError, match=r"samples\[1\] does not fit: ONNX Runtime fails"):
        await models.compile_model(text_model(), "m.so", samples=feeds)
    with pytest.raises(at.InputError, match=r"given as inputs does not fit.*has dtype float64"):
        await models.compile_model(text_model(), "m.so", inputs=feeds[0] | {"ids": np.ones((1, 6))})


async def test_random_outputs_are_said_to_be_unchecked_and_the_others_are_checked(caplog):
    text = """(float[4,8] x) => (float[4,8] noisy, float[4,8] y) {
        noise = RandomNormalLike(x)  noisy = Add(x, noise)  y = Tanh(x)
    }"""
    report = await models.compile_model(save("m.onnx", text), "m.so")
    assert report.error < 1e-6
    assert "are random, so only their shapes and dtypes were checked: 'noisy'." in caplog.text


async def test_a_tie_that_rounding_breaks_is_no_fault_but_a_wrong_score_is(monkeypatch, caplog):
    text = """(float[1,512] x) => (int64[1,64] places) {
        s = Sin(x)  c = Cos(x)  s2 = Mul(s, s)  c2 = Mul(c, c)  scores = Add(s2, c2)
        values, places = TopK(scores, k)
    }"""
    path = save("m.onnx", text, k=np.int64([64]))
    await models.compile_model(path, "m.so")
    assert "'places' was checked only up to its TopK" in caplog.text
    miscompile(monkeypatch, "add", "subtract")
    with pytest.raises(at.AiotuneError, match="which computes 'scores'"):
        await models.compile_model(path, "m.so")


async def test_inputs_are_made_positive_for_a_logarithm_and_no_finite_value_is_a_warning(caplog):
    path = save("m.onnx", "(float[64] x) => (float[64] y) { y = Log(x) }")
    assert (await models.compile_model(path, "m.so")).error < 1e-6
    text = "(float[64] x) => (float[64] y) { a = Abs(x)  b = Neg(a)  y = Log(b) }"
    assert (await models.compile_model(save("m.onnx", text), "m.so")).error is None
    assert "not checked: ONNX Runtime gives no finite value" in caplog.text


async def test_float16_sums_are_accurate_and_integers_may_be_scaled_and_divided_by():
    text = """(float16[2,8192] x, int64[4] ids, int64[4] n)
        => (float16[2,1] mean, float[4,2] found, int64[4] quotient) {
        squashed = Sigmoid(x)
        shifted = Add(squashed, one)
        mean = ReduceMean<axes=[1]>(shifted)
        scaled = Mul(ids, thousand)
        found = Gather(table, scaled)
        quotient = Div(ids, n)
    }"""
    weights = {"one": np.float16([1]), "thousand": np.int64([1000]), "table": (50_000, 2)}
    assert (await models.compile_model(save("m.onnx", text, **weights), "m.so")).error < 1e-3
    model = models.load("m.so")
    mean, *_ = model(model.example_inputs())
    assert mean.dtype == np.float16
    assert np.allclose(mean, 1.5, atol=0.02)


async def test_without_onnx_runtime_the_extra_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    extra.require_extra.cache_clear()
    with pytest.raises(at.InputError, match=r"onnxruntime.*pip install .*aiotune\[models\]"):
        await models.compile_model(text_model(), "m.so")


async def test_a_model_with_an_unused_weight_is_checked():
    path = save("m.onnx", "(float[8] x) => (float[8] y) { y = Neg(x) }", unused=(64, 64))
    assert (await models.compile_model(path, "m.so")).error == 0
