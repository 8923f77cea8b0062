"""Attention for blocks of queries, with an online softmax over blocks of keys (FlashAttention).

Everything is held transposed, with queries along the lanes: the scores are K Q^T and the result is
V^T P^T. So K and V are read where they lie, one element at a time, whatever their strides and the
head's size, and the softmax needs no sum across lanes. Only Q and the result are transposed.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory, Register
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import ceil_div, product
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs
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


class FlashAttention(Algorithm):
    """The knobs: a register tile of `rows` keys or channels by `vectors` of queries, the `keys` in
    a block, and whether to `prefetch` the next keys and values."""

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

        def block(vectors: int) -> float:
            panels, spills = Panels(vectors * lanes, lanes, vectors), rows * vectors + 10
            in_l1 = (depth + width + config["keys"]) * panels.width * 4 < self.cpu.l1
            step = step_cycles(rows, panels, in_l1, FLOAT32)
            scores = ceil_div(keys, rows) * (depth * step + spills)
            softmax = keys * (vectors * EXP_CYCLES + max(4, vectors * len(layer.scores) / 2))
            values = width / rows * (keys * step + ceil_div(keys, config["keys"]) * 2 * spills)
            transposes = (depth + width) * vectors * (math.log2(lanes) + 2)
            return float(scores + softmax + values + transposes + keys * config["prefetch"] + 100)

        whole, left = divmod(ceil_div(queries, lanes), config["vectors"])
        total = math.prod(batch) * (whole * block(config["vectors"]) + (left and block(left)))
        items = math.prod(batch) * (whole + bool(left))
        return self.shared(total, items if config["parallel"] else 1)

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        _Kernel(code, self.layer, args, config).write()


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

    def write(self) -> None:
        code, layer, config, summary = self._code, self._layer, self._config, None
        if self._program.masks and math.isfinite(self._program.slope):
            epilogue = self._args.epilogue
            summary = MaskSummary(self._program, epilogue, config["vectors"], config["parallel"])
        blocks = ceil_div(layer.shape[-2], self._height)
        measured = code.register(-1), code.register(code.constant(0))
        items = product(layer.shape[:-2]) * blocks
        for item in code.stage(items, None if config["parallel"] else 1):
            matrix, block = code.divide(item, blocks)
            top = block * self._height
            count = code.least(layer.shape[-2] - top, self._height)
            vectors = code.divide(count + self._lanes - 1, self._lanes)[0]
            pairs = zip(self._args.inputs, layer.inputs, strict=True)
            q, k, v = (memory.at(matrix_start(code, layout, matrix)) for memory, layout in pairs)
            q = q.at(top * layer.inputs[0].strides[-2])
            self._transpose_queries(q, count, vectors)
            span, visible = (0, layer.terms), None
            if summary is not None:
                visible = summary.of(matrix, block)
                span = self._needed_keys(visible, (q, k, v), count, matrix, measured)
            for size in self._block_sizes():
                for _ in code.when(code.compare("eq", vectors, size)):
                    self._attend(Panels(0, self._lanes, size), (k, v), (matrix, top), span, visible)
            self._finish(matrix, top, count, vectors)

    def _block_sizes(self) -> list[int]:
        """How many vectors a block may have."""
        queries, most = self._layer.shape[-2], self._config["vectors"]
        if not isinstance(queries, int):
            return list(range(1, most + 1))
        vectors = ceil_div(queries, self._lanes)
        return sorted({min(vectors, most), vectors % most or most})

    def _transpose_queries(self, q: Memory, count: Any, vectors: Any) -> None:
        code, lanes, layout = self._code, self._lanes, self._layer.inputs[0]
        for vector in code.loop(vectors):
            rows = [code.least(vector * lanes + at, count - 1) for at in range(lanes)]
            for part in code.loop(ceil_div(layout.shape[-1], lanes)):
                lines = (q.at(row * layout.strides[-2]) for row in rows)
                loaded = [load_channels(code, line, layout, part * lanes) for line in lines]
                for at, line in enumerate(transpose(code, loaded)):
                    self._queries.store(((part * lanes + at) * vectors + vector) * lanes, line)

    def _needed_keys(
        self,
        visible: Visible,
        matrices: tuple[Memory, Memory, Memory],
        count: Any,
        matrix: Any,
        measured: tuple[Register, Register],
    ) -> tuple[Value, Value]:
        """The visible keys, if leaving out the others changes nothing, and else all of them.

        `measured` is the matrix whose keys were last measured, and their largest magnitude.
        """
        code, layer, (q, k, v) = self._code, self._layer, matrices
        (of_q, of_k, of_v), keys, (number, largest) = layer.inputs, layer.terms, measured
        first, stop = code.register(0), code.register(keys)
        for _ in code.when(visible.stop - visible.first < keys):
            for _ in code.when(code.negate(code.compare("eq", number.get(), matrix))):
                # A value that is not finite gives NaN even with a probability of 0.
                nan_or_zero = largest_magnitude(code, v, of_v, keys) * 0.0
                largest.set(largest_magnitude(code, k, of_k, keys) + nan_or_zero)
                number.set(matrix)
            bound = largest_magnitude(code, q, of_q, count) * largest.get() * float(of_q.shape[-1])
            for _ in code.when(bound < visible.largest_product):
                first.set(visible.first)
                stop.set(visible.stop)
        return first.get(), stop.get()

    def _attend(
        self,
        panels: Panels,
        matrices: tuple[Memory, Memory],
        place: tuple[Any, Any],
        span: tuple[Any, Any],
        visible: Visible | None,
    ) -> None:
        """Leave the weighted sums of the values in scratch, and the totals of their weights."""
        code, layer, lanes, size = self._code, self._layer, self._lanes, self._config["keys"]
        (matrix, top), (first, stop) = place, span
        columns = range(0, panels.width, lanes)
        best = [code.register(code.constant(LOWEST, lanes)) for _ in columns]
        totals = [code.register(code.constant(0, lanes)) for _ in columns]
        for at in code.loop(layer.shape[-1] * panels.vectors):
            self._sums.store(at * lanes, code.constant(0, lanes))
        starts = [matrix_start(code, layout, matrix) for layout in layer.extras]
        for block in code.loop(code.divide(stop - first + size - 1, size)[0]):
            start = first + block * size
            count = code.least(stop - start, size)
            pairs = zip(matrices, layer.inputs[1:], strict=True)
            k, v = (memory.at(start * layout.strides[-2]) for memory, layout in pairs)
            self._multiply_keys(panels, k, count)
            before, epilogue = [register.get() for register in best], self._args.epilogue
            scores = [QueryScores(self._program, epilogue, starts, top + at) for at in columns]
            self._score(scores, best, start, count, visible)
            after = [register.get() for register in best]
            factors = [exp_of_negative(code, a - b) for a, b in zip(before, after, strict=True)]
            added = self._exponentiate(after, count, k, v)
            for total, factor, more in zip(totals, factors, added, strict=True):
                total.set(code.fma(total.get(), factor, more))
            self._multiply_values(panels, v, count, factors)
        for at, total in zip(columns, totals, strict=True):
            self._totals.store(at, total.get())

    def _multiply_keys(self, panels: Panels, k: Memory, count: Any) -> None:
        code, rows, layout = self._code, self._config["rows"], self._layer.inputs[1]
        for tile in code.loop(code.divide(count + rows - 1, rows)[0]):
            keys = (code.least(tile * rows + at, count - 1) for at in range(rows))
            lines = [k.at(key * layout.strides[-2]) for key in keys]
            sums = Microkernel(code, rows, panels)
            sums.accumulate(lines, layout.strides[-1], self._queries, layout.shape[-1], None)
            sums.spill(self._scores, tile * rows * panels.width)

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

    def _exponentiate(self, best: list[Value], count: Any, k: Memory, v: Memory) -> list[Value]:
        """Turn the scores into weights, and give their sums."""
        code, lanes, (_, of_k, of_v) = self._code, self._lanes, self._layer.inputs
        sums = [code.register(code.constant(0, lanes)) for _ in best]
        for key in code.loop(count):
            for memory, layout, ahead in ((v, of_v, 0), (k, of_k, self._config["keys"])):
                if self._config["prefetch"] and layout.strides[-1] == 1:
                    for at in range(0, layout.shape[-1], LINE):
                        memory.prefetch((key + ahead) * layout.strides[-2] + at)
            for vector, (highest, register) in enumerate(zip(best, sums, strict=True)):
                at = (key * len(best) + vector) * lanes
                weight = exp_of_negative(code, self._scores.load(at, lanes) - highest)
                self._scores.store(at, weight)
                register.set(register.get() + weight)
        return [register.get() for register in sums]

    def _multiply_values(self, panels: Panels, v: Memory, count: Any, factors: list[Value]) -> None:
        """`factors` bring the earlier blocks' sums to the new maximum."""
        code, rows, layout = self._code, self._config["rows"], self._layer.inputs[2]

        def tile(top: Any, height: int) -> None:
            sums = Microkernel(code, height, panels)
            sums.restore(self._sums, top * panels.width)
            for registers in sums.sums:
                for register, factor in zip(registers, factors, strict=True):
                    register.set(register.get() * factor)
            first = v.at(top * layout.strides[-1])
            lines = [first.at(at * layout.strides[-1]) for at in range(height)]
            sums.accumulate(lines, layout.strides[-2], self._scores, count, None)
            sums.spill(self._sums, top * panels.width)

        whole, left = divmod(layout.shape[-1], rows)
        for number in code.loop(whole):
            tile(number * rows, rows)
        if left:
            tile(whole * rows, left)

    def _finish(self, matrix: Any, top: Any, count: Any, vectors: Any) -> None:
        code, lanes, layout = self._code, self._lanes, self._layer.output
        start = matrix_start(code, layout, matrix) + top * layout.strides[-2]
        output, width = self._args.epilogue.output.at(start), layout.shape[-1]
        for vector in code.loop(vectors):
            total = self._totals.load(vector * lanes, lanes)
            for part in code.loop(ceil_div(width, lanes)):
                channels = (part * lanes + at for at in range(lanes))
                sums = [self._sums.load((at * vectors + vector) * lanes, lanes) for at in channels]
                rows = transpose(code, normalise(code, self._layer, sums, total))
                mask = channel_mask(code, width, part * lanes)
                # Lanes past the last query land on its row, which is then written last.
                for at in reversed(range(lanes)):
                    row = code.least(vector * lanes + at, count - 1)
                    output.store(row * layout.strides[-2] + part * lanes, rows[at], mask)
