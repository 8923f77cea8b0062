"""A blocked matrix product with packed weights. Dense layers and direct convolutions are this,
and differ in where they find a row's values."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.templates.algorithm import (
    L3_FLOATS,
    MEMORY_FLOATS,
    Algorithm,
    Ports,
    ceil_div,
    share,
)
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.epilogue import epilogue_cycles
from aiotune.models.templates.tile import LINE, Ahead, Tile, step_cycles, tile_shapes
from aiotune.models.types import Cpu
from aiotune.space.knobs import divisors

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory

Row = Callable[[Any, Any], "Memory"]
"""Given a tap and a channel, a row's values from there on."""

_L1_WAY = 4096
_STRETCH_FLOATS = (math.inf, 65536, 16384, 6144)
_SMALL_OUTPUT = 1 << 15
_SHORTEST_RUN = 16
_TILES_IN_A_BLOCK = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Terms:
    """A row's values lie in `taps` runs, of `length` values that are `stride` apart."""

    taps: int
    length: int
    stride: int


class Product(Algorithm):
    """The knobs: a register tile of `rows` by `vectors`; how many `blocks` the rows are cut into,
    to stay in cache and to be shared out; how many `parts` of the columns the threads take; in how
    many `passes` a sum is made, so that the weights of one stay in cache; and whether to `prefetch`
    what the epilogue will touch."""

    @property
    @abstractmethod
    def terms(self) -> Terms: ...

    @abstractmethod
    def rows_of(self, code: "Code", data: "Memory") -> Callable[[Any], Row]:
        """Prepare the input, and give what finds the row of a number."""

    @property
    def rows(self) -> int:
        return math.prod(self.layer.shape[:-1])

    def columns(self, config: Config) -> Columns:
        return Columns.of(self.layer.shape[-1] // self.layer.groups, self.cpu, config["vectors"])

    def configs(self) -> Iterator[Config]:
        for shape in tile_shapes(self.rows, self.layer.shape[-1] // self.layer.groups, self.cpu):
            columns = self.columns(shape)
            tiles, panels = ceil_div(self.rows, shape["rows"]), columns.panels * self.layer.groups
            for passes in self._pass_counts(columns.width):
                worth_it = passes == 1 and self.layer.output.span > _SMALL_OUTPUT
                for split in splits(tiles, panels, self.cpu):
                    for prefetch in [False, True][: 1 + worth_it]:
                        yield shape | split | {"passes": passes, "prefetch": prefetch}

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        matrix = weights.reshape(self.layer.terms, self.layer.groups, -1).swapaxes(0, 1)
        return np.ascontiguousarray(self.columns(config).pack(matrix).swapaxes(0, 1))

    def cycles(self, config: Config) -> float:
        layer, cpu, terms, columns = self.layer, self.cpu, self.terms, self.columns(config)
        rows, blocks, parts, passes = (config[key] for key in ("rows", "blocks", "parts", "passes"))
        tiles = ceil_div(ceil_div(self.rows, rows), blocks)
        panels = ceil_div(columns.panels * layer.groups, parts)
        stretch, sums = layer.terms // passes * columns.width, rows * columns.vectors
        each = layer.terms * step_cycles(rows, columns, tiles > 1 and stretch < cpu.l1 / 6)
        each *= 1.4 if self._rows_collide(rows) else 1
        each += max(terms.taps, passes) * (2 * rows + 12) + (passes - 1) * (2 * sums + 20)
        each += sums * epilogue_cycles(layer) + 4 * rows + 20
        streams = 1 + sum(any(one.strides[:-1]) for one in layer.extras)
        late = overflow(streams * layer.output.span / cpu.threads, cpu) * columns.lanes / 4
        each += sums * streams * (0.3 + late / 3 if config["prefetch"] else late)
        weights = panels * layer.terms * columns.width
        block = tiles * rows * layer.inputs[0].span / self.rows
        turns = ceil_div(blocks * parts, cpu.threads)
        # What does not fit in L2 is fetched again: the weights for each block, the block for each
        # panel, and a stretch for each tile.
        again = weights * overflow(weights + block, cpu) * (turns - 1) / turns
        again += block * (panels - 1) * overflow(block / passes + 2 * stretch, cpu)
        again += weights * (tiles - 1) * overflow(2 * stretch, cpu)
        traffic = (again + block + tiles * rows * panels * columns.width) / L3_FLOATS
        item = overlapped(tiles * panels * each, traffic, weights / MEMORY_FLOATS, turns)
        return self.shared(item * blocks * parts + stretch / MEMORY_FLOATS, blocks * parts)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        columns, blocks, passes = self.columns(config), config["blocks"], config["passes"]
        tiles = ceil_div(self.rows, config["rows"])
        find = self.rows_of(code, ports.inputs[0])
        for item in code.loop(blocks * config["parts"], parallel=True):
            part, block = code.divide(item, blocks)
            first, stop = share(code, tiles, blocks, block)
            sums = config["rows"] * columns.width
            partial = code.scratch(ceil_div(tiles, blocks) * sums) if passes > 1 else None
            mine = share(code, columns.panels * self.layer.groups, config["parts"], part)
            for panel in code.loop(*mine):
                for turn in code.loop(passes):
                    for tile in code.loop(first, stop):
                        where = _Place(panel, turn, tile, code.let(tile - first))
                        self._write_tile(code, ports, config, find, where, partial)

    def _write_tile(
        self,
        code: "Code",
        ports: Ports,
        config: Config,
        find: Callable[[Any], Row],
        where: "_Place",
        partial: "Memory | None",
    ) -> None:
        columns, terms, depth = self.columns(config), self.terms, self.layer.terms
        height, passes = config["rows"], config["passes"]
        # The last tile overlaps the one before, as the last vector does.
        top = code.least(where.tile * height, self.rows - height)
        group, panel = code.divide(where.panel, columns.panels)
        starts = [
            code.let(group * columns.count + columns.start(code, panel, vector))
            for vector in range(columns.vectors)
        ]
        rows = [find(top + row) for row in range(height)]
        tile = Tile(code, height, columns)
        slot = where.slot * (height * columns.width)
        if partial is not None:
            for _ in code.when(where.turn > 0):
                tile.restore(partial, slot)
        if config["prefetch"]:
            for row in range(height):
                ports.epilogue.prefetch(top + row, starts[:: max(LINE // columns.lanes, 1)])
        steps = depth // passes
        run = min(steps, terms.length)
        stretch = code.let((where.panel * passes + where.turn) * (steps * columns.width))
        step = ceil_div(columns.width, ceil_div(self.rows, height) // config["blocks"])
        for piece in code.loop(steps // run):
            tap, at = code.divide(where.turn * (steps // run) + piece, terms.length // run)
            channel = code.let(group * terms.length + at * run)
            ahead = stretch + steps * columns.width + (where.slot * steps + piece * run) * step
            tile.accumulate(
                [row(tap, channel) for row in rows],
                terms.stride,
                ports.weights.at(stretch + piece * (run * columns.width)),
                run,
                Ahead(ports.weights.at(ahead), step),
            )
        if partial is not None:
            for _ in code.when(where.turn < passes - 1):
                tile.spill(partial, slot)
        for _ in code.when(where.turn >= passes - 1):
            for row, sums in enumerate(tile.sums):
                finish = ports.epilogue.of_row(top + row)
                for start, register in zip(starts, sums, strict=True):
                    finish(start, register.get(), columns.lanes)

    def _rows_collide(self, rows: int) -> bool:
        """Whether a tile's rows lie so far apart that they crowd one set of L1."""
        apart = 4 * self.layer.inputs[0].strides[-2]
        apart *= self.layer.window.strides[1] if self.layer.window else 1
        return rows * math.gcd(apart, _L1_WAY) > self.cpu.l1 - 2 * _L1_WAY

    def _pass_counts(self, width: int) -> list[int]:
        """A pass takes whole taps, or an equal part of one."""
        terms = self.terms
        counts = divisors(terms.taps)
        counts += [
            terms.taps * count
            for count in divisors(terms.length)
            if terms.length // count >= _SHORTEST_RUN
        ]
        floats = self.layer.terms * width
        fewest = (
            next((count for count in counts if floats <= count * limit), 1)
            for limit in _STRETCH_FLOATS
        )
        return sorted(set(fewest))


@dataclass(frozen=True)
class _Place:
    panel: Any
    turn: Any
    tile: Any
    slot: Any
    """The tile's number within its block."""


def splits(tiles: int, panels: int, cpu: Cpu) -> list[Config]:
    """Ways to cut a product into items that fill the threads evenly; and the way that does not."""
    found = {(1, 1): None}
    for parts in divisors(cpu.threads):
        bands = cpu.threads // parts
        for size in (*_TILES_IN_A_BLOCK, tiles):
            found[min(bands * ceil_div(tiles, size * bands), tiles), min(parts, panels)] = None
    return [{"blocks": blocks, "parts": parts} for blocks, parts in found]


def overflow(floats: float, cpu: Cpu) -> float:
    """The share of so many floats that L2 has lost when they are next wanted."""
    return min(max(4 * floats / cpu.l2 - 0.5, 0.0), 1.0)


def overlapped(compute: float, traffic: float, cold: float, turns: int) -> float:
    """The mean cycles of a thread's items. Its first also brings the weights from memory."""

    def one(waiting: float) -> float:
        return max(compute, waiting) + 0.3 * min(compute, waiting)

    return (one(traffic + cold) + (turns - 1) * one(traffic)) / turns
