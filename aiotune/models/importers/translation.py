"""Goes through an ONNX graph in order, and gives each operator to its reader."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from aiotune.core.errors import InputError
from aiotune.models.graph import sizes
from aiotune.models.graph.nodes import Node, constant
from aiotune.models.importers import (
    attention,
    contrib,
    elementwise,
    indexing,
    inference,
    nbits,
    products,
    quantised,
    reductions,
    resize,
    rotary,
    scatter,
    size_tensors,
    views,
    windows,
)
from aiotune.models.importers.inputs import OBJECT
from aiotune.models.importers.reader import (
    READERS,
    STORABLE,
    Context,
    Decline,
    Operator,
    Reader,
    constant_value,
    is_fixed,
)
from aiotune.models.importers.steps import Step, Values, live_steps

READER_MODULES = (
    attention,
    contrib,
    elementwise,
    indexing,
    nbits,
    products,
    quantised,
    reductions,
    resize,
    rotary,
    scatter,
    views,
    windows,
)
"""Importing them registers their readers."""
UNKNOWN_INPUT = "the shape of an input is not known"
_LARGEST_FOLD = 1 << 22
"""In elements. A larger constant is made only from constants that are as large."""
_LARGEST_COPY = 4096
_MISFITS = (Decline, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
"""A malformed operator raises any of these in its reader. ONNX Runtime then says what is wrong."""


class Translation:
    """`steps` are the operators that were read or declined, and `values` what they give."""

    def __init__(self, model: Any, inputs: Mapping[str, Node]) -> None:
        self.context = Context(dict(model.opset_imports))
        self.values = Values(model, dict(inputs))
        self.steps: list[Step] = []
        self._inference = inference.ShapeInference(self.values, self.context)
        self._used: set[str] = set()
        for value in model.graph.inputs:
            if value.name in inputs and inputs[value.name].dtype == OBJECT:
                self.values.hidden[value.name] = value
        self._read_graph(model.graph)

    def _read_graph(self, graph: Any) -> None:
        outputs = [value.name for value in graph.outputs]
        steps, used = live_steps([Step(node) for node in graph], outputs)
        self._used |= used
        for name, value in graph.initializers.items():
            if value.const_value.dtype == ir.DataType.STRING:
                self.values.hidden[name] = value
            elif name in used:
                array = value.const_value.numpy()
                self.values.nodes[name] = constant(array, array.dtype.name)
        for step in steps:
            self._read_step(step)
        self._check_defined(outputs)

    def _check_defined(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.values.nodes and name not in self.values.hidden:
                raise InputError(f"it uses the value {name!r}, which nothing computes.")

    def _read_step(self, step: Step) -> None:
        self._check_defined(step.inputs)
        if self._read_branch(step.source):
            return
        constraints = self.context.constraints
        checkpoint, results = constraints.checkpoint(), None
        reader = READERS.get((step.source.domain, step.source.op_type))
        try:
            results = self._read(step, reader)
        except _MISFITS as error:
            constraints.restore(checkpoint)
            step.declined = str(error) if isinstance(error, Decline) else repr(error)
        may_fold = results is None or reader is None or reader.folds
        should_fold = may_fold and self._should_fold(step, results)
        if should_fold and (folded := inference.fold(step, self.values)):
            results, step.declined = dict(zip(step.outputs, folded, strict=True)), None
        self.steps.append(step)
        if results is None:
            self._inference.infer(step)
            return
        for name, node in results.items():
            if 0 in node.shape and is_fixed(node.shape):
                node = constant(np.zeros(node.shape), node.dtype)
            for side in node.shape:
                if not sizes.at_most(0, side):
                    constraints.assume(side)
            node.name, self.values.nodes[name] = node.name or name, node

    def _read_branch(self, node: Any) -> bool:
        """Read an If whose condition is constant as the branch that it takes."""
        if (node.domain, node.op_type) != ("", "If") or not node.inputs:
            return False
        condition = self.values.nodes.get(node.inputs[0].name)
        if condition is None or not condition.is_constant or condition.detail.size != 1:
            return False
        branch = node.attributes.get("then_branch" if condition.detail else "else_branch")
        if branch is None or len(branch.value.outputs) != len(node.outputs):
            return False
        graph, prefix = branch.value, next(value.name for value in node.outputs if value.name)
        # The branches of different Ifs may use the same names.
        for value in (*graph.initializers.values(), *(v for inner in graph for v in inner.outputs)):
            value.name = value.name and f"{prefix}/{value.name}"
        self._read_graph(graph)
        for result, output in zip(graph.outputs, node.outputs, strict=True):
            if output.name:
                self._read_step(_identity(result.name, output.name))
        return True

    def _read(self, step: Step, reader: Reader | None) -> dict[str, Node]:
        if reader is None:
            raise Decline("it has no reader")
        if not all(name in self.values.nodes for name in step.inputs):
            raise Decline(UNKNOWN_INPUT)
        names = [value.name if value is not None else "" for value in step.source.inputs]
        while names and not names[-1]:
            names.pop()
        inputs = [self._operand(name) if name else None for name in names]
        if reader.dtypes is not None and not (inputs[0] and inputs[0].dtype in reader.dtypes):
            raise Decline(f"it works on {inputs[0] and inputs[0].dtype}")
        if any(node and node.dtype == OBJECT for node in inputs):
            raise Decline("an input is no tensor of numbers")
        op = Operator(step.source, self.context, self._used)
        results = self._evaluate_sizes(op, inputs)
        if results is None:
            results = reader.read(op, *_as_constants(inputs))
        if op.unread:
            raise Decline(f"its attribute {min(op.unread)} is not understood")
        listed = [results] if isinstance(results, Node) else results
        pairs = zip(step.source.outputs, listed, strict=False)
        named = {value.name: node for value, node in pairs if node is not None and value.name}
        if any(name in self._used and name not in named for name in step.outputs):
            raise Decline("one of its outputs is not read")
        return named

    def _operand(self, name: str) -> Node:
        """Each use of a small constant is a node, as in the layers that stored records know."""
        node = self.values.nodes[name]
        is_small = node.is_constant and node.detail.size <= _LARGEST_COPY
        if is_small and node.dtype == "float32" and node not in self.context.notes:
            return constant(node.detail)
        return node

    def _evaluate_sizes(self, op: Operator, inputs: Sequence[Node | None]) -> Any:
        checkpoint = op.constraints.checkpoint()
        try:
            return size_tensors.evaluate(op, inputs)
        except _MISFITS:
            op.constraints.restore(checkpoint)
            return None

    def _should_fold(self, step: Step, results: Mapping[str, Node] | None) -> bool:
        inputs = [self.values.nodes.get(name) for name in step.inputs]
        arrays = [node and constant_value(node) for node in inputs]
        if any(array is None for array in arrays) or inference.is_random(step.source):
            return False
        if results is None:
            return True
        computed = [node for node in results.values() if constant_value(node) is None]
        if not computed or any(node.dtype not in STORABLE for node in computed):
            return False
        stored = sum(node.detail.size for node in inputs if node and node.is_constant)
        return bool(sum(math.prod(node.shape) for node in computed) <= max(_LARGEST_FOLD, stored))


def _identity(source: str, result: str) -> Step:
    return Step(ir.node("Identity", [ir.Value(name=source)], outputs=[ir.Value(name=result)]))


def _as_constants(inputs: Sequence[Node | None]) -> Sequence[Node | None]:
    """Where all are constant, small repeated ones are written out, so that readers fold them."""
    arrays = {node: constant_value(node) for node in inputs if node is not None}
    if any(array is None or array.size > _LARGEST_FOLD for array in arrays.values()):
        return inputs
    return [
        node and (node if node.is_constant else constant(arrays[node], node.dtype))
        for node in inputs
    ]
