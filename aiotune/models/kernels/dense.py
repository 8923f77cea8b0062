"""A matrix product with constant weights."""

from typing import Any

from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer
from aiotune.models.kernels.epilogue import row_start
from aiotune.models.kernels.gemm import FindRow, Gemm, Row, Terms
from aiotune.models.types import Cpu


class Dense(Gemm):
    name = "packed"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "dense" and layer.weight_dtype == "float32"

    @property
    def terms(self) -> Terms:
        return Terms(1, self.layer.terms, self.layer.inputs[0].strides[-1])

    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        def find(row: Any) -> Row:
            start = row_start(code, self.layer.inputs[0], row)
            return lambda tap, channel: data.at(start + channel * self.terms.stride)

        return find
