"""Finds which keys a mask hides from a block of queries, once for all the heads that share it.

A mask is any score program, so it is judged by the scores that it gives to a product of 0. A key
is hidden if those lie far below the best of every query in the block. Its probabilities are then
exactly 0, unless the products are large enough to close that gap, which the kernel checks. A query
that sees no key has no such gap, so its block skips nothing.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.sizes import ceil_div, product
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.attention_blocks import Block, QueryBlocks
from aiotune.models.kernels.attention_parts import (
    QueryScores,
    ScoreProgram,
    load_channels,
    matrix_start,
)
from aiotune.models.kernels.epilogue import Epilogue

_HIDDEN = 1000.0
"""The least gap that counts as a mask's. The smallest in use is 10,000."""
_EXP_UNDERFLOW = 128.0
"""A score so far below the best has a probability of 0, with room for rounding."""


@dataclass(frozen=True)
class Visible:
    """Of a block of queries. The keys outside [first, stop) are hidden."""

    first: Any
    stop: Any
    uniform_stop: Any
    """From `first` up to here, the masks have one value for all queries and keys."""
    largest_product: Value
    """The hidden keys count for nothing if no product's magnitude reaches this."""


class MaskSummary:
    """Writes the stage that summarises the mask for each block of queries."""

    def __init__(
        self, program: ScoreProgram, epilogue: Epilogue, blocks: QueryBlocks, parallel: bool
    ) -> None:
        code, layer = epilogue.code, program.layer
        self._code, self._program, self._epilogue, self._blocks = code, program, epilogue, blocks
        own = [
            axis
            for axis in range(len(layer.shape) - 2)
            if any(layout.strides[axis] != 0 for layout in layer.extras)
        ]
        sides = [side if axis in own else 1 for axis, side in enumerate(layer.shape[:-2])]
        self._numbers = Strided.packed((*sides, 1, 1)).broadcast(layer.shape)
        slots = product(sides) * blocks.slots
        self._ranges, self._limits = code.shared(3 * slots, "int64"), code.shared(slots)
        self._peaks = code.scratch(layer.inputs[1].shape[-2])
        for item in code.stage(product(sides) * blocks.items, None if parallel else 1):
            mask, number = code.divide(item, blocks.items)
            extras = (layout.permuted([*own, -2, -1]) for layout in layer.extras)
            starts = [matrix_start(code, layout, mask) for layout in extras]
            for block in blocks.of(number):
                self._summarise(mask * blocks.slots + block.slot, starts, block)

    def of(self, matrix: Any, block: Block) -> Visible:
        slot = matrix_start(self._code, self._numbers, matrix) * self._blocks.slots + block.slot
        first, stop, uniform_stop = (self._ranges.load(3 * slot + at) for at in range(3))
        return Visible(first, stop, uniform_stop, self._limits.load(slot))

    def _summarise(self, slot: Any, starts: list[Any], block: Block) -> None:
        code, lanes, keys = self._code, self._code.cpu.lanes, (block.first_key, block.key_stop)
        first, stop = code.register(block.key_stop), code.register(0)
        gap, uniform_stop = code.register(code.constant(math.inf)), code.register(0)
        for _ in code.when(code.compare("lt", *keys)):
            # A short block repeats its last vector.
            last, end = code.divide(block.count - 1, lanes)[0] * lanes, block.top + block.count
            tops = (block.top + code.least(at, last) for at in range(0, self._blocks.height, lanes))
            vectors = [QueryScores(self._program, self._epilogue, starts, top, end) for top in tops]
            floor = self._find_peaks(vectors, keys)
            for key in code.loop(*keys):
                below = floor - self._peaks.load(key)
                hidden = below > _HIDDEN
                gap.set(code.select(hidden, code.least(gap.get(), below), gap.get()))
                first.set(code.select(hidden, first.get(), code.least(first.get(), key)))
                stop.set(code.select(hidden, stop.get(), key + 1))
            uniform_stop.set(self._end_of_uniform(vectors, first.get(), stop.get()))
        for at, register in enumerate((first, stop, uniform_stop)):
            self._ranges.store(3 * slot + at, register.get())
        # The best score may fall by as much as a hidden one rises. The limit stays finite, so
        # that it also rules out products that overflow.
        limit = (gap.get() - _EXP_UNDERFLOW) / (2 * self._program.slope)
        self._limits.store(slot, code.least(limit, 1e37))

    def _find_peaks(self, vectors: list[QueryScores], keys: tuple[Any, Any]) -> Any:
        """Store each key's highest score, and give the lowest of the queries' best scores."""
        code, lanes = self._code, self._code.cpu.lanes
        best = [code.register(code.constant(-math.inf, lanes)) for _ in vectors]
        for key in code.loop(*keys):
            peaks = []
            for queries, register in zip(vectors, best, strict=True):
                score = queries.score(key, code.constant(0, lanes))
                register.set(code.most(register.get(), score))
                # A NaN must reach the output, so its key counts as visible.
                score = code.select(code.compare("eq", score, score), score, math.inf)
                peaks.append(_inside(code, queries, score, -math.inf))
            self._peaks.store(key, code.across(code.most, functools.reduce(code.most, peaks)))
        pairs = zip(vectors, best, strict=True)
        bests = (_inside(code, queries, register.get(), math.inf) for queries, register in pairs)
        return code.across(code.least, functools.reduce(code.least, bests))

    def _end_of_uniform(self, vectors: list[QueryScores], first: Value, stop: Value) -> Value:
        code = self._code
        end, expected = code.register(first), vectors[0].masks_of_first(first)
        for key in code.loop(first, stop):
            for _ in code.when(code.compare("eq", end.get(), key)):
                differences = []
                for queries in vectors:
                    for at, value in expected.items():
                        same = code.compare("eq", queries.step(at, key), value)
                        differences.append(_inside(code, queries, code.negate(same), False))
                differs = code.any(functools.reduce(Value.__or__, differences))
                end.set(code.select(differs, key, key + 1))
        return end.get()


def _inside(code: KernelBuilder, queries: QueryScores, value: Value, otherwise: Any) -> Any:
    return value if queries.inside is None else code.select(queries.inside, value, otherwise)


def largest_magnitude(code: KernelBuilder, matrix: Memory, layout: Strided, rows: Any) -> Value:
    """Among a matrix's first rows. It is NaN if any element is."""
    lanes = code.cpu.lanes
    # As integers, the magnitudes of floats keep their order, with NaN above infinity.
    largest = code.register(code.constant(0, lanes, "int32"))
    for row in code.loop(rows):
        line = matrix.at(row * layout.strides[-2])
        for vector in code.loop(ceil_div(layout.shape[-1], lanes)):
            pattern = code.reinterpret(load_channels(code, line, layout, vector * lanes), "int32")
            largest.set(code.most(largest.get(), pattern & 0x7FFFFFFF))
    return code.reinterpret(code.across(code.most, largest.get()), "float32")
