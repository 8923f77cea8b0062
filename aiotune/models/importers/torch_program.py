"""Reads a saved `torch.export` program as an ONNX model, through PyTorch's own exporter."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.models.importers.torch_file import is_constant, load_program, user_arguments

_LEAST_TRACED_SIZE = 2
"""PyTorch traces as if no dynamic size were 0 or 1, and yet runs its programs at those sizes."""


def read_program(path: str | Path, input_shapes: Mapping[str, Sequence[int]]) -> ir.Model:
    """Dynamic sides stay open. `meta["size_ranges"]` has the least and the most of each."""
    program = load_program(path)
    signature = program.graph_signature
    inputs = _tensor_inputs(program)
    if input_shapes and all(type(side) is int for x in inputs.values() for side in x.shape):
        raise InputError("its shapes were fixed when it was exported, so give no input shapes.")
    outputs = [
        result.name for result in user_arguments(signature.output_specs) if not is_constant(result)
    ]
    _unify_clamp_bounds(program)
    model = _convert(program)
    _name_ports(model.graph, list(inputs), outputs)
    model.meta["size_ranges"] = _name_open_sides(model.graph, inputs, program.range_constraints)
    return model


def _tensor_inputs(program: Any) -> dict[str, Any]:
    import torch

    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    arguments = user_arguments(program.graph_signature.input_specs)
    inputs = {item.name: values[item.name] for item in arguments if not is_constant(item)}
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"its input {name!r} is not a tensor. Export it again with tensors alone."
            )
    return inputs


def _unify_clamp_bounds(program: Any) -> None:
    """The exporter fails on `clamp(0, 0.5)`, as it promotes only the bound that is an int."""
    for node in program.graph.nodes:
        is_clamp = str(node.target).startswith(("aten.clamp.", "aten.clamp_.", "aten.clip"))
        if is_clamp and {*map(type, node.args[1:])} == {int, float}:
            node.args = (node.args[0], *map(float, node.args[1:]))
            program.graph_module.recompile()


def _convert(program: Any) -> ir.Model:
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about PyTorch's own code.
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = shorten(str(cause).strip(), 1000)
        raise InputError(f"PyTorch cannot convert it to ONNX: {reason}") from None
    assert converted is not None
    # Only the converted program, which has no operations in place, lists what it changes.
    _refuse_state(converted.exported_program)
    model: ir.Model = converted.model
    return model


def _refuse_state(program: Any) -> None:
    for spec in program.graph_signature.output_specs:
        kind, _, effect = spec.kind.name.lower().removeprefix("user_").partition("_")
        if effect != "mutation":
            continue
        if kind == "input":
            advice = "Change a copy of it, and return that."
        elif spec.target.endswith(("running_mean", "running_var", "num_batches_tracked")):
            advice = "Call `.eval()` on the module before exporting it."
        else:
            advice = "Take the state as an input, and return the new state as an output."
        raise InputError(
            f"it changes its {kind} {spec.target!r} in place, and a library changes nothing but "
            f"its outputs. {advice}"
        )


def _name_ports(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Give them the names in the program's signature, which converting changes."""
    names = list(inputs)
    for name in outputs:
        while name in names:  # A tensor may be returned twice, or be an input.
            name += "_"
        names.append(name)
    for at, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:at]:
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[at] = copy.outputs[0]
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    # The pass keeps the names of inputs and outputs, and renames the values that clash with them.
    NameFixPass()(ir.Model(graph, ir_version=10))


def _name_open_sides(
    graph: ir.Graph, inputs: Mapping[str, Any], ranges: Mapping[Any, Any]
) -> dict[str, tuple[int, int | None]]:
    """Name each after its first use, as a program keeps only names such as `s77`."""
    names: dict[Any, str] = {}
    for value, (name, tensor) in zip(graph.inputs, inputs.items(), strict=True):
        value.shape = ir.Shape(
            side if type(side) is int else names.setdefault(side.node.expr, f"{name}_dim{axis}")
            for axis, side in enumerate(tensor.shape)
        )
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape(side if type(side) is int else None for side in value.shape)
    return {
        name: (
            int(bounds.lower) if bounds.lower > _LEAST_TRACED_SIZE else 0,
            int(bounds.upper) if bounds.upper.is_Integer else None,
        )
        for size, name in names.items()
        if (bounds := ranges.get(size)) is not None
    }
