"""An input or an output, described as `onnxruntime.InferenceSession` does it."""

from dataclasses import dataclass

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    shape: list[int | str | None]
    type: str
    """As in `tensor(float)`."""


def onnx_type(dtype: str) -> str:
    return f"tensor({_ONNX_NAMES.get(dtype, dtype)})"
