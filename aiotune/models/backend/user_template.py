"""A user's `Template` as a kernel: its TE computation, the layer's epilogue, and its schedule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiotune.core.jsonvalue import Config
from aiotune.models.backend import functions
from aiotune.models.backend.tir_kernel import kernel_ir
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, Layer
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.user_template import UserAlgorithm

te, tirx = tvm.te, tvm.tirx


def template_ir(algorithm: UserAlgorithm, config: Config, spec: dict[str, Any]) -> str:
    return kernel_ir(_scheduled_function(algorithm, config), spec)


def _scheduled_function(algorithm: UserAlgorithm, config: Config) -> Any:
    layer, template = algorithm.layer, algorithm.template
    inputs, extras = (
        [te.placeholder((view.span,), name=f"{role}{at}_flat") for at, view in enumerate(layouts)]
        for role, layouts in (("input", layer.inputs), ("extra", layer.extras))
    )
    views = [
        te.compute(layout.shape, _reader(flat, layout), f"input{at}")
        for at, (flat, layout) in enumerate(zip(inputs, layer.inputs, strict=True))
    ]
    weights = []
    if layer.weights is not None:
        shape = np.shape(algorithm.pack(config, np.zeros(layer.weights, np.float32)))
        weights.append(te.placeholder(shape, name="weights"))
    result = template.compute(layer, config, *views, *weights)
    if not isinstance(result, te.Tensor) or tuple(map(int, result.shape)) != layer.shape:
        raise ValueError(f"compute must return a TE tensor of shape {layer.shape}, not {result!r}")
    order = range(len(layer.shape)) if layer.output.is_packed else layer.output.order

    def finish(*stored: Any) -> Any:
        index = [stored[order.index(axis)] for axis in range(len(stored))]
        return _epilogue(layer, result, extras, index)

    output = te.compute([layer.shape[axis] for axis in order], finish, "epilogue")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([*inputs, *weights, *extras, output]))
    for view in views:
        schedule.compute_inline(schedule.get_sblock(view.op.name))
    template.schedule(layer, config, schedule)
    return schedule.mod["main"]


def _reader(flat: Any, layout: Strided) -> Callable[..., Any]:
    def read(*index: Any) -> Any:
        steps = (at * stride for at, stride in zip(index, layout.strides, strict=True))
        return flat[sum(steps, layout.offset)]

    return read


def _epilogue(layer: Layer, result: Any, extras: Sequence[Any], index: Sequence[Any]) -> Any:
    values: list[Any] = []
    for step in layer.epilogue:
        if step.op == RESULT:
            value = result(*index).astype("float32")
        elif step.op == EXTRA:
            which = int(step.detail)
            value = _reader(extras[which], layer.extras[which])(*index).asobject()
        elif step.op == CONSTANT:
            value = _float(float(step.detail))
        else:
            value = _OPERATIONS[step.op](*(values[used] for used in step.uses))
        values.append(value)
    return values[-1]


def _float(value: float) -> Any:
    return tirx.FloatImm("float32", value)


def _propagating_nan(node: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """TVM's Max and Min give their second operand if either is NaN."""

    def operation(a: Any, b: Any) -> Any:
        if isinstance(a, tirx.FloatImm):
            a, b = b, a
        if isinstance(b, tirx.FloatImm):
            return node(b, a)
        return tirx.Select(tirx.isnan(b), b, node(b, a))

    return operation


_maximum, _minimum = _propagating_nan(tirx.Max), _propagating_nan(tirx.Min)


def _odd_ratio(fit: tuple[float, Sequence[float], Sequence[float]], x: Any) -> Any:
    """The fits of the built-in kernels. TVM would call libm for each lane."""

    def clamp(value: Any, limit: float) -> Any:
        return _minimum(_maximum(value, _float(-limit)), _float(limit))

    def polynomial(rising: Sequence[float]) -> Any:
        return functools.reduce(lambda total, c: total * (x * x) + c, map(_float, rising[::-1]))

    limit, numerator, denominator = fit
    x = clamp(x, limit)
    return clamp(x * polynomial(numerator) / polynomial(denominator), 1.0)


def _libm(name: str) -> Callable[..., Any]:
    return functools.partial(tirx.call_pure_extern, "float32", name)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": tirx.Div,
    "remainder": _libm("fmodf"),
    "maximum": _maximum,
    "minimum": _minimum,
    "abs": tirx.abs,
    "sqrt": tirx.sqrt,
    "exp": tirx.exp,
    "expm1": _libm("expm1f"),
    "log": tirx.log,
    "log1p": _libm("log1pf"),
    "power": tirx.power,
    "sin": tirx.sin,
    "cos": tirx.cos,
    "tanh": functools.partial(_odd_ratio, functions.TANH),
    "sigmoid": tirx.sigmoid,
    "erf": functools.partial(_odd_ratio, functions.ERF),
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": tirx.nearbyint,
    "equal": tirx.EQ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "where": tirx.Select,
}
