"""Products of two computed arrays. Either may be transposed, at no cost to the left one; the right
one is packed, a panel at a time, as it is needed."""

import math
from collections.abc import Iterator
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import ceil_div, product
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs, share
from aiotune.models.kernels.epilogue import epilogue_cycles, row_start
from aiotune.models.kernels.microkernel import Microkernel, column_cycles, tile_heights, tile_shapes
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu


class BatchMatmul(Algorithm):
    """The knobs: a register tile, and how many `blocks` of rows share a matrix among threads."""

    name = "batched"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "matmul"

    def panels(self, config: Config) -> Panels:
        return Panels.of(self.layer.shape[-1], self.cpu, config["vectors"])

    def configs(self) -> Iterator[Config]:
        *batch, rows, columns = self.sized.shape
        columns = columns if isinstance(self.layer.shape[-1], int) else max(columns, self.cpu.lanes)
        for shape in tile_shapes(rows, columns, self.cpu, is_open=self._has_open_rows):
            even = self.cpu.threads // math.gcd(self.cpu.threads, math.prod(batch))
            for blocks in sorted({1, min(even, ceil_div(rows, shape["rows"]))}):
                for parallel in self.parallel_choices():
                    if parallel or blocks == 1:
                        yield shape | {"blocks": blocks, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        layer, panels, height = self.sized, self.panels(config), config["rows"]
        *batch, rows, columns = layer.shape
        tiles, in_l1 = ceil_div(rows, height), layer.terms * panels.width < self.cpu.l1 / 6
        steps = column_cycles(rows, height, panels, in_l1, is_open=self._has_open_rows) / tiles
        each = layer.terms * steps + 6 * height + 20
        each += height * panels.vectors * epilogue_cycles(layer)
        packing = panels.vectors * 2 if layer.inputs[1].strides[-1] == 1 else panels.width
        items = math.prod(batch) * ceil_div(columns, panels.width) * config["blocks"]
        total = items * (ceil_div(tiles, config["blocks"]) * each + layer.terms * packing)
        return self.shared(total, items if config["parallel"] else 1)

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        layer, panels, height = self.layer, self.panels(config), config["rows"]
        rows, items = layer.shape[-2], product(layer.shape[:-2]) * config["blocks"] * panels.count
        packed = code.scratch(layer.terms * panels.width)
        for item in code.stage(items, None if config["parallel"] else 1):
            band, panel = code.divide(item, panels.count)
            matrix, block = code.divide(band, config["blocks"])
            starts = [panels.start(code, panel, vector) for vector in range(panels.vectors)]
            self._pack(code, args.inputs[1], packed, matrix, starts, panels)
            for number in code.loop(*share(code, ceil_div(rows, height), config["blocks"], block)):
                top = number * height
                top = top if self._has_open_rows else code.least(top, rows - height)
                left = code.least(rows - top, height) if self._has_open_rows else height
                self._write_tile(code, args, config, packed, (matrix * rows + top, left), starts)

    @property
    def _has_open_rows(self) -> bool:
        return not isinstance(self.layer.shape[-2], int)

    def _write_tile(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        packed: Memory,
        rows: tuple[Any, Any],
        starts: list[Any],
    ) -> None:
        """`rows` are the first and their number."""
        (top, count), left, panels = rows, self.layer.inputs[0], self.panels(config)
        first, results = row_start(code, left, top), code.scratch(config["rows"] * panels.width)
        for height in tile_heights(code, config["rows"], count):
            offsets = [code.least(at, count - 1) * left.strides[-2] for at in range(height)]
            lines = [args.inputs[0].at(first + offset) for offset in offsets]
            sums = Microkernel(code, height, panels)
            sums.accumulate(lines, left.strides[-1], packed, self.layer.terms, None)
            sums.spill(results, 0)
        for at in code.loop(count):
            row = args.epilogue.of_row(top + at)
            for vector, start in enumerate(starts):
                value = results.load(at * panels.width + vector * panels.lanes, panels.lanes)
                row.finish(start, value, panels.mask(code, start))

    def _pack(
        self,
        code: KernelBuilder,
        data: Memory,
        packed: Memory,
        matrix: Any,
        starts: list[Any],
        panels: Panels,
    ) -> None:
        right, depth, lanes = self.layer.inputs[1], self.layer.terms, panels.lanes
        *_, down, across = right.strides
        first = row_start(code, right, matrix * depth)
        masks = [panels.mask(code, start) for start in starts]
        for line in code.loop(depth):
            for vector, (start, mask) in enumerate(zip(starts, masks, strict=True)):
                value = data.load(first + line * down + start * across, lanes, across, mask)
                packed.store(line * panels.width + vector * lanes, value)
