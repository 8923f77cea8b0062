"""What the algorithms for attention share: the score program, the exponential and transposes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Layer
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.epilogue import Epilogue, EpilogueRow, row_start

LOWEST = float(np.finfo(np.float32).min)
"""Where a running maximum starts. From -inf, a score of -inf would give NaN and not 0."""
EXP_CYCLES = 7

_ROUNDER = 1.5 * 2**23 + 127  # Leaves a float's exponent in the last bits of a sum.
_UNDERFLOW = -127 * math.log(2)  # Here that exponent is 0, which makes the power exactly 0.
# A minimax fit of 2 ** x for |x| up to 1 / 2, within 2e-7.
_EXP2 = 1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273


def exp_of_negative(code: KernelBuilder, x: Value) -> Any:
    """For x up to 0, in two thirds of the general function's time. Its error grows with -x, as a
    softmax's term shrinks far faster. NaN stays NaN."""
    x = code.most(x, _UNDERFLOW)
    rounded = code.fma(x, 1 / math.log(2), _ROUNDER)
    rest = code.fma(x, 1 / math.log(2), _ROUNDER - rounded)
    power: Any = _EXP2[-1]
    for coefficient in reversed(_EXP2[:-1]):
        power = code.fma(power, rest, coefficient)
    return power * code.reinterpret(code.reinterpret(rounded, "int32") << 23, "float32")


def normalise(code: KernelBuilder, layer: Layer, sums: Iterable[Value], total: Value) -> list[Any]:
    """Divide weighted sums of values by the `total` of their weights. With no keys they are 0."""
    factor = 1.0 / total
    match dict(layer.options).get("guard"):
        case "nan":
            counts = total > 0.0
        case "blind":
            counts = code.negate(code.compare("eq", total, 0.0))
        case _:
            counts = code.compare("lt", 0, layer.terms)
    return [code.select(counts, value * factor, 0.0) for value in sums]


def matrix_start(code: KernelBuilder, layout: Strided, matrix: Any) -> Any:
    """Where the matrix of that number starts. They are counted over all axes but the last two."""
    return row_start(code, layout.permuted(range(len(layout.shape) - 1)), matrix)


def load_channels(code: KernelBuilder, row: Memory, layout: Strided, start: Any) -> Value:
    """A vector of a query, a key or a value, from the channel `start`. Past their end it is 0."""
    lanes, size, stride = code.cpu.lanes, layout.shape[-1], layout.strides[-1]
    if (mask := channel_mask(code, size, start)) is None:
        return row.load(start * stride, lanes, stride)
    value: Value = code.select(mask, row.load(start * stride, lanes, stride, mask), 0.0)
    return value


def channel_mask(code: KernelBuilder, size: int, start: Any) -> Value | None:
    lanes = code.cpu.lanes
    if size % lanes == 0 or (isinstance(start, int) and start + lanes <= size):
        return None
    return code.first_lanes(size - start, lanes)


def transpose(code: KernelBuilder, rows: Sequence[Value]) -> list[Value]:
    """Of as many vectors as each has lanes."""
    rows, span = list(rows), len(rows)
    while span := span // 2:
        for at in (at for at in range(len(rows)) if not at & span):
            rows[at], rows[at + span] = _swap_blocks(code, rows[at], rows[at + span], span)
    return rows


def sum_each(code: KernelBuilder, rows: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of `rows[i]`."""
    span = 1
    while len(rows) > 1:
        pairs = (_swap_blocks(code, a, b, span) for a, b in zip(rows[::2], rows[1::2], strict=True))
        rows, span = [low + high for low, high in pairs], 2 * span
    return rows[0]


def _swap_blocks(code: KernelBuilder, a: Value, b: Value, span: int) -> tuple[Value, Value]:
    """Exchange the odd blocks of `span` lanes in `a` with the even ones in `b`."""
    low = [at + (a.lanes - span) * bool(at & span) for at in range(a.lanes)]
    return code.shuffle([a, b], low), code.shuffle([a, b], [at + span for at in low])


class ScoreProgram:
    """What a layer's `scores` do, as far as that is known before they run."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.steps = layer, layer.scores
        self.last = len(self.steps) - 1
        self._of_product = self._reached(
            at for at, step in enumerate(self.steps) if step.op == RESULT
        )
        of_arrays = self._reached(
            at for at, step in enumerate(self.steps) if step.op in (EXTRA, TAKE)
        )
        used = {used for at in self._of_product for used in self.steps[at].uses}
        self.masks = sorted(used & of_arrays - self._of_product)
        """The steps through which masks and biases enter the work on the product."""

    @functools.cached_property
    def same_for_all_keys(self) -> list[int]:
        varying = self._reached(
            at
            for at, step in enumerate(self.steps)
            if step.op in (EXTRA, TAKE) and self.layer.extras[int(step.detail)].strides[-1] != 0
        )
        return sorted(set(range(len(self.steps))) - varying - self._of_product)

    @functools.cached_property
    def slope(self) -> float:
        """A bound on how much a score changes for each unit of the product. It may be infinite."""
        slopes: list[float] = []
        for at, step in enumerate(self.steps):
            operands = [slopes[used] for used in step.uses]
            constants = [self.steps[used] for used in step.uses if self.steps[used].op == CONSTANT]
            if at not in self._of_product:
                slope = 0.0
            elif step.op == RESULT:
                slope = 1.0
            elif step.op in ("add", "subtract"):
                slope = sum(operands)
            elif step.op in ("where", "maximum", "minimum", "tanh", "abs"):
                slope = max(operands)
            elif step.op == "multiply" and constants:
                slope = max(operands) * abs(float(constants[0].detail))
            else:
                slope = math.inf
            slopes.append(math.inf if math.isnan(slope) else slope)
        return slopes[-1]

    def _reached(self, sources: Iterable[int]) -> set[int]:
        reached = set(sources)
        for at, step in enumerate(self.steps):
            if reached.intersection(step.uses):
                reached.add(at)
        return reached


class QueryScores:
    """Runs the score program on a vector of queries, one key at a time.

    `starts` says where their matrix starts in each extra. Lanes from `stop` on read nothing.
    """

    def __init__(
        self,
        program: ScoreProgram,
        epilogue: Epilogue,
        starts: Sequence[Any],
        query: Any,
        stop: Any,
    ) -> None:
        code, layer, rank = epilogue.code, program.layer, len(program.layer.shape)
        swapped = (*range(rank - 2), rank - 1, rank - 2)
        extras = tuple(layout.permuted(swapped) for layout in layer.extras)
        self._epilogue = dataclasses.replace(
            epilogue, layer=dataclasses.replace(layer, extras=extras, epilogue=layer.scores)
        )
        self._program, self._starts, self._query = program, starts, query
        self._lanes, queries = code.cpu.lanes, layer.shape[-2]
        is_whole = isinstance(queries, int) and queries % self._lanes == 0
        is_whole = is_whole and layer.segments is None
        self.inside = None if is_whole else code.first_lanes(stop - query, self._lanes)
        self._known: dict[int, Value] = {}
        for at in program.same_for_all_keys:
            self._known[at] = self.step(at, 0)

    def step(self, at: int, key: Any, given: Mapping[int, Value] | None = None) -> Value:
        known = {**self._known, **(given or {})}
        return self._row(key).evaluate(at, self._query, self._lanes, known, self.inside)

    def score(self, key: Any, product: Value, masks: Mapping[int, Value] | None = None) -> Value:
        """`masks` are the values of `ScoreProgram.masks`, if they are known."""
        value = self.step(self._program.last, key, {0: product, **(masks or {})})
        return self._epilogue.code.spread(value, self._lanes)

    def masks_of_first(self, key: Any) -> dict[int, Value]:
        """Those of the first query, as scalars."""
        return {at: self._row(key).evaluate(at, self._query, 1, {}) for at in self._program.masks}

    def _row(self, key: Any) -> EpilogueRow:
        pairs = zip(self._starts, self._epilogue.layer.extras, strict=True)
        return EpilogueRow(self._epilogue, [at + key * item.strides[-2] for at, item in pairs])
