"""Lowering a model to layers: what is fused, what is never copied, and that it stays right."""

import numpy as np
import pytest

from tests.models.compiling import compile_onnx
from tests.models.kernels.layer_checks import CPUS
from tests.models.onnx_models import assert_matches_onnxruntime, save


def ints(*values):
    return np.int64(values)


def norm(channels):
    rng = np.random.default_rng(1)
    return {name: rng.uniform(0.5, 1.5, channels).astype("f4") for name in ("g", "h", "mu", "var")}


CASES = {
    "batch norm, padding, residual and clip cost no pass, and the layout changes only at the end": (
        """(float[1,3,10,10] x) => (float y) {
            padded = Pad(x, pads)
            a = Conv(padded, w1)
            n = BatchNormalization(a, g, h, mu, var)
            r = Clip(n, zero, six)
            b = Conv<auto_pad="SAME_UPPER">(r, w2)
            s = Add(b, r)
            y = Relu(s)
        }""",
        {"pads": ints(0, 0, 1, 0, 0, 0, 2, 1), "w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), **norm(8)}
        | {"zero": np.float32(0), "six": np.float32(6)},
        ["conv3x3_add_relu", "conv3x3_add_relu_min", "copy"],
    ),
    "attention's heads are split, turned and joined with no copy": (
        """(float[2,6,8] x, float[2,1,1,6] mask) => (float y) {
            all = MatMul(x, w)
            q, k, v = Split<axis=2>(all)
            q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
            qt = Transpose<perm=[0,2,1,3]>(q4)
            kt = Transpose<perm=[0,2,3,1]>(k4)
            vt = Transpose<perm=[0,2,1,3]>(v4)
            raw = MatMul(qt, kt)  scores = Add(raw, mask)  p = Softmax(scores)
            mixed = MatMul(p, vt)
            back = Transpose<perm=[0,2,1,3]>(mixed)
            joined = Reshape(back, whole)
            y = MatMul(joined, w2)
        }""",
        {"w": (8, 24), "w2": (8, 8), "heads": ints(2, 6, 2, 4), "whole": ints(2, 6, 8)},
        ["attention", "dense", "dense"],
    ),
    "squeeze and excitation, with a value that is used twice": (
        """(float[2,3,6,5] x) => (float y) {
            a = Conv(x, w1)  gate = Sigmoid(a)  swish = Mul(a, gate)
            pooled = GlobalAveragePool(swish)
            b = Conv(pooled, w2)  weight = HardSigmoid(b)
            scaled = Mul(weight, swish)
            c = Conv(scaled, w2)  most = GlobalMaxPool(c)
            y = Flatten(most)
        }""",
        {"w1": (20, 3, 1, 1), "w2": (20, 20, 1, 1)},
        None,
    ),
    "concat, a channel shuffle, a slice and a flatten": (
        """(float[1,3,5,4] x) => (float y) {
            a = Conv(x, w1)  b = Conv(x, w2)  leaky = LeakyRelu(b)
            both = Concat<axis=1>(a, leaky, extra)
            grouped = Reshape(both, groups)
            turned = Transpose<perm=[0,2,1,3,4]>(grouped)
            shuffled = Reshape(turned, image)
            part = Slice(shuffled, starts, stops, axes, steps)
            c = Conv(part, w3)
            flat = Flatten(c)
            y = Gemm<transB=1>(flat, w4)
        }""",
        {"w1": (6, 3, 1, 1), "w2": (5, 3, 1, 1), "w3": (7, 5, 1, 1), "w4": (3, 112)}
        | {"extra": (1, 1, 5, 4), "groups": ints(1, 2, 6, 5, 4), "image": ints(1, 12, 5, 4)}
        | {"starts": ints(2, 1), "stops": ints(99, 5), "axes": ints(1, 2), "steps": ints(2, 1)},
        None,
    ),
    "upsampling, by a transposed convolution and by a resize": (
        """(float[2,5,4,3] x) => (float y, float z) {
            a = ConvTranspose<strides=[2,3], pads=[1,0,1,2], output_padding=[1,0]>(x, w1, b)
            y = PRelu(a, slope)
            c = Conv(x, w2)
            big = Resize<mode="linear">(c, , scales)
            z = InstanceNormalization(big, b, b)
        }""",
        {"w1": (5, 6, 3, 4), "w2": (6, 5, 1, 1), "b": (6,), "slope": (6, 1, 1)}
        | {"scales": np.float32([1, 1, 2, 2])},
        None,
    ),
    "one-dimensional convolutions, and other operators between them": (
        """(float[1,6,20] x) => (float[1,9,8] y, int64[1,1,8] best, float[1,9,10] r) {
            a = Conv<pads=[2,1], strides=[2]>(x, w)
            r = Relu(a)
            wave = Sin(r)
            pooled = MaxPool<kernel_shape=[3]>(wave)
            y = LogSoftmax<axis=1>(pooled)
            best = ArgMax<axis=1>(y)
        }""",
        {"w": (9, 6, 4)},
        [
            "conv1x4_relu",
            *["copy"] * 3,
            "max_equal_where_etc",
            "max_pool",
            "max_sub_exp_etc",
            "sin",
        ],
    ),
    "padding whose amounts are computed, as PyTorch exports it": (
        """(float[1,3,6,6] x) => (float y) {
            sides = Shape(x)  rank = Size(sides)  twice = Mul(rank, two)  missing = Sub(twice, four)
            zeros = ConstantOfShape<value=int64[1] {0}>(missing)
            all = Concat<axis=0>(given, zeros)
            pairs = Reshape(all, by_two)
            reversed = Slice(pairs, last, beyond, first, last)
            turned = Transpose<perm=[1,0]>(reversed)
            pads = Reshape(turned, last)
            padded = Pad(x, pads)
            c = Conv<strides=[2,2]>(padded, w)
            y = GlobalAveragePool(c)
        }""",
        {"two": ints(2), "four": ints(4), "given": ints(0, 1, 2, 1), "by_two": ints(-1, 2)}
        | {"last": ints(-1), "beyond": ints(-99), "first": ints(0), "w": (8, 3, 3, 3)},
        ["conv3x3", "reduce_sum_mul"],
    ),
    "a masked mean, a split into one part, and Max and Sum of two": (
        """(float[4,16,32] x, float[4,1,32] n) => (float y, float z) {
            whole = Split<axis=1>(x)  total = ReduceSum(whole, one)  y = Div(total, n)
            most = Max(n, x)  z = Sum(most, x)
        }""",
        {"one": ints(1)},
        ["max_add", "sum_div"],
    ),
    "one row against a transposed array needs no packing": (
        """(float[1,40] x, float[50,40] keys) => (float y) { y = Gemm<transB=1>(x, keys) }""",
        {},
        ["mul_sum"],
    ),
    "a widely dilated depthwise convolution in one dimension": (
        """(float[1,32,900] x) => (float y) {
            y = Conv<group=32, dilations=[200], pads=[200,200]>(x, w)
        }""",
        {"w": (32, 1, 3)},
        ["copy", "copy", "depthwise1x3"],
    ),
    "an If leaves the rest to our kernels": (
        """(float[1,3,4,4] x, bool c) => (float[1,8,4,4] y) {
            a = Conv(x, w)
            y = If(c) <
                then_branch = yes () => (float[1,8,4,4] up) { up = Relu(a) },
                else_branch = no () => (float[1,8,4,4] down) { down = Neg(a) }
            >
        }""",
        {"w": (8, 3, 1, 1)},
        ["conv1x1", "copy"],
    ),
    "a large instance norm after a convolution sums whole vectors of channels": (
        """(float[1,2,4200] x) => (float y) {
            a = Conv(x, w)  n = InstanceNormalization(a, g, h)  y = Conv(n, w2)
        }""",
        {"w": (32, 2, 3), "w2": (1, 32, 1), "g": (32,), "h": (32,)},
        None,
    ),
    "a layer norm over channels, spelt out": (
        """(float[1,3,4,6] x) => (float y) {
            a = Conv<strides=[2,2]>(x, w)
            mean = ReduceMean<axes=[1]>(a)  centred = Sub(a, mean)  square = Pow(centred, two)
            variance = ReduceMean<axes=[1]>(square)  safe = Add(variance, tiny)  spread = Sqrt(safe)
            normal = Div(centred, spread)  scaled = Mul(normal, g)  shifted = Add(scaled, h)
            last = Transpose<perm=[0,2,3,1]>(shifted)
            y = MatMul(last, w2)
        }""",
        {"w": (10, 3, 2, 2), "w2": (10, 4), "g": (10, 1, 1), "h": (10, 1, 1)}
        | {"two": np.float32(2), "tiny": np.float32(1e-5)},
        ["conv2x2", "dense", "layernorm"],
    ),
}


def check(path, seed, feed=None):
    """Compare with ONNX Runtime, with a CPU, threads and configs that the seed picks."""
    compiled = compile_onnx(path, target=CPUS[seed % len(CPUS)], threads=1 + seed % 2, seed=seed)
    feed = feed or compiled.model.example_inputs()
    assert_matches_onnxruntime(path, feed, compiled(feed))
    return compiled


@pytest.mark.parametrize("name", CASES)
def test_a_lowered_model_agrees_with_onnxruntime(name):
    text, weights, expected = CASES[name]
    compiled = check(save("m.onnx", text, **weights), list(CASES).index(name))
    assert bool(compiled.fallback) == ("If(" in text)
    assert expected in (None, compiled.kinds), compiled.kinds


def test_weights_that_are_used_again_are_held_once():
    text = "(float[2,480] x) => (float y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, v) }"
    compiled = check(save("m.onnx", text, w=(480, 480), v=(480, 480)), 0)
    assert 2 < compiled.path.stat().st_size / (4 * 480**2) < 2.9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("words", [4096, 4099])
def test_a_tied_embedding_is_looked_up_in_the_packed_weights(words, seed):
    text = """(int64[n] ids) => (float embedded, float logits) {
        embedded = Gather(table, ids)  logits = Gemm<transB=1>(embedded, table)
    }"""
    ids = np.int64([0, 1, 17, 100, 2049, *range(-20, 0)])
    compiled = check(save("m.onnx", text, table=(words, 96)), seed, {"ids": ids})
    assert compiled.path.stat().st_size < 1.5 * 4 * words * 96


def test_outputs_that_are_inputs_constants_or_each_other_are_separate_arrays():
    text = """(float[n,3] x) => (float same, float fixed, float a, float b, int64 shape) {
        same = Identity(x)  fixed = Identity(w)  a = Relu(x)  b = Identity(a)  shape = Shape(x)
    }"""
    check(save("m.onnx", text, w=(2, 2)), 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_a_million_equal_terms_keeps_its_accuracy(axis):
    shape = [1 << 20, 2][:: 1 - 2 * axis]
    text = f"(float{shape} x) => (float y) {{ y = ReduceMean<axes=[{axis}]>(x) }}"
    (mean,) = compile_onnx(save("m.onnx", text))(x=np.full(shape, 0.7, np.float32))
    np.testing.assert_allclose(mean, 0.7, rtol=3e-5)


def test_a_cast_that_repeats_along_merged_rows_stays_out_of_the_dense_layer():
    text = """(float[6,4] x, int32[2,3,5] codes, float[2,1,5] gain) => (float y) {
        flat = MatMul(x, w)  rows = Reshape(flat, shape)
        real = Cast<to=1>(codes)  scaled = Mul(real, gain)  y = Add(rows, scaled)
    }"""
    check(save("m.onnx", text, w=(4, 5), shape=ints(2, 3, 5)), 0)


def test_values_that_are_used_twice_in_a_long_chain_are_compiled_in_linear_time():
    sums = " ".join(f"v{at + 1} = Add(v{at}, v{at})" for at in range(30))
    text = f"(float[2,8] v0) => (float y) {{ {sums} y = ReduceSum(v30, last) }}"
    check(save("m.onnx", text, last=ints(1)), 0)


def test_no_large_reduction_gathers_its_vectors():
    text, weights, _ = next(case for name, case in CASES.items() if "large instance norm" in name)
    layers = compile_onnx(save("m.onnx", text, **weights)).layers
    assert "reduce_sum" in [layer.kind for layer in layers]
    assert all(extra.strides[-1] in (0, 1) for layer in layers for extra in layer.extras)
