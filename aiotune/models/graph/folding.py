"""Folds constants: divisors become factors, and what scales and shifts each channel, such as a
batch norm, goes into the weights before it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotune.models.graph.nodes import Node, apply, constant, reshape
from aiotune.models.graph.operations import COMPARISONS

_STEPWISE = ("floor", "ceil", "round", "remainder", "cast", *COMPARISONS)
_ROUNDS_ANYWAY = ("conv2d", "dense", "matmul", "softmax", "attention", "sum")
_SAFE_DIVISORS = 1e-30, 1e30


def multiply_by_reciprocals(nodes: Sequence[Node]) -> None:
    """In place of dividing by constants, unless the last bit matters, as in floor(49 / 49)."""
    exact: set[Node] = set()
    for node in reversed(nodes):
        if node.op in _STEPWISE or (node.op not in _ROUNDS_ANYWAY and exact & {*node.users}):
            exact.add(node)
        elif node.op == "divide" and node.dtype == "float32" and node.inputs[1].is_constant:
            low, high = _SAFE_DIVISORS
            if ((abs(divisor := node.inputs[1].detail) > low) & (abs(divisor) < high)).all():
                node.op, node.inputs = "multiply", [node.inputs[0], constant(1 / divisor)]


def add_bias_after_reshape(node: Node) -> Node | None:
    """A Gemm's rows are flattened, and what follows it fuses only if the reshape comes first.

    A layer of fixed size is left as it is, so that its records still apply.
    """
    if node.op != "reshape" or (biased := node.inputs[0]).op != "add" or len(biased.users) != 1:
        return None
    dense, bias = biased.inputs
    is_open = not all(isinstance(side, int) for side in node.shape)
    is_bias = bias.is_constant and bias.shape == node.shape[-1:] == dense.shape[-1:]
    if dense.op != "dense" or len(dense.users) != 1 or not is_open or not is_bias:
        return None
    return apply("add", reshape(dense, node.shape), bias)


def fold_scales(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.op in ("conv2d", "dense") and node.detail.weights.dtype == np.float32:
            _fold(node, 1 if node.op == "conv2d" else len(node.shape) - 1)


def _fold(layer: Node, axis: int) -> None:
    scale, shift = np.ones(layer.shape[axis]), np.zeros(layer.shape[axis])
    last, steps = layer, 0
    while len(last.users) == 1 and (by := _per_channel(last.users[0], last, axis)) is not None:
        user = last.users[0]
        if user.op == "multiply":
            scale, shift = scale * by, shift * by
        elif user.op == "add":
            shift = shift + by
        else:
            scale, shift = (scale, shift - by) if user.inputs[0] is last else (-scale, by - shift)
        last, steps = user, steps + 1
    if steps > 1:
        if (scale != 1).any():
            weights = layer.detail.weights * scale.astype(np.float32)
            layer.detail = dataclasses.replace(layer.detail, weights=weights)
        bias = constant(shift.reshape(-1, *[1] * (len(layer.shape) - 1 - axis)))
        last.op, last.inputs = "add", [layer, bias]


def _per_channel(user: Node, used: Node, axis: int) -> Any:
    if user.op not in ("add", "subtract", "multiply") or user.shape != used.shape:
        return None
    other = user.inputs[user.inputs[0] is used]
    if not other.is_constant or not np.isfinite(other.detail).all():
        return None
    sides = (1,) * (len(used.shape) - len(other.shape)) + other.shape
    return other.detail.ravel() if other.detail.size == sides[axis] else None
