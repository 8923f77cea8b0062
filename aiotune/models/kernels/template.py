"""`Template`: a user's own way to compute a layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from aiotune.core.jsonvalue import Config
    from aiotune.models.graph.layer import Layer
    from aiotune.models.types import Cpu
    from aiotune.space.space import Space


class Template(ABC):
    """One more algorithm for the tuner to try on the layers that it fits.

    Give instances to `extract_tasks` and `compile_model` as `templates=[...]`.
    """

    @property
    def name(self) -> str:
        """What records call it: by default, its class's name."""
        return type(self).__name__

    @abstractmethod
    def space(self, layer: "Layer", cpu: "Cpu") -> "Space | Mapping[str, Iterable[Any]] | None":
        """Its knobs for this layer, or None if it does not fit."""

    def pack(self, layer: "Layer", config: "Config", weights: "NDArray[Any]") -> "NDArray[Any]":
        """Rearrange the weights. This is done once, at compile time."""
        return weights

    @abstractmethod
    def compute(self, layer: "Layer", config: "Config", *tensors: Any) -> Any:
        """From TE tensors of the inputs and then the packed weights, one of `layer.shape`."""

    def schedule(self, layer: "Layer", config: "Config", sch: Any) -> None:  # noqa: B027
        """Transform the loops. Bias, residual and activation are the block named `epilogue`."""
