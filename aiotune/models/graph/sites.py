"""Finds the float32 layers that could compute in int8."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.nodes import Node
from aiotune.models.graph.quantised import MAX_TERMS

_LEAST_TERMS = 8
"""With a shorter sum, rescaling costs more than the products."""
_KEEP_BOUNDS = ("reshape", "permute", "slice", "concat", "max_pool", "avg_pool")


@dataclass(frozen=True, eq=False)
class Site:
    """The layers that read one activation. It is quantised once, so they share a precision."""

    layers: Sequence[Node]

    @property
    def source(self) -> Node:
        return self.layers[0].inputs[0]

    @property
    def is_dense(self) -> bool:
        return self.layers[0].op == "dense"

    @property
    def axis(self) -> int:
        """That of the channels."""
        return -1 if self.is_dense else 1

    @property
    def channels(self) -> int:
        detail = self.layers[0].detail
        return int(detail.weights.shape[-2] * detail.groups)

    @property
    def is_padded(self) -> bool:
        windows = (layer.detail.window for layer in self.layers if layer.op == "conv2d")
        return any(any(window.before) or any(window.after) for window in windows)

    @property
    def ceiling(self) -> float | None:
        """The most that the activation can be; or None if it can be negative."""
        low, high = _bounds(self.source)
        return high if 0 <= low < high else None

    def along_channels(self, values: NDArray[Any], rank: int) -> NDArray[Any]:
        """A value for each channel, shaped to broadcast to an array of that rank."""
        return values if self.is_dense else values.reshape(-1, *[1] * (rank - 2))


def find_sites(nodes: Sequence[Node]) -> list[Site]:
    readers: dict[object, list[Node]] = defaultdict(list)
    for node in filter(_is_quantisable, nodes):
        (used,) = node.inputs
        # Some exporters flatten the same rows anew for each layer.
        readers[node.op, used.inputs[0] if used.op == "reshape" else used, used.shape].append(node)
    return [Site(layers) for layers in readers.values()]


def clamp_of(node: Node) -> float | None:
    """The bound, if the node is a maximum or a minimum with one number."""
    if node.op not in ("maximum", "minimum") or node.shape != node.inputs[0].shape:
        return None
    bound = node.inputs[1]
    return float(bound.detail.item()) if bound.is_constant and bound.detail.size == 1 else None


def _is_quantisable(node: Node) -> bool:
    if node.op not in ("dense", "conv2d") or node.inputs[0].is_constant or 0 in node.shape:
        return False
    weights = node.detail.weights
    if weights.dtype != np.float32 or not _LEAST_TERMS <= weights[..., 0].size <= MAX_TERMS:
        return False
    return math.isfinite(weights.min()) and math.isfinite(weights.max())


def _bounds(node: Node) -> tuple[float, float]:
    if (bound := clamp_of(node)) is not None:
        clamp = max if node.op == "maximum" else min
        low, high = _bounds(node.inputs[0])
        return clamp(low, bound), clamp(high, bound)
    if node.op in _KEEP_BOUNDS:
        lows, highs = zip(*map(_bounds, node.inputs), strict=True)
        return min(lows), max(highs)
    return -math.inf, math.inf
