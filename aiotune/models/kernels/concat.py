"""Joins arrays, whichever way each lies."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.layers.strides import Strided, merge
from aiotune.models.templates.algorithm import L3_FLOATS, LAUNCH_CYCLES, Algorithm, Ports
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.epilogue import row_start

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code


class Concat(Algorithm):
    name = "concat"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "concat"

    def configs(self) -> Iterator[Config]:
        return ({"parallel": parallel} for parallel in self.parallel_choices())

    def cycles(self, config: Config) -> float:
        total = self.layer.output.span / L3_FLOATS
        launches = LAUNCH_CYCLES * len(self.layer.inputs)
        return total / self.cpu.threads + launches if config["parallel"] else total

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        axis, done = self.layer.axis, 0
        for memory, given in zip(ports.inputs, self.layer.inputs, strict=True):
            place = self.layer.output.sliced(axis, range(done, done := done + given.shape[axis]))
            shape, (reading, writing) = merge(given.shape, [given.strides, place.strides])
            if writing[-1] != 1:  # A single column of the output.
                shape, reading, writing = (*shape, 1), (*reading, 0), (*writing, 0)
            source = Strided(shape, reading, given.offset)
            goal = Strided(shape, writing, place.offset)
            columns = Columns.of(shape[-1], self.cpu)
            for row in code.loop(math.prod(shape[:-1]), parallel=config["parallel"]):
                start, to = row_start(code, source, row), row_start(code, goal, row)
                for vector in code.loop(columns.panels):
                    column = columns.start(code, vector)
                    value = memory.load(start + column * reading[-1], columns.lanes, reading[-1])
                    ports.epilogue.output.store(to + column, value, columns.lanes)
