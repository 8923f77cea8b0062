"""A dense layer whose weights stay in 2, 4 or 8 bits, with a scale for each block.

The codes are unpacked in registers, and each block's sum is scaled once. With many rows of float32,
a panel is first dequantised, and the usual microkernel runs. One packing serves both.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.requantise import to_bytes
from aiotune.models.backend.values import Value, bits
from aiotune.models.graph.block_weights import BlockFormat, pack_codes, unpack_codes
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Sizes, ceil_div, maximum
from aiotune.models.kernels.algorithm import KernelArgs
from aiotune.models.kernels.epilogue import row_start
from aiotune.models.kernels.gemm import FindRow, Gemm, Terms, Tile
from aiotune.models.kernels.int8_instructions import integer_arithmetic
from aiotune.models.kernels.microkernel import Microkernel
from aiotune.models.types import Cpu

_FEW_ROWS = 4
"""Up to so many rows of float32, dequantising a panel costs more than it saves."""
_TRAILER = 8
"""Bytes after each block of a prepared row: its scale, and its sum."""
_CHUNK = 1 << 13
"""Elements of the input that are worth a thread's while."""
_AHEAD, _LINE_BYTES = 4096, 64
_WORDS_UNROLLED = 4


class NBitsGemm(Gemm):
    """A panel holds, for each block, lines of words of codes, then the scales and the zero points.

    A word is one column's. Its codes are so ordered that a shift and a mask leave one step's terms.
    """

    name = "nbits"
    packed_dtype = "uint8"

    def __init__(self, layer: Layer, cpu: Cpu, sizes: Sizes) -> None:
        super().__init__(layer, cpu, sizes)
        self._format = form = BlockFormat.of(layer.options)
        self._blocks = ceil_div(layer.terms, form.block)
        self._offset = 0
        if form.int8_activations:
            self.arithmetic = integer_arithmetic(cpu, bounded_pairs=form.bits < 8)
            self.arithmetic.spare_registers += min(cpu.registers // 8, 4)
            self._offset = self.arithmetic.offset if form.bits == 8 else 0
        converts_halves = "f16c" in cpu.features or cpu.registers > 16
        self._scale_dtype = form.scale_dtype if converts_halves else "float32"
        self._zeros_at = form.code_bytes + bits(self._scale_dtype) // 8
        self._block_bytes = self._zeros_at + (bits(form.zero_dtype) // 8 if form.zero_dtype else 0)
        self._run_bytes = form.block * bits(self.arithmetic.input_dtype) // 8

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "dense" and layer.weight_dtype == "uint8"

    @property
    def terms(self) -> Terms:
        return Terms(self._blocks, self._format.block // self.arithmetic.kr, 1)

    def configs(self) -> Iterator[Config]:
        return (each for each in super().configs() if each["passes"] == 1 and not each["prefetch"])

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        form, panels = self._format, self.panels(config)
        packed, scales, zeros = form.split(weights)
        codes = unpack_codes(packed ^ self._offset, form.bits)
        steps = codes.reshape(*scales.shape, -1, self._steps_in_word, self.arithmetic.kr)
        words = pack_codes(steps.swapaxes(-1, -2).reshape(codes.shape), form.bits)
        fields = [np.ascontiguousarray(words).view(np.int32), scales.astype(self._scale_dtype)]
        fields += [] if zeros is None else [zeros]
        lines = [panels.pack(np.moveaxis(field, 0, -1)).view(np.uint8) for field in fields]
        return np.concatenate([line.reshape(panels.count, self._blocks, -1) for line in lines], -1)

    def panel_floats(self, config: Config) -> float:
        return float(self._blocks * self._block_bytes * self.panels(config).width / 4)

    def step_overhead(self, config: Config) -> float:
        """Unpacking the codes, and a share of scaling the block."""
        rows = min(math.prod(self.sized.shape[:-1]), config["rows"])
        if not self._format.int8_activations and math.prod(self.sized.shape[:-1]) > _FEW_ROWS:
            return 0.0
        unpacking = 0.75 if self._format.int8_activations else 1.5
        return float(config["vectors"] * (unpacking + 2 * rows / self.terms.length))

    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        """The rows are first cut into whole blocks, and quantised if they are to be."""
        given, block = self.layer.inputs[0], self._format.block
        depth, stride, apart = given.shape[-1], given.strides[-1], self._run_bytes + _TRAILER
        rows = code.shared(self.rows * self._blocks * apart, "uint8")
        for row in code.stage(self.rows, maximum(self.rows * depth // _CHUNK, 1)):
            start = row_start(code, given, row)
            for number in code.loop(self._blocks):
                values = []
                for at in range(0, block, lanes := self.cpu.lanes):
                    first = number * block + at
                    mask = code.first_lanes(depth - first, lanes) if depth % block else None
                    values.append(data.load(start + first * stride, lanes, stride, mask))
                self._write_block(code, values, rows.at((row * self._blocks + number) * apart))
        return lambda row: lambda number, _: rows.at((row * self._blocks + number) * apart)

    def prepare_panel(
        self, code: KernelBuilder, args: KernelArgs, config: Config, panel: Any
    ) -> KernelArgs:
        """The dequantised panel is passed on as the only input."""
        panels, form = self.panels(config), self._format
        if (has_many_rows := self._has_many_rows(code)) is False:
            return args
        floats = code.scratch(self.terms.steps * panels.width)
        for _ in code.when(has_many_rows):
            for number in code.loop(self._blocks):
                block = self._block(args, config, panel, number)
                for start in range(0, panels.width, panels.lanes):
                    scale, zero = self._scale_and_zero(code, config, block, start)
                    for word in code.loop(form.code_bytes // 4):
                        words = block.seen_as("int32").load(
                            word * panels.width + start, panels.lanes
                        )
                        for step in range(self._steps_in_word):
                            term = number * form.block + word * self._steps_in_word + step
                            weights = (self._codes(code, words, step) - zero) * scale
                            floats.store(term * panels.width + start, weights)
        return dataclasses.replace(args, inputs=[floats])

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
        """The totals wait in `partial`, which leaves the registers to one block's sums."""
        panels, size = self.panels(config), self._format.block
        totals = Microkernel(code, len(numbers), panels)
        is_tall = not self._format.int8_activations and len(numbers) > _FEW_ROWS
        has_many_rows = is_tall or self._has_many_rows(code)
        for _ in code.when(has_many_rows):
            for number in code.loop(self._blocks):
                rows = [find(row)(number, 0).seen_as("float32") for row in numbers]
                totals.accumulate(
                    rows, 1, args.inputs[0].at(number * size * panels.width), size, None
                )
        for _ in code.when(code.negate(has_many_rows)):
            totals.spill(partial, 0)
            for number in code.loop(self._blocks):
                rows = [find(row)(number, 0) for row in numbers]
                block = self._block(args, config, tile.panel, number)
                self._add_block(code, config, rows, block, partial)
            totals.restore(partial, 0)
        return totals

    @property
    def total_dtype(self) -> str:
        return "float32"

    @property
    def _steps_in_word(self) -> int:
        return 32 // self._format.bits // self.arithmetic.kr

    def _has_many_rows(self, code: KernelBuilder) -> Any:
        return not self._format.int8_activations and code.compare("lt", _FEW_ROWS, self.rows)

    def _block(self, args: KernelArgs, config: Config, panel: Any, number: Any) -> Memory:
        size = self._block_bytes * self.panels(config).width
        return args.weights.at((panel * self._blocks + number) * size)

    def _write_block(self, code: KernelBuilder, values: list[Any], goal: Memory) -> None:
        """Its sum is stored negated; and times the zero point, if that is always the same."""
        form, trailer = self._format, goal.at(self._run_bytes)
        stored, terms = goal.seen_as(self.arithmetic.input_dtype), values
        if form.int8_activations:
            # As integers, the bits of NaN are the greatest, so a NaN spoils its row's results.
            sizes = [code.reinterpret(value, "int32") & 0x7FFFFFFF for value in values]
            most = code.reinterpret(
                code.across(code.most, functools.reduce(code.most, sizes)), "float32"
            )
            factor = code.select(most > 0.0, 127.0 / most, 0.0)
            values = [to_bytes(code, value * factor, -128, 127, "int8") for value in values]
            terms = [code.cast(value, "int32") for value in values]
            trailer.seen_as("float32").store(0, most / 127.0)
        for at, value in enumerate(values):
            stored.store(at * value.lanes, code.cast(value, stored.dtype))
        total = code.across(Value.__add__, functools.reduce(Value.__add__, terms))
        total *= -1 if form.zero_dtype else self._offset - form.middle
        trailer.seen_as(total.dtype).store(1, total)

    def _add_block(
        self, code: KernelBuilder, config: Config, rows: list[Memory], block: Memory, totals: Memory
    ) -> None:
        panels, arithmetic, form = self.panels(config), self.arithmetic, self._format
        lanes, starts = panels.lanes, range(0, panels.width, panels.lanes)
        trailers = [row.at(self._run_bytes).seen_as(arithmetic.sum_dtype) for row in rows]
        sums = Microkernel(code, len(rows), panels, arithmetic).sums
        if not form.zero_dtype:
            for trailer, registers in zip(trailers, sums, strict=True):
                for register in registers:
                    register.set(trailer.load(1))
        self._multiply(code, config, rows, block, sums)
        for vector, start in enumerate(starts):
            scale, zero = self._scale_and_zero(code, config, block, start)
            for row, (trailer, registers) in enumerate(zip(trailers, sums, strict=True)):
                total, at = (
                    code.cast(registers[vector].get(), "float32"),
                    row * panels.width + start,
                )
                if form.zero_dtype:
                    total = code.fma(code.cast(trailer.load(1), "float32"), zero, total)
                if form.int8_activations:
                    total *= trailer.seen_as("float32").load(0)
                totals.store(at, code.fma(total, scale, totals.load(at, lanes)))

    def _multiply(
        self, code: KernelBuilder, config: Config, rows: list[Memory], block: Memory, sums: Any
    ) -> None:
        panels, arithmetic, count = (
            self.panels(config),
            self.arithmetic,
            self._format.code_bytes // 4,
        )
        lanes, width, lines = panels.lanes, panels.width, block.seen_as("int32")
        unroll = min(count, _WORDS_UNROLLED) if self._format.int8_activations else 1
        for turn in code.loop(count // unroll):
            for word in (turn * unroll + at for at in range(unroll)):
                for at in range(0, width * self._block_bytes // count, _LINE_BYTES):
                    block.prefetch(word * (width * self._block_bytes // count) + at + _AHEAD)
                words = [lines.load(word * width + at, lanes) for at in range(0, width, lanes)]
                for step in range(self._steps_in_word):
                    codes = [self._codes(code, each, step) for each in words]
                    for row, registers in zip(rows, sums, strict=True):
                        terms = row.seen_as(arithmetic.input_dtype)
                        factor = arithmetic.factor(terms, word * self._steps_in_word + step, lanes)
                        for unsigned, total in zip(codes, registers, strict=True):
                            total.set(arithmetic.multiply_add(code, unsigned, factor, total.get()))

    def _codes(self, code: KernelBuilder, words: Value, step: int) -> Value:
        """Those of one step, as the arithmetic takes them."""
        size, kr = self._format.bits, self.arithmetic.kr
        mask = sum(2**size - 1 << field * 32 // kr for field in range(kr))
        fields = code.binary("lshr", words, step * size) & mask
        return code.cast(fields, self.arithmetic.sum_dtype)

    def _scale_and_zero(
        self, code: KernelBuilder, config: Config, block: Memory, start: int
    ) -> tuple[Value, Any]:
        panels, form = self.panels(config), self._format

        def field(at: int, dtype: str) -> Value:
            line = block.at(at * panels.width).seen_as(dtype)
            return code.cast(line.load(start, panels.lanes), "float32")

        zero = field(self._zeros_at, form.zero_dtype) if form.zero_dtype else form.middle
        return field(form.code_bytes, self._scale_dtype), zero - self._offset
