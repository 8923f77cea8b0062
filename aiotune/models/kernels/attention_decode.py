"""Attention for one query or a few, as in a step of text generation.

Reading the cache is the whole cost, so the queries of all the heads that share keys and values go
through them together. Threads may split the keys, and a second stage then joins their partial
softmaxes (Flash-Decoding). Nothing is skipped, since to show that a hidden key is harmless means
reading it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Size, ceil_div, product
from aiotune.models.kernels.algorithm import (
    L2_FLOATS,
    LAUNCH_CYCLES,
    Algorithm,
    KernelArgs,
    share,
)
from aiotune.models.kernels.attention_parts import (
    EXP_CYCLES,
    LOWEST,
    channel_mask,
    exp_of_negative,
    load_channels,
    normalise,
    sum_each,
)
from aiotune.models.kernels.epilogue import EpilogueRow, row_start
from aiotune.models.kernels.microkernel import LINE
from aiotune.models.types import Cpu

_MAX_ROWS = 8
_PREFETCH_KEYS = 16


class DecodeAttention(Algorithm):
    """The knobs: how many `rows` of queries go together, and in how many `splits` the keys are."""

    name = "decode"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "attention" and layer.segments is None

    def configs(self) -> Iterator[Config]:
        sharing = math.prod(self.sized.shape[_first_shared_axis(self.layer) : -1])
        heights = sorted({min(rows, sharing) for rows in (2, 4, _MAX_ROWS)})
        for rows, parallel in itertools.product(heights, self.parallel_choices()):
            for splits in sorted({1, self.cpu.threads if parallel else 1}):
                yield {"rows": rows, "splits": splits, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        layer, lanes, rows = self.sized, self.cpu.lanes, config["rows"]
        axis, sizes = _first_shared_axis(self.layer), [v.shape[-1] for v in layer.inputs[1:]]
        tiles = math.prod(layer.shape[:axis]) * ceil_div(math.prod(layer.shape[axis:-1]), rows)
        depth, width = (ceil_div(size, lanes) for size in sizes)
        scattered = sum(view.shape[-1] for view in layer.inputs[1:] if view.strides[-1] != 1)
        each = 0.6 * (depth + width) + 2.5 + scattered + (EXP_CYCLES + len(layer.scores)) / lanes
        keys = ceil_div(layer.terms, lanes * config["splits"]) * lanes
        item = keys * (rows * each + sum(sizes) / L2_FLOATS) + 100 * rows
        items = tiles * config["splits"]
        joining = LAUNCH_CYCLES / 2 if config["splits"] > 1 else 0
        return self.shared(items * item, items if config["parallel"] else 1) + joining

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        _Kernel(code, self.layer, args, config).write()


def _first_shared_axis(layer: Layer) -> int:
    """From this axis on, all queries meet the same keys and values."""
    axis = len(layer.shape) - 2
    while axis and all(view.strides[axis - 1] == 0 for view in layer.inputs[1:]):
        axis -= 1
    return axis


class _Kernel:
    """An item is a tile of queries and one split of the keys. For each query it leaves a partial
    result: the weighted sum of the values, then the highest score and the total of the weights."""

    def __init__(self, code: KernelBuilder, layer: Layer, args: KernelArgs, config: Config) -> None:
        self._code, self._layer, self._args, self._config = code, layer, args, config
        self._lanes, self._rows, self._splits = code.cpu.lanes, config["rows"], config["splits"]
        self._depth, self._width = (
            ceil_div(layout.shape[-1], self._lanes) * self._lanes for layout in layer.inputs[1:]
        )
        self._partial = self._width + self._lanes
        self._key_vectors: Size = ceil_div(layer.terms, self._lanes)
        self._line = ceil_div(self._key_vectors, self._splits) * self._lanes
        self._queries = code.scratch(self._rows * self._depth)
        self._scores = code.scratch(self._rows * self._line)

    def write(self) -> None:
        code, layer, rows, splits = self._code, self._layer, self._rows, self._splits
        axis = _first_shared_axis(layer)
        sharing = product(layer.shape[axis:-1])
        tiles = ceil_div(sharing, rows)
        items, size = product(layer.shape[:axis]) * tiles, rows * self._partial
        partials = code.shared(items * splits * size) if splits > 1 else code.scratch(size)

        def place(item: Any) -> tuple[Any, Any, Any]:
            """The group of heads, the first query among all the layer's, and how many there are."""
            group, tile = code.divide(item, tiles)
            return group, group * sharing + tile * rows, code.least(sharing - tile * rows, rows)

        for item in code.stage(items * splits, None if self._config["parallel"] else 1):
            number, split = code.divide(item, splits)
            group, top, count = place(number)
            k, v = (
                memory.at(row_start(code, layout.permuted([*range(axis), -1]), group))
                for memory, layout in zip(self._args.inputs[1:], layer.inputs[1:], strict=True)
            )
            begin, end = share(code, self._key_vectors, splits, split)
            keys = begin * self._lanes, code.least(end * self._lanes, layer.terms)
            results = partials.at(item * size if splits > 1 else 0)
            self._multiply_keys(k, top, count, keys)
            for row in code.loop(count):
                self._softmax(top + row, row, keys, results.at(row * self._partial))
            self._multiply_values(v, count, keys, results)
            if splits == 1:
                self._finish(top, count, results)
        if splits > 1:
            for item in code.stage(items, ceil_div(items, 64)):
                self._finish(*place(item)[1:], partials.at(item * splits * size))

    def _vectors(self, keys: tuple[Any, Any]) -> Iterator[Any]:
        """A loop over the vectors of a range of keys, as offsets into it."""
        code, lanes = self._code, self._lanes
        for vector in code.loop(code.divide(keys[1] - keys[0] + lanes - 1, lanes)[0]):
            yield vector * lanes

    def _multiply_keys(self, k: Memory, top: Any, count: Any, keys: tuple[Any, Any]) -> None:
        code, lanes, (of_q, of_k, _) = self._code, self._lanes, self._layer.inputs
        parts = self._depth // lanes
        for row in code.loop(count):
            query = self._args.inputs[0].at(row_start(code, of_q, top + row))
            for part in code.loop(parts):
                value = load_channels(code, query, of_q, part * lanes)
                self._queries.store(row * self._depth + part * lanes, value)
        for at in self._vectors(keys):
            numbers = [code.least(keys[0] + at + lane, keys[1] - 1) for lane in range(lanes)]
            lines = [k.at(number * of_k.strides[-2]) for number in numbers]
            for row in code.loop(count):
                sums = [code.register(code.constant(0, lanes)) for _ in lines]
                for part in code.loop(parts):
                    query_part = self._queries.load(row * self._depth + part * lanes, lanes)
                    for line, register in zip(lines, sums, strict=True):
                        key_part = load_channels(code, line, of_k, part * lanes)
                        register.set(code.fma(query_part, key_part, register.get()))
                        if of_k.strides[-1] == 1 and lanes == LINE:
                            line.prefetch(_PREFETCH_KEYS * of_k.strides[-2] + part * lanes, 1)
                products = sum_each(code, [register.get() for register in sums])
                self._scores.store(row * self._line + at, products)

    def _softmax(self, query: Any, row: Any, keys: tuple[Any, Any], partial: Memory) -> None:
        """Turn a row's products into weights."""
        code, lanes, layer = self._code, self._lanes, self._layer
        scored = dataclasses.replace(layer, epilogue=layer.scores)
        starts = [row_start(code, layout, query) for layout in layer.extras]
        program = EpilogueRow(dataclasses.replace(self._args.epilogue, layer=scored), starts)
        line, best = self._scores.at(row * self._line), code.register(code.constant(LOWEST, lanes))
        for at in self._vectors(keys):
            inside, given = code.first_lanes(keys[1] - keys[0] - at, lanes), line.load(at, lanes)
            score = program.evaluate(len(layer.scores) - 1, keys[0] + at, lanes, {0: given}, inside)
            score = code.select(inside, score, -math.inf)
            line.store(at, score)
            best.set(code.most(best.get(), score))
        highest, total = code.across(code.most, best.get()), code.register(code.constant(0, lanes))
        for at in self._vectors(keys):
            weight = exp_of_negative(code, line.load(at, lanes) - highest)
            line.store(at, weight)
            total.set(total.get() + weight)
        partial.store(self._width, highest)
        partial.store(self._width + 1, code.across(Value.__add__, total.get()))

    def _multiply_values(
        self, v: Memory, count: Any, keys: tuple[Any, Any], results: Memory
    ) -> None:
        code, lanes, rows, layout = self._code, self._lanes, self._rows, self._layer.inputs[2]
        weights = [self._scores.at(code.least(row, count - 1) * self._line) for row in range(rows)]

        def panel(start: Any, vectors: int) -> None:
            columns = [start + vector * lanes for vector in range(vectors)]
            sums = [[code.register(code.constant(0, lanes)) for _ in columns] for _ in weights]
            for at in code.loop(keys[1] - keys[0]):
                line = v.at((keys[0] + at) * layout.strides[-2])
                values = [load_channels(code, line, layout, column) for column in columns]
                for column in columns[:: max(LINE // lanes, 1)] if layout.strides[-1] == 1 else ():
                    line.prefetch(_PREFETCH_KEYS * layout.strides[-2] + column, 1)
                for weight, registers in zip(weights, sums, strict=True):
                    factor = weight.load(at, lanes, 0)
                    for value, register in zip(values, registers, strict=True):
                        register.set(code.fma(factor, value, register.get()))
            for row, registers in enumerate(sums):
                for column, register in zip(columns, registers, strict=True):
                    results.store(row * self._partial + column, register.get())

        vectors = min((code.cpu.registers - 1) // (rows + 1), 8)
        whole, left = divmod(self._width // lanes, vectors)
        for number in code.loop(whole):
            panel(number * vectors * lanes, vectors)
        if left:
            panel(whole * vectors * lanes, left)

    def _finish(self, top: Any, count: Any, partials: Memory) -> None:
        code, lanes, layout = self._code, self._lanes, self._layer.output
        for row in code.loop(count):
            places = (split * self._rows + row for split in range(self._splits))
            parts = [partials.at(place * self._partial) for place in places]
            bests = [part.load(self._width) for part in parts]
            highest = functools.reduce(code.most, bests)
            factors = [exp_of_negative(code, best - highest) for best in bests]

            def joined(at: Any, count: int) -> Any:
                pairs = zip(parts, factors, strict=True)  # noqa: B023
                return sum(part.load(at, count) * factor for part, factor in pairs)

            total, start = joined(self._width + 1, 1), row_start(code, layout, top + row)
            for vector in code.loop(self._width // lanes):
                column = vector * lanes
                (value,) = normalise(code, self._layer, [joined(column, lanes)], total)
                mask = channel_mask(code, layout.shape[-1], column)
                self._args.epilogue.output.store(start + column, value, mask)
