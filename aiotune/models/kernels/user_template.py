"""A user's `Template`, applied to one layer."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.measure.harness import describe
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, Layer
from aiotune.models.graph.operations import COMPARISONS, OPERATIONS
from aiotune.models.kernels.template import Template
from aiotune.models.types import Cpu
from aiotune.search.knob_space import KnobSpace
from aiotune.space.space import as_space

MAX_CONFIGS = 20_000
_OPEN_TO_USERS = ("conv2d", "dense", "matmul", "max_pool", "avg_pool")
FLOAT_OPERATIONS = OPERATIONS.keys() - {"and", "or", "xor", "not", "index", "cast"}
"""Those that the epilogue of a user's template may have."""


@dataclass(frozen=True)
class UserAlgorithm:
    template: Template
    layer: Layer
    listed: list[Config]
    packed_dtype: ClassVar[str] = "float32"

    @classmethod
    def of(cls, template: Template, layer: Layer, cpu: Cpu) -> Self | None:
        if not _is_open_to_users(layer):
            return None
        who = f"The template {template.name}"
        try:
            knobs = template.space(layer, cpu)
            if knobs is None or knobs == {}:
                return None if knobs is None else cls(template, layer, [{}])
            space = KnobSpace(as_space(knobs))
            listed = list(map(space.to_config, itertools.islice(space.walk(), MAX_CONFIGS + 1)))
        except Exception as error:
            raise InputError(f"{who} failed to give its space: {describe(error)}") from None
        if len(listed) > MAX_CONFIGS:
            raise InputError(f"{who} has more than {MAX_CONFIGS:,} configs for one layer.")
        if "algorithm" in space.knobs:
            raise InputError(f"{who} has a knob 'algorithm', which is where its name goes.")
        return cls(template, layer, listed)

    @property
    def name(self) -> str:
        return self.template.name

    def configs(self) -> list[Config]:
        return self.listed

    def cycles(self, config: Config) -> None:
        return None

    def packing(self, config: Config) -> object:
        return canonical(config)

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        return self.template.pack(self.layer, config, weights)


def _is_open_to_users(layer: Layer) -> bool:
    """Whether TE can express it: float32 at fixed sizes, with an output that has no gaps."""
    if layer.kind not in _OPEN_TO_USERS or layer.symbols or layer.options:
        return False
    views = *layer.inputs, *layer.extras, layer.output
    return (
        {layer.weight_dtype, *(view.dtype for view in views)} == {"float32"}
        and all(math.prod(view.shape) for view in views)
        and layer.output.span == math.prod(layer.shape)
        and all(
            step.op in (RESULT, EXTRA, CONSTANT, *FLOAT_OPERATIONS)
            and (step.dtype == "float32" or step.op in COMPARISONS)
            for step in layer.epilogue
        )
    )
