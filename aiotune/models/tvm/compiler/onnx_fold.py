"""Works out the parts of an ONNX graph that depend on shapes and constants alone.

Exporters compute a Pad's amounts or a Reshape's sides with a dozen small operators, and TVM's
importer needs those as constants.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from aiotune.models.types import Tensor

_MAX_ELEMENTS = 1 << 20


def fold(model: Any, inputs: Sequence[Tensor]) -> None:
    graph = model.graph
    folder = _Folder(model, inputs)
    kept = [node for node in graph.node if not folder.take(node)]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(kept)
    graph.initializer.extend(folder.made)


class _Folder:
    def __init__(self, model: Any, inputs: Sequence[Tensor]) -> None:
        self._opsets = model.opset_import
        self._versions = {
            opset.domain.replace("ai.onnx", ""): opset.version for opset in self._opsets
        }
        self._outputs = {value.name for value in model.graph.output}
        self._types: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self.made: list[Any] = []
        for given in inputs:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype))
            self._types[given.name] = helper.make_tensor_type_proto(element, given.shape)
        for tensor in model.graph.initializer:
            self._note(tensor)

    def take(self, node: Any) -> bool:
        """Whether the node has become constants."""
        given = [name for name in node.input if name]
        # What ONNX cannot work out is left for TVM.
        with contextlib.suppress(Exception):
            self._types |= onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._versions[node.domain], node.domain),
                node,
                {name: self._types[name] for name in given},
                {name: self._values[name] for name in given if name in self._values},
                self._opsets,
            )
            if arrays := self._evaluate(node, given):
                tensors = [*map(numpy_helper.from_array, map(np.asarray, arrays), node.output)]
                for tensor in tensors:
                    self._note(tensor)
                self.made += tensors
                return True
        return False

    def _evaluate(self, node: Any, given: Sequence[str]) -> Any:
        has_graph = any(attribute.HasField("g") for attribute in node.attribute)
        if has_graph or node.op_type.startswith("Random") or self._outputs & {*node.output}:
            return None
        if node.op_type in ("Shape", "Size"):
            sides = self._sides(given[0])
            feed = None if sides is None else {given[0]: np.broadcast_to(np.int8(0), sides)}
        elif all(name in self._values for name in given):
            feed = {name: numpy_helper.to_array(self._values[name]) for name in given}
        else:
            return None
        sizes = (math.prod(self._sides(name) or ()) for name in node.output)
        if feed is None or max(sizes) > _MAX_ELEMENTS:
            return None
        names = [
            [helper.make_empty_tensor_value_info(n) for n in group] for group in (feed, node.output)
        ]
        alone = helper.make_graph([node], "alone", *names)
        return ReferenceEvaluator(alone, opsets=self._versions).run(None, feed)

    def _sides(self, name: str) -> list[int] | None:
        kind = self._types[name].tensor_type
        known = kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim)
        return [dim.dim_value for dim in kind.shape.dim] if known else None

    def _note(self, tensor: Any) -> None:
        self._types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= _MAX_ELEMENTS:
            self._values[tensor.name] = tensor
