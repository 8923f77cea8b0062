"""The inner loop of every GEMM: a tile of sums that stays in registers."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory, Register
from aiotune.models.backend.values import Value
from aiotune.models.graph.sizes import Size, ceil_div
from aiotune.models.kernels.algorithm import L2_FLOATS
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu

LINE = 16
"""Floats in a cache line."""

_MAX_ROWS, _MAX_VECTORS, _SHAPES_KEPT = 14, 8, 9
_FMA_LATENCY = 4
_LLVM_SLACK = 4
_LOAD_CYCLES, _LOAD_CYCLES_FOR_SHAPES = 0.25, 0.05
"""What a load adds to a step. The first fits an Ice Lake, where 6 x 4 beats 14 x 2 by a tenth. The
second decides which shapes are in the space, so it must stay as it is for records to be used."""
_MAX_STREAMS = 8
_POINTERS = 10
"""Row pointers that x86 can keep in registers. The others are loaded again at each step."""
_SHORT_TILES = (1, 2, 3, 4, 6, 8, 11)


@dataclass(frozen=True)
class Prefetch:
    """While the tiles of a block work through one stretch of weights, each fetches its share of
    the next. Weights come from memory in a large model, and this hides the wait."""

    weights: Memory
    step: Any
    """Elements for each step of the sum."""
    most: int
    """The largest that `step` may be."""

    def issue(self, code: KernelBuilder, turn: Any, turns: Any, steps: int) -> None:
        """Fetch the part for one of so many turns, each of so many steps.

        The share is read in several streams at once, since the CPU has few requests in flight for
        each page: four streams deliver half as much again as one.
        """
        lines = ceil_div(steps * self.most, LINE)
        streams = max(count for count in range(1, _MAX_STREAMS + 1) if lines % count == 0)
        apart = code.divide(steps * self.step + (lines - 1), lines)[0]
        advance = apart * (lines // streams)
        for line in range(lines):
            within, stream = divmod(line, streams)
            self.weights.prefetch((stream * turns + turn) * advance + within * apart)


class Arithmetic:
    """How one step of a sum is made. Here it is a multiply-add of float32."""

    kr = 1
    """The terms that a step takes."""
    input_dtype = word_dtype = sum_dtype = "float32"
    """A word holds a step's weights of one column."""
    cycles = 0.5
    """Of one `multiply_add`."""
    spare_registers = 0

    def factor(self, row: Memory, at: Any, lanes: int) -> Value:
        """A row's terms for one step, in every lane."""
        return row.load(at, lanes, 0)

    def weights(self, code: KernelBuilder, panel: Memory, at: Any, lanes: int) -> Value:
        return panel.load(at, lanes)

    def multiply_add(self, code: KernelBuilder, factor: Value, weights: Value, total: Value) -> Any:
        return code.fma(factor, weights, total)


FLOAT32 = Arithmetic()


class Microkernel:
    def __init__(
        self, code: KernelBuilder, rows: int, panels: Panels, arithmetic: Arithmetic = FLOAT32
    ) -> None:
        self._code, self._panels, self._arithmetic = code, panels, arithmetic
        zero = code.constant(0, panels.lanes, arithmetic.sum_dtype)
        self.sums: list[list[Register]] = [
            [code.register(zero) for _ in range(panels.vectors)] for _ in range(rows)
        ]

    def accumulate(
        self,
        rows: Sequence[Memory],
        stride: Size,
        panel: Memory,
        steps: Size,
        prefetch: Prefetch | None,
    ) -> None:
        """Add `steps` terms: each row's next value, `stride` apart, times the panel's next line."""
        code, lanes, width = self._code, self._panels.lanes, self._panels.width
        fixed, arithmetic = isinstance(steps, int), self._arithmetic
        unroll = next(count for count in (4, 3, 2, 1) if steps % count == 0) if fixed else 1
        turns = steps // unroll if fixed else steps
        # LLVM starts loads early, and with few registers to spare would spill the sums for them.
        used = (len(rows) + 1) * self._panels.vectors + 1 + arithmetic.spare_registers
        is_tight = used > code.cpu.registers - _LLVM_SLACK and lanes == code.cpu.lanes
        for turn in code.loop(turns):
            if prefetch is not None:
                prefetch.issue(code, turn, turns, unroll)
            values = [[register.get() for register in sums] for sums in self.sums]
            for step in range(unroll):
                at = turn * unroll + step
                weights = [
                    arithmetic.weights(code, panel, at * width + start, lanes)
                    for start in range(0, width, lanes)
                ]
                for row, sums in zip(rows, values, strict=True):
                    factor = arithmetic.factor(row, at * stride, lanes)
                    sums[:] = [
                        arithmetic.multiply_add(code, factor, *pair)
                        for pair in zip(weights, sums, strict=True)
                    ]
                    if is_tight:
                        code.barrier(sums)
            for registers, sums in zip(self.sums, values, strict=True):
                for register, value in zip(registers, sums, strict=True):
                    register.set(value)

    def spill(self, memory: Memory, start: Any) -> None:
        for at, register in self._places():
            memory.store(start + at, register.get())

    def restore(self, memory: Memory, start: Any) -> None:
        for at, register in self._places():
            register.set(memory.load(start + at, self._panels.lanes))

    def _places(self) -> list[tuple[int, Register]]:
        registers = [register for sums in self.sums for register in sums]
        return [(at * self._panels.lanes, register) for at, register in enumerate(registers)]


def tile_heights(code: KernelBuilder, height: int, left: Any) -> Iterator[int]:
    """Branch to the shortest microkernel that covers the rows that are `left`, or a whole tile."""
    below = 0
    for rows in (*(short for short in _SHORT_TILES if short < height), height):
        covers = True if rows == height else code.compare("le", left, rows)
        for _ in code.when(code.both(covers, code.compare("lt", below, left))):
            yield rows
        below = rows


def tile_shapes(
    rows: int, columns: Size, cpu: Cpu, *, is_open: bool = False, arithmetic: Arithmetic = FLOAT32
) -> list[Config]:
    """The few that waste least on a matrix of this size. None spills a register.

    An open matrix has short microkernels for its last rows, so its tiles are as tall as will fit.
    """

    def cycles(shape: tuple[int, int]) -> float:
        tiled = Panels.of(columns, cpu, shape[1])
        options: dict[str, Any] = {"is_open": is_open, "arithmetic": arithmetic}
        each = column_cycles(rows, shape[0], tiled, False, load=_LOAD_CYCLES_FOR_SHAPES, **options)
        return float(tiled.count * each)

    def fits(height: int, width: int) -> bool:
        used = height * width + (width if height > 1 else 0) + 1 + arithmetic.spare_registers
        return used <= cpu.registers and height <= _MAX_ROWS

    shapes = [
        (height, width)
        for width in range(1, min(Panels.of(columns, cpu).count, _MAX_VECTORS) + 1)
        for height in range(1, _MAX_ROWS + 1)
        if fits(height, width)
        and (not fits(height + 3, width) and height > 1 if is_open else height <= rows)
    ]
    best = heapq.nsmallest(_SHAPES_KEPT, shapes, key=cycles)
    return [{"rows": height, "vectors": width} for height, width in best]


def column_cycles(
    rows: int,
    height: int,
    panels: Panels,
    panel_in_l1: bool,
    *,
    is_open: bool,
    arithmetic: Arithmetic = FLOAT32,
    load: float = _LOAD_CYCLES,
) -> float:
    """The cycles of one step of all the tiles that cover so many rows."""
    whole, left = divmod(rows, height)
    last = min(short for short in (*_SHORT_TILES, height) if short >= left) if is_open else height
    total = whole * step_cycles(height, panels, panel_in_l1, arithmetic, load)
    return total + (step_cycles(last, panels, panel_in_l1, arithmetic, load) if left else 0)


def step_cycles(
    rows: int, panels: Panels, panel_in_l1: bool, arithmetic: Arithmetic, load: float = _LOAD_CYCLES
) -> float:
    """The multiply-adds, or two loads a cycle, and a little for each load in any case."""
    loads = rows + panels.vectors + max(rows - _POINTERS, 0)
    from_l2 = 0 if panel_in_l1 else panels.width / L2_FLOATS
    return max(rows * panels.vectors * arithmetic.cycles, loads / 2, _FMA_LATENCY, from_l2) + (
        load * loads + 0.06 * from_l2 + 0.1
    )
