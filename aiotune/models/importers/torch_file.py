"""Saves, loads and runs `torch.export` programs, with flat lists of inputs and outputs.

A program names the classes that its tensors came in, such as transformers' outputs and caches.
PyTorch loads it only in a process that has registered each of them. A library takes and returns
plain arrays, so those classes are dropped.
"""

import io
import json
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.imports import install_command


def save_program(program: Any, path: Path) -> None:
    try:
        _import_torch().export.save(_flattened(program), path)
    except Exception as error:
        reason = shorten(str(error).strip(), 1000)
        raise InputError(f"PyTorch cannot save the program: {reason}") from None


def load_program(path: str | Path) -> Any:
    torch = _import_torch()
    from torch._export.serde import serialize
    from torch.utils import _pytree as pytree

    def load_structure(text: str) -> Any:
        return pytree.tree_structure(_as_tuples(json.loads(text)[1]))

    def load_tensors(saved: Any) -> Any:
        """The example inputs are pickled. Those that need a class of the user's are left out."""
        if not isinstance(saved, bytes) or not saved:
            return saved or {}
        try:
            return torch.load(io.BytesIO(saved), weights_only=True)
        except pickle.UnpicklingError:
            return None

    try:
        with mock.patch.multiple(
            serialize, treespec_loads=load_structure, deserialize_torch_artifact=load_tensors
        ):
            return _flattened(torch.export.load(path))
    except Exception as error:
        raise InputError(f"it is not a torch.export program, or is cut short: {error}") from None


class TorchReference:
    """Runs a saved program in PyTorch, on the inputs that its library takes."""

    def __init__(self, path: str | Path) -> None:
        program = load_program(path)
        self._arguments = user_arguments(program.graph_signature.input_specs)
        self._results = user_arguments(program.graph_signature.output_specs)
        self._module = program.module()
        self.example_feed: dict[str, NDArray[Any]] | None = None
        """The inputs that it was exported with, if they were saved."""
        if program.example_inputs is not None:
            examples = zip(self._arguments, program.example_inputs[0], strict=True)
            self.example_feed = {
                argument.name: _as_array(value)
                for argument, value in examples
                if not is_constant(argument)
            }

    def run(self, feed: Mapping[str, Any]) -> list[NDArray[Any]]:
        torch = _import_torch()
        values = [
            argument.value if is_constant(argument) else torch.tensor(feed[argument.name])
            for argument in self._arguments
        ]
        with torch.no_grad():
            results = zip(self._results, self._module(*values), strict=True)
        return [_as_array(value) for result, value in results if not is_constant(result)]


def user_arguments(specs: Iterable[Any]) -> list[Any]:
    """Of a signature's inputs or outputs, those that a caller sees."""
    return [spec.arg for spec in specs if spec.kind.name in ("USER_INPUT", "USER_OUTPUT")]


def is_constant(argument: Any) -> bool:
    """Whether it is a value such as None or True, which was fixed when the program was exported."""
    return type(argument).__name__ == "ConstantArgument"


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise InputError(f"reading it needs PyTorch. Run: {install_command('torch')}") from None
    return torch


def _as_array(value: Any) -> NDArray[Any]:
    torch = _import_torch()
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return np.asarray((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True))


def _as_tuples(saved: Mapping[str, Any]) -> Any:
    """Nested tuples with the leaves of a saved structure."""
    return 0 if saved["type"] is None else tuple(map(_as_tuples, saved["children_spec"]))


def _flattened(program: Any) -> Any:
    """The same graph and weights, called with positional tensors and returning a tuple."""
    from torch import export
    from torch.utils import _pytree as pytree

    graph_signature = program.graph_signature
    inputs = [argument.name for argument in user_arguments(graph_signature.input_specs)]
    outputs = len(user_arguments(graph_signature.output_specs))
    signature = export.ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.tree_structure(((0,) * len(inputs), {})),
        out_spec=pytree.tree_structure((0,) * outputs),
        forward_arg_names=inputs,
    )
    return export.ExportedProgram(
        root=program.graph_module,
        graph=program.graph,
        graph_signature=graph_signature,
        state_dict=program.state_dict,
        range_constraints=program.range_constraints,
        module_call_graph=[export.ModuleCallEntry("", signature)],
        example_inputs=_flat_examples(program),
        constants=program.constants,
        verifiers=program.verifiers,
    )


def _flat_examples(program: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """None if some are inside an object that this process cannot take apart."""
    from torch import Tensor
    from torch.utils import _pytree as pytree

    arguments = user_arguments(program.graph_signature.input_specs)
    leaves = pytree.tree_leaves(program.example_inputs or ())
    if len(leaves) == len(arguments) and all(
        is_constant(argument) != isinstance(leaf, Tensor)
        for argument, leaf in zip(arguments, leaves, strict=True)
    ):
        return tuple(leaves), {}
    return None
