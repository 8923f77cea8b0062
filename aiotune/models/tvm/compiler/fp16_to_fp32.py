"""Computes a float16 ONNX graph in float32, as ONNX Runtime does on a CPU.

TVM would sum in float16, which loses all accuracy within a few thousand terms.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT


def widen(graph: Any) -> None:
    """Inputs and outputs stay float16, and are cast at the edges."""
    weights = {tensor.name for tensor in graph.initializer}
    _widen_inside(graph)
    for value in graph.input:
        if value.name in weights and _is_half(value):
            value.type.tensor_type.elem_type = _SINGLE
    inputs = [value.name for value in graph.input if _is_half(value)]
    outputs = [value.name for value in graph.output if _is_half(value) and value.name not in inputs]
    inner = {name: f"{name}/float32" for name in inputs + outputs}
    _rename(graph, inner)
    for name in inputs:
        graph.node.insert(0, helper.make_node("Cast", [name], [inner[name]], to=_SINGLE))
    for name in dict.fromkeys(outputs):
        graph.node.append(helper.make_node("Cast", [inner[name]], [name], to=_HALF))


def _widen_inside(graph: Any) -> None:
    del graph.value_info[:]
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [
        *graph.initializer,
        *(attribute.t for attribute in attributes if attribute.HasField("t")),
    ]:
        if tensor.data_type == _HALF:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == _HALF:
            attribute.i = _SINGLE
        elif attribute.HasField("g"):
            _widen_inside(attribute.g)


def _rename(graph: Any, names: dict[str, str]) -> None:
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _is_half(value: Any) -> bool:
    return bool(value.type.tensor_type.elem_type == _HALF)
