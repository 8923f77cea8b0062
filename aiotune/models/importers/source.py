"""Loads an ONNX file with its large weights set apart, and names whatever is wrong with it."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.models.importers.reader import STORABLE
from aiotune.models.runtime.fallback import import_onnx_runtime

_LARGEST_PROTOBUF = 2 << 30
_LEAST_WEIGHT = 4096
"""In bytes. Smaller initializers stay in the model, where shape inference can read them."""
_FATAL_ONLY = 4
_STORABLE_TYPES = {int(ir.DataType.from_numpy(np.dtype(dtype))): dtype for dtype in STORABLE}


@dataclass(frozen=True)
class Source:
    """An ONNX model of any size."""

    model: bytes
    """A `ModelProto` whose large initializers are marked as external."""
    weights: Mapping[str, NDArray[Any]]
    """Those initializers, by name."""

    def session(
        self, extra_outputs: Sequence[str] = (), threads: int = 1, optimise: bool = True
    ) -> Any:
        """The model in ONNX Runtime. The inner values that are named follow its own outputs."""
        onnxruntime = import_onnx_runtime()
        options, model = onnxruntime.SessionOptions(), self.model
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            if all(array.dtype.itemsize > 1 for array in self.weights.values()):
                # Packing would hold the weights again. Quantised kernels differ without it.
                options.add_session_config_entry("session.disable_prepacking", "1")
        proto = onnx.ModelProto.FromString(model)
        # ONNX Runtime drops an initializer that nothing uses or lists, and then refuses its value.
        kept = _used_names(proto.graph) | {value.name for value in proto.graph.input}
        weights = {name: array for name, array in self.weights.items() if name in kept}
        if extra_outputs:
            inner = {name for node in proto.graph.node for name in node.output}
            inner -= {output.name for output in proto.graph.output}
            for name in dict.fromkeys(extra_outputs):
                if name in inner:
                    proto.graph.output.add(name=name)
            model = proto.SerializeToString()
        arrays = [np.require(array, requirements=["C", "A"]) for array in weights.values()]
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays]
        if values:
            options.add_external_initializers(list(weights), values)
        try:
            session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            reason = shorten(str(error).strip(), 600)
            raise InputError(f"ONNX Runtime cannot run it either: {reason}") from None
        session.weights = values  # It does not keep them alive itself.
        return session


def initializer(name: str, array: NDArray[Any], weights: dict[str, NDArray[Any]]) -> Any:
    """A `TensorProto`. If it is large, it is marked as external and its array joins `weights`."""
    if array.nbytes < _LEAST_WEIGHT or array.dtype.name not in STORABLE:
        return numpy_helper.from_array(array, name)
    weights[name] = array
    data_type = ir.DataType.from_numpy(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=data_type)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights")
    return tensor


def load_file(path: str) -> Source:
    """External weights are mapped, not read."""
    model, weights = _parse(path), {}  # type: ignore[var-annotated]
    read_external = functools.partial(_external_bytes, os.path.dirname(path), {})
    numeric = [tensor for tensor in model.graph.initializer if tensor.data_type in _STORABLE_TYPES]
    others = [
        tensor for tensor in model.graph.initializer if tensor.data_type not in _STORABLE_TYPES
    ]
    for holder in (model.graph, *model.functions):
        others += _inner_tensors(holder)
    for tensor in filter(uses_external_data, others):
        tensor.raw_data = read_external(tensor).tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    for tensor in numeric:
        try:
            if uses_external_data(tensor):
                array = read_external(tensor).view(_STORABLE_TYPES[tensor.data_type])
                array = array.reshape(tuple(tensor.dims))
            else:
                array = numpy_helper.to_array(tensor)
        except ValueError as error:
            raise InputError(f"its weights {tensor.name!r} are damaged: {error}.") from None
        tensor.CopyFrom(initializer(tensor.name, array, weights))
    return Source(model.SerializeToString(), weights)


def from_model(model: Any) -> Source:
    """The same for an `onnx_ir.Model`, whose initializers it takes away."""
    weights: dict[str, NDArray[Any]] = {}
    for name, value in model.graph.initializers.items():
        tensor = initializer(name, value.const_value.numpy(), weights)
        value.const_value = ir.serde.deserialize_tensor(tensor)
    return Source(ir.to_proto(model).SerializeToString(), weights)


def _parse(path: str) -> Any:
    model = onnx.ModelProto()
    try:
        if os.path.getsize(path) > _LARGEST_PROTOBUF:
            raise InputError("it is not an ONNX file, which holds at most 2 GB.")
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}.") from None
    if content.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, not the ONNX model. Run `git lfs pull`.")
    with contextlib.suppress(DecodeError):
        model.ParseFromString(content)
        if model.graph.output and model.opset_import:
            return model
    raise InputError("it is not an ONNX model, or it is cut short.")


def _used_names(graph: Any) -> set[str]:
    """The values that a graph or its subgraphs read or give."""
    names = {value.name for value in graph.output}
    for node in graph.node:
        names.update(node.input, *(_used_names(a.g) for a in node.attribute if a.HasField("g")))
    return names


def _inner_tensors(graph: Any) -> Iterator[Any]:
    """All that the nodes of a graph or a function hold, at any depth."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from attribute.g.initializer
                yield from _inner_tensors(attribute.g)


def _external_bytes(folder: str, mapped: dict[str, NDArray[Any]], tensor: Any) -> NDArray[Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = os.path.normpath(entries.get("location", ""))
    problem = "its external weights cannot be read"
    # Only the text is judged, as Hugging Face's cache holds weights behind links that lead out.
    if os.path.isabs(location) or location.split(os.sep)[0] == os.pardir:
        raise InputError(f"{problem}: {location!r} is outside the model's folder.")
    file = os.path.join(folder, location)
    if not os.path.exists(file):
        raise InputError(f"its external weights are missing: there is no file {file}.")
    try:
        if not os.path.isfile(file):
            raise ValueError(f"{file} is not a file")
        if file not in mapped:
            is_empty = not os.path.getsize(file)
            mapped[file] = np.zeros(0, "u1") if is_empty else np.asarray(np.memmap(file, "u1", "r"))
        start = int(entries.get("offset", 0))
        length = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
        if not 0 <= start <= start + length <= mapped[file].size:
            raise ValueError(f"{file} is cut short")
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{problem}: {error}.") from None
    return mapped[file][start : start + length]
