"""The element-wise operations, at the ends of their ranges, and the faults that they report."""

import math
import random

import numpy as np
import pytest

from aiotune.models.backend import targets
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.nodes import apply, cast, reduce
from aiotune.models.graph.sizes import symbol
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from tests.models.kernels.layer_checks import given, graph_of, run_layer

N = symbol("n")
SPECIAL = [0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan]


def run(build, *arrays):
    """The output of the one layer that `build` makes of its operands, or its fault."""
    target = targets.resolve(None, 1)
    operands = [given(f"x{at}", N, dtype=array.dtype.name) for at, array in enumerate(arrays)]
    program = lower(graph_of(build(*operands)), target.cpu)
    (call,), sizes = program.calls, {"s0": len(arrays[0])}
    feed = {buffer: arrays[int(port.name[1:])] for port, buffer in program.inputs}
    algorithms = LayerAlgorithms(call.layer, target.cpu, sizes=sizes)
    read = [feed[buffer] for buffer in call.arrays[:-1]]
    return run_layer(
        algorithms, algorithms.default(), target.spec, sizes, read, None, random.Random(0)
    )


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("exp", np.exp),
        ("expm1", np.expm1),
        ("log1p", np.log1p),
        ("erf", np.vectorize(math.erf)),
        ("tanh", np.tanh),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_vector_functions_are_accurate_to_the_ends_of_their_range(op, exact):
    sizes = np.geomspace(1e-20, 86, 20_000)
    x = np.float32([*sizes, *-sizes, 88.7, 89, 1e30, -1e30, *SPECIAL])
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(run(lambda x: apply(op, x), x), wanted, rtol=4e-7)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_a_nan_in_either_operand_is_passed_on(op):
    a, b = (grid.ravel() for grid in np.meshgrid(np.float32(SPECIAL), np.float32(SPECIAL)))
    np.testing.assert_array_equal(run(lambda *pair: apply(op, *pair), a, b), getattr(np, op)(a, b))
    np.testing.assert_array_equal(run(lambda x: apply(op, 0, x), a), getattr(np, op)(0, a))


def test_a_quotient_that_is_rounded_is_not_made_by_a_reciprocal():
    x = np.arange(1, 200, dtype=np.float32) * 41
    floored = run(lambda x: apply("floor", apply("divide", x, 41)), x)
    np.testing.assert_array_equal(floored, np.arange(1, 200))


def test_integer_division_truncates_and_never_traps():
    def divide(a, b):
        return apply("divide", a, b)

    a, b = np.int64([7, -7, 7, -(2**63), 2**62 + 1]), np.int64([2, 2, -2, -1, 1])
    assert run(divide, a, b).tolist() == [3, -3, -3, -(2**63), 2**62 + 1]
    assert run(divide, a, np.int64([1, 1, 0, 1, 1])) == [2, 0, 0]


@pytest.mark.parametrize("bad", [10, -11, 2**62, -(2**63)])
@pytest.mark.parametrize("place", [0, 20, 36])
def test_an_index_out_of_range_is_reported_with_its_bound(bad, place):
    indices = np.arange(37) % 20 - 10
    assert run(lambda i: apply("index", i, 10), indices).tolist() == (indices % 10).tolist()
    indices[place] = bad
    assert run(lambda i: apply("index", i, 10), indices) == [1, bad, 10]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int32", "uint64", "float16", "float64"]
)
def test_casts_both_ways(dtype):
    x = np.float32([0, 0.4, 1, 2.6, 100.9, 127])
    np.testing.assert_array_equal(run(lambda x: cast(x, dtype), x), x.astype(dtype))
    there = x.astype(dtype)
    np.testing.assert_array_equal(run(lambda x: cast(x, "float32"), there), np.float32(there))


def test_an_open_sum_of_millions_of_equal_terms_keeps_its_accuracy():
    total = run(lambda x: reduce("sum", x, [0]), np.full(1 << 22, 0.7, np.float32))
    np.testing.assert_allclose(total, 0.7 * (1 << 22), rtol=3e-5)
