"""Chooses how each array lies in memory, and makes a layer of each group.

Convolutions and pools write their channels last. Transposes, slices and most reshapes only change
how an array is read, and element-wise work keeps the order it finds. So the layout is converted
only where ONNX Runtime, or the model's user, needs the original one.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.models.graph.fusion import ANCHORS, REDUCTIONS, Group
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Layer, Step
from aiotune.models.graph.nodes import Node, Weighted
from aiotune.models.graph.program import Buffer, FallbackCall, LayerCall
from aiotune.models.graph.sizes import nominal, product, symbol
from aiotune.models.graph.strides import POSITION, Shape, Strided, merge
from aiotune.models.graph.views import order_after_reshape

Order = Sequence[int]
"""Axes, from the outermost to the innermost."""

_CHANNELS_LAST = 0, 2, 3, 1
_READ_AS_THEY_LIE = 4
"""A convolution of so few channels does not need them last."""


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


class Layout:
    """Is given the nodes in order, and collects the calls that compute them."""

    def __init__(self) -> None:
        self.calls: list[LayerCall | FallbackCall] = []
        self.views: dict[Node, View] = {}
        self._copies: dict[tuple[Node, Strided], View] = {}
        self._biases: dict[View, View] = {}
        self._constants: dict[object, Buffer] = {}
        self._fallbacks: dict[Node, FallbackCall] = {}

    def place(self, node: Node) -> None:
        """A node that is in no group."""
        if node.op == "fallback":
            self._fall_back(node)
        elif not node.is_constant:
            self.views[node] = self._placed(node)

    def place_group(self, group: Group) -> None:
        first, last, before = group.members[0], group.members[-1], len(self.calls)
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
        buffer = self._call_rows(steps, [view.seen_as(source)], wanted.permuted(order))
        return View(buffer, wanted)

    def call(self, layer: Layer, views: Sequence[View], detail: Weighted | None = None) -> Buffer:
        """Add a call, and give its output. `views` are the inputs and the extras."""
        names = {name: f"s{at}" for at, name in enumerate(layer.symbols)}
        output = Buffer(layer.output.dtype, product(layer.output.shape))
        layer = layer.at({old: symbol(new) for old, new in names.items()})
        arrays = [view.buffer for view in views]
        if detail is not None and detail.weights is not None:
            arrays.insert(len(layer.inputs), self._weights(detail, layer))
        if output.elements != 0:
            sizes: dict[str, Any] = {new: symbol(old) for old, new in names.items()}
            self.calls.append(LayerCall(layer, sizes, [*arrays, output]))
        return output

    def layer_of(self, detail: Weighted) -> Layer:
        """The layer that these weights are packed for."""
        layer = self._constants[id(detail)].packed_for
        assert layer is not None
        return layer

    def _weights(self, detail: Weighted, layer: Layer | None) -> Buffer:
        """A table that shares these weights asks before their layer is known."""
        assert detail.weights is not None
        new = Buffer(detail.weights.dtype.name, detail.weights.size, detail.weights)
        buffer = self._constants.setdefault(id(detail), new)
        if layer is not None:
            buffer = buffer if buffer.packed_for in (None, layer) else new
            buffer.packed_for = layer
        return buffer

    def _placed(self, node: Node) -> View:
        if node.op == "input" or (0 in node.shape and node.op != "result"):
            return _fresh(node)
        match node.op:
            case "position":
                start, step = node.detail
                strides = tuple(step * (side != 1) for side in node.shape)
                return View(None, Strided(node.shape, strides, start, POSITION))
            case "packed_weights":
                return View(self._weights(node.detail, None), Strided.packed(node.shape))
            case "result":
                buffer = self._fallbacks[node.inputs[0]].outputs[node.detail]
                return View(buffer, Strided.packed(node.shape, dtype=node.dtype))
            case "reshape":
                return self._reshape(node.inputs[0], node.shape)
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
        steps, extras = self._epilogue(group, order, anchor)
        output = Strided.packed(shape, stored, last.dtype)
        written, read = output.permuted(order), tuple(view.layout for view in extras)
        layer = Layer(anchor.op, written.shape, tuple(inputs), written, read, steps)
        if detail is not None:
            fields = {
                name: getattr(detail, name) for name in ("window", "groups", "pad_value", "options")
            }
            if detail.weights is not None:
                fields |= {
                    "weights": detail.weights.shape,
                    "weight_dtype": detail.weights.dtype.name,
                }
            layer = dataclasses.replace(layer, **fields)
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
        steps, _ = self._epilogue(group, order, first)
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

    def _rows(self, group: Group) -> View:
        last = group.members[-1]
        order = self._order_of(
            [used for node in group.members for used in node.inputs], group.shape
        )
        if group.axis is not None:
            order = (*(axis for axis in order if axis != group.axis), group.axis)
        steps, extras = self._epilogue(group, order, None)
        output = Strided.packed(last.shape, order, last.dtype)
        reduced = None if group.axis is None else group.shape[group.axis]
        return View(self._call_rows(steps, extras, output.permuted(order), reduced), output)

    def _call_rows(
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

    def _concat(self, group: Group) -> View:
        node, last = group.members[0], group.members[-1]
        order = self._order_of(node.inputs, node.shape)
        if any(user.op == "output" for user in last.users):  # So that a cache is copied once.
            order = tuple(range(len(node.shape)))
        views = [self.view(used, order) for used in node.inputs]
        inputs = tuple(view.layout.permuted(order) for view in views)
        output = Strided.packed(node.shape, order, node.dtype)
        steps, extras = self._epilogue(group, order, node)
        stored, read = output.permuted(order), tuple(view.layout for view in extras)
        layer = Layer(
            "concat", stored.shape, inputs, stored, read, steps, axis=order.index(node.detail)
        )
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
            buffer = self._call_rows(steps, [source], wanted.permuted(order))
            self._biases[view] = View(buffer, wanted.broadcast(layout.shape))
        return self._biases[view]

    def _scan(self, node: Node) -> View:
        (used,), axis = node.inputs, node.detail or 0
        order = [*(other for other in range(len(node.shape)) if other != axis), axis]
        rows = () if node.op == "nonzero" else (product(node.shape[at] for at in order[:-1]),)
        given = Strided.packed((*rows, used.shape[axis]), dtype=used.dtype)
        output = Strided.packed((*rows, node.shape[axis]), dtype=node.dtype)
        layer = Layer(
            node.op, output.shape, (given,), output, (), (Step(RESULT, dtype=node.dtype),)
        )
        buffer = self.call(layer, [self.packed(used, order)])
        return View(buffer, Strided.packed(node.shape, order, node.dtype))

    def _epilogue(
        self, group: Group, order: Order, anchor: Node | None
    ) -> tuple[tuple[Step, ...], list[View]]:
        steps: list[Step] = []
        lines: dict[Node, int] = {}
        extras: list[View] = []

        def line(op: str, uses: Sequence[int], detail: object, dtype: str) -> int:
            steps.append(Step(op, tuple(uses), str(detail), dtype))
            return len(steps) - 1

        def read(op: str, uses: Sequence[int], view: View, dtype: str) -> int:
            extras.append(view)
            return line(op, uses, len(extras) - 1, dtype)

        def operand(node: Node) -> int:
            if node not in lines and node.is_constant and node.detail.size == 1:
                value = node.detail.item()
                lines[node] = line(
                    CONSTANT, (), value + 0 if node.dtype == "bool" else value, node.dtype
                )
            elif node not in lines:
                view = self._extra(node, group.shape, anchor, order)
                lines[node] = read(EXTRA, (), view, node.dtype)
            return lines[node]

        def take(node: Node) -> int:
            """The axes that follow the result's are strides, and the indices sum to an offset."""
            data, indices = self.view(node.inputs[0]), iter(node.inputs[1:])
            strides: list[Any] = [0] * len(node.shape)
            offset = line(CONSTANT, (), 0, "int64")
            for follows, stride in zip(node.detail, data.layout.strides, strict=True):
                if follows is not None:
                    strides[follows] += stride * (node.shape[follows] != 1)
                    continue
                size = View(None, Strided(group.shape, (0,) * len(order), stride, POSITION))
                if isinstance(stride, int):
                    factor = line(CONSTANT, (), stride, "int64")
                else:
                    factor = read(EXTRA, (), size.seen_as(size.layout.permuted(order)), "int64")
                term = line("multiply", (operand(next(indices)), factor), "", "int64")
                offset = line("add", (offset, term), "", "int64")
            layout = dataclasses.replace(data.layout, shape=node.shape, strides=tuple(strides))
            table = data.seen_as(layout.broadcast(group.shape).permuted(order))
            return read(TAKE, (offset,), table, node.dtype)

        for member in group.members:
            if member is anchor:
                lines[member] = line(RESULT, (), "", member.dtype)
            elif member.op == "reshape":
                lines[member] = lines[member.inputs[0]]
            elif member.op == "take":
                lines[member] = take(member)
            else:
                op = f"row_{member.op}" if member.op in REDUCTIONS else member.op
                lines[member] = line(op, [*map(operand, member.inputs)], "", member.dtype)
        return tuple(steps), extras

    def _extra(self, node: Node, shape: Shape, anchor: Node | None, order: Order) -> View:
        inner = shape if anchor is None else anchor.shape
        view = self.view(node, order if inner == shape else None)
        if view.layout.broadcast(shape).reshaped(inner) is None:
            view = self.packed(node, range(len(node.shape)))
        layout = view.layout.broadcast(shape).reshaped(inner)
        assert layout is not None
        return view.seen_as(layout.permuted(order))

    def _order_of(self, nodes: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        """That of the largest of them; of equals, the one that says most about it."""

        def weight(layout: Strided) -> tuple[int, bool]:
            pairs = zip(layout.shape, layout.strides, strict=True)
            return nominal(product(side for side, stride in pairs if stride)), not layout.is_packed

        layouts = [self.views[node].layout for node in nodes if node in self.views]
        best = max(
            (item for item in layouts if len(item.shape) == len(shape)), key=weight, default=None
        )
        if best is None or best.is_packed:
            return tuple(range(len(shape)))
        repeats = any(
            not stride and side != 1 for stride, side in zip(best.strides, shape, strict=True)
        )
        return tuple(range(len(shape))) if repeats else best.order

    def _reshape(self, node: Node, shape: Shape) -> View:
        view = self.view(node)
        if view.layout.reshaped(shape) is None:
            view = self.packed(node, view.layout.order_for_reshape(shape))
        layout = view.layout.reshaped(shape)
        assert layout is not None
        return view.seen_as(layout)


def _fresh(node: Node) -> View:
    return View(
        Buffer(node.dtype, product(node.shape)), Strided.packed(node.shape, dtype=node.dtype)
    )


def _reads_any_layout(anchor: Node) -> bool:
    image, detail = anchor.inputs[0], anchor.detail
    if anchor.op != "conv2d" or detail.groups > 1 or image.shape[1] > _READ_AS_THEY_LIE:
        return False
    return detail.window.dilation[1] == 1 or isinstance(product(image.shape), int)


def _is_lone(group: Group) -> bool:
    """Whether it is a reduction, with at most constants applied to its result."""
    inside = set(group.members)
    return all(
        member.op not in (*REDUCTIONS, "take")
        and member.shape == group.members[0].shape
        and all(
            used in inside or (used.is_constant and used.detail.size == 1) for used in member.inputs
        )
        for member in group.members[1:]
    )
