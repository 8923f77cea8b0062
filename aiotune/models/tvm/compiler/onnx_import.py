"""Reads an ONNX file into Relax, and names whatever is wrong with it."""

import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
import onnx_ir
import tvm
from tvm import relax, topi
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.onnx.onnx_frontend import MultiInputBase

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.excerpt import shorten
from aiotune.models.importers.float16 import widen
from aiotune.models.importers.source import load_file
from aiotune.models.tvm.compiler.onnx_fold import fold
from aiotune.models.types import Tensor

# TVM reads some older operators by their newer meaning, so ONNX's own converter goes first.
_OLDEST_OPSET = 13


def import_onnx(path: str, shapes: Mapping[str, list[int]]) -> tuple[Any, list[Tensor], list[str]]:
    """The module, its inputs, and the names of its outputs."""
    model = _read(path)
    inputs = _inputs(model.graph, shapes)
    outputs = [output.name for output in model.graph.output]
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if versions and versions[0] < _OLDEST_OPSET:
        with contextlib.suppress(Exception):  # TVM may manage what the converter cannot.
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    if any(tensor.dtype == "float16" for tensor in inputs) or _has_half_weights(model.graph):
        model = _widened(model)
    with contextlib.suppress(InputError):
        return _convert(model, inputs), inputs, outputs
    fold(model, inputs)
    return _convert(model, inputs), inputs, outputs


def _convert(model: Any, inputs: list[Tensor]) -> Any:
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), _operators_kept_whole():
            return from_onnx(model, {tensor.name: list(tensor.shape) for tensor in inputs})
    except Exception as error:
        reason = shorten(str(error).strip(), 600) or type(error).__name__
        if type(error).__name__ == "OpNotImplemented" and "frontend ONNX: " in reason:
            names = ", ".join(sorted(reason.rpartition(": ")[2].split(", ")))
            raise InputError(f"it has operators that TVM does not support: {names}.") from None
        operator = re.search(r"Error converting operator (\w+)", printed.getvalue())
        what = f"its {operator[1]} operator" if operator else "it"
        raise InputError(f"TVM cannot convert {what}: {reason}") from None


@contextlib.contextmanager
def _operators_kept_whole() -> Iterator[None]:
    """TVM's importer writes Clip and Pad straight into TIR, and stacks the operands of Max, Min and
    Sum. Neither could then be fused."""
    emit_te, stacking = relax.BlockBuilder.emit_te, vars(MultiInputBase)["_impl_v1"]

    def combine(kind: Any, builder: Any, inputs: Any, *rest: Any) -> Any:
        computed = [operand for operand in inputs if not isinstance(operand, tvm.ir.GenericConst)]
        if kind.binary_op and computed and all(map(_is_float, computed)):
            return kind._impl_dynamic(builder, inputs)
        return stacking.__func__(kind, builder, inputs, *rest)

    def emit(builder: Any, function: Any, *given: Any, **named: Any) -> Any:
        if function in (topi.maximum, topi.minimum) and isinstance(given[1], tvm.ir.Expr):
            return builder.emit(getattr(relax.op, function.__name__)(*given))
        if function is topi.nn.pad and len(given) == 4 and not named:
            data, before, after, value = given
            amounts = [amount for pair in zip(before, after, strict=True) for amount in pair]
            amounts = [getattr(amount, "value", amount) for amount in amounts]
            plain = all(type(amount) is int and amount >= 0 for amount in amounts)
            if plain and isinstance(value, int | float) and str(data.ty.dtype) == "float32":
                return builder.emit(relax.op.nn.pad(data, amounts, pad_value=float(value)))
        return emit_te(builder, function, *given, **named)

    relax.BlockBuilder.emit_te, MultiInputBase._impl_v1 = emit, classmethod(combine)
    try:
        yield
    finally:
        relax.BlockBuilder.emit_te, MultiInputBase._impl_v1 = emit_te, stacking


def _is_float(value: Any) -> bool:
    return isinstance(value.ty, relax.TensorType) and str(value.ty.dtype) == "float32"


def _read(path: str) -> Any:
    """The model with all of its weights inside it."""
    source = load_file(path)
    model = onnx.ModelProto.FromString(source.model)
    for tensor in model.graph.initializer:
        if tensor.name in source.weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(source.weights[tensor.name], tensor.name))
    return model


def _widened(model: Any) -> Any:
    """TVM would sum in float16."""
    editable = onnx_ir.from_proto(model)
    widen(editable)
    editable.graph.sort()
    return onnx_ir.to_proto(editable)


def _has_half_weights(graph: Any) -> bool:
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)


def _inputs(graph: Any, shapes: Mapping[str, list[int]]) -> list[Tensor]:
    weights = {tensor.name for tensor in graph.initializer}
    declared = {
        value.name: value.type.tensor_type for value in graph.input if value.name not in weights
    }
    for name in shapes.keys() - declared.keys():
        raise InputError(
            f"it has no input {name!r}.{did_you_mean(name, declared)} "
            f"Its inputs are: {', '.join(declared)}."
        )
    inputs, open_sides = [], {}
    for name, kind in declared.items():
        if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            raise InputError(f"its input {name!r} is not a tensor of numbers.")
        sides: list[Any] = [
            side.dim_value if side.dim_value > 0 else side.dim_param or "?"
            for side in kind.shape.dim
        ]
        if name in shapes:
            if kind.HasField("shape") and not _fits(shapes[name], sides):
                raise InputError(
                    f"the shape {shapes[name]} does not fit its input {name!r}, {_show(sides)}."
                )
            sides = shapes[name]
        elif not kind.HasField("shape"):
            sides = ["?"]
        open_sides[name] = sides
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        inputs.append(Tensor(name, tuple(sides), dtype))
    _require_fixed(open_sides)
    return inputs


def _fits(shape: list[int], sides: list[int | str]) -> bool:
    pairs = zip(shape, sides, strict=False)
    return len(shape) == len(sides) and all(isinstance(b, str) or a == b for a, b in pairs)


def _require_fixed(shapes: Mapping[str, list[int | str]]) -> None:
    symbolic = [name for name, sides in shapes.items() if str in map(type, sides)]
    if not symbolic:
        return

    def guess(sides: list[int | str]) -> list[int | str]:
        usual = 224 if len(sides) == 4 else 128
        return [
            side if isinstance(side, int) else usual if at else 1 for at, side in enumerate(sides)
        ]

    listing = ", ".join(f"{name} {_show(shapes[name])}" for name in symbolic)
    example = " ".join(f"{name}:{_show(guess(sides))}" for name, sides in shapes.items())
    raise InputError(
        f"its inputs have symbolic dimensions: {listing}. TVM's own kernels need fixed sizes, "
        f'so give yours, as in: --input-shapes "{example}" (in Python, input_shapes=).'
    )


def _show(sides: list[int | str]) -> str:
    return f"[{','.join(map(str, sides))}]"
