"""Reads a saved `torch.export` program into Relax."""

from collections.abc import Mapping
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.models.importers.torch_file import load_program
from aiotune.models.types import Tensor


def import_torch(path: str, shapes: Mapping[str, list[int]]) -> tuple[Any, list[Tensor], list[str]]:
    """The module, its inputs, and the names of its outputs."""
    program = load_program(path)
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    if shapes:
        raise InputError("its shapes were fixed when it was exported, so give no input shapes.")
    signature = program.graph_signature
    nodes = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs = []
    for name in signature.user_inputs:
        value = nodes.get(name)
        if not isinstance(value, torch.Tensor) or any(type(n) is not int for n in value.shape):
            raise InputError(
                f"its input {name!r} is not a tensor of fixed shape. Export it again with tensors "
                "alone, and no dynamic_shapes."
            )
        inputs.append(Tensor(name, tuple(value.shape), str(value.dtype).removeprefix("torch.")))
    try:
        return from_exported_program(program), inputs, list(map(str, signature.user_outputs))
    except Exception as error:
        raise InputError(f"TVM cannot convert it: {shorten(str(error).strip(), 1000)}") from None
