"""Joins arrays, whichever way each lies."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import product
from aiotune.models.graph.strides import Strided, merge
from aiotune.models.kernels.algorithm import L3_FLOATS, Algorithm, KernelArgs, share
from aiotune.models.kernels.epilogue import Epilogue, row_start
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu


class Concat(Algorithm):
    name = "concat"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "concat"

    def configs(self) -> Iterator[Config]:
        return ({"parallel": parallel} for parallel in self.parallel_choices())

    def cycles(self, config: Config) -> float:
        bands = self.cpu.threads if config["parallel"] else 1
        return self.shared(self.sized.output.span / L3_FLOATS, bands)

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        axis, bands = self.layer.axis, self.cpu.threads if config["parallel"] else 1
        for band in code.stage(bands):
            done: Any = 0
            for memory, given in zip(args.inputs, self.layer.inputs, strict=True):
                layouts = (*self.layer.extras, self.layer.output)
                places = [layout.sliced(axis, done, given.shape[axis]) for layout in layouts]
                self._copy(code, (memory, given), (args.epilogue, places), bands, band)
                done += given.shape[axis]

    def _copy(
        self,
        code: KernelBuilder,
        source: tuple[Memory, Strided],
        goal: tuple[Epilogue, list[Strided]],
        bands: int,
        band: Any,
    ) -> None:
        """One thread's share of a part. Rows are cut up too, as there may be few."""
        (data, given), (epilogue, places) = source, goal
        shape, strides = merge(given.shape, [layout.strides for layout in (given, *places)])
        if strides[-1][-1] != 1:  # A single column of the output.
            shape, strides = (*shape, 1), [(*steps, 0) for steps in strides]
        reading, *others = strides
        *extras, output = (
            replace(place, shape=shape, strides=steps)
            for place, steps in zip(places, others, strict=True)
        )
        epilogue = replace(epilogue, layer=replace(self.layer, extras=tuple(extras), output=output))
        rows, panels, stride = product(shape[:-1]), Panels.of(shape[-1], self.cpu), reading[-1]
        parts = bands if isinstance(rows, int) and rows < 8 * bands else 1
        is_open = not isinstance(panels.columns, int)
        whole = panels.columns // panels.lanes if is_open else panels.count
        for item in code.loop(*share(code, rows * parts, bands, band)):
            row, part = code.divide(item, parts)
            start = row_start(code, Strided(shape, reading, given.offset), row)
            to = epilogue.of_row(row)
            for vector in code.loop(*share(code, whole, parts, part)):
                column = panels.start(code, vector)
                to.finish(column, data.load(start + column * stride, panels.lanes, stride))
            column = whole * panels.lanes
            has_tail = is_open and code.compare("lt", column, panels.columns)
            for _ in code.when(code.both(has_tail, code.compare("eq", part, 0))):
                mask = panels.mask(code, column)
                value = data.load(start + column * stride, panels.lanes, stride, mask)
                to.finish(column, value, mask)
