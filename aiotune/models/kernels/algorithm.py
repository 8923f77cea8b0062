"""What every algorithm has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Sizes, ceil_div
from aiotune.models.kernels.epilogue import Epilogue
from aiotune.models.types import Cpu

# Rough figures for one core of a server or a laptop. They only have to order configs.
LAUNCH_CYCLES = 4000
L2_FLOATS, L3_FLOATS, MEMORY_FLOATS = 8.0, 4.0, 2.0
"""Floats that each level delivers in one cycle."""


@dataclass(frozen=True)
class KernelArgs:
    """A kernel's arrays, inside its code."""

    inputs: Sequence[Memory]
    weights: Memory
    epilogue: Epilogue


class Algorithm(ABC):
    """One way to compute a layer. `write` and `pack` see `layer`, whose sizes may be open, so that
    a config is right at every size. `configs` and `cycles` see `sized`, at the sizes to tune."""

    name: ClassVar[str]
    packed_dtype = "float32"

    def __init__(self, layer: Layer, cpu: Cpu, sizes: Sizes) -> None:
        self.layer, self.cpu, self.sized = layer, cpu, layer.at(sizes)

    @classmethod
    @abstractmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool: ...

    @abstractmethod
    def configs(self) -> Iterable[Config]:
        """They do not depend on cache sizes, so that records serve on any CPU of a kind."""

    @abstractmethod
    def cycles(self, config: Config) -> float:
        """An estimate. The least is the default, and the cost model learns how wrong it is."""

    @abstractmethod
    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None: ...

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        """The weights as the kernel reads them, in `packed_dtype`."""
        return weights

    def packing(self, config: Config) -> object:
        """Configs for which this is equal pack the weights alike."""
        return config.get("vectors")

    def shared(self, cycles: float, items: int) -> float:
        """The wall cycles of that much work, in so many equal items."""
        if min(items, self.cpu.threads) <= 1:
            return cycles
        return float(cycles / items * ceil_div(items, self.cpu.threads) + LAUNCH_CYCLES)

    def parallel_choices(self) -> list[bool]:
        return [True, False] if self.cpu.threads > 1 else [False]


def share(code: KernelBuilder, count: Any, parts: Any, which: Any) -> tuple[Any, Any]:
    """The start and stop of one of so many near-equal parts of a range."""
    if isinstance(count, int) and isinstance(parts, int) and count % parts == 0:
        return which * (count // parts), (which + 1) * (count // parts)
    return code.divide(which * count, parts)[0], code.divide((which + 1) * count, parts)[0]
