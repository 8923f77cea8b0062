"""Folds what scales and shifts each channel, such as a batch norm, into the weights before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotune.models.codegen.network.nodes import Node, constant


def fold_scales(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.op in ("conv2d", "dense"):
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
        layer.detail.weights = layer.detail.weights * scale.astype(np.float32)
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
