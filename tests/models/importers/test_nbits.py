"""MatMulNBits and GatherBlockQuantized, held against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.models.compiling import compile_onnx
from tests.models.importers.support import assert_same, check, expected, normal, read, single


def contrib(op_type, *arguments, **attributes):
    model = single(op_type, *arguments, opset=21, domain="com.microsoft", **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def product(bits=4, depth=96, zeros=None, columns=40, halves=False, **attributes):
    blocks = -(-depth // 32)
    scales = (normal(columns, blocks) / 2**bits).astype("float16" if halves else "float32")
    points = {"packed": random_bytes(columns, -(-blocks * bits // 8)), "float": scales * 9 + 7}
    constants = random_bytes(columns, blocks, 4 * bits), scales.astype("float32"), points.get(zeros)
    attributes |= {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    return contrib("MatMulNBits", [2, "m", depth], *constants, None, normal(columns), **attributes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 70, "zeros": "packed", "halves": True},
        {"zeros": "float"},
        {"bits": 8, "zeros": "packed", "accuracy_level": 1},
    ],
    ids=str,
)
def test_a_product_is_that_of_onnx_runtime(options):
    feed = {"x": normal(2, 3, options.get("depth", 96))}
    check(product(**options), feed, atol=1e-4)


def test_int8_activations_are_as_near_the_truth_as_those_of_onnx_runtime():
    model = product(accuracy_level=4)
    compiled = compile_onnx(model)
    for rows in (1, 9):
        feed = {"x": normal(2, rows, 96)}
        feed["x"][0, 0] = 0
        (truth,), (theirs,), (ours,) = (
            expected(product(), feed),
            expected(model, feed),
            compiled(feed),
        )
        assert np.abs(ours - truth).max() < 0.1
        assert np.linalg.norm(ours - truth) < 1.2 * max(np.linalg.norm(theirs - truth), 0.2)
    feed["x"][1, 2, 50] = np.nan
    assert np.argwhere(np.isnan(compiled(feed)[0]).all(-1)).tolist() == [[1, 2]]


@pytest.mark.parametrize(("halves", "bits_a_weight"), [(False, 5), (True, 4.5)])
def test_the_weights_stay_packed(halves, bits_a_weight):
    (dense,) = (node for node in read(product(halves=halves)).graph.nodes() if node.op == "dense")
    assert 8 * dense.detail.weights.nbytes == bits_a_weight * 96 * 40


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zeros"),
    [
        ("uint8", 4, False),
        ("uint8", 4, True),
        ("uint8", 8, True),
        ("int4", 4, True),
        ("uint4", 4, False),
    ],
)
def test_a_look_up_is_that_of_onnx_runtime(dtype, bits, has_zeros):
    if dtype == "uint8":
        table, zeros = random_bytes(9, 6 * bits), random_bytes(9, -(-3 * bits // 8))
    else:
        narrow = getattr(ml_dtypes, dtype)
        table, zeros = (random_bytes(9, width).astype(narrow) for width in (41, 3))
    constants = table, normal(9, 3), *([zeros] if has_zeros else [])
    model = contrib(
        "GatherBlockQuantized", [2, "n"], *constants, dtype="int64", block_size=16, bits=bits
    )
    inputs = model.graph.node[0].input
    inputs[0], inputs[1] = inputs[1], inputs[0]
    feed = {"x": np.array([[0, 8, 3], [-1, 2, 2]])}
    check(model, feed)
    if has_zeros and dtype == "int4":
        assert_same(compile_onnx(model)(feed), expected(model, feed))
