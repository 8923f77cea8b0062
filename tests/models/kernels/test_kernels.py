"""Each algorithm, on awkward shapes, fixed and open, on three vector widths and 1 to 3 threads."""

import os
import random

import numpy as np
import pytest

from aiotune.models.graph import nodes
from aiotune.models.graph.layer import Window
from aiotune.models.graph.nodes import Node, Weighted, apply, cast, constant
from aiotune.models.graph.sizes import symbol
from tests.models.kernels.layer_checks import check_kernels, given, graph_of

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", "3")))

seeded = pytest.mark.parametrize("seed", SEEDS)
fixed_and_open = pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])


def draw_sides(rng, is_open, **ranges):
    """A side for each name, and the values that open ones are checked at, the least among them."""
    drawn = [{name: rng.randint(*ends) for name, ends in ranges.items()} for _ in range(6)]
    if not is_open:
        return list(drawn[0].values()), [{}]
    least = {name: ends[0] for name, ends in ranges.items()}
    return [*map(symbol, ranges)], [least, *drawn]


def draw_window(rng, *, dilate=True):
    size = tuple(rng.choice([1, 2, 3, 3, 5]) for _ in range(2))
    gaps = tuple(rng.choice([1, 1, 2]) if dilate else 1 for _ in range(2))
    before, after = (tuple(map(rng.randrange, size)) for _ in range(2))
    steps = tuple(rng.choice([1, 1, 2, 3]) for _ in range(2))
    return Window(size, steps, gaps, before, after, rng.random() < 0.5)


def windowed(op, rng, is_open, channels, outputs, detail):
    window = detail.window
    reach = [
        (window.size[at] - 1) * window.dilation[at] + 1 - window.before[at] - window.after[at]
        for at in (0, 1)
    ]
    ranges = {"n": (1, 2), "h": (max(reach[0], 1), 14), "w": (max(reach[1], 1), 33)}
    (batch, *sides), choices = draw_sides(rng, is_open, **ranges)
    result = [(sides[at] - reach[at]) // window.strides[at] + 1 for at in (0, 1)]
    return Node(
        op, [given("x", batch, channels, *sides)], (batch, outputs, *result), detail
    ), choices


@seeded
@fixed_and_open
@pytest.mark.parametrize("kind", ["direct", "stem", "grouped", "depthwise"])
def test_convolutions(kind, is_open, seed):
    rng = random.Random(f"{kind}{seed}{is_open}")
    groups = {"grouped": rng.randint(2, 4), "depthwise": rng.randint(2, 50)}.get(kind, 1)
    depth = {"stem": rng.randint(1, 4), "depthwise": 1}.get(kind, rng.choice([5, 17, 32, 96]))
    outputs = groups * (1 if kind == "depthwise" else rng.choice([1, 3, 8, 21, 70]))
    window = draw_window(rng)
    detail = Weighted(np.ones((*window.size, depth, outputs), np.float32), window, groups)
    conv, choices = windowed("conv2d", rng, is_open, groups * depth, outputs, detail)
    biased = apply("add", conv, constant(np.ones((outputs, 1, 1))))
    check_kernels(graph_of(apply("maximum", biased, 0)), seed, choices, [kind])


@seeded
@fixed_and_open
def test_both_winograds(is_open, seed):
    rng = random.Random(f"{seed}{is_open}")
    channels, outputs = rng.choice([8, 19, 32]), rng.choice([5, 24, 70])
    before, after = ((rng.randint(0, 2), rng.randint(0, 2)) for _ in range(2))
    window = Window((3, 3), (1, 1), (1, 1), before, after)
    detail = Weighted(np.ones((3, 3, channels, outputs), np.float32), window)
    conv, choices = windowed("conv2d", rng, is_open, channels, outputs, detail)
    check_kernels(graph_of(conv), seed, choices, ["winograd2", "winograd4"])


@seeded
@fixed_and_open
@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_pools(op, is_open, seed):
    rng = random.Random(f"{op}{seed}{is_open}")
    channels = symbol("c") if is_open and seed % 2 else rng.randint(1, 40)
    detail = Weighted(None, draw_window(rng, dilate=False))
    pool, choices = windowed(op, rng, is_open, channels, channels, detail)
    choices = [sizes | {"c": rng.randint(1, 40)} for sizes in choices]
    check_kernels(graph_of(nodes.reduce("mean", pool, [2, 3])), seed, choices)


@seeded
@fixed_and_open
def test_dense_layers(is_open, seed):
    rng = random.Random(f"{seed}{is_open}")
    (batch, rows), choices = draw_sides(rng, is_open, b=(1, 3), m=(1, 30))
    depth, columns = rng.choice([1, 13, 640]), rng.choice([1, 6, 33, 100])
    detail = Weighted(np.ones((depth, columns), np.float32))
    dense = Node("dense", [given("x", batch, rows, depth)], (batch, rows, columns), detail)
    check_kernels(graph_of(apply("add", dense, given("r", rows, columns))), seed, choices)


@seeded
@fixed_and_open
def test_batched_products(is_open, seed):
    rng = random.Random(f"{seed}{is_open}")
    ranges = {"m": (1, 30), "n": (1, 100), "k": (0 if is_open else 1, 70)}
    (rows, columns, depth), choices = draw_sides(rng, is_open, **ranges)
    turned = nodes.permute(given("k", 3, columns, depth), (0, 2, 1))
    right = turned if seed % 2 else given("k", 3, depth, columns)
    scores = Node("matmul", [given("x", 2, 3, rows, depth), right], (2, 3, rows, columns))
    check_kernels(graph_of(nodes.permute(scores, (0, 2, 1, 3))), seed, choices)


@seeded
@fixed_and_open
def test_softmax_norms_and_integer_sums(is_open, seed):
    rng = random.Random(f"{seed}{is_open}")
    shape, choices = draw_sides(rng, is_open, a=(1, 3), b=(1, 9), c=(1, 150))
    x, axis = given("x", *shape), rng.randint(1, 2)
    centred = apply("subtract", x, nodes.reduce("mean", x, [2]))
    counted = nodes.reduce(rng.choice(["sum", "max"]), given("i", *shape, dtype="int64"), [axis])
    check_kernels(graph_of(nodes.softmax(x, axis), centred, counted), seed, choices)


@seeded
@fixed_and_open
def test_look_ups_masks_and_scans(is_open, seed):
    rng = random.Random(f"{seed}{is_open}")
    (batch, length), choices = draw_sides(rng, is_open, b=(1, 3), s=(1, 50))
    ids, depth = given("ids", batch, length, dtype="int64"), rng.choice([1, 5, 40])
    rows = apply("index", nodes.reshape(ids, (batch, length, 1)), 100)
    embedded = nodes.take(given("table", 100, depth), [rows, 2], (batch, length, depth))
    within = apply("remainder", ids, length)
    shuffled = nodes.take(given("flags", batch, length, dtype="bool"), [0, within], ids.shape)
    mask = apply("and", shuffled, apply("less", nodes.positions(length), ids))
    masked = apply("where", mask, cast(ids, "float16"), 3)
    total = Node("cumsum", [ids], ids.shape, seed % 2, "int64")
    found = Node("nonzero", [nodes.reshape(mask, (batch * length,))], (length,), None, "int64")
    check_kernels(graph_of(embedded, masked, total, found), seed, choices)


@seeded
@fixed_and_open
def test_concatenation(is_open, seed):
    rng = random.Random(f"{seed}{is_open}")
    (past, new), choices = draw_sides(rng, is_open, p=(0 if is_open else 1, 40), n=(1, 20))
    dtype, axis = rng.choice(["float32", "int64", "uint8", "bool"]), seed % 3
    old, fresh = ([*(3, 2, 7)[:axis], side, *(3, 2, 7)[axis + 1 :]] for side in (past, new))
    turned = nodes.permute(given("new", *reversed(fresh), dtype=dtype), (2, 1, 0))
    check_kernels(
        graph_of(nodes.concat([given("old", *old, dtype=dtype), turned], axis)), seed, choices
    )
