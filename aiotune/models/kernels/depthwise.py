"""A convolution with one filter for each channel."""

from typing import Any

from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder
from aiotune.models.graph.layer import Layer
from aiotune.models.kernels.algorithm import KernelArgs
from aiotune.models.kernels.conv_igemm import is_float_conv, window_of
from aiotune.models.kernels.sliding_window import SlidingWindow
from aiotune.models.types import Cpu


class Depthwise(SlidingWindow):
    name = "depthwise"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return is_float_conv(layer) and layer.is_depthwise

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        return self.channels.pack(weights)

    def weight(self, args: KernelArgs, vector: Any, y: Any, x: int) -> Any:
        (height, width), lanes = window_of(self.layer).size, self.channels.lanes
        return args.weights.load(((vector * height + y) * width + x) * lanes, lanes)

    def combine(self, code: KernelBuilder, total: Any, value: Any, weight: Any) -> Any:
        return code.fma(value, weight, total)
