"""Readers of reductions, softmax and normalisations."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from aiotune.models.graph.nodes import (
    Node,
    apply,
    broadcast,
    cast,
    concat,
    narrow,
    positions,
    reduce,
    reshape,
    softmax,
)
from aiotune.models.graph.sizes import product
from aiotune.models.importers.elementwise import negative
from aiotune.models.importers.indexing import flip, sequence
from aiotune.models.importers.reader import (
    FLOAT,
    Decline,
    Operator,
    along,
    filled,
    normal_axis,
    reads,
    with_side,
)

_SUMMABLE = FLOAT | {"int32", "int64"}
_ORDERED = _SUMMABLE | {"bool", "int8", "uint8"}
_LONGEST_PRODUCT = 16
"""A product is written out, one multiplication for each term."""


def standardise(x: Node, axis: int, epsilon: float, *, centre: bool = True) -> Node:
    """Give the axes from `axis` on a mean square of 1, and if `centre`, first a mean of 0."""
    return reshape(_statistics(x, axis, epsilon, centre=centre)[0], x.shape)


def _statistics(x: Node, axis: int, epsilon: float, *, centre: bool) -> tuple[Node, Node, Node]:
    """The standardised values, the mean and the deviation, with those axes joined."""
    axis = normal_axis(axis, len(x.shape))
    x = reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    mean = reduce("mean", x, [axis])
    x = apply("subtract", x, mean) if centre else x
    variance = reduce("mean", apply("multiply", x, x), [axis])
    deviation = apply("sqrt", apply("add", variance, epsilon))
    return apply("divide", x, deviation), mean, deviation


def _extreme(x: Node, axes: Sequence[int], *, largest: bool = True) -> Node:
    if x.dtype not in _SUMMABLE:
        if any(x.shape[axis] == 0 for axis in axes):
            raise Decline("it reduces nothing")
        return cast(_extreme(cast(x, "int32"), axes, largest=largest), x.dtype)
    if largest:
        return reduce("max", x, axes)
    reverse = negative if x.dtype in FLOAT else functools.partial(apply, "not")
    return reverse(reduce("max", reverse(x), axes))


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    peak = reduce("max", x, axes)
    peak = apply("where", apply("less", apply("abs", peak), np.inf), peak, 0)
    total = reduce("sum", apply("exp", apply("subtract", x, peak)), axes)
    return apply("add", apply("log", total), peak)


def _product(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        if x.shape[axis] not in range(1, _LONGEST_PRODUCT + 1):
            raise Decline("its product is long")
        terms = [narrow(x, axis, at, 1) for at in range(x.shape[axis])]
        x = functools.reduce(functools.partial(apply, "multiply"), terms)
    return x


def _sum_of_squares(x: Node, axes: Sequence[int]) -> Node:
    return reduce("sum", apply("multiply", x, x), axes)


_REDUCTIONS: dict[str, tuple[Callable[[Node, Sequence[int]], Node], frozenset[str]]] = {
    "ReduceSum": (functools.partial(reduce, "sum"), _SUMMABLE),
    "ReduceMean": (functools.partial(reduce, "mean"), FLOAT),
    "ReduceMax": (_extreme, _ORDERED),
    "ReduceMin": (functools.partial(_extreme, largest=False), _ORDERED),
    "ReduceProd": (_product, _SUMMABLE),
    "ReduceSumSquare": (_sum_of_squares, _SUMMABLE),
    "ReduceL1": (lambda x, axes: reduce("sum", apply("abs", x), axes), _SUMMABLE),
    "ReduceL2": (lambda x, axes: apply("sqrt", _sum_of_squares(x, axes)), FLOAT),
    "ReduceLogSum": (lambda x, axes: apply("log", reduce("sum", x, axes)), FLOAT),
    "ReduceLogSumExp": (_log_sum_exp, FLOAT),
}


@reads(*_REDUCTIONS, dtypes=None)
def _reduction(op: Operator, x: Node, given: Node | None = None) -> Node:
    function, dtypes = _REDUCTIONS[op.type]
    if x.dtype not in dtypes:
        raise Decline(f"it reduces {x.dtype}")
    listed = op.attribute("axes", []) if given is None else op.integers(given)
    axes = sorted({normal_axis(axis, len(x.shape)) for axis in listed})
    if not op.attribute("noop_with_empty_axes", 0) and not axes:
        axes = list(range(len(x.shape)))
    result = function(x, axes)
    if op.type == "ReduceMean":
        count = product(x.shape[axis] for axis in axes)
        op.require(1, "<=", count, "something to average")
    return _keep_axes(op, result, axes)


def _keep_axes(op: Operator, result: Node, axes: Sequence[int]) -> Node:
    if op.attribute("keepdims", 1):
        return result
    return reshape(result, [side for axis, side in enumerate(result.shape) if axis not in axes])


def _position_of_extreme(op: Operator, x: Node, axis: int, *, largest: bool, last: bool) -> Node:
    side = x.shape[axis]
    op.require(1, "<=", side, "an axis that is not empty")
    found = apply("equal", x, _extreme(x, [axis], largest=largest))
    if last:
        places = along(positions(side), axis, len(x.shape))
        return reduce("max", apply("where", found, places, 0), [axis])
    # With NaN nothing is found, and the remainder then gives 0.
    distances = along(apply("subtract", side, sequence(side)), axis, len(x.shape))
    from_end = reduce("max", apply("where", found, distances, 0), [axis])
    return apply("remainder", apply("subtract", side, from_end), side)


@reads("ArgMax", "ArgMin", dtypes=_ORDERED)
def _arg_extreme(op: Operator, x: Node) -> Node:
    axis = normal_axis(op.attribute("axis", 0), len(x.shape))
    last = bool(op.attribute("select_last_index", 0))
    result = _position_of_extreme(op, x, axis, largest=op.type == "ArgMax", last=last)
    return _keep_axes(op, result, [axis])


@reads("CumSum", dtypes=_SUMMABLE)
def _cumulative_sum(op: Operator, x: Node, given: Node) -> Node:
    (axis,) = (normal_axis(axis, len(x.shape)) for axis in op.integers(given))
    reverse, side = op.attribute("reverse", 0), x.shape[axis]
    x = flip(x, axis) if reverse else x
    if op.attribute("exclusive", 0):
        zero = filled(0, with_side(x.shape, axis, 1), x.dtype)
        x = narrow(concat([zero, x], axis), axis, 0, side)
    total = Node("cumsum", [x], x.shape, axis, x.dtype)
    return flip(total, axis) if reverse else total


@reads("Softmax", "LogSoftmax", "Hardmax")
def _softmax(op: Operator, x: Node) -> Node:
    shape = x.shape
    axis = normal_axis(op.attribute("axis", 1 if op.opset < 13 else -1), len(shape))
    if op.opset < 13 and axis != len(shape) - 1:
        x, axis = reshape(x, (product(shape[:axis]), product(shape[axis:]))), 1
    if op.type == "Softmax":
        return reshape(softmax(x, axis), shape)
    if op.type == "Hardmax":
        first = _position_of_extreme(op, x, axis, largest=True, last=False)
        places = along(positions(x.shape[axis]), axis, len(x.shape))
        return reshape(cast(apply("equal", places, first), "float32"), shape)
    shifted = apply("subtract", x, reduce("max", x, [axis]))
    total = reduce("sum", apply("exp", shifted), [axis])
    return reshape(apply("subtract", shifted, apply("log", total)), shape)


def _per_channel(op: Operator, x: Node, operation: str, vector: Node) -> Node:
    if x.shape[1] != vector.shape[0] and isinstance(vector.shape[0], int):
        x = op.fit(x, with_side(x.shape, 1, vector.shape[0]))
    return apply(operation, x, along(op.fit(vector, x.shape[1:2]), 1, len(x.shape)))


def _scale_channels(op: Operator, x: Node, scale: Node, shift: Node) -> Node:
    return _per_channel(op, _per_channel(op, x, "multiply", scale), "add", shift)


@reads("BatchNormalization")
def _batch_norm(op: Operator, x: Node, scale: Node, shift: Node, mean: Node, var: Node) -> Node:
    op.ignore("momentum", "is_test")
    op.expect(training_mode=0, spatial=1)
    if len(op.source.outputs) > 1:
        raise Decline("it is training")
    deviation = apply("sqrt", apply("add", var, op.attribute("epsilon", 1e-5)))
    x = _per_channel(op, _per_channel(op, x, "subtract", mean), "divide", deviation)
    return _scale_channels(op, x, scale, shift)


@reads("LayerNormalization")
def _layer_norm(op: Operator, x: Node, scale: Node, shift: Node | None = None) -> list[Node]:
    op.expect(stash_type=1)
    axis = normal_axis(op.attribute("axis", -1), len(x.shape))
    normal, mean, deviation = _statistics(x, axis, op.attribute("epsilon", 1e-5), centre=True)
    result = op.apply("multiply", reshape(normal, x.shape), scale)
    if shift is None and scale.is_constant:  # Stored records know the layer with this addition.
        shift = Node("constant", [], scale.shape, np.zeros(scale.shape, np.float32))
    result = result if shift is None else op.apply("add", result, shift)
    kept = (*x.shape[:axis], *[1] * (len(x.shape) - axis))
    return [result, reshape(mean, kept), reshape(apply("divide", 1, deviation), kept)]


@reads("InstanceNormalization")
def _instance_norm(op: Operator, x: Node, scale: Node, shift: Node) -> Node:
    axes = range(2, len(x.shape))
    # The mean is written twice, as in the layers that stored records know.
    centred, again = (apply("subtract", x, reduce("mean", x, axes)) for _ in range(2))
    variance = reduce("mean", apply("multiply", again, again), axes)
    deviation = apply("sqrt", apply("add", variance, op.attribute("epsilon", 1e-5)))
    return _scale_channels(op, apply("divide", centred, deviation), scale, shift)


@reads("GroupNormalization")
def _group_norm(op: Operator, x: Node, scale: Node, shift: Node) -> Node:
    op.expect(stash_type=1)
    groups, (batch, channels, *sides) = op.attribute("num_groups"), x.shape
    rows = op.reshape(x, (batch * groups, channels // groups * product(sides)))
    normal = reshape(standardise(rows, 1, op.attribute("epsilon", 1e-5)), x.shape)
    if op.opset < 21:  # There is one of each for a group.
        repeated = groups, channels // groups
        scale, shift = (
            op.reshape(broadcast(op.reshape(vector, (groups, 1)), repeated), (channels,))
            for vector in (scale, shift)
        )
    return _scale_channels(op, normal, scale, shift)


@reads("LpNormalization")
def _lp_norm(op: Operator, x: Node) -> Node:
    axes = [normal_axis(op.attribute("axis", -1), len(x.shape))]
    function, _ = _REDUCTIONS[f"ReduceL{op.attribute('p', 2)}"]
    norm = function(x, axes)
    return apply("where", apply("equal", norm, 0), 0, apply("divide", x, norm))


@reads("MeanVarianceNormalization")
def _mean_variance_norm(op: Operator, x: Node) -> Node:
    axes = {normal_axis(axis, len(x.shape)) for axis in op.attribute("axes", [0, 2, 3])}
    centred = apply("subtract", x, reduce("mean", x, [*axes]))
    variance = reduce("mean", apply("multiply", centred, centred), [*axes])
    return apply(
        "divide", centred, apply("add", apply("sqrt", variance), op.attribute("epsilon", 1e-9))
    )


@reads("LRN")
def _local_response_norm(op: Operator, x: Node) -> Node:
    size, beta = op.attribute("size"), op.attribute("beta", 0.75)
    before, after = (
        filled(0, with_side(x.shape, 1, side)) for side in ((size - 1) // 2, size // 2)
    )
    squares = concat([before, apply("multiply", x, x), after], 1)
    terms = [narrow(squares, 1, at, x.shape[1]) for at in range(size)]
    total = functools.reduce(functools.partial(apply, "add"), terms)
    scaled = apply("multiply", total, op.attribute("alpha", 1e-4) / size)
    base = apply("add", scaled, op.attribute("bias", 1.0))
    root = apply("sqrt", base)
    if beta in (0.5, 0.75):
        return apply(
            "divide", x, root if beta == 0.5 else apply("multiply", root, apply("sqrt", root))
        )
    return apply("multiply", x, apply("power", base, -beta))
