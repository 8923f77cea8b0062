"""Chooses how each array lies in memory, and makes a layer of each group.

Convolutions and pools write their channels last. Transposes, slices and most reshapes only change
how an array is read, and element-wise work keeps the order it finds. So the layout is converted
only where TVM's own operators, or the model's user, need the original one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from aiotune.models.codegen.network.grouping import ANCHORS, REDUCTIONS, Group
from aiotune.models.codegen.network.nodes import Node
from aiotune.models.codegen.network.writing import View, Writer, fills
from aiotune.models.layers.layer import CONSTANT, EXTRA, RESULT, Layer, Step
from aiotune.models.layers.strides import Shape, Strided, merge

_CHANNELS_LAST = 0, 2, 3, 1
_READ_AS_THEY_LIE = 4
"""A convolution of so few channels does not need them last."""


class Placer:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._views: dict[Node, View] = {}
        self._copies: dict[tuple[Node, Strided], View] = {}

    def place(self, node: Node) -> None:
        """A node that is in no group."""
        match node.op:
            case "foreign":
                self._writer.keep(node.detail)
            case "export":
                tensors = [self._tensor(one, range(len(one.shape))) for one in node.inputs]
                several = isinstance(node.detail.ty, tvm.ir.TupleType)
                self._writer.emit(relax.Tuple(tensors) if several else tensors[0], node.detail)
            case "given":
                self._views[node] = View(node.detail, Strided.packed(node.shape))
            case "reshape":
                self._views[node] = self._reshape(node.inputs[0], node.shape)
            case "permute" | "slice":
                view = self._view(node.inputs[0])
                if node.op == "permute":
                    self._views[node] = view.seen_as(view.layout.permuted(node.detail))
                else:
                    self._views[node] = view.seen_as(view.layout.sliced(*node.detail))
            case "concat":
                self._views[node] = self._concat(node)
            case "pad" | "resize":
                order = self._order_of(node.inputs, node.shape)
                if node.op == "resize" and order[-1] == 1:
                    order = _CHANNELS_LAST
                elif node.op == "resize":
                    order = tuple(range(4))
                tensor = self._writer.emit(node.detail(self._tensor(node.inputs[0], order), order))
                self._views[node] = View(tensor, Strided.packed(node.shape, order))

    def place_group(self, group: Group) -> None:
        first, last = group.members[0], group.members[-1]
        if first.op in ANCHORS:
            self._views[last] = self._anchored(group)
        elif first.op in REDUCTIONS and _is_lone(group):
            self._views[last] = self._pooled(group)
        else:
            self._views[last] = self._rows(group)

    def _anchored(self, group: Group) -> View:
        anchor, shape = group.members[0], group.members[0].shape
        order = stored = tuple(range(len(shape)))
        if anchor.op == "matmul":
            views = [self._view(one) for one in anchor.inputs]
            inputs = [one.layout.broadcast(shape[:-2] + one.layout.shape[-2:]) for one in views]
            stored = _order_wanted(group.members[-1]) if shape == group.shape else order
        elif anchor.op == "dense":
            views = [self._view(anchor.inputs[0])]
            inputs = [views[0].layout]
        else:
            image, order, stored = anchor.inputs[0], _CHANNELS_LAST, _CHANNELS_LAST
            few = anchor.op == "conv2d" and image.shape[1] <= _READ_AS_THEY_LIE
            as_it_lies = few and anchor.detail.groups == 1
            views = [self._view(image) if as_it_lies else self._packed(image, order)]
            inputs = [views[0].layout.permuted(order)]
        steps, extras = self._epilogue(group, order, anchor)
        output = Strided.packed(shape, stored)
        layer = Layer(
            anchor.op,
            output.permuted(order).shape,
            tuple(inputs),
            output.permuted(order),
            tuple(one.layout for one in extras),
            steps,
        )
        weights = anchor.detail and anchor.detail.weights
        if anchor.detail is not None:
            layer = dataclasses.replace(
                layer,
                weights=None if weights is None else weights.shape,
                window=anchor.detail.window,
                groups=anchor.detail.groups,
            )
        tensors = [one.tensor for one in views + extras]
        result = output.reshaped(group.shape)
        assert result is not None
        return View(self._writer.call(layer, tensors, weights), result)

    def _pooled(self, group: Group) -> View:
        """A sum or a maximum over axes that are, or are made, neighbours in memory."""
        first, shape = group.members[0], group.shape
        order = [axis for axis in self._order_of(first.inputs, shape) if shape[axis] > 1]
        start = min(map(order.index, first.detail))
        inner = [axis for axis in order[start:] if axis not in first.detail]
        parts = order[:start], [axis for axis in order if axis in first.detail], inner
        order = [*(axis for axis, side in enumerate(shape) if side == 1), *sum(parts, [])]  # noqa: RUF017
        outer, count, width = (math.prod(shape[axis] for axis in part) for part in parts)
        tensor = self._packed(first.inputs[0], order).tensor
        steps, _ = self._epilogue(group, order, first)
        output = Strided.packed((outer, width))
        if width > 1:
            given = (Strided.packed((outer, count, width)),)
            layer = Layer(f"reduce_{first.op}", output.shape, given, output, (), steps)
        else:
            later = [step._replace(uses=tuple(at + 1 for at in step.uses)) for step in steps[1:]]
            steps = Step(EXTRA, (), "0"), Step(f"row_{first.op}", (0,)), *later
            layer = Layer(
                "rows", (outer, count), (), output, (Strided.packed((outer, count)),), steps
            )
        return View(
            self._writer.call(layer, [tensor], shape=first.shape),
            Strided.packed(first.shape, order),
        )

    def _rows(self, group: Group) -> View:
        used = [one for member in group.members for one in member.inputs]
        order = self._order_of([one for one in used if one in self._views], group.shape)
        if group.axis is not None:
            order = (*(axis for axis in order if axis != group.axis), group.axis)
        steps, extras = self._epilogue(group, order, None)
        output = Strided.packed(group.members[-1].shape, order)
        tensor = self._call_rows(steps, extras, output.permuted(order), group.axis is not None)
        return View(tensor, output)

    def _call_rows(
        self, steps: tuple[Step, ...], extras: Sequence[View], output: Strided, reduces: bool
    ) -> Any:
        full = next((one.layout.shape for one in extras), output.shape)
        kept = len(full) - reduces
        layouts = [*(one.layout for one in extras), output]
        shape, strides = merge(full[:kept], [one.strides[:kept] for one in layouts])
        *read, written = (
            Strided(shape + one.shape[kept:], merged + one.strides[kept:], one.offset)
            for one, merged in zip(layouts, strides, strict=True)
        )
        layer = Layer("rows", shape + full[kept:], (), written, tuple(read), steps)
        return self._writer.call(layer, [one.tensor for one in extras], shape=output.shape)

    def _concat(self, node: Node) -> View:
        order = self._order_of(node.inputs, node.shape)
        views = [self._view(one, order) for one in node.inputs]
        inputs = tuple(one.layout.permuted(order) for one in views)
        output = Strided.packed(node.shape, order)
        stored = output.permuted(order)
        layer = Layer("concat", stored.shape, inputs, stored, axis=order.index(node.detail))
        return View(self._writer.call(layer, [one.tensor for one in views]), output)

    def _epilogue(
        self, group: Group, order: Sequence[int], anchor: Node | None
    ) -> tuple[tuple[Step, ...], list[View]]:
        steps: list[Step] = []
        lines: dict[Node, int] = {}
        extras: list[View] = []

        def line(node: Node, step: Step) -> None:
            lines[node] = len(steps)
            steps.append(step)

        for member in group.members:
            if member is anchor:
                line(member, Step(RESULT))
                continue
            if member.op == "reshape":
                lines[member] = lines[member.inputs[0]]
                continue
            for used in member.inputs:
                if used in lines:
                    continue
                if used.is_constant and used.detail.size == 1:
                    line(used, Step(CONSTANT, (), repr(used.detail.item())))
                else:
                    line(used, Step(EXTRA, (), str(len(extras))))
                    extras.append(self._extra(used, group.shape, anchor, order))
            op = f"row_{member.op}" if member.op in REDUCTIONS else member.op
            line(member, Step(op, tuple(lines[used] for used in member.inputs)))
        return tuple(steps), extras

    def _extra(self, node: Node, shape: Shape, anchor: Node | None, order: Sequence[int]) -> View:
        inner = shape if anchor is None else anchor.shape
        view = self._view(node, order if inner == shape else None)
        if view.layout.broadcast(shape).reshaped(inner) is None:
            view = self._packed(node, range(len(node.shape)))
        layout = view.layout.broadcast(shape).reshaped(inner)
        assert layout is not None
        return view.seen_as(layout.permuted(order))

    def _order_of(self, nodes: Sequence[Node], shape: Shape) -> Shape:
        """That of the largest of them; of equals, the one that says most about it."""
        layouts = [self._views[one].layout for one in nodes if one in self._views]
        layouts = [one for one in layouts if len(one.shape) == len(shape)]
        best = max(layouts, key=lambda one: (math.prod(one.shape), not one.is_packed), default=None)
        natural = tuple(range(len(shape)))
        if (
            best is None
            or best.is_packed
            or any(side == 1 < wanted for side, wanted in zip(best.shape, shape, strict=True))
        ):
            return natural
        return best.order

    def _view(self, node: Node, order: Sequence[int] | None = None) -> View:
        """A constant is stored in the order that it will be read in."""
        if not node.is_constant:
            return self._views[node]
        missing = 0 if order is None else len(order) - len(node.shape)
        axes = [axis - missing for axis in order or range(len(node.shape)) if axis >= missing]
        tensor = self._writer.constant(node.detail.transpose(axes))
        return View(tensor, Strided.packed(node.shape, axes))

    def _packed(self, node: Node, order: Sequence[int]) -> View:
        """All of a tensor, in that order. It is copied if it lies otherwise."""
        view, wanted = self._view(node, order), Strided.packed(node.shape, order)
        source = view.seen_as(view.layout.permuted(order))
        if fills(source):
            return view
        if (node, wanted) not in self._copies:
            tensor = self._call_rows(
                (Step(EXTRA, (), "0"),), [source], wanted.permuted(order), False
            )
            self._copies[node, wanted] = View(tensor, wanted)
        return self._copies[node, wanted]

    def _tensor(self, node: Node, order: Sequence[int]) -> Any:
        shape = tuple(node.shape[axis] for axis in order)
        return self._writer.reshaped(self._packed(node, order).tensor, shape)

    def _reshape(self, node: Node, shape: Shape) -> View:
        view = self._views[node]
        if view.layout.reshaped(shape) is None:
            view = self._packed(node, view.layout.order_for_reshape(shape))
        layout = view.layout.reshaped(shape)
        assert layout is not None
        return view.seen_as(layout)


def _is_lone(group: Group) -> bool:
    """Whether it is a reduction, with at most constants applied to its result."""
    inside = set(group.members)
    return all(
        member.op not in REDUCTIONS
        and member.shape == group.members[0].shape
        and all(
            one in inside or (one.is_constant and one.detail.size == 1) for one in member.inputs
        )
        for member in group.members[1:]
    )


def _order_wanted(node: Node) -> Shape:
    """A product that is transposed next, as attention's heads are, is written that way at once."""
    natural = tuple(range(len(node.shape)))
    if len(node.users) == 1 and node.users[0].op == "permute" and node.shape[-1] > 1:
        axes: Shape = node.users[0].detail
        return axes if axes[-1] == natural[-1] else natural
    return natural
