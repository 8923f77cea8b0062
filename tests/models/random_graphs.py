"""Seeded random ONNX graphs, with what ONNX Runtime computes for them at several sizes.

Each operator is run as it is added, so no shape is inferred here. It is also run on values with a
little noise, and dropped if that changes its result much: rounding then cannot fail a test.
"""

import contextlib
import math
import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

SIDES = 1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33
_LARGEST, _NOISE, _STABLE = 40_000, 1e-5, 2e-4
_OPSETS = [helper.make_opsetid("", 21)]
_EXACT = {"Transpose", "Reshape", "Slice", "Concat", "Split", "Gather", "Expand", "Tile", "Pad"}
_EXACT |= {"Relu", "Neg", "Abs", "Max", "Min", "Where", "Cast", "Floor", "Round", "MaxPool"}
_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.log_severity_level, _OPTIONS.intra_op_num_threads = 4, 1
_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


class Unfit(Exception):
    """The operator does not suit the values that were drawn for it."""


def need(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Value:
    name: str
    arrays: list
    """One for each run. A run at sizes that ONNX Runtime refuses has None from there on."""
    noisy: list

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def sides(self):
        """A number for a fixed side, and for an open one its lengths in the first two runs."""
        columns = zip(*(x.shape for x in self.arrays if x is not None), strict=True)
        return [column[:2] if len(set(column)) > 1 else column[0] for column in columns]

    @property
    def rank(self):
        return self.arrays[0].ndim


class RandomGraph:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.values = [], [], {}, []
        self.sizes = [{}]
        if self.rng.random() < 0.6:
            drawn = {name: self.rng.sample(SIDES[1:], 4) for name in "nhw"}
            self.sizes = [{name: drawn[name][run] for name in drawn} for run in range(4)]
            self.sizes[2] = dict.fromkeys("nhw", 1)
            self.sizes[3][self.rng.choice("nhw")] = 0
        shape = self._first_shape()
        self.add_input(shape, "float32")
        for _ in range(self.rng.randrange(3)):
            other = [self.rng.choice([side, side, 1]) for side in shape[self.rng.randrange(2) :]]
            dtype = self.rng.choice(["float32", "float32", "int64", "int32", "uint8", "bool"])
            self.add_input(other, dtype)
        self.values.reverse()  # The last is picked most.
        wanted = len(self.values) + self.rng.randint(2, 12)
        while len(self.values) < wanted:
            with contextlib.suppress(Unfit):
                self.values.append(self.rng.choice(RECIPES)(self, self.pick()))
        used = {name for node in self.nodes for name in node.input}
        self.outputs = [x for x in self.values[:-1] if self.chance(0.1 if x.name in used else 0.9)]
        self.outputs = list(dict.fromkeys([*self.outputs, self.values[-1]]))

    def _first_shape(self):
        rank = self.rng.choice([1, 2, 2, 3, 3, 4, 4, 4])
        symbols = [["n"], ["n", "w"], ["n", "h", None], ["n", None, "h", "w"]][rank - 1]
        while True:
            shape = [s if s in self.sizes[0] and self.chance(0.6) else self.side() for s in symbols]
            counts = [math.prod(sizes.get(side, side) for side in shape) for sizes in self.sizes]
            if max(counts) <= _LARGEST // 2:
                return shape

    def model(self):
        inputs = [_declared(x.name, x.dtype, shape) for x, shape in self.inputs.items()]
        outputs = [_declared(x.name, x.dtype, self.inputs.get(x)) for x in self.outputs]
        return _model(self.nodes, inputs, outputs, self.weights)

    def runs(self):
        """Each run's number, its feed and its outputs."""
        for at in range(len(self.sizes)):
            if all(x.arrays[at] is not None for x in self.values):
                feed = {x.name: x.arrays[at] for x in self.inputs}
                yield at, feed, [x.arrays[at] for x in self.outputs]

    def has_empty_value(self, run):
        return any(x.arrays[run].size == 0 for x in self.values)

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def side(self):
        return self.rng.choice(SIDES)

    def axis(self, x):
        need(x.rank)
        return self.rng.randrange(x.rank)

    def pick(self):
        return self.values[-1] if self.chance(0.7) else self.rng.choice(self.values)

    def draw(self, shape, dtype="float32", scale=1.0):
        normal = self.numbers.standard_normal(shape) * scale
        if np.dtype(dtype).kind == "f":
            return np.asarray(normal, dtype)
        return np.asarray(normal > 0 if dtype == "bool" else np.int64(normal * 4)).astype(dtype)

    def add_input(self, shape, dtype):
        arrays = [self.draw([sizes.get(s, s) for s in shape], dtype) for sizes in self.sizes]
        self.values.append(value := Value(f"x{len(self.inputs)}", arrays, arrays))
        self.inputs[value] = shape

    def constant(self, array):
        array, name = np.asarray(array), f"c{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        return Value(name, [array] * len(self.sizes), [array] * len(self.sizes))

    def partner(self, x):
        """A value or a constant of its dtype, which broadcasts with it."""
        fitting = [other for other in self.values if _broadcast(x.sides, other.sides)]
        if self.chance(0.6):
            return self.cast(self.rng.choice(fitting or [x]), x.dtype)
        shape = [side if isinstance(side, int) and self.chance() else 1 for side in x.sides]
        return self.draw(shape[self.rng.randint(0, x.rank) :], x.dtype)

    def cast(self, x, dtype="float32"):
        if x.dtype == dtype:
            return x
        if np.dtype(dtype).kind == "u" and x.dtype.kind == "f":  # A negative float is undefined.
            x = self.cast(x, "int32")
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def __call__(self, op_type, *operands, outputs=1, **attributes):
        """Add an operator, and give one of its outputs."""
        operands = [x if isinstance(x, Value | None) else self.constant(x) for x in operands]
        given = {x.name: x for x in operands if x is not None}
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        node = helper.make_node(
            op_type, [x.name if x else "" for x in operands], names, **attributes
        )
        inputs = [_declared(name, x.dtype, None) for name, x in given.items()]
        name = self.rng.choice(names)
        model = _model([node], inputs, [onnx.ValueInfoProto(name=name)], [])
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), _OPTIONS)
        except Exception:
            raise Unfit from None
        result = Value(name, [], [])
        for at in range(len(self.sizes)):
            array = _run(session, {key: x.arrays[at] for key, x in given.items()})
            noisy = _run(session, {key: x.noisy[at] for key, x in given.items()})
            if array is None or not _is_stable(array, noisy):
                need(at > 1)
                array = noisy = None
            elif array.dtype.kind == "f" and op_type not in _EXACT:
                noisy = np.asarray(noisy * (1 + self.draw(noisy.shape, scale=_NOISE)), array.dtype)
            result.arrays.append(array)
            result.noisy.append(noisy)
        need(result.arrays[0].size or op_type == "Shape")
        self.nodes.append(node)
        return result


def _broadcast(sides, others):
    """Whether they do at every size, and not only because an open side happens to be 1."""
    return all(a == b or 1 in (a, b) for a, b in zip(sides[::-1], others[::-1], strict=False))


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _model(nodes, inputs, outputs, weights):
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=_OPSETS, ir_version=10)


def _run(session, feed):
    if any(array is None for array in feed.values()):
        return None
    try:
        return session.run(None, feed)[0]
    except Exception:
        return None


def _is_stable(array, noisy):
    if noisy is None or array.size > _LARGEST or array.ndim > 5 or array.shape != noisy.shape:
        return False
    peak = np.abs(array.astype(float)).max(initial=1)
    if array.dtype.kind != "f":
        return peak < 1e6 and np.array_equal(array, noisy)
    return peak < 1e3 and np.abs(array - noisy).max(initial=0) <= _STABLE * peak


def unary(g, x):
    names = "Relu Relu Sigmoid Tanh Erf Exp Neg Abs Gelu Softplus HardSwish LeakyRelu Elu Sin Floor"
    return g(g.rng.choice([*names.split(), "Round", "Sign"]), x if g.chance() else g.cast(x))


def positive_unary(g, x):
    x = g("Add", g("Abs", g.cast(x)), np.float32(0.5))
    if g.chance(0.3):
        return g("Pow", x, np.float32(g.rng.choice([2, 3, 0.5, -1, 1.7])))
    return g(g.rng.choice(["Sqrt", "Log", "Reciprocal"]), x)


def binary(g, x):
    names = ["And", "Or", "Xor"] if x.dtype == bool else ["Add", "Add", "Sub", "Mul", "Max", "Min"]
    return g(g.rng.choice(names), *g.rng.sample([x, g.partner(x)], 2))


def divide(g, x):
    other = g.partner(x)
    if x.dtype.kind == "f":
        return g("Div", x, g("Add", g("Abs", other), np.ones((), x.dtype)))
    need(x.dtype != bool)
    divisor = g("Add", g("Mul", other, np.array(2, x.dtype)), np.ones((), x.dtype))
    return g(g.rng.choice(["Div", "Mod"]), x, divisor)


def select(g, x):
    condition = g(g.rng.choice(["Less", "GreaterOrEqual", "Equal"]), x, g.partner(x))
    return condition if g.chance(0.3) else g("Where", condition, g.partner(x), x)


def convert(g, x):
    return g.cast(x, g.rng.choice(["float32", "int64", "int32", "uint8", "int8", "bool"]))


def reduction(g, x):
    axes = sorted({g.axis(x) for _ in range(g.rng.randint(1, 3))})
    name = g.rng.choice(["Sum", "Sum", "Mean", "Max", "Min", "L2", "LogSumExp"])
    x = x if name in ("Sum", "Max", "Min") else g.cast(x)
    reduced = g(f"Reduce{name}", x, axes, keepdims=int(keeps := g.chance(0.6)))
    return g("Sub", x, reduced) if keeps and g.chance() else reduced


def along_axis(g, x):
    name, axis = g.rng.choice(["Softmax", "Softmax", "LogSoftmax", "ArgMax", "CumSum"]), g.axis(x)
    if name == "CumSum":
        return g(name, x, axis, reverse=int(g.chance(0.2)), exclusive=int(g.chance(0.2)))
    return g(name, g.cast(x), axis=axis)


def norm(g, x):
    need(x.rank > 1)
    name = g.rng.choice(["Layer", "Layer", "Batch", "Instance"])
    need(isinstance(side := x.sides[-1 if name == "Layer" else 1], int))
    statistics = [g.draw(side), np.abs(g.draw(side)) + 1] if name == "Batch" else []
    return g(f"{name}Normalization", g.cast(x), *g.draw((2, side)), *statistics, epsilon=0.01)


def dense(g, x):
    need(x.rank and isinstance(terms := x.sides[-1], int))
    columns = terms if g.chance(0.3) else g.side() * g.rng.choice([1, 1, 3])
    result = g("MatMul", g.cast(x), g.draw((terms, columns), scale=terms**-0.5))
    return g("Add", result, g.draw(columns)) if g.chance() else result


def _swapped(g, x):
    need(x.rank > 1)
    return g("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def product(g, x):
    x, other = g.cast(x), g.cast(g.pick())
    operands = g.rng.choice([(x, other), (x, _swapped(g, other)), (_swapped(g, x), other)])
    need(_broadcast(x.sides[:-2], other.sides[:-2]))
    return g("Mul", g("MatMul", *operands), np.float32(0.2))


def attention(g, x):
    query = g.cast(x)
    key, value = (g.rng.choice([unary, binary])(g, query) for _ in range(2))
    scores = g("Mul", g("MatMul", query, _swapped(g, key)), np.float32(0.3))
    if g.chance():
        ones = g("Expand", np.True_, g("Shape", scores, start=-2))
        causal = g("Trilu", ones, upper=0)
        scores = g("Where", causal, scores, np.float32(-100))
    if g.chance():
        scores = g("Add", scores, g.partner(scores))
    return g("MatMul", g("Softmax", scores), value)


def _window(g, x):
    need(x.rank in (3, 4))
    axes, side = range(x.rank - 2), g.rng.choice([1, 2, 3, 3, 3, 5])
    kernel = [side if g.chance(0.85) else g.rng.randint(1, 4) for _ in axes]
    pads = [k // 2 if g.chance(0.8) else g.rng.randrange(k) for k in kernel * 2]
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.rng.choice([1, 1, 2])] * len(axes)}


def convolution(g, x):
    window = _window(g, x) | {"dilations": [g.rng.choice([1, 1, 1, 2])] * (x.rank - 2)}
    need(isinstance(channels := x.sides[1], int))
    groups = g.rng.choice([1, 1, 1, channels, math.gcd(channels, 4)])
    each = channels // groups if g.chance(0.4) else max(g.side() // groups, 1)
    name = "ConvTranspose" if g.chance(0.15) else "Conv"
    sides = (groups * each, channels // groups) if name == "Conv" else (channels, each)
    shape = *sides, *window["kernel_shape"]
    kernel = g.draw(shape, scale=math.prod(shape[1:]) ** -0.5)
    bias = g.draw(groups * each) if g.chance() else None
    return g(name, g.cast(x), kernel, bias, group=groups, **window)


def pool(g, x):
    window = _window(g, x) | {"ceil_mode": int(g.chance(0.2))}
    if g.chance(0.2):
        return g(g.rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), g.cast(x))
    if g.chance():
        return g("MaxPool", g.cast(x), **window)
    return g("AveragePool", g.cast(x), count_include_pad=int(g.chance()), **window)


def resize(g, x):
    need(x.rank == 4)
    scales = np.float32([1, 1, *(g.rng.choice([1, 2, 2, 0.5]) for _ in range(2))])
    return g("Resize", g.cast(x), None, scales, mode=g.rng.choice(["nearest", "linear"]))


def transpose(g, x):
    need(x.rank > 1)
    return g("Transpose", x, perm=g.rng.sample(range(x.rank), x.rank))


def reshape(g, x):
    axis = g.axis(x)
    before, after = g("Shape", x, end=axis), g("Shape", x, start=axis + 1)
    if isinstance(side := x.sides[axis], int) and g.chance():
        factor = g.rng.choice([factor for factor in range(1, side + 1) if side % factor == 0])
        middle = [factor, side // factor]
    else:
        middle, after = [-1], g("Shape", x, start=axis + 2)
    return g("Reshape", x, g("Concat", before, middle, after, axis=0))


def flatten(g, x):
    return g("Flatten", x, axis=g.axis(x)) if g.chance() else g("Unsqueeze", x, [g.axis(x)])


def cut(g, x):
    if g.chance(0.25):
        return g("Split", x, axis=g.axis(x), num_outputs=2, outputs=2)
    start, end = g.rng.choice([0, 0, 1, 2, -1, -3]), g.rng.choice([1, 3, -1, 2**62, 2**62])
    step = g.rng.choice([1, 1, 1, 2, 3, -1])
    start, end = (-1, -(2**62)) if step < 0 else (start, end)
    return g("Slice", x, [start], [end], [g.axis(x)], [step])


def concatenate(g, x):
    parts = [x, *(g.cast(g.pick(), x.dtype) for _ in range(g.rng.randint(1, 2)))]
    return g("Concat", *g.rng.sample(parts, len(parts)), axis=g.axis(x))


def pad(g, x):
    pads, mode = (
        [g.rng.randrange(3) for _ in range(2)],
        g.rng.choice(["constant", "edge", "reflect"]),
    )
    return g("Pad", x, pads, g.draw((), x.dtype), [g.axis(x)], mode=mode)


def repeat(g, x):
    if g.chance():
        return g("Tile", x, np.int64([g.rng.choice([1, 1, 2]) for _ in range(x.rank)]))
    need(_broadcast(x.sides, (other := g.pick()).sides))
    return g("Expand", x, g("Shape", other))


def look_up(g, x):
    if g.chance():
        rows = g.side()
        return g("Gather", g.draw((rows, g.side())), g("Mod", g.cast(x, "int64"), rows))
    need(isinstance(side := x.sides[axis := g.axis(x)], int))
    if g.chance(0.3):
        return g("GatherElements", x, g("Mod", g.cast(x, "int64"), side), axis=axis)
    indices = g.numbers.integers(-side, side, g.rng.choice([(), (3,), (2, 2)]))
    return g("Gather", x, indices, axis=axis)


def positions(g, x):
    length = g("Gather", g("Shape", x), axis := g.axis(x))
    places = g("Reshape", g("Range", 0, length, 1), [-1, *[1] * (x.rank - 1 - axis)])
    return g("Add", x, g.cast(places, x.dtype))


def unclaimed(g, x):
    if g.chance():
        return g("Atan", g.cast(x))
    return g("TopK", g.cast(x), [g.rng.randint(1, 2)], axis=g.axis(x), outputs=2)


RECIPES = [unary, binary, dense, convolution, transpose] * 3 + [reshape, cut, reduction] * 2
RECIPES += [positive_unary, divide, select, convert, along_axis, norm, product, attention, pool]
RECIPES += [resize, flatten, concatenate, pad, repeat, look_up, positions, unclaimed, convolution]
