"""Dense layers and convolutions of uint8 by int8, on the tile registers of Intel's AMX.

The instructions are inline assembly, so the target need not name AMX, and records of other layers
serve with and without it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Size, Sizes, ceil_div, minimum
from aiotune.models.kernels.algorithm import L3_FLOATS, MEMORY_FLOATS, KernelArgs
from aiotune.models.kernels.epilogue import epilogue_cycles
from aiotune.models.kernels.gemm import FindRow, Tile, block_count, overflow, overlapped, splits
from aiotune.models.kernels.int8_gemm import Int8Gemm
from aiotune.models.kernels.int8_instructions import Vnni
from aiotune.models.kernels.int8_rows import MatrixRows, rows_for
from aiotune.models.kernels.microkernel import LINE
from aiotune.models.types import AMX, AMX_REQUEST, Cpu

_ROWS, _BYTES = 16, 64
"""Of a tile register."""
_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
_OPEN_TILES_IN_A_BLOCK = (8, 16, 4, 32, 2, 1)
# Measured on Sapphire Rapids, with operands in L2.
_PRODUCT_CYCLES, _LOAD_CYCLES, _STORE_CYCLES = 16, 18, 24
_UNFETCHED_CYCLES = 1.5
"""What a vector of outputs waits, on average, if its lines have not been prefetched."""


class TileArithmetic(Vnni):
    """A step takes up to 64 terms. Their number is chosen to cut a run evenly, if it can be."""

    def __init__(self, run: int) -> None:
        steps = ceil_div(run, _BYTES)
        steps = next((count for count in (steps, steps + 1) if run % (4 * count) == 0), steps)
        self.kr = 4 * ceil_div(run, 4 * steps)


class AmxGemm(Int8Gemm):
    """A tile is two registers tall, and is computed two of its `vectors` at a time."""

    name = "amx"

    def __init__(self, layer: Layer, cpu: Cpu, sizes: Sizes) -> None:
        super().__init__(layer, cpu, sizes)
        self.arithmetic = TileArithmetic(rows_for(layer, Vnni(), evenly_spaced=True).run)

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        if AMX not in cpu.features or cpu.lanes != LINE or not super().fits(layer, cpu):
            return False
        return bool(layer.shape[-1] // layer.groups >= LINE)

    @functools.cached_property
    def source(self) -> MatrixRows:
        return rows_for(self.layer, self.arithmetic, evenly_spaced=True)

    @property
    def rows(self) -> Any:
        return self.source.count

    def configs(self) -> Iterator[Config]:
        tiles = ceil_div(self.sized_source.count, 2 * _ROWS)
        sizes = _OPEN_TILES_IN_A_BLOCK if self.is_open else None
        most = self.panels({"vectors": 1}).count
        for vectors in sorted({min(count, most) for count in (2, 3, 4, 6)}):
            shape = {"rows": 2 * _ROWS, "vectors": vectors, "passes": 1}
            panels = self.panels(shape).count * self.layer.groups
            for split in splits(tiles, panels, self.cpu, sizes):
                for prefetch in self.prefetch_choices():
                    yield shape | split | {"prefetch": prefetch}

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        """Each vector of a panel is one stream of whole registers."""
        runs = weights.reshape(self.source.taps, self.source.run, -1)
        words = Vnni().words(
            np.pad(runs, [(0, 0), (0, -runs.shape[1] % self.arithmetic.kr), (0, 0)])
        )
        matrix = words.reshape(-1, self.layer.groups, self.layer.shape[-1] // self.layer.groups)
        packed = self.panels(config).pack(matrix)
        return packed.reshape(*packed.shape[:3], -1, LINE).transpose(2, 0, 3, 1, 4)

    def cycles(self, config: Config) -> float:
        layer, cpu, panels, rows = (
            self.sized,
            self.cpu,
            self.panels(config),
            self.sized_source.count,
        )
        parts, steps = config["parts"], self.terms.steps
        blocks = block_count(config, ceil_div(rows, 2 * _ROWS), cpu)
        mine = ceil_div(panels.count * layer.groups, parts)
        whole, left = divmod(ceil_div(rows, _ROWS), 2)
        compute = 0.0
        for tall, count in ((2, whole), (1, left)):
            for wide in map(len, _pairs(panels.vectors)):
                step = max(tall * wide * _PRODUCT_CYCLES, (tall + wide) * _LOAD_CYCLES)
                compute += count * (steps * step + tall * wide * _STORE_CYCLES + 60)
        outputs = layer.output.span / layer.shape[-1]
        compute += outputs * (panels.vectors * epilogue_cycles(layer) + 4)
        if not config["prefetch"] and True in self.prefetch_choices():
            compute += outputs * panels.vectors * _UNFETCHED_CYCLES
        weights, block = mine * panels.vectors * self._stream, layer.inputs[0].span / 4 / blocks
        turns = ceil_div(blocks * parts, cpu.threads)
        again = weights * overflow(weights + block, cpu) * (turns - 1) / turns
        again += block * (mine - 1) * overflow(block + 2 * weights / mine, cpu)
        written = self.output_floats / blocks / parts
        traffic = (again + block + written * (1 + (mine > 1) * overflow(written, cpu))) / L3_FLOATS
        item = overlapped(mine * compute / blocks + 500, traffic, weights / MEMORY_FLOATS, turns)
        return self.shared(item * blocks * parts, blocks * parts) + self.copy_cycles

    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        memory, source = self.source.prepare(code, data), self.source
        return lambda row: (
            lambda tap, channel: memory.at(
                source.starts.offset + row * source.pitch + source.tap_start(code, tap) + channel
            )
        )

    def items(self, code: KernelBuilder, count: Size) -> Iterator[Any]:
        """Linux lets a process use the tiles once it has asked. A thread holds them only here."""
        request = ", ".join(f"i64 {argument}" for argument in AMX_REQUEST)
        constraints = "={rax},{rax},{rdi},{rsi},~{rcx},~{r11},~{memory}"
        code.add_to_plan(
            f'%permitted = call i64 asm sideeffect "syscall", "{constraints}"({request})'
        )
        shapes = code.scratch(_BYTES, "uint8")
        for item in code.stage(count):
            self._configure(code, shapes)
            yield item
            _assembly(code, "tilerelease")

    def write_tile(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        find: FindRow,
        tile: Tile,
        partial: Memory,
    ) -> None:
        """The last register of rows starts early, so that it ends with the matrix."""
        panels, left = self.panels(config), code.least(self.rows - tile.top, 2 * _ROWS)
        wanted = [tile.top, tile.top + _ROWS]
        tops = [code.least(top, self.rows - self._height) for top in wanted]
        is_short = code.compare("le", left, _ROWS)
        for tall, applies in ((1, is_short), (2, code.negate(is_short))):
            for _ in code.when(applies):
                for pair in _pairs(panels.vectors):
                    self._multiply(code, args, config, find, tile, tops[:tall], pair)
                    for top, registers in zip(tops[:tall], _SUMS, strict=False):
                        for vector, register in zip(pair, registers, strict=False):
                            goal = partial.at((top - tops[0]) * panels.width + vector * LINE)
                            store = f"tilestored %tmm{register}, ($0,$1)"
                            _assembly(code, store, goal.pointer, code.value(4 * panels.width))
        finish = self.finisher(code, args, config, tile, partial)
        for at in code.loop(left):
            for number in self.source.output_of(code, tile.top + at):
                finish(number, tile.top + at - tops[0])
                if config["prefetch"]:
                    args.epilogue.prefetch(number + 2 * _ROWS, self.lines(code, config, tile))

    @property
    def _height(self) -> Any:
        return minimum(self.rows, _ROWS)

    @property
    def _stream(self) -> int:
        """The words of one vector's weights."""
        return self.terms.steps * (self.arithmetic.kr // 4) * LINE

    def _configure(self, code: KernelBuilder, shapes: Memory) -> None:
        kr, palette, widths, heights = self.arithmetic.kr, 1, 16, 48
        shapes.store(0, code.vector([palette] + [0] * (_BYTES - 1), "uint8"))
        for register in range(8):
            width = kr if register in _INPUTS else _BYTES
            height = kr // 4 if register in _WEIGHTS else self._height
            shapes.store(widths + 2 * register, code.value(width, "uint8"))
            shapes.store(heights + register, code.value(height, "uint8"))
        _assembly(code, "ldtilecfg ($0)", shapes.pointer)

    def _multiply(
        self,
        code: KernelBuilder,
        args: KernelArgs,
        config: Config,
        find: FindRow,
        tile: Tile,
        tops: Sequence[Any],
        vectors: range,
    ) -> None:
        """Leave the sums of up to two registers of rows by two of columns in `_SUMS`."""
        panels, terms, kr = self.panels(config), self.terms, self.arithmetic.kr
        weights = args.weights.at((tile.panel * panels.vectors + vectors[0]) * self._stream)
        first = code.divide(tile.panel, panels.count)[0] * self.group_channels
        pitch, lines = code.value(self.source.pitch), kr // 4
        share = code.divide(tile.tiles_in_block + (lines - 1), tile.tiles_in_block)[0]
        for registers in _SUMS[: len(tops)]:
            for register in registers[: len(vectors)]:
                _assembly(code, f"tilezero %tmm{register}")
        for tap in code.loop(terms.taps):
            rows = [find(top)(tap, first) for top in tops]
            for at in code.loop(terms.length):
                step = tap * terms.length + at
                for y, row in enumerate(rows):
                    _load(code, _INPUTS[y], row.at(at * kr), pitch)
                    for x in range(len(vectors)):
                        if y == 0:
                            given = weights.at(x * self._stream + step * (lines * LINE))
                            _load(code, _WEIGHTS[x], given, code.value(_BYTES))
                        operands = (_WEIGHTS[x], _INPUTS[y], _SUMS[y][x])
                        _assembly(code, "tdpbusd %tmm{}, %tmm{}, %tmm{}".format(*operands))
                for line in code.loop(share):  # This tile's share of the next panel.
                    ahead = ((tile.slot * terms.steps + step) * share + line) * LINE
                    for x in range(len(vectors)):
                        weights.prefetch((panels.vectors + x) * self._stream + ahead)


def _pairs(vectors: int) -> list[range]:
    return [range(first, min(first + 2, vectors)) for first in range(0, vectors, 2)]


def _load(code: KernelBuilder, register: int, rows: Memory, pitch: Value) -> None:
    _assembly(code, f"tileloadd ($0,$1), %tmm{register}", rows.pointer, pitch)


def _assembly(code: KernelBuilder, text: str, *operands: Value) -> None:
    constraints, listed = "r," * len(operands) + "~{memory}", ", ".join(map(str, operands))
    code.add(f'call void asm sideeffect "{text}", "{constraints}"({listed})')
