"""A layer, as the host knows it."""

import itertools

from aiotune.core.jsonvalue import Config
from aiotune.models.graph.block_weights import BlockFormat
from aiotune.models.graph.layer import CONSTANT, TAKE, Layer
from aiotune.models.graph.strides import POSITION
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.types import Kernel, Tensor

_MAX_WORDS = 4
_SHORT = {"subtract": "sub", "multiply": "mul", "divide": "div", "maximum": "max", "minimum": "min"}
_SHORT |= {"row_sum": "sum", "row_max": "max", TAKE: "lookup"}


def describe_layer(
    algorithms: LayerAlgorithms, default: Config, calls: float, footprint: int
) -> Kernel:
    """Its tensors and its work are those at `algorithms.sizes`."""
    layer = algorithms.layer.at(algorithms.sizes)
    read = [view for view in (*layer.inputs, *layer.extras) if view.dtype != POSITION]
    tensors = [Tensor("input", _stored(view.shape, view.strides), view.dtype) for view in read]
    templates = {template.name for template in algorithms.templates}
    if layer.weights is not None:
        weights = Tensor("weights", layer.weights, layer.weight_dtype, "weights")
        tensors.insert(len(layer.inputs), weights)
    return Kernel(
        ir=algorithms.layer.to_json(),
        digest=algorithms.layer.digest,
        operators=operators_of(layer),
        family=_operator(layer) or "rows",
        tensors=(*tensors, Tensor("output", layer.output.shape, layer.output.dtype, "out")),
        flops=layer.flops,
        terms=layer.terms,
        index_bound=None,
        calls=calls,
        default=default,
        footprint=footprint if layer.weights else 0,
        own=tuple(name for name in algorithms.algorithms if name in templates),
        sizes=dict(algorithms.sizes),
        precision=_precision(layer),
    )


def _precision(layer: Layer) -> str:
    is_in_blocks = layer.weight_dtype == "uint8"
    return f"int{BlockFormat.of(layer.options).bits}" if is_in_blocks else layer.weight_dtype


def _stored(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side if stride else 1 for side, stride in zip(shape, strides, strict=True))


def _operator(layer: Layer) -> str:
    if layer.kind != "conv2d" or layer.window is None:
        return "" if layer.kind == "rows" else layer.kind
    return f"{'depthwise' if layer.is_depthwise else 'conv'}{'x'.join(map(str, layer.window.size))}"


def operators_of(layer: Layer) -> str:
    """As in `conv3x3_add_relu`, `dense_add_gelu` or `softmax`."""
    steps = layer.epilogue
    looks_up = any(step.op == TAKE for step in steps)  # The arithmetic of its indices is left out.
    words = [
        "relu"
        if step.op == "maximum" and steps[step.uses[1]][:3:2] == (CONSTANT, "0.0")
        else _SHORT.get(step.op, step.op)
        for step in steps
        if step.uses and not (looks_up and step.dtype == "int64" and step.op != TAKE)
    ]
    text = "_".join(words)
    for pattern, name in _IDIOMS.items():
        text = text.replace(pattern, name)
    words = [word for word, _ in itertools.groupby(text.split("_"))] if len(words) > 3 else words
    words = list(filter(None, [_operator(layer), *words])) or ["copy"]
    return "_".join(words if len(words) <= _MAX_WORDS else [*words[: _MAX_WORDS - 1], "etc"])


_IDIOMS = {
    "max_sub_exp_sum_div": "softmax",
    "sum_mul_sub_mul_sum_mul_add_sqrt_div_mul_add": "layernorm",
    "mul_erf_add_mul_mul": "gelu",
    "mul_erf_mul_add_mul": "gelu",
    "sub_mul_mul_max_max_max": "rowscale",
    "div_mul_mul_mul_sub_add_relu_min_round_cast": "quantise",
}
