"""A layer, as the host knows it."""

import itertools

from aiotune.models.layers.layer import CONSTANT, Layer
from aiotune.models.templates.catalogue import Catalogue
from aiotune.models.types import Kernel, Tensor

_MAX_WORDS = 4
_SHORT = {"subtract": "sub", "multiply": "mul", "divide": "div", "maximum": "max", "minimum": "min"}
_SHORT |= {"row_sum": "sum", "row_max": "max"}


def describe_layer(catalogue: Catalogue, calls: int, footprint: int) -> Kernel:
    layer = catalogue.layer
    read = [*layer.inputs, *layer.extras]
    tensors = [Tensor("input", _stored(one.shape, one.strides), "float32") for one in read]
    if layer.weights is not None:
        tensors.insert(len(layer.inputs), Tensor("weights", layer.weights, "float32", "weights"))
    return Kernel(
        ir=layer.to_json(),
        digest=layer.digest,
        operators=_operators(layer),
        family=_operator(layer) or "rows",
        tensors=(*tensors, Tensor("output", layer.output.shape, "float32", "out")),
        flops=layer.flops,
        terms=layer.terms,
        index_bound=None,
        calls=calls,
        default=catalogue.default(),
        footprint=footprint if layer.weights else 0,
        own=tuple(name for name in catalogue.algorithms if name in {t.name for t in catalogue.own}),
    )


def _stored(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side if stride else 1 for side, stride in zip(shape, strides, strict=True))


def _operator(layer: Layer) -> str:
    if layer.kind != "conv2d" or layer.window is None:
        return "" if layer.kind == "rows" else layer.kind
    return f"{'depthwise' if layer.is_depthwise else 'conv'}{'x'.join(map(str, layer.window.size))}"


def _operators(layer: Layer) -> str:
    """As in `conv3x3_add_relu`, `dense_add_gelu` or `softmax`."""
    steps = layer.epilogue
    words = [
        "relu"
        if step.op == "maximum" and steps[step.uses[1]][::2] == (CONSTANT, "0.0")
        else _SHORT.get(step.op, step.op)
        for step in steps
        if step.uses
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
}
