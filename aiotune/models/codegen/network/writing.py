"""Writes Relax bindings: calls of layers, and the arrays that those need."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from aiotune.models.layers.layer import Layer
from aiotune.models.layers.strides import Shape, Strided

_EMBEDDED_BYTES = 1 << 15
"""Larger constants are kept out of the code, where they would be compiled and loaded twice."""


@dataclass(frozen=True)
class View:
    """An array, as it lies in a Relax tensor."""

    tensor: Any
    layout: Strided

    def seen_as(self, layout: Strided) -> "View":
        return dataclasses.replace(self, layout=layout)


@dataclass(frozen=True)
class Weights:
    array: NDArray[Any]
    layer: Layer | None = None
    """The layer whose config says how they are packed."""


@dataclass
class Contents:
    """What a rewritten function calls, and what it must be given after its inputs."""

    calls: list[Layer] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    variables: list[Any] = field(default_factory=list)
    """One for each of the weights."""


def function_name(layer: Layer) -> str:
    return f"layer_{layer.digest}"


class Writer:
    def __init__(self, contents: Contents) -> None:
        self.bindings: list[Any] = []
        self._contents = contents
        self._builder = relax.BlockBuilder()
        self._held: dict[object, list[tuple[NDArray[Any], Any]]] = {}

    def emit(self, value: Any, name: Any = None) -> Any:
        value = self._builder.normalize(value)
        name = relax.DataflowVar("lv", value.ty) if name is None else name
        self.bindings.append(relax.VarBinding(name, value))
        return name

    def keep(self, binding: Any) -> None:
        """Write a binding as it was, but for its large constants."""
        call = binding.value
        if isinstance(binding, relax.VarBinding) and isinstance(call, tvm.ir.Call):
            arguments = [
                self.constant(one.value.numpy()) if _is_large(one) else one for one in call.args
            ]
            call = tvm.ir.Call(call.op, arguments, attrs=call.attrs, ty_args=call.ty_args)
            self.emit(call, binding.var)
        else:
            self.bindings.append(binding)

    def constant(self, array: NDArray[Any]) -> Any:
        if array.nbytes <= _EMBEDDED_BYTES:
            return relax.const(np.array(array, order="C"), array.dtype.name)
        return self._outside(Weights(array), relax.TensorType(array.shape, array.dtype.name))

    def call(
        self,
        layer: Layer,
        tensors: list[Any],
        weights: NDArray[Any] | None = None,
        shape: Shape | None = None,
    ) -> Any:
        """`tensors` are the inputs and the extras. The result may take any `shape` that fits."""
        if weights is not None:
            packed = self._outside(Weights(weights, layer), relax.AnyType())
            tensors.insert(len(layer.inputs), packed)
        self._contents.calls.append(layer)
        kind = relax.TensorType(shape or layer.output.shape, "float32")
        return self.emit(relax.call_dps_packed(function_name(layer), tensors, kind))

    def reshaped(self, tensor: Any, shape: Shape) -> Any:
        return tensor if shape_of(tensor) == shape else self.emit(relax.op.reshape(tensor, shape))

    def _outside(self, weights: Weights, kind: Any) -> Any:
        """Weights that are used again, as by the steps of a recurrent network, are held once."""
        array = weights.array
        sample = array.flat[:: array.size // 64 + 1].tobytes()
        alike = self._held.setdefault((weights.layer, array.shape, sample), [])
        for other, variable in alike:
            if np.array_equal(other, array):
                return variable
        alike.append((array, variable := relax.Var("weights", kind)))
        self._contents.weights.append(weights)
        self._contents.variables.append(variable)
        return variable


def shape_of(tensor: Any) -> Shape:
    return tuple(side.value for side in tensor.ty.shape.values)


def fills(view: View) -> bool:
    """Whether it is all of its tensor, in the natural order."""
    return view.layout.is_packed and view.layout.span == math.prod(shape_of(view.tensor))


def _is_large(value: Any) -> bool:
    if not isinstance(value, tvm.ir.GenericConst) or not isinstance(value.ty, relax.TensorType):
        return False
    return str(value.ty.dtype) == "float32" and 4 * math.prod(shape_of(value)) > _EMBEDDED_BYTES
