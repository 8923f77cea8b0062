"""Random arrays for a layer, on which it raises no fault and a wrong kernel shows."""

import functools
import math
from typing import Any

import numpy as np

from aiotune.models.graph.block_weights import BlockFormat
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, USUAL_SEGMENT, Layer
from aiotune.models.graph.strides import POSITION
from aiotune.models.kernels import reference
from aiotune.models.kernels.reference import Array

_NEED_POSITIVE = {"sqrt", "log", "log1p", "divide", "power"}
_INTEGER_RANGES = ((0, 64), (1, 8), (0, 2), (1, 2), (0, 1))
"""Tried in turn, until a layer's indices are in range and its divisors are not 0."""
_BYTE_PRODUCT = 147 * 74
"""The root mean square of a random uint8 times a random int8."""
_MASKED = -1000.0


def make_arrays(layer: Layer, rng: np.random.Generator) -> tuple[list[Array | None], Array | None]:
    """Random inputs and extras for a layer of fixed sizes, and its weights.

    Positions have None. A table that is looked up is only as long as these indices need.
    """
    weights = _random_weights(layer, rng)
    for integers in _INTEGER_RANGES:
        arrays = _random_arrays(layer, rng, integers)
        if layer.weight_dtype == "int8":
            weights = _unsaturated(layer, arrays, weights, rng)
        if _are_usable(layer, arrays, weights, rng, integers):
            return arrays, weights
    raise ValueError("no random input keeps this layer's indices in range")


def _needs_positive(layer: Layer) -> bool:
    return any(step.op in _NEED_POSITIVE for step in layer.epilogue)


def _sum_scale(layer: Layer) -> float:
    """It keeps sums near 1, where a sigmoid after them hides no error."""
    return math.pow(max(layer.terms, 1), -1 if _needs_positive(layer) else -0.5)


def _values(
    layer: Layer, rng: np.random.Generator, integers: tuple[int, int], dtype: str, shape: Any
) -> Array:
    if dtype.startswith("float"):
        uniform = rng.random(shape, np.float32)
        return np.asarray(uniform + 0.5 if _needs_positive(layer) else 4 * uniform - 2, dtype)
    if dtype == "bool" and layer.kind != "attention":  # A mask follows the integers' range.
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in ("int8", "uint8") and layer.kind != "rows":
        integers = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    return np.asarray(rng.integers(*integers, shape), dtype)


def _random_weights(layer: Layer, rng: np.random.Generator) -> Array | None:
    if layer.weights is None:
        return None
    if layer.weight_dtype == "uint8":
        return _random_blocks(layer, rng)
    weights = _values(layer, rng, (0, 1), layer.weight_dtype, layer.weights)
    if layer.weight_dtype == "float32":
        weights *= _sum_scale(layer)
    return weights


def _random_arrays(layer: Layer, rng: np.random.Generator, integers: tuple[int, int]) -> list[Any]:
    values = functools.partial(_values, layer, rng, integers)
    arrays: list[Any] = [
        None if layout.dtype == POSITION else values(layout.dtype, max(layout.span, 0))
        for layout in layer.inputs + layer.extras
    ]
    if layer.kind == "matmul":
        arrays[1] *= _sum_scale(layer)
    elif layer.kind == "attention":
        arrays[1] *= layer.inputs[1].shape[-1] ** -0.25
    if layer.segments is not None:
        numbers = arrays[3 + layer.segments]
        numbers[:] = np.cumsum(rng.random(len(numbers)) < 1 / USUAL_SEGMENT)
    return arrays


def _are_usable(
    layer: Layer,
    arrays: list[Any],
    weights: Array | None,
    rng: np.random.Generator,
    integers: tuple[int, int],
) -> bool:
    """It also lengthens the tables among `arrays` to hold their indices."""

    def lengthen(at: int, needed: int) -> None:
        if len(arrays[at]) < needed:
            arrays[at] = _values(layer, rng, integers, arrays[at].dtype.name, needed)

    try:
        if layer.extras and layer.kind == "attention":
            # A query that sees no key gives NaN, or scores that are mostly rounding.
            parts = reference.attention_scores(layer, arrays, lengthen)
            worst = min((scores.max(-1).min() for scores, _ in parts), default=0)
            if worst < _MASKED and integers != _INTEGER_RANGES[-1]:
                return False
        if any(step.op in (TAKE, "index") or step.dtype != "float32" for step in layer.epilogue):
            reference.evaluate(layer, arrays, weights, lengthen)
    except (IndexError, ZeroDivisionError):
        return False
    return True


def _random_blocks(layer: Layer, rng: np.random.Generator) -> Array:
    assert layer.weights is not None
    form, shape = BlockFormat.of(layer.options), (layer.weights[2], layer.weights[0])
    codes = rng.integers(0, 256, (*shape, form.code_bytes), np.uint8)
    scales = rng.uniform(-2, 2, shape) / form.middle / layer.terms**0.5
    zeros = rng.uniform(0, 2 * form.middle, shape) if form.zero_dtype else None
    return form.join(codes, scales, zeros)


def _unsaturated(layer: Layer, arrays: list[Any], weights: Any, rng: np.random.Generator) -> Any:
    """Shrink the array of scales, or else thin the weights, until the scaled sums spread over the
    range of a byte if they are to be rounded, and otherwise lie near 1."""
    steps, scales, factors = layer.epilogue, [], []
    from_sum = {at for at, step in enumerate(steps) if step.op == RESULT}
    for at, step in enumerate(steps):
        if from_sum.intersection(step.uses):
            from_sum.add(at)
            if (step.op, step.dtype) == ("multiply", "float32"):
                others = [steps[used] for used in step.uses]
                factors += [abs(float(other.detail)) for other in others if other.op == CONSTANT]
                scales += [int(other.detail) for other in others if other.op == EXTRA]
    bounded = dict(layer.options).get("bounded_pairs", False)
    wanted = 64 if any(step.op == "round" for step in steps) else 1
    shrink = wanted / (_BYTE_PRODUCT * layer.terms**0.5 * (math.prod(factors) or 1))
    if scales:
        arrays[len(layer.inputs) + scales[0]] *= shrink
    elif factors and shrink < 1:
        weights = np.floor(weights * shrink + rng.random(weights.shape)).astype(np.int8)
    return np.clip(weights, -64, 64) if bounded else weights
