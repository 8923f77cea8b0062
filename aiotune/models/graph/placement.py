"""The buffers of a program as it is made: where each node lies, and the calls that fill them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.models.graph.layer import EXTRA, Layer, Step
from aiotune.models.graph.nodes import Node, Weighted
from aiotune.models.graph.program import Buffer, FallbackCall, LayerCall
from aiotune.models.graph.sizes import product, symbol
from aiotune.models.graph.strides import Shape, Strided, merge

Order = Sequence[int]
"""Axes, from the outermost to the innermost."""


@dataclass(frozen=True)
class View:
    """An array, as it lies in a buffer. Positions have none."""

    buffer: Buffer | None
    layout: Strided

    def seen_as(self, layout: Strided) -> "View":
        return View(self.buffer, layout)

    @property
    def fills_buffer(self) -> bool:
        whole = self.buffer is not None and self.buffer.elements == product(self.layout.shape)
        return whole and self.layout.is_packed


class Placement:
    def __init__(self) -> None:
        self.calls: list[LayerCall | FallbackCall] = []
        self.views: dict[Node, View] = {}
        self._copies: dict[tuple[Node, Strided], View] = {}
        self._constants: dict[object, Buffer] = {}

    def view(self, node: Node, order: Order | None = None) -> View:
        """A constant is stored in the order that it will be read in."""
        if not node.is_constant:
            return self.views[node]
        missing = 0 if order is None else len(order) - len(node.shape)
        axes = [axis - missing for axis in order or range(len(node.shape)) if axis >= missing]
        stored = Buffer(node.dtype, node.detail.size, node.detail.transpose(axes))
        buffer = self._constants.setdefault((node, *axes), stored)
        return View(buffer, Strided.packed(node.shape, axes, node.dtype))

    def packed(self, node: Node, order: Order) -> View:
        """All of a buffer, in that order. It is copied if it lies otherwise."""
        view, wanted = self.view(node, order), Strided.packed(node.shape, order, node.dtype)
        if view.seen_as(view.layout.permuted(order)).fills_buffer:
            return view
        if (node, wanted) not in self._copies:
            self._copies[node, wanted] = self.copy(node, order)
        return self._copies[node, wanted]

    def copy(self, node: Node, order: Order) -> View:
        view, wanted = self.view(node, order), Strided.packed(node.shape, order, node.dtype)
        steps, source = (Step(EXTRA, (), "0", node.dtype),), view.layout.permuted(order)
        buffer = self.call_rows(steps, [view.seen_as(source)], wanted.permuted(order))
        return View(buffer, wanted)

    def reshape(self, node: Node, shape: Shape) -> View:
        view = self.view(node)
        if view.layout.reshaped(shape) is None:
            view = self.packed(node, view.layout.order_for_reshape(shape))
        layout = view.layout.reshaped(shape)
        assert layout is not None
        return view.seen_as(layout)

    def call(self, layer: Layer, views: Sequence[View], detail: Weighted | None = None) -> Buffer:
        """Add a call, and give its output. `views` are the inputs and the extras."""
        names = {name: f"s{at}" for at, name in enumerate(layer.symbols)}
        output = Buffer(layer.output.dtype, product(layer.output.shape))
        layer = layer.at({old: symbol(new) for old, new in names.items()})
        arrays = [view.buffer for view in views]
        if detail is not None and detail.weights is not None:
            arrays.insert(len(layer.inputs), self.weights(detail, layer))
        if output.elements != 0:
            sizes: dict[str, Any] = {new: symbol(old) for old, new in names.items()}
            self.calls.append(LayerCall(layer, sizes, [*arrays, output]))
        return output

    def call_rows(
        self, steps: tuple[Step, ...], extras: Sequence[View], output: Strided, reduced: Any = None
    ) -> Buffer:
        """`reduced` is the length of the last axis, if some steps reduce along it."""
        tail = () if reduced is None else (reduced,)
        kept = len(output.shape) - len(tail)
        layouts = [*(view.layout for view in extras), output]
        shape, strides = merge(output.shape[:kept], [layout.strides[:kept] for layout in layouts])
        *read, written = (
            dataclasses.replace(
                layout, shape=shape + layout.shape[kept:], strides=merged + layout.strides[kept:]
            )
            for layout, merged in zip(layouts, strides, strict=True)
        )
        return self.call(Layer("rows", shape + tail, (), written, tuple(read), steps), extras)

    def layer_of(self, detail: Weighted) -> Layer:
        """The layer that these weights are packed for."""
        layer = self._constants[id(detail)].packed_for
        assert layer is not None
        return layer

    def weights(self, detail: Weighted, layer: Layer | None) -> Buffer:
        """A table that shares these weights asks before their layer is known."""
        assert detail.weights is not None
        new = Buffer(detail.weights.dtype.name, detail.weights.size, detail.weights)
        buffer = self._constants.setdefault(id(detail), new)
        if layer is not None:
            buffer = buffer if buffer.packed_for in (None, layer) else new
            buffer.packed_for = layer
        return buffer
