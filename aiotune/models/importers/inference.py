"""What can be known about an operator that has no reader: its constant results, or their shapes."""

import ast
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from aiotune.core.errors import InputError
from aiotune.models.graph import sizes
from aiotune.models.graph.nodes import Node, constant
from aiotune.models.graph.sizes import Size
from aiotune.models.importers.inputs import OBJECT, dtype_of
from aiotune.models.importers.reader import STORABLE, Context, constant_value
from aiotune.models.importers.steps import Step, Values, subgraphs

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout", "BiasDropout", "BitmaskDropout")
_TRIAL_ELEMENTS = 1 << 22
"""Shapes are tried in ONNX Runtime only on inputs of at most so many elements."""
_TRIAL_SIZES = (5, 37, 131, 419)


def is_random(node: Any) -> bool:
    inner = (inner for graph in subgraphs(node) for inner in graph)
    return node.op_type.startswith(_RANDOM) or any(map(is_random, inner))


def fold(step: Step, values: Values) -> list[Node] | None:
    """The outputs of a step whose inputs are all constant, if they are arrays of numbers."""
    arrays = _run(step, values, {})
    if arrays is None or not all(_dtype(array) in STORABLE for array in arrays):
        return None
    return [constant(array, array.dtype.name) for array in arrays]


def _dtype(array: Any) -> str:
    return array.dtype.name if isinstance(array, np.ndarray) else OBJECT


def _run(step: Step, values: Values, feed: Mapping[str, Any]) -> list[Any] | None:
    source, _ = values.extract([step], step.outputs)
    try:
        session = source.session(optimise=False)
    except InputError:
        return None
    with contextlib.suppress(Exception):  # The model's own session will give the reason.
        arrays = session.run(None, feed)
        # An 8-bit float comes back as its bytes.
        kinds = zip(arrays, session.get_outputs(), strict=True)
        return [None if "float8" in output.type else array for array, output in kinds]
    return None


class ShapeInference:
    """Runs onnx-shape-inference on one step at a time, in terms of the graph's sizes."""

    def __init__(self, values: Values, context: Context) -> None:
        self._values, self._context = values, context
        self._names: dict[Size, str] = {}

    def infer(self, step: Step) -> None:
        """Enter each output in the values: a `result` node if its shape is known, else hidden."""
        inferred = self._inferred(step)
        shapes = {value.name: self._shape(value) for value in inferred}
        known = {
            value.name: Node("result", [], tuple(shape), None, dtype_of(value), value.name)
            for value in inferred
            if (shape := shapes[value.name]) is not None
            and None not in shape
            and dtype_of(value) in STORABLE
        }
        for name in self._contradicted(step, known):
            shapes[name] = None
            del known[name]
        for value in inferred:
            if value.name in known:
                self._values.nodes[value.name] = known[value.name]
                for side in known[value.name].shape:
                    reason = f"the node {step} needs sides that are not negative"
                    self._context.constraints.require(0, "<=", side, reason)
            else:
                shape = self._ir_shape(shapes[value.name])
                self._values.hidden[value.name] = ir.Value(
                    name=value.name, type=value.type, shape=shape
                )

    def _inferred(self, step: Step) -> list[Any]:
        # It takes most of a second to import, and most models never need it.
        from onnx_shape_inference import infer_symbolic_shapes

        try:
            model = self._model_of(step)
            infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
        except Exception:  # Nothing is then known, which is always safe.
            return [ir.Value(name=name) for name in step.outputs]
        outputs = [value for value in model.graph[-1].outputs if value.name]
        if any(map(self._is_guessed, model.graph.all_nodes())):
            for value in outputs:
                value.shape = None
        return outputs

    def _is_guessed(self, node: Any) -> bool:
        """Whether the library assumes a shape that depends on values which it does not have."""
        if node.op_type in ("Split", "Squeeze") or node.op_type.startswith("Reduce"):
            given = [value for value in node.inputs[1:] if value is not None]
            return any(ir.convenience.get_const_tensor(value) is None for value in given)
        return bool(node.op_type == "Loop")  # What it carries may change its shape in each turn.

    def _model_of(self, step: Step) -> Any:
        """A copy of the step, with what is known of its inputs and no shape that the file gave."""
        graph, constants = onnx.GraphProto(), {}
        for name in step.inputs:
            value, node = self._input(name), self._values.nodes.get(name)
            if node and node.dtype == "int64" and len(node.shape) == 1 and self._elements(node):
                # The library follows sizes only from a Shape operator.
                value.name, value.shape = f"{name}/sides", self._ir_shape(self._elements(node))
                graph.node.add(op_type="Shape", input=[value.name], output=[name])
            constants[value.name] = value.const_value
            graph.input.append(ir.to_proto(value))
        graph.node.append(ir.to_proto(step.source))
        copy = ir.from_proto(graph)
        copy.opset_imports.update(self._values.model.opset_imports)
        for value in copy.inputs:
            value.const_value = constants[value.name]
        for inner in copy.subgraphs():
            for value in (*inner.inputs, *(out for node in inner for out in node.outputs)):
                value.shape = None
        return ir.Model(copy, ir_version=self._values.model.ir_version)

    def _input(self, name: str) -> Any:
        node = self._values.nodes.get(name)
        if node is None or node.dtype not in STORABLE:
            if (hidden := self._values.hidden.get(name)) is not None:
                shape = hidden.shape if node is None else None
                return ir.Value(name=name, type=hidden.type, shape=shape)
            if node is None or not node.is_constant:
                return ir.Value(name=name)
        array = constant_value(node)
        return ir.Value(
            name=name,
            type=ir.TensorType(ir.DataType.from_numpy(np.dtype(node.dtype))),
            shape=self._ir_shape(node.shape),
            const_value=None if array is None else ir.Tensor(array),
        )

    def _ir_shape(self, shape: Sequence["Size | None"] | None) -> Any:
        if shape is None:
            return None
        return ir.Shape(
            [
                self._names.setdefault(side, f"size{len(self._names)}")
                if isinstance(side, sizes.Expr)
                else side
                for side in shape
            ]
        )

    def _shape(self, value: Any) -> list["Size | None"] | None:
        if value.shape is None:
            return None
        meanings = {name: size for size, name in self._names.items()}
        return [
            (side if side >= 0 else None) if isinstance(side, int) else _parse(side.value, meanings)
            for side in value.shape
        ]

    def _contradicted(self, step: Step, known: Mapping[str, Node]) -> list[str]:
        """The outputs to which ONNX Runtime gives another shape or type, on made-up inputs."""
        nodes = self._values.nodes
        if not known or step.source.domain or subgraphs(step.source):
            return []
        if not all(name in nodes and nodes[name].dtype in STORABLE for name in step.inputs):
            return []
        fed = {name: nodes[name] for name in step.inputs if constant_value(nodes[name]) is None}
        elements = [size for node in fed.values() for size in self._elements(node)]
        sides = [side for node in (*fed.values(), *known.values()) for side in node.shape]
        symbols = sizes.symbols_of(*sides, *elements)
        for least in _TRIAL_SIZES if symbols else _TRIAL_SIZES[:1]:
            at = {name: least + 3 * order for order, name in enumerate(symbols)}
            shapes = {name: _evaluated(node.shape, at) for name, node in fed.items()}
            if symbols and min(_evaluated(sides, at), default=1) < 1:
                continue
            if sum(map(math.prod, shapes.values())) > _TRIAL_ELEMENTS:
                break
            feed = {
                name: np.resize(_evaluated(self._elements(node), at) or 1, shapes[name])
                for name, node in fed.items()
            }
            feed = {name: array.astype(fed[name].dtype) for name, array in feed.items()}
            if (arrays := _run(step, self._values, feed)) is None:
                break
            results = dict(zip(step.outputs, arrays, strict=True))
            return [
                name
                for name, node in known.items()
                if _dtype(results[name]) != node.dtype
                or results[name].shape != _evaluated(node.shape, at)
            ]
        return []

    def _elements(self, node: Node) -> list[Size]:
        elements = list(self._context.elements.get(node, np.zeros(0)).flat)
        return elements if all(isinstance(size, int | sizes.Expr) for size in elements) else []


def _evaluated(shape: Sequence[Size], at: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(side, at) for side in shape)


def _parse(text: str | None, meanings: Mapping[str, Size]) -> "Size | None":
    """A dimension as SymPy writes it. None if it has a name that is not one of our sizes."""

    def whole(tree: ast.expr) -> Size:
        top, bottom = fraction(tree)
        if (quotient := sizes.exact_quotient(top, bottom)) is None:
            raise ValueError("it is not whole")
        return quotient

    def fraction(tree: ast.expr) -> tuple[Size, Size]:
        match tree:
            case ast.Constant(int(value)):
                return value, 1
            case ast.Name(name):
                return meanings[name], 1
            case ast.UnaryOp(ast.USub(), operand):
                top, bottom = fraction(operand)
                return -top, bottom
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power > 0:
                return sizes.product([whole(left)] * power), 1
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
                (a, b), (c, d) = fraction(left), fraction(right)
                if isinstance(op, ast.Add | ast.Sub):
                    return a * d + (c if isinstance(op, ast.Add) else -c) * b, b * d
                return (a * c, b * d) if isinstance(op, ast.Mult) else (a * d, b * c)
            case ast.Call(ast.Name("floor" | "ceiling" as name), [operand]):
                top, bottom = fraction(operand)
                return top // bottom if name == "floor" else sizes.ceil_div(top, bottom), 1
            case ast.Call(ast.Name("Min" | "Max" as name), operands):
                choose = sizes.minimum if name == "Min" else sizes.maximum
                return functools.reduce(choose, map(whole, operands)), 1
            case ast.Call(ast.Name("Mod"), [left, right]):
                return whole(left) % whole(right), 1
        raise ValueError("it is no size")

    with contextlib.suppress(KeyError, SyntaxError, ValueError):
        return whole(ast.parse(text or "", mode="eval").body)
    return None
