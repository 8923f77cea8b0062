"""What every template has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.types import Cpu

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory
    from aiotune.models.templates.epilogue import Epilogue

# Rough figures for one core of a server or a laptop. They only have to order configs.
LAUNCH_CYCLES = 4000
L2_FLOATS, L3_FLOATS, MEMORY_FLOATS = 8.0, 4.0, 2.0
"""A cycle."""


@dataclass(frozen=True)
class Ports:
    """A kernel's arguments, inside its code."""

    inputs: Sequence["Memory"]
    weights: "Memory"
    epilogue: "Epilogue"


class Algorithm(ABC):
    name: ClassVar[str]

    def __init__(self, layer: Layer, cpu: Cpu) -> None:
        self.layer, self.cpu = layer, cpu

    @classmethod
    @abstractmethod
    def fits(cls, layer: Layer) -> bool: ...

    @abstractmethod
    def configs(self) -> Iterable[Config]:
        """They do not depend on cache sizes, so that records serve on any CPU of a kind."""

    @abstractmethod
    def cycles(self, config: Config) -> float:
        """An estimate. The least is the default, and the cost model learns how wrong it is."""

    @abstractmethod
    def write(self, code: "Code", ports: Ports, config: Config) -> None: ...

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        """The weights as the kernel reads them."""
        return weights

    def packing(self, config: Config) -> object:
        """Configs for which this is equal pack the weights alike."""
        return config.get("vectors")

    def shared(self, cycles: float, items: int) -> float:
        """The wall cycles of that much work, in so many equal items."""
        if min(items, self.cpu.threads) == 1:
            return cycles
        return cycles / items * ceil_div(items, self.cpu.threads) + LAUNCH_CYCLES

    def parallel_choices(self) -> list[bool]:
        return [True, False] if self.cpu.threads > 1 else [False]


def ceil_div(whole: int, part: int) -> int:
    return -(-whole // part)


def share(code: "Code", count: int, parts: int, which: Any) -> tuple[Any, Any]:
    """The start and stop of one of so many near-equal parts of a range."""
    if count % parts == 0:
        return code.let(which * (count // parts)), code.let((which + 1) * (count // parts))
    return code.divide(which * count, parts)[0], code.divide((which + 1) * count, parts)[0]
