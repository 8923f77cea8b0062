"""Attention for blocks of queries, with an online softmax over blocks of keys (FlashAttention).

Everything is held transposed, with queries along the lanes: the scores are K Q^T and the result is
V^T P^T. So K and V are read where they lie, one element at a time, whatever their strides and the
head's size, and the softmax needs no sum across lanes. Only Q and the result are transposed.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory, Register
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import ceil_div, product
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs
from aiotune.models.kernels.attention_blocks import Block, QueryBlocks
from aiotune.models.kernels.attention_mask import MaskSummary, Visible, largest_magnitude
from aiotune.models.kernels.attention_parts import (
    EXP_CYCLES,
    LOWEST,
    QueryScores,
    ScoreProgram,
    channel_mask,
    exp_of_negative,
    load_channels,
    matrix_start,
    normalise,
    transpose,
)
from aiotune.models.kernels.microkernel import FLOAT32, LINE, Microkernel, step_cycles
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu

_TILES = {32: ((8, 3), (6, 4), (4, 4), (8, 2), (12, 2)), 16: ((4, 3), (6, 2), (4, 2))}
"""Rows and vectors, by the number of registers."""
_KEY_BLOCKS = 48, 96, 192
"""Each is a multiple of every tile's rows."""
_PREFETCH_CYCLES, _MISS_CYCLES = 0.5, 6.0
"""For each line, as measured on Whisper's encoder."""


class FlashAttention(Algorithm):
    """The knobs: a register tile of `rows` keys or channels by `vectors` of queries, the `keys` in
    a block, and whether to `prefetch` the rows that come next."""

    name = "flash"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "attention"

    def configs(self) -> Iterator[Config]:
        tiles = _TILES[32 if self.cpu.registers >= 32 else 16]
        blocks = [keys for keys in _KEY_BLOCKS if keys <= max(2 * self.sized.terms, _KEY_BLOCKS[0])]
        choices = itertools.product(tiles, blocks, [False, True], self.parallel_choices())
        for (rows, vectors), keys, prefetch, parallel in choices:
            tile = {"rows": rows, "vectors": vectors}
            yield tile | {"keys": keys, "prefetch": prefetch, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        layer, lanes, rows = self.sized, self.cpu.lanes, config["rows"]
        *batch, queries, width = layer.shape
        keys, depth = layer.terms, layer.inputs[0].shape[-1]

        is_far = 4 * layer.output.span * 4 > self.cpu.l2  # With Q, K and V, which are as large.
        waiting = _PREFETCH_CYCLES if config["prefetch"] else _MISS_CYCLES * is_far

        def block(vectors: int) -> float:
            panels, spills = Panels(vectors * lanes, lanes, vectors), rows * vectors + 10
            in_l1 = (depth + width + config["keys"]) * panels.width * 4 < self.cpu.l1
            step = step_cycles(rows, panels, in_l1, FLOAT32)
            scores = ceil_div(keys, rows) * (depth * step + spills)
            softmax = keys * (vectors * EXP_CYCLES + max(4, vectors * len(layer.scores) / 2))
            values = width / rows * (keys * step + ceil_div(keys, config["keys"]) * 2 * spills)
            transposes = (depth + width) * vectors * (math.log2(lanes) + 2)
            waits = (depth + width) / LINE * (keys + panels.width) * waiting
            return float(scores + softmax + values + transposes + waits + 100)

        length = queries if layer.segments is None else keys
        matrices = math.prod(batch) * ceil_div(queries, max(length, 1))
        whole, left = divmod(ceil_div(length, lanes), config["vectors"])
        total = matrices * (whole * block(config["vectors"]) + (left and block(left)))
        items = matrices * (whole + bool(left))
        return self.shared(total, items if config["parallel"] else 1)

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        _Kernel(code, self.layer, args, config).write()


@dataclass(frozen=True)
class _Rows:
    """One matrix of an array, from some row on."""

    memory: Memory
    layout: Strided

    def after(self, rows: Any) -> "_Rows":
        return _Rows(self.memory.at(rows * self.layout.strides[-2]), self.layout)

    def tile(self, top: Any, height: int, count: Any) -> list[Memory]:
        """So many rows. Those from `count` on repeat the one before it."""
        least = self.memory.code.least
        return [self.after(least(top + at, count - 1)).memory for at in range(height)]

    def prefetch(self, rows: int, channel: Any) -> None:
        for row in range(rows if self.layout.strides[-1] == 1 else 0):
            self.memory.prefetch(row * self.layout.strides[-2] + channel)


@dataclass(frozen=True)
class _Head:
    """The work on one block of queries. `q` and `output` start at its top."""

    matrix: Any
    block: Block
    q: _Rows
    k: _Rows
    v: _Rows
    output: _Rows
    visible: Visible | None


class _Kernel:
    """An item is a block of queries of one head. Its scratch has one line for each channel or key,
    with as many vectors as the block has."""

    def __init__(self, code: KernelBuilder, layer: Layer, args: KernelArgs, config: Config) -> None:
        self._code, self._layer, self._args, self._config = code, layer, args, config
        self._program, self._lanes = ScoreProgram(layer), code.cpu.lanes
        self._height = config["vectors"] * self._lanes
        depth, width = (
            ceil_div(layout.shape[-1], self._lanes) * self._lanes for layout in layer.inputs[1:]
        )
        self._queries, self._sums, self._scores, self._totals = (
            code.scratch(lines * self._height) for lines in (depth, width, config["keys"], 1)
        )
        self._measured, self._largest_key = code.register(-1), code.register(code.constant(0))
        """The keys that were last measured, and their largest magnitude."""

    def write(self) -> None:
        code, layer, config, epilogue = self._code, self._layer, self._config, self._args.epilogue
        blocks, summary = QueryBlocks(epilogue, config["vectors"]), None
        if self._program.masks and math.isfinite(self._program.slope):
            summary = MaskSummary(self._program, epilogue, blocks, config["parallel"])
        items = product(layer.shape[:-2]) * blocks.items
        for item in code.stage(items, None if config["parallel"] else 1):
            matrix, number = code.divide(item, blocks.items)
            for block in blocks.of(number):
                self._write_block(matrix, block, summary.of(matrix, block) if summary else None)

    def _write_block(self, matrix: Any, block: Block, visible: Visible | None) -> None:
        code, layer = self._code, self._layer
        memories = (*self._args.inputs, self._args.epilogue.output)
        q, k, v, output = (
            _Rows(memory.at(matrix_start(code, layout, matrix)), layout)
            for memory, layout in zip(memories, (*layer.inputs, layer.output), strict=True)
        )
        head = _Head(matrix, block, q.after(block.top), k, v, output.after(block.top), visible)
        vectors = code.divide(block.count + self._lanes - 1, self._lanes)[0]
        self._transpose_queries(head, vectors)
        keys = self._needed_keys(head)
        for size in self._block_sizes():
            for _ in code.when(code.compare("eq", vectors, size)):
                self._attend(Panels(0, self._lanes, size), head, *keys)
        self._finish(head, vectors)

    def _block_sizes(self) -> list[int]:
        """How many vectors a block may have."""
        queries, most = self._layer.shape[-2], self._config["vectors"]
        if not isinstance(queries, int) or self._layer.segments is not None:
            return list(range(1, most + 1))
        vectors = ceil_div(queries, self._lanes)
        return sorted({min(vectors, most), vectors % most or most})

    def _transpose_queries(self, head: _Head, vectors: Any) -> None:
        code, lanes, layout = self._code, self._lanes, head.q.layout
        for vector in code.loop(vectors):
            rows = head.q.tile(vector * lanes, lanes, head.block.count)
            for part in code.loop(ceil_div(layout.shape[-1], lanes)):
                loaded = [load_channels(code, row, layout, part * lanes) for row in rows]
                for at, line in enumerate(transpose(code, loaded)):
                    self._queries.store(((part * lanes + at) * vectors + vector) * lanes, line)

    def _needed_keys(self, head: _Head) -> tuple[Any, Any]:
        """The visible keys, if leaving out the others changes nothing, and else all of them."""
        code, block, visible = self._code, head.block, head.visible
        if visible is None:
            return block.first_key, block.key_stop
        first, stop = code.register(block.first_key), code.register(block.key_stop)
        count = block.key_stop - block.first_key

        def largest(rows: _Rows, top: Any, count: Any) -> Value:
            return largest_magnitude(code, rows.after(top).memory, rows.layout, count)

        for _ in code.when(visible.stop - visible.first < count):
            place = head.matrix * head.k.layout.shape[-2] + block.first_key
            for _ in code.when(code.negate(code.compare("eq", self._measured.get(), place))):
                # A value that is not finite gives NaN even with a probability of 0.
                nan_or_zero = largest(head.v, block.first_key, count) * 0.0
                self._largest_key.set(largest(head.k, block.first_key, count) + nan_or_zero)
                self._measured.set(place)
            term = largest(head.q, 0, block.count) * self._largest_key.get()
            for _ in code.when(term * float(head.q.layout.shape[-1]) < visible.largest_product):
                first.set(visible.first)
                stop.set(visible.stop)
        return first.get(), stop.get()

    def _attend(self, panels: Panels, head: _Head, first: Any, stop: Any) -> None:
        """Leave the weighted sums of the values in scratch, and the totals of their weights."""
        code, layer, lanes, size = self._code, self._layer, self._lanes, self._config["keys"]
        columns, top, epilogue = range(0, panels.width, lanes), head.block.top, self._args.epilogue
        best = [code.register(code.constant(LOWEST, lanes)) for _ in columns]
        totals = [code.register(code.constant(0, lanes)) for _ in columns]
        for at in code.loop(layer.shape[-1] * panels.vectors):
            self._sums.store(at * lanes, code.constant(0, lanes))
        starts = [matrix_start(code, layout, head.matrix) for layout in layer.extras]
        for number in code.loop(code.divide(stop - first + size - 1, size)[0]):
            start = first + number * size
            count = code.least(stop - start, size)
            self._multiply_keys(panels, head, start, count, number * size)
            before, end = [register.get() for register in best], top + head.block.count
            scores = [QueryScores(self._program, epilogue, starts, top + at, end) for at in columns]
            self._score(scores, best, start, count, head.visible)
            after = [register.get() for register in best]
            factors = [exp_of_negative(code, a - b) for a, b in zip(before, after, strict=True)]
            added = self._exponentiate(after, count)
            for total, factor, more in zip(totals, factors, added, strict=True):
                total.set(code.fma(total.get(), factor, more))
            self._multiply_values(panels, head.v.after(start), count, factors)
        for at, total in zip(columns, totals, strict=True):
            self._totals.store(at, total.get())

    def _multiply_keys(
        self, panels: Panels, head: _Head, start: Any, count: Any, done: Any
    ) -> None:
        """The item has been through `done` keys before these."""
        code, rows, layout = self._code, self._config["rows"], head.k.layout
        stride, (lines, left) = layout.strides[-1], divmod(layout.shape[-1], LINE)

        def multiply(sums: Microkernel, keys: list[Memory], channel: Any, steps: int) -> None:
            queries = self._queries.at(channel * panels.width)
            sums.accumulate(
                [key.at(channel * stride) for key in keys], stride, queries, steps, None
            )

        for tile in code.loop(code.divide(count + rows - 1, rows)[0]):
            top = tile * rows
            sums, keys = Microkernel(code, rows, panels), head.k.after(start).tile(top, rows, count)
            for line in code.loop(lines):
                if self._config["prefetch"]:
                    self._prefetch(head, start + top, done + top, line * LINE)
                multiply(sums, keys, line * LINE, LINE)
            if left:
                multiply(sums, keys, lines * LINE, left)
            sums.spill(self._scores, top * panels.width)

    def _prefetch(self, head: _Head, key: Any, done: Any, channel: Any) -> None:
        """Ask for a line of the next keys and of these values; and at first, of the output and of
        the next queries. A head's rows lie too far apart for the CPU to foresee them."""
        code, rows = self._code, self._config["rows"]
        head.k.after(key + rows).prefetch(rows, channel)
        head.v.after(key).prefetch(rows, channel)
        for _ in code.when(code.compare("lt", done, 2 * self._height)):
            query = code.divide(done, 2)[0]
            head.output.after(query).prefetch(rows // 2, channel)
            head.q.after(self._height + query).prefetch(rows // 2, channel)

    def _score(
        self,
        scores: list[QueryScores],
        best: list[Register],
        start: Any,
        count: Any,
        visible: Visible | None,
    ) -> None:
        """Turn a block's products into scores, and raise each query's best."""
        code, lanes = self._code, self._lanes

        def run(begin: Any, end: Any, masks: dict[int, Value] | None) -> None:
            for key in code.loop(begin, end):
                for vector, (queries, register) in enumerate(zip(scores, best, strict=True)):
                    at = (key * len(scores) + vector) * lanes
                    score = queries.score(start + key, self._scores.load(at, lanes), masks)
                    self._scores.store(at, score)
                    register.set(code.most(register.get(), score))

        uniform = 0
        if visible is not None:
            uniform = code.most(code.least(visible.uniform_stop - start, count), 0)
            uniform = code.select(visible.first <= start, uniform, 0)
            run(0, uniform, scores[0].masks_of_first(start))
        run(uniform, count, None)

    def _exponentiate(self, best: list[Value], count: Any) -> list[Value]:
        """Turn the scores into weights, and give their sums."""
        code, lanes = self._code, self._lanes
        sums = [code.register(code.constant(0, lanes)) for _ in best]
        for key in code.loop(count):
            for vector, (highest, register) in enumerate(zip(best, sums, strict=True)):
                at = (key * len(best) + vector) * lanes
                weight = exp_of_negative(code, self._scores.load(at, lanes) - highest)
                self._scores.store(at, weight)
                register.set(register.get() + weight)
        return [register.get() for register in sums]

    def _multiply_values(self, panels: Panels, v: _Rows, count: Any, factors: list[Value]) -> None:
        """`factors` bring the earlier blocks' sums to the new maximum."""
        code, rows, layout = self._code, self._config["rows"], v.layout

        def tile(top: Any, height: int) -> None:
            sums = Microkernel(code, height, panels)
            sums.restore(self._sums, top * panels.width)
            for registers in sums.sums:
                for register, factor in zip(registers, factors, strict=True):
                    register.set(register.get() * factor)
            first = v.memory.at(top * layout.strides[-1])
            lines = [first.at(at * layout.strides[-1]) for at in range(height)]
            sums.accumulate(lines, layout.strides[-2], self._scores, count, None)
            sums.spill(self._sums, top * panels.width)

        whole, left = divmod(layout.shape[-1], rows)
        for number in code.loop(whole):
            tile(number * rows, rows)
        if left:
            tile(whole * rows, left)

    def _finish(self, head: _Head, vectors: Any) -> None:
        code, lanes, width = self._code, self._lanes, self._layer.shape[-1]
        for vector in code.loop(vectors):
            total = self._totals.load(vector * lanes, lanes)
            outputs = head.output.tile(vector * lanes, lanes, head.block.count)
            for part in code.loop(ceil_div(width, lanes)):
                channels = (part * lanes + at for at in range(lanes))
                sums = [self._sums.load((at * vectors + vector) * lanes, lanes) for at in channels]
                rows = transpose(code, normalise(code, self._layer, sums, total))
                mask = channel_mask(code, width, part * lanes)
                # Lanes past the last query land on its row, which is then written last.
                for output, row in zip(outputs[::-1], rows[::-1], strict=True):
                    output.store(part * lanes, row, mask)
