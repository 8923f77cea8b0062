"""Each template, on awkward shapes, on three vector widths and on one to three threads."""

import math
import os
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotune.models.layers.layer import Layer
from aiotune.models.layers.strides import Strided
from tests.models.layer_checks import (
    CPUS,
    assemble,
    check_layer,
    check_model,
    kinds,
    run_with_defaults,
)
from tests.models.onnx_models import save

SEEDS = range(int(os.environ.get("TEMPLATE_SEEDS", "6")))


def sides(*shape):
    return ",".join(map(str, shape))


def window(rng, *, dilate=True):
    """An image's sides, and a window's attributes that fit it."""
    size = [rng.choice([1, 2, 3, 3, 5]) for _ in range(2)]
    gaps = [rng.choice([1, 1, 2]) if dilate else 1 for _ in range(2)]
    pads = [rng.randrange(size[at % 2]) for at in range(4)]
    steps = [rng.choice([1, 1, 2, 3]) for _ in range(2)]
    image = [(dim - 1) * gap + rng.randint(1, 20) for dim, gap in zip(size, gaps, strict=True)]
    return image, size, f"kernel_shape={size}, pads={pads}, strides={steps}, dilations={gaps}"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["plain", "stem", "grouped", "depthwise"])
def test_convolutions(kind, seed):
    rng = random.Random(f"{kind}{seed}")
    groups = {"grouped": rng.randint(2, 4), "depthwise": rng.randint(2, 50)}.get(kind, 1)
    depth = {"stem": rng.randint(1, 4), "depthwise": 1}.get(kind, rng.choice([5, 17, 32, 96]))
    outputs = groups * (1 if kind == "depthwise" else rng.choice([1, 3, 8, 21, 70]))
    image, size, attributes = window(rng)
    text = f"""(float[{sides(rng.randint(1, 2), groups * depth, *image)}] x) => (float y) {{
        c = Conv<{attributes}, group={groups}>(x, w, b)
        y = Relu(c)
    }}"""
    check_model(save("m.onnx", text, w=(outputs, depth, *size), b=(outputs,)), seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_both_winograds(seed):
    rng = random.Random(seed)
    shape = rng.randint(1, 2), rng.choice([8, 19, 32]), rng.randint(3, 15), rng.randint(3, 15)
    pads = [rng.randint(0, 2) for _ in range(4)]
    text = f"(float[{sides(*shape)}] x) => (float y) {{ y = Conv<pads={pads}>(x, w) }}"
    path = save("m.onnx", text, w=(rng.choice([5, 24, 70]), shape[1], 3, 3))
    assembly, _ = assemble(path, CPUS[seed % len(CPUS)], rng.randint(1, 3))
    (digest,) = (key for key, each in assembly.catalogues.items() if each.layer.kind == "conv2d")
    for name in ("winograd2", "winograd4"):
        estimates = assembly.catalogues[digest].estimates()
        check_layer(
            assembly, digest, rng.choice([c for _, c in estimates if c["algorithm"] == name])
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(seed):
    rng = random.Random(seed)
    image, _, attributes = window(rng, dilate=False)
    attributes = f"{attributes.partition(', dilations')[0]}, ceil_mode={seed % 2}"
    text = f"""(float[{sides(rng.randint(1, 2), rng.randint(1, 40), *image)}] x)
        => (float most, float mean, float whole) {{
        most = MaxPool<{attributes}>(x)
        mean = AveragePool<{attributes}, count_include_pad={seed // 2 % 2}>(x)
        whole = GlobalAveragePool(mean)
    }}"""
    check_model(save("m.onnx", text), seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_dense_and_batched_products(seed):
    rng = random.Random(seed)
    rows, columns = rng.choice([1, 7, 30]), rng.choice([1, 6, 33, 100])
    depth = rng.choice([1, 13, 640])
    text = f"""(float[2,3,{rows},{depth}] x, float[3,{columns},{depth}] k) => (float y, float z) {{
        product = MatMul(x, w)
        y = Add(product, b)
        turned = Transpose<perm=[0,2,1]>(k)
        scores = MatMul(x, turned)
        z = Transpose<perm=[0,2,1,3]>(scores)
    }}"""
    check_model(save("m.onnx", text, w=(depth, columns), b=(columns,)), seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_softmax_and_layer_norm(seed):
    rng = random.Random(seed)
    shape = rng.randint(1, 3), rng.randint(2, 9), rng.choice([2, 5, 16, 37, 100])
    text = f"""(float[{sides(*shape)}] x) => (float y, float z) {{
        y = Softmax<axis={rng.randint(1, 2)}>(x)
        z = LayerNormalization(x, scale, shift)
    }}"""
    assembly = check_model(save("m.onnx", text, scale=shape[-1:], shift=shape[-1:]), seed)
    assert {"softmax", "layernorm"} <= set(kinds(assembly))


@pytest.mark.parametrize(
    ("operator", "exact"),
    [
        ("Exp", np.exp),
        ("Erf", np.vectorize(math.erf)),
        ("Tanh", np.tanh),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_vector_functions_are_accurate_to_the_ends_of_their_range(operator, exact):
    sizes = np.geomspace(1e-20, 86, 20_000)
    x = np.float32([*sizes, *-sizes, 0, 88.7, 89, 1e30, -1e30, np.inf, -np.inf, np.nan])
    path = save("m.onnx", f"(float[{x.size}] x) => (float y) {{ y = {operator}(x) }}")
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(run_with_defaults(path, x)[0], wanted, rtol=4e-7)


@pytest.mark.parametrize(
    ("cpu", "lanes", "instruction"),
    [("neoverse-n1", 4, "fmla"), ("skylake-avx512", 16, "zmm2"), ("znver3", 8, "vfmadd")],
)
def test_other_cpus_get_their_own_vectors(cpu, lanes, instruction):
    text = """(float[1,32,9,9] x) => (float y) {
        c = Conv<pads=[1,1,1,1]>(x, w)
        y = Erf(c)
    }"""
    assembly, _ = assemble(save("m.onnx", text, w=(64, 32, 3, 3)), cpu)
    assert assembly.target.cpu.lanes == lanes
    (digest,) = (key for key, each in assembly.catalogues.items() if each.layer.kind == "conv2d")
    assert instruction in assembly.layer(digest, assembly.kernels[digest].default).inspect_source(
        "s"
    )
    layer = assembly.catalogues[digest].layer
    assert Layer.from_json(layer.to_json()) == layer


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_reshaped_view_holds_what_numpy_would(shape, rng):
    def read(layout):
        strides = [8 * stride for stride in layout.strides]
        return np.lib.stride_tricks.as_strided(memory[layout.offset :], layout.shape, strides)

    memory, axes = np.arange(math.prod(shape), dtype=np.int64), range(len(shape))
    layout = Strided.packed(shape).permuted(rng.sample(axes, len(shape)))
    layout = layout.sliced(
        0, range(rng.randrange(layout.shape[0]), layout.shape[0], rng.randint(1, 2))
    )
    factors = rng.sample(layout.shape, len(shape))
    cut = rng.randint(0, len(factors))
    wanted = (math.prod(factors[:cut]), *factors[cut:])
    if (reshaped := layout.reshaped(wanted)) is not None:
        assert np.array_equal(read(reshaped), read(layout).reshape(wanted))
    assert Strided.packed(layout.shape, layout.order_for_reshape(wanted)).reshaped(wanted)
