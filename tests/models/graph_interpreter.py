"""Runs a `Graph` in NumPy, slowly and plainly, and checks that no node reads out of bounds."""

import itertools

import numpy as np

from aiotune.models.graph.block_weights import BlockFormat
from aiotune.models.graph.operations import OPERATIONS
from aiotune.models.graph.sizes import evaluate, symbols_of
from aiotune.models.importers.source import Source
from aiotune.models.kernels.reference import block_product


class UnmetRequirement(Exception):
    pass


def sizes_of(graph, feed):
    sizes = {symbol: np.count_nonzero(feed[name]) for symbol, name in graph.counts.items()}
    for name, node in graph.inputs.items():
        if node.dtype == "object":
            continue
        for side, given in zip(node.shape, np.shape(feed[name]), strict=True):
            wanted = sizes.setdefault(str(side), given) if symbols_of(side) else side
            if wanted != given:
                raise UnmetRequirement(f"{name} has the side {given}, not {side} = {wanted}")
    for requirement in graph.requirements:
        left, right = evaluate(requirement.left, sizes), evaluate(requirement.right, sizes)
        if not (left == right if requirement.relation == "==" else left <= right):
            raise UnmetRequirement(requirement.reason)
    return sizes


def interpret(graph, feed):
    """The outputs, in order."""
    sizes, values, order = sizes_of(graph, feed), {}, graph.nodes()
    for node in order:
        shape = tuple(evaluate(side, sizes) for side in node.shape)
        assert min(shape, default=0) >= 0, f"{node.op} {node.name} has the shape {shape}"
        inputs = [values[used] for used in node.inputs]
        if node.op == "input":
            value = feed[node.detail]
        elif node.op == "fallback":
            piece = node.detail
            session = Source(piece.model, piece.weights).session()
            given = [np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in inputs]
            names = [port.name for port in piece.outputs]
            value = session.run(names, dict(zip(piece.inputs, given, strict=True)))
        elif node.op == "result":
            value = inputs[0][node.detail]
            if node.inputs[0].detail.outputs[node.detail].shape is not None:
                assert (value.shape, value.dtype) == (shape, node.dtype), node.name
        elif 0 in shape:
            value = np.zeros(shape, node.dtype)
        else:
            with np.errstate(all="ignore"):
                value = np.asarray(_compute(node, inputs, shape, sizes)).astype(
                    node.dtype, copy=False
                )
            assert value.shape == shape, f"{node.op} {node.name}: {value.shape}, not {shape}"
        values[node] = value
        for used in set(node.inputs):
            if all(user.op != "output" and user.place <= node.place for user in used.users):
                del values[used]
    return [values[node] for node in graph.outputs.values()]


def _compute(node, inputs, shape, sizes):
    x, detail = inputs[0] if inputs else None, node.detail
    if node.op in OPERATIONS:
        for used in node.inputs:  # Only a side that is 1 at every size is repeated.
            pairs = zip(used.shape[::-1], node.shape[::-1], strict=False)
            assert all(side in (1, whole) for side, whole in pairs), (used.shape, node.shape)
        if node.op in ("divide", "remainder") and node.dtype != "float32" and not inputs[1].all():
            raise ZeroDivisionError
        return OPERATIONS[node.op](*inputs)
    match node.op:
        case "constant":
            return detail
        case "position":
            start, step = (evaluate(size, sizes) for size in detail)
            return start + step * np.arange(shape[0]) if shape else start
        case "reshape":
            return x.reshape(shape)
        case "broadcast":
            return np.broadcast_to(x, shape)
        case "permute":
            return x.transpose(detail)
        case "slice":
            axis, start, step = detail[0], evaluate(detail[1], sizes), evaluate(detail[2], sizes)
            assert start >= 0 and step >= 0
            return x.take(start + step * np.arange(shape[axis]), axis)
        case "take":
            computed, grid = iter(inputs[1:]), np.indices(shape, sparse=True)
            indices = [next(computed) if axis is None else grid[axis] for axis in detail]
            assert all(index.min() >= 0 for index in indices)
            return np.broadcast_to(x[tuple(indices)], shape)
        case "concat":
            return np.concatenate(inputs, detail)
        case "cumsum":
            return x.cumsum(detail)
        case "softmax":
            powers = np.exp(x - x.max(detail, keepdims=True))
            return powers / powers.sum(detail, keepdims=True)
        case "sum":
            return x.sum(detail, np.float64 if x.dtype.kind == "f" else None, keepdims=True)
        case "max":
            least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
            return x.max(detail, keepdims=True, initial=least)
        case "nonzero":
            return np.flatnonzero(x)
        case "dense" if detail.weights.dtype == np.uint8:
            return block_product(x, detail.weights, BlockFormat.of(detail.options))
        case "dense":
            return x.astype(node.dtype, copy=False) @ detail.weights.astype(node.dtype, copy=False)
        case "matmul":
            return x @ inputs[1]
        case "attention":
            return _attend(inputs, detail)
        case "conv2d":
            return _convolve(x.astype(node.dtype), detail, shape)
        case "max_pool":
            return np.max([tap for _, tap in _taps(x, detail.window, shape, -np.inf)], 0)
        case "avg_pool":
            window, ones = detail.window, np.ones((1, 1, *x.shape[2:]))
            counts = sum(tap for _, tap in _taps(ones, window, shape, window.counts_padding, 0))
            return sum(tap for _, tap in _taps(x, window, shape, 0)) / counts
    raise NotImplementedError(node.op)


def _attend(inputs, detail):
    (q, k, v, *operands), lines = inputs, []
    for step in detail.scores:
        used = [lines[at] for at in step.uses]
        if step.op == "result":
            value = q @ k.swapaxes(-1, -2)
        elif step.op == "constant":
            value = float(step.detail) if step.dtype == "float32" else int(step.detail)
        elif step.op in ("extra", "take"):
            value = operands[int(step.detail)][tuple(used)]
        else:
            value = OPERATIONS[step.op](*used)
        lines.append(np.asarray(value).astype(step.dtype))
    if detail.segments is not None:
        numbers = operands[detail.segments][..., 0]
        runs = np.cumsum(np.diff(numbers, prepend=numbers[..., :1]) != 0, -1)
        lines.append(np.where(runs[..., None] == runs[..., None, :], lines[-1], -np.inf))
    powers = np.exp(lines[-1] - lines[-1].max(-1, keepdims=True, initial=-np.inf))
    shares = powers / powers.sum(-1, keepdims=True)
    zeroed = {"nan": np.isnan(shares), "blind": (lines[-1] == -np.inf).all(-1, keepdims=True)}
    return np.where(zeroed.get(detail.guard, False), 0, shares) @ v


def _taps(x, window, shape, padding, overhang=None):
    """For each place in the window, what it sees. The last window may pass the padding."""
    ends = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    x = np.pad(x, ends, constant_values=padding)
    ends = [(0, 0), (0, 0), *((0, step) for step in window.strides)]
    x = np.pad(x, ends, constant_values=padding if overhang is None else overhang)
    for place in itertools.product(*map(range, window.size)):
        rows, columns = (
            place[at] * window.dilation[at] + window.strides[at] * np.arange(shape[2 + at])
            for at in (0, 1)
        )
        yield place, x[:, :, rows[:, None], columns]


def _convolve(x, detail, shape):
    total, groups = 0, detail.groups
    for place, tap in _taps(x, detail.window, shape, detail.pad_value):
        weights = detail.weights[place].astype(x.dtype)
        weights = weights.reshape(len(weights), groups, -1).transpose(1, 2, 0)
        total = total + weights @ tap.reshape(shape[0], groups, -1, shape[2] * shape[3])
    return total.reshape(shape)
