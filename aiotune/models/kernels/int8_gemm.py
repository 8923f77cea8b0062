"""Dense layers and convolutions of uint8 by int8, with vector instructions."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Sizes, ceil_div
from aiotune.models.kernels.algorithm import KernelArgs
from aiotune.models.kernels.epilogue import row_start
from aiotune.models.kernels.gemm import FindRow, Gemm, Row, Terms, Tile
from aiotune.models.kernels.int8_instructions import IntegerArithmetic, arithmetic_of, is_int8
from aiotune.models.kernels.int8_rows import MatrixRows, rows_for
from aiotune.models.kernels.microkernel import Microkernel
from aiotune.models.types import Cpu

_COPIED_IN_A_CYCLE = 12


class Int8Gemm(Gemm):
    name = "int8"
    arithmetic: IntegerArithmetic

    def __init__(self, layer: Layer, cpu: Cpu, sizes: Sizes) -> None:
        super().__init__(layer, cpu, sizes)
        self.arithmetic = arithmetic_of(layer, cpu)
        self.packed_dtype = self.arithmetic.word_dtype

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return is_int8(layer) and not layer.is_depthwise

    @functools.cached_property
    def source(self) -> MatrixRows:
        return rows_for(self.layer, self.arithmetic, evenly_spaced=False)

    @functools.cached_property
    def sized_source(self) -> MatrixRows:
        return rows_for(self.sized, self.arithmetic, evenly_spaced=self.source.evenly_spaced)

    @property
    def terms(self) -> Terms:
        return Terms(self.source.taps, ceil_div(self.source.run, self.arithmetic.kr), 1)

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        """If the instruction offsets its input, what makes up for that follows the panels."""
        words = self.arithmetic.words(weights.reshape(self.source.taps, self.source.run, -1))
        packed = super().pack(config, words)
        if not self.arithmetic.offset:
            return packed
        sums = weights.reshape(self.layer.terms, -1).sum(0, np.int32)
        return np.append(packed, sums * self.arithmetic.offset)

    def cycles(self, config: Config) -> float:
        return super().cycles(config) + self.copy_cycles

    @property
    def copy_cycles(self) -> float:
        copied = self.sized_source.copied
        return self.shared(copied / _COPIED_IN_A_CYCLE, self.cpu.threads if copied else 1)

    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        memory = self.source.prepare(code, data)

        def find(row: Any) -> Row:
            start = row_start(code, self.source.starts, row)
            return lambda tap, channel: memory.at(
                start + self.source.tap_start(code, tap) + channel
            )

        return find

    def start_sums(
        self, code: KernelBuilder, args: KernelArgs, config: Config, tile: Tile, sums: Microkernel
    ) -> None:
        if self.arithmetic.offset:
            panels = self.panels(config)
            after = self.layer.groups * panels.count * self.terms.steps * panels.width
            for vector, start in enumerate(self.starts(code, config, tile)):
                correction = args.weights.load(after + start, panels.lanes)
                for registers in sums.sums:
                    registers[vector].set(correction)
