"""All the ways there are to compute one layer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Sizes
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs
from aiotune.models.kernels.attention import FlashAttention
from aiotune.models.kernels.attention_decode import DecodeAttention
from aiotune.models.kernels.batch_matmul import BatchMatmul
from aiotune.models.kernels.concat import Concat
from aiotune.models.kernels.conv_igemm import ConvIgemm, Stem
from aiotune.models.kernels.dense import Dense
from aiotune.models.kernels.depthwise import Depthwise
from aiotune.models.kernels.epilogue import Epilogue
from aiotune.models.kernels.int8_amx import AmxGemm
from aiotune.models.kernels.int8_depthwise import Int8Depthwise
from aiotune.models.kernels.int8_gemm import Int8Gemm
from aiotune.models.kernels.int8_winograd import Int16Winograd
from aiotune.models.kernels.nbits import NBitsGemm
from aiotune.models.kernels.pooling import AveragePool, ByteMaxPool, Columnwise, MaxPool
from aiotune.models.kernels.rowwise import Rowwise
from aiotune.models.kernels.scan import CumulativeSum, NonZero
from aiotune.models.kernels.template import Template
from aiotune.models.kernels.user_template import UserAlgorithm
from aiotune.models.kernels.winograd import Winograd2, Winograd4
from aiotune.models.types import Cpu

_WINOGRAD: list[type[Algorithm]] = [Winograd2, Winograd4]
_EXACT: list[type[Algorithm]] = [ConvIgemm, Stem, Depthwise, Dense, BatchMatmul]
_EXACT += [MaxPool, AveragePool, Columnwise, Rowwise, Concat, CumulativeSum, NonZero]
_EXACT += [FlashAttention, DecodeAttention]
_EXACT += [Int8Gemm, AmxGemm, Int16Winograd, Int8Depthwise, ByteMaxPool, NBitsGemm]

BUILT_IN = frozenset(kind.name for kind in _EXACT + _WINOGRAD)
WINOGRAD = frozenset(kind.name for kind in _WINOGRAD)


@dataclass(frozen=True)
class LayerAlgorithms:
    """A config is an `algorithm`'s name, and that one's knobs."""

    layer: Layer
    cpu: Cpu
    winograd: bool = True
    templates: Sequence[Template] = ()
    sizes: Sizes = field(default_factory=dict)
    """A value for each of the layer's symbols. They choose the configs, but change no code."""

    @functools.cached_property
    def algorithms(self) -> dict[str, Algorithm | UserAlgorithm]:
        layer, cpu = self.layer, self.cpu
        kinds = _EXACT + _WINOGRAD if self.winograd else _EXACT
        found: list[Algorithm | UserAlgorithm | None] = [
            kind(layer, cpu, self.sizes) for kind in kinds if kind.fits(layer, cpu)
        ]
        found += [UserAlgorithm.of(template, layer, cpu) for template in self.templates]
        return {algorithm.name: algorithm for algorithm in found if algorithm is not None}

    def estimates(self) -> list[tuple[float | None, Config]]:
        """Every config, with its cycles. Nothing is known of a user's."""
        return [
            (algorithm.cycles(config), {"algorithm": name} | config)
            for name, algorithm in self.algorithms.items()
            for config in algorithm.configs()
        ]

    def default(self) -> Config:
        known = [(cycles, config) for cycles, config in self.estimates() if cycles is not None]
        return min(known, key=lambda pair: pair[0])[1]

    def packing(self, config: Config) -> object:
        """The variants of a layer must agree in this, so that its weights are held once."""
        if self.layer.weights is None:
            return None
        return config["algorithm"], self.algorithms[config["algorithm"]].packing(config)

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        algorithm = self.algorithms[config["algorithm"]]
        return np.ascontiguousarray(algorithm.pack(config, weights), algorithm.packed_dtype)

    def panel_width(self, config: Config) -> int:
        """How many columns of a float32 dense layer's weights are packed side by side."""
        algorithm = self.algorithms[config["algorithm"]]
        assert isinstance(algorithm, Dense)
        return algorithm.panels(config).width

    def llvm_ir(self, config: Config) -> str:
        """The kernel of a built-in algorithm, for `backend.llvm.compile_ir`."""
        layer, algorithm = self.layer, self.algorithms[config["algorithm"]]
        assert isinstance(algorithm, Algorithm)
        code = KernelBuilder(self.cpu, layer.symbols)
        inputs = [code.array(layout.dtype) for layout in layer.inputs]
        weights = code.array(algorithm.packed_dtype) if layer.weights else None
        extras = [code.array(layout.dtype) for layout in layer.extras]
        output = code.array(layer.output.dtype)
        epilogue = Epilogue(code, layer, extras, output)
        algorithm.write(code, KernelArgs(inputs, weights or output, epilogue), config)
        return code.text()
