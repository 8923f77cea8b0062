"""A convolution with one filter for each channel."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.templates.algorithm import Ports
from aiotune.models.templates.direct import window_of
from aiotune.models.templates.sweep import Sweep

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code


class Depthwise(Sweep):
    name = "depthwise"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "conv2d" and layer.is_depthwise

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        return self.channels.pack(weights)

    def weight(self, ports: Ports, vector: Any, y: Any, x: int) -> Any:
        (height, width), lanes = window_of(self.layer).size, self.channels.lanes
        return ports.weights.load(((vector * height + y) * width + x) * lanes, lanes)

    def combine(self, code: "Code", total: Any, value: Any, weight: Any) -> Any:
        return code.fma(value, weight, total)
