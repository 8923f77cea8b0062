"""The nodes of an ONNX graph as the translation records them, and models made of a few of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from aiotune.models.graph.nodes import Node
from aiotune.models.importers.inputs import OBJECT
from aiotune.models.importers.reader import constant_value
from aiotune.models.importers.source import Source, initializer

_LEAST_IR_VERSION = 4
"""From this one on, an initializer need not be an input."""


@dataclass(eq=False)
class Step:
    source: Any
    """The `onnx_ir.Node`."""
    declined: str | None = None
    """Why it runs in ONNX Runtime, if it does."""
    inputs: list[str] = field(init=False)
    """With the values that its subgraphs capture."""
    outputs: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = list(dict.fromkeys(_needed(self.source)))
        self.outputs = [value.name for value in self.source.outputs if value.name]

    def __str__(self) -> str:
        return f"{self.source.op_type} {self.source.name or self.outputs[0]}"


def subgraphs(node: Any) -> list[Any]:
    attributes = node.attributes.values()
    return [attribute.value for attribute in attributes if attribute.type == ir.AttributeType.GRAPH]


def _needed(node: Any) -> list[str]:
    names = [value.name for value in node.inputs if value is not None and value.name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.inputs, *graph.initializers.values())}
        own.update(value.name for inner in graph for value in inner.outputs)
        used = [name for inner in graph for name in _needed(inner)]
        used += [value.name for value in graph.outputs]
        names += [name for name in used if name not in own]
    return names


def live_steps(steps: Sequence[Step], outputs: Iterable[str]) -> tuple[list[Step], set[str]]:
    """Those that the outputs need, and the names of all values that are needed."""
    needed, live = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            live.append(step)
            needed.update(step.inputs)
    return live[::-1], needed


@dataclass
class Values:
    """What is known of a model's values, by name."""

    model: Any
    """The `onnx_ir.Model`."""
    nodes: dict[str, Node] = field(default_factory=dict)
    hidden: dict[str, Any] = field(default_factory=dict)
    """`onnx_ir.Value`s for the rest, which only ONNX Runtime can hold."""

    def extract(self, steps: Sequence[Step], outputs: Sequence[str]) -> tuple[Source, list[str]]:
        """A model of these steps alone, and the names of its inputs."""
        graph, weights = onnx.GraphProto(name="piece"), dict[str, NDArray[Any]]()
        made = {name for step in steps for name in step.outputs}
        needed = dict.fromkeys(name for step in steps for name in step.inputs if name not in made)
        for name in needed:
            node = self.nodes.get(name)
            if node is None:
                graph.initializer.append(ir.to_proto(self.hidden[name].const_value))
                graph.initializer[-1].name = name
            elif (array := constant_value(node)) is not None:
                graph.initializer.append(initializer(name, array, weights))
            elif node.dtype == OBJECT:
                graph.input.append(ir.to_proto(self.hidden[name]))
            else:
                graph.input.append(_declaration(name, node))
        graph.node.extend(ir.to_proto(step.source) for step in steps)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        model = onnx.helper.make_model(
            graph,
            ir_version=max(self.model.ir_version, _LEAST_IR_VERSION),
            opset_imports=_opsets(self.model.opset_imports),
        )
        return Source(model.SerializeToString(), weights), [value.name for value in graph.input]


def _declaration(name: str, node: Node) -> Any:
    data_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype))
    sides = [side if isinstance(side, int) else str(side) for side in node.shape]
    return onnx.helper.make_tensor_value_info(name, data_type, sides)


def _opsets(versions: Mapping[str, int]) -> list[Any]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in versions.items()]
