"""The integer kernels on awkward shapes and the worst values, with each set of instructions."""

import dataclasses
import functools
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from aiotune.models.backend import targets
from aiotune.models.backend.library import write_header
from aiotune.models.graph import nodes
from aiotune.models.graph.block_weights import BlockFormat
from aiotune.models.graph.layer import Window
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.nodes import Node, Weighted, apply, cast, constant
from aiotune.models.graph.quantised import Quantisation, dequantise, fuse_quantised, quantise
from aiotune.models.graph.sizes import evaluate
from aiotune.models.kernels import reference
from aiotune.models.kernels.int8_instructions import MAX_TERMS
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.kernels.random_arrays import make_arrays
from aiotune.models.tuning.lowered_model import LoweredModel
from tests.models.kernels.layer_checks import check_layer, given, graph_of, run_layer
from tests.models.kernels.test_kernels import draw_sides, draw_window, windowed
from tests.models.runtime.test_c_interface import EXAMPLE, needs, run

TARGETS = {
    "host": None,
    "avx512": "skylake-avx512",
    "avx-vnni": "llvm -mcpu=haswell -mattr=+avxvnni",
    "avx2": "haswell",
    "portable": "x86-64",
}
SEEDS = int(os.environ.get("KERNEL_SEEDS", "1"))


@functools.cache
def target_of(name, threads=1):
    target = targets.resolve(TARGETS[name], threads)
    if target.unsupported_reason:
        pytest.skip(target.unsupported_reason)
    return target


def cases_on(*cpus):
    """Fixed and open sizes on the first CPU. The others take turns, if there are several seeds."""
    listed = [(cpus[0], is_open, seed) for seed in range(SEEDS) for is_open in (False, True)]
    return listed + [(cpu, bool(seed % 2), seed) for seed in range(SEEDS) for cpu in cpus[1:]]


cases = pytest.mark.parametrize(("cpu", "is_open", "seed"), cases_on(*TARGETS))
CONVOLUTIONS = {
    "direct": TARGETS,
    "depthwise": TARGETS,
    "pointwise": ["host", "avx2"],
    "stem": ["host", "avx2"],
    "grouped": ["host", "avx2"],
    "winograd": ["avx2", "avx512", "portable"],
}


def check_every_algorithm(result, cpu, rng, choices, only=None):
    target = target_of(cpu, rng.choice([1, 2, 3]))
    for call in lower(graph_of(result), target.cpu).calls:
        if call.layer.kind == "rows":  # A copy to or from channels last.
            continue
        sizes = [{name: evaluate(size, at) for name, size in call.sizes.items()} for at in choices]
        found = LayerAlgorithms(call.layer, target.cpu, sizes=rng.choice(sizes))
        assert found.algorithms
        for name in only or found.algorithms:
            config = rng.choice([c for _, c in found.estimates() if c["algorithm"] == name])
            for values in sizes:
                check_layer(found, config, target.spec, values, rng)


def requantised(sums, columns, low=0, residual=False):
    """`columns` is the shape of what each column has one of."""
    shifted = cast(apply("add", sums, constant(np.ones(columns), "int32")), "float32")
    scaled = apply("add", apply("multiply", shifted, constant(np.ones(columns))), 120.0)
    if residual:
        other = cast(given("residual", *sums.shape, dtype="uint8"), "float32")
        scaled = apply("add", scaled, apply("multiply", other, 0.3))
    return cast(apply("round", apply("minimum", apply("maximum", scaled, low), 255)), "uint8")


def dense(x, weights, options=(), dtype="int32"):
    shape = (*x.shape[:-1], weights.shape[-1])
    return Node("dense", [x], shape, Weighted(weights, options=options), dtype)


def convolution(kind, rng, is_open):
    groups = {"grouped": rng.randint(2, 4), "depthwise": rng.randint(2, 50)}.get(kind, 1)
    depth = {"stem": rng.randint(1, 4), "depthwise": 1}.get(kind, rng.choice([5, 17, 32, 96]))
    outputs = groups * (1 if kind == "depthwise" else rng.choice([3, 21, 32, 64, 70]))
    window = draw_window(rng)
    if kind == "pointwise":
        window = Window((1, 1), window.strides, (1, 1), (0, 0), (0, 0))
    if kind == "winograd":
        before, after = ((rng.randint(0, 2), rng.randint(0, 2)) for _ in range(2))
        window, depth = Window((3, 3), (1, 1), (1, 1), before, after), rng.choice([8, 22, 64])
    weights = np.ones((*window.size, depth, outputs), np.int8)
    detail = Weighted(weights, window, groups, rng.randint(1, 255))
    conv, choices = windowed("conv2d", rng, is_open, groups * depth, outputs, detail)
    conv.dtype, conv.inputs[0].dtype = "int32", "uint8"
    return conv, choices


@pytest.mark.parametrize(
    ("kind", "cpu", "is_open", "seed"),
    [(kind, *case) for kind, cpus in CONVOLUTIONS.items() for case in cases_on(*cpus)],
)
def test_convolutions(kind, cpu, is_open, seed):
    rng = random.Random(f"{kind}{cpu}{seed}{is_open}")
    conv, choices = convolution(kind, rng, is_open)
    if rng.random() < 0.5:
        conv = requantised(conv, (conv.shape[1], 1, 1), rng.choice([0, 30]))
    check_every_algorithm(conv, cpu, rng, choices, ["int16_winograd"] * (kind == "winograd"))


@cases
def test_dense_layers(cpu, is_open, seed):
    rng = random.Random(f"{cpu}{seed}{is_open}")
    (batch, rows), choices = draw_sides(rng, is_open, b=(1, 3), m=(1, 30))
    depth, columns = rng.choice([1, 13, 96, 200, 640]), rng.choice([1, 6, 33, 128, 192])
    x = given("x", batch, rows, depth, dtype="uint8")
    if rng.random() < 0.3:
        x = nodes.permute(given("x", batch, depth, rows, dtype="uint8"), (0, 2, 1))
    options = (("bounded_pairs", rng.random() < 0.5),)
    sums = dense(x, np.ones((depth, columns), np.int8), options)
    check_every_algorithm(requantised(sums, columns, residual=True), cpu, rng, choices)


@cases
def test_max_pools_of_bytes(cpu, is_open, seed):
    rng = random.Random(f"{cpu}{seed}{is_open}")
    channels, detail = rng.randint(1, 150), Weighted(None, draw_window(rng, dilate=False))
    pool, choices = windowed("max_pool", rng, is_open, channels, channels, detail)
    pool.dtype = pool.inputs[0].dtype = "uint8"
    check_every_algorithm(pool, cpu, rng, choices)


def blockwise(rng, is_open, int8_activations):
    form = BlockFormat(
        rng.choice([2, 4, 4, 8, 8]),
        rng.choice([16, 32, 128]),
        rng.choice(["float32", "float16"]),
        rng.choice(["", "uint8", "float32"]),
        int8_activations,
    )
    (rows,), choices = draw_sides(rng, is_open, m=(1, rng.choice([4, 20])))
    depth, columns = rng.choice([7, 100, 256]), rng.choice([1, 6, 33, 128])
    ones = np.ones((columns, -(-depth // form.block)))
    codes = np.zeros((*ones.shape, form.code_bytes), np.uint8)
    weights = form.join(codes, ones, ones if form.zero_dtype else None)
    product = dense(given("x", rows, depth), weights, form.options, "float32")
    return apply("add", product, constant(np.ones(columns))), choices


@cases
@pytest.mark.parametrize("int8_activations", [False, True])
def test_weights_in_blocks(int8_activations, cpu, is_open, seed):
    rng = random.Random(f"{cpu}{seed}{is_open}{int8_activations}")
    result, choices = blockwise(rng, is_open, int8_activations)
    check_every_algorithm(result, cpu, rng, choices)


def only_layer(result, target):
    (call,) = lower(graph_of(result), target.cpu).calls
    return LayerAlgorithms(call.layer, target.cpu)


@pytest.mark.parametrize("cpu", TARGETS)
@pytest.mark.parametrize("bounded", [False, True])
def test_the_longest_sums_of_the_worst_values_are_exact(cpu, bounded):
    target, ends = target_of(cpu), [-64, 64] if bounded else [-128, 127]
    weights = np.tile(np.array(ends, np.int8), (MAX_TERMS, 8))
    x = given("x", 2, MAX_TERMS, dtype="uint8")
    found = only_layer(dense(x, weights, (("bounded_pairs", bounded),)), target)
    for name, algorithm in found.algorithms.items():
        config, data = {"algorithm": name} | next(algorithm.configs()), np.full(2 * MAX_TERMS, 255)
        got = run_layer(found, config, target.spec, {}, [data.astype(np.uint8)], weights, random)
        assert got.tolist() == [255 * MAX_TERMS * end for end in ends] * 16


def test_winograd_is_exact_on_the_worst_values():
    target, depth = target_of("avx2"), MAX_TERMS // 36 // 2 * 2
    weights = np.tile(np.array([-128, 127], np.int8), (3, 3, depth, 4))
    detail = Weighted(weights, Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), pad_value=255)
    x = nodes.permute(given("x", 1, 2, 2, depth, dtype="uint8"), (0, 3, 1, 2))
    conv = Node("conv2d", [x], (1, 8, 2, 2), detail, "int32")
    found = only_layer(nodes.permute(conv, (0, 2, 3, 1)), target)
    config = next(c for _, c in found.estimates() if c["algorithm"] == "int16_winograd")
    data = np.full(4 * depth, 255, np.uint8)
    got = run_layer(found, config, target.spec, {}, [data], weights, random)
    assert got.tolist() == [255 * 9 * depth * end for end in (-128, 127)] * 16


def test_a_residual_is_dequantised_in_the_epilogue():
    sums = dense(given("x", 5, 8, dtype="uint8"), np.ones((8, 16), np.int8))
    layer = only_layer(requantised(sums, 16, residual=True), target_of("host")).layer
    assert "uint8" in [extra.dtype for extra in layer.extras]


def test_of_two_layers_that_are_added_one_stores_bytes_and_the_other_adds_them():
    x, form = given("x", 5, 8, dtype="uint8"), Quantisation(np.float32(0.0371), np.array(128))
    sums = (cast(dense(x, np.full((8, 16), value, np.int8)), "float32") for value in (1, 2))
    parts = [dequantise(quantise(apply("multiply", part, 0.0013), form), form) for part in sums]
    wider = Quantisation(np.float32(0.0613), np.array(128))
    fuse_quantised(graph := graph_of(quantise(apply("add", *parts), wider)), [])
    layers = [call.layer for call in lower(graph, target_of("host").cpu).calls]
    assert [(layer.kind, layer.output.dtype) for layer in layers] == [("dense", "uint8")] * 2


def test_a_sum_that_could_overflow_fits_no_algorithm():
    x, weights = given("x", 2, MAX_TERMS + 1, dtype="uint8"), np.ones((MAX_TERMS + 1, 16), np.int8)
    assert not only_layer(dense(x, weights), target_of("host")).algorithms


@pytest.mark.parametrize("cpu", TARGETS)
@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -127, 100)])
def test_quantising_rounds_to_even_and_saturates(cpu, dtype, low, high):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, 254.5, 255.5, -200, 7e4, -7e4, 3e9, -3e9, np.inf, -np.inf]
    values = np.array([*values, 99.49, np.nan], np.float32)
    rounded = apply("round", given("x", len(values)))
    result = cast(apply("minimum", apply("maximum", rounded, low), high), dtype)
    found = only_layer(result, target := target_of(cpu))
    got = run_layer(found, found.default(), target.spec, {}, [values], None, random)
    assert got.tolist() == [*np.rint(values[:-1]).clip(low, high), low]


@pytest.mark.parametrize("columns", [(), (32,)], ids=["one scale", "a scale for each column"])
def test_random_arrays_leave_most_outputs_unsaturated_and_few_near_ties(columns):
    sums = dense(given("x", 50, 900, dtype="uint8"), np.ones((900, 32), np.int8))
    scaled = apply("multiply", cast(sums, "float32"), constant(np.full(columns, 0.002)))
    clamped = apply("minimum", apply("maximum", apply("add", scaled, 128.0), 0), 255)
    layer = only_layer(cast(apply("round", clamped), "uint8"), target_of("host")).layer
    arrays, weights = make_arrays(layer, np.random.default_rng(0))
    low, high = reference.bounds_at_ties(layer, arrays, weights)
    assert np.isin(low, [0, 255]).mean() < 0.3 and len(np.unique(low)) > 200
    assert (high - low).max() == 1 and (high != low).mean() < 0.02


def test_amx_is_offered_only_where_the_target_has_it():
    x, weights = given("x", 40, 64, dtype="uint8"), np.ones((64, 32), np.int8)
    layer = only_layer(dense(x, weights), target_of("host")).layer
    for name in ("cascadelake", "llvm -mcpu=sapphirerapids -mattr=-amx-int8"):
        assert set(LayerAlgorithms(layer, targets.resolve(name, 1).cpu).algorithms) == {"int8"}
    cpu = targets.resolve("cascadelake", 1).cpu
    cpu = dataclasses.replace(cpu, features=(*cpu.features, "amx-int8"))
    assert LayerAlgorithms(layer, cpu).default()["algorithm"] == "amx"


@needs("qemu-x86_64")
@pytest.mark.parametrize("columns", [32, 8], ids=["uses AMX", "too narrow for AMX"])
def test_a_library_asks_for_amx_only_if_a_kernel_uses_it(columns):
    x, weights = given("x", 40, 64, dtype="uint8"), np.ones((64, columns), np.int8)
    target = targets.resolve("cascadelake", 1)
    cpu = dataclasses.replace(target.cpu, features=(*target.cpu.features, "amx-int8"))
    lowered = LoweredModel(graph_of(dense(x, weights)), dataclasses.replace(target, cpu=cpu))
    lowered.write(Path("model.so"), [lowered.defaults()], ["cc"], {})
    write_header(Path("model.h"), lowered.program)
    subprocess.run(["cc", "-I.", EXAMPLE, "./model.so", "-o", "program"], check=True)
    refusal = run("qemu-x86_64", "-cpu", "Nehalem", "./program")
    assert "avx512vnni" in refusal and ("amx-int8" in refusal) == (columns == 32)
