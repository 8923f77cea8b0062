"""A blocked GEMM with packed weights. Dense layers and direct convolutions are this, and differ in
where they find a row's values and in their arithmetic."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value, bits
from aiotune.models.graph.sizes import Size, ceil_div, maximum, minimum, product
from aiotune.models.kernels.algorithm import L3_FLOATS, MEMORY_FLOATS, Algorithm, KernelArgs, share
from aiotune.models.kernels.epilogue import epilogue_cycles
from aiotune.models.kernels.microkernel import (
    FLOAT32,
    LINE,
    Arithmetic,
    Microkernel,
    Prefetch,
    column_cycles,
    tile_heights,
    tile_shapes,
)
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu
from aiotune.space.knobs import divisors

Row = Callable[[Any, Any], Memory]
"""Given a tap and a channel, a row's values from there on."""
FindRow = Callable[[Any], Row]

_L1_WAY = 4096
_STRETCH_FLOATS = (math.inf, 65536, 16384, 6144)
_SMALL_OUTPUT = 1 << 15
_SHORTEST_RUN = 16
_MANY_TILES, _TALL_TILE = 4, 6
_TILES_IN_A_BLOCK = (1, 2, 4, 8, 16, 32, 64)
_OPEN_TILES_IN_A_BLOCK = (16, 32, 8, 64, 4, 2, 1)
"""Of those that cut the tuned size alike, the first is kept: it suits other sizes best."""


@dataclass(frozen=True)
class Terms:
    """A row's values lie in `taps` runs, of `length` steps that are `stride` apart."""

    taps: int
    length: int
    stride: Any

    @property
    def steps(self) -> int:
        return self.taps * self.length


@dataclass(frozen=True)
class Tile:
    panel: Any
    turn: Any
    """Which pass over the sum."""
    top: Any
    slot: Any
    """The tile's number within its block."""
    tiles_in_block: Any


class Gemm(Algorithm):
    """The knobs: a register tile of `rows` by `vectors`; how many `blocks` the rows are cut into,
    to stay in cache and to be shared out, or with open sizes the most `tiles` in a block; how many
    `parts` of the columns the threads take; in how many `passes` a sum is made, so that the weights
    of one stay in cache; and whether to `prefetch` what the epilogue will touch."""

    arithmetic: Arithmetic = FLOAT32

    @property
    @abstractmethod
    def terms(self) -> Terms: ...

    @abstractmethod
    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        """Prepare the input, in stages of its own, and give what finds the row of a number."""

    @functools.cached_property
    def rows(self) -> Any:
        return product(self.layer.shape[:-1])

    @property
    def is_open(self) -> bool:
        return not isinstance(self.rows, int)

    @property
    def total_dtype(self) -> str:
        """That of the operator's result."""
        return self.arithmetic.sum_dtype

    @property
    def group_channels(self) -> int:
        return int(self.layer.inputs[0].shape[-1] // self.layer.groups)

    @property
    def output_floats(self) -> float:
        """The output's size, as a number of floats."""
        return float(self.sized.output.span * bits(self.layer.output.dtype) / 32)

    def panels(self, config: Config) -> Panels:
        return Panels.of(self.layer.shape[-1] // self.layer.groups, self.cpu, config["vectors"])

    def configs(self) -> Iterator[Config]:
        rows, groups = math.prod(self.sized.shape[:-1]), self.layer.groups
        columns = self.layer.shape[-1] // groups
        options: dict[str, Any] = {"is_open": self.is_open, "arithmetic": self.arithmetic}
        for shape in tile_shapes(rows, columns, self.cpu, **options):
            panels, tiles = self.panels(shape), ceil_div(rows, shape["rows"])
            sizes = _OPEN_TILES_IN_A_BLOCK if self.is_open else None
            for passes in self._pass_counts(panels.width):
                for split in splits(tiles, panels.count * groups, self.cpu, sizes):
                    for prefetch in self.prefetch_choices() if passes == 1 else [False]:
                        yield shape | split | {"passes": passes, "prefetch": prefetch}

    def prefetch_choices(self) -> list[bool]:
        return [False, True] if self.output_floats > _SMALL_OUTPUT else [False]

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        matrix = weights.reshape(self.terms.steps, self.layer.groups, -1).swapaxes(0, 1)
        return np.ascontiguousarray(self.panels(config).pack(matrix).swapaxes(0, 1))

    def cycles(self, config: Config) -> float:
        layer, cpu, terms, panels = self.sized, self.cpu, self.terms, self.panels(config)
        height, parts, passes = config["rows"], config["parts"], config["passes"]
        rows = math.prod(layer.shape[:-1])
        all_tiles = ceil_div(rows, height)
        blocks = block_count(config, all_tiles, cpu)
        tiles, mine = ceil_div(all_tiles, blocks), ceil_div(panels.count * layer.groups, parts)
        stretch, in_l1 = self.panel_floats(config) / passes, tiles > 1
        in_l1 &= stretch < cpu.l1 / 6
        options: dict[str, Any] = {"is_open": self.is_open, "arithmetic": self.arithmetic}
        each = column_cycles(rows, height, panels, in_l1, **options) / all_tiles
        each += self.step_overhead(config)
        each *= terms.steps * (1.4 if self._rows_collide(min(height, rows)) else 1)
        height = rows / all_tiles if self.is_open else height
        sums = height * panels.vectors
        each += max(terms.taps, passes) * (2 * height + 12) + (passes - 1) * (2 * sums + 20)
        each += sums * epilogue_cycles(layer) + 4 * height + 20
        streams = 1 + sum(any(extra.strides[:-1]) for extra in layer.extras)
        late = overflow(streams * self.output_floats / cpu.threads, cpu) * panels.lanes / 4
        late *= (size := self.output_floats / layer.output.span)
        each += sums * streams * (0.3 + late / 3 if config["prefetch"] else late)
        weights = mine * self.panel_floats(config)
        block = tiles * height * layer.inputs[0].span / rows
        block *= bits(self.arithmetic.input_dtype) / 32
        turns = ceil_div(blocks * parts, cpu.threads)
        # What does not fit in L2 is fetched again: the weights for each block, the block for each
        # panel, and a stretch for each tile.
        again = weights * overflow(weights + block, cpu) * (turns - 1) / turns
        again += block * (mine - 1) * overflow(block / passes + 2 * stretch, cpu)
        again += weights * (tiles - 1) * overflow(2 * stretch, cpu)
        traffic = (again + block + tiles * height * mine * panels.width * size) / L3_FLOATS
        item = overlapped(tiles * mine * each, traffic, weights / MEMORY_FLOATS, turns)
        return self.shared(item * blocks * parts + stretch / MEMORY_FLOATS, blocks * parts)

    def panel_floats(self, config: Config) -> float:
        """The size of a panel's weights, as a number of floats."""
        return self.terms.steps * self.panels(config).width * bits(self.arithmetic.word_dtype) / 32

    def step_overhead(self, config: Config) -> float:
        """The cycles of each step of a tile, beside those of its arithmetic."""
        return 0.0

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        panels, height, passes = self.panels(config), config["rows"], config["passes"]
        tiles = ceil_div(self.rows, height)
        blocks = block_count(config, tiles, self.cpu)
        find = self.rows_of(code, args.inputs[0])
        slots = 1 if passes == 1 else config.get("tiles") or ceil_div(tiles, blocks)
        partial = code.scratch(slots * height * panels.width, self.total_dtype)
        for item in self.items(code, blocks * config["parts"]):
            part, block = code.divide(item, blocks)
            first, stop = share(code, tiles, blocks, block)
            count = stop - first if self.is_open else tiles // blocks
            mine = share(code, panels.count * self.layer.groups, config["parts"], part)
            for panel in code.loop(*mine):
                prepared = self.prepare_panel(code, args, config, panel)
                for turn in code.loop(passes):
                    for number in code.loop(first, stop):
                        tile = Tile(panel, turn, number * height, number - first, count)
                        kept = partial.at(0 if passes == 1 else tile.slot * (height * panels.width))
                        self.write_tile(code, prepared, config, find, tile, kept)

    def items(self, code: KernelBuilder, count: Size) -> Iterator[Any]:
        """The stage that multiplies."""
        return code.stage(count)

    def prepare_panel(
        self, code: KernelBuilder, args: KernelArgs, config: Config, panel: Any
    ) -> KernelArgs:
        """What a block's tiles are given, after any work that they share."""
        return args

    def start_sums(
        self, code: KernelBuilder, args: KernelArgs, config: Config, tile: Tile, sums: Microkernel
    ) -> None:
        """Set the sums, if they do not start from 0."""

    def write_tile(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        find: FindRow,
        tile: Tile,
        partial: Memory,
    ) -> None:
        write = self._write_open_tile if self.is_open else self._write_fixed_tile
        write(code, args, config, find, tile, partial)

    def finisher(
        self, code: KernelBuilder, args: KernelArgs, config: Config, tile: Tile, partial: Memory
    ) -> Callable[[Any, Any], None]:
        """What finishes the row of a number from a row of `partial`. The epilogue of an integer
        sum has several constants for each column, which are loaded now."""
        panels, spans = self.panels(config), self._spans(code, config, tile)
        hoists = self.total_dtype == "int32"
        known = [
            args.epilogue.of_columns(start, len(vectors) * panels.lanes) if hoists else {}
            for start, vectors in spans
        ]

        def finish(number: Any, at: Any) -> None:
            row = args.epilogue.of_row(number)
            for (start, vectors), given in zip(spans, known, strict=True):
                place = at * panels.width + vectors[0] * panels.lanes
                row.finish(start, partial.load(place, len(vectors) * panels.lanes), known=given)

        return finish

    def _write_fixed_tile(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        find: FindRow,
        tile: Tile,
        partial: Memory,
    ) -> None:
        """The last tile overlaps the one before, as the last vector does."""
        height, spans = config["rows"], self._spans(code, config, tile)
        numbers = [code.least(tile.top, self.rows - height) + row for row in range(height)]
        sums = self.sums_of(code, args, config, find, tile, numbers, partial)
        for _ in code.when(tile.turn < config["passes"] - 1):
            sums.spill(partial, 0)
        for _ in code.when(tile.turn >= config["passes"] - 1):
            for number, registers in zip(numbers, sums.sums, strict=True):
                row = args.epilogue.of_row(number)
                for start, vectors in spans:
                    row.finish(start, _joined(code, [registers[at].get() for at in vectors]))

    def _write_open_tile(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        find: FindRow,
        tile: Tile,
        partial: Memory,
    ) -> None:
        """The last rows have a shorter microkernel, whose spare rows repeat the very last. All
        microkernels share one epilogue, which loops over the rows that there are."""
        left = code.least(self.rows - tile.top, config["rows"])
        for height in tile_heights(code, config["rows"], left):
            numbers = [
                tile.top + code.least(row, left - 1) if row else tile.top for row in range(height)
            ]
            self.sums_of(code, args, config, find, tile, numbers, partial).spill(partial, 0)
        for _ in code.when(tile.turn >= config["passes"] - 1):
            finish = self.finisher(code, args, config, tile, partial)
            for at in code.loop(left):
                finish(tile.top + at, at)

    def _spans(self, code: KernelBuilder, config: Config, tile: Tile) -> list[tuple[Any, range]]:
        """The first column and the vectors of each part of a row that is finished at once.

        Up to four vectors of sums make one of bytes, unless the last panel's vectors overlap.
        """
        panels, starts = self.panels(config), self.starts(code, config, tile)
        joins = self.layer.output.dtype in ("uint8", "int8") and panels.columns % panels.width == 0
        spans, first = [], 0
        while (left := panels.vectors - first) > 0:
            count = next(count for count in (4, 2, 1) if count <= left) if joins else 1
            spans.append((starts[first], range(first, first + count)))
            first += count
        return spans

    def starts(self, code: KernelBuilder, config: Config, tile: Tile) -> list[Any]:
        """The first column of each of a tile's vectors."""
        panels = self.panels(config)
        group, panel = code.divide(tile.panel, panels.count)
        first = group * panels.columns
        return [first + panels.start(code, panel, vector) for vector in range(panels.vectors)]

    def lines(self, code: KernelBuilder, config: Config, tile: Tile) -> list[Any]:
        """A column in each cache line of a tile's row of the output."""
        in_line = LINE * 32 // bits(self.layer.output.dtype) // self.panels(config).lanes
        return self.starts(code, config, tile)[:: max(in_line, 1)]

    def sums_of(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        find: FindRow,
        tile: Tile,
        numbers: Sequence[Any],
        partial: Memory,
    ) -> Microkernel:
        """One pass over the sums of the rows with these numbers."""
        panels, terms, passes = self.panels(config), self.terms, config["passes"]
        rows, sums = [*map(find, numbers)], Microkernel(code, len(numbers), panels, self.arithmetic)
        self.start_sums(code, args, config, tile, sums)
        for _ in code.when(tile.turn > 0):
            sums.restore(partial, 0)
        if config["prefetch"]:
            starts = self.lines(code, config, tile)
            for number in numbers:
                args.epilogue.prefetch(number, starts)
        steps = terms.steps // passes
        run, group = min(steps, terms.length), code.divide(tile.panel, panels.count)[0]
        stretch = args.weights.at((tile.panel * passes + tile.turn) * (steps * panels.width))
        shares = prefetch_steps(code, panels.width, tile.tiles_in_block, len(rows), config)
        for step, most in shares:
            for piece in code.loop(steps // run):
                tap, at = code.divide(tile.turn * (steps // run) + piece, terms.length // run)
                channel = group * self.group_channels + at * (run * self.arithmetic.kr)
                ahead = stretch.at(steps * panels.width + (tile.slot * steps + piece * run) * step)
                pointers = [row(tap, channel) for row in rows]
                weights = stretch.at(piece * (run * panels.width))
                sums.accumulate(pointers, terms.stride, weights, run, Prefetch(ahead, step, most))
        return sums

    def _rows_collide(self, rows: int) -> bool:
        """Whether a tile's rows lie so far apart that they crowd one set of L1."""
        strides = self.sized.inputs[0].strides
        apart = bits(self.arithmetic.input_dtype) // 8 * strides[-2] if len(strides) > 1 else 0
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
        floats = terms.taps * terms.length * width
        fewest = (
            next((count for count in counts if floats <= count * limit), 1)
            for limit in _STRETCH_FLOATS
        )
        return sorted(set(fewest))


def _joined(code: KernelBuilder, vectors: Sequence[Value]) -> Value:
    lanes = len(vectors) * vectors[0].lanes
    return vectors[0] if len(vectors) == 1 else code.shuffle(vectors, range(lanes))


def prefetch_steps(
    code: KernelBuilder, width: int, tiles: Any, height: int, config: Config
) -> Iterator[tuple[Any, int]]:
    """Branch to a tile's share of each line of the next weights, and the most that it may be.

    With open sizes, a whole tile has time to fetch half of them, and a shorter one all. A tall tile
    among many has a loop of its own, since needless prefetches cost it a tenth of its speed.
    """
    if isinstance(tiles, int):
        yield ceil_div(width, tiles), ceil_div(width, tiles)
        return
    step, is_whole = code.divide(tiles + (width - 1), tiles)[0], height == config["rows"]
    is_tall = (is_whole or height >= _TALL_TILE) and config["tiles"] >= _MANY_TILES
    among_many = is_tall and code.compare("le", _MANY_TILES, tiles)
    for _ in code.when(among_many):
        yield step, ceil_div(width, _MANY_TILES)
    for _ in code.when(code.negate(among_many)):
        most = ceil_div(width, 2) if is_whole else width
        yield code.least(step, most), most


def splits(tiles: int, panels: int, cpu: Cpu, open_sizes: Sequence[int] | None) -> list[Config]:
    """Ways to cut a GEMM into items that fill the threads evenly; and the way that does not.

    A GEMM with open rows gives the numbers of tiles that its blocks may have, the best first.
    """
    found: dict[tuple[int, int], Config] = {} if open_sizes else {(1, 1): {"blocks": 1, "parts": 1}}
    for wanted in divisors(cpu.threads):
        bands, parts = cpu.threads // wanted, min(wanted, panels)
        for size in open_sizes or (*_TILES_IN_A_BLOCK, tiles):
            blocks = min(bands * ceil_div(tiles, size * bands), tiles)
            knob = {"tiles": size} if open_sizes else {"blocks": blocks}
            found.setdefault((blocks, parts), knob | {"parts": parts})
    return list({str(split): split for split in found.values()}.values())


def block_count(config: Config, tiles: Size, cpu: Cpu) -> Any:
    if "blocks" in config:
        return config["blocks"]
    bands = max(cpu.threads // config["parts"], 1)
    return maximum(minimum(bands * ceil_div(tiles, config["tiles"] * bands), tiles), 1)


def overflow(floats: float, cpu: Cpu) -> float:
    """The share of so many floats that L2 has lost when they are next wanted."""
    return min(max(4 * floats / cpu.l2 - 0.5, 0.0), 1.0)


def overlapped(compute: float, traffic: float, cold: float, turns: int) -> float:
    """The mean cycles of a thread's items. Its first also brings the weights from memory."""

    def item(waiting: float) -> float:
        return max(compute, waiting) + 0.3 * min(compute, waiting)

    return (item(traffic + cold) + (turns - 1) * item(traffic)) / turns
