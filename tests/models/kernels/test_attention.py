"""Both algorithms for attention, between guard pages, against the unfused graph in NumPy."""

import dataclasses
import random

import numpy as np
import pytest

from aiotune.models.backend import targets
from aiotune.models.graph import nodes
from aiotune.models.graph.attention import fuse_attention, softmax_or_zeros
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.nodes import Node, apply, permute, positions, reshape
from aiotune.models.graph.sizes import evaluate, symbol
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from tests.models.graph_interpreter import interpret
from tests.models.kernels.layer_checks import CPUS, check_layer, given, graph_of, run_layer

LOWEST = float(np.finfo(np.float32).min)
ALGORITHMS = "flash", "decode"
BATCH, QUERIES, KEYS = map(symbol, ("batch", "queries", "keys"))


def attention(shape, change=lambda scores: scores, *, guard="", keys_last=False):
    """`shape` is the batch, the groups, a group's heads, the queries, the keys and two widths."""
    batch, groups, heads, queries, keys, depth, width = shape
    q = permute(given("q", batch, queries, groups, heads, depth), (0, 2, 3, 1, 4))
    if keys_last:
        k = given("k", batch, groups, 1, depth, keys)
        v = permute(given("v", batch, groups, 1, width, keys), (0, 1, 2, 4, 3))
    else:
        k = permute(given("k", batch, keys, groups, 1, depth), (0, 2, 3, 4, 1))
        v = given("v", batch, groups, 1, keys, width)
    scores = Node("matmul", [q, k], (batch, groups, heads, queries, keys))
    scores = change(apply("multiply", scores, depth**-0.5))
    shares = softmax_or_zeros(scores) if guard == "blind" else nodes.softmax(scores, -1)
    if guard == "nan":
        shares = apply("where", apply("not", apply("equal", shares, shares)), 0, shares)
    mixed = Node("matmul", [shares, v], (batch, groups, heads, queries, width))
    return graph_of(permute(mixed, (0, 3, 1, 2, 4)))


def visible(scores, *, causal=True):
    batch, _, _, queries, keys = scores.shape
    kept = given("kept", batch, 1, 1, 1, keys, dtype="bool")
    places = reshape(positions(queries, keys - queries), (queries, 1))
    return apply("and", apply("less_equal", positions(keys), places), kept) if causal else kept


def adding(amount, **options):
    return lambda scores: apply(
        "add", scores, apply("where", visible(scores, **options), 0, amount)
    )


def capped(scores):
    bounded = apply("multiply", apply("tanh", apply("multiply", scores, 0.5)), 2)
    return apply("where", visible(scores), bounded, -1e4)


def biased(scores):
    _, groups, heads, queries, keys = scores.shape
    return adding(LOWEST)(apply("add", scores, given("bias", groups, heads, queries, keys)))


def relative(scores):
    """A bias that is looked up by the distance from the query to the key."""
    _, groups, heads, queries, keys = scores.shape
    distance = apply("subtract", positions(keys), reshape(positions(queries), (queries, 1)))
    index = apply("minimum", apply("abs", distance), 7)
    table = given("table", groups, heads, 8)
    return apply("add", scores, nodes.take(table, [0, 1, index], (groups, heads, queries, keys)))


def gated(scores):
    """No bound holds for this score, so nothing may be skipped."""
    return adding(LOWEST)(apply("multiply", scores, given("gate", scores.shape[-1])))


def flagged(scores):
    flags = given("flags", *scores.shape[-2:], dtype="bool")
    return apply("where", flags, scores, -np.inf)


CHANGES = {
    "plain": lambda scores: scores,
    "causal": adding(LOWEST),
    "padding": adding(-1e4, causal=False),
    "infinite": adding(-np.inf),
    "capped": capped,
    "biased": biased,
    "relative": relative,
    "gated": gated,
    "flagged": flagged,
}


class Kernel:
    """A graph that lowers to attention, after any small masks. The seed picks its config."""

    def __init__(self, make, algorithm, seed, tuned):
        self.rng = rng = random.Random(seed)
        self.target = targets.resolve(CPUS[seed % len(CPUS)], rng.choice([1, 2, 3]))
        self.unfused, self.program = make(), lower(make(), self.target.cpu)
        self.layers = [
            LayerAlgorithms(call.layer, self.target.cpu, sizes=sizes_of(call, tuned))
            for call in self.program.calls
        ]
        self.configs = [algorithms.default() for algorithms in self.layers[:-1]]
        configs = [config for _, config in self.layers[-1].estimates()]
        self.configs.append(rng.choice([c for c in configs if c["algorithm"] == algorithm]))

    def feed(self, values):
        """Each row of the batch is whole, padded on one side, full of holes, or empty."""
        rng, feed = np.random.default_rng(self.rng.randrange(1000)), {}
        for name, node in self.unfused.inputs.items():
            shape = [evaluate(side, values) for side in node.shape]
            feed[name] = rng.standard_normal(shape, np.float32)
            if node.dtype == "bool":
                feed[name] = feed[name] > 0
                for row in feed[name]:
                    at, cut = np.arange(shape[-1]), rng.integers(shape[-1] + 1)
                    row[...] = self.rng.choice([at >= 0, at < cut, at >= cut, row, at < 0])
        return feed

    def check(self, values, feed, tolerance=2e-5):
        wanted = interpret(self.unfused, feed)[0].ravel() if values["keys"] else 0
        memory = {buffer: feed[port.name] for port, buffer in self.program.inputs}
        for call, algorithms, config in zip(
            self.program.calls, self.layers, self.configs, strict=True
        ):
            arrays = [memory.get(buffer) for buffer in call.arrays[:-1]]
            arguments = config, self.target.spec, sizes_of(call, values), arrays, None, self.rng
            got = memory[call.arrays[-1]] = run_layer(algorithms, *arguments)
        np.testing.assert_allclose(got, wanted, 1e-4, tolerance, err_msg=f"{values} {config}")


def sizes_of(call, values):
    return {name: evaluate(size, values) for name, size in call.sizes.items()}


def random_sizes(rng):
    queries = rng.choice([1, 2, rng.randint(3, 20), rng.randint(21, 140)])
    past = rng.choice([0, 0, rng.randint(1, 30), rng.randint(31, 250)])
    return {"batch": rng.randint(1, 3), "queries": queries, "keys": past + queries}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("seed", "change"), [*enumerate(CHANGES)])
def test_an_open_layer_equals_the_unfused_graph_at_any_size(algorithm, seed, change):
    rng = random.Random(seed)
    depth, width = rng.choice([(32, 32), (16, 5), (21, 40), (1, 17)])
    shape = BATCH, rng.randint(1, 2), rng.randint(1, 3), QUERIES, KEYS, depth, width
    options = {
        "guard": {"infinite": "nan", "flagged": "blind"}.get(change, ""),
        "keys_last": change == "capped",
    }
    make = lambda: attention(shape, CHANGES[change], **options)  # noqa: E731
    kernel = Kernel(make, algorithm, seed, random_sizes(rng))
    call = kernel.program.calls[-1]
    assert Layer.from_json(call.layer.to_json()) == call.layer
    for values in (random_sizes(rng) for _ in range(12)):
        # Scores beside -10,000 are rounded to a thousandth.
        kernel.check(values, kernel.feed(values), 2e-3 if change == "padding" else 2e-5)
    if change == "plain":
        values = {"batch": 2, "queries": 3, "keys": 0}
        kernel.check(values, kernel.feed(values))
    sizes = sizes_of(call, random_sizes(rng))
    check_layer(kernel.layers[-1], kernel.configs[-1], kernel.target.spec, sizes, rng)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("seed", range(4))
def test_a_fixed_layer_equals_the_unfused_graph(algorithm, seed):
    rng = random.Random(seed)
    values = random_sizes(rng) | {"queries": [1, 64, 37, 130][seed], "keys": 130 + seed}
    shape = values["batch"], 2, 2, values["queries"], values["keys"], 8 << seed, rng.randint(1, 70)
    change = CHANGES[["causal", "biased", "infinite", "flagged"][seed]]
    kernel = Kernel(lambda: attention(shape, change), algorithm, seed, values)
    for _ in range(3):
        kernel.check(values, kernel.feed(values))


@pytest.mark.parametrize(("seed", "change"), [(0, "causal"), (1, "plain")])
def test_packed_sequences_attend_to_themselves_alone(seed, change):
    def make():
        graph = attention((1, 2, 1, KEYS, KEYS, 16, 16), CHANGES[change])
        fuse_attention(graph)
        (node,) = (node for node in graph.nodes() if node.op == "attention")
        node.detail = dataclasses.replace(node.detail, segments=len(node.inputs) - 3)
        node.inputs.append(nodes.broadcast(given("rows", KEYS, 1, dtype="int32"), (2, KEYS, KEYS)))
        return graph_of(*graph.outputs.values())

    kernel, rng = Kernel(make, "flash", seed, {"keys": 200}), np.random.default_rng(seed)
    for lengths in ([1], [1, 1, 2], [130], *rng.integers(1, 110, (5, 4))):
        values = {"keys": int(sum(lengths))}
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32) % 2, lengths)
        kernel.check(values, kernel.feed(values) | {"rows": rows[:, None]})
    sizes = sizes_of(kernel.program.calls[-1], {"keys": 300})
    check_layer(kernel.layers[-1], kernel.configs[-1], kernel.target.spec, sizes, kernel.rng)


@pytest.mark.parametrize(("amount", "guard"), [(-1e4, ""), (LOWEST, "blind")])
def test_hidden_keys_still_count_where_they_would_in_the_unfused_graph(amount, guard):
    values = {"batch": 1, "queries": 20, "keys": 150}
    shape, change = (1, 1, 1, 20, 150, 4, 4), adding(amount, causal=False)
    kernel = Kernel(lambda: attention(shape, change, guard=guard), "flash", 0, values)
    for name, value in (
        ("q", np.nan),
        ("k", 3e4),
        ("k", np.inf),
        ("k", np.nan),
        ("v", np.nan),
        ("v", np.inf),
    ):
        feed = kernel.feed(values) | {"kept": np.arange(150).reshape(1, 1, 1, 1, -1) < 9}
        feed[name].reshape(-1, 4)[-10, 0] = value
        kernel.check(values, feed)
