"""Products of two computed arrays, as in attention. Either may be transposed, at no cost to the
left one; the right one is packed, a panel at a time, as it is needed."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.templates.algorithm import Algorithm, Ports, ceil_div, share
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.epilogue import epilogue_cycles, row_start
from aiotune.models.templates.tile import Tile, step_cycles, tile_shapes

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory


class Batched(Algorithm):
    """The knobs: a register tile, and how many `blocks` of rows share a matrix among threads."""

    name = "batched"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "matmul"

    @property
    def batch(self) -> int:
        return math.prod(self.layer.shape[:-2])

    def columns(self, config: Config) -> Columns:
        return Columns.of(self.layer.shape[-1], self.cpu, config["vectors"])

    def configs(self) -> Iterator[Config]:
        *_, rows, columns = self.layer.shape
        for shape in tile_shapes(rows, columns, self.cpu):
            even = self.cpu.threads // math.gcd(self.cpu.threads, self.batch)
            for blocks in sorted({1, min(even, ceil_div(rows, shape["rows"]))}):
                for parallel in self.parallel_choices():
                    if parallel or blocks == 1:
                        yield shape | {"blocks": blocks, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        layer, columns, rows = self.layer, self.columns(config), config["rows"]
        tiles = ceil_div(ceil_div(layer.shape[-2], rows), config["blocks"])
        in_l1 = layer.terms * columns.width < self.cpu.l1 / 6
        each = layer.terms * step_cycles(rows, columns, in_l1) + 6 * rows + 20
        each += rows * columns.vectors * epilogue_cycles(layer)
        packing = columns.vectors * 2 if layer.inputs[1].strides[-1] == 1 else columns.width
        items = self.batch * columns.panels * config["blocks"]
        total = items * (tiles * each + layer.terms * packing)
        return self.shared(total, items if config["parallel"] else 1)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        layer, columns, height = self.layer, self.columns(config), config["rows"]
        rows, left = layer.shape[-2], layer.inputs[0]
        items = self.batch * config["blocks"] * columns.panels
        for item in code.loop(items, parallel=config["parallel"]):
            band, panel = code.divide(item, columns.panels)
            matrix, block = code.divide(band, config["blocks"])
            starts = [columns.start(code, panel, vector) for vector in range(columns.vectors)]
            packed = self._pack(code, ports.inputs[1], matrix, starts, columns)
            for number in code.loop(*share(code, ceil_div(rows, height), config["blocks"], block)):
                top = code.let(matrix * rows + code.least(number * height, rows - height))
                first = row_start(code, left, top)
                lines = [ports.inputs[0].at(first + at * left.strides[-2]) for at in range(height)]
                tile = Tile(code, height, columns)
                tile.accumulate(lines, left.strides[-1], packed, layer.terms, None)
                for row, sums in enumerate(tile.sums):
                    finish = ports.epilogue.of_row(top + row)
                    for start, register in zip(starts, sums, strict=True):
                        finish(start, register.get(), columns.lanes)

    def _pack(
        self, code: "Code", data: "Memory", matrix: Any, starts: list[Any], columns: Columns
    ) -> "Memory":
        right, depth, lanes = self.layer.inputs[1], self.layer.terms, columns.lanes
        *_, down, across = right.strides
        first = row_start(code, right, matrix * depth)
        packed = code.scratch(depth * columns.width)
        for line in code.loop(depth):
            for vector, start in enumerate(starts):
                value = data.load(first + line * down + start * across, lanes, across)
                packed.store(line * columns.width + vector * lanes, value, lanes)
        return packed
