"""Makes a float16 model compute in float32, as ONNX Runtime does on a CPU.

Sums in float16 would lose all accuracy within a few thousand terms.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen(model: Any) -> None:
    """Inputs and outputs stay float16, and are cast at the edges.

    In a model with no float16 input or weight, a cast to float16 still rounds.
    """
    graph = model.graph
    inputs = [value for value in graph.inputs if _is_half(value) and not value.is_initializer()]
    outputs = [value for value in graph.outputs if _is_half(value) and value not in inputs]
    is_half_model = bool(inputs) or any(map(_is_half, graph.initializers.values()))
    for inner in model.graphs():
        for value in inner.initializers.values():
            if value.const_value.dtype == _HALF:
                value.const_value, value.dtype = _widened(value.const_value), _SINGLE
        for node in list(inner):
            _widen_node(node, rounds=not is_half_model)
        for value in () if inner is graph else (*inner.inputs, *inner.outputs):
            if _is_half(value):
                value.dtype = _SINGLE
    for value in inputs:
        uses, cast = list(value.uses()), _cast(value, _SINGLE, f"{value.name}/float32")
        for user, at in uses:
            user.replace_input_with(at, cast.outputs[0])
        graph.append(cast)
    for value in dict.fromkeys(outputs):
        name, value.dtype = value.name, _SINGLE
        value.name = f"{name}/float32"
        graph.append(cast := _cast(value, _HALF, name))
        for at, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[at] = cast.outputs[0]


def _widen_node(node: Any, *, rounds: bool) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
        elif name in ("to", "dtype", "output_dtype") and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _SINGLE)
            if rounds and node.op_type == "Cast":
                rounding = _cast(node.inputs[0], _HALF, f"{node.outputs[0].name}/float16")
                node.prepend(rounding)
                node.replace_input_with(0, rounding.outputs[0])
    for value in node.outputs:
        if _is_half(value) and not value.is_graph_output():
            value.dtype = _SINGLE


def _is_half(value: Any) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype == _HALF


def _widened(tensor: Any) -> Any:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _cast(value: Any, to: Any, name: str) -> Any:
    output = ir.Value(name=name, type=ir.TensorType(to))
    return ir.node("Cast", [value], {"to": int(to)}, outputs=[output])
