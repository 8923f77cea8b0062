"""Winograd's F(2x2, 3x3) for uint8 by int8, in int16. It is exact.

A CPU with no dot product of bytes multiplies in int16 anyway. The transformed inputs reach 1,020,
and the transformed weights, which are made 4 times too large so that they are whole, 1,152.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.quantised import MAX_TERMS
from aiotune.models.graph.sizes import Sizes
from aiotune.models.kernels.int8_instructions import Widened, integer_arithmetic, is_int8
from aiotune.models.kernels.winograd import Winograd2
from aiotune.models.types import Cpu


class Int16Winograd(Winograd2):
    name = "int16_winograd"
    packed_dtype = "int32"
    arithmetic: Widened

    def __init__(self, layer: Layer, cpu: Cpu, sizes: Sizes) -> None:
        super().__init__(layer, cpu, sizes)
        arithmetic = integer_arithmetic(cpu)
        assert isinstance(arithmetic, Widened)
        self.arithmetic, arithmetic.word_dtype = arithmetic, self.packed_dtype

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        if layer.kind != "conv2d" or not is_int8(layer) or not cls.fits_shape(layer):
            return False
        in_pairs = isinstance(integer_arithmetic(cpu), Widened)
        return in_pairs and layer.inputs[0].shape[-1] % 2 == 0 and 4 * layer.terms <= MAX_TERMS

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        whole = (4 * super().pack(config, weights)).astype(np.int16)
        return self.arithmetic.words(whole.reshape(*whole.shape[:2], weights.shape[2], -1))

    def load(self, code: KernelBuilder, pixel: Memory, at: Any, lanes: int) -> Value:
        return code.cast(pixel.load(2 * at, 2 * lanes), "int16")

    def result(self, value: Value) -> Value:
        return value >> 2
