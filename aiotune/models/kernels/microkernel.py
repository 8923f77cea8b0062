"""The inner loop of every product: a tile of sums that stays in registers."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiotune.core.jsonvalue import Config
from aiotune.models.templates.algorithm import L2_FLOATS, ceil_div
from aiotune.models.templates.columns import Columns
from aiotune.models.types import Cpu

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory, Register

LINE = 16
"""Floats in a cache line."""

_MAX_ROWS, _MAX_VECTORS, _SHAPES_KEPT = 14, 8, 9
_FMA_LATENCY = 4
_POINTERS = 10
"""That x86 can keep in registers. The others are loaded again at each step."""


@dataclass(frozen=True)
class Ahead:
    """While the tiles of a block work through one stretch of weights, each fetches its share of
    the next. Weights come from memory in a large model, and this hides the wait."""

    weights: "Memory"
    step: int
    """Floats for each step of the sum."""


class Tile:
    def __init__(self, code: "Code", rows: int, columns: Columns) -> None:
        self._code, self._columns = code, columns
        zero = code.constant(0.0, columns.lanes)
        self.sums: list[list[Register]] = [
            [code.register(zero) for _ in range(columns.vectors)] for _ in range(rows)
        ]

    def accumulate(
        self,
        rows: Sequence["Memory"],
        stride: int,
        panel: "Memory",
        steps: int,
        ahead: Ahead | None,
    ) -> None:
        """Add `steps` terms: each row's next value, `stride` apart, times the panel's next line."""
        code, lanes, width = self._code, self._columns.lanes, self._columns.width
        unroll = next(count for count in (4, 3, 2, 1) if steps % count == 0)
        for turn in code.loop(steps // unroll):
            if ahead is not None:
                for line in range(0, unroll * ahead.step, LINE):
                    ahead.weights.prefetch(turn * (unroll * ahead.step) + line)
            values = [[one.get() for one in sums] for sums in self.sums]
            for step in range(unroll):
                at = code.let(turn * unroll + step)
                weights = [panel.load(at * width + v, lanes) for v in range(0, width, lanes)]
                for row, sums in zip(rows, values, strict=True):
                    factor = row.load(at * stride, lanes, 0)
                    sums[:] = [code.fma(factor, *pair) for pair in zip(weights, sums, strict=True)]
            for registers, sums in zip(self.sums, values, strict=True):
                for register, value in zip(registers, sums, strict=True):
                    register.set(value)

    def spill(self, memory: "Memory", start: Any) -> None:
        for at, register in self._places():
            memory.store(start + at, register.get(), self._columns.lanes)

    def restore(self, memory: "Memory", start: Any) -> None:
        for at, register in self._places():
            register.set(memory.load(start + at, self._columns.lanes))

    def _places(self) -> list[tuple[int, "Register"]]:
        registers = [register for sums in self.sums for register in sums]
        return [(at * self._columns.lanes, one) for at, one in enumerate(registers)]


def tile_shapes(rows: int, columns: int, cpu: Cpu) -> list[Config]:
    """The few that waste least on a matrix of this size. None spills a register."""

    def cycles(shape: tuple[int, int]) -> float:
        tiled = Columns.of(columns, cpu, shape[1])
        return ceil_div(rows, shape[0]) * tiled.panels * step_cycles(shape[0], tiled, False)

    vectors = Columns.of(columns, cpu).panels
    shapes = [
        (height, width)
        for width in range(1, min(vectors, _MAX_VECTORS) + 1)
        for height in range(1, min(rows, _MAX_ROWS) + 1)
        if height * width + (width if height > 1 else 0) + 1 <= cpu.registers
    ]
    best = heapq.nsmallest(_SHAPES_KEPT, shapes, key=cycles)
    return [{"rows": height, "vectors": width} for height, width in best]


def step_cycles(rows: int, columns: Columns, panel_in_l1: bool) -> float:
    """Two multiply-adds and two loads a cycle, and a little for each load in any case."""
    loads = rows + columns.vectors + max(rows - _POINTERS, 0)
    from_l2 = 0 if panel_in_l1 else columns.width / L2_FLOATS
    return max(rows * columns.vectors / 2, loads / 2, _FMA_LATENCY, from_l2) + (
        0.05 * loads + 0.06 * from_l2 + 0.1
    )
