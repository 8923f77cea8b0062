"""Reads an ONNX file or a `torch.export` program into the graph."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from aiotune.core.errors import InputError
from aiotune.models.graph.nodes import Graph, fallback
from aiotune.models.graph.program import Piece, Port, Requirement
from aiotune.models.graph.quantised import fuse_quantised
from aiotune.models.graph.sizes import symbol
from aiotune.models.importers.float16 import widen
from aiotune.models.importers.inputs import dtype_of, index_bounds, read_inputs
from aiotune.models.importers.partition import Partition
from aiotune.models.importers.source import Source, from_model, load_file
from aiotune.models.importers.translation import UNKNOWN_INPUT, Translation

_HEAVY = ("Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul")


@dataclass
class Imported:
    graph: Graph
    source: Source
    """The model as the user gave it."""
    symbols: dict[str, str]
    """For each open size, what the file calls it."""
    declined: dict[str, str] = field(default_factory=dict)
    """The nodes that have to run in ONNX Runtime, as in "TopK /head/top", each with the reason."""

    @property
    def fallback(self) -> list[str]:
        """The nodes that run in ONNX Runtime: the declined ones, and cheap ones between them."""
        calls = [node for node in self.graph.nodes() if node.op == "fallback"]
        return list(dict.fromkeys(name for call in calls for name in call.detail.nodes))

    @property
    def heavy_fallback(self) -> list[str]:
        """The convolutions and matrix products of known shape that fit no kernel."""
        unfit = [name for name, reason in self.declined.items() if reason != UNKNOWN_INPUT]
        return [name for name in unfit if name.partition(" ")[0] in _HEAVY]

    @property
    def index_bounds(self) -> dict[str, int]:
        return index_bounds(self.graph)

    def session(
        self, extra_outputs: Sequence[str] = (), threads: int = 1, optimise: bool = True
    ) -> Any:
        """The user's model in ONNX Runtime. The inner values that are named follow its outputs."""
        return self.source.session(extra_outputs, threads, optimise)


def read_model(
    path: str | os.PathLike[str],
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    has_mask: bool = False,
) -> Imported:
    """Sizes that `input_shapes` does not fix stay open.

    With `has_mask`, an ONNX model's tokens and their mask have one shape, whatever it is called.
    """
    path, shapes = os.fspath(path), input_shapes or {}
    if path.endswith(".pt2"):
        from aiotune.models.importers.torch_program import read_program

        model = read_program(path, shapes)
        imported = _read_source(from_model(model), shapes)
        imported.graph.requirements[:0] = _range_requirements(model.meta["size_ranges"], imported)
        return imported
    return _read_source(load_file(path), shapes, has_mask=has_mask)


def _range_requirements(
    ranges: Mapping[str, tuple[int, int | None]], imported: Imported
) -> list[Requirement]:
    """A program is right only at the sizes that it was exported for."""
    requirements = []
    for name, text in imported.symbols.items():
        least, most = ranges.get(text, (0, None))
        reason = f"the program was exported for {text} of"
        if least > 0:
            requirements.append(Requirement(least, "<=", symbol(name), f"{reason} {least} or more"))
        if most is not None:
            requirements.append(Requirement(symbol(name), "<=", most, f"{reason} {most} or less"))
    return requirements


def _read_source(
    source: Source, shapes: Mapping[str, Sequence[int]], *, has_mask: bool = False
) -> Imported:
    proto = onnx.ModelProto.FromString(source.model)
    model = _deserialise(proto, source)
    inputs, symbols = read_inputs(model.graph, shapes, has_mask=has_mask)
    outputs = [Port(value.name, dtype_of(value), None) for value in model.graph.outputs]
    try:
        _prepare(model, proto)
        translation = Translation(model, inputs)
        partition = Partition(translation)
        for piece in partition.pieces:
            Source(piece.model, piece.weights).session(optimise=False)
    except InputError as error:
        source.session(optimise=False)  # If the fault is the model's, this gives its reason.
        names = [f"{node.op_type} {node.name or node.output[0]}" for node in proto.graph.node]
        whole = Piece(source.model, dict(source.weights), list(inputs), outputs, names)
        results = {node.name: node for node in fallback(whole, list(inputs.values()))}
        declined = dict.fromkeys(names, str(error))
        return Imported(Graph(inputs, results), source, symbols, declined)
    graph = Graph(inputs, partition.outputs, translation.context.constraints.requirements)
    fuse_quantised(graph, translation.context.weight_scales)
    known = {name for node in proto.graph.node for name in node.output}
    for node in graph.nodes():
        if node.name not in known and node.op not in ("input", "result"):
            node.name = ""
    declined = {str(step): step.declined or "" for step in partition.declined}
    return Imported(graph, source, symbols, declined)


def _deserialise(proto: Any, source: Source) -> Any:
    proto.graph.ClearField("value_info")  # Exporters often get these shapes wrong.
    try:
        model = ir.from_proto(proto)
    except Exception as error:
        source.session(optimise=False)
        raise InputError(f"it is not a valid ONNX model: {error}") from None
    for name, array in source.weights.items():
        model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
    return model


def _prepare(model: Any, proto: Any) -> None:
    """Leave a graph of plain operators in float32, each after its inputs."""
    if proto.graph.sparse_initializer:
        raise InputError("it has sparse weights.")
    try:
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        if model.functions:
            InlinePass()(model)
        widen(model)
        model.graph.sort()
    except Exception as error:
        raise InputError(f"its graph cannot be put in order: {error}") from None
