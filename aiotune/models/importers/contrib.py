"""Readers of the fused norms, activations and products that ONNX Runtime's optimisers write."""

from collections.abc import Callable, Sequence

from aiotune.models.graph.nodes import Node, apply, cast, permute, positions, reduce, reshape
from aiotune.models.importers.elementwise import clip, gelu, gelu_tanh
from aiotune.models.importers.indexing import gather
from aiotune.models.importers.products import matmul
from aiotune.models.importers.reader import (
    INTEGERS,
    MICROSOFT,
    READERS,
    Decline,
    Operator,
    filled,
    reads,
)
from aiotune.models.importers.reductions import standardise

_EPSILON = 1e-12
"""The default of Microsoft's norms."""


def add_bias(op: Operator, x: Node, bias: Node | None) -> Node:
    return x if bias is None else op.apply("add", x, bias)


@reads("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(op: Operator, x: Node, scale: Node) -> Node:
    op.expect(stash_type=1)
    normal = standardise(x, op.attribute("axis", -1), op.attribute("epsilon", 1e-5), centre=False)
    return op.apply("multiply", normal, scale)


def _normalise(op: Operator, x: Node, scale: Node, shift: Node | None, *, centre: bool) -> Node:
    normal = standardise(x, -1, op.attribute("epsilon", _EPSILON), centre=centre)
    return add_bias(op, op.apply("multiply", normal, scale), shift)


@reads("SkipLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(
    op: Operator,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
) -> list[Node | None]:
    total = op.apply("add", add_bias(op, x, bias), skip)
    return [_normalise(op, total, scale, shift, centre=True), None, None, total]


@reads("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_rms_norm(
    op: Operator, x: Node, skip: Node, scale: Node, bias: Node | None = None
) -> list[Node | None]:
    total = op.apply("add", add_bias(op, x, bias), skip)
    return [_normalise(op, total, scale, None, centre=False), None, None, total]


@reads("EmbedLayerNormalization", domain=MICROSOFT, dtypes=INTEGERS)
def _embed_layer_norm(
    op: Operator,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    places: Node,
    segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
) -> list[Node]:
    """The second output counts each row's real tokens, which `Attention` takes as its mask."""
    op.ignore("mask_index_type")
    batch, length = ids.shape
    total = op.apply(
        "add", gather(op, words, ids, 0), gather(op, places, position_ids or positions(length), 0)
    )
    if segments is not None and segment_ids is not None:
        total = apply("add", total, gather(op, segments, op.fit(segment_ids, ids.shape), 0))
    if mask is None:
        counts = filled(0, (batch,), "int32")
    else:
        is_real = apply("equal", op.fit(mask, ids.shape), 1)
        counts = reshape(reduce("sum", cast(is_real, "int32"), [1]), (batch,))
    return [_normalise(op, total, scale, shift, centre=True), counts, total]


@reads("Gelu", "BiasGelu", domain=MICROSOFT)
def _gelu(op: Operator, x: Node, bias: Node | None = None) -> Node:
    return gelu(add_bias(op, x, bias))


@reads("FastGelu", domain=MICROSOFT)
def _fast_gelu(op: Operator, x: Node, bias: Node | None = None) -> Node:
    return gelu_tanh(add_bias(op, x, bias))


@reads("QuickGelu", domain=MICROSOFT)
def _quick_gelu(op: Operator, x: Node) -> Node:
    alpha = op.attribute("alpha", 1.702)
    return apply("multiply", x, apply("sigmoid", x if alpha == 1 else apply("multiply", x, alpha)))


@reads("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(op: Operator, a: Node, b: Node) -> Node:
    def arranged(x: Node, side: str) -> Node:
        axes = list(range(len(x.shape)))
        if op.attribute(f"transBatch{side}", 0):
            axes = [*axes[1:-1], 0, axes[-1]]
        if op.attribute(f"trans{side}", 0):
            axes[-2:] = reversed(axes[-2:])
        return x if axes == sorted(axes) else permute(x, axes)

    result, alpha = matmul(op, arranged(a, "A"), arranged(b, "B")), op.attribute("alpha", 1.0)
    return result if alpha == 1 else apply("multiply", result, alpha)


_ACTIVATIONS: dict[str, Callable[..., Node]] = {
    "": lambda x: x,
    "Relu": lambda x: apply("maximum", x, 0),
    "Tanh": lambda x: apply("tanh", x),
    "Sigmoid": lambda x: apply("sigmoid", x),
    "LeakyRelu": lambda x, slope: apply(
        "where", apply("less", x, 0), apply("multiply", x, slope), x
    ),
    "Clip": clip,
    "HardSigmoid": lambda x, slope, offset: clip(
        apply("add", apply("multiply", x, slope), offset), 0, 1
    ),
}


def _activate(op: Operator, x: Node, parameters: Sequence[float]) -> Node:
    if (name := op.attribute("activation", "")) not in _ACTIVATIONS:
        raise Decline(f"its activation is {name}")
    return _ACTIVATIONS[name](x, *parameters)


@reads("FusedConv", domain=MICROSOFT)
def _fused_conv(
    op: Operator, x: Node, kernel: Node, bias: Node | None = None, residual: Node | None = None
) -> Node:
    result = add_bias(op, READERS["", "Conv"].read(op, x, kernel, bias), residual)
    return _activate(op, result, op.attribute("activation_params", []))


@reads("FusedGemm", domain=MICROSOFT)
def _fused_gemm(op: Operator, a: Node, b: Node, c: Node | None = None) -> Node:
    given = (op.attribute(f"activation_{name}", None) for name in ("alpha", "beta"))
    parameters = [value for value in given if value is not None]
    return _activate(op, READERS["", "Gemm"].read(op, a, b, c), parameters)
