"""Chooses how each array lies in memory, and makes a layer of each group.

Convolutions and pools write their channels last. Transposes, slices and most reshapes only change
how an array is read, and element-wise work keeps the order it finds. So the layout is converted
only where ONNX Runtime, or the model's user, needs the original one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from aiotune.models.graph.epilogues import write_epilogue
from aiotune.models.graph.fusion import ANCHORS, REDUCTIONS, Group, split_reductions
from aiotune.models.graph.layer import EXTRA, RESULT, TAKE, Layer, Step
from aiotune.models.graph.nodes import Node, Weighted
from aiotune.models.graph.placement import Placement, View
from aiotune.models.graph.program import Buffer, FallbackCall, LayerCall
from aiotune.models.graph.sizes import nominal, product
from aiotune.models.graph.strides import POSITION, Shape, Strided
from aiotune.models.graph.views import order_after_reshape

_WIDE_ROW, _LARGE_ARRAY = 16, 1 << 17
"""In elements: a vector or more, and more than L2 holds beside the output."""
_CHANNELS_LAST = 0, 2, 3, 1
_READ_AS_THEY_LIE = 4
"""A convolution of so few channels does not need them last."""


class Layout(Placement):
    """Is given the nodes in order, and collects the calls that compute them."""

    def __init__(self) -> None:
        super().__init__()
        self._biases: dict[View, View] = {}
        self._fallbacks: dict[Node, FallbackCall] = {}

    def place(self, node: Node) -> None:
        """A node that is in no group."""
        if node.op == "fallback":
            self._fall_back(node)
        elif not node.is_constant:
            self.views[node] = self._placed(node)

    def place_group(self, group: Group) -> None:
        first, last, before = group.members[0], group.members[-1], len(self.calls)
        if self._reduces_across_rows(group):
            for part in split_reductions(group):
                self.place_group(part)
            return
        if 0 in last.shape:
            self.views[last] = _fresh(last)
        elif first.op in ANCHORS:
            self.views[last] = self._anchored(group)
        elif first.op == "concat":
            self.views[last] = self._concat(group)
        elif first.op in REDUCTIONS and _is_lone(group):
            self.views[last] = self._pooled(group)
        else:
            self.views[last] = self._rows(group)
        if len(self.calls) > before and isinstance(call := self.calls[-1], LayerCall):
            call.name, call.shown = last.name, self.views[last].layout

    def _placed(self, node: Node) -> View:
        if node.op == "input" or (0 in node.shape and node.op != "result"):
            return _fresh(node)
        match node.op:
            case "position":
                start, step = node.detail
                strides = tuple(step * (side != 1) for side in node.shape)
                return View(None, Strided(node.shape, strides, start, POSITION))
            case "packed_weights":
                return View(self.weights(node.detail, None), Strided.packed(node.shape))
            case "result":
                buffer = self._fallbacks[node.inputs[0]].outputs[node.detail]
                return View(buffer, Strided.packed(node.shape, dtype=node.dtype))
            case "reshape":
                return self.reshape(node.inputs[0], node.shape)
            case "concat":
                return self._concat(Group([node], node.shape))
            case "attention":
                return self._attention(node)
            case "cumsum" | "nonzero":
                return self._scan(node)
        view = self.view(node.inputs[0])
        if node.op == "permute":
            return view.seen_as(view.layout.permuted(node.detail))
        if node.op == "broadcast":
            return view.seen_as(view.layout.broadcast(node.shape))
        assert node.op == "slice", node.op
        axis, start, step = node.detail
        return view.seen_as(view.layout.sliced(axis, start, node.shape[axis], step))

    def _fall_back(self, node: Node) -> None:
        inputs: list[Any] = [
            (self.packed(used, range(len(used.shape))).buffer, used.shape) for used in node.inputs
        ]
        outputs = [
            None if port.shape is None else Buffer(port.dtype, product(port.shape))
            for port in node.detail.outputs
        ]
        self._fallbacks[node] = FallbackCall(node.detail, inputs, outputs)
        self.calls.append(self._fallbacks[node])

    def _anchored(self, group: Group) -> View:
        anchor, last = group.members[0], group.members[-1]
        shape, detail = anchor.shape, anchor.detail
        order = stored = tuple(range(len(shape)))
        if anchor.op == "matmul":
            views = [self.view(used) for used in anchor.inputs]
            inputs = [view.layout.broadcast(shape[:-2] + view.layout.shape[-2:]) for view in views]
            stored = tuple(order_after_reshape(last)) if shape == group.shape else order
        elif anchor.op == "dense":
            views = [self.view(anchor.inputs[0])]
            inputs = [views[0].layout]
        else:
            image, order, stored = anchor.inputs[0], _CHANNELS_LAST, _CHANNELS_LAST
            views = [self.view(image) if _reads_any_layout(anchor) else self.packed(image, order)]
            inputs = [views[0].layout.permuted(order)]
        steps, extras = write_epilogue(self, group, order, anchor)
        output = Strided.packed(shape, stored, last.dtype)
        written, read = output.permuted(order), tuple(view.layout for view in extras)
        layer = Layer(anchor.op, written.shape, tuple(inputs), written, read, steps)
        layer = layer if detail is None else _with_detail(layer, detail)
        result = output.reshaped(group.shape)
        assert result is not None
        return View(self.call(layer, views + extras, detail), result)

    def _pooled(self, group: Group) -> View:
        """A sum or a maximum over axes that are, or are made, neighbours in memory."""
        first, last, shape = group.members[0], group.members[-1], group.shape
        order = [axis for axis in self._order_of(first.inputs, shape) if shape[axis] != 1]
        start = min(map(order.index, first.detail))
        inner = [axis for axis in order[start:] if axis not in first.detail]
        parts = order[:start], [axis for axis in order if axis in first.detail], inner
        order = [axis for axis, side in enumerate(shape) if side == 1]
        order += [axis for part in parts for axis in part]
        outer, count, width = (product(shape[axis] for axis in part) for part in parts)
        data = self.packed(first.inputs[0], order)
        steps, _ = write_epilogue(self, group, order, first)
        output = Strided.packed((outer, width), dtype=last.dtype)
        if width != 1:
            given = (Strided.packed((outer, count, width), dtype=first.dtype),)
            layer = Layer(f"reduce_{first.op}", output.shape, given, output, (), steps)
        else:
            later = [step._replace(uses=tuple(at + 1 for at in step.uses)) for step in steps[1:]]
            reduction = Step(f"row_{first.op}", (0,), "", first.dtype)
            steps = Step(EXTRA, (), "0", first.dtype), reduction, *later
            given = (Strided.packed((outer, count), dtype=first.dtype),)
            layer = Layer("rows", (outer, count), (), output, given, steps)
        return View(self.call(layer, [data]), Strided.packed(first.shape, order, last.dtype))

    def _reduces_across_rows(self, group: Group) -> bool:
        """Whether a fused reduction would gather each vector from all over a large array."""
        if group.axis is None or (group.members[0].op in REDUCTIONS and _is_lone(group)):
            return False
        inputs = [used for node in group.members for used in node.inputs]
        order = self._order_of(inputs, group.shape)
        inner = product(group.shape[axis] for axis in order[order.index(group.axis) + 1 :])
        return nominal(inner) >= _WIDE_ROW and nominal(product(group.shape)) >= _LARGE_ARRAY

    def _rows(self, group: Group) -> View:
        last = group.members[-1]
        inputs = [used for node in group.members for used in node.inputs]
        order = self._order_of(inputs, group.shape)
        if group.axis is not None:
            order = (*(axis for axis in order if axis != group.axis), group.axis)
        steps, extras = write_epilogue(self, group, order, None)
        output = Strided.packed(last.shape, order, last.dtype)
        reduced = None if group.axis is None else group.shape[group.axis]
        return View(self.call_rows(steps, extras, output.permuted(order), reduced), output)

    def _concat(self, group: Group) -> View:
        node, last = group.members[0], group.members[-1]
        order = self._order_of(node.inputs, node.shape)
        if any(user.op == "output" for user in last.users):  # So that a cache is copied once.
            order = tuple(range(len(node.shape)))
        views = [self.view(used, order) for used in node.inputs]
        inputs = tuple(view.layout.permuted(order) for view in views)
        output = Strided.packed(node.shape, order, node.dtype)
        steps, extras = write_epilogue(self, group, order, node)
        stored, read = output.permuted(order), tuple(view.layout for view in extras)
        axis = order.index(node.detail)
        layer = Layer("concat", stored.shape, inputs, stored, read, steps, axis=axis)
        return View(self.call(layer, views + extras), output)

    def _attention(self, node: Node) -> View:
        views, scores = [self.view(used) for used in node.inputs], node.detail.scores
        shape = (*node.shape[:-1], node.inputs[1].shape[-2])
        for at in (3 + int(step.detail) for step in scores if step.op == TAKE):
            table = self.packed(node.inputs[at], [0])
            views[at] = table.seen_as(table.layout.sliced(0, 0, 1).broadcast(shape))
        views[3:] = map(self._gatherless, views[3:])
        layouts = tuple(view.layout for view in views)
        output = Strided.packed(node.shape, order_after_reshape(node))
        options = (("guard", node.detail.guard),) if node.detail.guard else ()
        layer = Layer("attention", node.shape, layouts[:3], output, layouts[3:], options=options)
        layer = dataclasses.replace(layer, scores=scores, segments=node.detail.segments)
        return View(self.call(layer, views), output)

    def _gatherless(self, view: View) -> View:
        """A bias that is scattered along both queries and keys is copied, once for all layers."""
        layout = view.layout
        if view.buffer is None or {0, 1} & {*layout.strides[-2:]}:
            return view
        if view not in self._biases:
            pairs = zip(layout.shape, layout.strides, strict=True)
            held = dataclasses.replace(layout, shape=tuple(n if step else 1 for n, step in pairs))
            *batch, queries, keys = range(len(layout.shape))
            order, steps = (*batch, keys, queries), (Step(EXTRA, (), "0", layout.dtype),)
            wanted = Strided.packed(held.shape, order, layout.dtype)
            source = view.seen_as(held.permuted(order))
            buffer = self.call_rows(steps, [source], wanted.permuted(order))
            self._biases[view] = View(buffer, wanted.broadcast(layout.shape))
        return self._biases[view]

    def _scan(self, node: Node) -> View:
        (used,), axis = node.inputs, node.detail or 0
        order = [*(other for other in range(len(node.shape)) if other != axis), axis]
        rows = () if node.op == "nonzero" else (product(node.shape[at] for at in order[:-1]),)
        given = Strided.packed((*rows, used.shape[axis]), dtype=used.dtype)
        output = Strided.packed((*rows, node.shape[axis]), dtype=node.dtype)
        steps = (Step(RESULT, dtype=node.dtype),)
        layer = Layer(node.op, output.shape, (given,), output, (), steps)
        buffer = self.call(layer, [self.packed(used, order)])
        return View(buffer, Strided.packed(node.shape, order, node.dtype))

    def _order_of(self, nodes: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        """That of the largest of them; of equals, the one that says most about it."""

        def weight(layout: Strided) -> tuple[int, bool]:
            pairs = zip(layout.shape, layout.strides, strict=True)
            return nominal(product(side for side, stride in pairs if stride)), not layout.is_packed

        layouts = [self.views[node].layout for node in nodes if node in self.views]
        layouts = [layout for layout in layouts if len(layout.shape) == len(shape)]
        best, natural = max(layouts, key=weight, default=None), tuple(range(len(shape)))
        if best is None or best.is_packed:
            return natural
        strides = [stride for stride, side in zip(best.strides, shape, strict=True) if side != 1]
        return best.order if all(strides) else natural


def _fresh(node: Node) -> View:
    buffer = Buffer(node.dtype, product(node.shape))
    return View(buffer, Strided.packed(node.shape, dtype=node.dtype))


def _with_detail(layer: Layer, detail: Weighted) -> Layer:
    if (weights := detail.weights) is not None:
        layer = dataclasses.replace(layer, weights=weights.shape, weight_dtype=weights.dtype.name)
    return dataclasses.replace(
        layer,
        window=detail.window,
        groups=detail.groups,
        pad_value=detail.pad_value,
        options=detail.options,
    )


def _reads_any_layout(anchor: Node) -> bool:
    image, detail = anchor.inputs[0], anchor.detail
    if anchor.op != "conv2d" or detail.groups > 1 or image.shape[1] > _READ_AS_THEY_LIE:
        return False
    return detail.window.dilation[1] == 1 or isinstance(product(image.shape), int)


def _is_lone(group: Group) -> bool:
    """Whether it is a reduction, with at most constants applied to its result."""
    first, *later = group.members
    if any(node.op in (*REDUCTIONS, "take") or node.shape != first.shape for node in later):
        return False
    operands = {used for node in later for used in node.inputs} - set(group.members)
    return all(used.is_constant and used.detail.size == 1 for used in operands)
