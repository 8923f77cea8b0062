"""Operators with random attributes, at fixed and open sizes, against ONNX Runtime."""

import contextlib
import random

import numpy as np
import pytest

from tests.models.graph_interpreter import UnmetRequirement, interpret
from tests.models.importers.support import assert_same, expected, normal, read, single

DRAWS = 60
LAST = np.iinfo(np.int64).max


def floats(values):
    return np.array(values, np.float32)


def window(rng, rank, dilated=True):
    size = [rng.randint(1, 4) for _ in range(rank)]
    attributes = {"kernel_shape": size, "strides": [rng.randint(1, 3) for _ in size]}
    if dilated and rng.random() < 0.3:
        attributes["dilations"] = [rng.randint(1, 3) for _ in size]
    if rng.random() < 0.35:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes["pads"] = [rng.randrange(side) for side in size * 2]
    return attributes


def image(rng, channels, rank):
    return [rng.randint(1, 2), channels, *(rng.randint(3, 12) for _ in range(rank))]


def conv(rng):
    rank, groups = rng.randint(1, 2), rng.choice([1, 1, 2, 4])
    attributes = window(rng, rank) | {"group": groups}
    weights = normal(8, 4 // groups, *attributes["kernel_shape"])
    return "Conv", image(rng, 4, rank), [weights, normal(8)], attributes


def conv_transpose(rng):
    rank, groups = rng.randint(1, 2), rng.choice([1, 1, 2, 4])
    shape, attributes = image(rng, 4, rank), window(rng, rank) | {"group": groups}
    if rng.random() < 0.4:
        attributes["output_padding"] = [rng.randrange(step) for step in attributes["strides"]]
    if rng.random() < 0.25:
        pairs = zip(shape[2:], attributes["strides"], strict=True)
        attributes["output_shape"] = [side * step + rng.randint(-2, 1) for side, step in pairs]
    weights = normal(4, 2, *attributes["kernel_shape"])
    return "ConvTranspose", shape, [weights, normal(2 * groups)], attributes


def pool(rng):
    rank, op_type = rng.randint(1, 2), rng.choice(["MaxPool", "AveragePool"])
    opset = rng.choice([12, 19, 22])
    attributes = window(rng, rank, opset > 12) | {"ceil_mode": rng.randint(0, 1), "opset": opset}
    if op_type == "AveragePool":
        attributes["count_include_pad"] = rng.randint(0, 1)
    return op_type, image(rng, 3, rank), [], attributes


def resize(rng):
    shape, mode = image(rng, 2, 2), rng.choice(["nearest", "nearest", "linear", "cubic"])
    scales = floats([1, 1, *rng.choices([0.3, 0.5, 0.6, 0.7, 1, 1.1, 1.5, 1.7, 2, 3, 4 / 3], k=2)])
    if mode != "cubic" and rng.random() < 0.2:
        op_type, opset = rng.choice([("Upsample", 9), ("Resize", 10)])
        return op_type, shape, [scales], {"mode": mode, "opset": opset}
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": rng.choice([*transforms, "asymmetric"]),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    if mode == "cubic":
        attributes |= {"exclude_outside": rng.randint(0, 1), "cubic_coeff_a": -0.5}
    if rng.random() < 0.5:
        return "Resize", shape, [None, scales], attributes
    attributes["keep_aspect_ratio_policy"] = rng.choice(["stretch"] * 4 + ["not_larger"])
    sizes = [rng.randint(1, 30), rng.randint(1, 30)]
    return "Resize", shape, [None, None, sizes], attributes | {"axes": [2, 3]}


def slicing(rng):
    start, end = rng.choices([*range(-7, 8), LAST, -LAST, -LAST - 1, 2**31 - 1], k=2)
    bounds = [[start], [end], [rng.choice([-1, 0, 1])], [rng.choice([1, 1, 2, 3, -1, -2])]]
    return "Slice", [rng.randint(0, 6), rng.randint(1, 6)], bounds, {}


def padding(rng):
    mode = rng.choice(["constant", "reflect", "edge", "wrap"])
    pads = [rng.randint(-1, 3) for _ in range(4)]
    shape = [2, rng.randint(3, 7), rng.randint(3, 7)]
    return "Pad", shape, [pads, floats(1.5), [1, -1]], {"mode": mode}


def reduction(rng):
    kind = rng.choice(["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"])
    axes = np.array(rng.sample([0, -2, 2], rng.randint(0, 3)), np.int64)
    attributes = {"keepdims": rng.randint(0, 1), "noop_with_empty_axes": rng.randint(0, 1)}
    return f"Reduce{kind}", [rng.randint(1, 4) for _ in range(3)], [axes], attributes


def einsum(rng):
    sides = {letter: rng.randint(1, 4) for letter in "abcde"}
    left, right = (rng.sample("abcde", rng.randint(1, 4)) for _ in range(2))
    letters = sorted({*left, *right})
    output = rng.sample(letters, rng.randint(0, len(letters)))
    equation = f"{''.join(left)},{''.join(right)}->{''.join(output)}"
    other = normal(*(sides[letter] for letter in right))
    return "Einsum", [sides[letter] for letter in left], [other], {"equation": equation}


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    "draw", [conv, conv_transpose, pool, resize, slicing, padding, reduction, einsum]
)
def test_random_attributes_are_read_as_onnx_runtime_runs_them(draw, is_open):
    claimed = runnable = 0
    for seed in range(DRAWS):
        op_type, shape, constants, attributes = draw(random.Random(seed))
        sides = [f"n{axis}" for axis in range(len(shape))] if is_open else shape
        model, feed = single(op_type, sides, *constants, **attributes), {"x": normal(*shape)}
        try:
            wanted = expected(model, feed)
        except Exception:
            continue
        runnable += 1
        imported = read(model)
        # An open model may refuse a size, such as an image smaller than its window.
        with contextlib.suppress(*[UnmetRequirement] * is_open):
            got = interpret(imported.graph, feed)
            try:
                assert_same(got, wanted)
            except AssertionError as error:
                pytest.fail(f"{op_type} {shape} {attributes}, seed {seed}: {error}")
            claimed += not imported.declined
    assert claimed >= 0.6 * runnable > 0.3 * DRAWS
